"""Keeping buffers equal on all workers."""

from collections.abc import Iterable

import torch

from abreast import _torch
from abreast.comm import WorkerGroup
from abreast.comm.replicate import broadcast_tensors


class Buffers:
    """The buffers of some modules, looked up afresh each time because modules may replace them.

    Non-persistent buffers are left alone: they are caches, whose shapes may differ by worker.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._modules: dict[int, torch.nn.Module] = {}

    @property
    def modules(self) -> Iterable[torch.nn.Module]:
        return self._modules.values()

    def add(self, module: torch.nn.Module) -> None:
        if _torch.own_buffers(module):
            self._modules[id(module)] = module

    def broadcast(self, source: int | torch.Tensor) -> None:
        if self._modules:
            broadcast_tensors(self._group, self.state_dict()["buffers"], source)

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        buffers = [b for module in self._modules.values() for b in _torch.own_buffers(module).values()]
        return {"buffers": [b for b in buffers if b is not None and not b.is_sparse]}

    def load_state_dict(self, state: dict[str, list[torch.Tensor]]) -> None:
        for buffer, value in zip(self.state_dict()["buffers"], state["buffers"], strict=True):
            buffer.data.copy_(value)
