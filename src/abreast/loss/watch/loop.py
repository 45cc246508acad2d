"""`LoopWatch`, through which a run switches the watch on and off, and asks what it has seen."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import default_collate

from abreast._torch import modes
from abreast._util import shards
from abreast._util.nested import children, leaves, tensors_inside
from abreast._util.progress import Progress
from abreast.data.sharer import Sharer
from abreast.layers.call_watcher import WatchedCall
from abreast.loss.batches import NO_BATCH, Origin, YieldedBatch
from abreast.loss.watch import axes, rules, sums
from abreast.loss.watch.calls import Calls, Mode, Script
from abreast.loss.watch.lessons import Lessons
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows
from abreast.loss.watch.modules import Modules
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.sites import NOWHERE, calling_site
from abreast.loss.watch.tags import Stamp
from abreast.loss.watch.terms import Kind, Leaf, Term

T = TypeVar("T")

_modes: "weakref.WeakSet[Mode]" = weakref.WeakSet()


def _leave_in_child() -> None:
    """Spare the workers of an unprepared loader the watch."""
    for mode in _modes:
        modes.switch_off(mode)


os.register_at_fork(after_in_child=_leave_in_child)


class Pause:
    """A context in which the run does its own work, unwatched."""

    __slots__ = ("_mode", "_scene", "_starts", "_was_on")

    def __init__(self, mode: Mode, scene: Scene, starts: bool) -> None:
        self._mode, self._scene, self._starts = mode, scene, starts

    def __enter__(self) -> None:
        self._was_on = modes.switch_off(self._mode)
        self._scene.pauses += 1

    def __exit__(self, *_: object) -> None:
        scene = self._scene
        scene.pauses -= 1
        if (
            self._mode.calls() is not None
            and (self._was_on or (self._starts and not scene.pauses + scene.depth))
            and not scene.is_resting
        ):
            modes.switch_on(self._mode)


class LoopWatch:
    """Follows what a script computes from its batches, from the first of them until `release`."""

    def __init__(self, progress: Progress, script: Script, sharer: Sharer) -> None:
        self.scene = scene = Scene(progress, sharer)
        self.has_run_per_worker = False
        self._mode = Mode()
        self.lessons = Lessons(scene, progress)
        scene.marks.recall = self.lessons.recall
        self._modules = Modules(scene, self._mode)
        self._calls = Calls(self._mode, scene, self.lessons, self._modules, script)
        self._axes: dict[
            tuple[int, int], int | None
        ] = {}  # of the samples, by loader and place in its batches
        self._irregular: set[tuple[int, int]] = set()  # those with more rows for some samples than for others
        _modes.add(self._mode)
        weakref.finalize(self, self.lessons.eager.close)

    @property
    def is_enabled(self) -> bool:
        return self._mode.calls() is not None

    @property
    def running_origin(self) -> Origin:
        """The batches that the running forward is on."""
        origins = self._modules.origins
        return origins[-1] if origins and origins[-1].batches else self.scene.current

    @property
    def has_run_compiled_code(self) -> bool:
        """Whether any has run on the current batches. Its forward may not have been reported."""
        return self._mode.stamp.was_used

    @property
    def is_on_a_batch(self) -> bool:
        return any(origin.batches for origin in self._modules.origins[-1:])

    def paused(self, then_starts: bool = False) -> Pause:
        return Pause(self._mode, self.scene, then_starts)

    def watched(self, function: Callable[[], T]) -> Callable[[], T]:
        """Wrap the script's own code, such as a closure, that the run calls during a pause."""

        def call() -> T:
            pauses, self.scene.pauses = self.scene.pauses, 0
            try:
                if self.is_enabled:
                    modes.switch_on(self._mode)
                return function()
            finally:
                modes.switch_off(self._mode)
                self.scene.pauses = pauses

        return call

    @contextlib.contextmanager
    def per_worker(self) -> Iterator[None]:
        self.has_run_per_worker = True
        self.scene.per_worker += 1
        try:
            yield
        finally:
            self.scene.per_worker -= 1

    def end_backward(self, retain_graph: bool) -> None:
        """Take note of a backward pass. With no loader, nothing is left to watch until the next forward."""
        self.lessons.end_backward()
        self.scene.is_resting = not (retain_graph or self.scene.num_batches)

    def release(self) -> None:
        self._mode.calls = lambda: None
        modes.switch_off(self._mode)
        self.lessons.stop()
        self._modules.release()
        self.scene.marks.clear()
        self.scene.marks.recall = lambda *_: None

    def mark_of(self, value: object) -> Mark | None:
        """Return the mark of what the script has given to one of the run's calls. It must be paused."""
        if not isinstance(value, torch.Tensor):
            return self.scene.mark_read_as(value)
        return self.scene.mark_of(value)

    def term_of(self, loss: torch.Tensor) -> Term | Mixed:
        """Return what a loss is. One that is a leaf is left without its hook, which it seldom needs."""
        # Autograd refuses a sharded loss, with a better reason than that it was not seen.
        scene, mark = self.scene, None if shards.is_sharded(loss) else self.mark_of(loss)
        if isinstance(mark, Leaf) and mark.has_graph and not (mark.is_global or mark.is_own):
            return mark
        if isinstance(mark, Rows):
            scene.site = calling_site() or NOWHERE
            return sums.as_sum(scene, loss, mark)
        if isinstance(mark := scene.use(loss), (Term, Mixed)):
            return mark
        leaf = Leaf(Kind.SHARED, loss.detach().clone(), NO_BATCH, NOWHERE, loss.requires_grad)
        if loss.grad_fn is not None and modes.base_of(loss).grad_fn is not None:
            scene.marks.set(loss, leaf)
        return leaf

    # Batches

    def set_current(self, current: Origin) -> None:
        """Take note of the batches that the loop may now be working on."""
        self.scene.current = current
        self._mode.stamp = Stamp(current)

    def add_batch(self, batch: YieldedBatch, data: object, current: Origin) -> None:
        """Mark a batch's tensors. `current` is all the batches that the loop may now be working on."""
        scene = self.scene
        self.set_current(current)
        scene.has_left_torch = scene.saw_other_data = False
        scene.has_had_filler |= batch.info.is_filler
        scene.has_gathered_by_hand = scene.is_resting = False
        if data is None or not self.is_enabled:
            return
        scene.num_batches += 1
        batch.number = scene.num_batches
        scene.counts.reset()
        self.lessons.begin_batch(batch.origin, batch.is_piece)
        self._mark_part(batch, Origin.of(batch), data, 0)

    def _mark_part(self, batch: YieldedBatch, origin: Origin, part: object, place: int) -> int:
        """Mark a part of a batch whose first tensor has the number `place`, and return the next one's."""
        scene, source, size = self.scene, batch.origin.source, origin.size
        is_stacked = source.loader.collate_fn is default_collate and not source.whole
        if isinstance(part, torch.Tensor):
            if part.ndim:
                known = self._axes.get((source.number, place), 0 if source.whole else None)
                axis = 0 if is_stacked else axes.in_batch(part, size, known)
                self._axes[source.number, place] = known if axis is None else axis
                if axis is not None and part.shape[axis] % size + (not part.shape[axis]):
                    self._irregular.add((source.number, place))
                scene.marks.set(
                    part, Rows(origin, axis, is_selected=(source.number, place) in self._irregular)
                )
            elif not (part.is_floating_point() or source.is_given):  # a count, such as of the batch's tokens
                scene.marks.set(
                    part, scene.born(Leaf(Kind.SUM, part.clone(), origin, NOWHERE, has_graph=False))
                )
            return place + 1
        if (
            not is_stacked
            and isinstance(part, (list, tuple))
            and _is_list_of_samples(part, size, is_top=place == 0)
        ):
            scene.counts.has_lists, batch.has_objects = True, True
            batch.taken.update(range(size))
            for number, sample in enumerate(part):
                for tensor in tensors_inside(sample):
                    scene.marks.set(tensor, Rows(origin, None, samples=frozenset((number,))))
            return place + 1
        if (items := children(part)) is not None:
            inner = list(items.values())
        else:
            inner = list(tensors_inside(part))
            batch.has_objects = scene.counts.has_lists = True
            if type(part) is int and not (is_stacked or source.is_given):
                scene.counts.note_sample(NOWHERE._replace(line=place), part)
        for item in inner:
            place = self._mark_part(batch, origin, item, place)
        return place

    # Models

    def call(
        self,
        watched: WatchedCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        before: Callable[[Origin], None],
    ) -> Any:
        """Run a prepared model. `before` hears of the batches that it is given."""
        scene, was_on = self.scene, modes.switch_off(self._mode)
        may_watch = was_on or (self.is_enabled and not scene.pauses + scene.depth)
        try:
            inputs = tensors_inside((args, kwargs) if kwargs else args) if self.is_enabled else []
            marks = [scene.marks.get(tensor) for tensor in inputs]
            if may_watch and not any(isinstance(mark, Rows) for mark in marks):
                marks = self._assume_rows(inputs)
            origin = NO_BATCH
            for mark in marks:
                origin = origin.merged(mark.origin) if isinstance(mark, Rows) else origin
            before(origin)
            return self._modules.run(watched, args, kwargs, marks, origin, may_watch)
        finally:
            if may_watch:
                scene.is_resting = False
                modes.switch_on(self._mode)

    def _assume_rows(self, inputs: list[torch.Tensor]) -> list[Mark | None]:
        """Mark a model's inputs if none is known: as the current batch, or as data of no loader."""
        scene, current = self.scene, self.scene.current
        marks = list(map(scene.mark_of, inputs))
        if any(isinstance(mark, (Rows, Mixed)) or mark is Common.GATHERED for mark in marks):
            return marks
        for number, tensor in enumerate(inputs):
            if (
                not tensor.ndim
                or isinstance(marks[number], Term)
                or isinstance(modes.base_of(tensor), torch.nn.Parameter)
            ):
                continue
            if scene.may_have_made_rows and len(tensor) == current.size:
                marks[number] = rows = Rows(current, 0)
            else:
                marks[number] = rows = Rows(Origin(size=len(tensor)), None if current.batches else 0)
                scene.saw_other_data = True
            scene.marks.set(tensor, rows)
        return marks

    def run_layer(self, x: torch.Tensor, normalize: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run BatchNorm over all workers' shares, and mark its output as its input is."""
        scene = self.scene
        if not modes.switch_off(self._mode):
            return normalize()
        try:
            output, mark = normalize(), scene.marks.get(x)
            if isinstance(mark, Rows):
                if mark.origin.is_one_of_several and not scene.may_mix(mark.origin):
                    mark = scene.mixed(rules.UNSYNCED, mark.origin, calling_site())
                else:
                    mark = mark._replace(is_learned=True, scale=())
            if mark is not None and not isinstance(mark, Term):
                scene.marks.set(output, mark)
            return output
        finally:
            modes.switch_on(self._mode)


def _is_list_of_samples(part: Sequence[object], size: int, is_top: bool) -> bool:
    """Say whether a part of a batch is a list with an item for each sample, and no record of fields."""
    if len(part) != size or hasattr(part, "_fields"):
        return False
    arrays = [leaf for leaf in leaves(part) if isinstance(leaf, (torch.Tensor, np.ndarray))]
    has_rows = bool(arrays) and all(size in array.shape[:2] for array in arrays)
    has_lists = all(isinstance(item, (list, tuple)) and len(item) == size for item in part)
    is_alike = (
        len({(type(item), getattr(item, "ndim", 0), getattr(item, "dtype", None)) for item in part}) == 1
    )
    return is_alike and not (is_top and (has_rows or has_lists or isinstance(part, tuple)))
