"""What the workers must agree on in each reduction: total weight, and who has which gradients.

Each worker describes its gradients in a `Report`. Reports seldom change, so everyone remembers the
others' and only changes travel. What remains is the header: a few numbers, which fit behind a bucket.
"""

import array
from typing import NamedTuple

from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import AbreastError, MismatchError

_TURNS = 64  # turns are compared modulo this, which keeps their squares exact in float32


class Report(NamedTuple):
    """Parameters are named by index, buckets by number."""

    has_weight: bool = False
    fill_order: tuple[int, ...] = ()
    dense: frozenset[int] = frozenset()
    sparse: frozenset[int] = frozenset()
    dropped: frozenset[int] = frozenset()  # reached only by backward passes of weight 0
    late: frozenset[int] = frozenset()  # more gradient came after their bucket had left
    need_bucket: frozenset[int] = frozenset()  # trainable, but in no bucket yet


class Agreement(NamedTuple):
    total_weight: float
    report: Report  # the union over workers
    source: int  # the first worker with real data


class Header:
    """`model` numbers the reducer, where several share a group."""

    def __init__(self, group: WorkerGroup, model: int | None) -> None:
        self.call = Call(Op.HEADER, number=model)
        self._group = group
        self._reports = [Report()] * group.size
        self._union = Report()
        self._source = 0

    def send(self, weight: float, turn: int | None, report: Report) -> Agreement:
        """Agree through a message of its own."""
        change = None if report == self._reports[self._group.rank] else report
        everyone = self._group.all_gather_with_joined(self.call, (weight, turn, change))
        if len({turn for _, turn, _ in everyone.values() if turn is not None}) > 1:
            raise self._out_of_turn()
        total = sum(weight for weight, _, _ in everyone.values())
        changes = {rank: change for rank, (_, _, change) in everyone.items() if change is not None}
        return self._agree(total, changes)

    def write(self, tail: memoryview, weight: float, turn: int, report: Report) -> None:
        """Agree through the tail of a bucket: write before it is summed, and `read` after."""
        self._group.watch.enter(self.call)
        changed = report != self._reports[self._group.rank]
        turn %= _TURNS
        tail[:5] = array.array(tail.format, (weight, changed, self._group.stop.heard, turn, turn * turn))

    def read(self, tail: memoryview, report: Report) -> Agreement:
        total, changed, stop, turns, squares = tail[:5]
        if turns * turns != squares * self._group.size:  # equal only if all turns are
            raise self._out_of_turn()
        if stop:
            self._group.stop.agreed = True
        if not changed:
            return self._agree(total, {})
        call = Call(Op.AFTER_HEADER, "report", self.call.number)
        return self._agree(total, self._group.all_gather_object(call, report))

    def _agree(self, total: float, changes: dict[int, Report]) -> Agreement:
        if changes:
            self._reports = reports = [changes.get(rank, old) for rank, old in enumerate(self._reports)]
            self._source = next((rank for rank, report in enumerate(reports) if report.has_weight), 0)
            self._union = Report(
                fill_order=reports[self._source].fill_order,
                dense=frozenset().union(*(report.dense for report in reports)),
                sparse=frozenset().union(*(report.sparse for report in reports)),
                dropped=frozenset().union(*(report.dropped for report in reports)),
                late=frozenset().union(*(report.late for report in reports)),
                need_bucket=frozenset().union(*(report.need_bucket for report in reports)),
            )
        return Agreement(total, self._union, self._source)

    def _out_of_turn(self) -> AbreastError:
        return self._group.watch.fail(
            MismatchError(
                "the workers ran backward in different turns of the loop, so one of them skipped it; "
                "to skip a batch on one worker, call run.backward(loss, weight=0)"
            )
        )
