"""The memory through which the collectives of sharded parameters pass.

A device's allocator keeps what is freed, and hands it out again. On a CPU, gathered weights
would come and go between tensors that stay. glibc would then either keep the holes, which takes most of what
sharding saves, or get new pages each time, which costs more than all the copying. So they are reused here.
"""

import collections
import ctypes
import platform
from collections.abc import Callable, Iterable

import torch

from abreast import _torch
from abreast.comm import WorkerGroup

_MAX_KEPT_BYTES = 32 << 20
_BYTES_PER_TRIM = 25_000_000
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Workspace:
    """Lends the buffer of one collective at a time. All workers of a group ask for the same sizes."""

    def __init__(self) -> None:
        self._buffers: dict[WorkerGroup, torch.Tensor] = {}
        self._give_back: Callable[[], None] | None = None
        self._bytes_since_trim = 0
        self._spare: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)  # by size

    def reserve(self, group: WorkerGroup, sizes: list[int]) -> None:
        """Make room for the small ones of collectives of these many bytes. All workers call it."""
        nbytes = max((size for size in sizes if size <= _MAX_KEPT_BYTES), default=0)
        if not group.is_stream_ordered and nbytes > len(self._buffers.get(group, ())):
            self._buffers[group] = group.transport.empty(nbytes, torch.int8, group.device)

    def lend(
        self, group: WorkerGroup, numel: int, dtype: torch.dtype, give_back: Callable[[], None] | None = None
    ) -> torch.Tensor:
        """Return a buffer. `give_back` must finish with it, and is called before it is lent again."""
        nbytes = numel * dtype.itemsize
        if group not in self._buffers or nbytes > len(self._buffers[group]):
            return torch.empty(numel, dtype=dtype, device=group.device)
        earlier, self._give_back = self._give_back, give_back
        if earlier is not None:
            earlier()
        return self._buffers[group][:nbytes].view(dtype)

    def after_scatter(self, sums: torch.Tensor) -> None:
        """Now and then, give back the holes that activations have left, since gradients do not fit them."""
        self._bytes_since_trim += sums.nbytes * sums.is_cpu
        if self._bytes_since_trim > _BYTES_PER_TRIM:
            self._bytes_since_trim = 0
            give_back_holes()

    def keep(self, weights: Iterable[torch.Tensor]) -> None:
        """Take the memory out of gathered weights on a CPU, which are about to be freed."""
        for storage in (weight.untyped_storage() for weight in weights):
            if 0 < (size := storage.nbytes()) <= _MAX_KEPT_BYTES:
                self._spare[size].append(_torch.swap_memory(storage, torch.UntypedStorage(0)))

    def refill(self, weights: Iterable[torch.Tensor]) -> None:
        """Give freed weights, which are about to be gathered, the memory that `keep` has taken."""
        for weight in weights:
            if spare := self._spare[weight.nbytes]:
                _torch.swap_memory(weight.untyped_storage(), spare.pop())


def give_back_holes() -> None:
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
