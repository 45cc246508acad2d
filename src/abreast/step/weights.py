"""From a loss and its weight to a backward pass that counts for just that much."""

import math
from typing import Any, SupportsFloat

import torch

from abreast import _torch
from abreast.comm import Call, Op, WorkerGroup
from abreast.data.ticket import Ticket

Weight = torch.Tensor | SupportsFloat


def weight_of(ticket: Ticket | None, given: Weight | None) -> float:
    """A filler has no weight, whatever is given."""
    if ticket is not None and ticket.is_filler:
        return 0.0
    if given is not None:
        return as_number(given)
    return 1.0 if ticket is None else float(ticket.rows)


def as_number(weight: Weight) -> float:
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


def check_loss(loss: object, weight: float) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
        raise ValueError(f"the loss {found}; give one tensor that is a mean, such as losses.mean()")
    if weight and not loss.requires_grad:
        raise ValueError("the loss has no gradient; compute it outside no_grad, or skip it with weight=0")


def choose_factor(weight: float, sequence: WorkerGroup, relays: bool) -> float:
    """Autograd computes weight / factor · ∇loss, so the factor sets the size of its values.

    A worker's own weight keeps them as in plain PyTorch, which is what float16 needs. Workers that
    share sequences pass gradients to each other, and so must have one factor. A worker that `relays`
    the others' gradients through BatchNorm needs a factor even with no weight of its own.
    """
    if sequence.size > 1:
        weight = sum(sequence.all_gather_object(Call(Op.SEQUENCE_WEIGHT), weight).values())
    return weight or float(relays)


def run_autograd(loss: torch.Tensor, root_gradient: float, retain_graph: bool) -> None:
    """`(loss * root_gradient).backward()`. With 0, every node still runs, for the others' sake."""
    if not loss.requires_grad:
        return
    if root_gradient:
        _torch.backward(loss, root_gradient, retain_graph)
    else:
        _NoGradient.apply(loss).backward(retain_graph=retain_graph)


class _NoGradient(torch.autograd.Function):
    """Sends no gradient at all. Unlike zeros, that cannot turn into NaN."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
