"""The global batches that a script makes itself and gives to `run.share`: checking them, and cutting them."""

import copy
import os
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast._util.checksums import flat_values
from abreast._util.nested import children, leaves, rebuild, tensors_inside
from abreast._util.scalars import Readback
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.transport import as_bytes
from abreast.data import plan as planning
from abreast.data.loader_workers import unchanged
from abreast.data.plan import Plan
from abreast.data.seeds import Seeds
from abreast.data.source import Request, Source
from abreast.data.turn import Batch, Turn
from abreast.errors import MismatchError

_ARRAYS = (torch.Tensor, np.ndarray)
_MAX_FIELDS = 3  # of a list that may as well be a record, such as [inputs, labels]
_FIRST, _LAG = 2, 4  # the first batches on a device are compared at once, and later ones so many calls late


class GivenBatches(Source):
    """The source behind `run.share`, which the script feeds one batch at a time."""

    def __init__(self, plan: Plan, group: WorkerGroup, seeds: Seeds) -> None:
        super().__init__(DataLoader[Any]([], None, collate_fn=unchanged), plan, group, seeds, -1, None)  # type: ignore[arg-type]
        self.is_given = True
        self.sizes_seen: set[int] = set()
        self._turns: deque[Turn] = deque()
        self._readbacks: deque[Readback] = deque()
        self._count = 0

    def feed(self, batch: Any) -> None:
        """Make this worker's share of a batch the next turn. Every worker calls it."""
        self._count += 1
        self._check_same(batch)
        size, by_items = _count_samples(batch)
        self.sizes_seen.add(size)
        (share,) = planning.shares([range(size)], self.plan)  # type: ignore[list-item]
        ((rows, num_real, is_filler, *_),) = planning.pieces(share, None, "exact")
        own = slice(rows[0], rows[-1] + 1)
        data = _take(batch, own, is_samples=by_items)
        turn = Turn([Batch(data, len(rows), num_real, is_filler)], self._count, share.smallest, share.largest)
        turn.batch_size = size
        self._turns.append(turn)

    def turns(self, request: Request) -> Iterator[Turn]:
        while True:
            yield self._turns.popleft()

    def order_is_random(self) -> bool:
        return False

    def must_agree(self, micro: int | None) -> bool:
        return False

    def _check_same(self, batch: object) -> None:
        if self.group.size == 1:
            return
        checksum, on_device = 0, []
        for leaf in leaves(batch):
            for part in tensors_inside(leaf) or [leaf]:
                if isinstance(part, torch.Tensor) and not part.is_cpu:
                    on_device.append(_checksum_on_device(part))
                checksum = zlib.crc32(_bytes_of(part), checksum)
        if on_device:
            self._readbacks.append(Readback(torch.stack(on_device)))
        is_due = len(self._readbacks) > (0 if self._count <= _FIRST else _LAG)
        own = (checksum, self._readbacks.popleft().tolist() if is_due else None)
        everyone = self.group.all_gather_object(Call(Op.SHARE), own, everyone=True, usually_equal=True)
        if (
            other := next((rank for rank, value in everyone.items() if value != everyone[0]), None)
        ) is not None:
            raise MismatchError(
                f"run.share got a global batch that differs between workers 0 and {other}. All must hold the "
                "same one, so draw the batches with a seeded generator of your own. The global ones serve "
                "only if they are seeded alike, with no rank in the seed, if no draw is left to one worker "
                "alone, and not between a share and its forward, where they give each worker's own numbers"
            )


def _bytes_of(leaf: Any) -> Any:
    """Return what the hosts compare of a leaf. Of an object that is no plain value, that is its type."""
    if isinstance(leaf, torch.Tensor):
        return (
            as_bytes(flat_values(leaf).contiguous()).numpy().data
            if leaf.is_cpu
            else repr(leaf.shape).encode()
        )
    if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):  # also tables and images
        array = np.asarray(leaf)
        return b",".join(map(_bytes_of, array.flat)) if array.dtype.hasobject else array.tobytes()
    is_plain = isinstance(leaf, (int, float, str, bytes, range, os.PathLike))
    return repr(leaf if is_plain else type(leaf).__name__).encode(errors="replace")


def _checksum_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a tensor's bytes row by row, with another factor for each row, so that their order counts."""
    values = as_bytes(flat_values(tensor).contiguous())
    rows = values.view(len(tensor) if tensor.ndim and len(values) else 1, -1).sum(1, dtype=torch.int32)
    return (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()


def _count_samples(batch: Any) -> tuple[int, bool]:
    """Count a batch's samples, and say whether its own items are those, and not its fields."""
    if isinstance(batch, list) and not _is_record(batch):
        sizes, by_items = {len(batch)}, True
    else:
        sizes, by_items = _sizes_of(batch, is_field=False), False
    if isinstance(batch, tuple) and not sizes:  # of numbers or texts
        sizes, by_items = {len(batch)}, True
    if len(sizes) != 1 or 0 in sizes:
        found = f"fields of {' and '.join(map(str, sorted(sizes)))} rows" if len(sizes) > 1 else "no samples"
        raise ValueError(
            f"run.share got a {type(batch).__name__} with {found}; give tensors, arrays or lists with one "
            "entry for each sample, alone or in tuples and dicts, and keep anything else apart"
        )
    return sizes.pop(), by_items


def _is_record(items: list[Any]) -> bool:
    """Say whether a list that is a whole batch holds fields, as a DataLoader's `[inputs, labels]` does."""
    arrays = [item for item in items if isinstance(item, _ARRAYS) and item.ndim]
    sizes = {
        len(item) if isinstance(item, tuple) else min(_sizes_of(item, True), default=0) for item in items
    }
    if not arrays or len(sizes) > 1:
        return False
    if len({(array.ndim, array.dtype) for array in arrays}) > 1 or len(arrays) < len(items):
        return True
    if len(items) <= _MAX_FIELDS and len({array.shape for array in arrays}) == 1:
        raise ValueError(
            f"run.share got a list of {len(items)} tensor(s) of one shape, which may be fields or samples; "
            "give fields as a tuple, and put a list of samples into one, as in run.share((samples,))"
        )
    return len(items) <= _MAX_FIELDS


def _is_of_pandas(value: object) -> bool:
    return hasattr(value, "iloc")


def _has_rows(value: Any, is_field: bool) -> bool:
    """Say whether a value has an entry for each sample, as a field that is a list or some texts has."""
    if isinstance(value, _ARRAYS) or _is_of_pandas(value):
        return bool(value.ndim)
    is_flat = isinstance(value, tuple) and bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, range) or (is_field and (isinstance(value, list) or is_flat))


def _sizes_of(value: Any, is_field: bool) -> set[int]:
    if _has_rows(value, is_field):
        return {len(value)}
    return {size for item in (children(value) or {}).values() for size in _sizes_of(item, is_field=True)}


def _take(value: Any, rows: slice, is_samples: bool, is_field: bool = False) -> Any:
    """Take some rows of each field. Arrays are copied, so that the loop may change its share in place."""
    if is_samples or _has_rows(value, is_field):
        own = value.iloc[rows] if _is_of_pandas(value) else value[rows]
        return own.clone() if isinstance(own, torch.Tensor) else copy.copy(own)
    items = children(value)
    if items is None:
        return value
    return rebuild(value, {key: _take(item, rows, False, True) for key, item in items.items()})
