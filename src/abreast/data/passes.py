"""One pass over a loader: its turns, the batches that it has handed out, and how far they were trained on."""

import time
from collections.abc import Iterator

from abreast._util.progress import Progress
from abreast.data.batch_info import BatchInfo
from abreast.data.fillers import FillersOnDemand
from abreast.data.plan import Cut
from abreast.data.randomness import LoopGenerators
from abreast.data.row_counts import RowCounts
from abreast.data.seeds import Draws
from abreast.data.source import Place, Request, Source, Trace
from abreast.data.turn import Batch, Turn
from abreast.data.turn_agreement import agreed_turns


class Pass:
    """One iteration over a prepared loader, from its first batch until it is exhausted or dropped."""

    def __init__(
        self,
        source: Source,
        number: int,
        start: Place,
        draws: Draws,
        cut: Cut,
        progress: Progress,
        generators: LoopGenerators,
    ) -> None:
        self.source = source
        self.number = number
        self.start = start
        self.epoch = start.epoch
        self.draws = draws
        self.cut = cut
        self.turn = start.turn
        self.position = start.position  # in the source's batches, after the current turn
        self.dealt_at = 0  # as in `Turn`, of the furthest so far
        self.speeds = source.open_speeds()
        self.fillers = FillersOnDemand(source.group)
        self.trace: Trace = {}
        self.row_counts = RowCounts()
        self.info: BatchInfo | None = None  # the latest
        self.trained_on: BatchInfo | None = None  # the furthest that has had a backward pass
        self.trained_at = -1  # the number of updates at the latest such pass
        self.active = True
        self.exhausted = False
        self.knows_of_fillers = False  # whether the script has read `num_real`
        self.is_read_ahead = False  # whether the loop holds batches beyond the one that it trains on
        self.was_read_ahead = False
        self.resumes_training = False  # whether it is the rest of a loaded epoch, and is known to be no look
        self.ended_with: Pass | None = None  # a pass whose end made the loop drop this one, as under `zip`
        self._progress = progress
        self._generators = generators
        self._backwards_at_end = 0
        self._stream = source.group.rank // source.seeds.workers_per_stream

        source.set_epoch(self.epoch)
        generators.enter(self)
        resumed = None if start.source is None else start.source["trace"]
        request = Request(self.epoch, start.position, cut, draws, self.trace, resumed, self.speeds)
        self._turns: Iterator[Turn] = source.turns(request)
        if source.group.size > 1 and source.must_agree(cut.size):
            self._turns = agreed_turns(self._turns, source, start.position)

    @property
    def trained(self) -> bool:
        return self.trained_on is not None

    @property
    def num_turns(self) -> int:
        """The turns that it has read, without those before a resume."""
        return self.turn - self.start.turn

    @property
    def is_loop(self) -> bool:
        """Whether the script has done more with it than look at its first batch."""
        return self.num_turns > 1 or self.trained

    @property
    def is_peek(self) -> bool:
        """Whether the script keeps its iterator after the first batch, and has not trained on that."""
        return self.active and self.num_turns == 1 and not self.trained

    @property
    def awaits_backward(self) -> bool:
        """Whether the latest turn has had no backward pass yet."""
        return self.info is not None and (self.trained_on is None or self.trained_on.turn < self.info.turn)

    @property
    def is_empty_remainder(self) -> bool:
        """Whether it is what was left of a loaded epoch, and had no batch, or none that the loop wanted."""
        is_empty = not self.num_turns or (self.resumes_training and not self.trained)
        return self.exhausted and self.start.position > 0 and is_empty

    @property
    def is_finished(self) -> bool:
        """Whether the loop is done with it, by Note [Epochs]. Batches that it has read ahead are due."""
        if self.ended_with is not None:
            return self.ended_with.is_finished
        is_abandoned = not self.active and self._progress.backwards > self._backwards_at_end
        has_batches_due = self.is_read_ahead and self.awaits_backward
        return (self.exhausted or is_abandoned) and not has_batches_due

    def next_turn(self) -> Turn | None:
        self._generators.stop_sharing()
        watch = self.source.group.watch
        start = time.monotonic() - watch.wait_seconds
        turn = next(self._turns, None)
        self.source.seconds += time.monotonic() - watch.wait_seconds - start
        if turn is None:
            self.exhausted = True
            return None
        self.turn += 1
        self.position, self.dealt_at = turn.position, max(self.dealt_at, turn.dealt_at)
        turn.batches.sort(key=lambda batch: batch.filler)  # a collator may have emptied any micro-batch
        self.row_counts.add(turn.batches)
        if self.cut.in_chunks:
            self.seed_chunks("turn")
        else:
            seed = self.draws.derive("loop", self.epoch, self.turn, self._stream)
            self._generators.begin_turn(seed, self._progress.steps)
        return turn

    def enter_share(self, turn: Turn) -> BatchInfo:
        """Describe this worker's whole share of the current turn, and make that the current batch."""
        rows = num_real = filler_rows = 0
        for batch in turn.batches:
            rows += batch.weight
            num_real += batch.num_real
            filler_rows += batch.size - batch.weight
        identity, places = (self.source.number, self.number, self.turn, None), _places_of(turn.batches)
        self.info = BatchInfo(
            *identity,
            self.position,
            rows,
            num_real,
            filler_rows,
            turn.smallest,
            places=places,
            batch_size=turn.batch_size,
            tokens=turn.batches[0].tokens if len(turn.batches) == 1 else 0,
            indices=_indices_of(turn.batches),
        )
        return self.info

    def enter_micro_batch(self, share: BatchInfo, batch: Batch, index: int, ends_turn: bool) -> BatchInfo:
        self.info = share._replace(
            micro_batch=index,
            rows=batch.weight,
            num_real=batch.num_real,
            filler_rows=batch.size - batch.weight,
            ends_turn=ends_turn,
            chunk=batch.chunk,
            places=_places_of([batch]),
            work=batch.work,
            tokens=batch.tokens,
            indices=batch.indices,
        )
        return self.info

    def seed_chunks(self, *place: object) -> None:
        """Seed the loop's generators from the turn and this place in it, alike on any number of workers."""
        self._generators.seed_for_chunks(self.draws.derive("chunks", self.epoch, self.position, *place))

    def mark_trained(self, info: BatchInfo) -> None:
        self.trained_at = self._progress.updates
        if self.trained_on is None or info.turn > self.trained_on.turn:
            self.trained_on, self.is_read_ahead = info, info.turn < self.turn
            self.was_read_ahead |= self.is_read_ahead

    def end(self) -> None:
        if self.active:
            self.active, self._backwards_at_end = False, self._progress.backwards
            self._generators.leave(self)
            self._turns = iter(())  # which lets loader workers go


def _places_of(batches: list[Batch]) -> tuple[int, ...] | None:
    if not batches or batches[0].places is None:
        return None
    return tuple(place for batch in batches for place in batch.row_places)


def _indices_of(batches: list[Batch]) -> tuple[object, ...] | None:
    if len(batches) == 1 or not batches or batches[0].indices is None:
        return batches[0].indices if batches else None
    return tuple(index for batch in batches for index in batch.indices or ())
