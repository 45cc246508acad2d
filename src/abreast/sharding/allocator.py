"""Having the C library give freed memory back, on a CPU worker with sharded parameters.

glibc keeps freed blocks of up to 32 MiB in its heap, and cannot reuse one for an aligned tensor of the same
size. Gathered weights and whole gradients come and go between tensors that stay, so the holes that they leave
would take most of what sharding saves.
"""

import ctypes
import os
import platform
import weakref
from typing import ClassVar

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_SMALL, _GLIBC_LARGEST = 1 << 20, 32 << 20


class PromptFreeing:
    """Until all are released, large tensors have mappings of their own. A user's own setting comes first."""

    _open: ClassVar["weakref.WeakSet[PromptFreeing]"] = weakref.WeakSet()

    def __init__(self) -> None:
        if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            self._open.add(self)
            _map_from(_SMALL)

    def release(self) -> None:
        if self in self._open:
            self._open.remove(self)
            if not self._open:
                _map_from(_GLIBC_LARGEST)  # its own threshold rises to that, and cannot be turned on again


def _map_from(num_bytes: int) -> None:
    library = ctypes.CDLL(None)
    library.mallopt(_M_MMAP_THRESHOLD, num_bytes)
    library.mallopt(_M_TRIM_THRESHOLD, 2 * num_bytes)
