"""Agreeing on a window's total weight: exactly and in one gather, or on the device without reading it."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import torch

from abreast._util.scalars import Scalar, is_known_to_be
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import MismatchError
from abreast.parallel.strategy import BackwardOwner, BackwardPlan
from abreast.parallel.window import Window

T = TypeVar("T")


class WindowTotals(NamedTuple):
    """What all workers' windows amount to."""

    weight: Fraction  # exact, so that it does not depend on which worker had which pass
    summed: bool
    source: int  # the first worker with any weight
    dropped: set[int]  # the parameters that get zeros, because no worker has any weight
    is_on_device: bool  # whether some weights are, and so are missing from `weight`
    has_uneven_passes: bool
    loss: tuple[float, float]  # as in `Reduction`


def gather_totals(
    group: WorkerGroup, owner: BackwardOwner, window: Window, plan: BackwardPlan, contents: T
) -> tuple[WindowTotals, Sequence[T]]:
    """Total the workers' windows, and check their claims. Each worker's `contents` is returned by rank."""
    is_on_device = isinstance(window.weight, torch.Tensor)
    weight = Fraction() if is_on_device else sum(Fraction(float(weight)) for weight in window.weights)
    dropped = window.dropped if is_known_to_be(window.weight, 0) else set()
    facts = (window.summed, is_on_device, window.has_uneven_passes)
    own = (
        (plan.turn, plan.steps),
        weight.as_integer_ratio(),
        facts,
        window.claims,
        dropped,
        plan.loss,
        contents,
    )
    everyone = group.all_gather_object(Call(Op.HEADER), own).values()
    places, ratios, all_facts, claims, drops, losses, all_contents = zip(*everyone, strict=True)
    if len(set(places)) > 1:
        raise group.fail(out_of_step(len({turn for turn, _ in places}) == 1))
    if stated := frozenset().union(*claims):
        owner.check_claims(stated)
    summed, is_on_device, is_uneven = map(any, zip(*all_facts, strict=True))
    weights = [Fraction(*ratio) for ratio in ratios]
    source = next((rank for rank, other in enumerate(weights) if other), 0)
    dropped = set() if any(weights) or is_on_device else set().union(*drops)
    loss, loss_weight = map(sum, zip(*losses, strict=True))
    agreed = WindowTotals(
        Fraction(sum(weights)), summed, source, dropped, is_on_device, is_uneven, (loss, loss_weight)
    )
    return agreed, all_contents


def weight_dtype(parameters: Iterable[torch.Tensor]) -> torch.dtype:
    """Choose the type of weights on the device, which may have none wider than its parameters need."""
    is_double = any(parameter.dtype.to_real() == torch.float64 for parameter in parameters)
    return torch.float64 if is_double else torch.float32


def sum_on_device(
    group: WorkerGroup, weight: Scalar, dtype: torch.dtype, is_active: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the total of the workers' weights, and the rank of the first active one that has any."""
    weights = torch.zeros(1 + group.size, dtype=dtype, device=group.device)
    weights[0].add_(weight)
    if is_active:
        weights[1 + group.rank].add_(weight)
    group.transport.all_reduce(weights)()
    return weights[0], (weights[1:] > 0).int().argmax()


def reached_with_weight(group: WorkerGroup, window: Window, model: int | None) -> set[int]:
    """Find the parameters that any worker's pass has reached with a weight. It waits for the device."""
    reached = {index for weight, indices in window.reached_by_pass if weight > 0 for index in indices}
    return set().union(*group.all_gather_object(Call(Op.AFTER_HEADER, "weights", model), reached).values())


def ratio(number: float, total: Scalar) -> Scalar:
    """Return `number / total`, or 0 if the total is 0."""
    if isinstance(total, torch.Tensor):
        return (number / total).masked_fill_(total == 0, 0)
    return number / total if total else 0.0


def out_of_step(same_turn: bool) -> MismatchError:
    """Make the error for workers that differ in their turn, or else in their optimizers' steps."""
    if same_turn:
        return MismatchError(
            "optimizer.step() ran on some workers and not on others, which has parted their weights; "
            "decide on a value that all have, such as run.mean(loss) or the norm of the gradients"
        )
    return MismatchError(
        "the workers ran backward in different turns of the loop, so one of them skipped it; "
        "to skip a batch on one worker, call run.backward(loss, weight=0)"
    )
