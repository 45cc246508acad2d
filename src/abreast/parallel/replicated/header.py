"""What the workers must agree on in each reduction: total weight, and who has which gradients.

Each worker describes its gradients in a report. Reports seldom change, so everyone remembers the
others' and only changes travel. What remains is the header: a few numbers, which fit behind a bucket.
"""

import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from abreast._util.scalars import Scalar
from abreast.comm import Call, Op, WorkerGroup
from abreast.parallel.strategy import BackwardPlan
from abreast.parallel.totals import out_of_step

_MODULUS = 64  # turns and steps are compared modulo this, which keeps their squares exact in float32
_LOSS_SLOTS = 7  # in a bucket's tail; workers with one each get the sum that a message would give
_EXACT_TOTAL = 2**24  # the largest whole number up to which float32 adds without rounding


class GradientReport(NamedTuple):
    """Which gradients one worker has in a reduction. Parameters are named by index, buckets by number."""

    has_weight: bool = False
    fill_order: tuple[tuple[int, int], ...] = ()  # as in `Packing`
    dense: frozenset[int] = frozenset()
    sparse: frozenset[int] = frozenset()
    dropped: frozenset[int] = frozenset()  # reached only by backward passes of weight 0
    late: frozenset[int] = frozenset()  # more gradient came after their bucket had left
    need_bucket: frozenset[int] = frozenset()  # trainable, but in no bucket yet
    summed: bool = False
    weight_is_on_device: bool = False  # then it is not in the header, and is summed there
    is_uneven: bool = False  # whether passes have reached different parameters
    claims: frozenset[Hashable] = frozenset()


class Agreement(NamedTuple):
    """What all workers know once they have exchanged a reduction's header."""

    total_weight: Scalar
    report: GradientReport  # the union over workers
    source: int | torch.Tensor  # the first worker with real data
    loss: tuple[float, float] = (0.0, 0.0)  # as in `Reduction`

    @property
    def divisor(self) -> Scalar:
        """What the sum of weighted gradients is divided by; 0 if nothing had any weight."""
        return 1.0 if self.report.summed else self.total_weight


class Header:
    """Agrees on the header of each reduction, in a message or in the spare end of a bucket."""

    def __init__(self, group: WorkerGroup, call: Call) -> None:
        self._call = call
        self._group = group
        self._watch = group.watch
        self._stop = group.stop
        self._reports = [GradientReport()] * group.size
        self._union = GradientReport()
        self._source = 0

    def send(self, weight: float, plan: BackwardPlan, report: GradientReport) -> Agreement:
        """Exchange the header in a message of a fixed size. Reports follow only if one has changed."""
        change = None if report == self._reports[self._group.rank] else report
        active, *counts = _counts(plan)
        one_change = self._group.size + 1  # more than all active workers, so that one number can count both
        own = (weight, active + one_change * (change is not None), *plan.loss, *counts)
        total, both, loss, loss_weight, *sums = self._group.all_sum(self._call, own)
        changed, num_active = divmod(both, one_change)
        self._check_in_step([num_active, *sums])
        if changed:
            call = Call(Op.AFTER_HEADER, "report", self._call.number)
            self._update_reports(self._group.all_gather_object(call, change))
        return Agreement(total, self._union, self._source, (loss, loss_weight))

    def write(self, tail: memoryview, weight: float, plan: BackwardPlan, report: GradientReport) -> None:
        """Put the header into a bucket's tail, before the bucket is summed. `read` takes the result after."""
        self._watch.enter(self._call)
        # A sum of fractions would round otherwise here than in `send`, which a resumed run starts with.
        would_round = weight % 1 != 0 or weight * self._group.size > _EXACT_TOTAL
        needs_message = would_round or report != self._reports[self._group.rank]
        losses = [0.0] * _LOSS_SLOTS
        losses[self._group.rank % _LOSS_SLOTS], loss_weight = plan.loss
        tail[:] = array.array(
            tail.format, (weight, needs_message, self._stop.heard, loss_weight, *_counts(plan), *losses)
        )

    def read(self, tail: memoryview, weight: float, plan: BackwardPlan, report: GradientReport) -> Agreement:
        total, needs_message, stop, loss_weight, *rest = tail
        self._check_in_step(rest[:-_LOSS_SLOTS])
        if stop:
            self._stop.agreed = True
        if needs_message:
            return self.send(weight, plan, report)
        return Agreement(total, self._union, self._source, (sum(rest[-_LOSS_SLOTS:]), loss_weight))

    def _update_reports(self, changes: dict[int, GradientReport | None]) -> None:
        self._reports = reports = [changes.get(rank) or old for rank, old in enumerate(self._reports)]
        self._source = next((rank for rank, report in enumerate(reports) if report.has_weight), 0)
        self._union = GradientReport(
            fill_order=_latest_fills(reports, self._source),
            dense=frozenset().union(*(report.dense for report in reports)),
            sparse=frozenset().union(*(report.sparse for report in reports)),
            dropped=frozenset().union(*(report.dropped for report in reports)),
            late=frozenset().union(*(report.late for report in reports)),
            need_bucket=frozenset().union(*(report.need_bucket for report in reports)),
            summed=any(report.summed for report in reports),
            weight_is_on_device=any(report.weight_is_on_device for report in reports),
            is_uneven=any(report.is_uneven for report in reports)
            or len({report.dense for report in reports if report.dense}) > 1,
            claims=frozenset().union(*(report.claims for report in reports)),
        )

    def _check_in_step(self, counts: Sequence[float]) -> None:
        """Raise unless all active workers are in the same turn, and have made as many steps.

        The square of a sum of n numbers is n times the sum of their squares only if all are equal.
        """
        active, turns, turns_squared, steps, steps_squared = counts
        same_turn, same_steps = turns**2 == turns_squared * active, steps**2 == steps_squared * active
        if not (same_turn and same_steps):
            raise self._group.fail(out_of_step(same_turn))


def _latest_fills(reports: Sequence[GradientReport], source: int) -> tuple[tuple[int, int], ...]:
    """List the buckets in the order in which they filled on `source`, with any worker's most ticks."""
    ticks = dict(reports[source].fill_order)
    for number, count in (fill for report in reports for fill in report.fill_order if fill[0] in ticks):
        ticks[number] = max(ticks[number], count)
    return tuple(ticks.items())


def _counts(plan: BackwardPlan) -> tuple[int, ...]:
    if plan.turn is None:
        return 0, 0, 0, 0, 0
    turn, steps = plan.turn % _MODULUS, plan.steps % _MODULUS
    return 1, turn, turn * turn, steps, steps * steps
