"""What the rules need to know of one of torch's operators."""

import functools
from typing import Any, NamedTuple

import torch

from abreast._torch import modes
from abreast.loss.watch.terms import Aten


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Facts(NamedTuple):
    name: str  # the same whether or not it works in place
    portable: Aten | None  # None unless it is one of torch's own
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    is_view: bool
    is_pointwise: bool
    is_in_place: bool
    is_composite: bool


@functools.cache
def facts_of(operator: modes.Operator) -> Facts:
    schema, name = modes.schema(operator), operator.overloadpacket.__name__
    is_in_place = (
        name.endswith("_") and not name.endswith("__") and torch.Tag.inplace_view not in operator.tags
    )
    return Facts(
        name.removesuffix("_"),
        Aten(name, schema.overload_name or "default") if operator.namespace == "aten" else None,
        tuple(argument.name for argument in schema.arguments),
        {argument.name: argument.default_value for argument in schema.arguments},
        operator.is_view or torch.Tag.inplace_view in operator.tags,
        torch.Tag.pointwise in operator.tags,
        is_in_place,
        modes.is_composite(operator),
    )
