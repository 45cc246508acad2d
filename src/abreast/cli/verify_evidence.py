"""What `abreast verify` records between two optimizer steps, to tell why their gradients differ."""

from typing import Any

import torch

from abreast import _torch
from abreast._util import rng
from abreast._util.nested import tensors_in
from abreast.comm import pickling
from abreast.data.batch_info import BatchInfo
from abreast.loss.losses import PER_WORKER
from abreast.loss.weights import Weighing
from abreast.run.registry import Registry


class EvidenceCollector:
    """Records one worker's batches, losses and draws between optimizer steps."""

    def __init__(self, registry: Registry, device: torch.device) -> None:
        self.has_drawn = False
        self._registry = registry
        self._device = device
        self._random: tuple[int, bytes] | None = None  # torch's seed, which tells passes apart, and the state
        self._begin()

    def take(self) -> dict[str, Any]:
        """Return all that was recorded since the last call, and start afresh."""
        modules = [module for model in self._registry.models for module in model.modules()]
        if any(isinstance(module, _torch.BatchNorm) and module.training for module in modules):
            self._facts.add("batch norm")
        if any(map(_torch.has_foreign_hooks, self._registry.parameters.tensors)):
            self._facts.add("hook")
        taken = {"samples": self._samples, "data": self._data, "losses": self._losses, "facts": self._facts}
        self._begin()
        return taken

    def record_batch(self, info: BatchInfo, data: object) -> None:
        self.watch()
        if data is None or info.is_filler:
            return
        self._samples += info.rows
        self._data += sum(_checksum(tensor, info.length) for tensor in tensors_in(data))

    def record_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        before = self._random
        self.watch()
        if before is not None and self._random is not None and before[0] == self._random[0]:
            self.has_drawn |= info is not None and before != self._random
        facts = {
            "chunks": info is not None and info.chunk is not None,
            "given weight": weighing.is_given,
            "per worker": PER_WORKER in weighing.claims,
        }
        self._facts |= {fact for fact, holds in facts.items() if holds}
        if weighing.weight:
            value = None if loss is None or weighing.factor is not None else loss.item()
            self._losses.append((value, float(weighing.weight), weighing.summed))

    def watch(self) -> None:
        """Remember the generators' state, to detect draws."""
        self._random = (torch.initial_seed(), pickling.encode(rng.get_state(self._device)))

    def _begin(self) -> None:
        self._samples, self._data = 0, 0.0
        self._facts: set[str] = set()
        self._losses: list[tuple[float | None, float, bool]] = []


def _checksum(tensor: torch.Tensor, rows: int) -> float:
    """Compute a checksum that adds up over the workers' shares, and that padding does not change."""
    if tensor.is_floating_point():
        return float(tensor.detach().to_dense().cpu().double().nan_to_num(0, 0, 0).abs().sum())
    if tensor.ndim > 1 and len(tensor) == rows and tensor.numel() and not tensor.is_sparse:
        return float(tensor.flatten(1).abs().amax(1).sum()) if tensor.dtype != torch.bool else 0.0
    return 0.0
