"""Deciding how each loss counts, so that the workers' gradients add up to the global batch's.

A *simple* loss, one mean times constants, only needs its count as a weight. For any other formula the workers
first exchange its sums, and each sum then gets the slope that it has in the global batch's loss.

Note [Exchanging]: all workers must decide alike whether to exchange, though one may have a simple loss where
another has a further term. So they always do in the first reductions, and ever after once any has had a
formula or has read a value of its own share. The arithmetic does not depend on that.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abreast._util.scalars import Unread, is_known_to_be
from abreast.comm.topology import Topology
from abreast.loss import claims, slopes, weights
from abreast.loss.batches import Origin
from abreast.loss.exchange import Exchange, Place, Pooled
from abreast.loss.parts import Part
from abreast.loss.watch.forms import form_of
from abreast.loss.watch.loop import LoopWatch
from abreast.loss.watch.marks import Mixed
from abreast.loss.watch.program import Program
from abreast.loss.watch.terms import REGULAR, Formula, Leaf, Number, Term
from abreast.loss.weights import Weighing, Weight
from abreast.parallel.strategy import Objection

_FIRST = 2  # reductions in which the workers exchange in any case
_WANTS_EXCHANGE = "wants an exchange"
PER_WORKER = "has run code per worker"

_OTHER_CONSTANTS = (
    "the workers or micro-batches multiply their losses by different numbers; if that is a count, keep it a "
    "tensor or write x.size(0) in place of len(x), and otherwise make it the same on all"
)
_IGNORED_TARGETS = (
    "a cross-entropy that ignores some targets is added to other terms in a custom function or in compiled "
    "code, where they cannot be weighed apart; add the terms up outside of that"
)
_NOT_ONE_MEAN = (
    "under max_tokens the loss must be seen to be one mean or one sum, or it would depend on the chunks; if "
    "all its terms are means over the same items, pass their count as weight= to run.backward, and otherwise "
    "use steps(micro_batch_size=...)"
)
_DIVIDED_BY_LENGTH = Objection(
    "the loss is divided by len(step), which depends on the number of workers; leave that division out, "
    "since run.backward takes the mean over the micro-batches itself"
)
_DIVIDED_TWICE = Objection(
    "each loss is divided by the number of backward passes under no_sync(), whose mean run.backward takes "
    "itself; leave that division out. If the number is meant as a factor, pass weight="
)


class Loss(NamedTuple):
    """A loss as the script has given it, with what the watch knows of it."""

    tensor: torch.Tensor
    root: Term | Mixed | None  # None where the watch is off
    origin: Origin
    weight: Weight | None
    is_summed: bool


class Position(NamedTuple):
    """Where a backward pass stands in its window."""

    window: int
    communicates: bool
    continues: bool  # whether the window has had earlier passes
    is_inside_no_sync: bool
    is_in_micro_batches: bool  # of a given size, even if there is only one

    @property
    def is_among_batches(self) -> bool:
        """Whether its window is over several whole batches."""
        return not self.is_in_micro_batches and (self.continues or self.is_inside_no_sync)


class Verdict(NamedTuple):
    """How a loss counts."""

    weighing: Weighing
    part: Part | None = None  # None if the loss is whole, or has been given its weight
    pooled: Pooled | None = None  # None unless its sums have been exchanged


@dataclass
class _Window:
    parts: list[Part] = field(default_factory=list)  # of the micro-batches whose backward is over
    divisors: list[float] = field(default_factory=list)  # of each loss, where it is one of whole batches


class Losses:
    """Weighs a run's losses, and remembers those of its open windows."""

    def __init__(
        self, topology: Topology, watch: LoopWatch, exchange: Exchange, find_place: Callable[[], Place]
    ) -> None:
        self.length_read = 1  # what len(step) has given since the last backward
        self.is_per_worker = False  # whether any worker has had a `per_worker()` block
        self._topology = topology
        self._watch = watch
        self._exchange = exchange
        self._find_place = find_place
        self._windows: dict[int, _Window] = {}
        self._reductions = 0
        self._is_exchange_wanted = False

    def weigh(self, loss: Loss, position: Position, unread: Unread | None) -> Verdict:
        """Decide how a loss counts. Every worker calls it, since it may exchange the loss's sums."""
        if not position.continues or position.window not in self._windows:
            self._windows[position.window] = _Window()
        window, scene, root = self._windows[position.window], self._watch.scene, loss.root
        stated = self._object_to_division(loss, position, window)
        if self._watch.has_run_per_worker:
            stated.add(PER_WORKER)
        is_left_to_us = loss.weight is None and not (loss.is_summed or scene.per_worker)
        if loss.origin.is_cut_by_tokens and isinstance(root, Term) and is_left_to_us:
            return Verdict(_as_part_of_one_mean(_weigh_alone(loss, unread), root).claiming(stated))
        if root is None or not loss.origin.is_piece or self._topology.sequence.size > 1:
            return Verdict(_weigh_alone(loss, unread).claiming(stated))

        scene.has_trained_on_several |= loss.origin.size > 1
        if isinstance(root, Mixed) and not (loss.origin.is_filler or scene.per_worker):
            stated.add(Objection(claims.mixed(root)))
            scene.complaint = None  # one error is enough
        part = Part(root, loss.origin, scene.counts) if is_left_to_us else None
        if scene.steered_at is not None or (part is not None and part.is_formula):
            stated.add(_WANTS_EXCHANGE)
        weighing, pooled = self._weigh_piece(loss, part, position, window, unread)
        if part is not None and part.rows:
            weighing = _with_checks(weighing, part, pooled, len(window.divisors))
        return Verdict(weighing.claiming(stated), part, pooled)

    def weigh_nothing(self, number: int) -> Weighing:
        """Take part in the end of a window, on a worker that has skipped its last micro-batch."""
        earlier = self._windows.get(number, _Window()).parts
        is_piece = self._watch.scene.current.is_piece and self._topology.sequence.size == 1
        if not (is_piece and self._exchanges_at_end(earlier)):
            return Weighing(0.0)
        pooled = self._exchange.pool(earlier, None, not earlier, self._find_place())
        return Weighing(0.0) if pooled is None else slopes.at_the_end(pooled, None, earlier)

    def hear(self, stated: frozenset[Hashable]) -> None:
        """Take all workers' claims in a reduction."""
        self._reductions += 1
        self._is_exchange_wanted |= _WANTS_EXCHANGE in stated
        self.is_per_worker |= PER_WORKER in stated

    def end_backward(self, verdict: Verdict, position: Position) -> None:
        """Record a backward pass that has ended without an error."""
        if position.communicates:
            self._windows.pop(position.window, None)
        elif verdict.part is not None and position.is_in_micro_batches:
            self._windows[position.window].parts.append(verdict.part)

    def _weigh_piece(
        self, loss: Loss, part: Part | None, position: Position, window: _Window, unread: Unread | None
    ) -> tuple[Weighing, Pooled | None]:
        is_formula = part is not None and part.is_formula
        if is_formula and isinstance(loss.root, Term):
            loss.root.hook(loss.tensor)
        if part is not None and position.is_in_micro_batches and not position.communicates:
            part.apply_early()
            return (slopes.ahead_of_the_end(part) if is_formula else _weigh_alone(loss, unread)), None

        alone = None if is_formula and not position.is_among_batches else _weigh_alone(loss, unread)
        if alone is not None and not (
            is_formula or (position.communicates and self._exchanges_at_end(window.parts))
        ):
            return alone, None
        if part is not None and alone is not None and position.is_among_batches:
            part.weight = alone.weight
        is_weighed = part is None and alone is not None and not is_known_to_be(alone.weight, 0)
        pooled = self._exchange.pool(window.parts, part, is_weighed, self._find_place())
        if pooled is None:
            return alone or _weigh_alone(loss, unread), None
        if isinstance(loss.root, Term):
            loss.root.hook(loss.tensor)
        if alone is not None and position.is_among_batches:
            return slopes.among_batches(pooled, part, alone), pooled
        return slopes.at_the_end(pooled, part, window.parts), pooled

    def _exchanges_at_end(self, earlier: list[Part]) -> bool:
        """Say whether a window ends with an exchange, whatever its last loss. See Note [Exchanging]."""
        is_agreed = self._is_exchange_wanted or self._reductions < _FIRST
        return (is_agreed and self._topology.workers.size > 1) or any(part.is_formula for part in earlier)

    def _object_to_division(self, loss: Loss, position: Position, window: _Window) -> set[Hashable]:
        """Object to a loss that the script has divided by the number of passes in its window."""
        length, self.length_read, divisor = self.length_read, 1, _divisor_of(loss.root)
        if position.is_in_micro_batches:
            return {_DIVIDED_BY_LENGTH} if 1 < length == divisor else set()
        window.divisors.append(divisor if loss.weight is None else 1)
        count = len(window.divisors)
        is_divided = (
            position.communicates and count > 1 and all(abs(own - count) < 1e-9 for own in window.divisors)
        )
        return {_DIVIDED_TWICE} if is_divided else set()


def _weigh_alone(loss: Loss, unread: Unread | None) -> Weighing:
    return weights.weigh(loss.root, loss.origin, loss.weight, loss.is_summed, unread)


def _as_part_of_one_mean(weighing: Weighing, root: Term) -> Weighing:
    """Add to the weighing of a chunk of `max_tokens` what must hold for the chunks to add up."""
    if is_known_to_be(weighing.weight, 0):
        return weighing
    form, leaves = form_of(root), Program(root).leaves.values()
    stated: set[Hashable] = {_padded_alike(leaf, 0) for leaf in leaves if leaf.other_axes}
    if not form.is_exact or any(leaf.is_hidden and leaf.items == REGULAR for leaf in leaves):
        stated.add(Objection(_NOT_ONE_MEAN))
    return weighing._replace(conditions=[(own, _NOT_ONE_MEAN) for own in form.conditions]).claiming(stated)


def _with_checks(weighing: Weighing, part: Part, pooled: Pooled | None, place: int) -> Weighing:
    """Add to a weighing what must hold of its part, and what no exchange has checked already."""
    if conditions := [
        (condition, _IGNORED_TARGETS) for leaf in part.own_leaves for condition in leaf.conditions
    ]:
        weighing = weighing._replace(conditions=[*weighing.conditions, *conditions])
    if pooled is not None:
        return weighing
    stated: set[Hashable] = {Objection(problem)} if (problem := part.find_problem()) else set()
    if part.chain is not None and not is_known_to_be(weighing.weight, 0):
        stated.add(claims.Alike(_OTHER_CONSTANTS, part.constants, place))
        if isinstance(leaf := part.chain[-1], Leaf) and leaf.other_axes:
            stated.add(_padded_alike(leaf, place))
    return weighing.claiming(stated)


def _padded_alike(leaf: Leaf, place: int) -> Hashable:
    """Return the claim that a mean's other axes have equal sizes in all parts of the global batch."""
    return claims.Alike(claims.padded(f"the mean at {leaf.site.name}"), leaf.other_axes, place)


def _divisor_of(root: Term | Mixed | None) -> float:
    """Return the constant by which a loss was divided last, or 1."""
    if not (isinstance(root, Formula) and root.name in ("mul", "div")):
        return 1
    number = root.inputs[-1]
    if not isinstance(number, Number) or number.degree or not number.value:
        return 1
    return number.value if root.name == "div" else 1 / number.value
