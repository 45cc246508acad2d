"""Following a count or a term that is applied to each row, as in `(losses / mask.sum()).sum()`.

That is exact as long as only linear operators come between it and the sum. Anywhere else, samples have met.
"""

from collections.abc import Sequence

import torch

from abreast.loss.watch import formulas, sums, terms
from abreast.loss.watch.marks import Factor, Mixed, follows_share
from abreast.loss.watch.rules import APPLIES, OCCURRING, Mixing, Operation
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.terms import Evidence, Formula, Number, Term

Factors = tuple[Factor, ...]

_ARITHMETIC = frozenset({"mul", "div", "add", "sub"})
_LINEAR = terms.COPYING | {
    "neg",
    "sum",
    "mean",
    "nansum",
    "index",
    "masked_select",
    "nan_to_num",
    "where",
    "masked_fill",
    "copy",
    "_unsafe_view",
}
_BLIND_TO_SCALE = frozenset({"isnan", "isinf", "sign", "eq", "ne"})
_ADDING_BY_INDEX = frozenset({"index_add", "scatter_add", "index_put"})


def after(
    scene: Scene, operation: Operation, inputs: Sequence[torch.Tensor], is_view: bool, reads_values: bool
) -> Factors:
    """Return the factors of an operation's result. It raises `Mixing` where a statistic cannot be one.

    Integers that only steer an operator, such as the sizes of groups, do no harm unless it `reads_values`.
    """
    name, named, factors = operation.name, operation.named, _kept(operation, is_view)
    is_arithmetic = name in _ARITHMETIC and named.get("alpha", 1) == 1
    for tensor in inputs:
        mark = operation.marks[id(tensor)]
        if (
            not isinstance(mark, (Term, Mixed))
            or scene.may_mix(mark.origin)
            or _is_harmless(operation, tensor, mark, reads_values)
        ):
            continue
        if isinstance(mark, Mixed):
            raise Mixing(mark)
        if not (
            is_arithmetic and tensor.numel() == 1 and (tensor is named["other"] or name in ("mul", "add"))
        ):
            raise Mixing(APPLIES)
        term, value = formulas.operand(scene, tensor, mark), tensor.detach().clone().squeeze()
        factors = (*_certain(factors), Factor(name, term, value, scene.site))
    if name in (*_ARITHMETIC, "rsub") and isinstance(number := named.get("other"), (int, float)):
        return _with_number(scene, operation, number, factors)
    return factors


def _kept(operation: Operation, is_view: bool) -> Factors:
    """Return the factors that an operation's inputs pass on to its result."""
    name, scales = operation.name, [rows.scale for _, rows in operation.rows if rows.scale]
    if not scales or name in _BLIND_TO_SCALE:
        return ()
    if any(factor.name in ("add", "sub") for factor in scales[0]):
        is_kept = name in terms.COPYING or name == "mean"
    elif name in ("add", "sub"):
        is_kept = _are_alike(operation)
    elif name == "div":
        numerator = operation.rows_of(operation.named["self"])
        is_kept = len(scales) == 1 and numerator is not None and bool(numerator.scale)
    else:
        is_kept = len(scales) == 1 and (name == "mul" or name in _LINEAR)
    if is_kept or is_view:
        return scales[0]
    if certain := [factor for scale in scales for factor in _certain(scale)]:
        raise Mixing(APPLIES, certain[0].site)
    return ()


def _is_harmless(operation: Operation, tensor: torch.Tensor, mark: Term | Mixed, reads_values: bool) -> bool:
    """Say whether a statistic only chooses what an operator does, or is the table that it adds rows to."""
    name, named = operation.name, operation.named
    if isinstance(mark, Mixed) and mark.is_flag:
        return True
    if name in _ADDING_BY_INDEX and tensor is named["self"]:
        return True
    if tensor.is_floating_point() or (isinstance(mark, Mixed) and mark.cause.endswith(OCCURRING)):
        return False
    indices = () if name == "embedding" else (named.get("index"), *(named.get("indices") or ()))
    return not reads_values or name in ("eq", "ne") or any(tensor is index for index in indices)


def _certain(factors: Factors) -> Factors:
    return tuple(factor for factor in factors if factor.is_certain)


def _are_alike(operation: Operation) -> bool:
    """Say whether the two sides of a sum have the same factors, or one is what a total starts from."""
    if len(operation.rows) == 1:
        return sums.total_of_samples(operation) is not None
    first, second = (
        [(factor.name, _identity(factor.operand)) for factor in rows.scale] for _, rows in operation.rows
    )
    return first == second


def _identity(operand: Term | Number) -> object:
    if isinstance(operand, Formula) and operand.name in ("detach", "masked_fill"):
        return _identity(operand.inputs[0])
    return operand.value if isinstance(operand, Number) else id(operand)


def _with_number(scene: Scene, operation: Operation, value: float, factors: Factors) -> Factors:
    """Add a Python number to the factors of rows, if it is a count."""
    name, (_, rows), given = operation.name, operation.lead, scene.as_given(value)
    read = scene.mark_read_as(given)
    if read is not None and follows_share(read) and not (read.is_additive or scene.may_mix(read.origin)):
        raise Mixing(APPLIES)
    if (
        given is None
        or name not in ("mul", "div")
        or not value
        or not operation.outputs[0].is_floating_point()
    ):
        return factors
    number = scene.counts.judge(given, scene.site, rows.origin, name == "div", is_torchs=False)
    is_likely = number.evidence is Evidence.LIKELY and (rows.samples is None or value == rows.origin.size)
    if number.evidence is Evidence.CERTAIN or (is_likely and not _certain(factors)):
        number = number._replace(counts=scene.counts.totals(rows.origin), role=name)
        return (*_certain(factors), Factor(name, number, value, scene.site))
    return factors
