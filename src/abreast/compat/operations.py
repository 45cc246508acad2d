"""Accelerate's collectives on nested tensors. They are meant for metrics, and go through the hosts."""

from collections.abc import Callable
from typing import Any

import torch

from abreast.comm import Team
from abreast.errors import MismatchError, check_choice
from abreast.nested import leaves, map_leaves, map_tensors


def only_tensors(value: Any) -> bool:
    found = leaves(value)
    return bool(found) and all(isinstance(leaf, torch.Tensor) for leaf in found)


def gather(team: Team, value: Any) -> Any:
    if team.size == 1:
        return value
    return _combine(
        team, "gather", value, lambda parts: torch.cat([torch.atleast_1d(part) for part in parts])
    )


def gather_object(team: Team, value: Any) -> Any:
    if team.size == 1:
        return value
    parts = team.exchange("gather_object", value).values()
    return [
        item
        for part in parts
        for item in (part if isinstance(part, (list, tuple)) or getattr(part, "shape", None) else [part])
    ]


def reduce(team: Team, value: Any, reduction: str, scale: float) -> Any:
    check_choice("reduction", reduction, ("sum", "mean", "max", "none"))

    def combine(parts: list[torch.Tensor]) -> torch.Tensor:
        rows = torch.stack(parts)
        result = rows.amax(0) if reduction == "max" else rows.sum(0, dtype=rows.dtype)
        result = result / len(parts) if reduction == "mean" and len(parts) > 1 else result
        return result if scale == 1 else result * scale

    return _combine(team, "reduce", value, combine)


def broadcast(team: Team, value: Any, source: int) -> Any:
    tensors = leaves(value)
    team.exchange("broadcast", everyone=True)
    team.broadcast(tensors, source)
    return value


def pad_across_processes(team: Team, value: Any, dim: int, pad_index: Any, pad_first: bool) -> Any:
    def size(tensor: torch.Tensor) -> int:
        return tensor.shape[dim] if -tensor.ndim <= dim < tensor.ndim else 0

    sizes = team.exchange("pad_across_processes", [size(tensor) for tensor in _tensors("pad", value)])
    longest = map(max, zip(*sizes.values(), strict=True))

    def pad(tensor: torch.Tensor) -> torch.Tensor:
        if not (missing := next(longest) - size(tensor)):
            return tensor
        shape = list(tensor.shape)
        shape[dim] = missing
        padding = tensor.new_empty(shape).copy_(torch.as_tensor(pad_index))
        return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

    return map_tensors(pad, value)


def _combine(team: Team, call: str, value: Any, combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    own = [tensor.detach() for tensor in _tensors(call, value)]
    everyone = list(team.exchange(call, own).values())
    first = 1 if call == "gather" else 0
    if len({tuple(tuple(tensor.shape[first:]) for tensor in part) for part in everyone}) > 1:
        shapes = [[tuple(tensor.shape) for tensor in part] for part in everyone]
        raise MismatchError(f"{call} got the shapes {shapes}; make them equal with pad_across_processes")
    results = (combine(list(parts)) for parts in zip(*everyone, strict=True))
    return map_leaves(lambda tensor: next(results).to(tensor.device), value)


def _tensors(call: str, value: Any) -> list[torch.Tensor]:
    found = leaves(value)
    for leaf in found:
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(f"{call} got a {type(leaf).__name__}; give tensors, or use gather_for_metrics")
    return found
