"""Following the user's loops, to know the batch that a backward pass or a metric belongs to."""

from dataclasses import dataclass

from abreast.data.passes import Pass
from abreast.data.ticket import Ticket
from abreast.errors import AbreastError
from abreast.progress import Progress


@dataclass
class _MicroBatchLoop:
    """How the loop has used the micro-batches of one pass's current turn."""

    running: bool = True
    window: int = 0  # the backward passes so far on the current micro-batch
    stored_backwards: int | None = None  # those since the micro-batches were read with none in between


class Loops:
    """The current batch is the one that was yielded last, by a pass that is still running."""

    def __init__(self, progress: Progress) -> None:
        self.current: Pass | None = None
        self.finished: Pass | None = None  # the last one to end
        self._progress = progress
        self._running: list[Pass] = []
        self._micro_batches: dict[Pass, _MicroBatchLoop] = {}
        self._backwards_since_end = 0

    @property
    def ticket(self) -> Ticket | None:
        return None if self.current is None else self.current.ticket

    def begin_pass(self, new: Pass) -> None:
        self._running.append(new)

    def begin_turn(self, running: Pass) -> None:
        self.current = running

    def begin_micro_batch(self, running: Pass) -> None:
        self.current = running
        self._micro_batches[running] = _MicroBatchLoop()

    def end_micro_batches(self, running: Pass, count: int) -> None:
        only_read = running.awaits_backward and count > 1
        self._micro_batches[running] = _MicroBatchLoop(
            running=False, stored_backwards=0 if only_read else None
        )

    def end_turn(self, running: Pass) -> bool:
        """Returns whether the loop left this turn's micro-batches half-way."""
        micro_batches = self._micro_batches.pop(running, None)
        return micro_batches is not None and micro_batches.running

    def end_pass(self, ended: Pass) -> None:
        if ended not in self._running:
            return
        self._running.remove(ended)
        self.finished, self._backwards_since_end = ended, 0
        # `batch = next(iter(loader))` ends its pass at once, and then uses the batch.
        if ended.turn == 1 and not (ended.exhausted or ended.trained or self._running):
            return
        if self.current is None or not self.current.active:
            # An iterator that was kept after a look at its first batch is no loop.
            updates = self._progress.updates
            loops = [other for other in self._running if other.is_loop or other.first_update == updates]
            self.current = loops[-1] if loops else None

    def end_all(self) -> None:
        while self._running:
            self._running.pop().end()
        self._micro_batches.clear()
        self.current = self.finished = None

    def take_window(self, inside_no_sync: bool) -> int:
        """The number of the window that a backward pass adds to. Passes inside `no_sync` share the next's."""
        micro_batches = None if self.current is None else self._micro_batches.get(self.current)
        if micro_batches is None:
            return 0
        window = micro_batches.window
        if inside_no_sync:
            return window
        if micro_batches.running:
            micro_batches.window += 1
        elif micro_batches.stored_backwards is not None:
            micro_batches.stored_backwards += 1
            if micro_batches.stored_backwards > 1:
                raise AbreastError("backward ran on stored micro-batches; call it inside `for batch in step`")
        return window

    def check_batch_known(self, weight_was_given: bool) -> None:
        """Batches that were stored, as by `list` or `itertools.cycle`, have lost their sizes."""
        finished = self.finished
        if self.ticket is not None or finished is None:
            return
        if not (finished.had_fillers if weight_was_given else finished.had_uneven_shares):
            return
        self._backwards_since_end += 1
        # One more backward after an epoch, or any number after a validation pass, is on other data.
        if not self._progress.has_trained or (finished.trained and self._backwards_since_end > 1):
            raise AbreastError(
                "backward ran outside the loop over a loader whose shares differ in size, so its batch is "
                "unknown; call run.backward inside the loop, and use `while True: yield from loader` "
                "rather than list or itertools.cycle, or else pass weight= and use drop_last=True"
            )
