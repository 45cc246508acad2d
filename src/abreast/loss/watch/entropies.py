"""torch's cross-entropies, whose mean is over the targets that they do not ignore."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

_NAMES = ("cross_entropy", "nll_loss", "linear_cross_entropy")  # the last is new in torch 2.13
FUNCTIONS = tuple(getattr(F, name) for name in _NAMES if hasattr(F, name))
FLAT_WHEN_EMPTY = (F.cross_entropy, F.nll_loss)  # with no targets their gradient is 0, and not NaN


def labels_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Return the class labels of a call that reduces over them. torch passes its options by keyword."""
    place = 1 if function is F.cross_entropy or function is F.nll_loss else 2
    target = args[place] if len(args) > place else kwargs["target"]
    is_modern = kwargs.get("size_average") is None and kwargs.get("reduce") is None
    is_reduced = kwargs.get("reduction", "mean") != "none" and is_modern
    return target if is_reduced and not target.is_floating_point() and len(args) <= place + 1 else None


def count_targets(labels: torch.Tensor, kwargs: Mapping[str, Any]) -> torch.Tensor:
    ignored, weights = kwargs.get("ignore_index"), kwargs.get("weight")
    is_scored = labels != (-100 if ignored is None else ignored)
    return is_scored.sum() if weights is None else (weights[labels * is_scored] * is_scored).sum()
