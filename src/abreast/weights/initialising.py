"""Making transformers' `init_weights` work on a model that was built empty, and may be sharded by now."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from abreast._util import empty_parameters, shards

_DONE = "_is_hf_initialized"


def allow_init_weights(model: torch.nn.Module) -> None:
    """Undo the marks that transformers has set when it "initialised" parameters that had no storage."""
    if (transformers := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for module in model.modules():
        if any(map(empty_parameters.was_built_empty, module.parameters())):
            vars(module).pop(_DONE, None)
        if isinstance(module, transformers.PreTrainedModel):
            vars(module)["_init_weights"] = functools.partial(_initialise, type(module)._init_weights, module)
            if hasattr(module, "_adjust_bias"):
                vars(module)["_adjust_bias"] = functools.partial(_pad_bias, module)


def _pad_bias(model: Any, head: Any, embeddings: torch.nn.Module) -> None:
    """Skip the padding of a tied head's bias if it is sharded, and so has its length already."""
    if not shards.is_sharded(getattr(head, "bias", None)):
        type(model)._adjust_bias(model, head, embeddings)


def _initialise(stock: Callable[..., None], model: torch.nn.Module, module: torch.nn.Module) -> None:
    """Initialise a module, with whole stand-ins for its own parameters, since it may set single rows.

    Those that have been loaded meanwhile are marked for transformers to leave alone.
    """
    own = dict(module.named_parameters(recurse=False))
    for loaded in own.values():
        if not empty_parameters.was_built_empty(loaded):
            setattr(loaded, _DONE, True)
    sharded: dict[str, torch.Tensor] = {
        name: p for name, p in own.items() if shards.is_sharded(p) and not hasattr(p, _DONE)
    }
    wholes = {name: shards.local(p).new_full(p.shape, torch.nan) for name, p in sharded.items()}
    try:
        for name, whole in wholes.items():
            setattr(module, name, torch.nn.Parameter(whole, requires_grad=False))
        stock(model, module)
    finally:
        for name, parameter in sharded.items():
            setattr(module, name, parameter)
    for name, parameter in sharded.items():
        shards.local(parameter).data.copy_(wholes[name][shards.own_box(parameter)])
        torch.autograd.graph.increment_version(parameter)  # which an empty shard goes by
