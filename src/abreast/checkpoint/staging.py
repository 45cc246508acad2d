"""Memory on the host for copies of the tensors that a background save is going to write."""

import mmap
import sys
from collections.abc import Sequence

import torch

_ALIGNMENT = 64
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's numbers; Python has no name for the second


class Staging:
    """It is kept from one save to the next, since a copy into fresh memory takes several times as long."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They replace the copies of the call before. Tied tensors are copied once."""
        keys = [(t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
        distinct = dict(zip(keys, tensors, strict=True))
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in distinct.values()]
        if sum(sizes) > len(self._memory):
            self.release()
            self._memory = _allocate(sum(sizes))
        copies = {}
        for (key, tensor), room in zip(
            distinct.items(), self._memory[: sum(sizes)].split(sizes), strict=True
        ):
            copies[key] = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        return [copies[key] for key in keys]

    def release(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")


@torch.inference_mode(False)  # a later save, outside that mode, could not write to it
def _allocate(size: int) -> torch.Tensor:
    """Huge pages are the quicker to get. A loader worker that inherited the memory would hold it again.

    So a fork gets zeros. It must keep the addresses, since it unmaps them when it drops the run.
    """
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            try:
                memory.madvise(advice)
            except OSError:  # not every kernel takes it
                continue
    return torch.frombuffer(memory, dtype=torch.uint8)
