"""`mean`, `gather` and `meter`: values that were computed from a batch, put together over the workers."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from abreast.comm import Call, Op
from abreast.comm.topology import Topology
from abreast.data import gather as gathering
from abreast.data.gather import Rows
from abreast.errors import AbreastError
from abreast.step import claims, weights
from abreast.step.batches import Attribution, Batches
from abreast.step.fillers import Fillers
from abreast.step.loops import Loops
from abreast.step.ticket_book import Issued
from abreast.step.weights import Weighing, Weight


class _Contribution(NamedTuple):
    """One worker's part of a mean."""

    value: object
    weight: float
    stated: frozenset[claims.Claim]
    is_from_batch: bool  # whether anything speaks for that
    is_cancelled: bool  # whether a filler has taken away a weight that was given


class Metrics:
    def __init__(self, topology: Topology, batches: Batches, loops: Loops, fillers: Fillers) -> None:
        self.workers = topology.workers
        self._topology = topology
        self._batches = batches
        self._loops = loops
        self._fillers = fillers
        self._losses: deque[tuple[torch.Tensor, Attribution, Weighing]] = deque(maxlen=4)  # the latest

    def note_backward(self, loss: torch.Tensor, attribution: Attribution, weighing: Weighing) -> None:
        """Its graph is about to be freed, but the loop may yet ask for its mean."""
        self._losses.append((loss.detach(), attribution, weighing))

    def weigh(self, value: object, weight: Weight | None, batch: object) -> tuple[Attribution, Weighing]:
        loss = self._find_loss(value) if batch is None else None
        if loss is not None and weight is None and not loss[1].summed:
            attribution, weighing = loss
        else:
            attribution = loss[0] if loss else self._attribute(value, batch)
            graph = (
                value if isinstance(value, torch.Tensor) and _has_unused_graph(value) and not loss else None
            )
            weighing = weights.weigh(graph, attribution, weight)
            if weighing.summed:
                weighing = weights.weigh(None, attribution, weight)
        self._note(attribution)
        stated = frozenset(claim for claim in weighing.claims if claim.topic is claims.Topic.BATCH)
        return attribution, weighing._replace(claims=stated)

    def mean(self, value: Any, weight: Weight | None, batch: object) -> torch.Tensor:
        # A weight of the user's own may count the items of other data, which a filler must not cancel.
        is_from_batch = batch is not None or self._batches.last_was_evaluation or bool(self._find_loss(value))
        attribution, weighing = self.weigh(value, weight, batch)
        is_from_batch = is_from_batch or bool(attribution.known) or self._counts_items_of(attribution, weight)
        is_cancelled = bool(weighing.own and not weighing.weight) and _is_finite(value)
        self._fillers.warn_of_ended()

        own = _Contribution(
            gathering.to_plain(value), weighing.weight, weighing.claims, is_from_batch, is_cancelled
        )
        everyone = self.workers.all_gather_object(Call(Op.MEAN), own).values()
        claims.check({claim for other in everyone for claim in other.stated}, "mean")
        if any(other.is_cancelled for other in everyone) and not all(
            other.is_from_batch for other in everyone
        ):
            raise AbreastError(
                "mean cannot tell whether its value comes from the current batch, in which a worker has a "
                "filler; pass batch=, with that batch, or batch=() if it comes from other data"
            )
        parts = [(other.value, other.weight) for other in everyone]
        return gathering.weighted_mean(value, parts, self.workers.device)

    def gather(self, value: object, batch: object) -> Any:
        attribution, finished = self._attribute(value, batch), self._loops.finished
        readings = [_readings_of(attribution.candidates)]
        whole_pass = None if finished is None else (finished.source.number, finished.number)
        if batch is None and not any(issued.origin.active for issued in attribution.known):
            readings.append(_readings_of(self._batches.recent()))
            if finished is not None:
                comes_first = not attribution.candidates or (
                    self._loops.just_finished and not attribution.known
                )
                readings.insert(0 if comes_first else 1, {whole_pass: Rows.of_pass(finished)})
        result, chosen = gathering.gather(value, self._topology, readings, claims.unknown_batch("gather"))
        self._note(attribution)
        if not gathering.has_rows(value):  # it was added up by hand
            self._fillers.warn_of_ended()
        elif finished is not None and chosen == whole_pass:
            self._fillers.note_seen(finished)
        return result

    def _attribute(self, value: object, batch: object) -> Attribution:
        if batch is not None:
            return self._batches.given(batch)
        loss = self._find_loss(value)
        return self._batches.of_value(value) if loss is None else loss[0]

    def _note(self, attribution: Attribution) -> None:
        self._batches.note_metric(attribution.known)
        for issued in attribution.candidates:
            self._fillers.note_seen(issued.origin)

    def _find_loss(self, value: object) -> tuple[Attribution, Weighing] | None:
        """The value may be a loss itself, or its `item()`."""
        for loss, attribution, weighing in reversed(self._losses):
            if isinstance(value, torch.Tensor):
                if value.numel() == 1 and value.device == loss.device and value.data_ptr() == loss.data_ptr():
                    return attribution, weighing
            elif isinstance(value, float):
                own = loss.item()
                if value == own or (math.isnan(value) and math.isnan(own) and loss is self._losses[-1][0]):
                    return attribution, weighing
        return None

    def _counts_items_of(self, attribution: Attribution, weight: Weight | None) -> bool:
        if weight is None or isinstance(weight, torch.Tensor):  # such as mask.sum()
            return True
        counts = {weighing.own for _, _, weighing in self._losses}
        for issued in attribution.candidates:
            counts.add(issued.ticket.length)
            for shape in issued.shapes:
                counts.update(itertools.accumulate(shape, operator.mul))
        return weights.as_number(weight) in counts or not weights.as_number(weight)


class Meter:
    """A running weighted mean, as if `run.mean` were taken over all that was added."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._total: torch.Tensor | None = None
        self._weight = 0.0
        self._claims: set[claims.Claim] = set()

    def add(self, value: Any, weight: Weight | None = None, *, batch: object = None) -> None:
        """`value` is a mean over `weight` items, as in `Run.mean`. It does not communicate."""
        _, weighing = self._metrics.weigh(value, weight, batch)
        self._claims.update(weighing.claims)
        if not weighing.weight:
            return
        tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
        if self._total is not None and tensor.shape != self._total.shape:
            raise ValueError(
                f"a meter got the shape {tuple(tensor.shape)} after {tuple(self._total.shape)}; add means "
                "over the batch, such as correct.double().mean()"
            )
        part = tensor.to(torch.promote_types(tensor.dtype, torch.float64)) * weighing.weight
        self._total = part if self._total is None else self._total.to(part.device) + part
        self._weight += weighing.weight

    def compute(self) -> torch.Tensor:
        """The mean over all workers, in float64; NaN if nothing was added. Every worker must call it."""
        mean = math.nan if self._total is None else (self._total / self._weight).tolist()
        workers = self._metrics.workers
        everyone = workers.all_gather_object(Call(Op.MEAN, "of a meter"), (mean, self._weight, self._claims))
        claims.check({claim for _, _, stated in everyone.values() for claim in stated}, "meter.add")
        return gathering.weighted_mean(0.0, [other[:2] for other in everyone.values()], workers.device)

    def reset(self) -> None:
        self._total, self._weight, self._claims = None, 0.0, set()


def _readings_of(batches: Iterable[Issued]) -> dict[Hashable, Rows]:
    return {issued.ticket.name: Rows.of_batch(issued.ticket) for issued in batches}


def _has_unused_graph(value: torch.Tensor) -> bool:
    return value.numel() == 1 and value.grad_fn is not None


def _is_finite(value: Any) -> bool:
    return bool(torch.as_tensor(value).isfinite().all())
