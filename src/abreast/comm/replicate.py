"""Making workers hold the same things."""

from collections.abc import Iterable
from typing import Any

import torch

from abreast import _torch
from abreast.comm.team import Team
from abreast.errors import MismatchError
from abreast.nested import map_leaves, map_tensors


class _Blank:
    """Stands for a tensor that follows on the data channel."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = (tuple(tensor.shape), _torch.dense_strides(tensor))
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.on_cpu = tensor.device.type == "cpu"


def replicate(team: Team, call: str, value: Any, source: int) -> Any:
    """Worker `source`'s nested value, on every worker."""
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> Any:
        if tensor.is_sparse:
            return tensor
        tensors.append(tensor)
        return _Blank(tensor)

    def make(leaf: Any) -> Any:
        if isinstance(leaf, _Blank):
            device = "cpu" if leaf.on_cpu else team.device
            tensors.append(torch.empty_strided(*leaf.layout, dtype=getattr(torch, leaf.dtype), device=device))
            return tensors[-1]
        return leaf.to(team.device) if isinstance(leaf, torch.Tensor) else leaf

    outline = team.exchange(call, map_tensors(take, value) if team.rank == source else None)[source]
    result = value if team.rank == source else map_leaves(make, outline)
    team.broadcast(tensors, source)
    return result


def align_tensors(team: Team, named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Give every worker the values of worker 0, after checking that all have the same tensors."""
    tensors = dict(named)
    own = {name: _describe(tensor) for name, tensor in tensors.items()}
    everyone = team.exchange("prepare", own, everyone=True)
    for rank, other in everyone.items():
        for name in {**everyone[0], **other}:
            first, second = everyone[0].get(name, "missing"), other.get(name, "missing")
            if first != second:
                raise MismatchError(
                    f"{name} is {first} on worker 0 but {second} on worker {rank}; "
                    "build the same model on every worker"
                )
        if list(other) != list(everyone[0]):
            raise MismatchError(
                f"worker {rank} has its parameters in another order than worker 0; "
                "do not build the model by iterating over a set"
            )
    team.broadcast([tensor for tensor in tensors.values() if not tensor.is_sparse], 0)


def _describe(tensor: torch.Tensor) -> str:
    text = f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
    return text if tensor.is_sparse or tensor.is_contiguous() else f"{text} with strides {tensor.stride()}"
