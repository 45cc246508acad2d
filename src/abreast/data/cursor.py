"""Where the loop stands: which pass, turn and batch are current, and whose random stream runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from abreast import rng
from abreast.data.source import Trace
from abreast.data.turn import Batch, Turn

_MAX_RUNS = 10_000


@dataclass(eq=False, slots=True)
class Pass:
    """One trip through a loader."""

    epoch: int
    first_update: int
    position: int = 0  # in the source's batches, after the current turn
    previous: int = 0  # and before it
    turn: int = 0
    batch: Batch | None = None
    closing: bool = True  # false on all but the last micro-batch
    lane: int = 0  # backward passes so far on this micro-batch
    stepping: bool = False  # whether a turn's micro-batches were begun and not finished
    unrolled: int | None = None  # backward passes after micro-batches that were only looked at
    trained: bool = False
    fresh: bool = False  # no backward has run in this turn
    uneven: bool = False  # whether shares have differed in size
    someone_idle: bool = False
    fillers: bool = False  # whether any worker has had one
    backwards_after: int = 0  # since it ended
    # Runs of [rows, real rows, turns] that this worker was handed; None once there are too many.
    handed: list[list[int]] | None = field(default_factory=list)
    surplus: int = 0  # rows of fillers and padding among them
    active: bool = True
    complete: bool = False
    last_update: int = 0
    outer: rng.State | None = None  # the random state to go back to
    stream: rng.State | None = None  # its own, once it has ended
    trace: Trace = field(default_factory=dict)

    def advance(self, turn: Turn, ragged: bool) -> None:
        self.previous, self.position = self.position, turn.position
        self.turn += 1
        self.uneven |= turn.smallest != turn.largest
        self.fillers |= not (turn.smallest or ragged)
        self.someone_idle = ragged and not turn.smallest
        self.fresh, self.lane, self.unrolled = bool(turn.batches), 0, None
        rows = real = 0
        for batch in turn.batches:
            rows += batch.size
            real += batch.num_real
        self.surplus += rows - real
        if self.handed and self.handed[-1][:2] == [rows, real]:
            self.handed[-1][2] += 1
        elif self.handed is not None:
            self.handed.append([rows, real, 1])
            self.handed = self.handed if len(self.handed) < _MAX_RUNS else None


class Cursor:
    """Shared by all loaders of a run. The run sets the callbacks."""

    busy_seconds: Callable[[], float]  # a clock that stands still while this worker waits for others
    updates: Callable[[], int]
    has_optimizer: Callable[[], bool]
    on_turn: Callable[[], None]
    flush: Callable[[], None]  # a turn's micro-batches are over
    abandon: Callable[[], None]  # the loop left them half-way
    rest: Callable[[], None]  # a meeting point for workers that ran dry

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.current: Pass | None = None
        self.finished: Pass | None = None  # the last one to end
        self.trained = False
        self.data_seconds = 0.0
        self.passes: list[Pass] = []

    @property
    def batch(self) -> Batch | None:
        return None if self.current is None else self.current.batch

    def is_filler(self) -> bool:
        return self.batch is not None and self.batch.filler

    def note_backward(self) -> None:
        self.trained = True
        if self.current is not None:
            self.current.trained, self.current.fresh = True, False

    def enter(self, new: Pass, seed: int, stream: rng.State | None) -> None:
        """Put the pass's own random stream in place of the global one."""
        new.outer = rng.get_state(self.device)
        self.passes.append(new)
        rng.seed_all(seed, self.device)
        if stream is not None:
            rng.set_state(stream, self.device)

    def leave(self, old: Pass) -> None:
        if not old.active:
            return
        old.stream = self.stream_of(old)
        old.active, old.last_update = False, self.updates()
        index = self.passes.index(old)
        del self.passes[index]
        assert old.outer is not None
        if index == len(self.passes):
            rng.set_state(old.outer, self.device)
        else:  # passes need not end in order
            self.passes[index].outer = old.outer
        if old.stepping:
            self.abandon()
        self.finished = old
        # `batch = next(iter(loader))` ends its pass at once, and then uses the batch.
        lingers = old.turn == 1 and not old.complete and not old.trained and not self.passes
        if not lingers and (self.current is old or self.current is None or not self.current.active):
            # An iterator that was kept after a look at its first batch is no loop.
            loops = [p for p in self.passes if p.turn > 1 or p.trained or p.first_update == self.updates()]
            self.current = loops[-1] if loops else None

    def leave_all(self) -> None:
        while self.passes:
            self.leave(self.passes[-1])
        self.current = self.finished = None

    def stream_of(self, some: Pass) -> rng.State | None:
        return self._state_below(self.passes.index(some) + 1) if some.active else some.stream

    def outer_state(self) -> rng.State | None:
        """The state of the global generators outside all loops."""
        return self._state_below(0)

    def _state_below(self, index: int) -> rng.State | None:
        return self.passes[index].outer if index < len(self.passes) else rng.get_state(self.device)
