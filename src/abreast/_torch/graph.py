"""Walking an autograd graph, and asking how far the running backward pass goes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node


def leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors that get a `.grad` from this loss."""
    stack, seen = [loss.grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [inner for inner, _ in node.next_functions]
            if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                yield node.variable


def is_full_backward(node: Any) -> bool:
    """Whether the running pass reaches every leaf, judging by the node's first input, which must be one.

    `torch.autograd.grad` reaches only those that it was asked for.
    """
    return torch._C._will_engine_execute_node(node.next_functions[0][0])  # type: ignore[attr-defined]


def is_any_named_as_input(leaves: Iterable[Node]) -> bool:
    """Whether the running pass has been given `inputs`, and one of these leaves' tensors among them."""
    if torch.autograd._is_checkpoint_valid():  # it has been given none
        return False
    try:
        return any(map(torch._C._will_engine_execute_node, leaves))  # type: ignore[attr-defined]
    except RuntimeError:  # that is the answer for an input of `torch.autograd.grad`
        return True
