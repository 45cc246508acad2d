"""Following the user's loops over turns and micro-batches, which decide where a window ends."""

from dataclasses import dataclass

from abreast.data.passes import Pass
from abreast.loss.attribution import Attribution

_MAX_FINISHED = 8


@dataclass
class _MicroBatchLoop:
    """How the loop has used the micro-batches of one pass's current turn."""

    running: bool = True
    window: int = 0  # the backward passes so far on the current micro-batch
    expects_use: bool = False  # whether the current one has real samples, and nothing has been done with it
    read_ahead: bool = False  # whether such a one was followed by the next
    late_backwards: int = 0  # after the loop over them


class RunningLoops:
    """Knows which pass the loop is in, and how it has used the micro-batches of the current turn."""

    def __init__(self) -> None:
        self.current: Pass | None = None  # the running one that yielded last
        self.finished: list[Pass] = []  # the last ones to end, oldest first, but for looks at a first batch
        self.just_finished = False  # whether nothing has been computed since
        self._running: list[Pass] = []
        self._micro_batches: dict[Pass, _MicroBatchLoop] = {}

    @property
    def turn(self) -> int:
        return 0 if self.current is None or self.current.info is None else self.current.info.turn

    @property
    def is_inside_micro_batches(self) -> bool:
        """Whether the loop is going through micro-batches of a given size, even if there is only one."""
        micro_batches = self._current_micro_batches()
        is_cut = self.current is not None and not self.current.cut.leaves_shares_whole
        return is_cut and micro_batches is not None and micro_batches.running

    def begin_pass(self, new: Pass) -> None:
        self._running.append(new)

    def begin_turn(self, running: Pass) -> None:
        self.current, self.just_finished = running, False

    def begin_micro_batch(self, running: Pass) -> None:
        assert running.info is not None
        before = self._micro_batches.get(running) if running.info.micro_batch else None
        read_ahead = before is not None and (before.read_ahead or before.expects_use)
        self._micro_batches[running] = _MicroBatchLoop(
            expects_use=running.info.rows > 0, read_ahead=read_ahead
        )
        self.current = running

    def end_micro_batches(self, running: Pass) -> None:
        if running in self._micro_batches:
            self._micro_batches[running].running = False

    def record_use(self) -> None:
        self.just_finished = False
        for micro_batches in self._micro_batches.values():
            micro_batches.expects_use = False

    def end_turn(self, running: Pass) -> bool:
        """Forget a turn, and return whether the loop left its micro-batches half-way."""
        micro_batches = self._micro_batches.pop(running, None)
        return micro_batches is not None and micro_batches.running

    def end_pass(self, ended: Pass) -> None:
        if ended not in self._running:
            return
        self._running.remove(ended)
        if ended.exhausted or ended.is_loop:
            others = [own for own in self.finished[-_MAX_FINISHED:] if own.source is not ended.source]
            self.finished, self.just_finished = [*others, ended], True
        if self.current is ended:
            # An iterator that was kept after a look at its first batch is no loop, unless it is the only one.
            loops = [other for other in self._running if other.is_loop] or self._running
            self.current = loops[-1] if loops else None

    def end_all(self) -> None:
        while self._running:
            self._running.pop().end()
        self._micro_batches.clear()
        self.current, self.finished = None, []

    def window(self) -> int:
        """Return the number of the window that the next backward pass adds to."""
        micro_batches = self._current_micro_batches()
        return micro_batches.window if micro_batches is not None and micro_batches.running else 0

    def next_window(self) -> None:
        """Move on after a backward pass outside `no_sync`. Those inside it share the window of the next."""
        if (micro_batches := self._current_micro_batches()) is not None:
            micro_batches.window += 1

    def is_late_micro_batch(self, attribution: Attribution) -> bool:
        """Say whether a backward is on a micro-batch whose loop, and with it the window, is over."""
        micro_batches = self._current_micro_batches()
        if micro_batches is None or micro_batches.running or not micro_batches.read_ahead:
            return False
        assert self.current is not None
        micro_batches.late_backwards += 1
        is_known = any(yielded.info.micro_batch is not None for yielded in attribution.known)
        # One backward on all of them, joined, is sound.
        return is_known or not self.current.awaits_backward or micro_batches.late_backwards > 1

    def _current_micro_batches(self) -> _MicroBatchLoop | None:
        return None if self.current is None else self._micro_batches.get(self.current)
