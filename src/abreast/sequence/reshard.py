"""Trading a split along one axis for a split along another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from abreast import _torch
from abreast.comm import Team
from abreast.errors import ShapeError
from abreast.layout import split_sizes
from abreast.sequence.groups import team_of


class Route(NamedTuple):
    split_axis: int
    sent: Sequence[int]  # along that axis, to each worker
    concat_axis: int
    received: Sequence[int]  # along that axis, from each worker

    def back(self) -> "Route":
        return Route(self.concat_axis, self.received, self.split_axis, self.sent)


class ReshardLayer(torch.nn.Module):
    """An all-to-all as a differentiable layer. Every worker of `group` (default: all) must call it."""

    def __init__(self, group: Any = None) -> None:
        super().__init__()
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReshardLayer":
        return type(self)(self.group)  # a process group cannot be copied

    @_torch.eager
    def forward(self, x: torch.Tensor, split_axis: int = 1, concat_axis: int = 2) -> torch.Tensor:
        """Worker r gets piece r of `split_axis` from everyone, joined in rank order along `concat_axis`.

        Pieces are cut as by `torch.tensor_split`. Shards may differ in size along `concat_axis` only.
        """
        team = team_of(self.group, x.device)
        axes = [axis + x.ndim * (isinstance(axis, int) and axis < 0) for axis in (split_axis, concat_axis)]
        own = (tuple(x.shape), axes, describe(x))
        everyone = list(team.exchange("ReshardLayer", own).values())
        for rank, (shape, other_axes, _) in enumerate(everyone):
            for name, axis in zip(("split_axis", "concat_axis"), other_axes, strict=True):
                if not isinstance(axis, int) or not 0 <= axis < len(shape):
                    given = axis - len(shape) if axis < 0 else axis
                    raise AxisError(
                        f"{name}={given} is out of range for the shape {shape} on worker {rank}; "
                        f"use an axis from {-len(shape)} to {len(shape) - 1}"
                    )
        split, concat = axes
        check_alike("ReshardLayer", [(f"axes {a}, {kind}", [shape]) for shape, a, kind in everyone], concat)
        sizes = [shape[concat] for shape, _, _ in everyone]
        if split == concat:
            sizes = [split_sizes(size, team.size)[team.rank] for size in sizes]
        return exchange(x, team, Route(split, split_sizes(x.shape[split], team.size), concat, sizes))


class AxisError(ValueError, IndexError):
    pass


def describe(*tensors: torch.Tensor) -> str:
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return "/".join(str(tensor.dtype) for tensor in tensors) + " with gradient" * tracked


def check_alike(call: str, everyone: list[tuple[str, list[tuple[int, ...]]]], free_axis: int) -> None:
    """Each worker gives a description and shapes, which may differ along `free_axis` alone."""
    keys = [
        (kind, [(len(s), s[:free_axis], s[free_axis + 1 :]) for s in shapes]) for kind, shapes in everyone
    ]
    for rank, key in enumerate(keys):
        if key != keys[0]:
            first, other = (f"{', '.join(map(str, everyone[r][1]))} ({everyone[r][0]})" for r in (0, rank))
            raise ShapeError(
                f"{call} got shape {first} on worker 0 but {other} on worker {rank}; "
                f"the shards must agree in everything but the size of axis {free_axis}"
            )


def exchange(x: torch.Tensor, team: Team, route: Route) -> torch.Tensor:
    return x if team.size == 1 else _Exchange.apply(x, team, route)  # type: ignore[no-any-return]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, team: Team, route: Route) -> torch.Tensor:
        ctx.way_back = (team, route.back())
        shape = list(x.shape)
        shape[route.split_axis] = route.sent[team.rank]
        shape[route.concat_axis] = sum(route.received)
        result = x.new_empty(shape)
        # The transport reads and writes these views in place: nothing is permuted or concatenated.
        pieces = x.split_with_sizes(route.sent, route.split_axis)
        team.data.all_to_all(result.split_with_sizes(route.received, route.concat_axis), pieces)()
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Exchange.apply(gradients[0], *ctx.way_back), None, None
