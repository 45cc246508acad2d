"""`metrics.jsonl`, which needs no library."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.nested import map_leaves
from abreast.trackers.base import Tracker, fits_json, plain


class JsonLinesTracker(Tracker):
    """It appends a line for each call, and keeps no file open."""

    name = "jsonl"
    cure = "check that its folder (log_dir, or an Accelerator's logging_dir) is writable and has space"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / "metrics.jsonl"

    @property
    def tracker(self) -> Path:
        return self._path

    def start(self) -> None:
        """The first line makes the file."""

    def store_init_configuration(self, values: Mapping[str, object]) -> None:
        self.log({"config": {name: repr(value) for name, value in values.items()}})

    def log(self, values: Mapping[str, object], step: int | None = None, **options: Any) -> None:
        if options:
            raise TypeError(f"the jsonl tracker has no option {min(options)!r}; leave it out")
        record = {"step": plain(step), "time": round(time.time(), 3)}
        for name, value in values.items():
            if fits_json(value := plain(value)):
                record[str(name)] = value
            else:
                self._leave_out(name, value, "numbers, tensors and text")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps(map_leaves(_for_json, record)) + "\n")

    def finish(self, failed: bool = False) -> None:
        """Every line is in the file already."""


def _for_json(leaf: object) -> object:
    """JSON has no NaN or infinity; they become text."""
    if isinstance(leaf, list):
        return [_for_json(item) for item in leaf]
    return repr(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
