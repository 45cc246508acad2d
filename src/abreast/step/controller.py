"""The one owner of an update. docs/architecture.md has a diagram of its phases."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from abreast.comm.topology import Topology
from abreast.data.gather import mean
from abreast.data.passes import Pass
from abreast.data.ticket import Ticket
from abreast.errors import AbreastError
from abreast.layers.models import ModelLayers
from abreast.optim.prepared import Closure, PreparedOptimizer, in_fixed_order
from abreast.parameters import parameters_of
from abreast.progress import Progress
from abreast.registry import Registry
from abreast.settings import Settings
from abreast.step import weights
from abreast.step.join import Join
from abreast.step.joinable import RunJoinable
from abreast.step.loops import Loops
from abreast.step.loss_scale import LossScale
from abreast.step.observers import Observer
from abreast.sync import BackwardOwner, BackwardPlan, GradientSync, Reduction


class Phase(enum.Enum):
    IDLE = enum.auto()  # no gradients wait for a step
    BACKWARD = enum.auto()  # a backward pass is running
    ACCUMULATING = enum.auto()  # a window is open: `.grad` differs by worker, and must not be used
    REDUCED = enum.auto()  # `.grad` holds the global mean, which no step has applied yet


class StepController:
    """Decides how each backward pass counts, whether it communicates, and whether a step may happen.

    It learns what the loop does from `Run.backward`, from prepared loaders and optimizers, and, for a
    bare `loss.backward()`, from its strategy. Nothing else changes the phase.
    """

    def __init__(
        self,
        topology: Topology,
        registry: Registry,
        settings: Settings,
        progress: Progress,
        make_sync: Callable[[BackwardOwner], GradientSync],
        observers: Sequence[Observer],
    ) -> None:
        self.progress = progress
        self.loops = Loops(progress)
        self.sync = make_sync(self)
        self.loss_scale = LossScale() if settings.precision == "fp16" else None
        self.layers = ModelLayers(topology.workers, self, settings.precision, settings.sync_batch_norm)
        joinable = RunJoinable(registry, self.sync, self.layers, self.loss_scale, self)
        self.join = Join(topology.workers, joinable)
        self._topology = topology
        self._registry = registry
        self._observers = observers
        self._phase_outside_windows = Phase.IDLE  # what remains if the open windows are discarded
        self._plan: BackwardPlan | None = None  # of the running backward pass
        self._inside_no_sync = False
        self._sequence_was_split = False  # since the last backward pass
        self._window_weight = 1.0  # this worker's, in the latest first window
        self._has_sparse_gradients = False
        self._stepped: set[PreparedOptimizer] = set()  # those that have had their part in this update

    @property
    def phase(self) -> Phase:
        if self._plan is not None:
            return Phase.BACKWARD
        return Phase.ACCUMULATING if self.sync.open_windows else self._phase_outside_windows

    # Backward passes

    def backward(self, loss: torch.Tensor, given_weight: weights.Weight | None, retain_graph: bool) -> None:
        sequence = self._topology.sequence
        if given_weight is None and self._sequence_was_split and sequence.size > 1:
            raise AbreastError("the parts of a sequence differ in their targets; pass weight=num_targets")
        self._sequence_was_split = False
        weight = self._weigh_backward(given_weight)
        weights.check_loss(loss, weight)

        # Autograd computes root_gradient · ∇loss, and the strategy multiplies that by the plan's factor, to
        # get weight · ∇loss. With 3 samples and no loss scale, the two are 1 and 3.
        relays = not weight and not self.forward_is_filler() and self.layers.batch_norm_is_active
        factor = weights.choose_factor(weight, sequence, relays)
        loss_scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        root_gradient = loss_scale * weight / factor if factor else 1.0

        self.sync.check_usable()
        plan = self._plan_backward(weight, factor / loss_scale)
        try:
            self.sync.backward(plan, lambda: weights.run_autograd(loss, root_gradient, retain_graph))
        finally:
            self._plan = None

    def plan_bare_backward(self) -> BackwardPlan:
        if self.loss_scale is not None:
            raise AbreastError('with precision="fp16" the loss must be scaled; use run.backward(loss)')
        if self._topology.sequence.size > 1:
            raise AbreastError("with sequence parallelism, use run.backward(loss, weight=num_targets)")
        weight = self._weigh_backward(None)
        return self._plan_backward(weight, weight)

    def _plan_backward(self, weight: float, factor: float) -> BackwardPlan:
        """Here, and nowhere else, it is decided whether a backward pass communicates."""
        loop = self.loops.current
        ticket = loop.ticket if loop is not None and loop.active else None
        communicates = not self._inside_no_sync and (ticket is None or ticket.ends_turn)

        window = self.loops.take_window(self._inside_no_sync)
        if window == 0:
            self._window_weight = weight + (self._window_weight if self.sync.open_windows else 0)
        if loop is not None:
            self._check_all_workers_train(loop)
            loop.note_backward()
        self.progress.has_trained = True
        self._plan = BackwardPlan(weight, factor, communicates, window, 0 if ticket is None else ticket.turn)
        return self._plan

    def end_backward(self, reduction: Reduction | None) -> None:
        self._plan = None
        if reduction is not None:
            self._phase_outside_windows = Phase.REDUCED
            self._has_sparse_gradients |= bool(reduction.sparse)
            self.layers.align_buffers(reduction.source)
            self._check_overflow(reduction)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._inside_no_sync = self._inside_no_sync, True
        try:
            yield
        finally:
            self._inside_no_sync = before

    def weigh(self, given: weights.Weight | None) -> float:
        """The weight of a value that was computed from the current batch."""
        return weights.weight_of(self.loops.ticket, given)

    def note_sequence_split(self) -> None:
        self._sequence_was_split = True

    def forward_is_filler(self) -> bool:
        ticket = self.loops.ticket
        return ticket is not None and ticket.is_filler

    def backward_factor(self) -> float:
        return self.weigh(None) if self._plan is None else self._plan.factor

    # Turns and micro-batches, as prepared loaders report them

    def begin_turn(self, running: Pass) -> None:
        self.loops.begin_turn(running)
        self._stepped.clear()

    def end_micro_batches(self, running: Pass, share: Ticket, count: int) -> None:
        """A worker that skipped its last backward pass must still take part in the others' reduction."""
        if not self._inside_no_sync:
            for window in sorted(self.sync.open_windows):
                self.sync.backward(BackwardPlan(weight=0, factor=0, window=window, turn=share.turn))
        self.loops.end_micro_batches(running, count)

    def end_turn(self, running: Pass) -> None:
        if self.loops.end_turn(running):
            self.sync.discard_windows()

    # Optimizer steps

    def step(self, prepared: PreparedOptimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        optimizer, loss = prepared.optimizer, None
        if closure is not None and prepared.evaluates_once:  # then an overflow can still cancel the step
            with torch.enable_grad():
                loss, closure = self._global_loss(closure()), None
        parameters = parameters_of(optimizer)
        self._check_may_step(parameters)
        for observer in self._observers:
            observer.before_step(optimizer)

        self._phase_outside_windows = Phase.IDLE
        result = None
        if self.loss_scale is None or self.loss_scale.allows_step(parameters):
            result = self._apply(prepared, closure, options)
            self._count_update(prepared)
        else:
            prepared.skip()
        for observer in self._observers:
            observer.after_step(optimizer)
        return result if loss is None else loss

    def check_reduced(self, call: str) -> None:
        if self.phase is Phase.ACCUMULATING:
            raise AbreastError(
                f"{call} was called while gradients were still being accumulated; call it after the last "
                "micro-batch, or after a backward outside no_sync()"
            )

    # Resuming and closing

    def state_dict(self) -> dict[str, int]:
        return {"updates": self.progress.updates}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.progress.updates = state["updates"]
        self._stepped.clear()

    def interrupt(self) -> None:
        """End all passes and forget open windows, because another state is about to be loaded."""
        self.loops.end_all()
        self.sync.discard_windows()

    def resume(self, updates: int, has_gradients: bool) -> None:
        self.load_state_dict({"updates": updates})
        self._phase_outside_windows = Phase.REDUCED if has_gradients else Phase.IDLE

    def close(self) -> None:
        self.interrupt()
        self.sync.release()
        self.layers.release()
        for entry in self._registry.optimizers:
            entry.item.release()

    def _weigh_backward(self, given: weights.Weight | None) -> float:
        self.loops.check_batch_known(given is not None)
        for observer in self._observers:
            observer.on_backward(self.loops.ticket, given is not None)
        return self.weigh(given)

    def _check_all_workers_train(self, loop: Pass) -> None:
        workers, ticket = self._topology.workers, loop.ticket
        if not loop.active or ticket is None or ticket.smallest_share:
            return
        if loop.source.plan.tail == "ragged" and workers.size > 1 and not workers.inside_join:
            raise AbreastError(
                'with tail="ragged" a worker has no batch in this turn; train inside run.join()'
            )

    def _check_overflow(self, reduction: Reduction) -> None:
        if self.loss_scale is None:
            return
        tensors = self._registry.parameters.tensors
        finite = self.loss_scale.inspect([tensors[index] for index in reduction.dense | reduction.sparse])
        if not (finite or self._registry.optimizers):
            raise AbreastError("float16 overflowed, and only a prepared optimizer can skip that; prepare it")

    def _check_may_step(self, parameters: list[torch.Tensor]) -> None:
        self.sync.check_usable()
        self.check_reduced("optimizer.step()")
        known = self._registry.parameters.index_of
        if all(map(known.__contains__, map(id, parameters))):
            return
        if any(id(parameter) not in known and parameter.grad is not None for parameter in parameters):
            raise AbreastError(
                "the optimizer has gained a parameter that this run does not know, whose gradient was not "
                "reduced; after adding parameters, call run.prepare(model, optimizer) again"
            )

    def _apply(self, prepared: PreparedOptimizer, closure: Closure | None, options: dict[str, Any]) -> Any:
        # A line search must see the global loss, to go the same way on every worker.
        global_closure = None if closure is None else lambda: self._global_loss(closure())
        workers = self._topology.workers
        if self._has_sparse_gradients and workers.size > 1 and workers.device.type != "cpu":
            with in_fixed_order():
                return prepared.apply(global_closure, options)
        return prepared.apply(global_closure, options)

    def _global_loss(self, loss: torch.Tensor | float | None) -> torch.Tensor | float | None:
        workers = self._topology.workers
        return loss if loss is None or workers.size == 1 else mean(loss, self._window_weight, workers)

    def _count_update(self, prepared: PreparedOptimizer) -> None:
        """Optimizers that each step once in a turn make one update."""
        if not self._stepped or prepared in self._stepped:
            self.progress.updates += 1
            self._stepped.clear()
        self._stepped.add(prepared)
