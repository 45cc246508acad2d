"""Where the axis of the samples goes, when an operator changes a tensor's shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from abreast.loss.watch.marks import Rows
from abreast.loss.watch.numbers import Length

GROUPED = "in groups"  # the `order` of samples whose axis has been split in two
_RESHAPING = frozenset({"view", "_unsafe_view", "_reshape_alias", "view_copy"})


def dims_of(named: Mapping[str, Any], ndim: int) -> list[int]:
    """Return the axes that an operator's `dim` or `dims` names, counted from the front."""
    dims = named.get("dim", named.get("dims"))
    return [dim % max(ndim, 1) for dim in ((dims,) if isinstance(dims, int) else dims or ())]


def without(axis: int, dims: Sequence[int]) -> int:
    """Return an axis's number once other axes have been taken out."""
    return axis - sum(dim < axis for dim in dims)


def after_view(name: str, named: Mapping[str, Any], rows: Rows, old: torch.Size, new: torch.Size) -> Rows:
    """Follow the samples through a view that keeps all of them."""
    axis = rows.axis
    if axis is None:
        return rows
    if name in _RESHAPING:
        return _reshaped(rows, old, new, named.get("size", ()))
    dims, moved = dims_of(named, len(new) if name == "unsqueeze" else len(old)), None
    if name == "permute":
        moved = dims.index(axis)
    elif name in ("t", "transpose") and len(old) > 1:
        first, second = (named.get("dim0", 0) % len(old), named.get("dim1", 1) % len(old))
        moved = {first: second, second: first}.get(axis, axis)
    elif name == "unsqueeze":
        moved = axis + (dims[0] <= axis)
    elif name == "squeeze":
        gone = [dim for dim in dims or range(len(old)) if old[dim] == 1]
        moved = None if axis in gone else without(axis, gone)
    elif name in ("select", "unbind"):
        moved = without(axis, dims)
    elif name in ("expand", "repeat"):
        moved = axis + len(new) - len(old)
    else:
        return by_size(rows, old, new)
    return rows._replace(axis=moved)


def by_size(rows: Rows, old: torch.Size, new: torch.Size) -> Rows:
    """Follow the samples through an operator that has no rule, by the size of their axis."""
    if (axis := rows.axis) is None or (axis < len(new) and new[axis] == old[axis]):
        return rows
    alike = [dim for dim, size in enumerate(new) if size == old[axis]]
    return rows._replace(axis=alike[0] if len(alike) == 1 else None)


def _reshaped(rows: Rows, old: torch.Size, new: torch.Size, asked: Sequence[int]) -> Rows:
    axis = rows.axis
    assert axis is not None
    if rows.order == GROUPED and (whole := [d for d, size in enumerate(new) if size == rows.origin.size]):
        return rows._replace(axis=whole[0], inner=1, order=None)
    extent, before = old[axis], math.prod(old[:axis])
    kept = [dim for dim, size in enumerate(new) if size == extent and math.prod(new[:dim]) == before]
    step = rows.inner * math.prod(old[axis + 1 :])  # the elements from one sample to the next
    strides = [math.prod(new[dim + 1 :]) for dim in range(len(new))]
    if not step or not new.numel():
        return rows._replace(axis=kept[0] if kept else None)

    if rows.origin.size == 1 and (ones := [d for d, n in enumerate(new) if n == 1 and strides[d] == step]):
        if named := [dim for dim in ones if dim < len(asked) and isinstance(asked[dim], Length)]:
            return rows._replace(axis=named[0], inner=1)
        if extent > 1 and rows.inner == 1:  # the one sample may have been merged in from either side
            return rows._replace(axis=None)
        inferred = [dim for dim in ones if dim < len(asked) and asked[dim] == -1 and len(old) == 1]
        return rows._replace(axis=(inferred or [axis if axis in ones else ones[0]])[0], inner=1)
    if kept and extent > 1:
        return rows._replace(axis=kept[0])
    holding = [dim for dim, size in enumerate(new) if strides[dim] <= step < strides[dim] * size]
    if rows.origin.size == 1:  # with no step to a next sample, it may also lead the axes behind it
        leading = [dim for dim, size in enumerate(new) if size > 1 and strides[dim] * size == step]
        is_merged_back = extent == 1 and leading and (new[leading[0]],) != old[axis + 1 : axis + 2]
        holding = leading if is_merged_back or not holding else holding
    if not holding or step % strides[holding[0]]:
        return rows._replace(axis=None)
    rows = rows._replace(axis=holding[0], inner=step // strides[holding[0]])
    is_split = strides[holding[0]] * new[holding[0]] < step * extent and 1 < extent == rows.origin.size
    return rows._replace(order=GROUPED) if is_split and rows.origin.is_known else rows


def in_batch(tensor: torch.Tensor, size: int, known: int | None) -> int | None:
    """Find the axis of the samples in a tensor that a collate function has made.

    `known` is the axis that this tensor has had in earlier batches.
    """
    shape = tensor.shape
    may_be_time_major = tensor.ndim > 2 or not tensor.is_floating_point()
    fitting = [dim for dim in (0, 1)[: 1 + may_be_time_major] if shape[dim : dim + 1] == (size,)]
    if known in fitting or len(fitting) == 1:
        return known if known in fitting else fitting[0]
    if fitting:  # images may have as many channels as there are samples
        return 0 if tensor.ndim == 4 and size in (1, 3) else None
    # Several entries for each sample, such as a graph's nodes. A table of integers may be its edges.
    return 0 if tensor.ndim == 1 or tensor.is_floating_point() or shape[0] % size == 0 else None
