"""What a run's checkpoint holds: collecting it, checking it against a run, and putting it back.

The keys are those of docs/formats.md. They are a stored format, and do not follow renames in the code.
"""

import torch

from abreast._util import empty_parameters, rng, shards
from abreast._util.parameters import parameters_of, trained
from abreast.checkpoint.format import encode
from abreast.checkpoint.format.lazy_tensors import LazyTensor, fill, read_like
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.state import compressors, loaders, models, optimizers, registered
from abreast.checkpoint.state.checks import check_equal, check_loaded, check_tensors, explained
from abreast.checkpoint.state.frozen import FrozenParameters
from abreast.checkpoint.state.loader_pairing import LoaderPairing
from abreast.checkpoint.state.schedulers import Schedulers
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.topology import Topology
from abreast.compression import Compressor
from abreast.data.run_loaders import RunLoaders
from abreast.errors import CheckpointError
from abreast.run.registry import Registry
from abreast.step.batch_tracker import BatchTracker
from abreast.step.controller import Phase, StepController
from abreast.step.loss_scale import LossScale
from abreast.step.replica_check import ReplicaCheck


class RunState:
    """All that `Run.save` saves and `Run.load` restores."""

    def __init__(
        self,
        topology: Topology,
        registry: Registry,
        controller: StepController,
        tracker: BatchTracker,
        replicas: ReplicaCheck,
        run_loaders: RunLoaders,
        schedulers: Schedulers,
        loss_scale: LossScale | None,
        compressor: Compressor | None,
    ) -> None:
        self._topology = topology
        self._workers = topology.workers
        self._alone = WorkerGroup(None, topology.workers.device)
        self._registry = registry
        self._controller = controller
        self._tracker = tracker
        self._replicas = replicas
        self._loaders = run_loaders
        self._loss_scale = loss_scale
        self._compressor = compressor
        self.schedulers = schedulers

    @property
    def is_sharded(self) -> bool:
        return models.is_sharded(self._registry)

    def collect(self) -> tuple[list[State], State]:
        """Return the models' states and all the rest. Every worker calls it, and gets the same keys."""
        workers = self._workers
        with workers.fail_together(Call(Op.SAVE, "collecting")):
            self._check_may_save()
            self._loaders.order.before_save()
            large_registered, own = self._split(self._collect_own(is_saved=True))
            rng.restart_rnn_dropout(workers.device)  # as the run that is resumed here will
        per_worker = list(workers.all_gather_object(Call(Op.SAVE, "workers"), own).values())
        self._replicas.check_weights(Call(Op.SAVE, "comparing weights"))
        self._controller.buffers.before_save()
        self._tracker.warn_before_saving()
        states, common = self._collect_common(workers)
        layout = {"data_workers": self._topology.data_size, "workers": per_worker}
        return states, common | {"registered": large_registered} | layout

    def collect_alone(self) -> tuple[list[State], State]:
        """Do as `collect` does, with no collective and no effect. `as_one_worker` completes the rest."""
        states, common = self._collect_common(self._alone)
        gradients = {name: gradient.clone() for name, gradient in common["gradients"].items()}
        return states, common | {"gradients": gradients, "workers": self._collect_own(is_saved=False)}

    def as_one_worker(self, rest: State) -> State:
        large_registered, own = self._split(rest["workers"])
        return rest | {"registered": large_registered, "data_workers": 1, "workers": [own]}

    def _collect_common(self, workers: WorkerGroup) -> tuple[list[State], State]:
        registry, controller = self._registry, self._controller
        counts, gradients = controller.state_dict(), self._waiting_gradients()
        state = {
            "step": counts["updates"],
            **loaders.collect_seeds(self._loaders),
            "controller": counts,
            "studies": self._collect_lessons(workers),
            "parameters": self._bare_parameters(),
            "optimizers": [
                optimizers.collect(prepared, registry.parameters, workers) for prepared in registry.optimizers
            ],
            **self.schedulers.collect(),
            "loss_scale": self._loss_scale and self._loss_scale.state_dict(),
            "gradients": gradients,
            "used_gradients": [name for name in self._gradients() if name not in gradients],
            "reducer": controller.reducer_state(),
            "compressor": compressors.collect(self._compressor, workers),
        }
        # The parameters themselves show which sharded ones are tied, and which tensors only a step changes.
        options: State = {"keep_vars": True} if self.is_sharded or workers is self._alone else {}
        return [model.state_dict(**options) for model in registry.models], state

    def trained_weights(self) -> list[torch.Tensor]:
        stock = [prepared.optimizer for prepared in self._registry.optimizers]
        return trained(self._registry.parameters.tensors, stock)

    def check(self, saved: State) -> None:
        registry = self._registry
        with explained():
            check_equal("the writer", "Run" if "workers" in saved else "Accelerator", "Run")
            counts = {"models": len(registry.models), "optimizers": len(registry.optimizers)}
            for kind, count in counts.items():
                if len(saved[kind]) != count:
                    raise CheckpointError(
                        f"it has {len(saved[kind])} {kind}, and this run has prepared {count}"
                    )
        models.check(self._workers, registry.models, saved, list(range(len(registry.models))))
        with explained():
            check_tensors(self._bare_parameters(), saved["parameters"])
            self.schedulers.check(saved)
        self.check_progress(saved)

    def check_progress(self, saved: State) -> None:
        """Check all but the weights and the schedulers. The optimizers may have been left out."""
        registry = self._registry
        with explained():
            for prepared, old in zip(registry.optimizers, saved["optimizers"], strict=False):
                optimizers.check(prepared, registry.parameters, old)
            states = registered.states_for(registry.registered, saved, self._topology)
            check_equal("the list of registered objects", sorted(states), sorted(registry.registered))
            for name, item in registry.registered.items():
                registered.check(name, item, states[name])
            self._pairing(saved).check()

    def _collect_lessons(self, workers: WorkerGroup) -> State:
        """Return what any worker has learnt in its studies. See Note [Studies]."""
        own = self._tracker.watch.lessons.state_dict()
        everyone = workers.all_gather_object(Call(Op.SAVE, "lessons"), own, usually_equal=True)
        places = {key: own for others in reversed(everyone.values()) for key, own in others["places"].items()}
        return {**everyone[0], "places": places}

    def restore(self, saved: State) -> None:
        registry = self._registry
        self.restore_registered(saved)  # a user's own load_state_dict is the likeliest to raise
        for model, state in zip(registry.models, saved["models"], strict=True):
            models.restore(model, state)
        for name, parameter in self._bare_parameters().items():
            fill(parameter, saved["parameters"][name])
            empty_parameters.mark_loaded([parameter])
        self._restore_gradients(saved)
        self.restore_progress(saved)

    def restore_progress(self, saved: State) -> None:
        """Restore all but the weights, after `restore_registered`, as far as it was saved."""
        registry, controller = self._registry, self._controller
        for prepared, state in zip(registry.optimizers, saved["optimizers"], strict=False):
            optimizers.restore(prepared, registry.parameters, state)
        self.schedulers.restore(saved)
        if self._loss_scale and saved["loss_scale"]:
            self._loss_scale.load_state_dict(saved["loss_scale"])
        compressors.restore(self._compressor, saved["compressor"], self._workers)
        controller.resume(saved["controller"], saved["reducer"], has_gradients=bool(saved["gradients"]))
        if "studies" in saved:
            self._tracker.watch.lessons.load_state_dict(saved["studies"])
        loaders.restore(self._loaders, saved, self._topology, self._pairing(saved))

    def restore_registered(self, saved: State) -> None:
        objects, parameters = self._registry.registered, self._registry.parameters.by_name()
        asks = self.is_sharded  # otherwise an object need have no state before it is loaded
        with explained():
            states = {
                name: registered.read(state, objects[name].state_dict() if asks else None, name, parameters)
                for name, state in registered.states_for(objects, saved, self._topology).items()
            }
        self._controller.interrupt()
        for name, state in states.items():
            item = objects[name]
            registered.restore(name, item, state, saved, self._workers)
            if isinstance(item, torch.nn.Module):
                empty_parameters.mark_loaded(item.parameters())

    def _restore_gradients(self, saved: State) -> None:
        """Put back the gradients that awaited a step. Used ones become zeros, as after `zero_grad`."""
        used = set(saved["used_gradients"])
        for name, parameter in self._registry.parameters.by_name().items():
            parameter.grad, gradient = None, saved["gradients"].get(name)
            if isinstance(gradient, LazyTensor):
                parameter.grad = read_like(parameter, gradient)
            elif gradient is not None:
                parameter.grad = gradient.to(parameter.device, copy=True)
            elif name in used:
                parameter.grad = shards.like(parameter, torch.zeros_like(shards.local(parameter)))

    def _check_may_save(self) -> None:
        if self._controller.phase is Phase.ACCUMULATING:
            raise CheckpointError(
                "cannot save between the micro-batches of an update; save after optimizer.step()"
            )
        for model in self._registry.models:
            check_loaded(model, "save")

    def _collect_own(self, is_saved: bool) -> State:
        """Return what may differ by worker, with the states of all registered objects."""
        generators, objects = self._loaders.generators, self._registry.registered
        return {
            "registered": {name: item.state_dict() for name, item in objects.items()},
            "random": generators.state_to_resume or generators.outer_state(),
            **({"random_ahead": generators.outer_state()} if generators.state_to_resume else {}),
            "loaders": loaders.collect(self._loaders, self._registry.schedulers, is_saved),
            "in_place": registered.still_original(objects),
        }

    def _split(self, collected: State) -> tuple[State, State]:
        """Return the states of the large registered objects, and what this worker saves of its own."""
        states = collected["registered"]
        large = {
            name: state for name, state in states.items() if not registered.is_kept_per_worker(name, state)
        }
        own = collected | {
            "unseeded": rng.seed_of(collected["random"]["torch"]) is None,
            "registered": {name: state for name, state in states.items() if name not in large},
            "generators": registered.own_generators(large, self._workers.device),
        }
        if on_host := registered.host_tensors(states):
            own["on_host"] = on_host
        encode.encode(own, "workers", {})  # what cannot be saved is named here, before it has to travel
        return large, own

    def _bare_parameters(self) -> dict[str, torch.Tensor]:
        table = self._registry.parameters
        return {table.names[index]: table.tensors[index] for index in self._registry.bare_parameters}

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self._registry.parameters.by_name().items() if p.grad is not None}

    def _waiting_gradients(self) -> dict[str, torch.Tensor]:
        """Return the gradients that no step has used yet, and sparse ones, for which zeros would not do."""
        controller, table, gradients = self._controller, self._registry.parameters, self._gradients()
        if controller.phase is Phase.REDUCED:
            return gradients
        waiting = {
            table.name_of(parameter)
            for prepared in self._registry.optimizers
            if controller.awaits_step(prepared)
            for parameter in parameters_of(prepared.optimizer)
            if parameter in table
        }
        return {
            name: gradient for name, gradient in gradients.items() if name in waiting or gradient.is_sparse
        }

    def _pairing(self, saved: State) -> LoaderPairing:
        same_workers = len(saved["workers"]) == self._workers.size
        same_layout = same_workers and saved["data_workers"] == self._topology.data_size
        rank = self._workers.rank if same_workers else 0
        return LoaderPairing(self._loaders.positions, saved, rank, same_layout)


class WithoutFrozen:
    """What `save(frozen=False)` saves."""

    def __init__(self, state: RunState, untrained: FrozenParameters) -> None:
        self._state = state
        self._untrained = untrained

    def collect(self) -> tuple[list[State], State]:
        states, rest = self._state.collect()
        left_out = self._untrained.leave_out(states)
        if any(left_out) and rest["workers"][0]["unseeded"]:
            self._untrained.warn_of_no_seed()
        return states, rest | {"frozen": left_out}

    def trained_weights(self) -> list[torch.Tensor]:
        return self._state.trained_weights()
