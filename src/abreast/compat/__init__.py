"""Accelerate's names, with Accelerate's defaults and semantics. docs/accelerate.md lists them."""

from abreast.compat import logging, utils
from abreast.compat.accelerator import Accelerator
from abreast.compat.loaders import skip_first_batches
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
)
from abreast.compat.state import PartialState
from abreast.compat.utils import notebook_launcher, set_seed

__all__ = [
    "Accelerator",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "PartialState",
    "ProjectConfiguration",
    "logging",
    "notebook_launcher",
    "set_seed",
    "skip_first_batches",
    "utils",
]
