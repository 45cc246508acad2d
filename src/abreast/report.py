"""Where `run.log` writes."""

import importlib.util
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.nested import map_leaves
from abreast.step.observers import Observer

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Log(Observer):
    """Appends to `metrics.jsonl`. Nothing is created before the first write."""

    def __init__(self, folder: str | os.PathLike[str], tensorboard: bool) -> None:
        if tensorboard and not self.has_tensorboard():
            raise ImportError("tensorboard=True needs TensorBoard; install it with `pip install tensorboard`")
        self._folder = Path(folder).expanduser()
        self._tensorboard = tensorboard
        self._writer: SummaryWriter | None = None

    @staticmethod
    def has_tensorboard() -> bool:
        return importlib.util.find_spec("tensorboard") is not None

    def on_log(self, values: Mapping[str, object], step: int | None) -> None:
        record = map_leaves(_for_json, {"step": step, "time": round(time.time(), 3), **values})
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / "metrics.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        if self._tensorboard:
            if self._writer is None:
                from torch.utils.tensorboard import SummaryWriter

                self._writer = SummaryWriter(self._folder)
            for name, value in values.items():
                if isinstance(value, (int, float)):
                    self._writer.add_scalar(name, value, step)
                else:
                    self._writer.add_text(name, str(value), step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors and arrays as numbers and lists. Raises for what JSON cannot hold."""
    if not isinstance(values, Mapping):
        raise TypeError(f"log got a {type(values).__name__}; give it a dict, such as {{'loss': loss}}")
    plain = {
        str(k): map_leaves(lambda v: v.tolist() if hasattr(v, "tolist") else v, v) for k, v in values.items()
    }
    for name, value in plain.items():
        try:
            json.dumps(value)
        except TypeError:
            raise TypeError(
                f"cannot log {name}, a {type(value).__name__}; use numbers, tensors or text"
            ) from None
    return plain


def _for_json(leaf: object) -> object:
    """JSON has no NaN or infinity; they become text."""
    if isinstance(leaf, list):
        return [_for_json(item) for item in leaf]
    return repr(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
