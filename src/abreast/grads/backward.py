"""From a loss and its weight to a backward pass that counts for just that much."""

import math
from typing import Any

import torch

from abreast import _torch
from abreast.comm import Team


def as_weight(weight: Any) -> float:
    if isinstance(weight, torch.Tensor):
        if weight.numel() != 1:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; give one number, such as mask.sum()")
        weight = weight.item()
    try:
        number = math.nan if isinstance(weight, str) else float(weight)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"weight={weight!r} is not valid; give the count of items in the mean, 0 or more")
    return number


def check_loss(loss: Any, weight: float) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
        raise ValueError(f"the loss {found}; give one tensor that is a mean, such as losses.mean()")
    if weight and not loss.requires_grad:
        raise ValueError("the loss has no gradient; compute it outside no_grad, or skip it with weight=0")


def choose_unit(weight: float, sequence: Team, relays: bool) -> float:
    """The backward pass computes weight / unit · ∇loss, so the unit sets the size of its values.

    A worker's own weight keeps them as in plain PyTorch, which is what float16 needs. Workers that
    share sequences pass gradients to each other, and so must have one unit. A worker that `relays`
    the others' gradients through BatchNorm needs a unit even with no weight of its own.
    """
    if sequence.size > 1:
        weight = sum(sequence.exchange("backward (sequence)", weight).values())
    return weight or float(relays)


def run_backward(loss: torch.Tensor, scale: float, unit: float, retain_graph: bool) -> None:
    if not loss.requires_grad:
        return
    if scale or not unit:  # with no unit, the reducer drops whatever comes
        _torch.backward(loss, scale, retain_graph)
    else:
        _Mute.apply(loss).backward(retain_graph=retain_graph)


class _Mute(torch.autograd.Function):
    """Sends no gradient at all. Unlike zeros, that cannot turn into NaN, yet every node still runs."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
