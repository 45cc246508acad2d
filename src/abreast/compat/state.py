"""Where this process stands, and what it can do with the others."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from abreast.comm import Call, Op, WorkerGroup
from abreast.compat.options import DistributedType, unsupported
from abreast.errors import check_choice
from abreast.layout import split_sizes
from abreast.world import join_world

DEFAULT_TIMEOUT = 1800.0


class Process:
    """What `PartialState` and `Accelerator` have in common."""

    device: torch.device
    num_processes: int
    process_index: int
    local_process_index: int
    workers: WorkerGroup  # not one of Accelerate's names

    @property
    def use_distributed(self) -> bool:
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        return self.process_index == self.num_processes - 1

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        self.workers.barrier(Call(Op.WAIT_FOR_EVERYONE))

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self.workers.leaders_first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self.workers.leaders_first(self.is_local_main_process)

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _only_if(self.is_local_main_process, function)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This process's contiguous part. Padding repeats the last item up to the longest part."""
        if isinstance(inputs, Mapping) and len({len(value) for value in inputs.values()}) > 1:
            raise ValueError("the values of the dict differ in length; give each one item per sample")
        yield inputs if self.num_processes == 1 else self._part(inputs, apply_padding)

    def _part(self, inputs: Any, pad: bool) -> Any:
        if isinstance(inputs, Mapping):
            return {key: self._part(value, pad) for key, value in inputs.items()}
        sizes = split_sizes(len(inputs), self.num_processes)
        start, size = sum(sizes[: self.process_index]), sizes[self.process_index]
        indices = [*range(start, start + size), *[len(inputs) - 1] * (sizes[0] - size if pad else 0)]
        if hasattr(inputs, "shape") and not hasattr(inputs, "column_names"):
            return inputs[indices]
        if hasattr(inputs, "column_names"):  # a Hugging Face data set
            return inputs.select(indices)
        return (tuple if isinstance(inputs, tuple) else list)(inputs[index] for index in indices)

    def _join(self, cpu: bool, timeout: float) -> DistributedType:
        world = join_world("cpu" if cpu or os.environ.get("ACCELERATE_USE_CPU") == "true" else None, timeout)
        self.device, self.num_processes = world.device, world.size
        self.process_index, self.local_process_index = world.rank, world.local_rank
        kind = {"cuda": "GPU"}.get(world.device.type, world.device.type.upper())
        return DistributedType(f"MULTI_{kind}" if world.size > 1 else "NO")

    def _make_group(self, timeout: float) -> WorkerGroup:
        return WorkerGroup(dist.group.WORLD if self.num_processes > 1 else None, self.device, timeout=timeout)


class PartialState(Process):
    """All instances share their state, as in Accelerate."""

    _shared_state: ClassVar[dict[str, Any]] = {}
    distributed_type: DistributedType

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = self._shared_state
        timeout, backend = kwargs.pop("timeout", None), kwargs.pop("backend", None)
        if kwargs := {name: value for name, value in kwargs.items() if value is not None}:
            raise unsupported(
                f"the process group option {min(kwargs)}", "call init_process_group yourself first"
            )
        group = dist.group.WORLD if dist.is_initialized() else None
        known = self._shared_state.get("_group", False) is group and self.workers.watch.failure is None
        if known and not (cpu and self.device.type != "cpu"):
            return
        self.timeout_seconds = DEFAULT_TIMEOUT if timeout is None else timeout.total_seconds()
        self.distributed_type = self._join(cpu, self.timeout_seconds)
        self.workers = self._make_group(self.timeout_seconds)
        self._group = dist.group.WORLD if dist.is_initialized() else None
        self.backend = self.workers.backend if self.use_distributed else None
        if self.use_distributed and self.device.type != "cpu":
            check_choice("backend", backend, (None, self.backend))

    def __repr__(self) -> str:
        return (
            f"{self.distributed_type}: process {self.process_index} of {self.num_processes} on {self.device}"
        )

    def destroy_process_group(self, group: Any = None) -> None:
        if dist.is_initialized():
            if group is None and self.workers.watch.failure is None:
                self.wait_for_everyone()
            dist.destroy_process_group(group)


class AcceleratorState(Process):
    """An accelerator's own: `distributed_type` may be assigned without touching other accelerators."""

    deepspeed_plugin = None
    fsdp_plugin = None

    def __init__(self, cpu: bool, mixed_precision: str, **group_options: Any) -> None:
        self._partial = partial = PartialState(cpu, **group_options)
        timeout = group_options.get("timeout")
        seconds = partial.timeout_seconds if timeout is None else timeout.total_seconds()
        self.distributed_type = self._join(partial.device.type == "cpu", seconds)
        self.workers = self._make_group(seconds)
        self.backend = partial.backend
        self.mixed_precision = mixed_precision

    def __repr__(self) -> str:
        return f"{self._partial!r}, mixed precision: {self.mixed_precision}"

    def destroy_process_group(self, group: Any = None) -> None:
        self._partial.destroy_process_group(group)


def _only_if(condition: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if condition else functools.wraps(function)(lambda *args, **kwargs: None)
