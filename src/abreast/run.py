"""`Run`, the front door: it checks arguments, and delegates."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from abreast import _torch
from abreast import compression as compressors
from abreast.checkpoint.store import Store
from abreast.comm import Team
from abreast.compression import Compressor
from abreast.data import gather as gathering
from abreast.data.loader import Loader
from abreast.data.opening import open_source
from abreast.engine import Engine
from abreast.errors import MismatchError, check_choice, check_count, check_positive
from abreast.grads.data_parallel import DataParallel
from abreast.optim.clip import clip_grad_norm_
from abreast.report import Log, plain_values
from abreast.sequence.mesh import SequenceMesh
from abreast.world import join_world

T = TypeVar("T")


class Run:
    """One training run, on however many workers there are. Every worker must make it.

    It adopts an initialised process group, makes one from the launcher's environment, or runs alone.

    Args:
        seed: governs data order and the workers' random streams inside the loop.
        device: by default this worker's accelerator, or else the CPU.
        precision: "bf16" or "fp16" runs prepared models under autocast; "fp16" also scales the loss.
        compression: "fp16", "bf16", "int8", "powersgd", a `PowerSGD`, or your own `Compressor`.
        shard_optimizer: each worker keeps and updates only its part of the optimizer's state.
        sequence_parallel: groups of this many workers share each sequence.
        sync_batch_norm: BatchNorm takes its statistics over the global batch.
        transport: "torch" turns shared memory off.
        timeout: seconds to wait for another worker before ending the job.
        log_dir: where `log` writes.
        tensorboard: whether `log` also writes TensorBoard's files.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        device: str | torch.device | None = None,
        precision: str | None = None,
        compression: str | Compressor | None = None,
        shard_optimizer: bool = False,
        sequence_parallel: int = 1,
        sync_batch_norm: bool = True,
        transport: str = "auto",
        timeout: float = 1800,
        log_dir: str | os.PathLike[str] = "logs",
        tensorboard: bool = False,
    ) -> None:
        if precision is None and os.environ.get("ABREAST_PRECISION", "no") != "no":
            precision = os.environ["ABREAST_PRECISION"]  # abreast launch --mixed-precision
        check_count("seed", seed, 0)
        check_choice("precision", precision, (None, "bf16", "fp16"))
        check_choice("shard_optimizer", shard_optimizer, (False, True))
        check_count("sequence_parallel", sequence_parallel)
        check_choice("sync_batch_norm", sync_batch_norm, (False, True))
        check_choice("transport", transport, ("auto", "torch"))
        check_positive("timeout", timeout)
        compressor = compressors.resolve(compression)
        self._log = Log(log_dir, tensorboard)

        world = join_world(device, timeout)
        self.rank: int = world.rank
        self.local_rank: int = world.local_rank
        self.world_size: int = world.size
        self.device: torch.device = world.device
        self.is_main: bool = world.rank == 0

        group = torch.distributed.group.WORLD if world.size > 1 else None
        self._team = team = Team(group, world.device, share_memory=transport == "auto", timeout=timeout)
        settings = {
            "seed": int(seed),
            "precision": precision,
            "compression": compressors.describe(compressor),
            "shard_optimizer": shard_optimizer,
            "sequence_parallel": sequence_parallel,
            "sync_batch_norm": sync_batch_norm,
        }
        self._check_same("Run", settings)
        self._mesh = SequenceMesh(team, sequence_parallel, share_memory=transport == "auto")
        self.data_rank: int = world.rank // sequence_parallel
        self.data_size: int = world.size // sequence_parallel
        self._engine = Engine(
            team,
            self._mesh.team,
            seed=int(seed),
            precision=precision,
            compressor=compressor,
            shard_optimizer=shard_optimizer,
            sync_batch_norm=sync_batch_norm,
        )
        self._store = Store(team, self._engine.contents)
        self._started = time.monotonic()
        self._waited_at_start, self._sent_at_start = team.watchdog.wait_seconds, self._bytes_sent()
        self._closed = False

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def step(self) -> int:
        """Updates applied so far. Optimizers that each step once in a turn make one update."""
        return self._engine.updates.count

    @property
    def should_stop(self) -> bool:
        """True on all workers, from the same update on, once any has had SIGTERM or SIGUSR1.

        The signals are caught from the first time this is read.
        """
        stop = self._team.stop
        stop.listen()
        return stop.heard if self.world_size == 1 else stop.agreed

    @property
    def transport(self) -> str:
        """What carries the gradients: "shared memory", a backend such as "gloo", or "none" when alone."""
        return self._team.data.name

    @property
    def sequence_group(self) -> Any:
        """The process group of the workers that share this one's sequences; None with no process group."""
        return self._mesh.group

    def prepare(self, *objects: Any) -> Any:
        """Take in models, optimizers, loaders and schedulers. Every worker must call it alike.

        They come back in the same order, one object bare. Only loaders are new objects.
        """
        kinds = self._team.agree("prepare", lambda: [self._kind(item) for item in objects])
        self._check_same("prepare", {"the list of objects": kinds})
        results, schedulers = list(objects), self._engine.contents.schedulers
        for kind in ("loader", "model", "optimizer", "scheduler"):  # a refused loader changes nothing
            for index, item in enumerate(objects):
                if kinds[index] != kind:
                    continue
                if kind == "loader":
                    if not any(item is other for other in self._engine.contents.loaders):
                        results[index] = self._prepare_loader(item, "samples", "exact")
                elif kind == "model":
                    self._mesh.adapt(_torch.uncompiled(item))
                    self._engine.add_model(item)
                elif kind == "optimizer":
                    self._engine.add_optimizer(item)
                elif not any(item is other for other in schedulers):
                    schedulers.append(item)
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_loader(self, loader: Iterable[Any], *, split: str = "samples", tail: str = "exact") -> Loader:
        """Prepare a loader, with options. Every worker must call it alike.

        Args:
            split: "samples" cuts each batch into shares, "batches" deals whole batches in turn, and
                "none" takes the loader as already yielding this worker's data.
            tail: "exact" gives a worker that has nothing a filler, "pad" fills the last batches from
                the epoch's start, and "ragged" does neither, for training inside `join()`.
        """
        return self._prepare_loader(loader, split, tail)

    def backward(self, loss: torch.Tensor, weight: Any = None, *, retain_graph: bool = False) -> None:
        """Add Σ weight · ∇loss / Σ weight, over workers and the window, to `.grad`. All must call it.

        `loss` is a mean over `weight` items: by default, the samples of the current batch. Weight 0
        adds nothing, even if the loss is NaN.
        """
        self._engine.backward(loss, weight, retain_graph)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here pool, without communicating, with the first one after it."""
        engine = self._engine
        before, engine.holding = engine.holding, True
        try:
            yield
        finally:
            engine.holding = before

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The run's precision, for code outside a prepared model's forward."""
        dtype = self._engine.autocast_dtype
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def clip_grad_norm_(
        self, parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Clip by the global norm, and return that norm. It does not communicate."""
        self._engine.check_window_closed("clip_grad_norm_")
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def mean(self, value: Any, weight: Any = None) -> torch.Tensor:
        """The weighted mean over workers, with `weight` as in `backward`. Every worker must call it."""
        return gathering.mean(value, self._engine.weight(weight), self._team)

    def gather(self, value: Any) -> Any:
        """Per-sample values of the current batch from all workers, in order. Every worker must call it.

        Fillers and padding are dropped. Tensors, arrays and lists of objects are joined along their
        first axis, inside any dicts and tuples; a single value gives one entry per worker.
        """
        return gathering.gather(value, self._team, self._engine.cursor, self._mesh.team.size)

    def join(self) -> contextlib.AbstractContextManager[None]:
        """Train on a loader with `tail="ragged"`. Every worker must enter.

        A worker that runs dry serves the others' calls with weight 0. At the end of each pass and on
        leaving, all hold the same weights, buffers, optimizer and scheduler state.
        """
        return self._engine.join.context()

    def split_sequence(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """This worker's part of each sequence, and the number of its scored tokens.

        `batch` has `input_ids`, and optionally `labels`, `attention_mask` and `position_ids`.
        """
        self._engine.sequence_was_split = True
        part, num_targets = self._mesh.split(batch)
        return part, 0 if self._engine.cursor.is_filler() else num_targets

    def register(self, **objects: Any) -> None:
        """Add objects with `state_dict` and `load_state_dict` to checkpoints, under these names."""
        for name, item in objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(
                    f"cannot register {name}, a {type(item).__name__}; give it state_dict and load_state_dict"
                )
        self._engine.contents.registered.update(objects)

    def save(self, folder: str | os.PathLike[str], *, keep: int | None = 2) -> Path:
        """Write a new checkpoint into `folder`, and return its path. Every worker must call it.

        Older ones are then pruned to `keep` in all; None keeps every one.
        """
        return self._store.save(folder, keep)

    def load(self, folder: str | os.PathLike[str], *, missing_ok: bool = False) -> bool:
        """Continue from the newest whole checkpoint, and say if there was one. Every worker must call it."""
        return self._store.load(folder, missing_ok)

    def print(self, *values: Any, **options: Any) -> None:
        """`print` on worker 0, without breaking a progress bar."""
        if self.is_main:
            with tqdm.external_write_mode(file=options.get("file")):
                print(*values, **options)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record worker 0's values with the current step. Take `mean` of what differs by worker."""
        plain = plain_values(values)
        if self.is_main:
            self._log.write(plain, self.step)

    def progress(self, iterable: Iterable[T], **options: Any) -> "tqdm[T]":
        """A progress bar on worker 0. Options go to `tqdm`."""
        options["disable"] = options.get("disable", False) if self.is_main else True
        return tqdm(iterable, **options)  # type: ignore[no-any-return]

    def barrier(self) -> None:
        """Wait until every worker has called it."""
        self._team.exchange("barrier")

    def main_first(self) -> contextlib.AbstractContextManager[None]:
        """Worker 0 runs the block first. The others wait, for as long as it lives, and then run it."""
        return self._team.first(self.is_main)

    def stats(self) -> dict[str, float]:
        """This worker's totals since the run began. It does not communicate."""
        buckets, data = self._engine.reducer.buckets, self._engine.cursor.data_seconds
        waited = self._team.watchdog.wait_seconds - self._waited_at_start
        compressed = buckets.compressor is not None and buckets.sent_bytes
        return {
            "bytes_sent": self._bytes_sent() - self._sent_at_start,
            "compression_ratio": buckets.payload_bytes / buckets.sent_bytes if compressed else 1.0,
            "wait_seconds": waited,
            "data_seconds": data,
            "compute_seconds": time.monotonic() - self._started - waited - data,
        }

    def close(self) -> None:
        """Say where this worker's time went, and let go of models, threads and sockets."""
        if self._closed:
            return
        self._closed = True
        if self.step:
            line = "{data_seconds:.1f} s data, {compute_seconds:.1f} s compute, {wait_seconds:.1f} s waiting"
            sys.stderr.write(f"worker {self.rank}: {line.format(**self.stats())}\n")
        self._log.close()
        self._engine.release()
        self._mesh.close()
        self._team.close()

    def _bytes_sent(self) -> int:
        return self._team.bytes_sent + self._mesh.team.bytes_sent

    def _check_same(self, call: str, settings: dict[str, Any]) -> None:
        everyone = self._team.exchange(call, settings, everyone=True)
        for rank, other in everyone.items():
            for name, value in everyone[0].items():
                if other[name] != value:
                    raise MismatchError(
                        f"{call}: {name} is {value} on worker 0 but {other[name]} on worker {rank}; "
                        "give every worker the same"
                    )

    def _prepare_loader(self, loader: Any, split: str, tail: str) -> Loader:
        team, contents = self._team, self._engine.contents
        loader = loader.original if isinstance(loader, Loader) else loader
        with team.agreeing("prepare (loader)"):
            source = open_source(loader, split, tail, team, self.data_rank, self.data_size, contents.seed)
        contents.loaders.append(Loader(loader, source, self._engine.cursor))
        return contents.loaders[-1]

    def _kind(self, item: Any) -> str:
        name = type(item).__name__
        if isinstance(item, (DataParallel, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
            raise TypeError(
                f"cannot prepare a {name}, which would reduce twice; prepare the module inside it"
            )
        if isinstance(item, torch.nn.Module):
            for key, tensor in item.state_dict(keep_vars=True).items():
                if torch.nn.parameter.is_lazy(tensor) or getattr(tensor, "is_meta", False):
                    raise ValueError(
                        f"{key} has no values yet; run one forward, or load weights, before prepare"
                    )
            return "model"
        if isinstance(item, torch.optim.Optimizer):
            self._engine.updates.check(item)
            return "optimizer"
        if isinstance(item, (torch.utils.data.DataLoader, Loader)):
            return "loader"
        if all(hasattr(item, attribute) for attribute in ("step", "state_dict", "optimizer")):
            return "scheduler"
        raise TypeError(
            f"cannot prepare a {name}; give a model, optimizer, DataLoader or scheduler "
            "(other iterables go to prepare_loader, and other state to register)"
        )
