"""Sharding a model one unit at a time, so that no device needs room for all of it."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from abreast._torch import fsdp
from abreast._util import empty_parameters, shards
from abreast.parallel.fsdp import choose_units, old_references
from abreast.parallel.fsdp.host_memory import give_back_holes
from abreast.parallel.tensor.tp_plan import TensorParallelPlan


def shard_model(
    model: torch.nn.Module, mesh: DeviceMesh, plan: TensorParallelPlan, device: torch.device, offloads: bool
) -> set[torch.Tensor]:
    """Shard a model in place. Returns the new parameters that replace the plan's `partial_grads`."""
    names = mesh.mesh_dim_names or ()
    policy = CPUOffloadPolicy() if offloads else OffloadPolicy()
    slots = fsdp.parameters_by_slot(model)
    slots_of: dict[torch.Tensor, list[fsdp.Slot]] = {}
    for slot, parameter in slots.items():
        slots_of.setdefault(parameter, []).append(slot)
    units = choose_units.find_units(model)
    in_units = {parameter for members in units.values() for parameter in members}
    outside_units = [parameter for parameter in dict.fromkeys(slots.values()) if parameter not in in_units]

    def now(parameter: torch.Tensor) -> torch.nn.Parameter:
        return getattr(*slots_of[parameter][0])

    # A root comes before its blocks, since FSDP would not look inside sharded blocks for a tied parameter.
    for unit, members in [(None, outside_units), *units.items()]:
        for parameter in members:
            empty_parameters.move(parameter, device)
        for module in dict.fromkeys(slots_of[parameter][0][0] for parameter in members):
            if module in plan.styles:
                parallelize_module(module, mesh["tensor"], plan.styles[module], src_data_rank=None)
        for parameter in members:
            now(parameter).requires_grad_(parameter.requires_grad)
        if unit is not None and "shard" in names:
            taken = set(choose_units.shardable(unit, list(map(now, members))))
            data_mesh = mesh[tuple(name for name in names if name != "tensor")]
            others = {parameter for parameter in unit.parameters() if parameter not in taken}
            fully_shard(
                unit, mesh=data_mesh, reshard_after_forward=True, ignored_params=others, offload_policy=policy
            )
        for parameter in members:
            if shards.is_sharded(now(parameter)):
                old_references.retire(parameter, now(parameter))
        give_back_holes()
    return set(map(now, plan.partial_grads))
