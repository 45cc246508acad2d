"""Keeping a forked child's writes out of shared memory that holds weights."""

import ctypes
import mmap
import os
import weakref

import torch

_MAP_FIXED = 0x10  # on Linux

_regions: dict[int, tuple[int, int]] = {}  # by address: bytes, and the descriptor of the memory


def keep_private(region: torch.Tensor, descriptor: int) -> None:
    """Takes the descriptor, and closes it when the last view of the region has gone."""
    _regions[region.data_ptr()] = (region.nbytes, descriptor)
    weakref.finalize(region.untyped_storage(), _forget, region.data_ptr())


def _forget(address: int) -> None:
    if address in _regions:
        os.close(_regions.pop(address)[1])


def _map_privately() -> None:
    """The same addresses then show the same memory, copied page by page as the child writes."""
    for address, (nbytes, descriptor) in list(_regions.items()):
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        if remap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), "cannot give this child its own copy of the weights")
        _forget(address)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_map_privately)
