"""What a prepared loader tells the rest of the run, which `step/loop_events.py` implements."""

from contextlib import AbstractContextManager
from typing import Protocol

from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.plan import Cut
from abreast.data.turn import Turn


class LoopListener(Protocol):
    """Hears what the user's loop takes from its loaders. The methods are in the order of their calls."""

    def loading(self) -> AbstractContextManager[object]:
        """Return a context for the loader's own work, after which the script goes on with a batch."""

    def adapt(self, cut: Cut) -> Cut:
        """Add to a new pass's cut what the run's models and options mean for dealing."""

    def begin_pass(self, running: Pass) -> None: ...

    def begin_turn(self, running: Pass, turn: Turn) -> None: ...

    def yield_share(self, running: Pass, info: BatchInfo, data: object) -> None:
        """Take this worker's whole share of a turn. `data` is None where it comes in micro-batches."""

    def yield_micro_batch(self, running: Pass, info: BatchInfo, data: object, repeat: int) -> None:
        """Take one micro-batch. `repeat` counts the earlier loops over this turn's micro-batches."""

    def end_micro_batches(self, running: Pass) -> None:
        """Take note that the loop has asked for a micro-batch after the last. It may communicate."""

    def leave_micro_batches(self, running: Pass, repeat: int) -> None:
        """Take note that the loop over the micro-batches is over, or was dropped. It must not communicate."""

    def end_turn(self, running: Pass) -> None:
        """Take note that the loop has left a turn. It must not communicate, since a finalizer may call it."""

    def ask_for_turn(self, running: Pass) -> None:
        """Take note that the loop wants the next turn, and communicate as `synchronize` does."""

    def synchronize(self) -> None:
        """Communicate what leaving micro-batches or a turn has left to do. Every worker calls it."""

    def wait_for_joined(self) -> None:
        """Inside `join()`, wait until every worker has come here, and make them all hold the same state."""

    def end_pass(self, ended: Pass) -> None: ...

    def read_length(self, num_micro_batches: int) -> None:
        """Take note that the script has called `len(step)`."""
