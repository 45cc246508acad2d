"""The prepared loader: it reads turns from `data`, and tells the owner of the update about them."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from abreast.comm import Call, Op
from abreast.data.length import Length
from abreast.data.passes import Pass
from abreast.data.position import Position
from abreast.data.ticket import Ticket
from abreast.data.turn import Batch, Turn
from abreast.errors import AbreastError, check_count
from abreast.nested import to_device
from abreast.step.controller import StepController


class Loader:
    """Yields this worker's share of each batch, on its device. Every worker must iterate it.

    Attributes that it lacks, such as `dataset` and `batch_size`, are those of the original.
    """

    def __init__(self, original: Iterable[Any], position: Position, controller: StepController) -> None:
        self.original = original
        self._position = position
        self._controller = controller
        self._length = Length(position.source)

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
        with contextlib.closing(_turns(self._position, self._controller, None)) as turns:
            for running, turn, _ in turns:
                yield _on_device(turn.batches[0], running)

    def steps(self, micro_batch_size: int | None = None) -> "Updates":
        """One iterable for each update, which yields this worker's share in micro-batches."""
        if micro_batch_size is not None:
            check_count("micro_batch_size", micro_batch_size)
        return Updates(self._position, self._controller, self._length, micro_batch_size)

    @property
    def num_real(self) -> int:
        """The real samples in the current batch: 0 for a filler, and without padding."""
        latest = self._position.latest
        return 0 if latest is None or latest.ticket is None else latest.ticket.num_real

    @property
    def epoch(self) -> int:
        """The number of the pass that is running, or else of the next one."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        check_count("epoch", epoch, 0)
        self._position.set_epoch(epoch)


class Updates:
    """What `loader.steps()` returns."""

    def __init__(
        self, position: Position, controller: StepController, length: Length, micro_batch_size: int | None
    ) -> None:
        self._position = position
        self._controller = controller
        self._length = length
        self._micro_batch_size = micro_batch_size

    def __len__(self) -> int:
        return self._length.count()

    def __iter__(self) -> Iterator["MicroBatches"]:
        with contextlib.closing(_turns(self._position, self._controller, self._micro_batch_size)) as turns:
            for running, turn, share in turns:
                yield MicroBatches(running, turn, share, self._controller)


class MicroBatches:
    """Those of one update, as many on every worker. It can be iterated again.

    Backward passes pool, and communicate on the last micro-batch only. Outside a loop over it, the
    current batch is the whole share.
    """

    def __init__(self, running: Pass, turn: Turn, share: Ticket, controller: StepController) -> None:
        self._pass = running
        self._turn = turn
        self._share = share
        self._controller = controller

    def __len__(self) -> int:
        return len(self._turn.batches)

    def __iter__(self) -> Iterator[Any]:
        running, batches = self._pass, self._turn.batches
        for batch in batches:
            running.issue_micro_batch(self._share, batch, is_last=batch is batches[-1])
            self._controller.loops.begin_micro_batch(running)
            yield _on_device(batch, running)
        running.issue_share(self._turn)
        self._controller.end_micro_batches(running, self._share, len(batches))


def _turns(
    position: Position, controller: StepController, micro_batch_size: int | None
) -> Generator[tuple[Pass, Turn, Ticket], None, None]:
    """The turns of a new pass in which this worker has a batch."""
    source, outer = position.source, position.latest
    is_ragged = source.plan.tail == "ragged"
    if source.group.inside_join:
        source.group.barrier(Call(Op.LOADER, "starting a pass"), everyone=True)
    running = position.begin_pass(micro_batch_size)
    controller.loops.begin_pass(running)
    try:
        while (turn := running.next_turn()) is not None:
            position.return_to(running)
            if turn.batches:
                share = running.issue_share(turn)
                controller.begin_turn(running)
                yield running, turn, share
                if not running.active:
                    raise AbreastError("run.load was called during this loop; leave the loop and start anew")
                controller.end_turn(running)
            if is_ragged and source.shared and not turn.smallest:
                controller.join.wait_for_others()  # those who sat this turn out catch up
        position.return_to(running)
        if is_ragged:
            controller.join.wait_for_others()
    except Exception as error:
        source.group.watch.report_data_error(error)
        raise
    finally:
        controller.end_turn(running)
        position.end_pass(running, outer)
        controller.loops.end_pass(running)


def _on_device(batch: Batch, running: Pass) -> Any:
    device = running.source.group.device
    return batch.data if device.type == "cpu" else to_device(batch.data, device)
