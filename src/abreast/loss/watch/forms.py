"""Reading a formula as one sum, or as one mean over some items, without asking other workers.

That is all that is known of a metric's value, of a chunk's loss, and of a loss whose inner sums autograd
cannot reach.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from abreast._util.scalars import Scalar, is_known_to_be
from abreast.loss.batches import Origin
from abreast.loss.watch.program import Node, Program
from abreast.loss.watch.terms import BY_NUMBER, COPYING, IRREGULAR, REGULAR, Formula, Kind, Leaf, Number, Term

_KEEPING = COPYING | {"neg", "nan_to_num"}
_GUARDS = frozenset({"clamp", "clamp_min", "clamp_max", "maximum", "minimum"})
_EPSILON = 2e-3
_STATIC = (REGULAR, BY_NUMBER)
_ADDING = frozenset({"add", "sub", "rsub", "sum", "mean", "stack", "cat", "write", "copy"})


class Form(NamedTuple):
    """What a formula amounts to."""

    kind: Kind
    size: Scalar | None = None  # the count of a mean; None stands for the rows of its batch
    items: Hashable = REGULAR  # as in `Leaf`
    is_exact: bool = True  # whether pooling it so gives what the formula would on the global batch
    full: tuple[Leaf, ...] = ()  # the cross-entropies that must ignore no target for that
    is_flat_when_empty: bool = False  # as in `Leaf`
    entropy: Leaf | None = None  # the cross-entropy whose targets are its items

    @property
    def conditions(self) -> list[torch.Tensor]:
        return [torch.as_tensor(leaf.count == leaf.full_count) for leaf in self.full]

    def weight(self, origin: Origin) -> Scalar:
        """Count the items of a mean. A batch that is whole weighs its samples, whatever their shapes."""
        is_by_rows = self.items in (REGULAR, IRREGULAR) and origin.batches and not origin.is_piece
        is_by_rows = is_by_rows and not origin.is_cut_by_tokens
        if self.kind is Kind.MEAN and self.size is not None and not is_by_rows:
            return self.size
        return 1.0 if self.kind is Kind.SUM else origin.rows


_CONSTANT = Form(Kind.SHARED)
_UNREADABLE = Form(Kind.MEAN, is_exact=False)


def form_of(root: Term) -> Form:
    if isinstance(root, Leaf) and root.divided_by is None:
        return _of_leaf(root)
    program, forms = Program(root), list[Form]()
    for node in program.nodes:
        if isinstance(node, Leaf):
            is_divided = node.divided_by is not None and program.powers[id(node)]
            forms.append(Form(Kind.MEAN, node.divided_by, BY_NUMBER) if is_divided else _of_leaf(node))
        elif isinstance(node, Formula):
            inputs = [forms[program.places[id(each)]] for each in node.inputs]
            forms.append(_of_formula(program, node, inputs))
        else:
            forms.append(_CONSTANT)
    return forms[-1]


def sealed(term: Term, tensor: torch.Tensor) -> tuple[Leaf, bool]:
    """Make one leaf of a formula that this tensor holds, and say whether that is exact."""
    form = form_of(term)
    leaf = Leaf(form.kind, tensor.detach().clone(), term.origin, term.site, tensor.requires_grad)
    leaf.count, leaf.items, leaf.conditions = form.weight(term.origin), form.items, form.conditions
    leaf.is_learned, leaf.born = True, term.born
    return leaf, form.is_exact


def _of_leaf(leaf: Leaf) -> Form:
    entropy = None if leaf.full_count is None else leaf
    return Form(leaf.kind, leaf.count, leaf.items or id(leaf), True, (), leaf.is_flat_when_empty, entropy)


def _of_formula(program: Program, node: Formula, inputs: list[Form]) -> Form:
    varying = [form for form in inputs if form.kind is not Kind.SHARED]
    if node.name in ("mul", "div") and len(inputs) == 2:
        return _of_product(program, node, inputs)
    if not varying:
        return _CONSTANT
    if node.name in _KEEPING:
        return varying[0]
    if node.name in _GUARDS and len(varying) == 1:
        return varying[0]._replace(is_exact=False)
    if node.name not in _ADDING:
        return _UNREADABLE
    has_offset = any(
        form.kind is Kind.SHARED and not _is_zero(each)
        for each, form in zip(node.inputs, inputs, strict=True)
    )
    total = varying[0]
    for form in varying[1:]:
        total = _added(total, form)
    # What is added to a sum would count once for each worker.
    return total._replace(is_exact=False) if has_offset and total.kind is Kind.SUM else total


def _is_zero(node: Node) -> bool:
    """Say whether something that all workers share is known to add nothing, as what a total starts from."""
    if isinstance(node, Number):
        return not node.value
    return isinstance(node, Leaf) and (node.zeroed is not None or node.is_blank)


def _added(first: Form, second: Form) -> Form:
    is_exact, full = first.is_exact and second.is_exact, first.full + second.full
    if first.kind is not second.kind:
        return _UNREADABLE
    if first.kind is Kind.SUM or (first.items == second.items and first.items not in _STATIC):
        is_flat = first.is_flat_when_empty and second.is_flat_when_empty
        return first._replace(is_exact=is_exact, full=full, is_flat_when_empty=is_flat)
    for form in (first, second):
        if form.entropy is not None:
            full += (form.entropy,)
        elif form.items not in (REGULAR, BY_NUMBER):
            is_exact = False
    return Form(Kind.MEAN, is_exact=is_exact, full=full)


def _of_product(program: Program, node: Formula, inputs: list[Form]) -> Form:
    """Read a product as one side, which has the gradient, scaled by the other."""
    learns = [
        isinstance(side, Term) and side.has_graph and form.kind is not Kind.SHARED
        for side, form in zip(node.inputs, inputs, strict=True)
    ]
    is_swapped = node.name == "mul" and (learns[1] > learns[0] or inputs[0].kind is Kind.SHARED)
    form, factor, degree = inputs[is_swapped], node.inputs[not is_swapped], node.inputs[not is_swapped].degree
    if isinstance(factor, Number):
        power = program.powers.get(id(factor), 0)
        degree = int(node.name == "div") if power is None else power
        form = form._replace(is_exact=form.is_exact and power is not None)
    if inputs[not is_swapped].kind is Kind.SHARED and not degree:
        return form
    divisor = _value_of(program, factor)
    if all(learns) or (isinstance(divisor, torch.Tensor) and divisor.numel() > 1):
        return _UNREADABLE
    if node.name == "div":
        degree = -degree
    elif not is_known_to_be(divisor, 0):
        divisor = 1 / divisor

    if form.kind is Kind.SUM and degree == -1:
        items = BY_NUMBER if isinstance(factor, Number) else id(_unguarded(factor))
        if not form.is_exact and _is_smoothed(
            node.inputs[is_swapped]
        ):  # as a Dice, whose divisor is no count
            return _UNREADABLE
        return Form(
            Kind.MEAN, _positive(divisor), items, form.is_exact and not _is_smoothed(factor), form.full
        )
    if form.kind is Kind.MEAN and degree == 1:
        is_regular = isinstance(factor, Number) and form.items == REGULAR
        return Form(Kind.SUM, is_exact=form.is_exact and is_regular, full=form.full)
    if form.kind is Kind.MEAN and degree == 0 and form.size is not None and form.entropy is not None:
        return Form(Kind.MEAN, form.size * _positive(divisor), id(node), is_exact=False)
    return _UNREADABLE


def _is_smoothed(node: Node) -> bool:
    """Say whether a number has been added to a sum, and is more than what keeps a count from being 0."""
    added = node.inputs if isinstance(node, Formula) and node.name == "add" else ()
    return any(isinstance(each, Number) and abs(each.value) > _EPSILON for each in added)


def _positive(number: Scalar) -> Scalar:
    return number.abs() if isinstance(number, torch.Tensor) else abs(number)


def _unguarded(node: Node) -> Node:
    """Return the count inside one that is kept from being 0, as by `clamp(min=1)` or `+ 1e-8`."""
    while isinstance(node, Formula) and (
        node.name in _GUARDS or node.name in _KEEPING - {"neg"} or node.name == "add"
    ):
        counts = [
            each
            for each in node.inputs
            if isinstance(each, Term) and each.origin.batches == node.origin.batches and each.degree
        ]
        if len(counts) != 1 or node.name == "view":
            break
        node = counts[0]
    return node


def _value_of(program: Program, factor: Node) -> Scalar:
    if isinstance(factor := _unguarded(factor), (Number, Leaf)):
        return factor.value
    return program.own_values[program.places[id(factor)]]  # type: ignore[no-any-return]
