"""Reading a loss from its autograd graph: is it a mean over its own targets, or a sum?"""

import math
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from abreast import _torch
from abreast.step.terms import Term, is_cross_entropy_mean, is_torch_sum, terms_of

_COUNT = "abreast count"  # the key under which a cross-entropy's node keeps its count beyond backward


class LossReading(NamedTuple):
    targets: float | None = None  # of a loss that is one cross-entropy mean, times a constant
    constant: float = 1.0  # that constant, which must be the same on all workers
    counts: tuple[float, ...] = ()  # of the cross-entropy means in any other loss
    is_by_sample: bool = False  # whether a loop has taken a cross-entropy for each sample, and their mean
    is_sum: bool = False  # whether it is one of torch's losses with reduction="sum", or several added up
    has_sum: bool = False  # whether such a loss is in it otherwise, and was not divided by a count


def read_loss(loss: torch.Tensor, rows: int | None) -> LossReading:
    """`rows` is the length of its batch, if it has one."""
    root = loss.grad_fn
    if root is None:
        return LossReading()
    if is_cross_entropy_mean(root) and (count := _torch.saved_total_weight(root)) is not None:
        return LossReading(count)  # the usual loss needs no search
    terms = list(terms_of(root, rows))
    entropies = [term for term in terms if is_cross_entropy_mean(term.node)]
    counts = tuple(count for term in entropies if (count := _count_of(term.node)) is not None)
    if len(counts) < len(entropies):
        return LossReading()
    if len(terms) == len(entropies) == 1 and terms[0].is_linear:
        return _read_scaled_entropy(terms[0], counts[0])
    if rows and len(entropies) == rows > 1 and all(math.isclose(term.factor * rows, 1) for term in entropies):
        return LossReading(is_by_sample=True)
    if len(terms) == len(entropies) > 1 and _have_the_same_targets(entropies, counts):
        return LossReading(counts[0])

    sums = [term for term in terms if is_torch_sum(term.node, rows)]
    if len(sums) == len(terms) and all(term.is_linear and not term.factors for term in sums):
        return LossReading(is_sum=True)
    return LossReading(counts=counts, has_sum=any(not _may_be_a_mean(term, rows) for term in sums))


def _count_of(node: Node) -> float | None:
    """None if a backward pass has freed it unread."""
    metadata = _torch.metadata(node)
    if _COUNT not in metadata:
        metadata[_COUNT] = _torch.saved_total_weight(node)
    return metadata[_COUNT]


def _read_scaled_entropy(term: Term, count: float) -> LossReading:
    """A tensor among its factors may turn it into a mean over other items, as `kept.mean()` does.

    The loss is then its summed cross-entropy over `count / factor`. That weight is right for such a
    factor, and for one that is the same on all workers too.
    """
    if not 0 < term.factor < math.inf:
        return LossReading(count)
    if any(factor.is_tensor for factor in term.factors):
        return LossReading(count / term.factor)
    return LossReading(count, term.factor)


def _have_the_same_targets(entropies: list[Term], counts: tuple[float, ...]) -> bool:
    """As several heads may. They count as one then."""
    return len(set(counts)) == 1 and len({_torch.saved_targets_key(term.node) for term in entropies}) == 1


def _may_be_a_mean(term: Term, rows: int | None) -> bool:
    """Whether a sum is divided by something that could count its batch's items."""
    if not term.is_linear or not rows:
        return bool(term.factors) or not term.is_linear
    if any(factor.is_tensor for factor in term.factors):
        return True
    for value in (term.factor, *(factor.value for factor in term.factors)):
        for_each_row = 1 / (value * rows) if value else math.nan
        if math.isnan(for_each_row) or math.isclose(for_each_row, round(for_each_row)):
            return True
    return False
