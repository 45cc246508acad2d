"""`mean`, `sum` and `gather`: values that were computed from a batch, put together over the workers."""

import copy
import enum
import math
import zlib
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any, TypeGuard

import numpy as np
import torch

from abreast._util.nested import map_tensors, tensors_in
from abreast._util.scalars import Scalar, Unread, is_known_to_be
from abreast.comm import Call, Op
from abreast.comm.device_gather import BackwardChannel, all_gather_values
from abreast.comm.topology import Topology
from abreast.data.passes import Pass
from abreast.errors import AbreastError
from abreast.loss import claims, weights
from abreast.loss.attribution import Attribution, BatchAttributor
from abreast.loss.batches import Origin, YieldedBatch
from abreast.loss.exchange import Exchange, Place, Pooled
from abreast.loss.parts import Part
from abreast.loss.results import Results
from abreast.loss.running_loops import RunningLoops
from abreast.loss.watch import formulas, marks
from abreast.loss.watch.forms import form_of
from abreast.loss.watch.loop import LoopWatch
from abreast.loss.watch.marks import Common, Mark
from abreast.loss.watch.program import Program
from abreast.loss.watch.terms import Kind, Leaf, Term
from abreast.loss.weights import Weighing, Weight
from abreast.metrics import exact_mean
from abreast.metrics import gather as gathering
from abreast.metrics.device_mean import device_mean, wide_dtype
from abreast.metrics.gather import Rows
from abreast.parallel.strategy import Objection

_IS_FORMULA = "is no mean or sum"  # so that its sums are pooled, as a loss's are
_ANYWHERE = Place(0, 0, None, None)


class Extent(enum.Enum):
    """What a value is known to cover."""

    ROWS = enum.auto()  # it has entries for this worker's samples
    TOTAL = enum.auto()  # it is a sum over them, or their number
    STATISTIC = enum.auto()  # it is anything else that was computed from them
    GLOBAL = enum.auto()  # it is the global batch's already
    UNKNOWN = enum.auto()


class Metrics:
    """Finds the batch and the weight of a value, and pools it over the workers' real samples.

    The watch must be paused in all its methods.
    """

    def __init__(
        self,
        topology: Topology,
        watch: LoopWatch,
        batches: BatchAttributor,
        loops: RunningLoops,
        results: Results,
        backward_factor: Callable[[], Scalar],
        is_exact: bool,
    ) -> None:
        self.is_exact = is_exact  # whether means are taken without rounding
        self.workers = topology.workers
        self.watch = watch
        self.exchange = Exchange(topology)
        self._topology = topology
        self._batches = batches
        self._loops = loops
        self._results = results
        self._backward_factor = backward_factor
        self._way_back: BackwardChannel | None = None
        self.has_lent_samples = False  # since the last step: whether others' losses may have its real ones

    def extent_of(self, value: object) -> Extent:
        mark = self.watch.mark_of(value)
        if mark is Common.GATHERED or (isinstance(mark, Term) and mark.is_global):
            return Extent.GLOBAL
        if getattr(value, "power", 0) == 1 or (
            isinstance(mark, Term) and _is_sum(mark) and not _is_scaled(mark)
        ):
            return Extent.TOTAL
        if isinstance(mark, (Term, marks.Mixed)):
            return Extent.STATISTIC
        return Extent.ROWS if isinstance(mark, marks.Rows) else Extent.UNKNOWN

    def weigh(
        self, value: Any, weight: Weight | None, batch: object, call: str, unread: Unread | None = None
    ) -> Weighing:
        """Find a value's weight. Without `unread`, it may wait for the device."""
        scene, mark = self.watch.scene, self.watch.mark_of(value)
        origin, ended = self._attribute(value, [mark], batch)
        if weight is None and (
            ended or (origin.is_joined and origin.is_known and not isinstance(mark, marks.Rows))
        ):
            passes = ended or [yielded.origin for yielded in origin.batches if not yielded.origin.active]
            weight = passes[-1].row_counts.num_real if passes else None  # it was added up over a whole pass
        weighing = weights.weigh(mark, origin, weight, unread=unread, call=call)
        stated = {claim for claim in weighing.claims if isinstance(claim, Objection)} | self._doubts(
            value, mark, origin, ended, batch, call
        )
        if weight is None and not scene.may_mix(origin):
            stated |= _objections_to_averaging(mark, call)
        return weighing._replace(claims=frozenset(stated))

    def sum(self, value: Any, batch: object) -> torch.Tensor:
        """Add a value up over the workers. Tensors stay on the device, and keep their graph."""
        scene, mark = self.watch.scene, self.watch.mark_of(value)
        origin, ended = self._attribute(value, [mark], batch)
        own = (
            value
            if isinstance(value, torch.Tensor)
            else gathering.as_tensor(value).to(self.workers.device, non_blocking=True)
        )
        if isinstance(mark, Term) and mark.is_global:
            return own.detach().clone()
        stated, counts = self._doubts(value, mark, origin, ended, batch, "sum"), not origin.is_filler
        if isinstance(mark, marks.Rows) and mark.axis is not None and mark.origin.is_known:
            real = [
                yielded.info.num_real
                for yielded in origin.batches
                if own.shape[mark.axis] == yielded.info.length
            ]
            own = own.narrow(mark.axis, 0, min(real, default=own.shape[mark.axis])).sum(mark.axis)
        if (
            isinstance(value, torch.Tensor)
            and origin.has_filler
            and batch is None
            and getattr(mark, "real", None) is not None
        ):
            own, counts = formulas.real_part(own, mark), True  # type: ignore[assignment]
        elif origin.has_filler and origin.has_real:
            stated.add(Objection(claims.unknown_batch("sum")))

        obstacle = (
            self._obstacle_to_coupling("sum") if own.requires_grad and torch.is_grad_enabled() else None
        )
        channel = (
            self._channel() if torch.is_grad_enabled() and self._obstacle_to_coupling("sum") is None else None
        )
        self.has_lent_samples |= counts and own.requires_grad and channel is not None
        message = (own, counts and self._topology.speaks_for_share, stated)
        everyone = all_gather_values(self.workers, Call(Op.SUM), message, channel)
        claims.check({claim for *_, others in everyone for claim in others}, "sum")
        terms = [other.to(own.device) for other, is_counted, _ in everyone if is_counted] or [
            torch.zeros_like(own)
        ]
        gathering.check_same_shape([tuple(term.shape) for term in terms], "sum")
        total = torch.stack(terms).sum(0)
        if own.requires_grad and channel is not None and not total.requires_grad:
            total = total + 0 * own
        is_cut = obstacle is not None and self.workers.size > 1
        scene.marks.set(
            total, scene.mixed(f"needs a gradient where {obstacle}", origin) if is_cut else Common.GATHERED
        )
        return total

    def mean(
        self, value: Any, weight: Weight | None, batch: object, takes_sums: bool = False
    ) -> torch.Tensor:
        """Average a value over the workers. For a value on the device, the host does not wait.

        A sum over the share is refused or, with `takes_sums`, added up.
        """
        if takes_sums and isinstance(value, float) and isinstance(read := self.watch.mark_of(value), Term):
            self._attribute(value, [read], batch)
            value = torch.tensor(value, device=self.workers.device)  # the tensor that it was read from
            self.watch.scene.marks.set(value, copy.copy(read))
        unread, part = self._unread_for(value), self.as_part(value, weight, batch)
        is_sum = part is not None and _is_sum(part.root)
        weighing = self.weigh(value, 1 if is_sum and takes_sums else weight, batch, "mean", unread)
        if unread is None or is_known_to_be(weighing.weight, 0):
            own: tuple[Any, float | None] = (
                gathering.to_plain(value) if weighing.weight else math.nan,
                float(weighing.weight),
            )
        else:
            own = (value.shape, None)
        is_formula = takes_sums if is_sum else part is not None and part.is_formula
        message = (own, weighing.claims | {_IS_FORMULA} if is_formula else weighing.claims)
        everyone = self.workers.all_gather_object(Call(Op.MEAN), message).values()
        claims.check(stated := {claim for _, others in everyone for claim in others}, "mean")
        if _IS_FORMULA in stated and (pooled := self.pool(part, part is None)):
            result: torch.Tensor = pooled.values[-1].detach().reshape(value.shape).to(value, copy=True)
            return result
        parts = [part for part, _ in everyone]
        if all(other is not None for _, other in parts):
            return self.weighted_mean(value, parts)
        shapes = [tuple(np.shape(part) if other else part) for part, other in parts if other != 0]
        gathering.check_same_shape(shapes)
        return device_mean(self.workers, value, weighing, shapes[0])

    def pool(self, part: Part | None, is_weighed: bool) -> Pooled | None:
        """Work a formula out on the global batch, as `Exchange.pool` does. Every worker calls it."""
        return self.exchange.pool([], part, is_weighed, _ANYWHERE)

    def as_part(self, value: Any, weight: Weight | None, batch: object) -> Part | None:
        """Return a value as a part of the global batch's, if it is a term of one share and has no weight."""
        scene = self.watch.scene
        if weight is not None or batch is not None:
            return None
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        term = scene.marks.get(value) if is_float else None
        if not isinstance(term, Term) or term.is_global or term.is_own or self._obstacle_to_coupling("mean"):
            return None
        is_of_share = term.origin.is_piece and term.origin.is_known and not term.origin.is_joined
        return Part(term, term.origin, scene.counts) if is_of_share and not scene.per_worker else None

    def _unread_for(self, value: Any) -> Unread | None:
        """Say whether a value's mean stays on the device. Joined workers would miss the collective."""
        workers = self.workers
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if not (is_float and value.device == workers.device and workers.is_stream_ordered):
            return None
        return (
            None if self.is_exact or workers.inside_join else Unread(value.device, wide_dtype(value.device))
        )

    def weighted_mean(self, like: Any, parts: list[tuple[Any, Any]]) -> torch.Tensor:
        """Average the workers' plain values by their weights. The result has the type of `like`."""
        parts = [exact_mean.rounded_mean(parts)] if self.is_exact else parts
        return gathering.weighted_mean(like, parts, self.workers.device)

    def check_may_couple(self, call: str) -> None:
        """Raise if gradients cannot go from one worker's loss to another's samples here."""
        if obstacle := self._obstacle_to_coupling(call):
            raise AbreastError(obstacle)

    def _obstacle_to_coupling(self, call: str) -> str | None:
        if self._topology.sequence.size > 1:
            return f"{call} does not go with sequence_parallel; leave that at 1"
        if self._topology.tensor_axis.size > 1:
            return f"{call} does not go with tensor_parallel; use shard_parameters in its place"
        if self.workers.inside_join:
            return f'{call} does not go with join(); use tail="exact", which needs none'
        if self._loops.is_inside_micro_batches:
            return (
                f"{call} was called inside a loop over micro-batches, where it would see only one of each "
                "worker's; in place of that loop, call run.backward_coupled(step, encode, loss_fn)"
            )
        return None

    def _channel(self) -> BackwardChannel:
        if self._way_back is None:
            self._way_back = BackwardChannel(self.workers.open_side_transport(), self._backward_factor)
        return self._way_back

    def gather(self, value: object, batch: object, grad: bool, pad_value: float | None) -> Any:
        if pad_value is not None and not isinstance(pad_value, Real):
            raise ValueError(f"pad_value={pad_value!r} is not valid; give a number, or leave it out")
        if grad:
            self.check_may_couple("gather(grad=True)")
        result = self._gather(value, batch, pad_value, self._channel() if grad else None)
        if not grad and any(tensor.requires_grad for tensor in tensors_in(value)):
            result = map_tensors(torch.Tensor.detach, result)
        for tensor in tensors_in(result):
            self.watch.scene.marks.set(tensor, Common.GATHERED)
        return result

    def _gather(
        self, value: object, batch: object, pad_value: float | None, way_back: BackwardChannel | None
    ) -> Any:
        tensors = tensors_in(value)
        known = [self.watch.mark_of(tensor) for tensor in tensors]
        origin, ended = self._attribute(value, known, batch)
        self.has_lent_samples |= way_back is not None and not origin.is_filler
        objection = None
        if not gathering.has_rows(value) and batch is None:  # it was added up by hand
            objection = self._results.find_counted_filler("gather", ended)
            if origin.has_filler and origin.is_joined and origin.is_known:
                parts = dict(zip(map(id, tensors), map(formulas.real_part, tensors, known), strict=True))
                objection = (
                    claims.unknown_batch("gather") if any(part is None for part in parts.values()) else None
                )
                value = value if objection else map_tensors(lambda tensor: parts[id(tensor)], value)
        is_by_sample = all(isinstance(mark, marks.Rows) and mark.samples is not None for mark in known)
        if type(value) is list and is_by_sample and len(value) == len(known) == origin.size == 1:
            value = gathering.Samples(value)
        readings = self._readings(value, origin, is_given=batch is not None)
        return gathering.gather(value, self._topology, readings, objection, way_back, pad_value)

    def _readings(self, value: object, origin: Origin, is_given: bool) -> gathering.Readings:
        """List the batches and passes that a gathered value may have a row for each sample of."""
        finished, current = self._loops.finished, self._batches.outstanding.batches()
        others = self._batches.recent()
        if origin.is_known:
            passes = [yielded.origin for yielded in origin.batches]
            current = [yielded for yielded in current if yielded.origin in passes]
            finished = [own for own in passes if not own.active]
        if is_given or (origin.is_known and not origin.is_joined):
            # A worker's only micro-batch is also its whole share, which other workers join from several.
            firsts = [own.info for own in origin.batches if own.info.micro_batch == 0]
            if not firsts or self._loops.is_inside_micro_batches:
                return [_readings_of(origin.batches)]
            current = [own for own in current if any(map(own.info.is_in_turn_of, firsts))]
            others = list(origin.batches)
        readings = [_readings_of(current), _readings_of(others)]
        whole: dict[Hashable, Rows] = {
            (own.source.number, own.number, turns): Rows.of_pass(own, turns)
            for own in finished
            for turns in _turns_used(own)
            if own is finished[-1] or not own.trained
        }
        for own in current if origin.is_known and not origin.is_one_of_several else ():
            if origin.is_joined and (rows := Rows.of_last_turns(own.origin, value)):
                readings[1][own.origin.source.number, own.origin.number, "last turns"] = rows
        if whole:
            readings.insert(0 if not current or self._loops.just_finished else 1, whole)
        return readings

    def _attribute(self, value: object, known: list[Mark | None], batch: object) -> tuple[Origin, list[Pass]]:
        """Find a value's batches, and the ended passes whose results the script may have added up in it."""
        self._results.end_collecting(known)
        origin = self._batches.of(known, batch).origin
        self._batches.record_use(origin)
        ended = self._results.note_pooled(value, known, origin)
        return origin, ended if batch is None else []

    def _doubts(
        self, value: Any, mark: Mark | None, origin: Origin, ended: list[Pass], batch: object, call: str
    ) -> set[Hashable]:
        """State what speaks against a value being of the current batch, if a worker has a filler."""
        scene, info = self.watch.scene, Attribution(origin).info
        if batch is not None or origin.is_known:
            return set()
        if counted := self._results.find_counted_filler(call, ended):
            return {Objection(counted)}
        is_assumed = mark is not None and not isinstance(mark, Common) and bool(mark.origin.batches)
        if info is None or is_assumed or (info.smallest_share and not info.is_filler):
            return set()
        plain = gathering.as_tensor(value)
        if info.is_filler and not plain.isfinite().all():
            return set()
        may_be_read = scene.has_left_torch or scene.counts.reads or scene.counts.has_lists
        is_training = any(yielded.origin.trained for yielded in origin.batches)
        is_doubtful = scene.saw_other_data or (is_training and not may_be_read)
        digest = zlib.crc32(repr(plain.tolist()).encode()) if call != "sum" else info.is_filler
        return {claims.Beside(info.name, info.is_filler, bool(is_doubtful), digest)}


def needs_exchange(part: Part | None) -> TypeGuard[Part]:
    """Say whether a part is a formula for which a weighted mean of the workers' values would be wrong."""
    if part is None or not isinstance(part.root, Term):
        return False
    form = form_of(part.root)
    return form.kind is not Kind.SUM and (not form.is_exact or bool(form.full))


def _is_sum(root: Mark) -> bool:
    return isinstance(root, Term) and form_of(root).kind is Kind.SUM


def _is_scaled(term: Term) -> bool:
    """Say whether a Python number scales a formula. It may hold a count, as `100.0 / len(x)` does."""
    return any(number.role in ("mul", "div") for number in Program(term).numbers.values())


def _objections_to_averaging(term: Mark | None, call: str) -> set[Objection]:
    """Object to a value of which the workers' average is not known to be what one process would get."""
    if isinstance(term, marks.Mixed) and not (term.is_additive or term.origin.is_joined):
        return {
            Objection(
                f"{call} got a value that depends on which samples a worker has: {term.cause}. Compute it "
                "from run.gather(rows); to average the workers' values, compute it inside run.per_worker()"
            )
        }
    if not isinstance(term, Term) or term.is_global:
        return set()
    is_of_one_batch = term.origin.has_real and not (term.is_own or term.origin.is_joined)
    if is_of_one_batch and _is_sum(term) and not _is_scaled(term):
        return {
            Objection(
                f"{call} got a sum over a worker's share, from {term.site}, whose average shrinks with more "
                "workers; use run.sum. If it is a mean, pass weight=, with the count of its items"
            )
        }
    return {
        Objection(
            f"{call} got a value that {leaf.site} has computed out of sight, as in compiled code, and that "
            "is not known to be one mean; pass weight=, with the count of its items, or compute it outside"
        )
        for leaf in ([term] if isinstance(term, Leaf) else Program(term).leaves.values())
        if leaf.is_hidden and leaf.origin.has_real
    }


def _turns_used(own: Pass) -> list[int]:
    """List how many turns of a pass the loop may have used. After `break`, it may not have used the last."""
    return [own.num_turns] if own.exhausted or own.num_turns < 2 else [own.num_turns - 1, own.num_turns]


def _readings_of(batches: Iterable[YieldedBatch]) -> dict[Hashable, Rows]:
    return {yielded.info.name: Rows.of_batch(yielded.info) for yielded in batches}
