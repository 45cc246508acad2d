"""Tagging what compiled code returns, so that the watch can tell what it is. See Note [Studies].

The compiler traces `tag` after each call of torch, and keeps only the tags of tensors that leave its graph.
They are set after the graph has run, which gains nothing but the counts of its cross-entropies.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from abreast._torch import tracing
from abreast.loss.batches import Origin
from abreast.loss.watch import entropies

ATTRIBUTE = "_abreast_tag"

Targets = tuple[torch.Tensor, torch.Tensor]  # of a cross-entropy: their count, and whether it ignores none


class Stamp:
    """The batches that the loop is working on. The compiler passes it on without looking into it."""

    def __init__(self, origin: Origin) -> None:
        self._current = origin
        self.was_used = False  # whether compiled code has run meanwhile

    @property
    def origin(self) -> Origin:
        """The origin of what was computed meanwhile, which is known if there was only one batch."""
        current = self._current
        return current._replace(is_known=len(current.batches) == 1 and not current.is_joined)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # so that `torch.load` opens a tensor that was saved with its tag


class Tag(NamedTuple):
    """Says where a tensor was made. It is stored as a plain tuple."""

    place: str  # the expression in the script, as `place_of` names it
    stamp: Stamp
    sources: dict[tuple[str, int], Targets | None]  # of a number: the reductions in it, by place and serial


def place_of(expression: str, tensor: torch.Tensor, kwargs: Mapping[str, Any]) -> str:
    return f"{expression} in {tensor.ndim} axes{', summed' if kwargs.get('reduction') == 'sum' else ''}"


def expression_of(place: str) -> str:
    return place.rpartition(" in ")[0]


def tag(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, stamp: Stamp) -> None:
    """Tag the results of a call that the compiler is tracing."""
    for output in result if isinstance(result, (tuple, list)) else (result,):
        if not isinstance(output, torch.Tensor):
            continue
        expression, serial = tracing.expression_behind_output()
        if not expression:
            continue
        stamp.was_used = True
        place, sources = place_of(expression, output, kwargs), {}
        if output.ndim == 0:
            inputs = [arg for arg in args if isinstance(arg, torch.Tensor)]
            for number in (own for own in inputs if own.ndim == 0 and hasattr(own, ATTRIBUTE)):
                sources.update(getattr(number, ATTRIBUTE)[2])
            if any(own.ndim for own in inputs):
                sources[place, serial] = _targets_of(function, args, kwargs)
        setattr(output, ATTRIBUTE, (place, stamp, sources))


def take_tag(tensor: torch.Tensor) -> Tag | None:
    """Remove a tensor's tag, and return it unless it is only a copy that has lost its stamp."""
    own = Tag(*vars(tensor).pop(ATTRIBUTE))
    return own if isinstance(own.stamp, Stamp) else None


def _targets_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Targets | None:
    labels = entropies.labels_of(function, args, kwargs) if function in entropies.FUNCTIONS else None
    if labels is None:
        return None
    count = entropies.count_targets(labels, kwargs)
    return count, count == labels.numel()
