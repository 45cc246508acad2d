"""Accelerate's enums and configuration objects."""

import datetime
import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from abreast._util.paths import local_folder
from abreast.checkpoint.storage import find_folder
from abreast.compression import PowerSGD
from abreast.errors import check_choice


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


class PrecisionType(enum.StrEnum):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"  # it is refused, but scripts compare with it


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
    """DDP's options for the models that an accelerator prepares.

    The reducer always does what `find_unused_parameters`, `gradient_as_bucket_view` and `static_graph` ask
    for, so either value of those is right.
    """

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
        """Turn `comm_hook` into a value for `compression=`: a name such as "fp16", or a new `PowerSGD`."""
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
class AutocastKwargs:
    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class GradScalerKwargs:
    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class ProfileKwargs:
    """The arguments of `torch.profiler.profile`, and a folder for each process's trace."""

    activities: Sequence[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[[torch.profiler.profile], object] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | None = None

    def build(self) -> torch.profiler.profile:
        options = dict(vars(self))
        if (folder := options.pop("output_trace_dir")) is not None:
            local_folder(folder)
        if (schedule := options.pop("schedule_option")) is not None:
            options["schedule"] = torch.profiler.schedule(**schedule)
        if self.activities is not None:
            known = {n.lower(): kind for n, kind in torch.profiler.ProfilerActivity.__members__.items()}
            for activity in self.activities:
                check_choice("activities", activity, known)
            options["activities"] = [known[activity] for activity in self.activities]
        return torch.profiler.profile(**options)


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
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "project_dir" and value is not None:
            find_folder(value)
        elif name == "logging_dir" and value not in (None, self.project_dir):  # that is refused only if used
            local_folder(value)
        super().__setattr__(name, value)

    def set_directories(self, project_dir: str | None = None) -> None:
        self.project_dir = project_dir
        self.logging_dir = self.logging_dir or project_dir


@dataclass
class KwargsHandlers:
    """An accelerator's `kwargs_handlers`, with defaults for those that it did not get."""

    ddp: DistributedDataParallelKwargs = field(default_factory=DistributedDataParallelKwargs)
    group: InitProcessGroupKwargs = field(default_factory=InitProcessGroupKwargs)
    autocast: AutocastKwargs = field(default_factory=AutocastKwargs)
    scaler: GradScalerKwargs = field(default_factory=GradScalerKwargs)
    profile: ProfileKwargs = field(default_factory=ProfileKwargs)

    @classmethod
    def by_kind(cls, handlers: Sequence[object]) -> "KwargsHandlers":
        kinds = {name: type(default) for name, default in vars(cls()).items()}
        given: dict[str, Any] = {}
        for handler in handlers:
            name = next((name for name, kind in kinds.items() if isinstance(handler, kind)), None)
            if name is None:
                raise unsupported(f"the handler {type(handler).__module__}.{type(handler).__name__}")
            if given.setdefault(name, handler) is not handler:
                raise ValueError(f"kwargs_handlers has two {type(handler).__name__}; merge them into one")
        return cls(**given)


class DeepSpeedPlugin:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported(
            "DeepSpeedPlugin", "for sharded optimizer state, use abreast.Run(shard_optimizer=True)"
        )


class FullyShardedDataParallelPlugin:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("FullyShardedDataParallelPlugin (FSDP)", "use abreast.Run(shard_parameters=True)")
