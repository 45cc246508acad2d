"""One trip through a loader."""

import time
from collections.abc import Iterator

from abreast import rng
from abreast.data.agreement import agreed_turns
from abreast.data.randomness import RandomScopes
from abreast.data.source import Place, Source, Trace
from abreast.data.ticket import Ticket
from abreast.data.turn import Batch, Turn
from abreast.progress import Progress

_MAX_RUNS = 10_000


class Handouts:
    """The rows that a worker was given in each turn of a pass, so that results can be put in order."""

    def __init__(self) -> None:
        self.rows = 0
        self.num_real = 0
        self.runs: list[list[int]] | None = []  # of [rows, real rows, turns]; None once there are too many

    def add(self, batches: list[Batch]) -> None:
        rows = num_real = 0
        for batch in batches:
            rows += batch.size
            num_real += batch.num_real
        self.rows += rows
        self.num_real += num_real
        if self.runs is None:
            return
        if self.runs and self.runs[-1][:2] == [rows, num_real]:
            self.runs[-1][2] += 1
        elif len(self.runs) < _MAX_RUNS:
            self.runs.append([rows, num_real, 1])
        else:
            self.runs = None


class Pass:
    """It reads turns and issues tickets. Nothing but its own methods changes it."""

    def __init__(
        self,
        source: Source,
        number: int,
        start: Place,
        micro_batch_size: int | None,
        progress: Progress,
        scopes: RandomScopes,
    ) -> None:
        self.source = source
        self.number = number
        self.epoch = start.epoch
        self.turn = 0
        self.position = start.position  # in the source's batches, after the current turn
        self.previous_position = start.position
        self.trace: Trace = {}
        self.handouts = Handouts()
        self.ticket: Ticket | None = None  # the latest
        self.active = True
        self.exhausted = False
        self.trained = False
        self.awaits_backward = False  # whether none has run in the current turn
        self.had_uneven_shares = False
        self.had_fillers = False  # on any worker
        self.first_update = self.last_update = progress.updates
        self._progress = progress
        self._scopes = scopes
        self._final_random_state: rng.State | None = None

        source.set_epoch(self.epoch)
        seed = rng.derive("loop", source.seeds.base, source.group.rank, self.epoch, self.first_update)
        scopes.enter(self, seed, start.random)
        resumed = None if start.source is None else start.source["trace"]
        self._turns: Iterator[Turn] = source.turns(
            self.epoch, start.position, micro_batch_size, self.trace, resumed
        )
        if source.group.size > 1 and source.must_agree(micro_batch_size):
            self._turns = agreed_turns(self._turns, source, start.position)

    @property
    def is_epoch(self) -> bool:
        """A look at the first batch, with no training, is not one."""
        return self.exhausted or self.is_loop or self.first_update != self._progress.updates

    @property
    def is_loop(self) -> bool:
        return self.turn > 1 or self.trained

    @property
    def random_state(self) -> rng.State | None:
        return self._scopes.state_of(self) if self.active else self._final_random_state

    def next_turn(self) -> Turn | None:
        watch = self.source.group.watch
        start = time.monotonic() - watch.wait_seconds
        turn = next(self._turns, None)
        self.source.seconds += time.monotonic() - watch.wait_seconds - start
        if turn is None:
            self.exhausted = True
            return None
        self.turn += 1
        self.previous_position, self.position = self.position, turn.position
        self.awaits_backward = bool(turn.batches)
        self.had_uneven_shares |= turn.smallest != turn.largest
        self.had_fillers |= not turn.smallest and self.source.plan.tail != "ragged"
        self.handouts.add(turn.batches)
        return turn

    def issue_share(self, turn: Turn) -> Ticket:
        """The ticket of this worker's whole share of the current turn."""
        rows = num_real = filler_rows = 0
        for batch in turn.batches:
            rows += batch.weight
            num_real += batch.num_real
            filler_rows += batch.size - batch.weight
        identity = (self.source.number, self.number, self.turn)
        self.ticket = Ticket(*identity, rows, num_real, filler_rows, turn.smallest, turn.largest)
        return self.ticket

    def issue_micro_batch(self, share: Ticket, batch: Batch, is_last: bool) -> Ticket:
        self.ticket = share._replace(
            rows=batch.weight,
            num_real=batch.num_real,
            filler_rows=batch.size - batch.weight,
            ends_turn=is_last,
        )
        return self.ticket

    def note_backward(self) -> None:
        self.trained, self.awaits_backward = True, False

    def end(self) -> None:
        if self.active:
            self.active = False
            self.last_update = self._progress.updates
            self._final_random_state = self._scopes.leave(self)
            self._turns = iter(())  # which lets loader workers go
