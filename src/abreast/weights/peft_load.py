"""Loading base weights into a PEFT model with LoRA adapters, from files that know nothing of those."""

import re
import sys
from collections.abc import Collection
from typing import Any

import torch

from abreast._util import empty_parameters, rng
from abreast.checkpoint.format.catalog import WEIGHTS
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError, warn
from abreast.weights.transformers_files import INDEX, plain_module

_WRAPPED = ".base_layer."
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def refuse_saved_adapter(path: AnyPath) -> None:
    """Raise if the path holds only a PEFT adapter, which needs a configuration that only PEFT can apply."""
    if path.name == _ADAPTER_WEIGHTS:
        folder = path.parent
    elif any((path / name).exists() for name in (WEIGHTS, INDEX)):
        if (path / _ADAPTER_WEIGHTS).exists():
            warn(f"{path} also holds a PEFT adapter, which was left out; load it with model.load_adapter")
        return
    elif found := list[AnyPath]([*path.glob(_ADAPTER_WEIGHTS), *path.glob(f"*/{_ADAPTER_WEIGHTS}")]):
        folder = min(found, key=lambda file: (file.parent != path, str(file))).parent
    else:
        return
    raise CheckpointError(
        f"{folder} holds a PEFT adapter, which load_weights does not read. Nothing was changed; give "
        f"load_weights the base model's weights, and then call model.load_adapter({str(folder)!r}, "
        "'default', is_trainable=True) on every worker, or use PeftModel.from_pretrained before prepare"
    )


def base_for(model: torch.nn.Module, stored_names: Collection[str]) -> torch.nn.Module | None:
    """Return a PEFT model's base if the files hold the weights of that, and otherwise None."""
    peft = sys.modules.get("peft")
    if (
        peft is None
        or not isinstance(model, peft.PeftModel)
        or any(_WRAPPED in name for name in stored_names)
    ):
        return None
    return plain_module(model.get_base_model())


def name_in_base(key: str) -> str | None:
    """Return the key that a PEFT model's tensor has in the base model, or None if it is an adapter's."""
    return None if ".lora_" in key else re.sub(r"(\.base_layer)+\.", ".", key)


def initialise_adapters(workers: WorkerGroup, model: Any) -> None:
    """Initialise the LoRA adapters that were built empty, as PEFT would, with worker 0's draws on all."""
    layers = [module for module in model.modules() if hasattr(module, "reset_lora_parameters")]
    own = (
        rng.get_state(workers.device),
        [any(map(empty_parameters.awaits_values, m.parameters())) for m in layers],
    )
    state, are_empty = workers.all_gather_object(Call(Op.LOAD, "adapters"), own)[0]
    rng.set_state(state, workers.device)
    for layer in (layer for layer, is_empty in zip(layers, are_empty, strict=True) if is_empty):
        for name, config in model.peft_config.items():
            if config.init_lora_weights in (True, "gaussian"):  # the others are computed from the base
                layer.reset_lora_parameters(name, config.init_lora_weights)
    if workers.rank:
        rng.set_state(own[0], workers.device)
