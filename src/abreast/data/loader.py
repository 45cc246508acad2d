"""The prepared loader, as the user sees it."""

from collections.abc import Iterable, Iterator
from typing import Any

from abreast.data.iterator import TurnIterator
from abreast.data.listener import LoopListener
from abreast.data.passes import Pass
from abreast.data.plan import Cut
from abreast.data.position import Position
from abreast.data.turn import Turn
from abreast.errors import AbreastError, check_count


class Loader:
    """Yields this worker's share of each batch, on its device. Every worker must iterate it.

    Attributes that it lacks, such as `dataset` and `batch_size`, are those of the original.
    """

    def __init__(self, original: Iterable[Any], position: Position, listener: LoopListener) -> None:
        self.original = original
        self._position = position
        self._listener = listener
        self._length = position.length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        """Count the batches that a whole epoch yields."""
        return self._length.count()

    def __bool__(self) -> bool:
        return not self._length.is_known or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return _BatchIterator(self._position, self._listener, Cut())

    def steps(
        self,
        micro_batch_size: int | None = None,
        *,
        chunk_size: int | None = None,
        max_tokens: int | None = None,
    ) -> "Steps":
        """Iterate by updates. Each is an iterable that yields this worker's share in micro-batches.

        Args:
            micro_batch_size: cuts each worker's share.
            chunk_size: cuts the global batch, and deals whole chunks. Each has its own random numbers,
                collation and BatchNorm statistics, so that those do not depend on the number of workers.
            max_tokens: does the same with chunks of samples of like length, which have at most so many
                tokens with their padding. The loader must have been prepared with `lengths`.
        """
        source, cut = self._position.source, Cut()
        options = {"micro_batch_size": micro_batch_size, "chunk_size": chunk_size, "max_tokens": max_tokens}
        given = {name: value for name, value in options.items() if value is not None}
        if len(given) > 1:
            first, second, *_ = given
            raise ValueError(f"{first} does not go with {second}; chunks are the micro-batches")
        for name, value in given.items():
            check_count(name, value)
            if name != "micro_batch_size":
                source.check_is_exact(name)
            if name == "max_tokens":
                source.check_budget(value)
                cut = Cut(None, True, int(value))
            else:
                cut = Cut(int(value), name == "chunk_size")
        return Steps(self._position, self._listener, cut)

    @property
    def num_real(self) -> int:
        """The real samples in the batch that it yielded last: 0 for a filler, and without padding."""
        latest = self._position.latest
        if latest is None or latest.info is None:
            return 0
        latest.knows_of_fillers = True
        return latest.info.num_real

    @property
    def indices(self) -> list[Any] | None:
        """The data set's indices of the real samples in the batch that it yielded last; None for a stream."""
        latest = self._position.latest
        if not self._position.source.maker.has_indices:
            return None
        return [] if latest is None or latest.info is None else list(latest.info.indices or ())

    @property
    def epoch(self) -> int:
        """The number of the epoch that is running, or else of the next one."""
        return self._position.read_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        check_count("epoch", epoch, 0)
        self._position.set_epoch(epoch)


class Steps:
    """What `loader.steps()` returns: an iterable with one `MicroBatches` for each update."""

    def __init__(self, position: Position, listener: LoopListener, cut: Cut) -> None:
        self._position = position
        self._listener = listener
        self._cut = cut

    def __len__(self) -> int:
        return self._position.length.count()

    def __iter__(self) -> Iterator["MicroBatches"]:
        return _StepIterator(self._position, self._listener, self._cut)


class MicroBatches:
    """This worker's micro-batches of one update. It can be iterated again.

    Backward passes pool, and communicate on the last micro-batch only. Outside a loop over it, the
    current batch is the whole share.
    """

    def __init__(self, running: Pass, turn: Turn, listener: LoopListener) -> None:
        self._pass = running
        self._turn = turn
        self._listener = listener
        self._num_loops = 0
        running.fillers.begin_turn()
        self._share = running.enter_share(turn)
        listener.yield_share(running, self._share, None)

    def __len__(self) -> int:
        length = self._pass.fillers.tell_count(self._turn.batches, self._turn.most_batches)
        self._listener.read_length(length)
        return length

    def __iter__(self) -> Iterator[Any]:
        running, listener = self._pass, self._listener
        if running.turn != self._share.turn:
            raise AbreastError(
                "the loader has gone on to a later turn; use each turn's micro-batches inside it"
            )
        repeat, self._num_loops = self._num_loops, self._num_loops + 1
        try:
            yield from self._micro_batches(repeat)
            # A worker that has skipped its last backward reduces here, still in the loop as the others were.
            with listener.loading():
                listener.yield_share(running, running.enter_share(self._turn), None)
                listener.end_micro_batches(running)
        finally:  # `zip` drops a loop without asking it to end
            if running.turn == self._share.turn and repeat + 1 == self._num_loops:
                listener.leave_micro_batches(running, repeat)
        with listener.loading():
            listener.synchronize()

    def _micro_batches(self, repeat: int) -> Iterator[Any]:
        running, batches = self._pass, self._turn.batches
        device, count = running.source.group.device, len(batches)
        for index, ends_turn in running.fillers.go_through(batches, self._turn.most_batches):
            with self._listener.loading():
                if index >= count:
                    running.row_counts.add_fillers(batches[index].size)
                info = running.enter_micro_batch(self._share, batches[index], index, ends_turn)
                data = batches[index].on_device(device)
                if index + 1 < len(batches):
                    batches[index + 1].start_copy(device)
                self._listener.yield_micro_batch(running, info, data, repeat)
            yield data


class _BatchIterator(TurnIterator[Any]):
    def _deliver(self, running: Pass, turn: Turn) -> Any:
        data = turn.batches[0].on_device(running.source.group.device)
        self._listener.yield_share(running, running.enter_share(turn), data)
        return data


class _StepIterator(TurnIterator[MicroBatches]):
    def _deliver(self, running: Pass, turn: Turn) -> MicroBatches:
        return MicroBatches(running, turn, self._listener)
