"""Marking the results of operators whose inputs are terms or mixtures, and no rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from abreast._torch import modes
from abreast._util.nested import map_tensors, tensors_in
from abreast.loss.batches import NO_BATCH, Origin, joined_origin
from abreast.loss.watch import terms
from abreast.loss.watch.facts import Facts
from abreast.loss.watch.marks import Common, Mark, Mixed, fills_its_storage, layout_of
from abreast.loss.watch.numbers import TRACKED
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.terms import Evidence, Formula, Kind, Leaf, Number, Slot, Term

_ARITHMETIC = frozenset({"mul", "div", "add", "sub", "rsub"})
_UNKNOWN = "computes with statistics of the batch"

Marked = Mapping[int, Mark | None]  # by the ids of tensors


def operand(scene: Scene, tensor: torch.Tensor, mark: Mark | None) -> Term:
    """Return what stands for a tensor in a formula."""
    if not isinstance(mark, Term):
        leaf = Leaf.shared(tensor, scene.site)
        leaf.is_blank, leaf.may_be_count = mark is Common.FRESH, mark is Common.SIZED
        return leaf
    return terms.apply("detach", mark.site, mark) if mark.has_graph and not tensor.requires_grad else mark


def apply(
    scene: Scene,
    facts: Facts,
    operator: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    marks: Marked,
) -> Any:
    """Run an operator, and mark its results."""
    first = marks.get(id(args[0]))
    if facts.name.startswith("diag") and isinstance(first, Mixed) and first.diagonal is not None:
        result = operator(*args, **kwargs)
        scene.marks.set_view(result, first.diagonal._replace(axis=result.ndim - 1))
        return result
    if facts.is_view or facts.name == "_local_scalar_dense":
        return operator(*args, **kwargs)

    following = [mark for mark in marks.values() if isinstance(mark, (Term, Mixed))]
    origin = joined_origin(mark.origin for mark in following)
    real = _without_fillers(facts, args, kwargs, marks) if origin.has_filler else None
    is_part = facts.is_in_place and not fills_its_storage(args[0])
    if is_part and real is not None:
        real = _with_real_part(scene, args[0], real)
    if facts.portable is None or "out" in kwargs or any(isinstance(mark, Mixed) for mark in following):
        result = operator(*args, **kwargs)
        for output in tensors_in(result):
            _mark_as_mixed(scene, output, facts, following, origin, real)
        return result

    # The inputs are taken first, since the operator may overwrite one.
    call = _Call(scene, facts.name, origin, marks)
    slots = [call.slot(arg, may_be_count=place == 1) for place, arg in enumerate(args)]
    options = {key: call.slot(arg) for key, arg in kwargs.items() if key != "device"}
    whole = (scene.marks.whole(args[0]) or _whole_of(scene, args[0])) if is_part else None
    result = operator(*args, **kwargs)
    outputs = tensors_in(result)
    for number, output in enumerate(outputs):
        choice = number if len(outputs) > 1 else None
        term: Term = Formula(facts.name, facts.portable, slots, call.inputs, scene.site, options, choice)
        if (zeroed := call.zeroed) is not None:
            term = Leaf(Kind.SHARED, torch.zeros_like(output), NO_BATCH, scene.site, term.has_graph)
            term.zeroed, term.unhooked = zeroed, None
        if whole is not None:
            term, output = _written_into(scene, *whole, term, output)
        term.real = real if real is None or whole is None else _shown(real, output)
        scene.marks.set(output, scene.born(term))
    return result


class _Call:
    """Collects the inputs of one operator's formula."""

    def __init__(self, scene: Scene, name: str, origin: Origin, marks: Marked) -> None:
        self.inputs: list[Term | Number] = []
        self._scene, self._name, self._origin, self._marks = scene, name, origin, marks

    @property
    def zeroed(self) -> Term | None:
        """The term that it multiplies by 0, if any, as `out.sum() * 0` does to keep a graph alive."""
        first, last = self.inputs[0], self.inputs[-1]
        is_zero = self._name == "mul" and isinstance(last, Number) and not (last.value or last.power)
        return first if is_zero and isinstance(first, Term) else None

    def slot(self, arg: Any, may_be_count: bool = False) -> Any:
        """Return what stands for an argument, and add it to the inputs if it may differ by worker."""
        if isinstance(arg, (list, tuple)):
            return [self.slot(item) for item in arg]
        if isinstance(arg, torch.Tensor):
            self.inputs.append(operand(self._scene, arg, self._marks[id(arg)]))
        elif may_be_count and self._name in _ARITHMETIC and isinstance(arg, (int, float)):
            self.inputs.append(self._number(arg))
        else:
            return arg
        return Slot(len(self.inputs) - 1)

    def _number(self, value: float) -> Term | Number:
        scene, name = self._scene, self._name
        origin = self._origin if self._origin.batches or not scene.current.is_piece else scene.current
        given, counts = scene.as_given(value), scene.counts
        if isinstance(term := scene.mark_read_as(given), Term) and not (term.is_additive or term.is_global):
            return terms.apply("detach", scene.site, term)
        source = counts.source_of(scene.site, value)
        if name in ("mul", "div"):
            is_length = isinstance(given, TRACKED) or counts.was_just_read(scene.site, value)
            number = counts.judge(
                value if given is None else given, scene.site, origin, name == "div", given is None
            )
            if number.power and not (is_length or self._origin.batches):
                number = number._replace(evidence=Evidence.DOUBTFUL)
        elif isinstance(given, TRACKED) or counts.was_just_read(scene.site, value):
            number = Number(value, scene.site, origin, Evidence.CERTAIN, getattr(given, "power", 1))
        else:
            number = Number(value, scene.site, origin)
        return number._replace(counts=counts.totals(origin, source), role=name)


def _whole_storage(view: torch.Tensor) -> torch.Tensor:
    return view.new_empty(0).set_(view.untyped_storage())


def _whole_of(scene: Scene, view: torch.Tensor) -> tuple[Term, terms.Layout]:
    """Make the term of the unmarked tensor that a view is a part of."""
    base = modes.base_of(view)
    if not fills_its_storage(base):
        base = _whole_storage(view)
    return operand(scene, base, scene.marks.get(base)), layout_of(base)


def _written_into(
    scene: Scene, whole: Term, layout: terms.Layout, part: Term, view: torch.Tensor
) -> tuple[Term, torch.Tensor]:
    """Return the term and the tensor of a whole, once a view of it holds `part`."""
    layouts = [(offset, tuple(shape), strides) for offset, shape, strides in (layout, layout_of(view))]
    term = Formula("write", terms.write, (Slot(0), Slot(1), *layouts), (whole, part), scene.site)
    return term, view.as_strided(layout[1], layout[2], layout[0])


def _mark_as_mixed(
    scene: Scene,
    output: torch.Tensor,
    facts: Facts,
    inputs: list[Term | Mixed],
    origin: Origin,
    real: torch.Tensor | None,
) -> None:
    if scene.per_worker:
        scene.marks.remove(output)
        return
    mixtures = [mark for mark in inputs if isinstance(mark, Mixed)]
    mixed = scene.born(Mixed(mixtures[0].cause, origin)) if mixtures else scene.mixed(_UNKNOWN, origin)
    mixed.is_additive = facts.name in terms.ADDING and all(mark.is_additive for mark in inputs)
    mixed.is_learned, mixed.real = any(mark.is_learned for mark in inputs), real
    if len(mixtures) == len(inputs):
        mixed.is_flag = all(mark.is_flag for mark in mixtures)
        is_by_pair = (
            facts.is_pointwise
            or facts.name in terms.COPYING
            or (facts.name in ("sum", "prod") and output.ndim == 2)
        )
        if is_by_pair and all(mark.diagonal for mark in mixtures):
            mixed.diagonal = mixtures[0].diagonal
    scene.marks.set(output, mixed)


def real_part(tensor: torch.Tensor, mark: Mark | None) -> torch.Tensor | None:
    """Return what a total would be without fillers, or None if that is not known."""
    if not isinstance(mark, (Term, Mixed)) or not mark.origin.has_filler:
        return tensor
    if mark.real is not None:
        if mark.real.shape == tensor.shape:
            return mark.real
        is_of_storage = mark.real.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
        return _shown(mark.real, tensor) if is_of_storage else None
    return torch.zeros_like(tensor) if mark.origin.is_filler else None


def _with_real_part(scene: Scene, view: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """Return what a view's storage would hold without fillers, once the view's own value is `part`."""
    mark = whole[0] if (whole := scene.marks.whole(view)) else scene.marks.get(view)
    before = mark.real if isinstance(mark, (Term, Mixed)) else None
    real = (_whole_storage(view) if before is None else before).flatten().clone()
    _shown(real, view).copy_(part)
    return real


def _shown(memory: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Return what a view would show if its storage held these elements."""
    return memory.contiguous().as_strided(view.shape, view.stride(), view.storage_offset())


def _without_fillers(
    facts: Facts, args: Sequence[Any], kwargs: Mapping[str, Any], marks: Marked
) -> torch.Tensor | None:
    """Work a running total out a second time, leaving fillers out, for when the script adds it up."""
    tensors = tensors_in(args)
    pooled = [mark for tensor in tensors if isinstance(mark := marks[id(tensor)], (Term, Mixed))]
    has_history = any(mark.real is not None for mark in pooled)
    joins_others = facts.name in ("add", "stack", "cat") and sum(
        mark.origin.is_filler for mark in pooled
    ) < len(tensors)
    if facts.portable is None or not (has_history or joins_others):
        return None
    parts = {id(tensor): real_part(tensor.detach(), marks[id(tensor)]) for tensor in tensors}
    if any(part is None for part in parts.values()):
        return None
    result = facts.portable(*map_tensors(lambda tensor: parts[id(tensor)], args), **kwargs)
    return result.clone() if isinstance(result, torch.Tensor) else None
