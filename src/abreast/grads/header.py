"""What the workers must agree on in each reduction: total weight, and who has which gradients.

Each worker describes its gradients in a `Report`. Reports seldom change, so everyone remembers the
others' and only changes travel. What remains is a few numbers, which can ride in a bucket.
"""

import array
from dataclasses import dataclass
from typing import NamedTuple

from abreast.comm.team import Team
from abreast.errors import MismatchError

CALL = "backward"
_TURNS = 64  # turns are compared modulo this, which keeps their squares exact in float32


class Report(NamedTuple):
    """Parameters are named by index, buckets by number."""

    has_weight: bool = False
    ready: tuple[int, ...] = ()  # the order in which buckets filled
    dense: frozenset[int] = frozenset()
    sparse: frozenset[int] = frozenset()
    dropped: frozenset[int] = frozenset()  # reached only by backward passes of weight 0
    late: frozenset[int] = frozenset()  # more gradient came after their bucket had left
    homeless: frozenset[int] = frozenset()  # trainable, but in no bucket yet


@dataclass
class Agreement:
    total: float
    report: Report  # the union over workers
    source: int  # the first worker with real data


class Header:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._reports = [Report()] * team.size
        self._union = Agreement(0, Report(), 0)

    def send(self, weight: float, turn: int | None, report: Report) -> Agreement:
        """Agree through a message of its own."""
        news = None if report == self._reports[self._team.rank] else report
        replies = self._team.summon(CALL, (weight, turn, news))
        turns = {turn for _, turn, _ in replies.values() if turn is not None}
        if len(turns) > 1:
            raise self._out_of_turn()
        return self._agree(
            sum(weight for weight, _, _ in replies.values()),
            {rank: news for rank, (_, _, news) in replies.items() if news is not None},
        )

    def write(self, tail: memoryview, weight: float, turn: int, report: Report) -> None:
        """Agree through the tail of a bucket: write before it is summed, and `read` after."""
        self._team.watchdog.enter(self._team.named(CALL))
        changed = report != self._reports[self._team.rank]
        turn %= _TURNS
        tail[:5] = array.array(tail.format, (weight, changed, self._team.stop.heard, turn, turn * turn))

    def read(self, tail: memoryview, report: Report) -> Agreement:
        total, changed, stop, turns, squares = tail[:5]
        if turns * turns != squares * self._team.size:
            raise self._out_of_turn()
        if stop:
            self._team.stop.agreed = True
        return self._agree(total, self._team.exchange("backward (report)", report) if changed else {})

    def _agree(self, total: float, news: dict[int, Report]) -> Agreement:
        if news:
            self._reports = reports = [news.get(rank, old) for rank, old in enumerate(self._reports)]
            source = next((rank for rank, report in enumerate(reports) if report.has_weight), 0)
            union = Report(
                dense=frozenset().union(*(report.dense for report in reports)),
                sparse=frozenset().union(*(report.sparse for report in reports)),
                dropped=frozenset().union(*(report.dropped for report in reports)),
                late=frozenset().union(*(report.late for report in reports)),
                homeless=frozenset().union(*(report.homeless for report in reports)),
                ready=reports[source].ready,
            )
            self._union = Agreement(total, union, source)
        self._union.total = total
        return self._union

    def _out_of_turn(self) -> Exception:
        return self._team.watchdog.fail(
            MismatchError(
                "the workers ran backward in different turns of the loop, so one of them skipped it; "
                "to skip a batch on one worker, call run.backward(loss, weight=0)"
            )
        )
