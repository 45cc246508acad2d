"""What each of torch's operators makes of rows: rows again, a sum over them, or a mixture of samples.

An operator with no rule is taken to work sample by sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from abreast._util.scalars import Scalar
from abreast.loss import batches
from abreast.loss.watch import axes
from abreast.loss.watch.facts import words
from abreast.loss.watch.marks import Common, Mark, Rows
from abreast.loss.watch.terms import Kind

REDUCTIONS = words(
    "sum nansum mean linalg_vector_norm norm count_nonzero amax amin aminmax max min argmax argmin prod"
)
REDUCTIONS |= words(
    "var std var_mean std_mean logsumexp any all median nanmedian mode kthvalue _is_all_true _is_any_true"
)
_ALONG_AN_AXIS = words("cumsum cumprod logcumsumexp cummax cummin _softmax")
_ALONG_AN_AXIS |= words("_log_softmax _safe_softmax topk sort _fft_r2c _fft_c2c")
_DECOMPOSING = words("_linalg_svd linalg_qr _linalg_eigh linalg_eig linalg_pinv")
_PRODUCTS = {"mm": "self mat2", "bmm": "self mat2", "addmm": "mat1 mat2", "baddbmm": "batch1 batch2"}
_PRODUCTS |= {"mv": "self vec", "addmv": "mat vec", "dot": "self tensor"}
BATCH_NORMS = words("native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit")
UNSYNCED = (
    "runs BatchNorm on a part of the batch: on a micro-batch, or in a model that run.prepare has not had"
)
PAIRS = "pairs each sample with the others"
_NORMALISES = "normalises across the samples"
_ATTENDS = "lets the samples attend to each other"
_DECOMPOSES = "decomposes a matrix of the samples"
BY_AXES = (
    _DECOMPOSES,
    PAIRS,
    _NORMALISES,
    _ATTENDS,
    "runs softmax across the samples",
    "runs log_softmax across the samples",
)
APPLIES = "applies a statistic of the batch to its samples"
OCCURRING = "looks for the values that occur in the batch"
_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`


class Mixing(Exception):
    """Raised where samples meet. Its text says what the line does to them."""


class Pooling(NamedTuple):
    """The verdict on an output that is a sum or a mean of these rows."""

    kind: Kind
    rows: Rows
    shape: torch.Size  # of what was reduced
    size: Scalar = 1.0  # the count of a mean
    power: float = 1.0  # of a norm
    is_declared: bool = False  # as in `Leaf`


Verdict = Rows | Pooling


@dataclass(slots=True)
class Operation:
    """One call of an operator, of which some inputs are rows."""

    name: str  # the same whether or not it works in place
    named: Mapping[str, Any]  # its arguments, with the defaults
    rows: list[tuple[torch.Tensor, Rows]]
    marks: Mapping[int, Mark | None]  # of all its inputs, by their ids
    outputs: list[torch.Tensor]

    def rows_of(self, tensor: object) -> Rows | None:
        mark = self.marks.get(id(tensor))
        return mark if isinstance(mark, Rows) else None

    @property
    def lead(self) -> tuple[torch.Tensor, Rows]:
        """The input that shows best where the samples lie."""
        return next((pair for pair in self.rows if pair[1].axis is not None), self.rows[0])

    def merged(self, lead: Rows, joins: bool = False) -> Rows:
        """Return `lead` with what the other inputs add to it."""
        for _, rows in self.rows:
            if rows is not lead:
                is_learned = lead.is_learned or rows.is_learned
                lead = lead._replace(origin=lead.origin.merged(rows.origin, joins), is_learned=is_learned)
        return lead._replace(holds_positions=False) if lead.holds_positions and joins else lead


def is_one_per_sample(tensor: torch.Tensor, rows: Rows) -> bool:
    if rows.axis is None or rows.is_selected or len(rows.origin.batches) > 1 or rows.origin.is_joined:
        return False
    return tensor.shape[rows.axis] == rows.origin.size


def follow(operation: Operation, is_view: bool, is_pointwise: bool) -> list[Verdict]:
    """Judge an operation's outputs. It raises `Mixing` where samples meet."""
    name, named, outputs = operation.name, operation.named, operation.outputs
    if is_view or name in ("_unsafe_view", "repeat", "unsafe_split"):
        return _viewed(operation)
    if isinstance(named.get("reduction"), int) and not name.endswith("backward"):
        return _loss(operation)
    if is_pointwise or name in ("copy", "_to_copy", "masked_fill"):
        return [side_by_side(operation)] * len(outputs)
    if name in REDUCTIONS:
        return [_reduced(operation)] * len(outputs)
    if name in _PRODUCTS:
        return [_product(operation)]
    if name in ("cat", "stack"):
        return [_joined(operation)]
    source, rows = operation.lead
    rows = operation.merged(rows)
    if rows.samples is None:
        rows = _across_samples(operation, source, rows)
    return [axes.by_size(rows, source.shape, output.shape) for output in outputs]


def side_by_side(operation: Operation) -> Rows:
    """Judge an operation that combines the elements at the same place."""
    ndim, (source, lead) = max(tensor.ndim for tensor, _ in operation.rows), operation.lead
    shape = operation.outputs[0].shape if operation.outputs[0].ndim >= ndim else source.shape
    if len(operation.rows) > 1:
        _check_same_samples(operation, source, lead)
        places = {
            rows.axis - tensor.ndim
            for tensor, rows in operation.rows
            if rows.axis is not None and _is_regular(tensor, rows, shape)
        }
        if len(places) > 1:
            raise Mixing(PAIRS)
    if lead.axis is None:
        whole = [rows for _, rows in operation.rows if rows.samples is None and rows.origin.is_known]
        return operation.merged(whole[0] if whole and lead.origin.size == 1 else _narrowest(operation))
    axis = lead.axis + len(shape) - source.ndim
    is_spread = shape[axis] != source.shape[lead.axis]
    return operation.merged(lead._replace(axis=None if is_spread else axis))


def _narrowest(operation: Operation) -> Rows:
    return next((rows for _, rows in operation.rows if rows.samples is not None), operation.rows[0][1])


def _is_regular(tensor: torch.Tensor, rows: Rows, shape: torch.Size) -> bool:
    """Say whether a tensor's axis of samples is neither broadcast, nor of a size that no batch explains."""
    assert rows.axis is not None
    extent = tensor.shape[rows.axis]
    is_explained = rows.is_selected or rows.is_learned or not extent % (rows.origin.size or 1)
    return is_explained and len(shape) >= tensor.ndim and extent == shape[rows.axis - tensor.ndim]


def are_dealt_alike(inputs: list[Rows]) -> bool:
    """Say whether the batches of several inputs have their samples at the same places in the global batch."""
    origins = [rows.origin for rows in inputs if rows.origin.is_known and len(rows.origin.batches) == 1]
    return len({batch.info.places for origin in origins for batch in origin.batches}) <= 1


def _check_same_samples(operation: Operation, source: torch.Tensor, lead: Rows) -> None:
    """Raise unless the inputs have the same samples at the same places."""
    if len({rows.order for _, rows in operation.rows if rows.axis is not None}) > 1:
        raise Mixing("combines each sample with the one at another place in the batch")
    if not are_dealt_alike([rows for _, rows in operation.rows]):
        raise Mixing("pairs the samples of two loaders, which must then get the same sequence as lengths=")
    singles = {
        rows.samples
        for tensor, rows in operation.rows
        if rows.samples is not None and tensor.is_floating_point()
    }
    is_beside_all = lead.origin.size > 1 and lead.samples is None and is_one_per_sample(source, lead)
    if len(singles) > 1 or (singles and is_beside_all):
        raise Mixing("combines one sample with others")


def _viewed(operation: Operation) -> list[Verdict]:
    name, named, outputs, (source, rows) = operation.name, operation.named, operation.outputs, operation.lead
    cuts = name in ("select", "unbind", "slice") or "split" in name
    if not cuts or axes.dims_of(named, source.ndim) != [rows.axis]:
        return [axes.after_view(name, named, rows, source.shape, output.shape) for output in outputs]
    assert rows.axis is not None
    size, extent, verdicts, start = rows.origin.size, source.shape[rows.axis], list[Verdict](), 0
    if name == "select":
        start = named["index"] % extent
    elif name == "slice":
        start = slice(named["start"], named["end"]).indices(extent)[0]
    for output in outputs:
        length = output.shape[rows.axis] if output.ndim == source.ndim else 1
        is_real = start == 0 and any(length == batch.info.num_real for batch in rows.origin.batches)
        if not is_one_per_sample(source, rows):
            origin = rows.origin.narrowed(start, length, extent) if named.get("step", 1) == 1 else rows.origin
            verdicts.append(
                rows._replace(origin=origin, axis=rows.axis if output.ndim == source.ndim else None)
            )
        elif output.ndim == source.ndim and (length == size or (is_real and name == "slice")):
            verdicts.append(rows)
        elif length == 1:
            for batch in rows.origin.batches:
                batch.taken.add(start)
            verdicts.append(rows._replace(axis=None, samples=frozenset((start,)), order=None))
        else:
            verdicts.append(rows._replace(is_partial=True, order=(rows.order, start, named.get("step", 1))))
        start += length
    return verdicts


def _loss(operation: Operation) -> list[Verdict]:
    """Judge one of torch's losses, which may reduce what it has computed element by element."""
    (source, rows), outputs = operation.lead, operation.outputs
    if has_classes := operation.name.startswith(("nll_loss", "multi")):
        _check_same_samples(operation, source, rows)
        rows = operation.merged(rows)
    else:
        rows = side_by_side(operation)
    shape = operation.named["target" if has_classes else "self"].shape
    shape = shape[:-1] if operation.name.startswith("multilabel") else shape
    reduction = operation.named["reduction"]
    if rows.samples is not None or reduction not in (_MEAN, _SUM):
        return [axes.by_size(rows, source.shape, output.shape) for output in outputs]
    count = outputs[1].clone() if operation.name.startswith("nll_loss") else float(math.prod(shape))
    total = Pooling(Kind.SUM, rows, shape, is_declared=True)
    return [total if reduction == _SUM else Pooling(Kind.MEAN, rows, shape, count), total]


def _reduced(operation: Operation) -> Verdict:
    name, (source, rows), output = operation.name, operation.lead, operation.outputs[0]
    dims = axes.dims_of(operation.named, source.ndim) or list(range(source.ndim))
    if rows.samples is not None:
        return rows
    if rows.order == axes.GROUPED and len(dims) < source.ndim and min(dims) <= (rows.axis or 0):
        raise Mixing("pools groups of samples, which are formed by their place in the batch")
    if rows.axis is None and len(dims) < source.ndim:
        return rows
    if rows.axis is not None and rows.axis not in dims:
        axis = rows.axis if output.ndim == source.ndim else axes.without(rows.axis, dims)
        return rows._replace(axis=axis, holds_positions=False)
    order = operation.named.get("ord", operation.named.get("p", 2))
    if name == "mean":
        return Pooling(Kind.MEAN, rows, source.shape, float(math.prod(source.shape[dim] for dim in dims)))
    if name in ("sum", "nansum", "count_nonzero"):
        return Pooling(Kind.SUM, rows, source.shape)
    if "norm" in name and order is not None and 0 < order < math.inf:
        return Pooling(Kind.SUM, rows, source.shape, power=order)
    raise Mixing(f"takes {name} over the batch")


def _product(operation: Operation) -> Verdict:
    left, right = (operation.named[name] for name in _PRODUCTS[operation.name].split())
    first, second, output = operation.rows_of(left), operation.rows_of(right), operation.outputs[0]
    source, rows = operation.lead
    rows = operation.merged(rows)
    if first is None and second is None:
        return side_by_side(operation)
    ends = [
        None if own is None or own.axis is None else own.axis - tensor.ndim
        for tensor, own in ((left, first), (right, second))
    ]
    if -3 in ends:
        _check_same_samples(operation, source, rows)
        return rows._replace(axis=0)
    contracts = [ends[0] == -1, ends[1] == -min(right.ndim, 2)]
    keeps = [ends[0] == -2, ends[1] == -1 and right.ndim > 1]
    if all(contracts):
        return Pooling(Kind.SUM, rows, source.shape)
    if all(keeps) or (None in ends and _is_table_of_pairs(first, second, output)):
        raise Mixing(PAIRS)
    if keeps[0] or keeps[1]:
        kept = first if keeps[0] else second
        assert kept is not None
        return operation.merged(kept._replace(axis=left.ndim - 2 if keeps[0] else output.ndim - 1))
    return rows._replace(axis=None)


def _is_table_of_pairs(first: Rows | None, second: Rows | None, output: torch.Tensor) -> bool:
    """Judge a product of two matrices of rows by its shape, where the axis of their samples is not known."""
    if first is None or second is None or first.samples is not None or second.samples is not None:
        return False
    return first.origin.size > 1 and output.shape == (first.origin.size, second.origin.size)


def _joined(operation: Operation) -> Rows:
    (source, lead), output = operation.lead, operation.outputs[0]
    (dim,) = axes.dims_of(operation.named, output.ndim)
    singles = {rows.samples for _, rows in operation.rows}
    if None not in singles and (len(singles) > 1 or (lead.origin.size == 1 and len(operation.rows) == 1)):
        is_selected = output.shape[dim] != len(operation.rows)
        return operation.merged(Rows(lead.origin, dim, 1, lead.is_learned, is_selected), joins=True)
    if lead.axis is None:
        return operation.merged(lead, joins=True)
    if operation.name == "cat" and dim == lead.axis:
        is_selected = any(rows.is_selected for _, rows in operation.rows)
        stretches = [(tensor.shape[dim], rows.origin) for tensor, rows in operation.rows if tensor.ndim > dim]
        is_learned = any(rows.is_learned for _, rows in operation.rows)
        return Rows(batches.end_to_end(stretches), dim, lead.inner, is_learned, is_selected)
    _check_same_samples(operation, source, lead)
    axis = lead.axis + (operation.name == "stack" and dim <= lead.axis)
    return operation.merged(lead._replace(axis=axis), joins=True)


def _across_samples(operation: Operation, source: torch.Tensor, rows: Rows) -> Rows:
    """Judge the operators that work along an axis, if that is the samples'. All others leave `rows` as is."""
    name, named = operation.name, operation.named
    axis = 0 if source.ndim == 1 and rows.origin.is_known else rows.axis
    dims = axes.dims_of(named, source.ndim)
    if name in ("flip", "roll") and (axis in dims or not dims):
        return rows._replace(order=(rows.order, name, *named.get("shifts", ())))
    if name in _ALONG_AN_AXIS and axis in dims and (rows.axis is not None or rows.origin.size > 1):
        # Integers are sorted and added up to group tokens, and to find where each sample begins.
        if source.is_floating_point() or (name, source.ndim) not in (("sort", 1), ("cumsum", 1)):
            raise Mixing(f"runs {name.removeprefix('_safe').strip('_')} across the samples")
        return rows._replace(holds_positions=True)
    if "unique" in name:
        raise Mixing(OCCURRING)
    if axis is None:
        return rows
    if name in BATCH_NORMS and named.get("training") and axis != 1:
        raise Mixing(UNSYNCED)
    if name == "native_layer_norm" and axis >= source.ndim - len(named["normalized_shape"]) and rows.axis:
        raise Mixing(_NORMALISES)
    if name in _DECOMPOSING and axis >= source.ndim - 2:
        raise Mixing(_DECOMPOSES)
    is_next_to_last = axis == source.ndim - 2
    if "scaled_dot_product" in name and is_next_to_last and is_one_per_sample(source, rows):
        raise Mixing(_ATTENDS)
    has_both = name == "_pdist_forward" or sum(own.axis is not None for _, own in operation.rows) > 1
    if name in ("_cdist_forward", "_euclidean_dist", "_pdist_forward") and is_next_to_last and has_both:
        raise Mixing(PAIRS)
    return rows


def einsum(equation: str, marks: Sequence[Mark | None]) -> int | None:
    """Find the axis of the samples in an einsum's result, or None if its equation does not simply tell."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if (
        not arrow
        or "." in equation
        or not all(mark is None or isinstance(mark, (Rows, Common)) for mark in marks)
    ):
        return None
    pairs = zip(given.split(","), marks, strict=True)
    letters = {own[mark.axis] for own, mark in pairs if isinstance(mark, Rows) and mark.axis is not None}
    if len(letters) > 1 and letters <= set(result):
        raise Mixing(PAIRS)
    return result.index(letters.pop()) if len(letters) == 1 and letters <= set(result) else None
