"""Adding up a formula's sums over the workers, and working it out as one process would have."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from abreast._util.scalars import Scalar, Unread
from abreast.comm import Call, Op
from abreast.comm.topology import Topology
from abreast.errors import AbreastError, MismatchError
from abreast.loss import claims, parts
from abreast.loss.counts import GlobalNumbers
from abreast.loss.parts import ON_DEVICE, WEIGHT, Part, Report, Sum
from abreast.loss.watch.program import Key, Step
from abreast.parallel.totals import out_of_step

_SAME_TERMS = (
    "Compute every term on every worker, also where it has no items, and decide on values that all have, "
    "such as the loss after backward, run.mean or run.sum"
)


class Place(NamedTuple):
    """Where a worker stands, which only its own share's values can have made differ from the others'."""

    turn: int
    steps: int
    rates: Hashable  # of its optimizers
    steered_at: str | None  # where it has last read such a value


class Pooled(NamedTuple):
    """A formula on the global batch."""

    factors: dict[Key, torch.Tensor]  # its slopes in the totals of the sums
    means: dict[Key, bool]  # whether a leaf is multiplied by its count to give a sum
    values: list[Any]  # of its steps
    steps: Sequence[Step]
    outline: int
    rows: float  # of the parts whose backward pass is still to come
    weight: Scalar  # the total of the parts', if they have any
    unit: float | None  # as in `Report`, if there are earlier micro-batches
    first: Key | None  # the sum that those have multiplied by it
    is_on_device: bool = False


class Exchange:
    def __init__(self, topology: Topology) -> None:
        self.dtype = torch.float32  # in which values are added up on a device
        self._topology = topology
        self._workers = topology.workers
        self._numbers = GlobalNumbers()

    @property
    def unread(self) -> Unread | None:
        """Where sums are added up, if not on the host. A joined worker would miss a device's collective."""
        workers = self._workers
        return (
            Unread(workers.device, self.dtype)
            if workers.is_stream_ordered and not workers.inside_join
            else None
        )

    def pool(self, earlier: list[Part], last: Part | None, is_weighed: bool, place: Place) -> Pooled | None:
        """Pool a worker's parts with all others. Every worker calls it, and gets the same error if any.

        It returns None if weights will do: if all losses are simple and alike, or any `is_weighed` already.
        """
        own, unread = [*earlier, *filter(None, [last])], self.unread
        reports = [part.report(has_values=unread is None) for part in own]
        speaks = self._topology.speaks_for_share
        message = (
            place,
            is_weighed,
            reports if speaks else [],
            len(earlier) if speaks else 0,
            [r.outline for r in reports[-1:]],
        )
        places, weighed, by_worker, num_earlier, outlines = zip(
            *self._workers.all_gather_object(Call(Op.LOSS), message).values(), strict=True
        )
        self._check_in_step(places)
        everyone = [report for others in by_worker for report in others]
        if problems := sorted(filter(None, (report.problem for report in everyone))):
            raise AbreastError(problems[0])
        real = [report for report in everyone if report.rows]
        steered_at = next(filter(None, (other.steered_at for other in places)), None)
        if any(weighed) or not real or _need_only_weights(real, steered_at):
            return None

        reference = _choose_reference(real, steered_at)
        steps = next(
            (
                part.program.steps
                for part, report in zip(own, reports, strict=True)
                if report.outline == reference.outline
            ),
            None,
        )
        if any(others != [reference.outline] for others in outlines):
            offered = self._workers.all_gather_object(Call(Op.LOSS, "its formula"), steps).values()
            steps = next(filter(None, offered))
        assert steps is not None
        latest = [
            report for others, count in zip(by_worker, num_earlier, strict=True) for report in others[count:]
        ]
        alike = [report for report in latest if report.outline == reference.outline]
        columns = {
            key: [
                r.sums[key]
                for r in (alike if one.is_shared else real)
                if key in r.sums and r.sums[key].is_real
            ]
            for key, one in reference.sums.items()
        }
        _check_columns(columns)
        means = {
            key: all(one.size is not None for one in column) and reference.sums[key].size is not None
            for key, column in columns.items()
        }
        if unread is None:
            totals = {
                key: _add_up(column, means[key], reference.sums[key]) for key, column in columns.items()
            }
        else:
            totals = self._add_up_on_device(
                own if speaks else [],
                last if last and last.checksum == reference.outline else None,
                reference.sums,
                columns,
                means,
                unread,
            )
        units = {report.unit for report in real if report.unit is not None}
        if len(units) > 1:
            raise AbreastError(
                f"the losses of this update's micro-batches are differently built. {_SAME_TERMS}"
            )
        pooled = self._work_out(steps, reference, real, totals, own, means)
        unit = (units.pop() if units else 1.0) if any(num_earlier) else None
        return pooled._replace(
            rows=sum(report.rows for report in latest), unit=unit, is_on_device=unread is not None
        )

    def _work_out(
        self,
        steps: Sequence[Step],
        reference: Report,
        real: list[Report],
        totals: dict[Key, tuple[torch.Tensor, Scalar]],
        own: list[Part],
        means: dict[Key, bool],
    ) -> Pooled:
        inputs: dict[Key, Any] = {}
        for key in (step.key for step in steps if step.key is not None):
            if key not in totals:
                entries = [report.numbers[key] for report in real if key in report.numbers]
                inputs[key] = (
                    self._numbers.pool(key, entries, sum(report.rows for report in real)) if entries else 1.0
                )
                continue
            (total, count), one = totals[key], reference.sums[key]
            inputs[key] = total / count if means[key] else total
            if _stays_local(one) and own and key in own[-1].leaves:
                inputs[key] = own[-1].leaves[key].value.to(total.device, total.dtype)
            if not one.is_float:
                inputs[key] = inputs[key].round().long()
        learning = [key for key, one in reference.sums.items() if one.has_graph and one.is_float]
        values, slopes = parts.differentiate(steps, inputs, learning)
        factors = {
            key: _divided(slope, totals[key][1]) if means[key] else slope for key, slope in slopes.items()
        }
        first = next((key for key in learning if not reference.sums[key].is_shared), None)
        weight = totals[WEIGHT][0] if WEIGHT in totals else 0.0
        return Pooled(factors, means, values, steps, reference.outline, 0.0, weight, None, first)

    def _add_up_on_device(
        self,
        own: list[Part],
        last: Part | None,
        sums: Mapping[Key, Sum],
        columns: dict[Key, list[Sum]],
        means: dict[Key, bool],
        unread: Unread,
    ) -> dict[Key, tuple[torch.Tensor, Scalar]]:
        """Total the sums, and the counts that only devices know, in one collective."""
        sizes = [0 if _stays_local(one) else math.prod(one.shape) for one in sums.values()]
        flat = torch.zeros(sum(sizes) + len(sizes), dtype=unread.dtype, device=unread.device)
        *places, counts = flat.split([*sizes, len(sizes)])
        for number, (key, place) in enumerate(zip(sums, places, strict=True)):
            for part in own:
                leaf = part.leaves.get(key)
                if key == WEIGHT and part.rows and part.weight is not None:
                    place.add_(part.weight)
                if (
                    leaf is None
                    or not len(place)
                    or not part.is_real(leaf)
                    or (sums[key].is_shared and part is not last)
                ):
                    continue
                value, count = (
                    leaf.value.flatten().to(flat.device, flat.dtype, non_blocking=True),
                    part.count_of(leaf) if means[key] else 1.0,
                )
                if isinstance(count, torch.Tensor):
                    count = count.to(flat.device, non_blocking=True)
                    counts[number].add_(count)
                    place.add_((value * count).masked_fill_(count == 0, 0))  # an empty mean is NaN
                elif count:
                    place.add_(value, alpha=count)
        if self._workers.size > 1:
            self._workers.record_device_call(Call(Op.LOSS))
            self._workers.transport.all_reduce(flat)()
        totals: dict[Key, tuple[torch.Tensor, Scalar]] = {}
        for number, (key, place) in enumerate(zip(sums, places, strict=True)):
            known = [one.size for one in columns[key] if one.size is not None]
            count = counts[number] + sum(c for c in known if c > 0) if ON_DEVICE in known else sum(known)
            totals[key] = (
                place.view(sums[key].shape) if len(place) else flat.new_zeros(sums[key].shape),
                count,
            )
        return totals

    def _check_in_step(self, places: Sequence[Place]) -> None:
        first = places[0]
        steered_at = next(filter(None, (place.steered_at for place in places)), None)
        reason = (
            f". {steered_at} reads a value of one worker's share, which may have steered them apart"
            if steered_at
            else ""
        )
        if any(place[:2] != first[:2] for place in places):
            error = out_of_step(all(place.turn == first.turn for place in places))
            raise self._workers.fail(MismatchError(f"{error}{reason}"))
        if any(place.rates != first.rates for place in places):
            raise self._workers.fail(
                MismatchError(
                    f"the workers' learning rates differ{reason}; decide on a value that all have, such as "
                    "the loss after backward, run.mean or run.sum"
                )
            )


def _need_only_weights(real: list[Report], steered_at: str | None) -> bool:
    if any(report.constants is None for report in real) or len({report.constants for report in real}) > 1:
        return False
    return steered_at is None or len({report.outline for report in real}) == 1


def _choose_reference(real: list[Report], steered_at: str | None) -> Report:
    """Choose the part whose formula is the global batch's. Others may lack terms that have no items."""
    reference = max(real, key=lambda report: sum(not one.is_shared for one in report.sums.values()))
    wanted = {key for key, one in reference.sums.items() if not one.is_shared}
    for report in real:
        is_aligned = _is_aligned(report, reference)
        if report.outline == reference.outline and is_aligned:
            continue
        present = {key for key, one in report.sums.items() if not one.is_shared}
        lacking = [
            key
            for key in wanted - present
            if not (key[1] or any(key in other.sums and other.sums[key].may_lack for other in real))
        ]
        is_shorter = (
            present < wanted and (report.has_found_none or not lacking) and not report.has_read_a_result
        )
        if not (is_shorter and is_aligned):
            named = sorted(name for name, _ in (present ^ wanted) or wanted or reference.sums)[0]
            cause = f", after {steered_at} has read a value of one worker's share" if steered_at else ""
            raise AbreastError(
                f"the workers' losses are differently built, as in {named}{cause}. {_SAME_TERMS}"
            )
    return reference


def _is_aligned(report: Report, reference: Report) -> bool:
    """Say whether equal keys name the same term. They may not once an `if` has left one of a line's out."""
    for (name, number), own in report.sums.items():
        if own.is_shared or (other := reference.sums.get((name, number))) is None:
            continue
        is_comparable = (name, 1) in reference.sums or own.choices[1] == other.choices[1]
        if is_comparable and own.choices[0] != other.choices[0]:
            return False
    return True


def _check_columns(columns: dict[Key, list[Sum]]) -> None:
    for (name, _), column in columns.items():
        if len({one.shape for one in column}) > 1 or len({one.other_axes for one in column} - {None}) > 1:
            raise AbreastError(claims.padded(name))
        numbers = [
            one.value
            for one in column
            if one.is_shared and not one.has_graph and isinstance(one.value, (int, float))
        ]
        if numbers and not math.isclose(min(numbers), max(numbers), rel_tol=1e-4):
            raise AbreastError(
                f"{name} differs among the workers, and was not computed from their batches in torch; if it "
                "is a count, take its total with run.sum. To use each worker's own, put the line inside "
                "`with run.per_worker():`"
            )


def _stays_local(one: Sum) -> bool:
    return one.is_shared and math.prod(one.shape) != 1


def _add_up(column: list[Sum], is_mean: bool, like: Sum) -> tuple[torch.Tensor, Scalar]:
    counts = [(one.size or 0) if is_mean else 1 for one in column]
    total = sum(
        one.value * count
        for one, count in zip(column, counts, strict=True)
        if count and one.value is not None
    )
    if not isinstance(total, torch.Tensor):
        total = torch.full(like.shape, total, dtype=torch.float64, device="cpu")
    return total, sum(counts)


def _divided(slope: torch.Tensor, count: Scalar) -> torch.Tensor:
    """Divide by a count. With no items there is nothing that a slope could apply to."""
    if isinstance(count, torch.Tensor):
        return (slope / count).masked_fill_(count == 0, 0)
    return slope / count if count else torch.zeros_like(slope)
