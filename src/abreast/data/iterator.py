"""The iterator of a prepared loader, which reads a pass's turns and reports them to the run."""

import abc
import gc
import itertools
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from abreast.comm import Call, Op
from abreast.data.listener import LoopListener
from abreast.data.passes import Pass
from abreast.data.plan import Cut
from abreast.data.position import Position
from abreast.data.turn import Turn
from abreast.errors import AbreastError, MismatchError, warn

T = TypeVar("T")

# Only a script that calls `next` by hand sees it.
_NOTHING_LEFT = (
    "the checkpoint was saved in this epoch's last turn, so no batch of it is left; after run.load, call "
    "loader.set_epoch with the number of whole epochs that are done, such as run.step // len(loader) where "
    "each batch is an update. To only look at the data, do so under torch.no_grad()"
)
_CYCLED_REMAINDER = (
    "itertools.cycle cannot go past the end of a resumed epoch, since it would repeat only what was left of "
    "that; use a generator with `while True: yield from loader` in its place"
)


class TurnIterator(abc.ABC, Generic[T]):
    """Yields the turns in which this worker has a batch. The pass begins with the first `next`."""

    def __init__(self, position: Position, listener: LoopListener, cut: Cut) -> None:
        self._position = position
        self._listener = listener
        self._cut = cut
        self._pass: Pass | None = None
        self._turn: Turn | None = None
        self._error: str | None = None  # what the data raised
        self._closed = False
        self._is_cycled_remainder = False
        self._empty_remainders = position.open_iterator()

    def __iter__(self) -> "TurnIterator[T]":
        return self

    def __next__(self) -> T:
        with self._listener.loading():
            return self._next_turn()

    def _next_turn(self) -> T:
        if self._error is not None:
            raise self._cannot_go_on()
        if self._closed:
            raise StopIteration
        if self._pass is not None and not self._pass.active:
            self.close()
            raise AbreastError("run.load was called during this loop; leave the loop and start anew")
        try:
            running = self._advance()
        except BaseException as error:
            self._position.source.group.watch.report_data_error(error)
            self._error = repr(error)
            self.close()
            raise
        if self._turn is None:
            self.close()
            if self._is_cycled_remainder:
                raise AbreastError(_CYCLED_REMAINDER)
            raise (
                StopIteration(_NOTHING_LEFT)
                if running.start.position and not running.num_turns
                else StopIteration
            )
        self._listener.begin_turn(running, self._turn)
        return self._deliver(running, self._turn)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._pass is not None:
            self._listener.end_turn(self._pass)
            self._position.end_pass(self._pass)
            self._listener.end_pass(self._pass)
        self._position.close_iterator(self._empty_remainders)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, modules have lost their globals
            self.close()

    @abc.abstractmethod
    def _deliver(self, running: Pass, turn: Turn) -> T: ...

    def _advance(self) -> Pass:
        """Go to the next turn with a batch, or to the end, where the turn is None."""
        source, listener = self._position.source, self._listener
        is_ragged = source.plan.tail == "ragged"
        running = self._pass = self._pass or self._begin()
        listener.end_turn(running)
        listener.ask_for_turn(running)
        while True:
            if is_ragged and source.shared and self._turn is not None and not self._turn.smallest:
                listener.wait_for_joined()  # those who sat that turn out catch up
            self._turn = running.next_turn()
            self._position.after_turn(running)
            if self._turn is None and is_ragged:
                listener.wait_for_joined()
            if self._turn is None or self._turn.batches:
                return running

    def _begin(self) -> Pass:
        group = self._position.source.group
        if group.inside_join:
            group.barrier(Call(Op.LOADER, "starting a pass"), everyone=True)
        if self._cut.in_chunks:
            sizes = {"chunk_size": self._cut.size, "max_tokens": self._cut.max_tokens}
            group.check_same(Call(Op.LOADER, "its chunks"), sizes)
        running = self._position.begin_pass(self._listener.adapt(self._cut))
        self._listener.begin_pass(running)
        # Only a refusal depends on the search. With no batch left, nothing else would show the cycle.
        users = gc.get_referrers(self) if running.start.position else ()
        self._is_cycled_remainder = any(type(user) is itertools.cycle for user in users)
        if self._is_cycled_remainder:  # a loop that stops before the epoch's end is right
            warn(_CYCLED_REMAINDER)
        return running

    def _cannot_go_on(self) -> AbreastError:
        """End the run after the data has raised. It raises once, since the loop may catch every error."""
        message = (
            f"the loop went on after its loader had raised {self._error}, but workers cannot skip a batch "
            "together; have the data set return None for a bad sample, and the collate function drop it"
        )
        self._error = None
        warn(message)
        return self._position.source.group.fail(MismatchError(message))
