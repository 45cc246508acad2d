"""The controller of an update, from backward to the optimizer's step. docs/architecture.md has its phases."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from abreast._torch.graph import leaves_of
from abreast._util.parameters import parameters_of
from abreast._util.progress import Progress
from abreast._util.scalars import Scalar, is_known_to_be
from abreast.comm.topology import Topology
from abreast.errors import AbreastError
from abreast.layers.model_layers import ModelLayers
from abreast.loss import weights
from abreast.loss.attribution import Attribution, BatchAttributor
from abreast.loss.losses import Loss, Position, Verdict
from abreast.loss.running_loops import RunningLoops
from abreast.metrics.pooling import Metrics
from abreast.optim.prepared import Closure, PreparedOptimizer, in_fixed_order
from abreast.parallel import totals
from abreast.parallel.strategy import BackwardOwner, BackwardPlan, GradientSync, Reduction
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.batch_tracker import BatchTracker
from abreast.step.buffer_check import BufferCheck
from abreast.step.chunks import ChunkLoops
from abreast.step.closures import ClosureLosses
from abreast.step.loss_scale import LossScale
from abreast.step.not_finite import NotFinite
from abreast.step.observers import Observer
from abreast.step.pace import Pace
from abreast.step.planner import BackwardPlanner
from abreast.step.replica_check import ReplicaCheck
from abreast.step.shared_draws import SharedDraws
from abreast.step.unprepared_parameters import UnpreparedParameters
from abreast.step.update_counter import UpdateCounter


class Phase(enum.Enum):
    IDLE = enum.auto()  # no gradients wait for a step
    BACKWARD = enum.auto()  # a backward pass is running
    ACCUMULATING = enum.auto()  # a window is open: `.grad` differs by worker, and must not be used
    REDUCED = enum.auto()  # `.grad` holds the global mean, which no step has applied yet


class StepController:
    """Carries out backward passes as its planner decides, and decides whether a step may happen.

    It learns what the loop does from `Run.backward`, from prepared loaders and optimizers, and, for a
    bare `loss.backward()`, from its strategy. Nothing else changes the phase.
    """

    def __init__(
        self,
        topology: Topology,
        registry: Registry,
        settings: Settings,
        make_sync: Callable[[BackwardOwner], GradientSync],
        *,
        progress: Progress,
        tracker: BatchTracker,
        batches: BatchAttributor,
        loops: RunningLoops,
        chunks: ChunkLoops,
        pace: Pace,
        layers: ModelLayers,
        draws: SharedDraws,
        metrics: Metrics,
        replicas: ReplicaCheck,
        loss_scale: LossScale | None,
        not_finite: NotFinite,
        observers: Sequence[Observer],
    ) -> None:
        self.sync = make_sync(self)
        self.sync.before_sum = not_finite.look_at
        self._not_finite = not_finite
        self.planner = BackwardPlanner(
            topology, registry, progress, tracker, loops, chunks, metrics.exchange, settings.bitwise
        )
        self.buffers = BufferCheck(topology.workers, registry, layers, tracker.watch, replicas)
        self._topology = topology
        self._batches = batches
        self._registry = registry
        self._progress = progress
        self._tracker = tracker
        self._loops = loops
        self._chunks = chunks
        self._pace = pace
        self._layers = layers
        self._draws = draws
        self._replicas = replicas
        self._loss_scale = loss_scale
        self._observers = observers
        self._metrics = metrics
        self._closures = ClosureLosses(metrics)
        self._unprepared = UnpreparedParameters(registry.parameters)
        self._phase_outside_windows = Phase.IDLE  # what remains if the open windows are discarded
        self._plan: BackwardPlan | None = None  # of the running backward pass
        self._sequence_was_split = False  # since the last backward pass
        self._has_sparse_gradients = False
        self._updates = UpdateCounter(registry, progress)

    @property
    def phase(self) -> Phase:
        if self._plan is not None:
            return Phase.BACKWARD
        return Phase.ACCUMULATING if self.sync.open_windows else self._phase_outside_windows

    @property
    def is_between_steps(self) -> bool:
        """Whether no gradients are on their way."""
        return self.phase not in (Phase.BACKWARD, Phase.ACCUMULATING)

    @property
    def compression_ratio(self) -> float:
        return self.sync.compression_ratio

    def track(self, indices: range) -> None:
        """Have the strategy reduce the gradients of these new parameters."""
        self.sync.track(indices)
        self.planner.exchange.dtype = totals.weight_dtype(self._registry.parameters.tensors)

    def replace_sync(self, sync: GradientSync) -> None:
        """Change the strategy, as a model that the user has sharded needs when it is prepared."""
        self.check_reduced("prepare")
        self.sync.release()
        self.sync, sync.before_sum = sync, self.sync.before_sum
        sync.track(range(len(self._registry.parameters.tensors)))

    # Backward passes

    def backward(
        self,
        loss: torch.Tensor,
        given: weights.Weight | None,
        batch: object,
        summed: bool,
        retain_graph: bool,
    ) -> None:
        """Carry out `run.backward`. The watch must be paused."""
        sequence, watch, planner = self._topology.sequence, self._tracker.watch, self.planner
        if given is None and not summed and self._sequence_was_split and sequence.size > 1:
            raise AbreastError("the parts of a sequence differ in their targets; pass weight=num_targets")
        self._sequence_was_split = False
        weights.check_is_scalar(loss)
        weights.check_is_counted_once(watch.scene.marks.get(loss), summed)
        self.sync.check_usable()
        root = watch.term_of(loss) if watch.is_enabled else None
        attribution, position = self._batches.of([root], batch), planner.position(self.sync.open_windows)
        known = Loss(loss, root, attribution.origin, given, summed)
        verdict = self._weigh(known, position)
        weighted, stated = planner.values.begin(known, verdict, position)
        weighing = verdict.weighing.claiming(stated)
        weights.check_has_gradient(loss, weighing.weight if verdict.pooled is None else 0)
        if self._topology.workers.size > 1:
            self._unprepared.search(loss)

        # Autograd computes root_gradient · ∇loss, and the strategy multiplies that by the plan's factor, to
        # get weight · ∇loss. With 3 samples and no loss scale, the two are 1 and 3.
        counted = weighing.weight if weighing.factor is None else weighing.factor
        has_samples = not known.origin.is_filler or self._metrics.has_lent_samples  # as of a second loader
        relays = is_known_to_be(counted, 0) and has_samples and self._layers.relays_gradients
        factor, root_gradient = weights.choose_factor(counted, sequence, relays)
        if self._loss_scale is not None and factor:
            factor, root_gradient = factor / self._loss_scale.value, root_gradient * self._loss_scale.value

        plan = self._plan_backward(loss, attribution, weighing, factor, position)._replace(loss=weighted)

        def run_autograd() -> None:
            weights.run_autograd(loss, weighing, root_gradient, retain_graph)
            self._pace.pause()

        self._carry_out(plan, run_autograd)
        self._pace.resume()
        watch.end_backward(retain_graph)
        planner.losses.end_backward(verdict, position)
        if planner.values.write(known, verdict, position, retain_graph):
            self._closures.record_global_loss()

    def bare_backward(self, loss: torch.Tensor, retain_graph: bool) -> bool:
        """Carry out a `loss.backward()` as `run.backward`, unless it reaches none of the run's parameters."""
        with self._tracker.watch.paused():
            is_refused = self._loss_scale is not None or self._topology.sequence.size > 1  # by its first hook
            if is_refused or not any(map(self.sync.listens_to, leaves_of(loss))):
                return False
            self.backward(loss, None, None, False, retain_graph)
        return True

    def _weigh(self, loss: Loss, position: Position) -> Verdict:
        """Weigh a loss. Its weight stays on the device, unless gradients must be scaled or relayed."""
        needs_number = self._loss_scale is not None or self._topology.sequence.size > 1
        try:
            verdict = self.planner.losses.weigh(
                loss, position, None if needs_number else self.sync.unread_weights
            )
        except AbreastError:  # on all workers
            self.sync.discard_windows()
            raise
        weighing = verdict.weighing
        if weighing.drops is not None and self._layers.relays_gradients:  # its NaN would reach the others
            weight = weights.as_number(weighing.weight if weighing.unchecked is None else weighing.unchecked)
            return verdict._replace(weighing=weighing._replace(weight=weight, drops=None, unchecked=None))
        return verdict

    def plan_bare_backward(self) -> BackwardPlan:
        """Plan a backward pass that the watch has not seen begin, such as one from a tensor of gradients."""
        if self._loss_scale is not None:
            raise AbreastError('with precision="fp16" the loss must be scaled; use run.backward(loss)')
        if self._topology.sequence.size > 1:
            raise AbreastError("with sequence parallelism, use run.backward(loss, weight=num_targets)")
        attribution = self._tracker.attribute_unseen()
        weighing = weights.weigh(None, attribution.origin, None)
        self._plan = self._plan_backward(
            None, attribution, weighing, weighing.weight, self.planner.position(self.sync.open_windows)
        )
        return self._plan

    def _plan_backward(
        self,
        loss: torch.Tensor | None,
        attribution: Attribution,
        weighing: weights.Weighing,
        factor: Scalar,
        position: Position,
    ) -> BackwardPlan:
        if position.window == 0:
            self._closures.record_backward(weighing, continues_window=bool(self.sync.open_windows))
        return self.planner.plan(loss, attribution, weighing, factor, position)

    def _carry_out(self, plan: BackwardPlan, run_autograd: Callable[[], None] | None = None) -> None:
        self._plan = plan
        try:
            self.sync.backward(plan, run_autograd)
        finally:
            self._plan = None
            self._tracker.end_backward()

    def check_claims(self, stated: frozenset[Hashable]) -> None:
        self.planner.check_claims(stated)

    def end_backward(self, reduction: Reduction | None, raised: bool) -> None:
        has_joined, self._plan = self._plan is None, None
        self._tracker.end_backward()
        if not (raised or self.planner.is_inside_no_sync):
            self._loops.next_window()
        if reduction is None:
            return
        self._not_finite.end_reduction()
        self._phase_outside_windows = Phase.REDUCED
        self._updates.stepped_since_reduction.clear()
        self._has_sparse_gradients |= bool(reduction.sparse)
        self.planner.values.after_reduction(reduction.loss)
        self._layers.align_buffers(reduction.source, includes_others=self.planner.losses.is_per_worker)
        self._check_overflow(reduction)
        self._replicas.after_reduction(has_joined)
        self.planner.late_checks.after_reduction()
        if self._chunks.current_chunk is None:  # a chunk keeps its own numbers
            self._draws.after_reduction()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.planner.is_inside_no_sync = self.planner.is_inside_no_sync, True
        try:
            yield
        finally:
            self.planner.is_inside_no_sync = before

    def expect_sequence_weight(self) -> None:
        """Make the next backward insist on a weight, since its batch was split along the sequence."""
        self._sequence_was_split = True

    # Turns and windows

    def begin_turn(self) -> None:
        self._draws.begin_turn()
        self._updates.begin_turn()

    def reduce_open_windows(self, turn: int) -> None:
        """Take part in the others' reduction, on a worker that has skipped its last backward pass."""
        if not self.planner.is_inside_no_sync:
            for window in sorted(self.sync.open_windows):
                self._carry_out(self.planner.plan_nothing(window, turn))

    def discard_windows(self) -> None:
        self.sync.discard_windows()

    # Optimizer steps

    def step(self, prepared: PreparedOptimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        watch = self._tracker.watch
        with watch.paused():
            return self._step(prepared, closure and watch.watched(closure), options)

    def _step(self, prepared: PreparedOptimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        optimizer, loss = prepared.optimizer, None
        if closure is not None and prepared.evaluates_once:  # then an overflow can still cancel the step
            with torch.enable_grad():
                loss, closure = self._closures.pool(closure()), None
        parameters = parameters_of(optimizer)
        self._check_may_step(parameters)
        self._chunks.leave_all()
        self._chunks.finish()
        self.buffers.before_step(self._progress.steps)
        self.sync.before_step(prepared.number)
        if closure is None:
            self._check_gradients(prepared, parameters)
        for observer in self._observers:
            observer.before_step(optimizer)

        result = None
        self._draws.begin_step()
        if self._loss_scale is None or self._loss_scale.allows_step(parameters):
            result = self._apply(prepared, closure, options)
            self._updates.count(prepared)
        else:
            prepared.skip()
        self._phase_outside_windows = Phase.IDLE
        self._metrics.has_lent_samples = False
        self._progress.steps += 1
        self._draws.end_step()
        self._updates.stepped_since_reduction.add(prepared)
        self._tracker.after_update()
        for observer in self._observers:
            observer.after_step(optimizer)
        return result if loss is None else loss

    def awaits_step(self, prepared: PreparedOptimizer) -> bool:
        """Say whether there has been a reduction since this optimizer's last step."""
        return prepared not in self._updates.stepped_since_reduction

    def check_reduced(self, call: str) -> None:
        if self.phase is Phase.ACCUMULATING:
            raise AbreastError(
                f"{call} was called while gradients were still being accumulated; call it after the last "
                "micro-batch, or after a backward outside no_sync()"
            )

    # Resuming and closing

    def state_dict(self) -> dict[str, Any]:
        return self._updates.state_dict() | self._draws.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates.load_state_dict(state)
        self._draws.load_state_dict(state)

    def interrupt(self) -> None:
        """End all passes and forget open windows, because another state is about to be loaded."""
        self._chunks.abandon()
        self._tracker.end_all()
        self.sync.discard_windows()

    def reducer_state(self) -> dict[str, Any]:
        """Return what the strategy has learnt that affects rounding, under a checkpoint's keys."""
        state = self.sync.state_dict()
        return {"guess": state["expected_total"], "buckets": state["buckets"]}

    def resume(self, state: dict[str, Any], reducer: dict[str, Any], has_gradients: bool) -> None:
        self.sync.load_state_dict({"expected_total": reducer["guess"], "buckets": reducer["buckets"]})
        self.load_state_dict(state)
        self.buffers.forget_marks()
        self._phase_outside_windows = Phase.REDUCED if has_gradients else Phase.IDLE

    def check_weights_now(self) -> None:
        """Wait for the device, and raise if any loss since the last check had an invalid weight."""
        self._not_finite.catch_up()
        self.planner.late_checks.check_now()

    def close(self) -> None:
        self._tracker.watch.release()
        self._replicas.release()
        self._unprepared.release()
        self.interrupt()
        self.sync.release()
        self._layers.release()
        for prepared in self._registry.optimizers:
            prepared.release()

    def _check_overflow(self, reduction: Reduction) -> None:
        if self._loss_scale is None:
            return
        tensors = self._registry.parameters.tensors
        reached = [tensors[index] for index in reduction.dense | reduction.sparse]
        finite = self._loss_scale.inspect(reached, self.sync.holds_everywhere)
        if not (finite or self._registry.optimizers):
            raise AbreastError("float16 overflowed, and only a prepared optimizer can skip that; prepare it")

    def _check_may_step(self, parameters: list[torch.Tensor]) -> None:
        self.sync.check_usable()
        self.check_reduced("optimizer.step()")
        if self.phase is Phase.BACKWARD and self._topology.workers.size > 1:
            raise AbreastError(
                "optimizer.step() was called during backward, as from a hook, where gradients are still "
                "each worker's own; step after run.backward has returned"
            )
        known = self._registry.parameters.index_of
        if all(map(known.__contains__, map(id, parameters))):
            return
        if any(id(parameter) not in known and parameter.grad is not None for parameter in parameters):
            raise AbreastError(
                "the optimizer has gained a parameter that this run does not know, whose gradient was not "
                "reduced; after adding parameters, call run.prepare(model, optimizer) again"
            )

    def _check_gradients(self, prepared: PreparedOptimizer, parameters: list[torch.Tensor]) -> None:
        """Compare the workers' gradients at an optimizer's first step, and where no reduction made them."""
        if self._phase_outside_windows is Phase.IDLE and not (
            self._progress.backwards and self.awaits_step(prepared)
        ):
            self._tracker.train_without_backward()
        if prepared not in self._updates.stepped_ever or not self.awaits_step(prepared):
            self._replicas.check_gradients(parameters, prepared.number)
            self._updates.stepped_ever.add(prepared)

    def _apply(self, prepared: PreparedOptimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        global_closure = None if closure is None else lambda: self._closures.pool_for_search(closure())
        workers = self._topology.workers
        if self._has_sparse_gradients and workers.size > 1 and workers.is_stream_ordered:
            with in_fixed_order():
                return prepared.apply(global_closure, options)
        return prepared.apply(global_closure, options)
