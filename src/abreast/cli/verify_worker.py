"""The workers of `abreast verify`: they run the user's script, and record its first updates.

Usage: recorder FOLDER WORKERS UPDATES KEEP_DROPOUT SCRIPT [ARGS]. The run on one worker comes first.
"""

import dataclasses
import hashlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from abreast._util import shards
from abreast._util.progress import Progress
from abreast.checkpoint.checkpointer import Checkpointer, Loadable, Saveable
from abreast.checkpoint.storage import Location
from abreast.cli.verify_dropout import DropoutSwitch, wrap
from abreast.cli.verify_evidence import EvidenceCollector
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.transport import as_bytes
from abreast.comm.unshard import assemble
from abreast.data.batch_info import BatchInfo
from abreast.errors import AbreastError
from abreast.loss.weights import Weighing
from abreast.run import supervision
from abreast.run.log import Log
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.observers import Observer


class Recorder(supervision.Supervisor):
    """Takes charge of every run of the script, to record its updates and keep it from its checkpoints."""

    def __init__(self, folder: Path, num_workers: int, num_updates: int, keep_dropout: bool) -> None:
        self.is_reference = os.environ["WORLD_SIZE"] == "1"
        self.facts: set[str] = set()
        self.reduced_precision = False
        self.workers_per_share = 1  # of the latest run
        self.bitwise = False  # of the latest run
        self.num_updates = num_updates
        self.num_steps = 0
        self._num_workers = num_workers  # of the run that is compared with one worker's
        self._reference = folder / "1"
        self._folder = folder / os.environ["WORLD_SIZE"]
        self._folder.mkdir(exist_ok=True)
        self._dropout = DropoutSwitch(keep_dropout)

    def choose_settings(self, given: Settings) -> Settings:
        if given.compressor is not None:
            self.facts.add("compression")
        if not given.sync_batch_norm:
            self.facts.add("local batch norm")
        if given.tensor_parallel > 1:
            self.facts.add("split layers")
        if given.shard_parameters:
            self.facts.add("sharded parameters")
        self.bitwise = given.bitwise
        self.reduced_precision |= given.precision is not None
        if self.is_reference:
            given = dataclasses.replace(given, sequence_parallel=1, tensor_parallel=1, shard_parameters=False)
        self.workers_per_share = given.sequence_parallel * given.tensor_parallel
        return dataclasses.replace(given, compressor=None)

    def choose_observers(
        self, log: Log, workers: WorkerGroup, registry: Registry, progress: Progress
    ) -> list[Observer]:
        return [_StepObserver(self, workers, registry, progress)]

    def choose_checkpoints(self, given: Checkpointer) -> Checkpointer:
        return _NoCheckpoints(given.workers, self.facts, self._folder)

    def keeps_checkpoints(self) -> bool:
        self.facts.add("checkpoints")
        return False

    def choose_num_workers(self, actual: int) -> int:
        self.facts.add("trainer")
        return self._num_workers

    def admit_accelerator(self) -> None:
        raise AbreastError(
            "an Accelerator's result depends on the number of processes; verify needs abreast.Run"
        )

    def record_step(self, rank: int, record: dict[str, object]) -> dict[str, torch.Tensor]:
        """Write a step's record. On several workers, return the single worker's weights after that step."""
        name = f"{self.num_steps}.pt"
        self.num_steps += 1
        if rank == 0:
            torch.save(record, self._folder / name)
        if self._dropout.was_pooled:
            self.facts.add("dropout")
        (self._folder / f"facts-{rank}.json").write_text(json.dumps(sorted(self.facts)))
        if self.is_reference or not (self._reference / name).exists():
            return {}
        return torch.load(self._reference / name, mmap=True)["after"]


class _NoCheckpoints(Checkpointer):
    """Saves and loads nothing, so that both runs start afresh. `save` returns a scratch folder."""

    def __init__(self, workers: WorkerGroup, facts: set[str], scratch: Path) -> None:
        super().__init__(workers)
        self._facts, self._scratch = facts, scratch

    def save(self, contents: Saveable, root: Location, keep: int | None, wait: bool = True) -> Path:
        self._facts.add("checkpoints")
        return self._scratch

    def load(self, contents: Loadable, root: Location, missing_ok: bool, *, resumes: bool = False) -> bool:
        self._facts.add("checkpoints")
        return False


class _StepObserver(Observer):
    """Records the weights and gradients around each optimizer step, and ends the script after the last."""

    def __init__(
        self, recorder: Recorder, workers: WorkerGroup, registry: Registry, progress: Progress
    ) -> None:
        self._recorder = recorder
        self._workers = workers
        self._registry = registry
        self._progress = progress
        self._bitwise = recorder.bitwise
        self._record: dict[str, object] = {}
        self._evidence = EvidenceCollector(registry, workers.device)

    def on_batch(self, info: BatchInfo, data: object) -> None:
        self._evidence.record_batch(info, data)

    def on_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        self._evidence.record_backward(loss, info, weighing)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._evidence.has_drawn:
            self._recorder.facts.add("random")
        has_own_data = self._workers.rank % self._recorder.workers_per_share == 0
        own = self._evidence.take() | {"has_own_data": has_own_data}
        parameters = self._registry.parameters.by_name()
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        buffers = {
            f"{number}:{name}".removeprefix("0:"): buffer
            for number, model in enumerate(self._registry.models)
            for name, buffer in model.state_dict(keep_vars=True).items()
            if isinstance(buffer, torch.Tensor)
            and buffer.is_floating_point()
            and not isinstance(buffer, torch.nn.Parameter)
        }
        self._record = {
            "before": self._copy_whole(parameters),
            "gradients": self._copy_whole(gradients),
            "buffers": self._copy_whole(buffers),
            "evidence": list(self._workers.all_gather_object(Call(Op.VERIFY, "evidence"), own).values()),
            "drifted": self._find_drift(parameters),
            "reduced": self._recorder.reduced_precision,
            "bitwise": self._bitwise,
        }

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        recorder, parameters = self._recorder, self._registry.parameters.by_name()
        drifted = self._record["drifted"] or self._find_drift(parameters)
        self._record.update(
            after=self._copy_whole(parameters), update=max(self._progress.updates, 1), drifted=drifted
        )
        # Go on from the other run's weights, or Adam would blow rounding up into a difference.
        for name, value in recorder.record_step(self._workers.rank, self._record).items():
            if name in parameters and parameters[name].shape == value.shape:
                shards.local(parameters[name]).data.copy_(value[shards.own_box(parameters[name])])
        if drifted or recorder.num_steps >= recorder.num_updates * len(self._registry.optimizers):
            self._workers.barrier(Call(Op.VERIFY, "ending"))
            os._exit(0)  # not SystemExit: the script's `finally` blocks might write its results

    def _find_drift(self, parameters: dict[str, torch.Tensor]) -> str | None:
        """Name a parameter that differs between workers that hold the same shard of it, if there is one."""
        own = {(name, repr(shards.own_box(p))): _digest(shards.local(p)) for name, p in parameters.items()}
        first_seen: dict[tuple[str, str], bytes] = {}
        for other in self._workers.all_gather_object(Call(Op.VERIFY), own).values():
            for (name, box), digest in other.items():
                if first_seen.setdefault((name, box), digest) != digest:
                    return name
        return None

    def _copy_whole(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copy tensors to the CPU. Sharded ones are gathered on worker 0, and are empty on the others."""
        self._workers.barrier(Call(Op.VERIFY, "copying"))
        wholes = ((name, assemble(self._workers, tensor, 0)) for name, tensor in tensors.items())
        return {name: whole.detach().to_dense().to("cpu", copy=True) for name, whole in wholes}


def _save_unless_present(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Skip a script's own save if its file exists, so that trained weights are not replaced by early ones."""
    target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
    if not (isinstance(target, (str, os.PathLike)) and os.path.exists(target)):
        original(*args, **kwargs)


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(as_bytes(tensor.detach().cpu().contiguous()).numpy().data, digest_size=8).digest()


if __name__ == "__main__":
    supervision.install(
        Recorder(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "True")
    )
    wrap(torch, "save", _save_unless_present)
    wrap(safetensors.torch, "save_file", _save_unless_present)
    sys.argv = sys.argv[5:]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
