"""Distributed PyTorch training that gives the result one process would give."""

from abreast.compression import PowerSGD
from abreast.data_parallel import DataParallel
from abreast.errors import AbreastError
from abreast.launcher.function import launch
from abreast.run import Run
from abreast.sequence.attention import sequence_attention
from abreast.sequence.reshard import ReshardLayer
from abreast.sequence.split import split_inputs_sequence_dim
from abreast.unloaded import empty_parameters

__version__ = "0.1.0"

__all__ = [
    "AbreastError",
    "DataParallel",
    "PowerSGD",
    "ReshardLayer",
    "Run",
    "empty_parameters",
    "launch",
    "sequence_attention",
    "split_inputs_sequence_dim",
]
