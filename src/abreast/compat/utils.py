"""The parts of `accelerate.utils` that training loops import."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from abreast.comm import Call, Op
from abreast.compat import operations
from abreast.compat.options import (
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    ProjectConfiguration,
    unsupported,
)
from abreast.compat.state import PartialState
from abreast.launcher.function import launch

__all__ = [
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "ProjectConfiguration",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "set_seed",
]


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    seed += PartialState().process_index if device_specific else 0
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def gather(tensor: Any) -> Any:
    return operations.gather(PartialState().workers, tensor)


def gather_object(object: Any) -> Any:
    return operations.gather_object(PartialState().workers, object)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    return operations.broadcast(PartialState().workers, tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    workers = PartialState().workers
    own = object_list if workers.rank == from_process else []
    object_list[:] = workers.all_gather_object(Call(Op.BROADCAST_OBJECT_LIST), own)[from_process]
    return object_list


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int | None = None,
    max_restarts: int = 0,
    **kwargs: Any,
) -> None:
    """Workers are new processes, not forks, so the notebook may already have used its GPU."""
    if kwargs:
        raise unsupported(
            f"notebook_launcher({min(kwargs)}=...)", "for several machines use `abreast launch`"
        )
    options = [f"--mixed-precision={mixed_precision}", f"--max-restarts={max_restarts}"]
    options += [] if use_port is None else [f"--master-port={use_port}"]
    launch(
        function, args, num_workers=num_processes or max(torch.accelerator.device_count(), 1), options=options
    )
