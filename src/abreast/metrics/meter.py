"""A running mean over batches."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from abreast._util.scalars import Scalar, Unread, is_known_to_be
from abreast.comm import Call, Op
from abreast.errors import AbreastError
from abreast.loss import claims
from abreast.loss.parts import Part
from abreast.loss.weights import Weighing, Weight
from abreast.metrics import exact_mean
from abreast.metrics import gather as gathering
from abreast.metrics.pooling import Metrics, needs_exchange

_Call = tuple[tuple[int, ...], int]  # of `add`, named alike on all workers: its batch, and its number there


class Meter:
    """A running weighted mean, as if `run.mean` were taken over all that was added."""

    def __init__(self, metrics: Metrics) -> None:
        workers = metrics.workers
        self._metrics = metrics
        self._unread = Unread(workers.device, torch.float64) if workers.is_stream_ordered else None
        self._shape: tuple[int, ...] | None = None
        self._total: torch.Tensor | None = None
        self._weight: Scalar = 0.0
        self._claims: set[Hashable] = set()
        self._num_added = Counter[Hashable]()  # of each batch's terms
        self._formulas: dict[_Call, Part] = {}  # whose sums have yet to be exchanged

    def add(self, value: Any, weight: Weight | None = None, *, batch: object = None) -> None:
        """Add a value that is a mean over `weight` items, as in `Run.mean`. It does not communicate."""
        with self._metrics.watch.paused():
            weighing = self._metrics.weigh(value, weight, batch, "meter.add", self._unread)
            self._claims.update(weighing.claims)
            if (part := self._metrics.as_part(value, weight, batch)) is not None:
                name = max(yielded.info.name for yielded in part.root.origin.batches)
                self._num_added[name] += 1
            if needs_exchange(part):
                part.weight = weighing.weight
                self._formulas[name, self._num_added[name]] = part
            else:
                self._add(value, weighing)

    def _add(self, value: Any, weighing: Weighing) -> None:
        if is_known_to_be(weighing.weight, 0):
            return
        tensor = gathering.as_tensor(value)
        if self._shape not in (None, shape := tuple(tensor.shape)):
            raise ValueError(
                f"a meter got the shape {shape} after {self._shape}; add means over the batch, such as "
                "correct.double().mean()"
            )
        self._shape = shape
        self._pool(tensor, weighing)

    def compute(self) -> torch.Tensor:
        """Return the mean over all workers in float64, or NaN if nothing was added. Every worker calls it."""
        with self._metrics.watch.paused():
            return self._compute()

    def _compute(self) -> torch.Tensor:
        (mean, weight), workers = self._own_mean(), self._metrics.workers
        message = ((mean, weight), self._claims, list(self._formulas))
        everyone = workers.all_gather_object(Call(Op.MEAN, "of a meter"), message).values()
        claims.check({claim for _, stated, _ in everyone for claim in stated}, "meter.add")
        if any(math.isnan(other) for (_, other), _, _ in everyone):
            raise ValueError("a meter got a weight that is not valid; give the count of items, 0 or more")
        if calls := {call for *_, others in everyone for call in others}:
            self._add_formulas(sorted(calls))
            return self._compute()
        return self._metrics.weighted_mean(0.0, [part for part, *_ in everyone])

    def _add_formulas(self, calls: list[_Call]) -> None:
        """Work each batch's formula out on the global batch, and let worker 0 add it for all."""
        for name, number in calls:
            part = self._formulas.pop((name, number), None)
            if (pooled := self._metrics.pool(part, part is None and number <= self._num_added[name])) is None:
                raise AbreastError(
                    "a meter got a formula over sums that not all workers have added alike; on every worker, "
                    "add run.mean(value) in its place"
                )
            if self._metrics.workers.rank == 0:
                self._add(pooled.values[-1], Weighing(float(pooled.weight)))

    def reset(self) -> None:
        self._shape, self._total, self._weight, self._claims = None, None, 0.0, set()
        self._num_added, self._formulas = Counter(), {}

    def _pool(self, tensor: torch.Tensor, weighing: Weighing) -> None:
        own = weighing.weight
        part = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        if isinstance(own, torch.Tensor):
            own = own.double()
            part = (part.to(own.device, non_blocking=True) * own).masked_fill_(own == 0, 0)  # it may be NaN
            if weighing.unchecked is not None:
                own = own.where(own == weighing.unchecked, math.nan)  # for `compute` to find
        else:
            part = part * own
        self._total = part if self._total is None else _add(self._total, part)
        self._weight = self._weight + own

    def _own_mean(self) -> exact_mean.Part:
        weight = float(self._weight)
        return math.nan if self._total is None else (self._total / weight).tolist(), weight


class ExactMeter(Meter):
    """A meter that does not round until `compute`, and so reads every value from the device."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__(metrics)
        self._unread = None
        self._part: exact_mean.Part = (math.nan, 0.0)

    def reset(self) -> None:
        super().reset()
        self._part = (math.nan, 0.0)

    def _pool(self, tensor: torch.Tensor, weighing: Weighing) -> None:
        self._part = exact_mean.pool([self._part, (tensor.tolist(), float(weighing.weight))])

    def _own_mean(self) -> exact_mean.Part:
        return self._part


def _add(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Add two tensors, on the device if either is there."""
    device = second.device if first.is_cpu else first.device
    return first.to(device, non_blocking=True) + second.to(device, non_blocking=True)
