"""Buffers in a loop over chunks, which must not depend on which chunks a worker has had.

Every chunk starts from the buffers as they were before the loop. Afterwards, BatchNorm's running statistics
are put together as if one process had gone through the chunks in order. Other buffers keep what the first
chunk has made of them.
"""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from abreast import _torch
from abreast._util.checksums import checksums
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.device_gather import all_gather_values
from abreast.comm.replicate import broadcast_tensors
from abreast.errors import AbreastError, warn

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _SavedBuffer(NamedTuple):
    module: torch.nn.Module
    name: str
    value: torch.Tensor

    def restore(self) -> None:
        """Put the value back. A buffer with a new shape stays, since the module may rely on that shape."""
        buffer = getattr(self.module, self.name)
        if buffer is not None and buffer.shape == self.value.shape:
            buffer.data.copy_(self.value)  # a graph that is still alive may have saved it
        else:
            warn(
                f"the buffer {self.name} of a {type(self.module).__name__} has changed its shape in a chunk, "
                "so the worker's next chunk sees its new values; unless it is a mere cache, run one forward "
                "before prepare"
            )


class ChunkBuffers:
    """Resets buffers after each chunk of one loop, and combines the chunks' changes at its end."""

    def __init__(
        self,
        group: WorkerGroup,
        modules: Iterable[torch.nn.Module],
        constant: Container[tuple[int, str]] = (),
    ) -> None:
        """Save the modules' buffers. Those that are `constant` go by their module's id and their name."""
        self._group = group
        self._norms: list[torch.nn.Module] = []
        self._others: list[tuple[torch.nn.Module, str]] = []
        for module in modules:
            buffers = _torch.own_buffers(module)
            names = [name for name, buffer in buffers.items() if buffer is not None and not buffer.is_sparse]
            if isinstance(module, _torch.BatchNorm) and set(_STATISTICS) <= set(names):
                self._norms.append(module)
                names = [name for name in names if name not in _STATISTICS]
            self._others += [(module, name) for name in names if (id(module), name) not in constant]
        self._before = _save([(norm, name) for norm in self._norms for name in _STATISTICS] + self._others)
        self._first: int | None = None  # the lowest number among this worker's chunks
        self._after_first: list[_SavedBuffer] | None = None
        self._rows: dict[int, list[torch.Tensor]] = {}  # by chunk: all layers' moments, and their counts

    def end_chunk(self, number: int | None) -> None:
        """Take note of what the chunk of this number, or None for a filler, has done, and undo it."""
        if number is not None and (self._first is None or number < self._first):
            self._first, self._after_first = number, _save(self._others)
        if self._norms and number is not None:
            moments = [getattr(norm, name) for norm in self._norms for name in _STATISTICS[:2]]
            counts = [norm.get_buffer("num_batches_tracked") for norm in self._norms]
            self._rows[number] = [torch.cat(moments).detach(), torch.stack(counts)]
        for saved in self._before:
            saved.restore()

    def finish(self) -> None:
        """Set the buffers from all workers' chunks. Every worker must call it."""
        if not self._before:
            return
        own = (math.inf if self._first is None else self._first, self._rows)
        firsts, everyone = zip(*all_gather_values(self._group, Call(Op.CHUNKS), own), strict=True)
        numbered = sorted((item for other in everyone for item in other.items()), key=lambda item: item[0])
        if rows := [row for _, row in numbered]:
            moments, counts = (torch.stack(column) for column in zip(*rows, strict=True))
            for norm, own_counts in zip(self._norms, counts.unbind(1), strict=True):
                moments = _combine(norm, moments, own_counts)
        first = self._after_first or _save(self._others)
        broadcast_tensors(self._group, [saved.value for saved in first], firsts.index(min(firsts)))
        for saved in first:
            saved.restore()


class _Report(NamedTuple):
    """What one worker has seen of the buffers that are taken for constant, by their names."""

    changed: list[str]
    checksums: dict[str, int]


class ChangingBuffers:
    """Learns which buffers the Trainer's updates change, so that the others cost no copy and no message.

    The first update saves all. Later, version counters show a change, and checksums one through `.data`.
    The workers hear of it when they next exchange a `report`.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._modules: list[torch.nn.Module] | None = None  # until the first update
        self._constant: dict[str, tuple[torch.nn.Module, str]] = {}
        self._changed: set[str] = set()
        self._has_learnt = self._has_several_chunks = False
        self._num_updates = 0

    @contextlib.contextmanager
    def update(self, models: Sequence[torch.nn.Module], num_chunks: int) -> Iterator[ChunkBuffers]:
        """Follow one update's loop over chunks. Every worker calls it."""
        self._num_updates += 1
        self._has_several_chunks |= num_chunks > 1
        caches = _versions_of_caches(models) if self._num_updates == 2 else {}  # the first may fill them
        if self._modules is None:
            self._modules = self._find_buffers(models)
        sums, versions = {} if self._has_learnt else self._checksums(), self._versions()
        skipped = {(id(module), name) for module, name in self._constant.values() if self._has_learnt}
        yield (buffers := ChunkBuffers(self._group, self._modules, skipped))
        self._changed |= _differing(versions, self._versions())
        self._changed |= _differing(caches, _versions_of_caches(models) if caches else {})
        buffers.finish()
        if sums:
            self._changed |= _differing(sums, self._checksums())

    @property
    def has_news(self) -> bool:
        return bool(self._changed)

    def report(self, reads_values: bool) -> _Report:
        """Say what this worker has seen. With `reads_values`, it may wait for the device."""
        return _Report(sorted(self._changed), self._checksums() if reads_values else {})

    def hear(self, reports: Sequence[_Report]) -> None:
        """Follow the buffers that any worker has changed. All workers call it, with all reports."""
        changed: set[str] = set()
        for report in reports:
            changed.update(report.changed, _differing(reports[0].checksums, report.checksums))
        if changed and self._has_several_chunks:
            raise AbreastError(
                f"the model changes its buffer {min(changed)} in training, so each micro-batch depends on "
                "the ones before, which other workers have. Make global_batch_size one micro-batch, or "
                "change the buffer in a callback's on_step_end"
            )
        if changed and self._has_learnt:
            late = [buffer for name, buffer in self._buffers().items() if name in changed]
            broadcast_tensors(self._group, late, 0)
        for name in changed:
            self._constant.pop(name, None)
        self._changed.clear()
        self._has_learnt = self._modules is not None

    def _find_buffers(self, models: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
        """Take all buffers but BatchNorm's statistics for constant, and return the modules with any."""
        named = {
            id(module): (f"{number}:{prefix}" if number else prefix, module)
            for number, model in enumerate(models)
            for prefix, module in model.named_modules()
            if _torch.own_buffers(module)
        }
        self._constant = {
            f"{prefix}.{name}": (module, name)
            for prefix, module in named.values()
            for name in _torch.own_buffers(module)
            if not (isinstance(module, _torch.BatchNorm) and name in _STATISTICS)
        }
        return [module for _, module in named.values()]

    def _buffers(self) -> dict[str, torch.Tensor]:
        buffers = {name: getattr(*place) for name, place in self._constant.items()}
        return {
            name: buffer for name, buffer in buffers.items() if buffer is not None and not buffer.is_sparse
        }

    def _versions(self) -> dict[str, tuple[int, int]]:
        return {name: (id(buffer), _torch.version(buffer)) for name, buffer in self._buffers().items()}

    def _checksums(self) -> dict[str, int]:
        buffers = self._buffers()
        return dict(zip(buffers, checksums(buffers.values()).tolist(), strict=True))


def _versions_of_caches(models: Iterable[torch.nn.Module]) -> dict[str, int]:
    """Read the version counters of the buffers that are not persistent, and so are never combined."""
    return {
        f"{prefix}.{name}": _torch.version(buffer)
        for model in models
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in _torch.own_buffers(module)
    }


def _differing(first: Mapping[str, object], second: Mapping[str, object]) -> set[str]:
    return {name for name, _ in first.items() ^ second.items()}


def _save(buffers: list[tuple[torch.nn.Module, str]]) -> list[_SavedBuffer]:
    return [_SavedBuffer(module, name, module.get_buffer(name).detach().clone()) for module, name in buffers]


def _combine(norm: torch.nn.Module, moments: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Set one layer's running statistics from `moments`, and return the columns of the later layers.

    `moments` has a row for each chunk, and its first columns are this layer's.

    Each chunk has moved the statistics from the same start. In one process, the later chunks' updates
    would have shrunk that move. Where a subclass does not count its calls, that is unknown, and the first
    chunk's move alone is kept.
    """
    *buffers, tracked = (norm.get_buffer(name).data for name in _STATISTICS)
    moments = moments.to(torch.promote_types(moments.dtype, torch.float32))
    calls = counts - tracked
    tracked += calls.sum()
    if isinstance(momentum := norm.momentum, (int, float)):
        later_calls = calls.sum() - calls.cumsum(0)
        remaining = (1 - momentum) ** later_calls.to(moments.dtype)
    else:  # a plain average over all calls
        remaining = counts.to(moments.dtype) / tracked.clamp(min=1)
    is_first = torch.arange(len(calls), device=calls.device) == 0
    remaining = torch.where(calls.any(), remaining, is_first)
    for buffer in buffers:
        after, moments = moments[:, : len(buffer)], moments[:, len(buffer) :]
        buffer += (remaining[:, None] * (after - buffer)).sum(0)
    return moments
