"""Making the terms of sums over rows: those that torch takes, and those that a script adds up in a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from abreast.loss.watch import terms
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, fills_its_storage
from abreast.loss.watch.numbers import TRACKED
from abreast.loss.watch.rules import APPLIES, Mixing, Operation, Pooling
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.terms import IRREGULAR, REGULAR, Formula, Kind, Leaf, Slot, Term

_INVERSES: dict[str, Callable[..., torch.Tensor]] = {
    "mul": torch.div,
    "div": torch.mul,
    "add": torch.sub,
    "sub": torch.add,
}
_KEEPING_A_TOTAL = frozenset({"detach", "neg", "view", "squeeze", "unsqueeze", "clone", "_to_copy"})


def term_for(scene: Scene, verdict: Pooling, output: torch.Tensor, has_graph: bool) -> Term:
    """Make the term of a sum or a mean. What was applied to each of its rows is applied to it instead."""
    rows, site, value = verdict.rows, scene.site, output.detach().clone()
    factors = rows.certain_factors
    if rows.is_partial and verdict.kind is Kind.MEAN and not scene.may_mix(rows.origin):
        raise Mixing("takes a mean over samples that were chosen by their place in the batch")
    if verdict.kind is not Kind.MEAN and any(factor.name in ("add", "sub") for factor in factors):
        raise Mixing(APPLIES, factors[-1].site)

    leaf = scene.born(Leaf(verdict.kind, value, rows.origin, site, has_graph))
    leaf.count, leaf.power, leaf.is_learned = verdict.size, verdict.power, rows.is_learned
    leaf.is_declared = verdict.is_declared
    if verdict.kind is Kind.MEAN:
        _name_items(leaf, rows, verdict.shape)
    elif rows.scale and not factors and verdict.power == 1:
        leaf.divided_by = rows.scale[-1].value
    for factor in reversed(factors):
        leaf.value = _INVERSES[factor.name](leaf.value, factor.value)
        if factor.name in ("mul", "div"):
            leaf.multiplier = leaf.multiplier * factor.value ** (1 if factor.name == "div" else -1)

    term: Term = leaf
    if verdict.power != 1:
        leaf.value = leaf.value**verdict.power
        term = Formula("pow", torch.pow, (Slot(0), 1 / verdict.power), (leaf,), site)
    for factor in factors:
        term = terms.apply(factor.name, factor.site, term, factor.operand)
    if term is not leaf:
        term.unhooked, leaf.unhooked = leaf.unhooked, None
        scene.born(term)
    return term


def _name_items(leaf: Leaf, rows: Rows, shape: torch.Size) -> None:
    size = rows.origin.size
    if rows.is_selected:
        leaf.is_flat_when_empty = True
    elif rows.axis is None or rows.axis >= len(shape):
        leaf.items = REGULAR
    else:
        leaf.items = IRREGULAR if shape[rows.axis] % (size or 1) else REGULAR
        if shape[rows.axis] == size > 0:
            leaf.other_axes = tuple(n for dim, n in enumerate(shape) if dim != rows.axis and n != 1)


def added_to(
    scene: Scene,
    verdict: Pooling,
    output: torch.Tensor,
    has_graph: bool,
    before: torch.Tensor,
    mark: Mark | None,
) -> Term | Mixed:
    """Make the term of a table to which rows have been added by index. It held `before`, with this `mark`."""
    if torch.is_grad_enabled() and (before.requires_grad or (isinstance(mark, Term) and mark.has_graph)):
        raise Mixing("adds samples to a table that has a gradient of its own")
    added = term_for(scene, verdict, output - before, has_graph)
    if isinstance(mark, Mixed):
        origin = mark.origin.merged(added.origin, joins=True)
        return scene.born(Mixed(mark.cause, origin, is_additive=mark.is_additive))
    start = mark if isinstance(mark, Term) else Leaf.shared(before.detach(), scene.site)
    total = terms.apply("add", scene.site, start, added)
    total.unhooked, added.unhooked = added.unhooked, None
    if added.origin.is_filler:
        total.real = before.detach().clone() if start.real is None else start.real
    return scene.born(total)


def total_of_samples(operation: Operation) -> Rows | None:
    """Judge an operation that adds single samples up, or return None if it is another."""
    first, last = operation.rows[0][1], operation.rows[-1][1]
    if operation.name not in ("add", "sub") or first.samples is None or last.samples is None:
        return None
    sides = (operation.named["self"], operation.named["other"])
    is_start = operation.outputs[0].numel() == 1 and any(
        operation.marks.get(id(side)) is Common.FRESH or (isinstance(side, int) and not side)
        for side in sides
    )
    adds_two = first.samples != last.samples and operation.name == "add"
    if not (is_start or adds_two or first.is_total or last.is_total):
        return None
    return operation.merged(first._replace(samples=first.samples | last.samples, is_total=True))


def close_totals(
    scene: Scene,
    name: str,
    args: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    marks: dict[int, Mark | None],
) -> None:
    """Turn the totals of single samples among an operator's inputs into terms, unless they go on growing.

    All workers must do so at the same operator, also one whose total is of a single sample.
    """
    singles = [
        (t, mark) for t in inputs if isinstance(mark := marks[id(t)], Rows) and mark.samples is not None
    ]
    if not singles or name in _KEEPING_A_TOTAL:
        return
    is_addition = name in ("add", "sub")
    meets_term = is_addition and any(isinstance(mark, Term) or mark is Common.SEEN for mark in marks.values())
    is_growing = is_addition and len({len(rows.certain_factors) for _, rows in singles}) == 1
    if name in ("mul", "div") and isinstance(number := args[1], (int, float)):
        is_count = isinstance(scene.as_given(number), TRACKED) or scene.counts.was_just_read(
            scene.site, number
        )
        is_growing = name == "mul" and not is_count
    for tensor, rows in singles:
        size = rows.origin.size
        is_divided_by_size = name == "div" and isinstance(args[1], (int, float)) and args[1] == size
        is_finished = len(rows.samples or ()) > 1 or size == 1 or is_divided_by_size
        if (meets_term and not tensor.ndim) or (rows.is_total and is_finished and not is_growing):
            marks[id(tensor)] = as_sum(scene, tensor, rows)


def as_sum(scene: Scene, tensor: torch.Tensor, rows: Rows) -> Term | Mixed:
    """Take a tensor of single samples for their sum, and mark it so."""
    mark: Term | Mixed
    is_picked = rows.samples is not None and any(len(b.taken) < b.info.length for b in rows.origin.batches)
    try:
        if is_picked and not scene.may_mix(rows.origin):
            raise Mixing("uses samples that were chosen by their place in the batch")
        mark = term_for(scene, Pooling(Kind.SUM, rows, tensor.shape), tensor, tensor.requires_grad)
        mark.hook(tensor)
    except Mixing as mixing:
        mark = scene.mixed(mixing.args[0], rows.origin, *mixing.args[1:])
    if fills_its_storage(tensor):
        scene.marks.set(tensor, mark)
    return mark
