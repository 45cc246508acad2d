"""Taking the user's objects into a run."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from abreast import _torch
from abreast._util import empty_parameters, shards
from abreast._util.nested import tensors_in
from abreast._util.progress import Progress
from abreast.comm import Call, Op
from abreast.comm.replicate import align_module, align_tensors
from abreast.comm.topology import Topology
from abreast.data.choose_source import open_source
from abreast.data.lengths import GivenLengths
from abreast.data.listener import LoopListener
from abreast.data.loader import Loader
from abreast.data.run_loaders import RunLoaders
from abreast.data.turn_agreement import check_same_data
from abreast.ddp.data_parallel import DataParallel
from abreast.layers.model_layers import ModelLayers
from abreast.optim.prepared import PreparedOptimizer, Sharding, check_optimizer
from abreast.parallel.fsdp import old_references
from abreast.parallel.fsdp.sharded_models import ShardedModels, was_fully_sharded
from abreast.parallel.fsdp.strategy import ShardedSync
from abreast.parallel.sequence.sequence_parallel import SequenceParallel
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.controller import StepController
from abreast.weights import initialising, transformers_files

_WRAPPERS = (DataParallel, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Kind(enum.Enum):
    """The kinds of object, in the order of preparing. Loaders are first, so a refused one changes nothing."""

    LOADER = enum.auto()
    MODEL = enum.auto()
    OPTIMIZER = enum.auto()
    SCHEDULER = enum.auto()


@dataclass
class Preparer:
    """The implementation of `Run.prepare` and `Run.prepare_loader`."""

    topology: Topology
    registry: Registry
    settings: Settings
    controller: StepController
    layers: ModelLayers
    sequences: SequenceParallel
    sharded: ShardedModels
    loaders: RunLoaders
    listener: LoopListener
    progress: Progress
    prepared_loaders: list[Loader] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.workers = self.topology.workers

    @property
    def _sharding(self) -> Sharding:
        if self.sharded.is_active:
            return Sharding.WITH_PARAMETERS
        if self.settings.shard_optimizer:
            return Sharding.WHOLE_TENSORS if self.settings.bitwise else Sharding.SLICES
        return Sharding.NONE

    def prepare(self, objects: Sequence[Any]) -> list[Any]:
        with self.workers.fail_together(Call(Op.PREPARE)):
            kinds = [self._classify(item) for item in objects]
        self.workers.check_same(
            Call(Op.PREPARE), {"the list of objects": [kind.name.lower() for kind in kinds]}
        )
        results = list(objects)
        for index in sorted(range(len(objects)), key=lambda index: kinds[index].value):
            item = objects[index]
            match kinds[index]:
                case Kind.LOADER if not any(item is own for own in self.prepared_loaders):
                    results[index] = self.prepare_loader(item, "samples", "exact", per_worker=False)
                case Kind.MODEL:
                    self._prepare_model(_torch.compiler.uncompiled(item))
                    self.layers.watch(item)
                case Kind.OPTIMIZER:
                    self._prepare_optimizer(item)
                case Kind.SCHEDULER:
                    self.registry.add_scheduler(item)
        return results

    def prepare_loader(
        self,
        loader: Iterable[Any],
        split: str,
        tail: str,
        per_worker: bool,
        lengths: GivenLengths | None = None,
    ) -> Loader:
        original = loader.original if isinstance(loader, Loader) else loader
        with self.workers.fail_together(Call(Op.PREPARE, "loader")):
            source = open_source(
                original, split, tail, self.topology, self.loaders.seeds, len(self.prepared_loaders), lengths
            )
        source.is_per_worker = per_worker
        check_same_data(source)
        position = self.loaders.open_position(source)
        self.prepared_loaders.append(Loader(original, position, self.listener))
        return self.prepared_loaders[-1]

    def prepare_untrained(self, model: torch.nn.Module, is_frozen: bool) -> None:
        """Lay out a model that is only evaluated, and that checkpoints leave out. It may be frozen."""
        if any(map(shards.is_sharded, model.parameters())):
            return
        if is_frozen and self.sharded.is_active:
            model.requires_grad_(False)
        self._lay_out(model, splits_sequences=hasattr(model, "generate"))

    def _prepare_model(self, model: torch.nn.Module) -> None:
        controller, registry, sharded = self.controller, self.registry, self.sharded
        self._lay_out(model, splits_sequences=True)
        if sharded.is_active and not isinstance(controller.sync, ShardedSync):
            controller.replace_sync(ShardedSync(controller, self.topology, registry.parameters, sharded))
        controller.track(registry.add_model(model))
        self.layers.add(model)

    def _lay_out(self, model: torch.nn.Module, splits_sequences: bool) -> None:
        """Give a model worker 0's values, and its place on the devices."""
        sharded = self.sharded
        with self.workers.fail_together(Call(Op.PREPARE, "model")):
            sharded.check(model)  # again, since an earlier model of this call may share its parameters
        if splits_sequences:
            self.sequences.adapt(model)
        empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if not sharded.is_active and not was_fully_sharded(model):
            self._move(model)
        align_module(self.workers, model)
        sharded.add(model)
        self._move(model)
        for name in empty:
            empty_parameters.mark(model.get_parameter(name))
        empty_parameters.refuse_forward_until_loaded(model)
        if empty:
            initialising.allow_init_weights(model)

    def _move(self, model: torch.nn.Module) -> None:
        device = self.workers.device
        for parameter in model.parameters():
            if parameter.is_meta:
                empty_parameters.move(parameter, device)
        if not self.sharded.is_active:
            model.to(device)
            return
        for tensor in (*model.parameters(), *model.buffers()):  # `to` would give sharded ones new data
            if tensor.device != device and not shards.is_sharded(tensor):
                empty_parameters.move(tensor, device)

    def _prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take in an optimizer, and those of its parameters that belong to no prepared model."""
        registry, controller = self.registry, self.controller
        old_references.rebind(optimizer)
        named = registry.unknown_parameters(optimizer)
        for _, parameter in named:
            parameter.data = parameter.data.to(self.workers.device)
        align_tensors(self.workers, named)
        controller.track(registry.add_bare_parameters(named))
        if not registry.has_optimizer(optimizer):
            number, sharding = len(registry.optimizers), self._sharding
            registry.optimizers.append(
                PreparedOptimizer(optimizer, controller, self.workers, registry.parameters, number, sharding)
            )
            self.progress.has_optimizer = True
            if sharding is Sharding.WITH_PARAMETERS:
                optimizer.register_load_state_dict_post_hook(old_references.shard_state)
            if (step := registry.optimizers[-1].sharded) is not None and self.workers.device.type != "cpu":
                modules = (module for model in registry.models for module in model.modules())
                sparse = (module for module in modules if getattr(module, "sparse", None) is True)
                step.share_out({parameter for module in sparse for parameter in module.parameters()})

    def _classify(self, item: object) -> Kind:
        name = type(item).__name__
        if isinstance(item, _WRAPPERS):
            raise TypeError(
                f"cannot prepare a {name}, which would reduce twice; prepare the module inside it"
            )
        if isinstance(item, torch.nn.Module):
            transformers_files.check_version(item)
            _check_has_values(item)
            if was_fully_sharded(item):
                self.settings.check_goes_with("fully_shard")
            self.sharded.check(item)
            return Kind.MODEL
        if isinstance(item, torch.optim.Optimizer):
            if not self.registry.has_optimizer(item):
                if any(tensor.is_meta for tensor in tensors_in(list(item.state.values()))):
                    raise ValueError(
                        f"this {name} has made its state from parameters that were still empty; build it "
                        "after prepare(model), and prepare it then"
                    )
                _torch.names.check_optimizer(item)
                check_optimizer(item, self._sharding)
            return Kind.OPTIMIZER
        if isinstance(item, (torch.utils.data.DataLoader, Loader)):
            return Kind.LOADER
        if all(hasattr(item, attribute) for attribute in ("step", "state_dict", "optimizer")):
            return Kind.SCHEDULER
        raise TypeError(
            f"cannot prepare a {name}; give a model, optimizer, DataLoader or scheduler "
            "(other iterables go to prepare_loader, and other state to register)"
        )


def _check_has_values(model: torch.nn.Module) -> None:
    """Refuse lazy modules and buffers on the meta device. Parameters there may be loaded later."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no values yet; run one forward, or load weights, before prepare")
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise ValueError(
                f"the buffer {name} has no values; build the model inside abreast.empty_parameters(), and "
                "do not make its buffers from a parameter, or on a parameter's device"
            )
