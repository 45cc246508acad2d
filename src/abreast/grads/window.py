"""What one worker has accumulated since the last reduction, and the pass that adds to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from abreast import _torch
from abreast.compression.base import Residuals
from abreast.grads.bucket import Bucket


@dataclass(slots=True)
class Intent:
    """How one backward pass counts."""

    weight: float  # what it adds to the window's total weight
    factor: float  # its gradients times this are weight · ∇loss; with 0 they are dropped
    closing: bool = True  # whether the window is reduced at its end
    lane: int = 0  # the k-th backward on each micro-batch pools with the k-th on the others
    turn: int | None = 0  # of the loop, the same on all workers; None on one that ran dry


@dataclass(slots=True)
class Window:
    """Holds Σ weight · ∇loss / unit, by parameter index: in bucket views, or in loose tensors."""

    weight: float = 0.0
    unit: float = 1.0
    filled: set[int] = field(default_factory=set)
    loose: dict[int, torch.Tensor] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)  # dense gradients that had no weight

    def change_unit(self, unit: float, views: Mapping[int, torch.Tensor]) -> None:
        if unit != self.unit:
            if self.filled:
                _torch.foreach_mul_([views[index] for index in self.filled], self.unit / unit)
            for tensor in self.loose.values():
                tensor.mul_(self.unit / unit)
        self.unit = unit

    def add_loose(self, index: int, gradient: torch.Tensor, scale: float = 1.0) -> None:
        """Takes ownership of `gradient`."""
        if scale != 1:
            # Autograd does not copy the values of a sparse gradient, which others may share.
            gradient = gradient * scale if gradient.is_sparse else gradient.mul_(scale)
        self.loose[index] = add(self.loose.get(index), gradient)


@dataclass(slots=True)
class BackwardPass:
    carry: dict[int, torch.Tensor] = field(default_factory=dict)  # `.grad` before the pass
    intent: Intent | None = None  # None until a gradient is accumulated: it may be `autograd.grad`
    window: Window = field(default_factory=Window)
    scale: float = 0.0
    packing: bool = False
    rider: Bucket | None = None
    residuals: Residuals | None = None
    seen: set[int] = field(default_factory=set)
    outside: set[int] = field(default_factory=set)  # gradients that wait in `.grad` until the end
    ready: list[int] = field(default_factory=list)


def add(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    """The sum of two gradients, dense or sparse, in the memory of one of them where possible."""
    if total is None:
        return part
    if total.is_sparse:
        return total + part if part.is_sparse else part.add_(total)
    return total.add_(part)
