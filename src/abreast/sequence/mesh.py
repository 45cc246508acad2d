"""A run's workers as a grid: neighbours share sequences, and each such group has its own samples."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from abreast.comm import Team
from abreast.errors import AbreastError
from abreast.sequence import groups
from abreast.sequence.reshard import ReshardLayer
from abreast.sequence.split import split_batch

_MIXERS = (torch.nn.RNNBase, torch.nn.MultiheadAttention)
_WINDOWED = (torch.nn.Conv1d, torch.nn.ConvTranspose1d, torch.nn.AvgPool1d, torch.nn.MaxPool1d)


class SequenceMesh:
    def __init__(self, world: Team, degree: int, share_memory: bool) -> None:
        if world.size % degree:
            raise ValueError(
                f"sequence_parallel={degree} does not divide the {world.size} worker(s); "
                f"launch a multiple of {degree}, or choose a divisor of {world.size}"
            )
        self._group: Any = None
        self.team = Team(None, world.device)
        if degree > 1:
            self._group, _ = dist.new_subgroups(degree, timeout=world.watchdog.backend_timeout)
            self.team = Team(self._group, world.device, share_memory=share_memory, watchdog=world.watchdog)
            groups.remember(self._group, self.team)

    @property
    def group(self) -> Any:
        if self._group is None and dist.is_initialized():
            # None would mean all workers. A group of one needs nobody else, not even to be made.
            self._group = dist.ProcessGroup(dist.HashStore(), 0, 1)  # type: ignore[call-arg]
        return self._group

    def split(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        def split() -> tuple[dict[str, Any], int]:
            return split_batch(batch, self._group, self.team.rank, self.team.size)

        if self.team.size == 1:
            return split()
        result = self.team.agree("split_sequence", split)
        ids = batch["input_ids"]
        if len(set(self.team.exchange("split_sequence", (tuple(ids.shape), int(ids.sum()))).values())) > 1:
            raise AbreastError(
                "workers that share sequences have different input_ids; take batches from a prepared "
                "loader, or split your data by run.data_rank rather than run.rank"
            )
        return result

    def adapt(self, model: torch.nn.Module) -> None:
        """Route the attention of any transformers model in it, or refuse what would go wrong."""
        if self.team.size == 1:
            return
        if "transformers" in sys.modules:
            from abreast.sequence import huggingface

            huggingface.adapt(model)
        if any(isinstance(module, ReshardLayer) for module in model.modules()):
            return  # its author moves the sequence about by hand
        for name, module in model.named_modules():
            windowed = isinstance(module, _WINDOWED) and module.kernel_size not in (1, (1,))
            if (windowed or isinstance(module, _MIXERS)) and not getattr(module, "sequence_safe", False):
                raise AbreastError(
                    f"{name or 'the model'} ({type(module).__name__}) mixes tokens, and would see only this "
                    "worker's part of the sequence; use sequence_attention or a ReshardLayer, or set "
                    "its attribute sequence_safe = True if it does not run along the sequence"
                )

    def close(self) -> None:
        self.team.close()
        if self.team.size > 1 and dist.is_initialized():
            dist.destroy_process_group(self._group)
