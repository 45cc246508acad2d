"""The workers of `abreast verify`: they run the user's script, and record its first updates.

Usage: recorder FOLDER UPDATES KEEP_DROPOUT SCRIPT [ARGS]. The run on one worker comes first.
"""

import functools
import hashlib
import inspect
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F

import abreast
from abreast import rng
from abreast.comm import messages
from abreast.comm.base import as_bytes
from abreast.compat import Accelerator
from abreast.engine import Engine
from abreast.optim.updates import Updates

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class Recorder:
    def __init__(self, folder: Path, num_updates: int, keep_dropout: bool) -> None:
        self._alone = os.environ["WORLD_SIZE"] == "1"
        self._reference = folder / "1"
        self._folder = folder / os.environ["WORLD_SIZE"]
        self._num_updates = num_updates
        self._keep_dropout = keep_dropout
        self._runs: list[abreast.Run] = []
        self._count = 0
        self._facts: set[str] = set()
        self._random: bytes | None = None

    def install(self) -> None:
        self._folder.mkdir(exist_ok=True)
        for owner, name, replacement in [
            (abreast.Run, "__init__", self._init),
            (abreast.Run, "save", lambda *_, **__: self._no_checkpoint(self._folder)),
            (abreast.Run, "load", lambda *_, **__: self._no_checkpoint(False)),
            (abreast.Run, "log", lambda *_, **__: None),
            (torch, "save", _keep_existing),
            (safetensors.torch, "save_file", _keep_existing),
            (Accelerator, "__init__", _refuse_accelerator),
            (Engine, "weight", self._weight),
            (Updates, "_step", self._step),
            (F, "scaled_dot_product_attention", self._attention),
            (torch.nn.RNNBase, "__call__", self._recurrent),
            *((F, name, self._dropout) for name in _DROPOUTS),
        ]:
            setattr(owner, name, _around(getattr(owner, name), replacement))

    def _init(self, original: Any, run: abreast.Run, **options: Any) -> None:
        if options.pop("compression", None) is not None:
            self._facts.add("compression")
        if self._alone:
            options.pop("sequence_parallel", None)
        original(run, **options)
        self._runs.append(run)

    def _no_checkpoint(self, result: Any) -> Any:
        self._facts.add("checkpoints")
        return result

    def _weight(self, original: Any, engine: Engine, given: Any) -> Any:
        if given is None:
            self._facts.add("default weight")
        return original(engine, given)

    def _drops(self, probability: float) -> float:
        if probability:
            self._facts.add("dropout")
        return probability * self._keep_dropout

    def _dropout(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments["p"] = self._drops(call.arguments["p"] * call.arguments["training"])
        return original(*call.args)

    def _attention(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return original(*args[:4], self._drops(args[4]), *args[5:], **kwargs)
        return original(*args, **kwargs | {"dropout_p": self._drops(kwargs.get("dropout_p", 0.0))})

    def _recurrent(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if module.training and module.num_layers > 1:
            module.dropout = self._drops(module.dropout)
        return original(module, *args, **kwargs)

    def _step(self, original: Any, updates: Updates, *args: Any, **kwargs: Any) -> Any:
        run = next(run for run in self._runs if run._engine.updates is updates)
        engine = run._engine
        parameters = dict(zip(engine.reducer.names, engine.reducer.parameters, strict=True))
        random = messages.encode(rng.get_state(run.device))
        if self._random not in (None, random) and engine.cursor.current and engine.cursor.current.turn > 1:
            self._facts.add("random")
        before, drifted = _copies(parameters), self._drifted(run, parameters)
        gradients = _copies({name: p.grad for name, p in parameters.items() if p.grad is not None})
        result = original(updates, *args, **kwargs)
        record = {
            "before": before,
            "gradients": gradients,
            "after": _copies(parameters),
            "update": max(run.step, 1),
        }
        record |= {
            "drifted": drifted or self._drifted(run, parameters),
            "reduced": engine.autocast_dtype is not None,
        }
        name, self._count, self._random = f"{self._count}.pt", self._count + 1, random
        if run.is_main:
            torch.save(record, self._folder / name)
        (self._folder / f"facts-{run.rank}.json").write_text(json.dumps(sorted(self._facts)))
        if not self._alone and (self._reference / name).exists():
            # Go on from the other run's weights, or Adam would blow rounding up into a difference.
            for key, value in torch.load(self._reference / name, mmap=True)["after"].items():
                if key in parameters and parameters[key].shape == value.shape:
                    parameters[key].data.copy_(value)
        if self._count >= self._num_updates * len(updates.prepared) or record["drifted"]:
            run.barrier()
            os._exit(0)  # not SystemExit: the script's `finally` blocks might write its results
        return result

    def _drifted(self, run: abreast.Run, parameters: dict[str, torch.Tensor]) -> str | None:
        own = {name: _digest(parameter) for name, parameter in parameters.items()}
        everyone = run._team.exchange("verify", own).values()
        return next((name for name in own if any(other.get(name) != own[name] for other in everyone)), None)


def _keep_existing(original: Any, *args: Any, **kwargs: Any) -> None:
    """The script's own saves must not replace trained weights with those of a first few updates."""
    target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
    if not (isinstance(target, (str, os.PathLike)) and os.path.exists(target)):
        original(*args, **kwargs)


def _refuse_accelerator(*_: Any, **__: Any) -> None:
    raise abreast.AbreastError(
        "an Accelerator's result depends on the number of processes; verify needs abreast.Run"
    )


def _around(original: Any, replacement: Any) -> Any:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _copies(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().to_dense().to("cpu", copy=True) for name, tensor in tensors.items()}


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(as_bytes(tensor.detach().cpu().contiguous()).numpy().data, digest_size=8).digest()


if __name__ == "__main__":
    Recorder(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True").install()
    sys.argv = sys.argv[4:]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
