"""The parts of `accelerate.utils` that training loops import."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm as progress_bar

from abreast.comm import Call, Op
from abreast.compat import operations
from abreast.compat.options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    ProfileKwargs,
    ProjectConfiguration,
    unsupported,
)
from abreast.compat.state import PartialState
from abreast.compat.tracking import LoggerType
from abreast.compat.utils import imports
from abreast.compat.utils.imports import *  # noqa: F403
from abreast.compat.utils.memory import find_executable_batch_size, release_memory
from abreast.launcher.function import launch

__all__ = [
    "AutocastKwargs",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "LoggerType",
    "ProfileKwargs",
    "ProjectConfiguration",
    "broadcast",
    "broadcast_object_list",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "pad_across_processes",
    "reduce",
    "release_memory",
    "set_seed",
    "tqdm",
    "wait_for_everyone",
]
__all__ += imports.__all__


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


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The default is the mean here, and the sum in `Accelerator.reduce`, as in Accelerate."""
    return operations.reduce(PartialState().workers, tensor, reduction, scale)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False) -> Any:
    return operations.pad_across_processes(PartialState().workers, tensor, dim, pad_index, pad_first)


def wait_for_everyone() -> None:
    PartialState().wait_for_everyone()


def tqdm(*args: Any, main_process_only: bool = True, **options: Any) -> "progress_bar[Any]":
    """A progress bar on the first process of each machine."""
    if args and isinstance(args[0], bool):
        raise ValueError("tqdm's first argument is the iterable; pass main_process_only by name")
    if main_process_only and not PartialState().is_local_main_process:
        options["disable"] = True
    return progress_bar(*args, **options)  # type: ignore[no-any-return]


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
