"""`Accelerator`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils.data import DataLoader

from abreast import _torch, supervision
from abreast.comm import Call, Op
from abreast.compat import operations
from abreast.compat.loaders import Iteration, PreparedLoader, skip_first_batches
from abreast.compat.options import (
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    ProjectConfiguration,
    unsupported,
)
from abreast.compat.prepared import Prepared
from abreast.compat.saving import Saver
from abreast.compat.state import AcceleratorState, Process
from abreast.compat.wrappers import AcceleratedOptimizer, AcceleratedScheduler, Accumulation, Replica
from abreast.errors import check_choice, check_count
from abreast.layers.autocast import DTYPES, AutocastForward, autocast
from abreast.nested import map_tensors
from abreast.optim.clip import clip_grad_norm_
from abreast.optim.prepared import move_state
from abreast.report import Log, plain_values
from abreast.stateful import Stateful
from abreast.step.ddp import DdpJoinable
from abreast.step.join import Join

_DEFAULTS_OF_OTHERS = (("dynamo_backend", "no"), ("rng_types", ["generator"]))  # arguments that we lack


class Accelerator(Process):
    """Accelerate's class, for hand-written loops: a loader's batch is each process's batch, gradients
    are plain means over processes, and the last batches are padded."""

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        *,
        even_batches: bool | None = None,
        log_with: str | Sequence[str] | None = None,
        project_dir: str | os.PathLike[str] | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[Any] | None = None,
        **others: Any,
    ) -> None:
        supervision.current().admit_accelerator()
        for name, value in others.items():
            if value is not None and (name, value) not in _DEFAULTS_OF_OTHERS:
                raise unsupported(f"Accelerator({name}=...)")
        given = {"split_batches": split_batches, "even_batches": even_batches}
        self.dataloader_config = dataclasses.replace(
            dataloader_config or DataLoaderConfiguration(),
            **{k: v for k, v in given.items() if v is not None},  # type: ignore[arg-type]
        )
        if self.dataloader_config.use_stateful_dataloader:
            raise unsupported("use_stateful_dataloader", "use skip_first_batches, or abreast.Run")
        if gradient_accumulation_plugin is not None and gradient_accumulation_steps != 1:
            raise ValueError("give gradient_accumulation_steps or gradient_accumulation_plugin, not both")
        self._plugin = gradient_accumulation_plugin or GradientAccumulationPlugin(gradient_accumulation_steps)
        self.gradient_accumulation_steps = self._plugin.num_steps
        check_count("gradient_accumulation_steps", self.gradient_accumulation_steps)
        self._ddp, group = DistributedDataParallelKwargs(), InitProcessGroupKwargs()
        for handler in kwargs_handlers or ():
            if isinstance(handler, DistributedDataParallelKwargs):
                self._ddp = handler
            elif isinstance(handler, InitProcessGroupKwargs):
                group = handler
            else:
                raise unsupported(f"the handler {type(handler).__module__}.{type(handler).__name__}")
        self.log_with = [log_with] if isinstance(log_with, str) else list(log_with or ())
        for tracker in self.log_with:
            if tracker not in ("all", "jsonl", "tensorboard"):
                raise unsupported(
                    f"log_with={tracker!r}", 'use "tensorboard" or "jsonl", or call that library yourself'
                )
        precision = str(mixed_precision or os.environ.get("ABREAST_PRECISION", "no"))
        check_choice("mixed_precision", precision, ("no", "bf16", "fp16"))

        self.state = state = AcceleratorState(cpu, precision, **vars(group))
        self.device, self.num_processes, self.workers = state.device, state.num_processes, state.workers
        self.process_index, self.local_process_index = state.process_index, state.local_process_index
        self.mixed_precision = precision
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        self.project_configuration = project = project_config or ProjectConfiguration()
        self.project_dir = project.project_dir = project.project_dir or os.fspath(project_dir or "") or None
        self.logging_dir = project.logging_dir or self.project_dir
        self.scaler = torch.amp.GradScaler(self.device.type) if precision == "fp16" else None
        self._accumulation = Accumulation()
        self._prepared = Prepared()
        # Scripts do read these, private as they are in Accelerate.
        self._models, self._optimizers = self._prepared.models, self._prepared.optimizers
        self._schedulers, self._dataloaders = self._prepared.schedulers, self._prepared.loaders
        self._iteration = Iteration()
        self._log: Log | None = None
        self._trigger = False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(str(unsupported(f"Accelerator.{name}")))

    @property
    def distributed_type(self) -> DistributedType:
        return self.state.distributed_type

    @property
    def step(self) -> int:
        return self._accumulation.step

    @step.setter
    def step(self, value: int) -> None:
        self._accumulation.step = value

    @property
    def sync_gradients(self) -> bool:
        return self._accumulation.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._accumulation.sync_gradients = value

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._prepared.optimizers)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget what was prepared."""
        self._prepared.clear()
        self.step = 0
        return [None] * len(objects)

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Objects of other kinds come back as they are."""
        placements = device_placement or [None] * len(args)
        results = tuple(self._prepare(item, place) for item, place in zip(args, placements, strict=True))
        for optimizer in self._prepared.optimizers:
            move_state(optimizer.optimizer)
        return results[0] if len(results) == 1 else results

    def prepare_model(self, model: torch.nn.Module, device_placement: bool | None = None) -> Any:
        for prepared in self._prepared.models:
            if model is prepared or model is self.unwrap_model(prepared):
                return prepared
        if self.device_placement if device_placement is None else device_placement:
            model.to(self.device)
        if self.mixed_precision in DTYPES:
            AutocastForward(_torch.compiler.uncompiled(model), self.device, DTYPES[self.mixed_precision])
        if self.use_distributed and any(parameter.requires_grad for parameter in model.parameters()):
            model = Replica(model, self.workers, len(self._prepared.models), self._ddp)
        self._prepared.models.append(model)
        return model

    def prepare_data_loader(self, data_loader: DataLoader[Any], device_placement: bool | None = None) -> Any:
        if not isinstance(data_loader, PreparedLoader):
            place = self.device_placement if device_placement is None else device_placement
            data_loader = PreparedLoader(
                data_loader, self.workers, self.dataloader_config, place, self._iteration
            )
        if data_loader not in self._prepared.loaders:
            self._prepared.loaders.append(data_loader)
        return data_loader

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            optimizer = AcceleratedOptimizer(
                optimizer, self._accumulation, self.scaler, self._prepared.models
            )
            self._prepared.optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(scheduler, AcceleratedScheduler):
            steps_per_update = None
            if self.step_scheduler_with_optimizer:
                steps_per_update = 1 if self.split_batches else self.num_processes
            scheduler = AcceleratedScheduler(
                scheduler, self._accumulation, self._prepared.optimizers, steps_per_update
            )
            self._prepared.schedulers.append(scheduler)
        return scheduler

    def unwrap_model(
        self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> Any:
        inner = _torch.compiler.uncompiled(model)
        model = inner.module if isinstance(inner, Replica) else model
        patch = vars(_torch.compiler.uncompiled(model)).get("forward")
        if not keep_fp32_wrapper and isinstance(patch, AutocastForward):
            patch.remove()
        return model if keep_torch_compile else _torch.compiler.uncompiled(model)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        loss = loss / self.gradient_accumulation_steps
        (loss if self.scaler is None else self.scaler.scale(loss)).backward(**kwargs)

    def no_sync(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return getattr(model, "no_sync", contextlib.nullcontext)()

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        active = self._iteration.active
        at_end = self._plugin.sync_with_dataloader and active and active[-1].end_of_dataloader
        self.step = 0 if at_end else self.step + 1
        self.sync_gradients = self.step % self.gradient_accumulation_steps == 0
        with contextlib.ExitStack() as stack:
            if not (self.sync_gradients or self._plugin.sync_each_batch):
                for model in models:
                    stack.enter_context(self.no_sync(model))
            yield

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.device, self.mixed_precision)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.scaler is not None:
            for own in self._prepared.optimizers if optimizer is None else [optimizer]:
                self.scaler.unscale_(getattr(own, "optimizer", own))

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        self.unscale_gradients()
        torch.nn.utils.clip_grad_value_(parameters, clip_value)

    def gather(self, tensor: Any) -> Any:
        return operations.gather(self.workers, tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without the samples that padded the current batch."""
        batch = self._iteration.active[-1].batch if self._iteration.active else None

        def real(rows: Any) -> Any:
            if batch is None or batch.num_real == batch.size:
                return rows
            return rows[: -(-len(rows) * batch.num_real // batch.size)]

        if use_gather_object or not operations.only_tensors(input_data):
            if self.use_distributed and getattr(input_data, "shape", None):
                input_data = list(input_data)
            is_list = isinstance(input_data, (list, tuple))
            return operations.gather_object(self.workers, real(input_data) if is_list else input_data)
        return self.gather(
            map_tensors(lambda t: real(torch.atleast_1d(t)) if self.use_distributed else t, input_data)
        )

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(self.workers, tensor, reduction, scale)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False
    ) -> Any:
        return operations.pad_across_processes(self.workers, tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        self._trigger = True

    def check_trigger(self) -> bool:
        own, self._trigger = self._trigger, False
        return any(self.workers.all_gather_object(Call(Op.CHECK_TRIGGER), own).values())

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Sequence[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        """Train on uneven inputs. It covers every prepared model, and aligns optimizers and schedulers."""
        if not self.distributed_type.startswith(("MULTI_", "NO")):
            message = (
                f"Joining uneven inputs is only supported for multi-GPU and CPU, not {self.distributed_type}"
            )
            warnings.warn(message, stacklevel=3)
            yield
            return
        shards = [
            loader.shard for loader in self._prepared.loaders if loader.shard and even_batches is not None
        ]
        if even_batches is not None and any(loader.shard is None for loader in self._prepared.loaders):
            message = (
                "Overriding even_batches is only supported for map-style datasets; iterable ones keep theirs"
            )
            warnings.warn(message, stacklevel=3)
        prepared = self._prepared
        for model in joinables:
            if isinstance(model, torch.nn.Module) and not any(
                model in (m, self.unwrap_model(m)) for m in self._prepared.models
            ):
                raise ValueError(
                    f"this {type(model).__name__} was not prepared by this accelerator; prepare it first"
                )
        with contextlib.ExitStack() as stack:
            for shard in shards:
                stack.callback(setattr, shard, "even_batches", shard.even_batches)
                shard.even_batches = bool(even_batches)
            joinable = DdpJoinable(
                [replica.controller for replica in prepared.replicas()],
                divide_by_initial_world_size=True,
                schedulers=[scheduler.scheduler for scheduler in prepared.schedulers] or None,
                optimizer_wrappers=prepared.optimizers,
                others=[] if self.scaler is None else [self.scaler],
            )
            self._iteration.join = Join(self.workers, joinable)
            with self._iteration.join.context():
                yield

    skip_first_batches = staticmethod(skip_first_batches)

    def register_for_checkpointing(self, *objects: Stateful) -> None:
        for item in objects:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise ValueError(
                    f"cannot register a {type(item).__name__}; give it state_dict and load_state_dict"
                )
        self._prepared.registered += objects

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, safe_serialization: bool = True
    ) -> str:
        """Atomic, and in Abreast's format. It does not communicate, so the main process may call it alone."""
        if not safe_serialization:
            raise unsupported("safe_serialization=False", "checkpoints are always safetensors")
        return self._saver().save(output_dir)

    def load_state(self, input_dir: str | os.PathLike[str] | None = None) -> None:
        self._saver().load(input_dir)

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        return (self.unwrap_model(model) if unwrap else model).state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        if self.is_main_process and safe_serialization:
            safetensors.torch.save_file(obj, f, {"format": "pt"})
        elif self.is_main_process:
            torch.save(obj, f)

    def init_trackers(self, project_name: str, config: dict[str, Any] | None = None) -> None:
        if self.log_with and self.is_main_process:
            board = "tensorboard" in self.log_with or ("all" in self.log_with and Log.has_tensorboard())
            self._log = Log(Path(self.logging_dir or "logs", project_name), board)
            if config:
                self._log.on_log({"config": {name: repr(value) for name, value in config.items()}}, None)

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        if self._log is not None:
            self._log.on_log(plain_values(values), step)

    def end_training(self) -> None:
        if self._log is not None:
            self._log.close()
        self.state.destroy_process_group()

    def _prepare(self, item: Any, place: bool | None) -> Any:
        if any(kind.__name__ == "Trainer" for kind in type(item).__mro__):
            raise unsupported("the transformers Trainer", "write the loop by hand")
        if isinstance(item, torch.nn.Module):
            return self.prepare_model(item, place)
        if isinstance(item, DataLoader):
            return self.prepare_data_loader(item, place)
        if isinstance(item, torch.optim.Optimizer):
            return self.prepare_optimizer(item)
        if isinstance(item, torch.optim.lr_scheduler.LRScheduler):
            return self.prepare_scheduler(item)
        return item

    def _saver(self) -> Saver:
        return Saver(
            self.workers, self.project_configuration, self._prepared, self._accumulation, self.scaler
        )
