"""`AbreastStrategy`, which puts Lightning's Trainer on a `Run`."""

import contextlib
import inspect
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
from abreast.lightning import packages
from abreast.lightning.loaders import LightningLoader
from abreast.lightning.logged_values import GlobalLog, sync_metrics_in_steps
from abreast.run.run import Run

_Base: Any = Any if TYPE_CHECKING else object  # `packages.strategy_class` adds the real one

PROGRESS = "abreast"  # our key in a checkpoint
_REFUSED = {
    "device": "use Trainer(accelerator=...)",
    "bitwise": "it needs a loop of your own, over loader.steps(chunk_size=...)",
    "sequence_parallel": "it needs a loop of your own, with run.split_sequence",
    **dict.fromkeys(("log_dir", "trackers"), "use Trainer(logger=...)"),
}
_NEEDLESS_ADVICE = (
    "It is recommended to use `self.log",
    "You're resuming from a checkpoint that ended before",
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
        inspect.signature(Run).bind(**run_options)
        for name in run_options.keys() & _REFUSED.keys():
            raise ValueError(f"AbreastStrategy cannot take {name}; {_REFUSED[name]}")
        if run_options.get("precision") == "fp16":
            raise ValueError(
                'AbreastStrategy cannot take precision="fp16"; use Trainer(precision="16-mixed")'
            )
        super().__init__()
        self.num_nodes = 1
        self.run: Run = None  # type: ignore[assignment]
        self._run_options = run_options
        self._is_open = False
        self._loaders: list[LightningLoader] = []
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
        """Add up or average a value over the real samples, which gives what one process has."""
        batch = None if self._is_in_batch else ()
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in ("sum", "mean", "avg"):
            raise ValueError(f"AbreastStrategy cannot reduce by {name}; take it of self.all_gather(rows)")
        return self.run.sum(tensor, batch=batch) if name == "sum" else self.run.mean(tensor, batch=batch)

    def all_gather(self, tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> Any:
        """Return what one process has: the rows of all workers in order, or a number's global value."""
        if tensor.ndim == 0:
            return self.run.integration.on_whole_batch(tensor)
        return self.run.gather(tensor, grad=sync_grads)

    def _exchange(self, value: Any) -> list[Any]:
        """Return every worker's value, also before the first run and after the last."""
        if self._is_open:
            return self.run.integration.exchange_with_all("Lightning", value)
        values = [value] * self.world_size
        if dist.is_initialized() and len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    @property
    def _is_in_batch(self) -> bool:
        return getattr(self.lightning_module.trainer._results, "batch", None) is not None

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
        if self.run.integration.shards_models and getattr(self.precision_plugin, "scaler", None):
            raise ValueError('precision="16-mixed" does not go with sharded parameters; use "bf16-mixed"')
        self._loaders = []
        self.accelerator.setup(trainer)
        if not self._has_sharded_parameters:  # or else an earlier call has done this
            self.model = self.precision_plugin.convert_module(self.model)
            self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            self.run.prepare(*self.optimizers, *(own.scheduler for own in self.lr_scheduler_configs))
        self.setup_precision_plugin()
        if self.run.data_size > 1:
            count_rows = self._lightning("utilities.data").extract_batch_size
            self._undo.callback(GlobalLog(self.lightning_module, self.run, count_rows).remove)
            self._undo.enter_context(
                replaced(trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=self._stop_together)
            )
            self._undo.callback(sync_metrics_in_steps(self.lightning_module))

    @property
    def _has_sharded_parameters(self) -> bool:
        return any(map(shards.is_sharded, self.lightning_module.parameters()))

    def process_dataloader(self, dataloader: Any) -> LightningLoader:
        if not isinstance(dataloader, Loader):
            leave_epoch_to_script(getattr(dataloader, "dataset", None))
            dataloader = self.run.prepare_loader(dataloader)
        trainer = self.lightning_module.trainer
        is_scored = trainer.evaluating or trainer.sanity_checking or trainer.predicting
        self._loaders.append(LightningLoader(dataloader, trains=not is_scored))
        return self._loaders[-1]

    def on_train_start(self) -> None:
        """Go to a checkpoint's place in the data, now that all loaders and optimizers are prepared."""
        saved, self._to_resume, fit_loop = self._to_resume, None, self.lightning_module.trainer.fit_loop
        if saved is None:
            return
        self._end_passes(trains=True)
        self.run.integration.restore_progress(saved, self._loaders_in_order())
        iter(fit_loop._data_fetcher)
        batches = fit_loop.epoch_loop.batch_progress
        is_stream = fit_loop.max_batches == float("inf")
        if is_stream and batches.is_last_batch and fit_loop.epoch_loop.restarted_on_train_batch_end:
            batches.reset_on_run()  # Lightning would number the next epoch's batches on from this one's
            batches.current.completed -= 1  # it is about to count the saved batch

    def _loaders_in_order(self) -> list[Loader]:
        """List the loaders for training first. Lightning asks for them in another order when it resumes."""
        return [own.loader for own in sorted(self._loaders, key=lambda own: not own.trains)]

    def _stop_together(self) -> None:
        """Stand in for Lightning's broadcast and barrier before each batch, with one message."""
        if self.reduce_boolean_decision(self.lightning_module.trainer.received_sigterm, all=False):
            raise self._lightning("utilities.exceptions").SIGTERMException

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.lightning_module.trainer.fit_loop._restarting = False  # or this epoch's end would skip a plateau
        for loader in self._loaders:
            loader.mark_used()

    def predict_step(self, *args: Any, **options: Any) -> Any:
        predictions = super().predict_step(*args, **options)
        return None if predictions is None else self.run.gather(predictions)

    def _end_passes(self, trains: bool = False) -> None:
        for loader in self._loaders:
            if loader.trains == trains:
                loader.end_pass()

    on_validation_end = on_test_end = on_predict_end = _end_passes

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
        if not (self._is_open and any(loader.trains for loader in self._loaders)):
            return self._last_progress
        if trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
            for loader in (own for own in self._loaders if own.trains):
                loader.end_epoch()
        return self.run.integration.dump_progress(self._loaders_in_order())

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
        self._end_passes(trains=True)
        self._loaders = []
        if self.run is None or not self._has_shards:
            self._close()
            super().teardown()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.run.close()
