"""What the operators that read or write by index make of rows."""

from collections.abc import Hashable

import torch

from abreast.loss.watch import axes, rules
from abreast.loss.watch.facts import words
from abreast.loss.watch.marks import Common, Rows
from abreast.loss.watch.rules import Mixing, Operation, Pooling, Verdict
from abreast.loss.watch.terms import Kind

READING = frozenset(
    {"index", "_unsafe_index", "index_select", "gather", "masked_select", "nonzero", "embedding"}
)
WRITING = words("index_put _index_put_impl index_add index_copy index_reduce")
WRITING |= words("scatter scatter_add scatter_reduce masked_scatter")
COUNTING = frozenset({"bincount", "histc"})


def read(operation: Operation) -> Rows:
    name, named, output = operation.name, operation.named, operation.outputs[0]
    source, lead = operation.lead
    if name == "embedding":
        if operation.rows_of(named["indices"]) is None:
            return operation.merged(lead._replace(axis=None))
        return operation.merged(operation.rows_of(named["indices"]) or lead)
    if name in ("masked_select", "nonzero"):
        selected = _selected(lead, 0)._replace(holds_positions=name == "nonzero")
        return operation.merged(selected)
    source = named["self"]
    if name == "gather":
        rows, (dim,) = operation.rows_of(source), axes.dims_of(named, source.ndim)
        if rows is not None and rows.axis == dim:
            return _taken(operation, rows, named["index"], dim, dim)
        return rules.side_by_side(operation)
    indices = named.get("indices") or [None] * axes.dims_of(named, source.ndim)[0] + [named["index"]]

    # The axes that each index covers, and the first of those that all indices together give the output.
    covered: dict[int, torch.Tensor] = {}
    dim = 0
    for index in indices:
        width = index.ndim if index is not None and index.dtype == torch.bool else 1
        covered |= {} if index is None else dict.fromkeys(range(dim, dim + width), index)
        dim += width
    are_together = max(covered) - min(covered) + 1 == len(covered)
    first, width = min(covered) if are_together else 0, output.ndim - source.ndim + len(covered)

    rows = operation.rows_of(source)
    if rows is not None and rows.axis is not None and rows.axis not in covered:
        axis = axes.without(rows.axis, list(covered))
        return operation.merged(rows._replace(axis=axis + width * (axis >= first)))
    if rows is not None and rows.axis is not None:
        index = covered[rows.axis]
        if index.dtype == torch.bool:
            return operation.merged(_selected(rows, first + width - 1))
        own = operation.rows_of(index)
        along = own.axis if own is not None and own.axis is not None else _longest_axis(index)
        return _taken(
            operation, rows, index, rows.axis, first + width - index.ndim + along if index.ndim else None
        )
    for index in covered.values():
        if (own := operation.rows_of(index)) is not None and own.axis is not None:
            if index.dtype == torch.bool:
                return operation.merged(_selected(own, first + width - 1))
            return operation.merged(
                own._replace(axis=first + width - index.ndim + own.axis, holds_positions=False)
            )
    is_masked = any(index.dtype == torch.bool for index in covered.values())
    return operation.merged(lead._replace(axis=None, is_selected=lead.is_selected or is_masked))


def write(operation: Operation, is_fresh: bool) -> Verdict:
    """Judge a write into `self`. `is_fresh` says that this was made for the purpose, and holds no state."""
    name, named, output = operation.name, operation.named, operation.outputs[0]
    target = operation.rows_of(named["self"])
    if target is not None:
        written = next((rows for _, rows in operation.rows if rows.samples is not None), None)
        return operation.merged(target if written is None or target.axis is not None else written)
    indices = [
        index
        for index in named.get("indices") or [named.get("index", named.get("mask"))]
        if index is not None
    ]
    index, own = next(((i, rows) for i in indices if (rows := operation.rows_of(i))), (indices[0], None))
    lead = operation.merged(own or operation.lead[1])._replace(holds_positions=False)
    dim = axes.dims_of(named, output.ndim)[0] if "dim" in named else 0
    if lead.samples is not None or own is None or index.dtype == torch.bool:
        return lead if own is not None else _into_places(operation, lead, indices)
    if name.startswith("scatter") and own.axis not in (None, dim):
        return lead
    if len(indices) > 1 and indices[0] is not index:  # as in `one_hot[torch.arange(n), labels] = 1`
        return lead._replace(axis=0 if len(output) == len(index) else None)

    # A graph's nodes and edges, or the tokens that an expert has had, go back to rows by their places.
    size, entries = lead.origin.size, index.shape[own.axis or 0] if index.ndim else 1
    is_regrouping = not own.is_learned and (entries != size or size == 1 == output.shape[dim])
    is_by_sample = is_regrouping and (output.shape[dim] == size or entries % (size or 1) or own.axis is None)
    if own.holds_positions or (is_by_sample and is_fresh):
        return Rows(lead.origin, dim, 1, lead.is_learned, is_selected=output.shape[dim] != size)
    if (
        name in ("index_add", "scatter_add")
        or named.get("accumulate")
        or named.get("reduce") in ("sum", "add")
    ):
        return Pooling(Kind.SUM, lead, index.shape)
    if is_fresh and "reduce" not in name:
        return lead._replace(axis=None)
    raise Mixing("stores what it has computed of this worker's samples in a table that all samples use")


def count(operation: Operation) -> Verdict:
    source, rows = operation.lead
    if rows.samples is not None:
        return rows
    if operation.name == "histc" and operation.named["min"] == operation.named["max"]:
        raise Mixing("takes a histogram over the batch's own range")
    if not rows.is_learned and len(source) != rows.origin.size == len(operation.outputs[0]):
        return Rows(rows.origin, 0)  # the sizes of a batch's graphs
    return Pooling(Kind.SUM, operation.merged(rows), source.shape)


def _selected(rows: Rows, axis: int) -> Rows:
    return rows._replace(axis=None if rows.samples is not None else axis, inner=1, is_selected=True)


def _longest_axis(index: torch.Tensor) -> int:
    return max(range(index.ndim), key=index.size, default=0)


def _into_places(operation: Operation, lead: Rows, indices: list[torch.Tensor]) -> Rows:
    """Judge rows that are written at places which the script has worked out itself."""
    is_whole = lead.axis == 0 and len(operation.outputs[0]) == indices[0].numel()
    return lead if is_whole else lead._replace(axis=None)


def _taken(operation: Operation, rows: Rows, index: torch.Tensor, old_axis: int, axis: int | None) -> Rows:
    """Judge rows that an index of integers picks along the axis of their samples."""
    source, output, own = operation.named["self"], operation.outputs[0], operation.rows_of(index)
    is_all = axis is not None and output.shape[axis] == source.shape[old_axis]
    if operation.marks.get(id(index)) is Common.SHUFFLED:
        return rows._replace(axis=axis, order=("shuffled", index.data_ptr()), is_partial=not is_all)
    is_made = own is None or not own.origin.is_known  # by the script, and not from the batch's values
    is_alone = sum(other is not None for other in operation.named.get("indices") or [index]) == 1
    if is_made and is_alone and is_all and index.ndim == 1 and rules.is_one_per_sample(source, rows):
        order = _permuted(rows.order, index) if own is None or own.order is None else (rows.order, own.order)
        return operation.merged(rows._replace(axis=axis, order=order))
    if own is not None and own.samples is not None and rules.is_one_per_sample(source, rows):
        return operation.merged(own)
    is_selected = rows.is_selected or not is_all or (own is not None and own.is_selected)
    if own is not None and own.holds_positions and rows.is_selected and not own.is_selected:
        is_selected = False  # they have gone back to their places
    return operation.merged(
        rows._replace(axis=axis, inner=rows.inner if is_all else 1, is_selected=is_selected)
    )


def _permuted(order: Hashable, index: torch.Tensor) -> Hashable:
    """Name the order of samples after an index that came from Python, which may be any permutation."""
    if not index.is_cpu:
        return order
    places, natural = index.tolist(), list(range(len(index)))
    if sorted(places) != natural:
        return order
    if isinstance(order, tuple) and order[0] == "permuted":
        places, order = [order[1][place] for place in places], None
    return order if places == natural else ("permuted", tuple(places))
