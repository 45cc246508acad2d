"""Walking batches and results, which are tensors inside arbitrary containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_PLAIN = frozenset((int, float, str, bool, type(None)))


def children(value: Any) -> dict[Any, Any] | None:
    """Return the items of a mapping, list, tuple or dataclass by key, or None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuild(container: Any, items: dict[Any, Any]) -> Any:
    """Make a container like the given one that holds `items` under the same keys."""
    if isinstance(container, MutableMapping):
        result = copy.copy(container)
        for key, item in items.items():
            result[key] = item
        return result
    if isinstance(container, Mapping):
        return items
    if isinstance(container, (list, tuple)):
        kind: Any = type(container)
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    result = copy.copy(container)
    for name, item in items.items():
        object.__setattr__(result, name, item)  # the dataclass may be frozen
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    items = None if isinstance(value, torch.Tensor) else children(value)
    if items is None:
        return function(value)
    return rebuild(value, {key: map_leaves(function, item) for key, item in items.items()})


def copy_containers(value: Any) -> Any:
    """Copy the containers but not their leaves, to be safe from code that pops keys or moves fields."""
    return map_leaves(lambda leaf: leaf, value)


def copy_contents(value: Any) -> Any:
    """Copy plain dicts, lists, tuples, tensors and arrays. Other objects may not allow it, and are shared."""
    kind = type(value)
    if kind is torch.Tensor and not vars(value):
        return value.clone()
    if kind is np.ndarray:
        return value.copy("K")
    if kind is dict:
        return {key: copy_contents(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(value if _PLAIN.issuperset(map(type, value)) else map(copy_contents, value))
    return value


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    items = children(value)
    return [value] if items is None else [leaf for item in items.values() for leaf in leaves(item)]


def tensors_in(value: object) -> list[torch.Tensor]:
    """List the tensors in nested containers. It is quick enough for every forward."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value if type(value) in (list, tuple) else (children(value) or {}).values()
    return [tensor for item in items if type(item) not in _PLAIN for tensor in tensors_in(item)]  # type: ignore[attr-defined]


def tensors_inside(value: object, depth: int = 3) -> list[torch.Tensor]:
    """List the tensors in nested containers, and in the attributes of other objects down to some depth."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in (list, tuple):
        items: Any = value
    elif (known := children(value)) is not None:
        items = known.values()
    elif depth and not callable(value):
        items, depth = getattr(value, "__dict__", {}).values(), depth - 1
    else:
        return []
    return [tensor for item in items if type(item) not in _PLAIN for tensor in tensors_inside(item, depth)]


def to_device(value: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=device.type != "cpu")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_movable(move, value)


def map_movable(function: Callable[[Any], Any], value: Any) -> Any:
    """Map the leaves that can move to a device. A `PackedSequence` is one: its sizes stay on the host."""
    items = None if isinstance(value, (torch.Tensor, PackedSequence)) else children(value)
    if items is None:
        return function(value)
    return rebuild(value, {key: map_movable(function, item) for key, item in items.items()})
