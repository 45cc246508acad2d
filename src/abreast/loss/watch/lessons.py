"""Knowing the tensors that compiled code returns, from a turn in which it ran eagerly.

Note [Studies]: compiled code runs unwatched. So the first turn of a loop is a *study*, in which it runs
eagerly, and the watch learns what kind of tensor each of its expressions makes. Later, each tensor that
leaves it has a tag with its expression, and is what the lesson for that says. Checkpoints keep the lessons,
so that a resumed run needs no eager turn, which would round otherwise.

A branch that is first taken later shows as expressions that the compiler traces and no study has seen.
Samples may meet there, so the next batches run eagerly too, until the watch has seen those expressions.
"""

import contextlib
import sys
from typing import Any, NamedTuple

import torch

from abreast._torch import tracing
from abreast._util.nested import tensors_in
from abreast._util.progress import Progress
from abreast.data.passes import Pass
from abreast.loss.batches import Origin
from abreast.loss.watch import forms, sites, tags
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, follows_share
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.tags import Tag
from abreast.loss.watch.terms import BY_NUMBER, REGULAR, Kind, Leaf, Term

_TRAINING = "training"
_MAX_BACKWARDS = 8  # in one study
# The batches for which an unseen expression is awaited. Right after a study, most never run eagerly.
_PATIENCE, _PATIENCE_AFTER_STUDY = 32, 2

# The kinds of lesson. Checkpoints keep these words.
ROWS, COMMON, MIXED, TOTAL = "rows", "common", "mixed", "total"
SUM, MEAN, FORMULA = "sum", "mean", "formula"
MEAN_OVER_TARGETS = "mean over targets"  # of its cross-entropy
MEAN_OF_ALL_TARGETS = "mean if no target is ignored"
UNCLEAR = "unclear"  # the expression has made tensors of several kinds


class Lesson(NamedTuple):
    """What kind of tensor an expression makes. The fields of rows and of a mixture are as in their marks."""

    kind: str
    axis: int | None = None
    is_merged: bool = False  # whether a sample's entries lie side by side along the axis
    is_selected: bool = False
    is_partial: bool = False
    is_permuted: bool = False
    is_flag: bool = False
    cause: str = ""


class Lessons:
    def __init__(self, scene: Scene, progress: Progress) -> None:
        self.is_studying = False
        self.known: dict[str, Lesson] = {}  # by the place of a tag
        self.eager = contextlib.ExitStack()  # closing it lets compiled code run again
        self._scene = scene
        self._progress = progress
        self._studied: set[str] = set()  # training, and loaders
        self._subjects: set[str] = set()  # those of the running study
        self._backwards: list[int] = []  # for each of the study's, the updates before it
        self._awaited: dict[
            str, int
        ] = {}  # traced expressions without a lesson, with the batches left for each
        self._compiled_batches = 0  # since the latest study
        self._expression = ""  # the latest
        self._latest: dict[str, Lesson] = {}  # its lessons. Of its several calls, the last makes its value
        tracing.newly_traced.clear()

    # Studies

    def begin_batch(self, origin: Pass, is_piece: bool) -> None:
        """End a study that has seen a whole turn, and begin one if this batch is of a new kind."""
        if self._backwards or _TRAINING not in self._subjects:
            self._finish()
        may_train = torch.is_grad_enabled() and self._progress.has_optimizer
        subjects = {f"loader {origin.source.number}", *[_TRAINING] * may_train} - self._studied
        self._subjects |= subjects if is_piece else set()
        self._await_new_expressions()
        is_awaiting = may_train and any(self._awaited.values())
        if is_awaiting:
            self._awaited = {expression: max(left - 1, 0) for expression, left in self._awaited.items()}
        self._compiled_batches = 0 if subjects else self._compiled_batches + 1
        self._switch(is_piece and (bool(subjects) or is_awaiting))

    def end_pass(self, ended: Pass) -> None:
        """End a study whose pass is over. One that still waits for a backward pass goes on."""
        if self._backwards or (_TRAINING not in self._subjects and ended.exhausted):
            self._finish()
        elif _TRAINING not in self._subjects:
            self._subjects.clear()
        self._switch(self.is_studying and bool(self._subjects))

    def end_backward(self) -> None:
        """Take note of a backward pass. A study ends even if no other batch comes, as with stored ones."""
        if self.is_studying and self._subjects:
            self._backwards.append(self._progress.updates)
            if len(self._backwards) >= _MAX_BACKWARDS or self._backwards[-1] >= self._backwards[0] + 2:
                self._finish()
                self._switch(False)

    def stop(self) -> None:
        self._switch(False)

    def state_dict(self) -> dict[str, Any]:
        self._keep_latest()
        studied = self._studied | (self._subjects if self._backwards else set())
        self._await_new_expressions()
        return {
            "studied": sorted(studied),
            "places": {place: list(lesson) for place, lesson in self.known.items()},
            "awaited": dict(self._awaited),
            "compiled_batches": self._compiled_batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._switch(False)
        self._studied, self._subjects = set(state["studied"]), set()
        self.known = {place: Lesson(*fields) for place, fields in state["places"].items()}
        self._awaited, self._compiled_batches = dict(state["awaited"]), state["compiled_batches"]
        self._scene.sharer.has_compiled_code |= bool(self.known)
        tracing.newly_traced.clear()

    def _await_new_expressions(self) -> None:
        if not tracing.newly_traced:
            return
        self._keep_latest()
        unseen = tracing.newly_traced - set(map(tags.expression_of, self.known))
        patience = _PATIENCE if self._compiled_batches > 1 else _PATIENCE_AFTER_STUDY
        self._awaited = dict.fromkeys(unseen, patience) | self._awaited
        tracing.newly_traced.clear()

    def _finish(self) -> None:
        self._studied |= self._subjects
        self._subjects, self._backwards = set(), []

    def _switch(self, is_studying: bool) -> None:
        self._keep_latest()
        if is_studying and not self.is_studying and "torch._dynamo" in sys.modules:
            stance: Any = torch.compiler.set_stance("force_eager")
            self.eager.push(stance)
        elif not is_studying:
            self.eager.close()
        self.is_studying = is_studying

    # Learning

    def learn(self, result: object, kwargs: dict[str, Any]) -> None:
        """Learn from the result of a call in a study, if the call would otherwise have been compiled."""
        if not (outputs := tensors_in(result)) or (expression := sites.expression_to_compile()) is None:
            return
        if expression in self._awaited:
            self._awaited[expression] = 0
        if not self._subjects:  # the batch runs eagerly only to be watched
            return
        if expression != self._expression:
            self._keep_latest()
        self._expression, self._scene.sharer.has_compiled_code = expression, True
        for output in outputs:
            lesson = _lesson_from(self._scene.marks.get(output), expression, may_wait=not self._backwards)
            self._latest[tags.place_of(expression, output, kwargs)] = lesson

    def _keep_latest(self) -> None:
        for place, lesson in self._latest.items():
            before = self.known.get(place, lesson)
            if before.kind != lesson.kind:
                lesson = next((own for own in (before, lesson) if own.kind == MIXED), Lesson(UNCLEAR))
            self.known[place] = lesson if before.axis == lesson.axis else lesson._replace(axis=None)
        self._latest = {}

    # Recalling

    def recall(self, tensor: torch.Tensor, tag: Tag) -> Mark | None:
        """Return the mark of a tensor that compiled code has returned."""
        scene, origin, lesson = self._scene, tag.stamp.origin, self.known.get(tag.place, Lesson(UNCLEAR))
        if not origin.batches:
            return None
        if lesson.kind == UNCLEAR and tensor.ndim:
            lesson = _guess_from_shape(tensor.shape, origin.size)
        if lesson.kind == COMMON:
            return Common.SEEN if tensor.requires_grad else None
        if lesson.kind == ROWS:
            return _rows_from(lesson, tensor.shape, origin, tag.place)
        if lesson.kind == TOTAL:  # fillers may have gone into it unseen
            origin = origin._replace(has_real=True, has_filler=scene.has_had_filler, is_joined=True)
        if lesson.kind in (MIXED, TOTAL):
            return scene.born(Mixed(lesson.cause, origin, lesson.is_flag, lesson.kind == TOTAL, True))
        is_known = all(place in self.known for place, _ in tag.sources)  # or it has taken a new branch
        return scene.born(self._leaf_for(lesson.kind if is_known else UNCLEAR, tensor, tag))

    def _leaf_for(self, kind: str, tensor: torch.Tensor, tag: Tag) -> Leaf:
        site, origin, has_graph = sites.site_of(tag.place), tag.stamp.origin, tensor.requires_grad
        leaf = Leaf(Kind.SUM if kind == SUM else Kind.MEAN, tensor.detach().clone(), origin, site, has_graph)
        leaf.count, leaf.items, leaf.is_learned = float(origin.size or 1), REGULAR, True
        targets = [own for own in tag.sources.values() if own is not None]
        is_one_entropy = len(targets) == len(tag.sources) == 1
        if (kind == MEAN_OVER_TARGETS and targets) or (kind == UNCLEAR and is_one_entropy):
            leaf.count, leaf.items = targets[0][0].clone(), None
        elif kind == MEAN_OF_ALL_TARGETS:
            leaf.conditions = [ignores_none.clone() for _, ignores_none in targets]
        lacks_targets = kind in (MEAN_OVER_TARGETS, MEAN_OF_ALL_TARGETS) and not targets
        leaf.is_hidden = kind == FORMULA or lacks_targets or (kind == UNCLEAR and has_graph)
        return leaf


def _lesson_from(mark: Mark | None, expression: str, may_wait: bool) -> Lesson:
    if not follows_share(mark):
        return Lesson(COMMON)
    if isinstance(mark, Mixed):
        return Lesson(TOTAL if mark.is_additive else MIXED, is_flag=mark.is_flag, cause=mark.cause)
    site = sites.site_of(expression)
    if isinstance(mark, Rows) and mark.certain_factors:
        return Lesson(
            MIXED, cause=f"{site} applies a count to rows that leave compiled code before their sum"
        )
    if isinstance(mark, Rows):
        return Lesson(ROWS, mark.axis, mark.inner > 1, mark.is_selected, mark.is_partial, bool(mark.order))
    assert isinstance(mark, Term)
    form = forms.form_of(mark)
    if mark.is_additive and not (form.is_exact or mark.has_graph):
        return Lesson(TOTAL, cause=f"{site} keeps a statistic of one worker's share for later batches")
    has_mixed_targets = len({leaf.items for leaf in form.full}) > 1 or (form.full and form.kind is Kind.SUM)
    if not form.is_exact or has_mixed_targets:
        return Lesson(FORMULA)
    if form.kind is not Kind.MEAN:
        return Lesson(SUM if form.kind is Kind.SUM else COMMON)
    if form.entropy is not None:
        return Lesson(MEAN_OVER_TARGETS)
    if form.items not in (REGULAR, BY_NUMBER) or (may_wait and not all(form.conditions)):
        return Lesson(FORMULA)
    return Lesson(MEAN_OF_ALL_TARGETS if form.full else MEAN)


def _guess_from_shape(shape: torch.Size, size: int) -> Lesson:
    """Judge a tensor from an expression that no study has seen. It is rows if an axis fits the share."""
    if size and shape[0] % size == 0:
        return Lesson(ROWS, 0, is_merged=True)
    return Lesson(ROWS if size in shape else UNCLEAR)


def _rows_from(lesson: Lesson, shape: torch.Size, origin: Origin, place: str) -> Rows:
    inner = 1
    if lesson.axis is not None and lesson.is_merged:
        inner = max(shape[lesson.axis] // (origin.size or 1), 1)
    order = place if lesson.is_permuted else None
    return Rows(origin, lesson.axis, inner, True, lesson.is_selected, lesson.is_partial, False, order)
