"""Reporting the first loss or gradient that is not finite, with the samples behind it.

Each worker looks at its own, before the sum has spread a NaN to all. Values on a device are read some
reductions late, so that the host never waits for them.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from abreast import _torch
from abreast._util.progress import Progress
from abreast._util.scalars import Readback, Scalar, is_known_to_be
from abreast.comm import WorkerGroup
from abreast.data.batch_info import BatchInfo
from abreast.errors import say
from abreast.loss.late_checks import LAG
from abreast.loss.weights import Weighing
from abreast.step.observers import Observer

_MAX_INDICES = 1024  # in one message


class _Backward(NamedTuple):
    weighing: Weighing
    has_loss: bool
    indices: Sequence[object] | None
    turn: int | None


class _Reduction(NamedTuple):
    """The backward passes up to one reduction. `values` has their losses, and then sums of gradients."""

    update: int
    passes: list[_Backward]
    values: Readback | list[float]


class NotFinite(Observer):
    def __init__(self, workers: WorkerGroup, progress: Progress, looks_at_gradients: bool) -> None:
        self.looks_at_gradients = looks_at_gradients  # scaled ones overflow now and then by design
        self.indices: Sequence[object] | None = None  # of the running batch, if a library loads that itself
        self._workers = workers
        self._progress = progress
        self._is_over = False
        self._passes: list[_Backward] = []
        self._losses: list[Scalar] = []
        self._sums: list[Scalar] = []
        self._pending: deque[_Reduction] = deque()

    def on_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        if self._is_over or is_known_to_be(weighing.weight, 0):
            return
        indices, turn = (self.indices, None) if info is None else (info.indices, info.turn)
        self._passes.append(_Backward(weighing, loss is not None, indices, turn))
        if loss is None:
            return
        own = loss.detach().reshape(())
        if isinstance(weighing.weight, torch.Tensor):  # a mean over no items is NaN, and counts for nothing
            self._losses.append(own.masked_fill(weighing.weight == 0, 0))
        else:
            self._losses.append(own.clone() if self._workers.is_stream_ordered else own.item())

    def look_at(self, gradients: Iterable[torch.Tensor]) -> None:
        """Take gradients that are still this worker's own."""
        if not (self._passes and self.looks_at_gradients):
            return
        dense = [own.coalesce().values() if own.is_sparse else own for own in gradients]
        if not self._workers.is_stream_ordered:
            self._sums += [abs(_sum(own).item()) for own in dense]
        elif len(dense) > 1:
            self._sums += _torch.foreach_largest([own for own in dense if own.numel()])
        else:
            self._sums += [_sum(own).real for own in dense]

    def end_reduction(self) -> None:
        numbers, passes = [*self._losses, *self._sums], self._passes
        self._losses, self._sums, self._passes = [], [], []
        if not self._workers.is_stream_ordered:
            self._judge(_Reduction(self._progress.updates + 1, passes, numbers))  # type: ignore[arg-type]
        elif on_device := [own for own in numbers if isinstance(own, torch.Tensor)]:
            values = torch.stack([own.to(self._workers.device, non_blocking=True) for own in on_device])
            self._pending.append(_Reduction(self._progress.updates + 1, passes, Readback(values)))
        while len(self._pending) > LAG:
            self._judge(self._pending.popleft())

    def catch_up(self) -> None:
        """Judge what is still on its way from the device, as the run closes."""
        while self._pending:
            self._judge(self._pending.popleft())

    def _judge(self, reduction: _Reduction) -> None:
        values = reduction.values if isinstance(reduction.values, list) else reduction.values.tolist()
        if self._is_over or all(map(math.isfinite, values)):
            return
        numbers = iter(values)
        losses = [(own, next(numbers) if own.has_loss else 0.0) for own in reduction.passes]
        has_bad_gradient = not all(map(math.isfinite, numbers))
        # A worker's own value of a formula may rightly be 0 / 0, and its slopes may hold another's NaN.
        bad = [own for own, loss in losses if not math.isfinite(loss)]
        if bad and (has_bad_gradient or not bad[0].weighing.seeds):
            self._report(reduction.update, "the loss", bad[:1])
        elif has_bad_gradient:
            counted = [own for own in reduction.passes if own.weighing.weight]
            if counted and all(seed.isfinite().all() for own in counted for _, seed in own.weighing.seeds):
                self._report(reduction.update, "a gradient", counted)

    def _report(self, update: int, what: str, passes: list[_Backward]) -> None:
        self._is_over, store = True, self._workers.store
        if store.client is not None:  # from the next update on, all workers have it
            first = store.client.compare_set(f"{store.name}/not finite", "", str(update))
            if int(first) < update:
                return
        message = f"in update {update}, {what} of worker {self._workers.rank} is not finite"
        indices = list(dict.fromkeys(repr(index) for own in passes for index in own.indices or ()))
        if indices:
            more = f" and {len(indices) - _MAX_INDICES} more" if len(indices) > _MAX_INDICES else ""
            message += f". Its samples have the indices [{', '.join(indices[:_MAX_INDICES])}]{more}"
        elif passes[0].turn is not None:
            message += f". Its samples are of batch {passes[0].turn} of this pass"
        say(f"{message}. Later ones are not reported")


def _sum(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
