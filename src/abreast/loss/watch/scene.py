"""What the parts of the watch share: the marks, and where the script stands."""

import weakref
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import torch

from abreast._torch import modes
from abreast._util.progress import Progress
from abreast.data.sharer import Sharer
from abreast.loss.batches import NO_BATCH, Origin
from abreast.loss.watch import forms, sites
from abreast.loss.watch.marks import Common, Mark, Marks, Mixed, Rows, is_plain
from abreast.loss.watch.numbers import Counts
from abreast.loss.watch.sites import NOWHERE, Site
from abreast.loss.watch.terms import REGULAR, Kind, Leaf, Term

T = TypeVar("T", bound=Term | Mixed)

_MAX_TERMS = 256  # of a formula without a graph; a larger one is a running total
_ALWAYS = Mixed("", NO_BATCH, is_learned=True)


class Scene:
    def __init__(self, progress: Progress, sharer: Sharer) -> None:
        self.sharer = sharer
        self.marks = Marks()
        self.counts = Counts()
        self.current = NO_BATCH  # the batches that the loop may be working on, for tensors without a mark
        self.has_had_filler = False
        self.num_batches = 0
        self.per_worker = 0  # the `per_worker()` blocks that the script is in
        self.pauses = 0  # the run's own calls that it is in
        self.depth = 0  # the watched modules that it is in
        self.site: Site = NOWHERE  # of the running call of torch
        self.arguments: Sequence[Any] = ()  # of that call
        self.made: list[weakref.ref[Term | Mixed]] | None = None  # collects those, while a module is on trial
        self.has_left_torch = (
            False  # whether anything of the latest batch has been turned into Python's objects
        )
        self.has_trained_on_several = False  # whether any loss has been of a share with several samples
        self.has_gathered_by_hand = False  # with torch.distributed, since the latest batch
        self.is_resting = False  # whether the mode is to stay off for now
        self.saw_other_data = False  # whether a model has had data of no loader, since the latest batch
        self.has_local_norms = False  # whether the run lets BatchNorm go by each worker's share
        self.complaint: Mixed | None = None  # of BatchNorm statistics that have followed this worker's share
        self.steered_at: Site | None = None  # where a value of this worker's share was read last
        self.latest_reads: list[tuple[Any, Term | Mixed]] = []  # numbers that were read, with their marks
        self._progress = progress

    @property
    def may_have_made_rows(self) -> bool:
        """Whether the script could make tensors of the current batch from Python's objects, unseen."""
        return self.has_left_torch or any(own.has_objects or own.taken for own in self.current.batches)

    def mark_of(self, tensor: torch.Tensor) -> Mark | None:
        """Return a tensor's mark. One with a graph and none was made out of sight, as by a custom kernel."""
        mark, current = self.marks.get(tensor), self.current
        if mark not in (None, Common.FRESH) or not current.batches or modes.base_of(tensor).grad_fn is None:
            return mark
        if tensor.shape[:1] == (current.size,) and current.is_piece and not self.depth and is_plain(tensor):
            mark = Rows(current, 0, is_learned=True)
        elif tensor.numel() == 1:
            mark = Leaf(Kind.MEAN, tensor.detach().clone(), current, sites.calling_site() or NOWHERE, True)
            mark.count, mark.items, mark.is_learned, mark.is_hidden = (
                float(current.size or 1),
                REGULAR,
                True,
                True,
            )
            self.born(mark)
        else:
            return None
        self.marks.set(tensor, mark)
        return mark

    def may_mix(self, origin: Origin) -> bool:
        """Say whether samples may meet here, because no others belong with them or the script has said so."""
        return bool(self.per_worker) or not origin.is_piece

    def born(self, mark: T) -> T:
        if isinstance(mark, Term):
            mark.born, mark.is_own = (self.num_batches, self._progress.steps), bool(self.per_worker)
            mark.choices_before = self.counts.choices.get(mark.site.function, 0)
        if self.made is not None:
            self.made.append(weakref.ref(mark))
        return mark

    def keep_watching(self) -> None:
        """Have the modules that are on trial fail it, since the run needs the marks inside them."""
        if self.made is not None:
            self.made.append(weakref.ref(_ALWAYS))

    def mixed(self, what: str, origin: Origin, site: Site | None = None) -> Mixed:
        return self.born(Mixed(f"{sites.describe(site or self.site)} {what}", origin, is_learned=True))

    def as_given(self, value: float) -> Any:
        """Return a number as the script has given it to torch, or None if torch has worked it out itself."""
        return next((given for given in self.arguments if isinstance(given, Real) and given == value), None)

    def sizes_as_given(self, sizes: Sequence[int]) -> Sequence[int]:
        """Return a view's sizes as the script has given them, if it has, so that its `Length`s show."""
        given = [n for arg in self.arguments[1:] for n in (arg if isinstance(arg, (tuple, list)) else (arg,))]
        return given if len(given) == len(sizes) and all(isinstance(n, int) for n in given) else sizes

    def mark_read_as(self, number: object) -> Term | Mixed | None:
        """Return the mark of the tensor whose `item()` is this very float."""
        is_float = isinstance(number, float)
        return next((mark for read, mark in self.latest_reads if read is number and is_float), None)

    def use(self, tensor: torch.Tensor) -> Mark | None:
        """Return the mark of a tensor that is about to be computed with."""
        mark = self.marks.get(tensor)
        if not isinstance(mark, Term):
            return mark
        if mark.is_global and not (mark.is_retained and tensor.requires_grad):
            return None
        if mark.is_global:
            mark.hook(tensor)
            return mark
        has_graph = tensor.grad_fn is not None
        if mark.is_own and not self.per_worker:
            if not has_graph:
                return None
            mark = self._seal(mark, tensor)
        elif has_graph and not mark.has_graph:  # it comes out of a custom function
            mark = self._seal(mark, tensor)
        elif not mark.has_graph and (self._is_stale(mark) or mark.size > _MAX_TERMS):
            return self._carried_over(mark)
        mark.hook(tensor)
        return mark

    def _is_stale(self, term: Term) -> bool:
        batches, steps = term.born
        return batches < self.num_batches and steps < self._progress.steps

    def _carried_over(self, term: Term) -> Mixed:
        cause = f"{term.site} keeps a statistic of one worker's share for later batches"
        return Mixed(cause, term.origin, False, term.is_additive, term.is_learned, term.was_pooled, term.real)

    def _seal(self, term: Term, tensor: torch.Tensor) -> Term:
        leaf, is_exact = forms.sealed(term, tensor)
        if term.is_own or self.may_mix(term.origin):
            leaf.conditions = ()
        else:
            leaf.is_hidden = not (is_exact and term.is_learned)
        self.marks.set(tensor, self.born(leaf))
        return leaf
