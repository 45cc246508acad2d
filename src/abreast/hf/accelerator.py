"""The Accelerator that a Trainer and its subclasses call. It keeps Accelerate's precision and compiling."""

import contextlib
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler

from abreast import _torch
from abreast._util.nested import leaves, map_leaves, map_tensors
from abreast.errors import warn
from abreast.hf.held_models import HeldModels
from abreast.hf.loader import DealtLoader
from abreast.run.run import Run


class Scope(enum.Enum):
    """What the code that calls the accelerator is working on, which decides what a gather means."""

    SCRIPT = enum.auto()  # no batch: every worker gives a value, as under Accelerate
    BATCH = enum.auto()  # a batch of this worker's own
    FILLER = enum.auto()  # one whose values are dropped
    ALONE = enum.auto()  # what one process would have, so there is nothing to gather


class TrainerAccelerator(accelerate.Accelerator):
    """Turns Accelerate's `prepare`, `backward` and gathers into calls of the run."""

    def __init__(self, run: Run, seed: int, models: HeldModels, **options: Any) -> None:
        self.run = run
        self._held_models = models
        self.scope = Scope.SCRIPT
        self.is_in_loss = False
        self.is_only_process = False  # for code that would cut its own part out of a whole batch
        self.is_filler = False  # of the micro-batch that is being trained on
        self.takes_trl_counts = False  # so that what TRL makes of its gathers is brought together afterwards
        self.num_backwards = self.num_gathers = 0
        self.around_backward: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.rows_of_last_batch: int | None = None  # in an evaluation, if it is a short one
        self._seed = seed
        self._checked_datasets: set[int] = set()  # the ids of those whose samples the workers have compared
        self._loader_in_use: DealtLoader | None = None  # by a loop of the script's or a library's
        self._has_warned = False
        super().__init__(**options)

    @property
    def process_index(self) -> int:
        return 0 if self.is_only_process else super().process_index

    @contextlib.contextmanager
    def working_on(self, scope: Scope, *, in_loss: bool | None = None) -> Iterator[None]:
        before = (self.scope, self.is_in_loss)
        self.scope, self.is_in_loss = scope, self.is_in_loss if in_loss is None else in_loss
        try:
            yield
        finally:
            self.scope, self.is_in_loss = before

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        model = super().prepare_model(model, False, evaluation_mode=True)
        self._held_models.prepare(model, is_trained=not evaluation_mode)
        return model

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> torch.optim.Optimizer:
        """Prepare an optimizer without moving its state, which a sharded one could not hand over."""
        inner = optimizer
        while isinstance(inner, accelerate.optimizer.AcceleratedOptimizer):
            inner = inner.optimizer
        self.run.prepare(inner)
        return super().prepare_optimizer(optimizer, device_placement=False)  # type: ignore[no-any-return]

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None) -> DealtLoader:
        """Deal a loader that shuffles as under Accelerate, by the seed and the epoch alone."""
        batches = batch_sampler_of(data_loader)
        sampler = getattr(batches, "sampler", None)
        if isinstance(sampler, RandomSampler) and self.use_seedable_sampler:
            batches.sampler = SeedableRandomSampler(
                sampler.data_source,
                sampler.replacement,
                _torch.given_num_samples(sampler),
                sampler.generator,
                data_seed=self.dataloader_config.data_seed,
            )
        return self.deal(data_loader)

    def deal(self, loader: Iterable[Any]) -> DealtLoader:
        if isinstance(loader, DealtLoader):
            return loader
        outer = [self.scope]

        def on_batch(is_filler: bool | None) -> None:
            if self.scope in (Scope.SCRIPT, Scope.ALONE):
                outer[0] = self.scope
            self.scope = {None: outer[0], False: Scope.BATCH, True: Scope.FILLER}[is_filler]
            self._loader_in_use = None if is_filler is None else dealt

        dealt = DealtLoader(loader, self.run, self._seed, on_batch, self._checked_datasets)
        return dealt

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Do nothing, since only `UpdateReplay` knows which micro-batch is this worker's last."""
        return contextlib.nullcontext()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Add a loss's gradients up over the workers. The Trainer has divided it as one process would."""
        self.num_backwards += 1
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        if (num_parts := self.run.integration.num_sequence_parts) > 1:
            scaled = scaled / num_parts
        with self.around_backward():
            self.run.backward(scaled, 0 if self.is_filler else 1, batch=(), reduction="sum", **options)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self.unscale_gradients()
        return self.run.clip_grad_norm_(parameters, max_norm, norm_type)

    def wait_for_everyone(self) -> None:
        self.run.barrier()

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
    ) -> Any:
        if self.scope is Scope.SCRIPT:
            return super().pad_across_processes(tensor, dim, pad_index, pad_first)
        if self._is_alone():
            return tensor

        def pad(own: torch.Tensor) -> torch.Tensor:
            if not -own.ndim <= dim < own.ndim:
                return own
            shape = list(own.shape)
            shape[dim] = max(self.run.integration.exchange("padding", shape[dim])) - shape[dim]
            padding = own.new_full(shape, pad_index)
            return torch.cat([padding, own] if pad_first else [own, padding], dim)

        return map_tensors(pad, tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self.scope is Scope.SCRIPT:
            return super().reduce(tensor, reduction, scale)
        rows = self.gather(map_tensors(lambda own: own[None], tensor))
        totals = map_tensors(lambda own: own.sum(0) / len(own) if reduction == "mean" else own.sum(0), rows)
        return totals if scale == 1 else map_tensors(lambda own: own * scale, totals)

    def gather(self, tensor: Any) -> Any:
        if self.scope is Scope.SCRIPT:
            return super().gather(tensor)
        if self._is_alone() or self.run.data_size == 1:
            return tensor
        columns = zip(*map(leaves, self._from_real_batches(tensor)), strict=True)
        return map_leaves(lambda _: torch.cat([torch.atleast_1d(own) for own in next(columns)]), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.scope is Scope.SCRIPT:
            return super().gather_for_metrics(input_data, use_gather_object)
        as_objects = use_gather_object or not all(map(torch.is_tensor, leaves(input_data)))
        if self._is_alone() or self.run.data_size == 1:
            return _first_rows(input_data, self.rows_of_last_batch, as_objects)
        if as_objects:
            return [item for own in self._from_real_batches(input_data) for item in own]
        return self.gather(input_data)

    def _is_alone(self) -> bool:
        """Say whether a gather is to return this worker's value alone, as it would in one process.

        Inside a step that holds for TRL's own code, whose counts are replayed, and not for a subclass's. Both
        call the same object, so only the caller's module tells them apart.
        """
        if self.scope is Scope.ALONE:
            return True
        if not (self.is_in_loss and self.takes_trl_counts):
            return False
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is globals():
            frame = frame.f_back
        return frame is not None and frame.f_globals.get("__name__", "").startswith("trl.")

    def _from_real_batches(self, value: Any) -> list[Any]:
        self.num_gathers += 1
        if self._loader_in_use is not None:
            self._loader_in_use.was_pooled = True
        if self.is_in_loss and not self._has_warned:
            self._has_warned = True
            warn(
                "a gather inside the Trainer's step joins the micro-batches that the workers have at that "
                "moment. Totals come out as in one process, but a loss or a mean that is made from it does "
                "not; make those from the micro-batch alone"
            )
        own = [] if self.scope is Scope.FILLER else [map_tensors(torch.Tensor.detach, value)]
        return [value for others in self.run.integration.exchange("gather", own) for value in others]


def batch_sampler_of(loader: object) -> Any:
    """Return a loader's batch sampler. With `batch_size=None`, its sampler may be one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batches is None else batches


def _first_rows(value: Any, count: int | None, as_objects: bool) -> Any:
    """Cut a value to the last batch's rows. The Trainer repeats that batch's loss as if it were full."""
    if count is None:
        return value
    return value[:count] if as_objects else map_tensors(lambda own: own[:count] if own.ndim else own, value)
