"""Reading a loss from its autograd graph: is it a mean over its own targets, or a sum?"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from abreast import _torch

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
_SUMS = ("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "RsubBackward1", "StackBackward0")
_PRODUCTS = ("MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1")
_RESHAPES = ("ToCopyBackward0", "CloneBackward0", "NegBackward0", "ViewBackward0", "AliasBackward0")
_RESHAPES_TOO = ("UnsqueezeBackward0", "SqueezeBackward0", "SqueezeBackward1", "UnsafeViewBackward0")
_KEEPS_VALUE = frozenset(_RESHAPES + _RESHAPES_TOO)
_REDUCTIONS = ("MeanBackward0", "SumBackward0")


class Term(NamedTuple):
    """One of the scalars that a loss is put together from, each of which reduces a larger tensor."""

    node: Node
    scaled: bool  # whether it is multiplied or divided on its way into the loss
    alone: bool  # whether the loss is nothing but this, times a constant


class LossReading(NamedTuple):
    targets: float | None = None  # of a loss that is one cross-entropy mean, times a constant
    counts: tuple[float, ...] = ()  # of the cross-entropy means in any other loss
    is_sum: bool = False  # whether it is one of torch's losses with reduction="sum", or several added up
    has_sum: bool = False  # whether such a loss stands beside other terms


def read_loss(loss: torch.Tensor, rows: int | None) -> LossReading:
    """`rows` is the length of its batch, if it has one."""
    root = loss.grad_fn
    if root is None:
        return LossReading()
    if _is_cross_entropy(root, _MEAN):  # the usual loss needs no search
        return LossReading(_torch.saved_total_weight(root))
    terms = list(terms_of(root))
    entropies = [term for term in terms if _is_cross_entropy(term.node, _MEAN)]
    if entropies and _are_one(entropies, terms):
        return LossReading(targets=_torch.saved_total_weight(entropies[0].node))
    sums = [term for term in terms if not term.scaled and _is_sum(term.node, rows)]
    if sums and len(sums) == len(terms):
        return LossReading(is_sum=True)
    if len(entropies) == len(terms) == rows:
        return LossReading()  # a loop has taken one for each sample, so their mean is over samples
    counts = tuple(_torch.saved_total_weight(term.node) for term in entropies)
    return LossReading(counts=counts, has_sum=bool(sums))


def terms_of(root: Node) -> Iterator[Term]:
    stack, seen = [Term(root, False, True)], set()
    while stack:
        term = stack.pop()
        node, kind = term.node, type(term.node).__name__
        if node in seen:
            continue
        seen.add(node)
        inputs = _inputs(node)
        if kind in _KEEPS_VALUE or (kind in _REDUCTIONS and _reduces_scalars(node, inputs)):
            stack += [term._replace(node=inner) for inner in inputs]
        elif kind in _PRODUCTS:
            is_divisor = kind.startswith("Div") and node.next_functions[0][0] is None
            stack += [
                Term(inner, True, term.alone and len(inputs) == 1 and not is_divisor) for inner in inputs
            ]
        elif smoothed := _under_label_smoothing(kind, inputs):
            stack.append(term._replace(node=smoothed))
        elif kind in _SUMS:
            stack += [Term(inner, term.scaled, False) for inner in reversed(inputs)]
        else:
            yield term


def _inputs(node: Node) -> list[Node]:
    return [inner for inner, _ in node.next_functions if inner is not None]


def _chain(node: Node, length: int) -> list[Node]:
    """The node, its first input, that one's first input, and so on."""
    chain = [node]
    while len(chain) < length and (inputs := _inputs(chain[-1])):
        chain.append(inputs[0])
    return chain


def _kinds(chain: list[Node]) -> str:
    return " ".join(type(node).__name__.partition("Backward")[0] for node in chain)


def _reduces_scalars(node: Node, inputs: list[Node]) -> bool:
    shape = _torch.reduced_shape(node)
    return not shape or (
        len(shape) == 1 and _kinds(inputs) == "Stack" and not _torch.output_shape(_inputs(inputs[0])[0])
    )


def _under_label_smoothing(kind: str, inputs: list[Node]) -> Node | None:
    """torch adds a second term, over the same log-probabilities and with the same divisor."""
    if kind != "AddBackward0" or len(inputs) != 2 or _kinds(inputs) != "Mul Mul":
        return None
    first, second = _chain(inputs[0], 5), _chain(inputs[1], 9)
    if len(first) < 3 or type(first[1]).__name__ not in _CROSS_ENTROPIES:
        return None
    if not _kinds(second).startswith(
        ("Mul Div Sum MaskedFill Neg Sum", "Mul Sum MaskedFill Neg Sum", "Mul Mean Neg Sum")
    ):
        return None
    return first[1] if any(_kinds([node]) == "LogSoftmax" and node in second for node in first) else None


def _is_cross_entropy(node: Node, reduction: int) -> bool:
    return type(node).__name__ in _CROSS_ENTROPIES and _torch.saved_reduction(node) == reduction


def _are_one(entropies: list[Term], terms: list[Term]) -> bool:
    """Several heads that are scored on the same targets count as one."""
    if len(terms) == 1:
        return terms[0].alone
    if len(entropies) < len(terms):
        return False
    return len({_torch.saved_targets_key(term.node) for term in entropies}) == 1


def _is_sum(node: Node, rows: int | None) -> bool:
    if _torch.saved_reduction(node) == _SUM:
        return True
    if type(node).__name__ != "SumBackward0" or _torch.reduced_shape(node)[:1] != (rows,):
        return False
    # torch builds l1_loss, kl_div and a cross-entropy with soft targets from plain operations.
    return _kinds(_chain(node, 3)) in ("Sum Abs Sub", "Sum Sub Mul", "Sum Mul LogSoftmax")


def leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that get a `.grad` from it."""
    stack, seen = [] if loss.grad_fn is None else [loss.grad_fn], set()
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack += _inputs(node)
            if (leaf := _torch.accumulated_tensor(node)) is not None:
                yield leaf
