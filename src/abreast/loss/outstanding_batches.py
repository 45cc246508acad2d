"""The batches that a loop may be working on, judging only by the order in which it has done things."""

from collections import deque
from dataclasses import dataclass, field

from abreast.data.passes import Pass
from abreast.loss.batches import YieldedBatch

_MAX_READ_AHEAD = 64


@dataclass(eq=False, slots=True)
class _Recent:
    """The latest batches of one pass."""

    batches: deque[YieldedBatch] = field(default_factory=lambda: deque(maxlen=_MAX_READ_AHEAD + 1))
    ahead: int = 0  # how many the loop may have read beyond the one that it works on
    unused: int = 0  # those that came in a row before the newest, with no use in between
    was_turn_used: bool = False  # whether any earlier micro-batch of the newest turn has been

    def candidates(self) -> list[YieldedBatch]:
        return [self.batches[-1]] if not self.ahead else list(self.batches)[-1 - self.ahead :]


class OutstandingBatches:
    """Keeps the batches that the loop may still be working on.

    A pass is *current* from when it yields a batch until an update is made and another pass yields one. Its
    newest batch is outstanding. So are earlier ones, if the loop has been seen to take several batches before
    it uses any: it may be reading ahead, or it may only have skipped them.
    """

    def __init__(self) -> None:
        self._recent: dict[Pass, _Recent] = {}  # of running and of current passes
        self._current: dict[Pass, _Recent] = {}
        self._stale: set[Pass] = set()  # current ones that have yielded nothing since the last update

    def batches(self) -> list[YieldedBatch]:
        found = self._all_batches()
        return [yielded for yielded in found if not yielded.is_unopened] or found

    def _all_batches(self) -> list[YieldedBatch]:
        found = [yielded for recent in self._current.values() for yielded in recent.candidates()]
        if not any(own.active for own in self._current):
            # Back in an outer loop. An iterator that was kept after a look at its first batch is none.
            for own, recent in reversed(self._recent.items()):
                if own.active and (own.is_loop or not found):
                    return found + recent.candidates()
        return found

    def add(self, yielded: YieldedBatch) -> None:
        origin = yielded.origin
        recent = self._recent.pop(origin, None) or self._take_over(origin)
        self._recent[origin] = recent
        if recent.batches:
            previous = recent.batches[-1]
            if previous.info.is_in_turn_of(yielded.info):
                recent.batches.pop()  # a micro-batch takes the place of its share, and the other way round
                recent.was_turn_used |= previous.used
                if yielded.info.micro_batch is None:
                    yielded.is_unopened, yielded.used = False, recent.was_turn_used
            else:
                recent.was_turn_used = False
                recent.unused = 0 if previous.used else recent.unused + 1
                recent.ahead = min(max(recent.ahead, recent.unused), _MAX_READ_AHEAD)
                if previous.origin.trained_on is not None and previous.used:
                    self._drop(self._stale | self._trained_before(origin))
        recent.batches.append(yielded)
        self._drop(self._stale - {origin})
        self._stale.clear()
        self._current[origin] = recent

    def record_use(self, known: frozenset[YieldedBatch]) -> None:
        """Record that something was computed, from the `known` batches and perhaps from others."""
        for own, recent in self._recent.items():
            if own in self._current or own.active:
                recent.batches[-1].used = True
            if recent.ahead:
                places = [n for n, yielded in enumerate(reversed(recent.candidates())) if yielded in known]
                if places:
                    recent.ahead = max(places) if own.active or min(places) else 0

    def record_update(self) -> None:
        self._stale = set(self._current)
        for own, recent in list(self._current.items()):
            if not own.active and own.exhausted:  # the loop is working off what it had read ahead
                recent.ahead -= 1
                if recent.ahead < 0:
                    self._drop({own})

    def end_pass(self, ended: Pass) -> None:
        recent = self._recent.get(ended)
        if recent is None:
            return
        was_used = any(yielded.used for yielded in recent.batches)
        # `batch = next(iter(loader))` ends its pass at once, and then uses the batch.
        is_look = ended.num_turns == 1 and not was_used
        if not (is_look or (was_used and recent.ahead)):
            self._current.pop(ended, None)
        if ended not in self._current:
            del self._recent[ended]
        elif not ended.trained and not is_look:
            self._stale.add(ended)

    def clear(self) -> None:
        self._recent, self._current, self._stale = {}, {}, set()

    def _take_over(self, new: Pass) -> _Recent:
        """Start a new pass's record, with the batches that the loop has read ahead in the one before."""
        for own, recent in list(self._recent.items()):
            if own.source is new.source and not own.active:
                self._drop({own})
                if own.trained and recent.ahead:
                    return recent
            elif own.source is new.source and own.is_peek:
                self._drop({own})
        return _Recent()

    def _trained_before(self, origin: Pass) -> set[Pass]:
        """Return the ended passes whose batches have been used.

        It serves runs in which no updates are seen.
        """
        return {
            own for own, recent in self._current.items() if not own.active and recent.batches[-1].used
        } - {origin}

    def _drop(self, passes: set[Pass]) -> None:
        for own in passes:
            self._current.pop(own, None)
            if not own.active:
                self._recent.pop(own, None)
