"""From a loss and its weight to a backward pass that counts for just that much."""

import math
from typing import Any, NamedTuple, SupportsFloat

import torch

from abreast import _torch
from abreast.comm import Call, Op, WorkerGroup
from abreast.data.ticket import Ticket
from abreast.step import claims
from abreast.step.batches import Attribution
from abreast.step.claims import Claim, Topic
from abreast.step.graph import LossReading, read_loss

Weight = torch.Tensor | SupportsFloat

_UNREAD = LossReading()


class Weighing(NamedTuple):
    """How much one loss counts."""

    weight: float
    own: float | None  # what was given, or read from the loss; a filler has this too
    summed: bool
    claims: frozenset[Claim]
    constant: float = 1.0  # by which a cross-entropy was multiplied to give the loss


def weigh(
    loss: torch.Tensor | None, attribution: Attribution, given: Weight | None, summed: bool = False
) -> Weighing:
    """By the given weight, or else by the loss's own targets, or else by its batch. A filler has none.

    `loss` is None where its graph is out of reach.
    """
    ticket, reading = attribution.ticket, _UNREAD
    own = None if given is None else as_number(given)
    if own is None and not summed and loss is not None:
        reading = read_loss(loss, None if ticket is None else ticket.length)
        own, summed = reading.targets, reading.is_sum
    if summed:
        if own not in (None, 0, 1):
            raise ValueError(
                f'weight={given!r} does not go with reduction="sum"; leave it out, or give 0 to skip'
            )
        own = 1.0 if own is None else own

    weight = weight_of(ticket, own)
    if weight and len(attribution.candidates) < 2 and not attribution.by_length_alone:
        stated = claims.WITHOUT_DOUBT[summed]
    else:
        weights = [weight_of(issued.ticket, own) for issued in attribution.candidates]
        stated = claims.about_batch(attribution, weights) if own != 0 else frozenset()
        if weight:
            stated |= {Claim(Topic.SUMMED, summed)}
    if weight and reading is not _UNREAD:
        stated = claims.about_terms(stated, reading, weight, None if ticket is None else ticket.length)
    return Weighing(weight, own, summed, stated, reading.constant)


def weight_of(ticket: Ticket | None, own: float | None) -> float:
    if ticket is not None and ticket.is_filler:
        return 0.0
    if own is not None:
        return own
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


def check_is_scalar(loss: object) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
        raise ValueError(f"the loss {found}; give one tensor that is a mean, such as losses.mean()")


def check_has_gradient(loss: torch.Tensor, weight: float) -> None:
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
