"""From a loss and its weight to a backward pass that counts for just that much."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import torch

from abreast import _torch
from abreast._util.scalars import Scalar, Unread, as_scalar, is_known_to_be
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import AbreastError
from abreast.loss import claims
from abreast.loss.batches import Origin
from abreast.loss.watch.forms import form_of
from abreast.loss.watch.marks import Common, Mark
from abreast.loss.watch.program import Program
from abreast.loss.watch.terms import Formula, Kind, Leaf, Term
from abreast.parallel.sequence import groups
from abreast.parallel.strategy import Objection

Weight = torch.Tensor | SupportsFloat


class Weighing(NamedTuple):
    """How much one loss counts."""

    weight: Scalar
    own: Scalar | None = None  # what was given, or read from the loss; a filler has this too
    summed: bool = False
    claims: frozenset[Hashable] = frozenset()
    conditions: Sequence[tuple[torch.Tensor, str]] = ()  # each with the error for when it is false
    is_given: bool = False  # whether the script has said what the loss is
    # Only with values on the device:
    drops: torch.Tensor | None = None  # whether the weight is 0, if the gradients may be NaN then
    unchecked: torch.Tensor | None = None  # the weight as it was given; one that is not valid counts as 0
    # Only for a formula whose sums get their gradients one by one:
    factor: float | None = None  # as in `BackwardPlan`, and so is the divisor
    divisor: Scalar | None = None
    seeds: Sequence[tuple[Leaf, torch.Tensor]] = ()

    def claiming(self, more: Collection[Hashable]) -> "Weighing":
        return self._replace(claims=self.claims.union(more)) if more else self


_NO_DOUBT = {summed: frozenset((claim,)) for summed, claim in claims.IS_SUMMED.items()}


def weigh(
    mark: Mark | None,
    origin: Origin,
    given: Weight | None,
    summed: bool = False,
    unread: Unread | None = None,
    call: str = "backward",
) -> Weighing:
    """Weigh a value by the given weight, or else by the items that it is a mean over, or else by its batch.

    A filler weighs nothing.
    """
    own, unchecked = (None, None) if given is None else _take(given, None if summed else unread)
    is_flat, is_given = False, given is not None or summed
    if own is None and not summed and isinstance(mark, Term):
        zeroed = mark.zeroed if isinstance(mark, Leaf) else None
        form = form_of(mark if zeroed is None or call == "backward" else zeroed)
        summed, is_flat = (
            form.kind is Kind.SUM and call == "backward" and _adds_up(mark),
            form.is_flat_when_empty,
        )
        if zeroed is not None and call == "backward":
            own = 0.0
        elif form.kind is Kind.MEAN:
            own = form.weight(origin)
            own = as_scalar(own, unread) if isinstance(own, torch.Tensor) else float(own)
    if summed:
        if own not in (None, 0, 1):
            raise ValueError(
                f'weight={given!r} does not go with reduction="sum"; leave it out, or give 0 to skip'
            )
        own = 1.0 if own is None else own

    weight = 0.0 if origin.is_filler else origin.rows if own is None else own
    stated: frozenset[Hashable] = frozenset() if is_known_to_be(weight, 0) else _NO_DOUBT[summed]
    if origin.has_filler and origin.has_real and not is_known_to_be(own, 0):
        stated |= {Objection(claims.unknown_batch(call))}
    drops = weight == 0 if isinstance(weight, torch.Tensor) and not is_flat else None
    return Weighing(weight, own, summed, stated, (), is_given, drops, unchecked)


def _adds_up(term: Term) -> bool:
    """Say whether a sum is added over workers. Where each has batches of its own, only torch's losses are."""
    if any(batch.origin.source.plan.split == "samples" for batch in term.origin.batches):
        return True
    program = Program(term)
    # With no loader, lengths and masks have no marks, so whatever makes the sum smaller may be its count.
    is_divided = any(isinstance(node, Formula) and node.name == "div" for node in program.nodes) or any(
        number.role == "mul" and 0 < abs(number.value) < 1 for number in program.numbers.values()
    )
    is_declared = all(leaf.is_declared for leaf in program.leaves.values())
    return is_declared and (bool(term.origin.batches) or not is_divided)


def _take(given: Weight, unread: Unread | None) -> tuple[Scalar, torch.Tensor | None]:
    """Return a valid weight, and also the given one if that is on the device and still unchecked."""
    if isinstance(given, torch.Tensor) and given.numel() == 1 and not given.is_complex():
        scalar = as_scalar(given, unread)
        if isinstance(scalar, torch.Tensor):
            return scalar.nan_to_num(0, 0, 0).clamp_(min=0), scalar
    return as_number(given), None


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


def check_has_gradient(loss: torch.Tensor, weight: Scalar) -> None:
    if not loss.requires_grad and weight:
        raise ValueError("the loss has no gradient; compute it outside no_grad, or skip it with weight=0")


def check_is_counted_once(mark: Mark | None, summed: bool) -> None:
    if summed and mark is Common.GATHERED:
        raise AbreastError(
            "the loss is a sum over rows that were gathered, so each worker would add the whole of it; leave "
            'reduction="sum" out'
        )


def choose_factor(weight: Scalar, sequence: WorkerGroup, relays: bool) -> tuple[Scalar, float]:
    """Split a weight into the strategy's factor, and the number by which autograd multiplies the loss.

    A worker's own weight as the factor keeps the values as in plain PyTorch, which float16 needs. Workers
    that share sequences pass gradients to each other, and so must have one factor. A worker that `relays` the
    others' gradients, as in BatchNorm, needs a factor even with no weight of its own.
    """
    if isinstance(weight, torch.Tensor):  # where it is 0, its loss gives no gradient, or that is dropped
        return weight.masked_fill(weight == 0, 1), 1.0
    factor = weight
    if sequence.size > 1:
        factor = sum(groups.all_gather_object(sequence, Call(Op.SEQUENCE_WEIGHT), weight))
    factor = factor or float(relays)
    return factor, weight / factor if factor else 1.0


def run_autograd(loss: torch.Tensor, weighing: Weighing, root_gradient: float, retain_graph: bool) -> None:
    """Run `(loss * root_gradient).backward()`. With 0, every node still runs, for the others' sake."""
    if not loss.requires_grad:
        return
    if not root_gradient:
        _NoGradient.apply(loss).backward(retain_graph=retain_graph)
        return
    for leaf, seed in weighing.seeds:
        leaf.seed = (seed if root_gradient == 1 else seed * root_gradient).to(leaf.value.dtype)
    try:
        _torch.backward(loss, root_gradient, retain_graph)
    finally:
        for leaf, _ in weighing.seeds:
            leaf.seed = None


class _NoGradient(torch.autograd.Function):
    """Runs a backward pass that carries no gradients, which unlike zeros cannot turn into NaN."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
