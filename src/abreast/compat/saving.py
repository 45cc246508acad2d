"""`save_state` and `load_state`, on the core's checkpoint store."""

import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from abreast import rng
from abreast.checkpoint import compressors, folder
from abreast.checkpoint.checks import check_equal, check_tensors, copied, explained, load_weights
from abreast.checkpoint.optimizers import own_state
from abreast.checkpoint.store import Store
from abreast.comm import Team
from abreast.errors import CheckpointError

if TYPE_CHECKING:
    from abreast.compat.accelerator import Accelerator


def save(accelerator: "Accelerator", output_dir: str | os.PathLike[str] | None) -> str:
    project, team = accelerator.project_configuration, accelerator._team
    if project.automatic_checkpoint_naming:
        output_dir = _automatic_root(accelerator) / f"checkpoint_{project.iteration}"
    elif output_dir is None:
        raise ValueError(
            "save_state needs output_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
        )
    project.iteration += 1
    alone = Team(None, team.device)
    if team.rank:
        Store(alone, _Own(accelerator)).save(Path(output_dir, f"process-{team.rank}"), keep=1)
        return str(output_dir)
    written = Store(alone, _Common(accelerator)).save(output_dir, keep=1)
    # Scripts look for the weights where Accelerate puts them.
    link = written.with_name(f".{folder.WEIGHTS}.link")
    link.unlink(missing_ok=True)
    link.symlink_to(Path(written.name, folder.WEIGHTS))
    link.replace(written.with_name(folder.WEIGHTS))
    if project.automatic_checkpoint_naming and project.total_limit:
        for _, path in _automatic(accelerator)[: -project.total_limit]:
            if path != written.parent and folder.newest_first(path):
                shutil.rmtree(path)
    return str(output_dir)


def load(accelerator: "Accelerator", input_dir: str | os.PathLike[str] | None) -> None:
    project, team = accelerator.project_configuration, accelerator._team
    team.exchange("load_state", everyone=True)  # the main process may still have been saving
    if input_dir is None:
        if not project.automatic_checkpoint_naming:
            raise ValueError(
                "load_state needs input_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
            )
        whole = [(number, path) for number, path in _automatic(accelerator) if folder.newest_first(path)]
        number, input_dir = whole[-1] if whole else (-1, _automatic_root(accelerator))
        project.iteration = number + 1
    if list(Path(input_dir).glob("random_states_*.pkl")) and not folder.newest_first(Path(input_dir)):
        raise CheckpointError(
            f"{input_dir} was written by Accelerate, as pickles; load its model.safetensors by hand"
        )
    Store(team, _Common(accelerator)).load(input_dir, missing_ok=False)
    if team.rank:
        Store(Team(None, team.device), _Own(accelerator)).load(
            Path(input_dir, f"process-{team.rank}"), missing_ok=True
        )


def _automatic_root(accelerator: "Accelerator") -> Path:
    return Path(accelerator.project_configuration.project_dir or ".", "checkpoints")


def _automatic(accelerator: "Accelerator") -> list[tuple[int, Path]]:
    paths = _automatic_root(accelerator).glob("checkpoint_*")
    return sorted((int(m[1]), path) for path in paths if (m := re.fullmatch(r"checkpoint_(\d+)", path.name)))


class _Own:
    """What differs by process: random generators, and the compressors' residuals."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = accelerator

    def collect(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        own, alone = self._accelerator, Team(None, self._accelerator.device)
        states = [compressors.collect(compressor, alone) for compressor in own._compressors()]
        return [], {"step": own.step, "compressors": states, "random": rng.get_state(own.device)}

    def check(self, saved: dict[str, Any]) -> None:
        with explained():
            check_equal("the number of models", len(saved["compressors"]), len(self._accelerator._models))

    def restore(self, saved: dict[str, Any], random: bool = True) -> None:
        own = self._accelerator
        for compressor, state in zip(own._compressors(), saved["compressors"], strict=True):
            compressors.restore(compressor, state, Team(None, own.device))
        if random:
            rng.set_state(copied(saved["random"]), own.device)


class _Common:
    """The main process's state. A process that saved nothing of its own takes its compressors' too."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = own = accelerator
        self._models: list[torch.nn.Module] = [
            own.unwrap_model(m, keep_torch_compile=False) for m in own._models
        ]
        self._parts: dict[str, list[Any]] = {
            "optimizers": own._optimizers,
            "schedulers": own._schedulers,
            "loaders": own._dataloaders,
            "registered objects": own._custom_objects,
            "loss scalers": [own.scaler] if own.scaler else [],
        }

    def collect(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        _, state = _Own(self._accelerator).collect()
        state["accelerator"] = {
            kind: [part.state_dict() for part in parts] for kind, parts in self._parts.items()
        }
        return [model.state_dict() for model in self._models], state

    def check(self, saved: dict[str, Any]) -> None:
        with explained():
            check_equal("the writer", "Accelerator" if "accelerator" in saved else "Run", "Accelerator")
            check_equal("the number of models", len(saved["models"]), len(self._models))
            for model, old in zip(self._models, saved["models"], strict=True):
                check_tensors(model.state_dict(), old)
            # Optimizers and loaders may be left out, as when a checkpoint is only evaluated.
            for kind, parts in self._parts.items():
                if kind == "registered objects" or (
                    kind != "loaders" and len(parts) > len(saved["accelerator"][kind])
                ):
                    check_equal(f"the number of {kind}", len(saved["accelerator"][kind]), len(parts))

    def restore(self, saved: dict[str, Any]) -> None:
        for model, state in zip(self._models, saved["models"], strict=True):
            load_weights(model, state)
        for kind, parts in self._parts.items():
            for part, state in zip(parts, saved["accelerator"][kind], strict=False):
                part.load_state_dict(copied(state))
        for optimizer in self._accelerator._optimizers:
            own_state(optimizer.optimizer)
        self._accelerator.step = saved["step"]
        _Own(self._accelerator).restore(saved, random=self._accelerator.is_main_process)
