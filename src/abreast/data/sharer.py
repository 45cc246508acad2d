"""`run.share`, which makes turns of a script's own global batches, and chooses what its draws come from.

The shares that are trained on are one pass, which never ends. Those under `no_grad` are a *look*, which ends
when training goes on, or when the script pools what it has collected over it.

Note [Draws around a share]: the script draws its next global batch from the global generators, so those must
stay alike on all workers, and move as in one process. But dropout and noise must differ by worker. So the
worker's *own* numbers take their place only for a while: from `share` to the end of the next forward or
backward, in later forwards, and in later draws of torch that the share has sized. A draw of torch for a whole
global batch is never the worker's own.
"""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from abreast._util import rng
from abreast._util.progress import Progress
from abreast.comm.topology import Topology
from abreast.data.given_batches import GivenBatches
from abreast.data.listener import LoopListener
from abreast.data.passes import Pass
from abreast.data.plan import Cut, Plan
from abreast.data.randomness import LoopGenerators
from abreast.data.seeds import Draws, Seeds
from abreast.data.source import Place
from abreast.errors import AbreastError

_DECISIONS = 64  # the random words that a loop may use for branches and factors, which are best alike on all


class Sharer:
    """The implementation of `Run.share`."""

    def __init__(
        self, topology: Topology, seeds: Seeds, generators: LoopGenerators, progress: Progress
    ) -> None:
        plan = Plan("samples", "exact", topology.data_rank, topology.data_size, None)
        self._source = GivenBatches(plan, topology.workers, seeds)
        self._seeds = seeds
        self._generators = generators
        self._progress = progress
        self._listener: LoopListener | None = None  # from the first share on
        self._passes: dict[bool, Pass] = {}  # by whether they may train
        self._num_passes = 0
        self.has_compiled_code = False  # then a forward may go unnoticed
        self._is_lingering = False  # whether the own draws go on only for such a forward
        self._fetches_ahead = False  # whether a backward has come after the share that followed its own
        self._own: Pass | None = None  # the one whose own numbers the generators hold, if any
        self._num_seeded = Counter[tuple[bool, str]]()  # since the last step
        self._after_latest: rng.State | None = None  # the outer state, once the latest batch was drawn
        self._after_forward: rng.State | None = None  # and after the latest forward that trains on it

    @property
    def is_used(self) -> bool:
        return self._listener is not None

    def share(self, batch: Any, listener: LoopListener) -> Any:
        trains, source = torch.is_grad_enabled(), self._source
        self._leave_own_draws()
        self._is_lingering, self._after_forward = False, None
        if trains:  # until the batch has been trained on; a failure's record may be made in the next call
            self._generators.state_to_resume = self._after_latest
        source.feed(batch)
        if not (self.is_used or self._seeds.num_loaders):
            self._seeds.agree(source.group)
        self._listener = listener
        if trains:
            self.end_look()
        else:
            self._generators.state_to_catch_up = None  # the script evaluates again
        self._after_latest = self._generators.outer_state()
        running = self._passes.get(trains)
        if running is None or not running.active:
            self._num_passes += 1
            running = Pass(
                source, self._num_passes, Place(0), Draws(0), Cut(), self._progress, self._generators
            )
            self._passes[trains] = running
            listener.begin_pass(running)
        listener.end_turn(running)
        listener.ask_for_turn(running)
        self._generators.enter(running)
        turn, self._own = running.next_turn(), running
        assert turn is not None
        self._use_own_draws("share")
        listener.begin_turn(running, turn)
        listener.yield_share(running, running.enter_share(turn), turn.batches[0].data)
        return turn.batches[0].data

    def end_look(self, among: Container[Pass] | None = None) -> None:
        """End the running look, if there is one, and it is `among` these passes."""
        look = self._passes.get(False)
        if look is None or not look.active or (among is not None and look not in among):
            return
        assert self._listener is not None
        if self._own is look:
            self._leave_own_draws()
        look.exhausted = True
        self._listener.end_turn(look)
        look.end()
        self._listener.end_pass(look)

    def after_backward(self, trained: Iterable[tuple[Pass, int]]) -> None:
        """End the own draws after a backward on these turns of passes, unless a forward may need them."""
        turns = [turn for running, turn in trained if running is self._passes.get(True)]
        self._catch_up()
        self._fetches_ahead |= bool(turns) and max(turns) < self._passes[True].turn
        if not self._fetches_ahead:
            self._generators.state_to_resume = None
        self._is_lingering = self._fetches_ahead and self.has_compiled_code
        if not self._is_lingering:
            self._leave_own_draws()

    def after_step(self) -> None:
        self.end_look()
        self._num_seeded.clear()
        if self._own is not None:
            self._use_own_draws("share")

    def begin_forward(self, is_on_a_share: bool, has_its_size: bool) -> bool:
        """Let a forward of a share's turn draw this worker's own numbers, and return whether it does."""
        trains_on_share = (is_on_a_share or has_its_size) and torch.is_grad_enabled()
        if trains_on_share and self._after_forward is not None and not self._generators.num_passes:
            self._refuse_common_noise(self._after_forward)
        if not is_on_a_share and self._own is None:
            return False
        self._catch_up()
        self._use_own_draws("forward")
        return True

    def end_forward(self) -> None:
        self._leave_own_draws()
        if torch.is_grad_enabled() and self._seeds.workers_per_stream < self._source.group.size:
            self._after_forward = self._generators.outer_state()

    def _refuse_common_noise(self, before: rng.State) -> None:
        """Raise if NumPy or Python has drawn more for a later forward than a decision would take."""
        now = self._generators.outer_state()
        for name, library in (("numpy", "NumPy"), ("python", "Python")):
            if rng.has_drawn_more_than(_DECISIONS, name, before, now):
                self._after_forward = None
                raise AbreastError(
                    f"{library} has drawn random numbers between two forwards of one run.share, where its "
                    "generator is kept alike on all workers. Draw noise with torch, or for the global batch "
                    "before run.share. For anything else, use a generator of your own"
                )

    def around_draw(self, is_for_share: bool, size: int | None) -> contextlib.AbstractContextManager[None]:
        """Choose the numbers of a draw of torch. `size` is that of its first axis, or None for indices."""
        if self._own is None and is_for_share:
            return self._own_draws("draw")
        is_global = size is None or self._is_lingering or self.is_global_size(size)
        if self._own is not None and is_global and not is_for_share:
            return self._outer_draws()
        return contextlib.nullcontext()

    def is_global_size(self, size: int) -> bool:
        return size in self._source.sizes_seen

    def _catch_up(self) -> None:
        """Skip what the saved run drew between fetching a batch ahead and saving, as to evaluate."""
        generators = self._generators
        if generators.state_to_catch_up is not None and self.is_used:
            generators.update_outer(generators.state_to_catch_up)
            self._after_latest, generators.state_to_catch_up = generators.outer_state(), None

    @contextlib.contextmanager
    def _own_draws(self, purpose: str) -> Iterator[None]:
        self._use_own_draws(purpose)
        try:
            yield
        finally:
            self._leave_own_draws()

    @contextlib.contextmanager
    def _outer_draws(self) -> Iterator[None]:
        self._leave_own_draws()
        try:
            yield
        finally:
            self._use_own_draws("share")

    def _use_own_draws(self, purpose: str) -> None:
        """Seed the generators anew, by counts that a run which was resumed after a step has too."""
        if self._own is None or not self._own.active:
            self._own = next((running for running in self._passes.values() if running.active), None)
            if self._own is None:
                return
            self._generators.enter(self._own)
        key = (torch.is_grad_enabled(), purpose)
        self._num_seeded[key] += 1
        stream = self._source.group.rank // self._seeds.workers_per_stream
        seed = rng.derive("share", self._seeds.common, stream, key, self._num_seeded[key])
        self._generators.begin_turn(seed, self._progress.steps)

    def _leave_own_draws(self) -> None:
        if self._own is not None:
            self._generators.leave(self._own)
            self._own = None
