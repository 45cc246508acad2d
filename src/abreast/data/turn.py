"""Loaded data, with what the loop needs to know about it."""

import copy
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from abreast import _torch
from abreast._util.nested import children, copy_containers, leaves, rebuild, tensors_in
from abreast.data.device_copy import DeviceCopy
from abreast.data.plan import Chunk, Piece
from abreast.errors import AbreastError

NO_PLACE, UNKNOWN = -1, -2  # in the global batch: of a filler's row, and of a real one that was not followed


@dataclass(slots=True)
class Batch:
    """One collated batch or micro-batch, with the count of its real samples."""

    data: Any
    size: int  # its samples, padding included
    num_real: int  # these come first
    filler: bool = False
    chunk: Chunk | None = None
    places: list[int] | None = None  # as in `Piece`; a collate function that drops samples makes them UNKNOWN
    work: float = 0.0
    indices: tuple[Any, ...] | None = None  # of its real samples, in a data set that has indices
    device_copy: DeviceCopy | None = None  # of its data, once that has been started

    @property
    def weight(self) -> int:
        return 0 if self.filler else self.size

    @property
    def tokens(self) -> int:
        return count_tokens(self.data) * self.num_real // max(self.size, 1)

    @property
    def number(self) -> int | None:
        """This batch's position among the global batch's chunks; None for a filler or outside chunks."""
        return None if self.filler or self.chunk is None else self.chunk.number

    @property
    def row_places(self) -> list[int]:
        """Each row's place in the global batch, or `NO_PLACE`."""
        places = self.places or []
        return places + [NO_PLACE] * (self.size - len(places))

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned memory. A DataLoader calls this."""
        return replace(self, data=_torch.pin_memory(self.data), device_copy=None)

    def start_copy(self, device: torch.device) -> DeviceCopy:
        self.device_copy = self.device_copy or DeviceCopy(self.data, device)
        return self.device_copy

    def on_device(self, device: torch.device) -> Any:
        """Return the data on the device. No reference is kept, so its memory is freed with the loop's."""
        started, self.device_copy = self.start_copy(device), None
        return started.finish()

    def kept(self) -> "Batch":
        return replace(self, data=copy_containers(self.data), device_copy=None)

    def repeated(self, filler: bool) -> "Batch":
        places = None if self.places is None else list[int]()
        return Batch(
            copy.deepcopy(self.data), self.size, 0, filler, self.chunk, places, self.work, self.indices and ()
        )


@dataclass(slots=True)
class Turn:
    """This worker's batches for one run of the loop's body."""

    batches: list[Batch]  # micro-batches; none if this worker sits the turn out
    position: int
    smallest: int  # of the workers' shares, as far as this worker knows
    largest: int
    most_batches: int = 0  # of any worker, if it was dealt in pieces; this one may need fillers up to that
    dealt_at: int = (
        0  # its position as whoever has dealt it counts; a stream's loader workers count their own
    )
    batch_size: int = 0  # as in `BatchInfo`
    mark: int = 0  # of what must be the same on all workers: a stream's first samples, and how it was dealt

    def pin_memory(self) -> "Turn":
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


def mark_of(samples: Any) -> int:
    """Take a checksum of raw samples. It sees little of floats, which machines may round differently."""
    seen = []
    for leaf in leaves(samples):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = leaf.astype(np.float64).sum()
        elif isinstance(leaf, torch.Tensor) and not leaf.is_complex():
            leaf = leaf.detach().cpu().double().sum().item()
        if isinstance(leaf, (float, np.floating)):
            seen.append(f"{leaf:.0f}" if float(leaf).is_integer() else f"{leaf:.3g}")
        elif isinstance(leaf, (int, np.integer, str, bytes)):
            seen.append(repr(leaf))
    return zlib.crc32(",".join(seen).encode(errors="replace"))


def cut_ready_made(data: Any, piece: Piece, micro: int | None) -> list[Batch]:
    """Cut a batch that the data set has made itself into micro-batches."""
    size = count_samples(data)
    step = micro or max(size, 1)
    batches = []
    for start in range(0, max(size, 1), step):
        part = data if size <= step else take_rows(data, size, slice(start, start + step))
        rows = min(step, size - start)
        batches.append(Batch(part, rows, rows * piece.num_real, piece.filler))
    return batches


def count_samples(batch: Any) -> int:
    """Count the samples of a ready-made batch: the length of its first array, or else of its first list."""
    for leaf in leaves(batch):
        if isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.ndim:
            return len(leaf)
    if isinstance(batch, list):
        return len(batch)
    lists = [item for item in (children(batch) or {}).values() if isinstance(item, (list, tuple))]
    return len(lists[0]) if lists else len(batch) if isinstance(batch, tuple) else 1


def count_tokens(batch: Any) -> int:
    """Count a batch's tokens: those of its `attention_mask` if that is on the host, or else all of its ids.

    The ids are its `input_ids`, or else its first tensor if that is a table of integers.
    """
    fields = batch if isinstance(batch, Mapping) else {}
    if isinstance(mask := fields.get("attention_mask"), torch.Tensor) and mask.is_cpu and mask.ndim == 2:
        return int(np.count_nonzero(mask.bool().numpy()))
    if isinstance(ids := fields.get("input_ids"), torch.Tensor):
        return ids.numel()
    first = next(iter(tensors_in(batch)), None)
    is_ids = first is not None and first.ndim == 2 and first.dtype in (torch.int32, torch.int64)
    return first.numel() if first is not None and is_ids else 0


def take_rows(value: Any, size: int, rows: slice) -> Any:
    arrays = (torch.Tensor, np.ndarray)
    if isinstance(value, arrays) and value.ndim:
        if len(value) != size:
            raise AbreastError(
                f"cannot cut a ready-made batch into micro-batches: it has fields of {size} and of "
                f"{len(value)} rows; let the DataLoader do the batching, or leave micro_batch_size out"
            )
        return value[rows]
    if isinstance(value, (list, tuple)) and len(value) == size:
        fields = any(isinstance(leaf, arrays) and leaf.ndim and len(leaf) == size for leaf in leaves(value))
        if not fields:
            return value[rows]
    items = children(value)
    return value if items is None else rebuild(value, {k: take_rows(v, size, rows) for k, v in items.items()})
