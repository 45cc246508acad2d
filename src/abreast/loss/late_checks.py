"""Checks on values that lie on the device. They come some steps late, so that the host never waits."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import torch

from abreast._util.scalars import Readback
from abreast.loss.weights import Weighing, as_number
from abreast.parallel.strategy import Objection

LAG = 4  # reductions, by which a host seldom runs ahead of its device


class _Pending(NamedTuple):
    due: int  # the number of a reduction
    value: Readback
    message: str | None  # for a value that is false; None if it is a weight


class LateChecks:
    """Reads the weights and conditions of earlier losses from the device, once they have arrived."""

    def __init__(self, may_wait: bool) -> None:
        self._may_wait = may_wait  # whether values are on the host, where reading them costs nothing
        self._reductions = 0
        self._error: str | None = None
        self._pending: deque[_Pending] = deque()

    def add(self, weighing: Weighing) -> None:
        """Take a loss's checks. The conditions of the first update are checked at once."""
        if weighing.unchecked is not None:
            self._pending.append(_Pending(self._reductions + LAG, Readback(weighing.unchecked), None))
        for condition, message in weighing.conditions:
            if self._may_wait or not self._reductions:
                self._error = self._error or (None if condition else message)
            else:
                self._pending.append(
                    _Pending(self._reductions + LAG, Readback(torch.as_tensor(condition)), message)
                )

    def after_reduction(self) -> None:
        self._reductions += 1

    def claims_due(self) -> list[Hashable]:
        """Return the objection, if any, to the reduction `LAG` before this one."""
        while self._pending and self._pending[0].due <= self._reductions:
            entry = self._pending.popleft()
            self._error = self._error or _find_error(entry)
        return [] if self._error is None else [Objection(self._error)]

    def forget_reported(self, stated: frozenset[Hashable]) -> None:
        """Forget an objection once a reduction has carried it. Until then the loop may drop its window."""
        if self._error is not None and Objection(self._error) in stated:
            self._error = None

    def check_now(self) -> None:
        """Wait for the device, and raise if any check that is still to come fails."""
        errors = [self._error, *map(_find_error, self._pending)]
        self._error, self._pending = None, deque()
        if error := next(filter(None, errors), None):
            raise ValueError(error)


def _find_error(entry: _Pending) -> str | None:
    if entry.message is not None:
        return None if entry.value.tolist() else entry.message
    try:
        as_number(entry.value.tolist())
    except ValueError as error:
        return f"an earlier backward pass was counted with weight 0, since {error}"
    return None
