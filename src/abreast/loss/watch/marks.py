"""What is known of each tensor. Marks are kept by storage, so that they hold for views too."""

import enum
import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from abreast import _torch
from abreast.loss.batches import Origin
from abreast.loss.watch import tags, terms
from abreast.loss.watch.sites import Site
from abreast.loss.watch.tags import Tag
from abreast.loss.watch.terms import Evidence, Formula, Layout, Number, Slot, Term

_MAX_VIEWS = 1024  # of one storage, of which ready-made batches may all be views


class Factor(NamedTuple):
    """A count or a term that was applied to each row. It can be applied to their sum or mean instead."""

    name: str  # "mul", "div", "add" or "sub"
    operand: Term | Number
    value: Any  # on this worker
    site: Site

    @property
    def is_certain(self) -> bool:
        return isinstance(self.operand, Term) or self.operand.evidence is Evidence.CERTAIN


class Rows(NamedTuple):
    """Marks a tensor of which each element belongs to one sample."""

    origin: Origin
    axis: int | None  # along which the samples lie; None if that is not known, or it has only one
    inner: int = 1  # how many neighbouring entries of that axis belong to one sample
    is_learned: bool = False  # whether parameters went into it
    is_selected: bool = False  # whether the data has decided how many entries there are
    is_partial: bool = False  # whether samples were cut off by their place in the share
    holds_positions: bool = False  # whether its values are places along the axis, as those of `nonzero`
    order: Hashable = None  # names the permutation that the samples have gone through
    samples: frozenset[int] | None = None  # the one sample that it is of, or those that it is a sum of
    is_total: bool = False  # whether the script is adding samples up in it, even if it has only one so far
    scale: tuple[Factor, ...] = ()

    @property
    def certain_factors(self) -> list[Factor]:
        return [factor for factor in self.scale if factor.is_certain]

    @property
    def is_plain(self) -> bool:
        return not (self.scale or self.is_total)


@dataclass(eq=False)
class Mixed:
    """Marks a tensor that depends on which samples a worker has, in a way that no exchange of sums mends."""

    cause: str
    origin: Origin
    is_flag: bool = False  # whether it only says if any or all of something is true
    is_additive: bool = False  # whether it is a running total, which the script may yet add up over workers
    is_learned: bool = False
    was_pooled: bool = False
    real: torch.Tensor | None = None  # as in `Term`
    diagonal: Rows | None = None  # of a table of pairs, where each sample meets only itself


class Common(enum.Enum):
    """Marks a tensor that comes from no share."""

    SEEN = enum.auto()  # it was computed in plain sight, as from parameters
    FRESH = enum.auto()  # it has just been made, for the script to fill
    GATHERED = enum.auto()  # it is of the whole global batch
    SHUFFLED = enum.auto()  # it is random indices
    SIZED = enum.auto()  # it may have been made from the share's size, as the sum of a mask from NumPy is


Mark = Rows | Term | Mixed | Common


class _Entry:
    """The marks of one storage: of several views as rows, or else one for the whole."""

    __slots__ = ("layout", "reference", "views", "whole", "written_at")

    def __init__(self, reference: "weakref.ref[torch.UntypedStorage]") -> None:
        self.reference = reference
        self.views: dict[Layout, Rows] = {}
        self.written_at: Site | None = (
            None  # where rows were written into a view, and so into the larger tensor
        )
        self.whole: Term | Mixed | Common | None = None
        self.layout: Layout = (0, (), ())  # of the tensor that a term describes


class Marks:
    """The marks of all tensors. An entry vanishes with its storage."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self.recall: Callable[[torch.Tensor, Tag], Mark | None] = lambda *_: None  # as `Lessons.recall`

    def get(self, tensor: torch.Tensor) -> Mark | None:
        tag = tags.take_tag(tensor) if tags.ATTRIBUTE in tensor.__dict__ else None
        if tag is not None and (mark := self.recall(tensor, tag)) is not None:
            self.set(tensor, mark)
        if not is_plain(tensor) or (entry := self._entries.get(id(tensor.untyped_storage()))) is None:
            return None
        whole = entry.whole
        if whole is None:
            return entry.views.get(layout := layout_of(tensor)) or _infer(entry, layout)
        if entry.views and (rows := entry.views.get(layout_of(tensor))):
            return rows
        if isinstance(whole, Term) and (layout := layout_of(tensor)) != entry.layout:
            return _view_of(whole, entry.layout, layout)
        return whole

    def whole(self, tensor: torch.Tensor) -> tuple[Term, Layout] | None:
        """Return the term that a tensor's storage holds, if any, with the layout that it has there."""
        entry = self._entries.get(id(tensor.untyped_storage()))
        return (entry.whole, entry.layout) if entry is not None and isinstance(entry.whole, Term) else None

    def written_at(self, tensor: torch.Tensor) -> Site | None:
        entry = self._entries.get(id(tensor.untyped_storage()))
        if entry is None:
            return None
        return entry.whole.site if isinstance(entry.whole, Term) else entry.written_at

    def set(self, tensor: torch.Tensor, mark: Mark, written_at: Site | None = None) -> None:
        """Mark a tensor. `written_at` is a line that has changed it in place, and its other views with it."""
        if not is_plain(tensor):
            return
        storage = tensor.untyped_storage()
        tensor.__dict__.pop(tags.ATTRIBUTE, None)
        if (entry := self._entries.get(key := id(storage))) is None:
            forget = functools.partial(_forget, self._entries, key)
            entry = self._entries[key] = _Entry(weakref.ref(storage, forget))
        if isinstance(entry.whole, Term):
            entry.whole.home = None
        if isinstance(mark, Rows):
            _set_rows(entry, layout_of(tensor), mark, written_at)
            return
        entry.whole = mark
        entry.views.clear()
        if isinstance(mark, Term):
            entry.layout = layout_of(tensor)
            mark.home = (entry.reference, entry.layout, tensor.dtype)

    def set_view(self, tensor: torch.Tensor, rows: Rows) -> None:
        """Mark a tensor as rows, and leave the mark of what it is a view of as it is."""
        if (entry := self._entries.get(id(tensor.untyped_storage()))) is None:
            self.set(tensor, rows)
        else:
            entry.views[layout_of(tensor)] = rows

    def remove(self, tensor: torch.Tensor) -> None:
        entry = self._entries.pop(id(tensor.untyped_storage()), None) if is_plain(tensor) else None
        if entry is not None and isinstance(entry.whole, Term):
            entry.whole.home = None

    def clear(self) -> None:
        self._entries.clear()


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor has a storage of its own, which can carry a mark."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or isinstance(tensor, torch.nn.Parameter):
            return False
    return _torch.has_plain_storage(tensor)


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return not is_plain(tensor) or tensor.nbytes >= tensor.untyped_storage().nbytes()


def follows_share(mark: Mark | None) -> bool:
    """Say whether a mark is of something that depends on which samples this worker has."""
    return isinstance(mark, (Rows, Mixed)) or (isinstance(mark, Term) and not mark.is_global)


def _set_rows(entry: _Entry, layout: Layout, rows: Rows, written_at: Site | None) -> None:
    entry.whole, views = None, entry.views
    if written_at is not None:
        entry.written_at = written_at
        for other, old in views.items():
            if old.origin != rows.origin or rows.is_learned > old.is_learned:
                origin = old.origin.merged(rows.origin)
                views[other] = old._replace(origin=origin, is_learned=old.is_learned or rows.is_learned)
    views.pop(layout, None)
    views[layout] = rows
    if len(views) > _MAX_VIEWS:
        del views[next(iter(views))]


def _infer(entry: _Entry, layout: Layout) -> Rows | None:
    """Mark a view that was made unseen, from the marked one that it lies in or that was written into it."""
    start, end = _span(layout)
    spans = [(_span(other), other) for other in entry.views]
    around = [other for (first, last), other in spans if first <= start and end <= last]
    inside = [other for (first, last), other in spans if first < end and start < last and entry.written_at]
    if not (around or inside):
        return None
    other = around[0] if around else inside[-1]
    rows = entry.views[other] if around else Rows(*entry.views[other][:4])
    if rows.axis is None:
        return rows
    _, shape, strides = layout
    size, stride = other[1][rows.axis], other[2][rows.axis]
    fits = [n for n in range(len(shape)) if strides[n] == stride and (shape[n] == size or shape[n] > 1)]
    return rows._replace(axis=min(fits, key=lambda n: shape[n] != size, default=None))


def _span(layout: Layout) -> tuple[int, int]:
    offset, shape, strides = layout
    return offset, offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def _view_of(whole: Term, layout: Layout, part: Layout) -> Formula:
    plain = [(offset, tuple(shape), strides) for offset, shape, strides in (layout, part)]
    term = Formula("view", terms.view, (Slot(0), *plain), (whole,), whole.site)
    term.has_graph, term.born, term.is_own = whole.has_graph, whole.born, whole.is_own
    term.is_global, term.is_retained = whole.is_global, whole.is_retained
    term.home = None if whole.home is None else (whole.home[0], part, whole.home[2])
    term.real = None if whole.real is None else terms.view(whole.real, layout, part)
    return term


def _forget(entries: dict[int, _Entry], key: int, _: object) -> None:
    entries.pop(key, None)
