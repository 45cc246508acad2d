"""Accelerate's enums and configuration objects."""

import datetime
import enum
import warnings
from dataclasses import dataclass, field
from typing import Any

from abreast.compression import PowerSGD


def unsupported(
    name: str, cure: str = "leave it out, or keep this script on Accelerate"
) -> NotImplementedError:
    return NotImplementedError(f"{name} is not supported by abreast.compat; {cure}")


class DistributedType(enum.StrEnum):
    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_NPU = "MULTI_NPU"
    MULTI_XPU = "MULTI_XPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_SDAA = "MULTI_SDAA"
    MULTI_HPU = "MULTI_HPU"
    MULTI_NEURON = "MULTI_NEURON"
    # Never chosen here, but scripts compare with them.
    DEEPSPEED = "DEEPSPEED"
    FSDP = "FSDP"
    MEGATRON_LM = "MEGATRON_LM"
    XLA = "XLA"


class DDPCommunicationHookType(enum.StrEnum):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"


# torch's name: (ours, torch's default)
_POWERSGD_OPTIONS = {
    "matrix_approximation_rank": ("rank", 1),
    "start_powerSGD_iter": ("start_step", 1000),
    "min_compression_rate": ("min_compression_rate", 2),
    "use_error_feedback": ("error_feedback", True),
    "warm_start": ("warm_start", True),
    "random_seed": ("seed", 0),
}
# These steer parts of torch's implementation that ours does not have.
_MOOT_OPTIONS = (
    "orthogonalization_epsilon",
    "compression_stats_logging_frequency",
    "batch_tensors_with_same_shape",
)


@dataclass
class DistributedDataParallelKwargs:
    """The reducer always does what `find_unused_parameters`, `gradient_as_bucket_view` and
    `static_graph` ask for, so either value of those is right."""

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: float | None = None
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def compression(self) -> str | PowerSGD | None:
        """A new compressor for one model."""
        hook, wrapper = (DDPCommunicationHookType(kind).value for kind in (self.comm_hook, self.comm_wrapper))
        if "power_sgd" in wrapper:
            raise ValueError(f"comm_wrapper={wrapper!r} is not a wrapper; use NO, FP16 or BF16")
        if "power_sgd" in hook:
            if unknown := self.comm_state_option.keys() - {*_POWERSGD_OPTIONS, *_MOOT_OPTIONS}:
                raise TypeError(
                    f"comm_state_option has no {min(unknown)!r}; use {', '.join(_POWERSGD_OPTIONS)}"
                )
            options: dict[str, Any] = {
                ours: self.comm_state_option.get(name, default)
                for name, (ours, default) in _POWERSGD_OPTIONS.items()
            }
            return PowerSGD(
                **options, batched=hook != "power_sgd", dtype=None if wrapper == "no" else wrapper
            )
        if self.comm_state_option or (hook == "no" and wrapper != "no"):
            warnings.warn(
                f"with comm_hook={hook!r}, comm_state_option and a lone wrapper do nothing", stacklevel=4
            )
        return None if hook == "no" else "bf16" if "bf16" in (hook, wrapper) else "fp16"


@dataclass
class InitProcessGroupKwargs:
    backend: str | None = None
    init_method: str | None = None
    timeout: datetime.timedelta | None = None


@dataclass
class DataLoaderConfiguration:
    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class GradientAccumulationPlugin:
    num_steps: int = 1
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass
class ProjectConfiguration:
    project_dir: str | None = None
    logging_dir: str | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0


class DeepSpeedPlugin:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported(
            "DeepSpeedPlugin", "for sharded optimizer state, use abreast.Run(shard_optimizer=True)"
        )


class FullyShardedDataParallelPlugin:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("FullyShardedDataParallelPlugin (FSDP)")
