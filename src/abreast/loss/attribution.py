"""Finding the batches that a loss or a metric was computed from.

They are *known* where the watch has followed the value from them. A value that has come by way of Python's
objects is taken to be of the batches that the loop may be working on.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from abreast._util.nested import tensors_inside
from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.loss.batches import NO_BATCH, Origin, YieldedBatch, joined_origin
from abreast.loss.outstanding_batches import OutstandingBatches
from abreast.loss.watch.loop import LoopWatch
from abreast.loss.watch.marks import Common, Mark

_NUM_RECENT = 4


class Attribution(NamedTuple):
    """The batches that a value may have been computed from."""

    origin: Origin = NO_BATCH

    @property
    def candidates(self) -> list[YieldedBatch]:
        """The batches that the value may have been computed from, oldest first."""
        return sorted(self.origin.batches, key=lambda yielded: yielded.info.name)

    @property
    def known(self) -> frozenset[YieldedBatch]:
        return self.origin.batches if self.origin.is_known else frozenset()

    @property
    def info(self) -> BatchInfo | None:
        """The description of the newest batch that the value may come from."""
        return self.candidates[-1].info if self.origin.batches else None


class BatchAttributor:
    """Records the loop's batches, and answers which of them a value belongs to."""

    def __init__(self, watch: LoopWatch) -> None:
        self.outstanding = OutstandingBatches()
        self.has_yielded = False
        self._watch = watch
        self._recent: deque[YieldedBatch] = deque(maxlen=_NUM_RECENT)

    def add(self, origin: Pass, info: BatchInfo, data: object) -> None:
        yielded = YieldedBatch(info, origin, id(data), is_unopened=data is None)
        self._record_compiled_use()
        self._recent.append(yielded)
        self.outstanding.add(yielded)
        self.has_yielded = True
        self._watch.add_batch(yielded, data, self._current())

    def end_pass(self, ended: Pass) -> None:
        self._record_compiled_use()
        self.outstanding.end_pass(ended)
        self._watch.lessons.end_pass(ended)
        self._watch.set_current(self._current())
        self._watch.scene.saw_other_data |= not ended.trained

    def record_use(self, origin: Origin) -> None:
        self.outstanding.record_use(origin.batches if origin.is_known else frozenset())

    def record_update(self) -> None:
        self.outstanding.record_update()
        if not all(yielded.origin.active for yielded in self._watch.scene.current.batches):
            self._watch.set_current(self._current())

    def clear(self) -> None:
        self.outstanding.clear()
        self._watch.set_current(NO_BATCH)

    def of(self, marks: Iterable[Mark | None], batch: object = None) -> Attribution:
        """Find the batches of a value whose tensors have these marks. `batch` is the script's own answer."""
        if batch is not None:
            return self._given(batch)
        origin = _joined(marks)
        return Attribution(origin if origin.batches else self._watch.scene.current)

    def recent(self) -> list[YieldedBatch]:
        """List the latest batches of running passes, of which the loop may still hold results."""
        return [yielded for yielded in self._recent if yielded.origin.active]

    def _record_compiled_use(self) -> None:
        if self._watch.has_run_compiled_code:
            self.record_use(NO_BATCH)

    def _current(self) -> Origin:
        return joined_origin(Origin.of(yielded, is_known=False) for yielded in self.outstanding.batches())

    def _given(self, batch: object) -> Attribution:
        """Find the batch that the script has named with `batch=`. `()` stands for no batch."""
        origin = _joined(map(self._watch.scene.marks.get, tensors_inside(batch)))
        for yielded in () if origin.is_known else self.outstanding.batches():
            origin = Origin.of(yielded) if yielded.data_id == id(batch) else origin
        if not origin.is_known and not (isinstance(batch, (tuple, list)) and not batch):
            raise ValueError(
                f"batch= is a {type(batch).__name__} that no prepared loader has yielded; give the batch or "
                "one of its tensors as it came, or () for data that came from no loader"
            )
        return Attribution(origin)


def _joined(marks: Iterable[Mark | None]) -> Origin:
    return joined_origin(mark.origin for mark in marks if mark is not None and not isinstance(mark, Common))
