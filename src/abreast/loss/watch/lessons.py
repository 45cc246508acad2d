"""Knowing the tensors that are computed out of sight, from a turn in which nothing was.

Note [Studies]: compiled code and trusted modules run unwatched. So the first turn of a loop is a *study*, in
which compiled code runs eagerly, and the watch learns what kind of tensor arrives at each line. Later, a
tensor with no mark is what the lesson for its line says. Checkpoints keep the lessons, so that a resumed run
needs no eager turn, which would round otherwise.
"""

import contextlib
import sys
from typing import Any, Protocol

import torch

from abreast._torch import modes
from abreast._util.progress import Progress
from abreast.data.passes import Pass
from abreast.loss.watch import forms
from abreast.loss.watch.marks import Common, Mark, Rows, is_plain
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.sites import calling_site
from abreast.loss.watch.terms import BY_NUMBER, REGULAR, Kind, Leaf, Term

_TRAINING = "training"
_MAX_BACKWARDS = 8  # in one study
_CONFLICT = "several kinds"


class CompiledCode(Protocol):
    targets: tuple[torch.Tensor, int] | None  # of its latest cross-entropy: those that count, and all


class Lessons:
    def __init__(self, scene: Scene, progress: Progress, compiled: CompiledCode) -> None:
        self.is_studying = False
        self.known: dict[str, str] = {}  # a kind of tensor, by line and argument; and what has been studied
        self._compiled = compiled
        self._scene = scene
        self._progress = progress
        self._subjects: set[str] = set()  # of the study: training, and loaders
        self._backwards: list[int] = []  # for each of the study's, the updates before it
        self.eager = contextlib.ExitStack()  # closing it lets compiled code run again

    def begin_batch(self, origin: Pass, is_piece: bool) -> None:
        """End a study that has seen a whole turn, and begin one if this batch is of a new kind."""
        if self._backwards or _TRAINING not in self._subjects:
            self._finish()
        may_train = torch.is_grad_enabled() and self._progress.has_optimizer
        subjects = {f"loader {origin.source.number}", *[_TRAINING] * may_train} - self.known.keys()
        self._subjects |= subjects if is_piece else set()
        self._switch(is_piece and bool(subjects))

    def end_pass(self, ended: Pass) -> None:
        """End a study whose pass is over. One that still waits for a backward pass goes on."""
        if self._backwards or (_TRAINING not in self._subjects and ended.exhausted):
            self._finish()
        elif _TRAINING not in self._subjects:
            self._subjects.clear()
        self._switch(self.is_studying and bool(self._subjects))

    def _finish(self) -> None:
        self.known |= dict.fromkeys(self._subjects, "studied")
        self._subjects, self._backwards = set(), []

    def end_backward(self) -> None:
        """Take note of a backward pass. A study ends even if no other batch comes, as with stored ones."""
        self._compiled.targets = None
        if self.is_studying:
            self._backwards.append(self._progress.updates)
            if len(self._backwards) >= _MAX_BACKWARDS or self._backwards[-1] >= self._backwards[0] + 2:
                self._finish()
                self._switch(False)

    def stop(self) -> None:
        self._switch(False)

    def state_dict(self) -> dict[str, str]:
        return self.known | dict.fromkeys(self._subjects if self._backwards else (), "studied")

    def load_state_dict(self, known: dict[str, str]) -> None:
        self._switch(False)
        self.known, self._subjects = dict(known), set()

    def look_up(self, tensor: torch.Tensor, call: str, argument: int = 0) -> Mark | None:
        """Do as `mark_of`, for a call whose line has not been looked for, since it is seldom needed."""
        mark = self._scene.marks.get(tensor)
        is_settled = not self.is_studying and mark not in (None, Common.FRESH)
        if is_settled or isinstance(tensor, torch.nn.Parameter) or (site := calling_site()) is None:
            return mark
        self._scene.site = site
        return self.mark_of(tensor, call, argument)

    def mark_of(self, tensor: torch.Tensor, call: str, argument: int = 0) -> Mark | None:
        """Return the mark of an argument of the running call, which a lesson may have to supply."""
        scene = self._scene
        mark = scene.marks.get(tensor)
        if mark is Common.FRESH and tensor.grad_fn is not None:  # a custom function has filled it
            mark = None
        if (not self.is_studying and (mark is not None or not scene.current.batches)) or isinstance(
            tensor, torch.nn.Parameter
        ):
            return mark
        has_graph = modes.base_of(tensor).grad_fn is not None
        key = f"{scene.site.name} {call} {argument}{' with a graph' * has_graph}"
        if self.is_studying and (mark is not None or not has_graph):
            self._learn(key, _lesson_from(mark, tensor, may_wait=not self._backwards))
            return mark
        if tensor.requires_grad and not has_graph:
            return None
        lesson = self.known.get(key, "")
        if (mark := self._recall(lesson, tensor, has_graph)) is not None:
            scene.marks.set(tensor, mark)
        return mark

    def _learn(self, key: str, lesson: str | None) -> None:
        """Keep a lesson. What was computed from parameters in sight will have its mark, and so gives way."""
        before = self.known.get(key, lesson)
        if lesson is not None and (lesson != "common" or key not in self.known):
            self.known[key] = lesson if before in (lesson, "common") else _CONFLICT

    def _recall(self, lesson: str, tensor: torch.Tensor, has_graph: bool) -> Mark | None:
        scene, (kind, _, axis) = self._scene, lesson.partition(" along ")
        if kind == "rows" and tensor.ndim:
            return Rows(
                scene.current, int(axis) if axis and int(axis) < tensor.ndim else None, is_learned=True
            )
        is_sized = tensor.shape[:1] == (scene.current.size,) and scene.current.is_piece and is_plain(tensor)
        is_untaught = lesson == _CONFLICT or not (lesson or scene.depth)  # as what `vmap` has made
        if is_untaught and has_graph and is_sized:
            return Rows(scene.current, 0, is_learned=True)
        if lesson == "common" or tensor.numel() != 1 or not (has_graph or kind in _KINDS):
            return None
        leaf = Leaf(
            _KINDS.get(kind, Kind.MEAN), tensor.detach().clone(), scene.current, scene.site, has_graph
        )
        leaf.count, leaf.items, leaf.is_learned = float(scene.current.size or 1), REGULAR, True
        targets = self._compiled.targets
        leaf.is_hidden = kind not in _KINDS or ("target" in kind and targets is None and has_graph)
        if kind == "mean over targets" and targets is not None:
            leaf.count, leaf.items = targets[0].clone(), None
        elif kind == "mean if no target is ignored" and targets is not None:
            leaf.conditions = [targets[0] == targets[1]]
        return scene.born(leaf)

    def _switch(self, is_studying: bool) -> None:
        if is_studying and not self.is_studying and "torch._dynamo" in sys.modules:
            stance: Any = torch.compiler.set_stance("force_eager")
            self.eager.push(stance)
        elif not is_studying:
            self.eager.close()
        self.is_studying = is_studying


_KINDS = {"sum": Kind.SUM} | dict.fromkeys(
    ("mean", "mean over targets", "mean if no target is ignored"), Kind.MEAN
)


def _lesson_from(mark: Mark | None, tensor: torch.Tensor, may_wait: bool) -> str | None:
    if mark is None:
        return "unmarked"
    if isinstance(mark, Rows) and tensor.ndim:
        return "rows" if mark.axis is None else f"rows along {mark.axis}"
    if mark is Common.SEEN or mark is Common.GATHERED:
        return "common"
    if not isinstance(mark, Term) or tensor.numel() != 1 or mark.is_global:
        return None
    form = forms.form_of(mark)
    if (
        not form.is_exact
        or len({leaf.items for leaf in form.full}) > 1
        or (form.full and form.kind is Kind.SUM)
    ):
        return "a formula"
    if form.kind is not Kind.MEAN:
        return "sum" if form.kind is Kind.SUM else "common"
    if form.entropy is not None:
        return "mean over targets"
    if form.items not in (REGULAR, BY_NUMBER) or (may_wait and not all(form.conditions)):
        return "a formula"
    return "mean if no target is ignored" if form.full else "mean"
