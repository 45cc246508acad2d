"""How the BatchNorm layers of a run's workers exchange their rows of statistics."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from abreast._util.scalars import Scalar
from abreast.comm import Call, Op, WorkerGroup

# The count of a worker with no values. CUDA's kernel divides by the counts so far, which must not be 0.
NO_COUNT = 1e-30


class BatchFacts(Protocol):
    def is_filler(self, x: torch.Tensor) -> bool:
        """Whether a layer's input comes from a filler, whose rows must stay out of the statistics."""

    def has_share(self) -> bool:
        """Whether the running forward is on a prepared loader's batch, and so runs on all workers."""

    def run_layer(self, x: torch.Tensor, normalize: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run a layer's arithmetic, in which samples meet as they would in one process."""


class BackwardFacts(Protocol):
    def backward_factor(self) -> Scalar:
        """Return the factor that turns the running pass's gradients into weight · ∇loss."""


class StatisticsExchange:
    """Exchanges statistics between the workers, for all synchronised BatchNorm layers of a run."""

    def __init__(self, group: WorkerGroup, batches: BatchFacts, backward: BackwardFacts) -> None:
        self.is_filler, self.run_layer, self._has_share = (
            batches.is_filler,
            batches.run_layer,
            batches.has_share,
        )
        self.backward_factor = backward.backward_factor
        self.is_local = False  # whether layers go by their own input alone for now
        self._group = group
        self._transport = group.transport

    def has_share(self) -> bool:
        return not torch.compiler.is_compiling() and self._has_share()

    def gather(self, name: str, pieces: list[torch.Tensor], precedes_backward: bool) -> torch.Tensor:
        """Stack all workers' rows, each of its means, its inverse deviations and its count."""
        group, call = self._group, Call(Op.BATCH_NORM, name)
        if not group.is_stream_ordered:
            return torch.stack(list(group.all_gather_object(call, torch.cat(pieces)).values()))
        rows = pieces[0].new_empty(group.size, sum(map(len, pieces)))
        self._announce(call, torch.cat(pieces, out=rows[group.rank]), precedes_backward)
        self._transport.all_gather(rows.view(-1), [rows.shape[1]] * group.size)()
        return rows

    def sum(self, name: str, row: torch.Tensor) -> torch.Tensor:
        """Sum a row of gradients over the workers, which may overwrite it."""
        group, call = self._group, Call(Op.BATCH_NORM_BACKWARD, name)
        if not group.is_stream_ordered:
            return torch.stack(list(group.all_gather_object(call, row).values())).sum(0)
        self._announce(call, row, precedes_backward=True)
        self._transport.all_reduce(row)()
        group.after_layer_exchange()
        return row

    def shadow(self, call: Call, values: Mapping[int, Any]) -> None:
        if call.op not in (Op.BATCH_NORM, Op.BATCH_NORM_BACKWARD) or not self._group.is_stream_ordered:
            return
        length, dtype = values[min(values)]
        zeros = torch.zeros(length, dtype=getattr(torch, dtype), device=self._group.device)
        self._transport.mark_used_in_backward()
        if call.op is Op.BATCH_NORM:
            self._transport.all_gather_stacked(torch.cat(empty_row(zeros[: length // 2])))
        else:
            self._transport.all_reduce(zeros)()

    def _announce(self, call: Call, row: torch.Tensor, precedes_backward: bool) -> None:
        if self._group.inside_join or not precedes_backward:
            layout = (len(row), str(row.dtype).removeprefix("torch."))
            self._group.all_gather_object(call, layout, usually_equal=True)
        else:
            self._group.record_device_call(call)  # the reduction's header will follow
        self._transport.mark_used_in_backward()


def empty_row(zeros: torch.Tensor) -> list[torch.Tensor]:
    """Make the pieces of the row of a worker that has no values, from a zero for each channel."""
    return [zeros, zeros + 1, zeros.new_full((1,), NO_COUNT)]
