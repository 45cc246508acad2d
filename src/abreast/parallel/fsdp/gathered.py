"""Seeing a sharded model whole."""

import contextlib
from collections.abc import Iterator

import torch

from abreast._torch import fsdp
from abreast._util import empty_parameters, shards
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.replicate import broadcast_tensors
from abreast.comm.unshard import assemble
from abreast.errors import AbreastError
from abreast.parallel.fsdp import appearance


@contextlib.contextmanager
def gathered(workers: WorkerGroup, model: torch.nn.Module) -> Iterator[None]:
    """Make a sharded model a plain one with whole weights. Worker 0's edits stay, unless the block raises."""
    workers.barrier(Call(Op.GATHERED))
    slots = {slot: p for slot, p in fsdp.parameters_by_slot(model).items() if shards.is_sharded(p)}
    wholes = {p: _whole(workers, p) for p in dict.fromkeys(slots.values())}
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(fsdp.as_plain_module(module))
            undo.enter_context(appearance.unguarded(module))
        for (module, name), parameter in slots.items():
            undo.callback(setattr, module, name, parameter)
            setattr(module, name, wholes[parameter])
        before = _describe_state(model)
        yield
        after = _describe_state(model)
        edited = {parameter: getattr(module, name) for (module, name), parameter in slots.items()}
    workers.barrier(Call(Op.GATHERED, "its end"))
    with workers.fail_together(Call(Op.GATHERED, "checking edits")):
        for name in before | after:
            if before.get(name) != after.get(name):
                raise AbreastError(
                    f"inside run.gathered, {name} was added, removed, tied or given another shape or type, "
                    "which cannot be kept; do that before prepare, or to a deepcopy. To merge LoRA adapters, "
                    "use run.export(model, folder, merge=True)"
                )
    state = model.state_dict(keep_vars=True).values()
    others = [
        tensor for tensor in state if isinstance(tensor, torch.Tensor) and not shards.is_sharded(tensor)
    ]
    broadcast_tensors(workers, others, 0)
    for parameter, whole in edited.items():
        values = whole.detach().to(workers.device, parameter.dtype)
        broadcast_tensors(workers, [values], 0)
        shards.local(parameter).data.copy_(values[shards.own_box(parameter)])
        parameter.requires_grad_(whole.requires_grad)
        if not values.isnan().any():
            empty_parameters.mark_loaded([parameter])


def _describe_state(model: torch.nn.Module) -> dict[str, object]:
    """Give the shape, the type and the first name of each tensor that a checkpoint would hold."""
    first_names: dict[torch.Tensor, str] = {}
    return {
        name: (tensor.shape, tensor.dtype, first_names.setdefault(tensor, name))
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
    }


def _whole(workers: WorkerGroup, parameter: torch.Tensor) -> torch.nn.Parameter:
    whole = torch.nn.Parameter(assemble(workers, parameter))
    whole.register_post_accumulate_grad_hook(_refuse_gradient)
    return whole.requires_grad_(parameter.requires_grad)  # type: ignore[return-value]


def _refuse_gradient(parameter: torch.Tensor) -> None:
    raise AbreastError("a gradient of what run.gathered shows would be lost; train outside it")
