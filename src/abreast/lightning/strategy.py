"""`AbreastStrategy`, which puts Lightning's Trainer on a `Run`."""

import contextlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from abreast._util import shards
from abreast._util.nested import map_tensors
from abreast._util.overrides import replaced
from abreast.comm.unshard import assemble
from abreast.data.loader import Loader
from abreast.data.source import leave_epoch_to_script
from abreast.errors import warn
from abreast.lightning import packages, refusals, resuming
from abreast.lightning.loaders import LightningLoader, end_passes, end_passes_in_time, loaders_of
from abreast.lightning.together import keep_together
from abreast.lightning.whole_values import WholeValues
from abreast.metrics.pooling import Extent
from abreast.run.run import Run

_Base: Any = Any if TYPE_CHECKING else object  # `packages.strategy_class` adds the real one

PROGRESS = "abreast"  # our key in a checkpoint
_NEEDLESS_ADVICE = (
    "It is recommended to use `self.log",
    "You're resuming from a checkpoint that ended before",
    "a loader is iterated between run.save",
)


class AbreastStrategy(_Base):
    """Gives, on any number of workers, the result of Lightning's Trainer in one process.

    Each batch of a loader is shared among the workers. The arguments are those of `abreast.Run`, and the
    attribute `run` is the run of the Trainer's latest call.
    """

    model: Any
    strategy_name = "abreast"
    is_distributed = False  # or Lightning would add a DistributedSampler, and average what is logged

    def __new__(cls, **run_options: Any) -> Any:
        is_complete = hasattr(cls, "parallel_devices")
        return object.__new__(cls if is_complete else packages.strategy_class(cls, packages.in_use()))  # type: ignore[arg-type]

    def __init__(self, **run_options: Any) -> None:
        refusals.check_options(run_options)
        super().__init__()
        self.num_nodes = 1
        self.run: Run = None  # type: ignore[assignment]
        self._run_options = run_options
        self._is_open = False
        self._run_of_model: Run | None = None
        self._until_trained = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self._to_resume: dict[str, Any] | None = None
        self._last_progress: dict[str, Any] | None = None  # of a fit that has ended

    # The workers

    def _configure_launcher(self) -> None:
        """Start the other workers as Lightning's DDP does, unless a launcher has."""
        self.__class__ = packages.strategy_class(type(self).__bases__[0], (packages.of(self.accelerator),))
        if not (self.cluster_environment.creates_processes_externally or dist.is_initialized()):
            launchers = self._lightning("strategies.launchers")
            count = len(self.parallel_devices)
            self._launcher = launchers._SubprocessScriptLauncher(
                self.cluster_environment, count, self.num_nodes
            )

    def setup_environment(self) -> None:
        if "NODE_RANK" in os.environ and "LOCAL_RANK" in os.environ:  # Lightning's launcher leaves this out
            rank = int(os.environ["NODE_RANK"]) * len(self.parallel_devices) + int(os.environ["LOCAL_RANK"])
            os.environ.setdefault("RANK", str(rank))
        if not (self._is_open and self._has_shards):
            self._close()
            self.run, self._is_open = Run(device=self._choose_device(), **self._run_options), True
        self._values = WholeValues(self.run, self.lightning_module.trainer)
        if self.run.world_size % len(self.parallel_devices):
            warn(
                f"the launcher has started {self.run.world_size} workers; Trainer(devices=...) has no effect"
            )
        self._lightning("utilities.rank_zero").rank_zero_only.rank = self.run.rank
        for start in _NEEDLESS_ADVICE:
            warnings.filterwarnings("ignore", start)
        super().setup_environment()

    def _lightning(self, module: str) -> Any:
        """Return a module of the package that the Trainer is from."""
        return packages.load(packages.of(self.accelerator), module)

    def _choose_device(self) -> torch.device | str:
        """Take this worker's of the Trainer's devices, or of their kind if there are more workers."""
        devices, local_rank = self.parallel_devices, int(os.environ.get("LOCAL_RANK", 0))
        is_listed = int(os.environ.get("LOCAL_WORLD_SIZE", len(devices))) <= len(devices)
        return devices[local_rank] if is_listed and local_rank < len(devices) else devices[0].type

    @property
    def root_device(self) -> torch.device:
        return self.run.device if self.run else self.parallel_devices[0]

    @property
    def global_rank(self) -> int:
        return self.run.rank if self.run else super().global_rank

    @property
    def world_size(self) -> int:
        return self.run.world_size if self.run else super().world_size

    def barrier(self, name: str | None = None) -> None:
        self._exchange(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._exchange(obj if self.global_rank == src else None)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._exchange(bool(decision))
        return False not in decisions if all else True in decisions

    def reduce(self, tensor: Any, group: object = None, reduce_op: Any = "mean") -> Any:
        """Return what one process has. A sum of what no batch has given is one over the workers."""
        is_sum = str(getattr(reduce_op, "name", reduce_op)).lower() == "sum"
        if is_sum and self.run.integration.extent_of(tensor) is Extent.UNKNOWN:
            return self.run.sum(tensor, batch=() if self._values.batch is None else None)
        return self._values.of(tensor, "reduce")

    def all_gather(self, tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> Any:
        """Return what one process has: the rows of all workers in order, or a number's global value."""
        return self._values.of(tensor, "self.all_gather", sync_grads)

    def _exchange(self, value: Any) -> list[Any]:
        """Return every worker's value, also before the first run and after the last."""
        if self._is_open:
            return self.run.integration.exchange_with_all("Lightning", value)
        values = [value] * self.world_size
        if dist.is_initialized() and len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    @property
    def _has_shards(self) -> bool:
        return self.run.integration.shards_optimizers

    # The model and its data

    def model_to_device(self) -> None:
        module, run = self.lightning_module, self.run
        if not run.integration.shards_models:
            module.to(run.device)
        run.prepare(module)
        for inner in module.modules():  # as `to` does, which would give sharded parameters new data
            if isinstance(vars(inner).get("_device"), torch.device):
                inner._device = run.device

    def setup(self, trainer: Any) -> None:
        refusals.check_trainer(trainer, self.run.integration.shards_models, self.run.world_size)
        self.accelerator.setup(trainer)
        if self._run_of_model is not self.run:  # or else an earlier call has done this
            self.model = self.precision_plugin.convert_module(self.model)
            self.model_to_device()
            self._run_of_model = self.run
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            self.run.prepare(*self.optimizers, *(own.scheduler for own in self.lr_scheduler_configs))
        self.setup_precision_plugin()
        end_passes_in_time(trainer, self._undo)
        if self.run.integration.shards_models:
            self._undo.enter_context(replaced(self.precision_plugin, clip_grad_by_norm=self._clip_shards))
        if self.run.data_size > 1:
            keep_together(self, trainer, self._values, self._undo)

    def _clip_shards(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.run.clip_grad_norm_(self.precision_plugin.main_params(optimizer), max_norm)

    @property
    def _has_sharded_parameters(self) -> bool:
        return any(map(shards.is_sharded, self.lightning_module.parameters()))

    def process_dataloader(self, dataloader: Any) -> LightningLoader:
        if not isinstance(dataloader, Loader):
            leave_epoch_to_script(getattr(dataloader, "dataset", None))
            dataloader = self.run.prepare_loader(dataloader)
        trainer = self.lightning_module.trainer
        trains = not (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
        if trains and trainer.current_epoch:  # it was loaded anew, or training goes on
            end_passes(trainer.fit_loop)
            dataloader.set_epoch(trainer.current_epoch)
        return LightningLoader(dataloader, trains)

    def on_train_start(self) -> None:
        """Go to a checkpoint's place in the data, now that all loaders and optimizers are prepared."""
        saved, self._to_resume = self._to_resume, None
        if saved is not None:
            self._undo.push(self._until_trained)
            resuming.resume(self.run, self.lightning_module.trainer, saved, self._until_trained)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._until_trained.close()
        for loader in loaders_of(self.lightning_module.trainer.fit_loop):
            loader.is_trained_on = True

    def predict_step(self, *args: Any, **options: Any) -> Any:
        predictions = super().predict_step(*args, **options)
        is_whole = predictions is None or self.run.data_size == 1
        return predictions if is_whole else self._values.of_predictions(predictions)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        if not self._has_sharded_parameters:
            return state  # type: ignore[no-any-return]
        self.barrier()
        return map_tensors(lambda own: assemble(self.run.integration.workers, own, 0).cpu(), state)  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return an optimizer's state, or nothing if it is sharded, and so among our own files."""
        return {} if self._has_shards else super().optimizer_state(optimizer)  # type: ignore[no-any-return]

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        if checkpoint.get("optimizer_states") and (progress := self._progress()) is not None:
            checkpoint[PROGRESS] = progress
        if not self._is_open:
            super().save_checkpoint(checkpoint, *args, **options)
            return
        with self.run.integration.failing_together("writing a checkpoint"):
            super().save_checkpoint(checkpoint, *args, **options)

    def load_checkpoint(self, *args: Any, **options: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(*args, **options)
        if self.lightning_module.trainer.state.fn == "fit":
            self._to_resume = checkpoint.get(PROGRESS)
            if self._to_resume is None:
                warn("this checkpoint has no place in the data, so an epoch that it was inside starts afresh")
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            if state:
                optimizer.load_state_dict(state)

    def _progress(self) -> dict[str, Any] | None:
        trainer = self.lightning_module.trainer
        if not (self._is_open and self._is_fitting):
            return self._last_progress
        return resuming.dump(self.run, trainer)

    @property
    def _is_fitting(self) -> bool:
        trainer = self.lightning_module.trainer
        return bool(trainer.state.fn == "fit" and not trainer.state.finished and loaders_of(trainer.fit_loop))

    # Ending

    def on_train_end(self) -> None:
        self._last_progress = self._progress()

    def on_exception(self, exception: BaseException) -> None:
        self._undo.close()
        if self._is_open:
            self._is_open = False
            self.run.__exit__(type(exception), exception, None)

    def teardown(self) -> None:
        """Close the run, unless it holds shards, which later calls and checkpoints need."""
        self._undo.close()
        end_passes(self.lightning_module.trainer.fit_loop)
        if self.run is None or not self._has_shards:
            self._close()
            super().teardown()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.run.close()
