"""Deciding how each backward pass counts, and whether it communicates. No other code decides that."""

from collections.abc import Callable, Collection, Hashable

import torch

from abreast._util.progress import Progress
from abreast._util.scalars import Scalar
from abreast.comm.topology import Topology
from abreast.errors import AbreastError
from abreast.loss import claims
from abreast.loss.attribution import Attribution
from abreast.loss.exchange import Exchange, Place
from abreast.loss.global_values import GlobalValues
from abreast.loss.late_checks import LateChecks
from abreast.loss.losses import Losses, Position
from abreast.loss.running_loops import RunningLoops
from abreast.loss.weights import Weighing
from abreast.parallel.strategy import BackwardPlan
from abreast.run.registry import Registry
from abreast.step.batch_tracker import BatchTracker
from abreast.step.chunks import ChunkLoops

_RAISED_HAND = "a raised hand"


class BackwardPlanner:
    """Makes the plan of each backward pass, and checks all workers' claims at its reduction."""

    def __init__(
        self,
        topology: Topology,
        registry: Registry,
        progress: Progress,
        tracker: BatchTracker,
        loops: RunningLoops,
        chunks: ChunkLoops,
        exchange: Exchange,
        needs_chunks: bool,
    ) -> None:
        self.exchange = exchange
        self.losses = Losses(topology, tracker.watch, self.exchange, self._find_place)
        self.values = GlobalValues(topology, self.exchange)
        self.late_checks = LateChecks(may_wait=not topology.workers.is_stream_ordered)
        self.is_inside_no_sync = False
        self.raises_hand: Callable[[], bool] = lambda: False  # an integration's; each backward asks it
        self.saw_a_hand = False  # whether any worker's was raised in the latest reduction
        self._registry = registry
        self._progress = progress
        self._tracker = tracker
        self._loops = loops
        self._chunks = chunks
        self._needs_chunks = needs_chunks
        self._batches_before = 0  # in the window of the latest pass
        self._accepted_claims: frozenset[Hashable] = frozenset()

    def position(self, open_windows: Collection[int]) -> Position:
        """Find the next pass's window. It communicates outside `no_sync()`, if its batch ends its turn."""
        loops, window = self._loops, self._loops.window()
        info = None if loops.current is None else loops.current.info
        communicates = not self.is_inside_no_sync and (info is None or info.ends_turn)
        return Position(
            window,
            communicates,
            window in open_windows,
            self.is_inside_no_sync,
            loops.is_inside_micro_batches,
        )

    def plan(
        self,
        loss: torch.Tensor | None,
        attribution: Attribution,
        weighing: Weighing,
        factor: Scalar,
        position: Position,
    ) -> BackwardPlan:
        chunk = self._chunks.current_chunk
        if chunk is None and self._needs_chunks:
            raise AbreastError(
                "bitwise=True sums gradients chunk by chunk, and this backward is in none; call it inside "
                "`for batch in step`, where `step` comes from loader.steps(chunk_size=...)"
            )
        self._batches_before = (
            self._batches_before + 1 if position.continues and position.is_among_batches else 0
        )
        stated = self._tracker.begin_backward(loss, attribution, weighing, self._batches_before)
        self._tracker.running_factor = factor
        self.late_checks.add(weighing)
        stated += [*self._chunks.objections(attribution.known), *self.late_checks.claims_due()]
        if position.communicates:
            stated += self._tracker.same_batches.claims(attribution.origin)
        if self.raises_hand():
            stated.append(_RAISED_HAND)
        self.saw_a_hand = False
        return BackwardPlan(
            weighing.weight,
            factor,
            position.communicates,
            position.window,
            self._loops.turn,
            self._progress.steps,
            weighing.summed,
            weighing.claiming(stated).claims,
            weighing.drops,
            chunk,
            weighing.divisor,
        )

    def plan_nothing(self, window: int, turn: int) -> BackwardPlan:
        """Plan the end of a window, on a worker that has skipped its last backward pass."""
        self.late_checks.add(weighing := self.losses.weigh_nothing(window))
        stated = frozenset(self.late_checks.claims_due())
        return BackwardPlan(
            0, 0, True, window, turn, self._progress.steps, claims=stated, divisor=weighing.divisor
        )

    def check_claims(self, stated: frozenset[Hashable]) -> None:
        self.late_checks.forget_reported(stated)
        self.saw_a_hand = _RAISED_HAND in stated
        self._tracker.same_batches.hear(stated)
        self.losses.hear(stated)
        self.values.hear(stated)
        if stated is not self._accepted_claims:  # the same object comes for as long as nothing changes
            claims.check(stated, "backward")
            self._accepted_claims = stated

    def _find_place(self) -> Place:
        groups = (
            group for prepared in self._registry.optimizers for group in prepared.optimizer.param_groups
        )
        rates = tuple(rate for group in groups if isinstance(rate := group.get("lr"), float))
        site = self._tracker.watch.scene.steered_at
        return Place(self._loops.turn, self._progress.steps, rates, None if site is None else str(site))
