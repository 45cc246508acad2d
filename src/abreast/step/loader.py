"""The prepared loader, as the user sees it."""

from collections.abc import Iterable, Iterator
from typing import Any

from abreast.data.passes import Pass
from abreast.data.position import Position
from abreast.data.turn import Turn
from abreast.errors import AbreastError, check_count
from abreast.step.controller import StepController
from abreast.step.turns import Turns


class Loader:
    """Yields this worker's share of each batch, on its device. Every worker must iterate it.

    Attributes that it lacks, such as `dataset` and `batch_size`, are those of the original.
    """

    def __init__(self, original: Iterable[Any], position: Position, controller: StepController) -> None:
        self.original = original
        self._position = position
        self._controller = controller
        self._length = position.length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        """Turns in a whole epoch."""
        return self._length.count()

    def __bool__(self) -> bool:
        return not self._length.is_known or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self._position, self._controller, None)

    def steps(self, micro_batch_size: int | None = None) -> "Updates":
        """One iterable for each update, which yields this worker's share in micro-batches."""
        if micro_batch_size is not None:
            check_count("micro_batch_size", micro_batch_size)
        return Updates(self._position, self._controller, micro_batch_size)

    @property
    def num_real(self) -> int:
        """The real samples in the batch that it yielded last: 0 for a filler, and without padding."""
        latest = self._position.latest
        if latest is None or latest.ticket is None:
            return 0
        self._controller.tracker.fillers.note_seen(latest)
        return latest.ticket.num_real

    @property
    def epoch(self) -> int:
        """The number of the epoch that is running, or else of the next one."""
        self._position.note_epoch_read()
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        check_count("epoch", epoch, 0)
        self._position.set_epoch(epoch)


class Updates:
    """What `loader.steps()` returns."""

    def __init__(self, position: Position, controller: StepController, micro_batch_size: int | None) -> None:
        self._position = position
        self._controller = controller
        self._micro_batch_size = micro_batch_size

    def __len__(self) -> int:
        return self._position.length.count()

    def __iter__(self) -> Iterator["MicroBatches"]:
        return _Updates(self._position, self._controller, self._micro_batch_size)


class MicroBatches:
    """Those of one update, as many on every worker. It can be iterated again.

    Backward passes pool, and communicate on the last micro-batch only. Outside a loop over it, the
    current batch is the whole share.
    """

    def __init__(self, running: Pass, turn: Turn, controller: StepController) -> None:
        self._pass = running
        self._turn = turn
        self._controller = controller
        self._share = running.issue_share(turn)
        controller.tracker.add_batch(running, self._share, None)

    def __len__(self) -> int:
        return len(self._turn.batches)

    def __iter__(self) -> Iterator[Any]:
        running, batches, tracker = self._pass, self._turn.batches, self._controller.tracker
        if running.turn != self._share.turn:
            raise AbreastError(
                "the loader has gone on to a later turn; use each turn's micro-batches inside it"
            )
        device = running.source.group.device
        for index, batch in enumerate(batches):
            ticket, data = running.issue_micro_batch(self._share, batches, index), batch.on_device(device)
            if index + 1 < len(batches):
                batches[index + 1].start_copy(device)
            tracker.loops.begin_micro_batch(running)
            tracker.add_batch(running, ticket, data)
            yield data
        tracker.add_batch(running, running.issue_share(self._turn), None)
        self._controller.end_micro_batches(running)


class _Batches(Turns[Any]):
    def _deliver(self, running: Pass, turn: Turn) -> Any:
        data = turn.batches[0].on_device(running.source.group.device)
        self._controller.tracker.add_batch(running, running.issue_share(turn), data)
        return data


class _Updates(Turns[MicroBatches]):
    def _deliver(self, running: Pass, turn: Turn) -> MicroBatches:
        return MicroBatches(running, turn, self._controller)
