"""`save_state` and `load_state`, on the core's checkpoint store."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from abreast import rng
from abreast.checkpoint import compressors, folder
from abreast.checkpoint.checks import check_equal, check_tensors, copied, explained, load_weights
from abreast.checkpoint.lineage import Overwriting
from abreast.checkpoint.optimizers import own_state
from abreast.checkpoint.snapshot import State
from abreast.checkpoint.store import Store
from abreast.checkpoint.writing import writing
from abreast.comm import Call, Op, WorkerGroup
from abreast.compat.options import ProjectConfiguration
from abreast.compat.prepared import Prepared
from abreast.compat.wrappers import Accumulation
from abreast.errors import CheckpointError
from abreast.stateful import Stateful


@dataclass
class Saver:
    workers: WorkerGroup
    project: ProjectConfiguration
    prepared: Prepared
    accumulation: Accumulation
    scaler: torch.amp.GradScaler | None

    def save(self, output_dir: str | os.PathLike[str] | None) -> str:
        project, rank = self.project, self.workers.rank
        if project.automatic_checkpoint_naming:
            output_dir = self._automatic_root() / f"checkpoint_{project.iteration}"
        elif output_dir is None:
            raise ValueError(
                "save_state needs output_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
            )
        project.iteration += 1
        own = _OwnState(self)
        if rank:
            Store(own.alone, Overwriting()).save(own, Path(output_dir, f"process-{rank}"), keep=1)
            return str(output_dir)
        written = Store(own.alone, Overwriting()).save(_CommonState(self), output_dir, keep=1)
        _show_weights(written)
        if project.automatic_checkpoint_naming and project.total_limit:
            for _, path in self._automatic_folders()[: -project.total_limit]:
                if path != written.parent and folder.newest_first(path):
                    shutil.rmtree(path)
        return str(output_dir)

    def load(self, input_dir: str | os.PathLike[str] | None) -> None:
        project, workers = self.project, self.workers
        workers.barrier(Call(Op.LOAD_STATE), everyone=True)  # the main process may still have been saving
        if input_dir is None:
            if not project.automatic_checkpoint_naming:
                raise ValueError(
                    "load_state needs input_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
                )
            whole = [
                (number, path) for number, path in self._automatic_folders() if folder.newest_first(path)
            ]
            number, input_dir = whole[-1] if whole else (-1, self._automatic_root())
            project.iteration = number + 1
        if list(Path(input_dir).glob("random_states_*.pkl")) and not folder.newest_first(Path(input_dir)):
            raise CheckpointError(
                f"{input_dir} was written by Accelerate, as pickles; load its model.safetensors by hand"
            )
        Store(workers, Overwriting()).load(_CommonState(self), input_dir, missing_ok=False)
        if workers.rank:
            own = _OwnState(self)
            Store(own.alone, Overwriting()).load(
                own, Path(input_dir, f"process-{workers.rank}"), missing_ok=True
            )

    def _automatic_root(self) -> Path:
        return Path(self.project.project_dir or ".", "checkpoints")

    def _automatic_folders(self) -> list[tuple[int, Path]]:
        paths = self._automatic_root().glob("checkpoint_*")
        return sorted(
            (int(m[1]), path) for path in paths if (m := re.fullmatch(r"checkpoint_(\d+)", path.name))
        )


def _show_weights(checkpoint: Path) -> None:
    """Scripts look for them where Accelerate puts them. A file system with no links gets a copy."""
    new = checkpoint.with_name(f".{folder.WEIGHTS}.link")
    new.unlink(missing_ok=True)
    try:
        new.symlink_to(Path(checkpoint.name, folder.WEIGHTS))
    except OSError:
        with writing(checkpoint.parent, "a copy of the weights"):
            shutil.copyfile(checkpoint / folder.WEIGHTS, new)
    new.replace(checkpoint.with_name(folder.WEIGHTS))


class _OwnState:
    """What differs by process: random generators, and the compressors' residuals."""

    is_sharded = continues_the_run = False

    def __init__(self, saver: Saver) -> None:
        self.alone = WorkerGroup(None, saver.workers.device)
        self._compressors = saver.prepared.compressors()
        self._step = saver.accumulation.step

    def collect(self) -> tuple[list[State], State]:
        states = [compressors.collect(compressor, self.alone) for compressor in self._compressors]
        return [], {"step": self._step, "compressors": states, "random": rng.get_state(self.alone.device)}

    def check(self, saved: State) -> None:
        with explained():
            check_equal("the number of models", len(saved["compressors"]), len(self._compressors))

    def restore(self, saved: State) -> None:
        self.restore_compressors(saved)
        rng.set_state(copied(saved["random"]), self.alone.device)

    def restore_compressors(self, saved: State) -> None:
        for compressor, state in zip(self._compressors, saved["compressors"], strict=True):
            compressors.restore(compressor, state, self.alone)


class _CommonState:
    """The main process's state. A process that saved nothing of its own takes its compressors' too."""

    is_sharded = continues_the_run = False

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._own = _OwnState(saver)
        self._models = saver.prepared.plain_models()
        self._parts: dict[str, list[Stateful]] = {
            "optimizers": list(saver.prepared.optimizers),
            "schedulers": list(saver.prepared.schedulers),
            "loaders": list(saver.prepared.loaders),
            "registered objects": saver.prepared.registered,
            "loss scalers": [saver.scaler] if saver.scaler else [],
        }

    def collect(self) -> tuple[list[State], State]:
        _, state = self._own.collect()
        state["accelerator"] = {
            kind: [part.state_dict() for part in parts] for kind, parts in self._parts.items()
        }
        return [model.state_dict() for model in self._models], state

    def check(self, saved: State) -> None:
        with explained():
            check_equal("the writer", "Accelerator" if "accelerator" in saved else "Run", "Accelerator")
            check_equal("the number of models", len(saved["models"]), len(self._models))
            for model, old in zip(self._models, saved["models"], strict=True):
                check_tensors(model.state_dict(), old)
            counts = {kind: len(states) for kind, states in saved["accelerator"].items()}
            registered = "registered objects"
            check_equal(f"the number of {registered}", counts[registered], len(self._parts[registered]))
            # These may be left out, as when a checkpoint is only evaluated.
            for kind in ("optimizers", "schedulers", "loss scalers"):
                if len(self._parts[kind]) > counts[kind]:
                    check_equal(f"the number of {kind}", counts[kind], len(self._parts[kind]))

    def restore(self, saved: State) -> None:
        for model, state in zip(self._models, saved["models"], strict=True):
            load_weights(model, state)
        for kind, parts in self._parts.items():
            for part, state in zip(parts, saved["accelerator"][kind], strict=False):
                part.load_state_dict(copied(state))
        for optimizer in self._saver.prepared.optimizers:
            own_state(optimizer.optimizer)
        self._saver.accumulation.step = saved["step"]
        if self._saver.workers.rank == 0:
            self._own.restore(saved)
        else:
            self._own.restore_compressors(saved)
