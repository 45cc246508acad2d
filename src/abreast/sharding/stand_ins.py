"""Keeping references to a parameter valid, although sharding has replaced it with another object."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from abreast import parts


class StandIn(torch.nn.Parameter):
    """What the old object becomes. It has no storage, and passes every use on to the new one."""

    successor: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(StandIn, current, (args, kwargs or {}))
        return func(*args, **kwargs)


def retire(old: torch.nn.Parameter, new: torch.Tensor) -> None:
    vars(new).update(vars(old))  # scripts mark parameters, as for weight decay
    old.grad, old.data = None, old.new_empty(0)
    vars(old)["successor"] = new
    old.__class__ = StandIn


def current(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.successor if type(tensor) is StandIn else tensor


def rebind(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that was built before its model was sharded gets the new parameters."""
    for group in optimizer.param_groups:
        group["params"][:] = map(current, group["params"])
    for old in [key for key in optimizer.state if type(key) is StandIn]:
        new = old.successor
        optimizer.state[new] = {key: _cut_like(new, value) for key, value in optimizer.state.pop(old).items()}


def _cut_like(parameter: torch.Tensor, value: object) -> object:
    if not (isinstance(value, torch.Tensor) and value.shape == parameter.shape):
        return value
    if value.is_meta:
        raise ValueError(
            "this optimizer has made its state from parameters that were still empty; build it after "
            "prepare(model), and prepare it then"
        )
    return parts.like(parameter, value[parts.own_box(parameter)].to(parameter.device, copy=True))
