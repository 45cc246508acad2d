"""Writing a PEFT model's adapters with its own `save_pretrained`, on worker 0 alone.

Note [What PEFT sees]
PEFT picks tensors by the names and classes of modules, and would gather sharded ones with collectives
that the other workers know nothing of. So while it runs, the model is a plain one: it has no compiled
blocks and none of sharding's classes and hooks. A sharded parameter is whole if PEFT saves it, and otherwise
on the meta device, so that the frozen base is never put together. A rehearsal shows which are which.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch.overrides import TorchFunctionMode

from abreast._util import rng, shards
from abreast.checkpoint.format.lazy_tensors import on_meta
from abreast.checkpoint.storage import files
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.unshard import assemble
from abreast.weights import transformers_files

if TYPE_CHECKING:
    from peft import PeftModel

_MODEL_CARD = "README.md"

Replacements = dict[torch.Tensor, torch.nn.Parameter]
"""What PEFT sees in the place of each sharded parameter."""


def has_adapters(model: torch.nn.Module) -> "TypeGuard[PeftModel]":
    """Say whether this is a `PeftModel`, or a transformers model with adapters, which saves them alike."""
    peft = sys.modules.get("peft")
    return peft is not None and (
        isinstance(model, peft.PeftModel) or transformers_files.holds_adapters(model)
    )


def assemble_saved(workers: WorkerGroup, model: "PeftModel") -> Replacements:
    """Gather on worker 0 the sharded parameters that PEFT will save. Every worker calls it."""
    model.state_dict()  # its hooks put the sharded parameters back where a forward has left gathered ones
    sharded = [parameter for parameter in model.parameters() if shards.is_sharded(parameter)]
    if not sharded:
        return {}
    replacements: Replacements = {parameter: _frozen(on_meta(parameter)) for parameter in sharded}
    # PEFT runs a prompt encoder to get the prompt that it saves, which takes real values.
    encoders = getattr(model, "prompt_encoder", torch.nn.Module())
    for parameter in filter(shards.is_sharded, encoders.parameters()):
        replacements[parameter] = _frozen(assemble(workers, parameter, 0))
    with workers.fail_together(Call(Op.SAVE, "choosing the adapters' weights"), patient=True):
        used = _find_used_tensors(model, replacements) if workers.rank == 0 else set()
        own = [n for n, p in enumerate(sharded) if replacements[p].is_meta and id(replacements[p]) in used]
    for number in workers.all_gather_object(Call(Op.SAVE, "adapters' weights chosen"), own)[0]:
        replacements[sharded[number]] = _frozen(assemble(workers, sharded[number], 0).cpu())
    return replacements


def copy_model_card(folder: AnyPath, draft: Path) -> None:
    """Give the draft of a folder that folder's model card, since PEFT adds to one that it finds."""
    if (card := folder / _MODEL_CARD).is_file():
        files.copy(card, draft / _MODEL_CARD)


def write(model: "PeftModel", replacements: Replacements, folder: Path) -> None:
    with as_plain_model(model, replacements):
        model.save_pretrained(str(folder))


def _find_used_tensors(model: "PeftModel", replacements: Replacements) -> set[int]:
    """Rehearse PEFT's save, and return the ids of the tensors that it saves or computes from."""
    from peft import get_peft_model_state_dict

    with as_plain_model(model, replacements), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `save_pretrained` will give the same ones
        state = model.state_dict(keep_vars=True)
        with _OperandRecorder() as operands:
            saved = [get_peft_model_state_dict(model, state, name) for name in model.peft_config]
    return operands.ids | {id(tensor) for adapter in saved for tensor in adapter.values()}


class _OperandRecorder(TorchFunctionMode):
    """Records the ids of torch functions' arguments, except for `detach`, which `state_dict` always calls."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is not torch.Tensor.detach:
            self.ids.update(map(id, args))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def as_plain_model(model: torch.nn.Module, replacements: Replacements) -> Iterator[None]:
    """Strip compilation and sharding from a model inside the block. See Note [What PEFT sees]."""
    with contextlib.ExitStack() as undo, torch.no_grad():
        device = next(model.parameters()).device
        undo.callback(rng.set_state, rng.get_state(device), device)  # a prompt encoder may have dropout
        for module in list(model.modules()):
            for name, child in list(module.named_children()):
                if (plain := transformers_files.plain_module(child)) is not child:
                    undo.callback(setattr, module, name, child)
                    setattr(module, name, plain)
        if replacements:
            from abreast._torch import fsdp

            for module in model.modules():
                undo.enter_context(fsdp.as_plain_module(module))
            for (module, name), parameter in fsdp.parameters_by_slot(model).items():
                if parameter in replacements:
                    undo.callback(setattr, module, name, parameter)
                    setattr(module, name, replacements[parameter])
        yield


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)
