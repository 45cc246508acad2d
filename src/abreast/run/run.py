"""`Run`, the library's main class. It checks arguments, and passes each call on to one of its parts."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from tqdm.auto import tqdm

from abreast import compression as compressors
from abreast._torch.compiler import eager
from abreast._util.stateful import Registrable, as_stateful
from abreast.checkpoint.storage import AnyPath, Location
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.topology import Topology
from abreast.compression import Compressor
from abreast.data.lengths import GivenLengths
from abreast.data.loader import Loader, MicroBatches
from abreast.errors import check_choice, check_positive
from abreast.launcher.world import join_world
from abreast.layers.autocast import autocast
from abreast.loss.weights import Weight
from abreast.metrics.meter import ExactMeter, Meter
from abreast.optim.clip import clip_grad_norm_
from abreast.parallel.bitwise.determinism import Determinism
from abreast.run import supervision
from abreast.run.log import Log, TrackerChoice
from abreast.run.parts import RunParts
from abreast.run.settings import Settings
from abreast.step.coupled_backward import Encode
from abreast.trackers import plain_values

T = TypeVar("T")
P = ParamSpec("P")


def _unwatched(method: Callable[Concatenate["Run", P], T]) -> Callable[Concatenate["Run", P], T]:
    """Pause the watch over the script's tensors while a method does the run's own work."""

    @functools.wraps(method)
    def call(run: "Run", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():  # as in a compiled model that calls `run.sum`
            return eager(call)(run, *args, **kwargs)  # type: ignore[no-any-return]
        with run._parts.watch.paused():  # noqa: SLF001
            return method(run, *args, **kwargs)

    return call


class Run:
    """One training run, on however many workers there are. Every worker must make it.

    It adopts an initialised process group, makes one from the launcher's environment, or runs alone.

    Args:
        seed: governs data order and the workers' random draws inside the loop. None follows torch's
            global generator, as a plain loop does, or is 0 in a script that never seeds torch.
        device: by default this worker's accelerator, or else the CPU.
        precision: "bf16" or "fp16" runs prepared models under autocast; "fp16" also scales the loss.
        compression: "fp16", "bf16", "int8", "powersgd", a `PowerSGD`, or your own `Compressor`.
        shard_optimizer: each worker keeps and updates only its part of the optimizer's state.
        shard_parameters: each worker holds only its part of the weights, gradients and optimizer state. A
            number shards within groups of that size, and replicates across them.
        offload: with `shard_parameters`, those parts stay on the host, where the optimizer steps them.
        tensor_parallel: groups of this many workers get the same samples, and split each layer.
        sequence_parallel: groups of this many workers share each sequence.
        sync_batch_norm: BatchNorm takes its statistics over the global batch.
        bitwise: with `loader.steps(chunk_size=...)`, the same bits on any number of workers. It sets torch
            to one thread and to deterministic kernels, until `close`.
        transport: "torch" turns shared memory off.
        timeout: seconds to wait for another worker before ending the job.
        trackers: what `log` feeds: "tensorboard", "wandb", "mlflow", or functions of `(values, step)`.
        log_dir: where `log` writes its files.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        compression: str | Compressor | None = None,
        shard_optimizer: bool = False,
        shard_parameters: bool | int = False,
        offload: bool = False,
        tensor_parallel: int = 1,
        sequence_parallel: int = 1,
        sync_batch_norm: bool = True,
        bitwise: bool = False,
        transport: str = "auto",
        timeout: float = 1800,
        trackers: TrackerChoice | Iterable[TrackerChoice] | None = (),
        log_dir: str | os.PathLike[str] = "logs",
    ) -> None:
        if precision is None and os.environ.get("ABREAST_PRECISION", "no") != "no":
            precision = os.environ["ABREAST_PRECISION"]  # abreast launch --mixed-precision
        check_choice("transport", transport, ("auto", "torch"))
        check_positive("timeout", timeout)
        supervisor = supervision.current()
        compressor = compressors.resolve(compression)
        given = Settings(
            seed,
            precision,
            compressor,
            shard_optimizer,
            sequence_parallel,
            sync_batch_norm,
            bitwise,
            shard_parameters,
            tensor_parallel,
            offload,
        )
        self._settings = settings = supervisor.choose_settings(given)

        world = join_world(device, timeout)
        self._workers = workers = WorkerGroup(
            world.process_group, world.device, share_memory=transport == "auto", timeout=timeout
        )
        workers.check_same(Call(Op.RUN), settings.describe())
        with workers.fail_together(Call(Op.RUN, "its trackers")):
            self._log = Log(log_dir, trackers)
        self._topology = topology = Topology(workers, settings.sequence_parallel, settings.tensor_parallel)
        self.rank: int = workers.rank
        self.local_rank: int = world.local_rank
        self.world_size: int = workers.size
        self.device: torch.device = workers.device
        self.is_main: bool = workers.rank == 0
        self.data_rank: int = topology.data_rank
        self.data_size: int = topology.data_size

        self._determinism = Determinism() if settings.bitwise else None
        self._parts = RunParts(topology, settings, self._log, supervisor)
        self.integration = self._parts.integration
        self._started = time.monotonic()
        self._waited_at_start, self._sent_at_start = workers.watch.wait_seconds, topology.bytes_sent
        self._closed = False

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if has_failed:
            self._log.mark_failed()
        self._close(check=not has_failed)

    @property
    def step(self) -> int:
        """Updates applied so far. Optimizers that each step once in a turn make one update."""
        return self._parts.progress.updates

    @property
    def should_stop(self) -> bool:
        """True on all workers, from the same update on, once any has had SIGTERM or SIGUSR1.

        The signals are caught from the first time this is read.
        """
        stop = self._workers.stop
        stop.listen()
        return stop.heard if self.world_size == 1 else stop.agreed

    @property
    def transport(self) -> str:
        """What carries the gradients: "shared memory", a backend such as "gloo", or "none" when alone."""
        return self._workers.transport.name

    @property
    def sequence_group(self) -> torch.distributed.ProcessGroup | None:
        """The process group of the workers that share this one's sequences; None with no process group."""
        return self._topology.sequence_process_group

    @_unwatched
    def prepare(self, *objects: Any) -> Any:
        """Take in models, optimizers, loaders and schedulers. Every worker must call it alike.

        They come back in the same order, one object bare. Only loaders are new objects.
        """
        results = self._parts.preparer.prepare(objects)
        self._parts.rescue.check_again()
        return results[0] if len(results) == 1 else tuple(results)

    @_unwatched
    def prepare_loader(
        self,
        loader: Iterable[Any],
        *,
        split: str = "samples",
        tail: str = "exact",
        lengths: GivenLengths | None = None,
        per_worker: bool = False,
    ) -> Loader:
        """Prepare a loader, with options. Every worker must call it alike.

        Args:
            split: "samples" cuts each batch into shares, and so does "shards", for a stream of which each
                worker reads only its own shards. "batches" deals whole batches in turn, and "none" takes the
                loader as already yielding this worker's data.
            tail: "exact" gives a worker that has nothing a filler, "pad" fills the last batches from
                the epoch's start, and "ragged" does neither, for training inside `join()`.
            lengths: a sequence with each sample's length, or a function of a sample that gives it. Shares
                are then balanced by their work, and `steps` takes `max_tokens`.
            per_worker: the script means to keep each worker's results apart, and so need not pool them.
        """
        check_choice("per_worker", per_worker, (False, True))
        prepared = self._parts.preparer.prepare_loader(loader, split, tail, per_worker, lengths)
        self._parts.rescue.check_again()
        return prepared

    def share(self, batch: T) -> T:
        """Return this worker's share of a global batch that all workers hold. Every worker must call it.

        The batch may be a tensor, an array, indices or a list of samples, or tuples and dicts of those. The
        call counts as a turn of a prepared loader, so a worker with no sample gets a filler. The share stays
        on the batch's device.
        """
        with self._parts.events.loading():
            return self._parts.sharer.share(batch, self._parts.events)  # type: ignore[no-any-return]

    @_unwatched
    def backward(
        self,
        loss: torch.Tensor,
        weight: Weight | None = None,
        *,
        batch: object = None,
        reduction: str = "mean",
        retain_graph: bool = False,
    ) -> None:
        """Add the gradient that a loss has on the global batch to `.grad`. Every worker must call it.

        Afterwards the loss and its terms hold the global batch's values, unless they are a micro-batch's.

        Args:
            loss: any formula over sums and means of this worker's samples.
            weight: takes the loss for one mean over so many items, whatever it was computed from. Weight 0
                adds nothing, even if the loss is NaN.
            batch: what a prepared loader yielded, for when the run cannot tell where the loss came from;
                `()` for data that came from no loader.
            reduction: "sum" takes the loss for one sum over the samples, whatever it was computed from.
            retain_graph: as in torch.
        """
        check_choice("reduction", reduction, ("mean", "sum"))
        self._parts.controller.backward(loss, weight, batch, reduction == "sum", retain_graph)

    @_unwatched
    def backward_coupled(
        self, step: MicroBatches, encode: Encode, loss_fn: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """Add the gradient of a loss over the global batch to `.grad`, in micro-batches. All must call it.

        Args:
            step: what `loader.steps(...)` has yielded.
            encode: takes a micro-batch to a tuple of tensors, with a row for each sample. It is called twice
                on each, with the same random numbers, and the first time without a graph.
            loss_fn: takes those tensors of the whole global batch to the loss, which is also returned.
        """
        self._parts.metrics.check_may_couple("backward_coupled")
        return self._parts.coupled(step, encode, loss_fn)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose backward passes pool, without communicating, with the first one after it."""
        return self._parts.controller.no_sync()

    def per_worker(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose code may use its own share's statistics, pairs and buffers, as under DDP.

        From then on, all workers take one worker's buffers after each reduction.
        """
        return self._parts.watch.per_worker()

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return a context with the run's precision, for code outside a prepared model's forward."""
        return autocast(self.device, self._settings.precision)

    @_unwatched
    def clip_grad_norm_(
        self, parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Clip by the global norm, and return that norm. With sharded parameters, all must call it."""
        self._parts.controller.check_reduced("clip_grad_norm_")
        return clip_grad_norm_(parameters, max_norm, norm_type, self._workers)

    @_unwatched
    def mean(self, value: Any, weight: Weight | None = None, *, batch: object = None) -> torch.Tensor:
        """Average a value over the workers, with `weight` and `batch` as in `backward`. All must call it."""
        return self._parts.metrics.mean(value, weight, batch)

    @_unwatched
    def sum(self, value: Any, *, batch: object = None) -> torch.Tensor:
        """Add up each worker's total over its samples, leaving fillers out. Every worker must call it.

        A tensor keeps its graph. `batch` is as in `backward`.
        """
        return self._parts.metrics.sum(value, batch)

    @_unwatched
    def gather(
        self, value: Any, *, batch: object = None, grad: bool = False, pad_value: float | None = None
    ) -> Any:
        """Join all workers' per-sample values of a batch or a whole pass, in order. All must call it.

        Fillers and padding are dropped. Tensors, arrays and lists of objects are joined along their
        first axis, inside any dicts and tuples; a single value gives one entry per worker.

        Args:
            batch: as in `backward`.
            grad: keeps the graph, for a loss over the global batch. Otherwise the result is detached.
            pad_value: fills the later axes up, where those differ by worker.
        """
        check_choice("grad", grad, (False, True))
        return self._parts.metrics.gather(value, batch, grad, pad_value)

    def meter(self) -> Meter:
        """Make a running mean over batches, which leaves fillers out and communicates only in `compute`."""
        kind = ExactMeter if self._settings.bitwise else Meter
        return kind(self._parts.metrics)

    def join(self) -> contextlib.AbstractContextManager[None]:
        """Train on a loader with `tail="ragged"`. Every worker must enter.

        A worker that is out of data takes part in the others' calls with weight 0. At the end of each pass
        and on leaving, all hold the same weights, buffers, optimizer and scheduler state.
        """
        if self._settings.bitwise:
            raise ValueError('join() does not go with bitwise=True; use tail="exact", which needs none')
        if self._parts.sharded.is_active or self._settings.shard_parameters:
            raise ValueError('join() does not go with shard_parameters or tensor_parallel; use tail="exact"')
        return self._parts.join.context()

    def gathered(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Return a context in which every worker has the model's whole, plain parameters.

        Every worker must enter, and worker 0's edits are kept. A model that is not sharded stays as it is.
        """
        return self._parts.sharded.gathered(model)

    @_unwatched
    def split_sequence(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Return this worker's part of each sequence, and the number of its scored tokens.

        `batch` has `input_ids`, and optionally `labels`, `attention_mask` and `position_ids`.
        """
        self._parts.controller.expect_sequence_weight()
        part, num_targets = self._parts.sequences.split(batch)
        return part, 0 if self._parts.tracker.is_filler_batch(batch) else num_targets

    def register(self, **objects: Registrable) -> None:
        """Add objects to checkpoints: dicts, random generators, and whatever has a `state_dict`."""
        self._parts.registry.registered.update(
            {name: as_stateful(name, item) for name, item in objects.items()}
        )

    @_unwatched
    def save(
        self, folder: Location, *, keep: int | None = 2, wait: bool = True, frozen: bool = True
    ) -> AnyPath:
        """Write a new checkpoint into `folder`, and return its path. Every worker must call it.

        Args:
            keep: this run's checkpoints in `folder` are then pruned to so many; None keeps every one.
            wait: False returns once the state is copied, before the path exists. The next `save`, `load`,
                `export` or `close` waits for the write, and raises its error.
            frozen: False leaves out the parameters that never trained.
        """
        self._parts.sharer.end_look()
        self._parts.script.check_together(Call(Op.SAVE, "results"))
        return self._parts.files.save(folder, keep, wait, frozen)

    @_unwatched
    def save_on_failure(self, folder: Location) -> None:
        """From now on, save the last whole update in `folder` if the job fails. Every worker must call it.

        When a worker dies, stalls or raises, or a signal would end it, those that are left write a checkpoint
        that `load` continues. It raises if a part of the state would be lost with its worker.
        """
        if supervision.current().keeps_checkpoints():
            self._parts.files.save_on_failure(folder)

    @_unwatched
    def load(self, folder: Location, *, missing_ok: bool = False, only: str | None = None) -> bool:
        """Continue from the newest whole checkpoint, and say if there was one. Every worker must call it.

        With `only="models"`, it takes the weights and buffers, and nothing else.
        """
        if only is None:
            self._parts.tracker.before_load()
        was_found = self._parts.files.load(folder, missing_ok, only)
        if was_found and only is None:
            self._log.go_back_to(self.step)
        return was_found

    @_unwatched
    def load_weights(self, model: torch.nn.Module, source: Location, *, revision: str | None = None) -> None:
        """Fill a prepared model from a safetensors file, a Hugging Face folder or a hub name.

        `revision` is a branch, tag or commit on the hub. Each worker reads only its own part. Every worker
        must call it.
        """
        self._parts.files.load_weights(model, source, revision)

    @_unwatched
    def export(self, model: torch.nn.Module, folder: Location, *, merge: bool = False) -> None:
        """Write whole weights as safetensors, as `from_pretrained` reads them. Every worker must call it.

        Of a PEFT model it writes the adapters or, with `merge`, the base with its LoRA adapters merged in.
        """
        self._parts.files.export(model, folder, merge)

    def print(self, *values: Any, **options: Any) -> None:
        """Print on worker 0, without breaking a progress bar."""
        self._parts.script.check()
        if self.is_main:
            with tqdm.external_write_mode(file=options.get("file")):
                print(*values, **options)

    @_unwatched
    def log(self, values: Mapping[str, Any]) -> None:
        """Give worker 0's values and the step to every tracker, with the run's speed since the last call.

        Take `mean` of what differs by worker.
        """
        self._parts.script.check()
        plain = plain_values(values)
        for observer in self._parts.observers:
            observer.on_log(plain, self.step)

    def progress(self, iterable: Iterable[T], **options: Any) -> "tqdm[T]":
        """Wrap an iterable in a progress bar that shows on worker 0. Options go to `tqdm`."""
        options["disable"] = options.get("disable", False) if self.is_main else True
        return tqdm(iterable, **options)  # type: ignore[no-any-return]

    def barrier(self) -> None:
        """Wait until every worker has called it."""
        self._parts.script.check_together(Call(Op.BARRIER))

    def main_first(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose block worker 0 runs first. The others wait for as long as it lives."""
        return self._workers.leaders_first(self.is_main)

    def stats(self) -> dict[str, float]:
        """Return this worker's times and bytes since the run began. It does not communicate."""
        data = self._parts.loaders.count_seconds() + self.integration.throughput.other_data_seconds
        waited = self._workers.watch.wait_seconds - self._waited_at_start
        return {
            "bytes_sent": self._topology.bytes_sent - self._sent_at_start,
            "compression_ratio": self._parts.controller.compression_ratio,
            "wait_seconds": waited,
            "data_seconds": data,
            "compute_seconds": time.monotonic() - self._started - waited - data,
        }

    def close(self) -> None:
        """Check the replicas, finish a save, say where the time went, and undo what `prepare` changed."""
        self._close(check=True)

    @_unwatched
    def _close(self, check: bool) -> None:
        if self._closed:
            return
        self._closed = True
        with contextlib.ExitStack() as afterwards:
            for observer in self._parts.observers:
                afterwards.callback(observer.close)
            afterwards.callback(self._release)
            afterwards.callback(self._parts.files.close)
            afterwards.callback(self._parts.rescue.finish, sys.exception())
            if check:
                self._parts.sharded.finish_serving()
                self._parts.sharer.end_look()
                self._parts.script.check()
                self._parts.controller.check_weights_now()
                self._parts.replicas.check_at_close()

    def _release(self) -> None:
        if self.step:
            line = "{data_seconds:.1f} s data, {compute_seconds:.1f} s compute, {wait_seconds:.1f} s waiting"
            sys.stderr.write(f"worker {self.rank}: {line.format(**self.stats())}\n")
        self._parts.controller.close()
        self._parts.loaders.release()
        self._parts.sequences.release()
        self._topology.close()
        if self._determinism is not None:
            self._determinism.release()
