"""The sharded models of a run. FSDP is slow to import, so that waits until there is one."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from abreast import _torch
from abreast._util import shards
from abreast._util.parameters import ParameterTable
from abreast.comm import Call, Op
from abreast.comm.replicate import broadcast_tensors
from abreast.comm.topology import Axis, Topology
from abreast.errors import AbreastError
from abreast.parallel.fsdp.gradient_routes import GradientRoute, route_of
from abreast.parallel.fsdp.host_memory import Workspace
from abreast.parallel.fsdp.old_references import RetiredParameter
from abreast.parallel.fsdp.requests import Requests
from abreast.parallel.fsdp.unit_family import UnitFamily

if TYPE_CHECKING:
    from abreast.parallel.fsdp.units import Unit
    from abreast.parallel.tensor.tp_plan import TensorParallelPlan


def was_fully_sharded(model: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


class ShardedModels:
    """Shards a run's models as its arguments say, and keeps their units and their gradients' routes."""

    def __init__(
        self,
        topology: Topology,
        shard_parameters: bool | int,
        parameters: ParameterTable,
        autocast_dtype: torch.dtype | None,
        offload: bool,
    ) -> None:
        self.requests = Requests(topology.workers)
        self.workspace = Workspace()
        self._family = UnitFamily(self.requests, self.workspace)
        self._autocast_dtype = autocast_dtype
        self._topology = topology
        self._workers = topology.workers
        self._tensor_size = topology.tensor_axis.size
        self._parameters = parameters
        self._num_shards = _count_shards(topology, shard_parameters)
        self.offloads = offload and self._workers.device.type != "cpu"  # or else all is on the host anyway
        self._routes: dict[torch.Tensor, GradientRoute] = {}
        self._units: list[Unit] = []
        self._num_gathered = 0

    @property
    def is_active(self) -> bool:
        return self._shards_models or bool(self._units)

    @property
    def _shards_models(self) -> bool:
        return self._num_shards > 1 or self._tensor_size > 1 or self.offloads

    def route_of(self, parameter: torch.Tensor) -> GradientRoute:
        return self._routes.get(parameter) or route_of(self._topology, parameter)

    def check(self, model: torch.nn.Module) -> None:
        """Raise if `add` would fail, before anything has changed."""
        sharded = [
            name for name, p in model.named_parameters() if shards.is_sharded(p) and p not in self._routes
        ]
        for name, parameter in model.named_parameters():
            if type(parameter) is RetiredParameter:
                raise ValueError(
                    f"{name} belongs to another model too, which is sharded already; put both into one "
                    "ModuleDict, and prepare that"
                )
        if sharded:
            self._check_users_sharding(model, sharded[0])
        elif self._will_shard(model):
            self._check_may_shard(model)

    def add(self, model: torch.nn.Module) -> None:
        """Shard a model as the run's arguments say, unless that has been done.

        Its values must agree already.
        """
        if self._will_shard(model):
            self._shard(model)
        elif any(shards.is_sharded(p) and p not in self._routes for p in model.parameters()):
            self._take_over(model, set())
            for parameter in filter(shards.is_sharded, model.parameters()):
                for axis in self._routes[parameter].copy_axes:
                    broadcast_tensors(self._topology.along(axis), [shards.local(parameter)], 0)

    def before_change(self, call: Call) -> None:
        """Get ready for weights to change: wait until no worker uses them, and free the gathered copies."""
        self._before_change(call, self._workers.barrier)

    def before_step(self, call: Call) -> None:
        """Get ready for an optimizer's step. In a steady loop on a device, that sends no message."""
        self._before_change(call, self._workers.record_device_call)

    def _before_change(self, call: Call, announce: Callable[[Call], None]) -> None:
        if self._num_gathered:
            raise AbreastError(
                f"{call} was called inside run.gathered, whose end would undo it; call it outside"
            )
        if self.is_active:
            announce(call)
            self.reshard()
        if self.offloads:  # the host is about to change shards that the device may still be fetching
            torch.accelerator.synchronize(self._workers.device)
        self._check_views()

    def finish_serving(self) -> None:
        """At the end of a run, serve requests for as long as another worker is still using a model."""
        if self._units and self._workers.failure is None:
            self._workers.barrier(Call(Op.CLOSE))
        self._check_views()

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def gathered(self, model: torch.nn.Module) -> Iterator[None]:
        self.reshard()
        if not any(map(shards.is_sharded, model.parameters())):
            yield
            return
        from abreast.parallel.fsdp.gathered import gathered

        self._num_gathered += 1
        try:
            with gathered(self._workers, model):
                yield
        finally:
            self._num_gathered -= 1

    def _check_views(self) -> None:
        if self._routes:
            from abreast.parallel.fsdp import sharded_tensor

            sharded_tensor.check_views()

    def _will_shard(self, model: torch.nn.Module) -> bool:
        parameters = list(model.parameters())
        is_new = any(parameter not in self._routes for parameter in parameters)
        return self._shards_models and is_new and not any(map(shards.is_sharded, parameters))

    def _plan_of(self, model: torch.nn.Module) -> "TensorParallelPlan":
        from abreast.parallel.tensor.tp_plan import TensorParallelPlan, read_plan

        return read_plan(model, self._tensor_size) if self._tensor_size > 1 else TensorParallelPlan({}, set())

    def _check_may_shard(self, model: torch.nn.Module) -> None:
        self._plan_of(model)
        if not dist.is_initialized():
            raise ValueError("offload=True needs a process group; start the script with abreast launch -n 1")
        for name, parameter in model.named_parameters():
            if parameter in self._parameters:
                raise ValueError(
                    f"{name} has been prepared already, and sharding would replace it; prepare a model "
                    "before its optimizer or together with it, and models that share parameters as one"
                )
            if _torch.has_foreign_hooks(parameter):
                raise ValueError(
                    f"{name} has a gradient hook, which sharding would drop; change .grad after backward"
                )

    def _check_users_sharding(self, model: torch.nn.Module, name: str) -> None:
        from abreast._torch import fsdp

        if not was_fully_sharded(model) or self._tensor_size > 1:
            raise ValueError(
                f"{name} is a DTensor already; prepare takes a plain model, or one that fully_shard alone "
                "has sharded. For tensor_parallel, give the plain model a tp_plan"
            )
        everyone = list(range(self._workers.size))
        for module in _units_in(model).values():
            state = fsdp.UnitState(module)
            if state.unusual_option:
                raise ValueError(f"fully_shard with {state.unusual_option} is not supported; leave that out")
            if state.mesh is not None and state.mesh.mesh.flatten().tolist() != everyone:
                raise ValueError(
                    "fully_shard got a mesh that is not all workers in order; use init_device_mesh"
                )

    def _shard(self, model: torch.nn.Module) -> None:
        from abreast.comm.device_mesh import make_mesh
        from abreast.parallel.fsdp import sharded_tensor
        from abreast.parallel.fsdp.sharding import shard_model
        from abreast.parallel.tensor.input_check import InputCheck
        from abreast.parallel.tensor.tp_plan import check_ends_whole

        topology, tensor_size = self._topology, self._tensor_size
        num_replicas = self._workers.size // (self._num_shards * tensor_size)
        sizes = {"replicate": num_replicas, "shard": self._num_shards, "tensor": tensor_size}
        needed = {
            name: size for name, size in sizes.items() if size > 1 or (name == "shard" and self.offloads)
        }
        mesh = make_mesh(topology, needed)
        sharded_tensor.refuse_pickling(mesh)
        plan = self._plan_of(model)
        partial_grads = shard_model(model, mesh, plan, self._workers.device, self.offloads)
        self._take_over(model, partial_grads)
        outside_units = [parameter for parameter in model.parameters() if parameter not in self._routes]
        for parameter in outside_units:
            self._add_route(parameter, parameter, None, partial_grads)
        if split := list(filter(shards.is_sharded, outside_units)):
            sharded_tensor.unguard_during_calls(model, split)
        if plan.styles:
            InputCheck(topology, self.requests).watch(model)
            check_ends_whole(model, plan)

    def _take_over(self, model: torch.nn.Module, partial_grads: set[torch.Tensor]) -> None:
        """Guard a model that has been sharded, and make a `Unit` of each of its FSDP modules."""
        from abreast._torch import fsdp
        from abreast.parallel.fsdp import appearance, choose_units, sharded_tensor
        from abreast.parallel.fsdp.units import Unit

        sharded_tensor.guard(model)
        appearance.keep_class_names(model)
        appearance.guard_methods(model)
        fsdp.remove_marks(model)
        modules, inside_a_root, dtypes = _units_in(model), set[torch.nn.Module](), {}
        if self._autocast_dtype is not None and choose_units.roots_of(model) == [model]:
            dtypes = dict.fromkeys(choose_units.cast_by_autocast(model), self._autocast_dtype)
        for name, module in modules.items():  # the outer ones come first
            state, is_root = fsdp.UnitState(module), module not in inside_a_root
            state.keep_inputs()
            if is_root:
                inside_a_root.update(module.modules())
                module.set_reshard_after_forward(True, recurse=False)
                state.make_root()
            if state.mesh is None:
                continue
            group = self._topology.along(Axis(state.mesh.shape[-1], self._tensor_size))
            unit = Unit(module, name or "the model", group, self._family, is_root, dtypes)
            self._units.append(unit)
            for member in unit.members:
                self._add_route(member.sharded, member.gathered, unit, partial_grads)
            own = {member.sharded for member in unit.members}
            for inner in set(choose_units.modules_outside(module, set(modules.values()))) - {module}:
                if is_root and not own.isdisjoint(inner.parameters()):
                    unit.allow_calling(inner)
        for group in dict.fromkeys(unit.group for unit in self._units):
            self.workspace.reserve(group, [unit.nbytes for unit in self._units if unit.group is group])

    def _add_route(
        self,
        parameter: torch.Tensor,
        source: torch.Tensor,
        unit: "Unit | None",
        partial_grads: set[torch.Tensor],
    ) -> None:
        is_split = shards.is_sharded(source) and not source.placements[0].is_replicate()
        self._routes[parameter] = route_of(
            self._topology,
            source,
            unit,
            is_split=is_split,
            is_partial=parameter in partial_grads,
        )


def _count_shards(topology: Topology, shard_parameters: bool | int) -> int:
    available = topology.workers.size // topology.tensor_axis.size
    count = available if shard_parameters is True else int(shard_parameters) or 1
    if available % count:
        raise ValueError(
            f"shard_parameters={count} does not divide the {available} worker(s) that it has to shard over; "
            f"choose a divisor of {available}, or True"
        )
    return count


def _units_in(model: torch.nn.Module) -> dict[str, Any]:
    """Find one module for each call of `fully_shard`, by name."""
    from torch.distributed.fsdp import FSDPModule

    from abreast._torch import fsdp

    found: dict[int, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            found.setdefault(fsdp.UnitState(module).identity, (name, module))
    return dict(found.values())
