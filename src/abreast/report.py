"""Where `run.log` writes."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast import trackers
from abreast.step.observers import Observer

LogFunction = Callable[[dict[str, Any], Any], object]  # of the values and the step
TrackerChoice = str | LogFunction


class Log(Observer):
    """Feeds `metrics.jsonl` and the chosen trackers.

    Nothing is created or started before the first write. So a script may still start a W&B or MLflow run
    of its own after making the `Run`, and a log that nobody feeds, as under `abreast verify`, leaves nothing.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        chosen: TrackerChoice | Iterable[TrackerChoice] | None,
        tensorboard: bool,
    ) -> None:
        folder, choices = Path(folder).expanduser(), _as_list(chosen) + ["tensorboard"] * bool(tensorboard)
        names = dict.fromkeys(choice for choice in choices if isinstance(choice, str))
        self._waiting = [trackers.JsonLinesTracker(folder), *(_make(name, folder) for name in names)]
        self._started: list[trackers.Tracker] = []
        self._functions = [choice for choice in choices if callable(choice)]
        self._has_failed = False

    def on_log(self, values: Mapping[str, object], step: int | None) -> None:
        while self._waiting:
            with self._waiting[0].explaining("start"):
                self._waiting[0].start()
            self._started.append(self._waiting.pop(0))
        for tracker in self._started:
            with tracker.explaining("log"):
                tracker.log(values, step)
        for function in self._functions:
            function(copy.deepcopy(dict(values)), step)

    def note_failure(self) -> None:
        """The run is about to close because of an error."""
        self._has_failed = True

    def close(self) -> None:
        trackers.finish_all(functools.partial(t.finish, self._has_failed) for t in self._started)


def _as_list(chosen: TrackerChoice | Iterable[TrackerChoice] | None) -> list[TrackerChoice]:
    if chosen is None:
        return []
    choices: list[Any] = [chosen]
    if isinstance(chosen, Iterable) and not isinstance(chosen, (str, Mapping)):
        choices = list(chosen)
    for choice in choices:
        if not (callable(choice) or (isinstance(choice, str) and choice in trackers.LIBRARIES)):
            raise (ValueError if isinstance(choice, str) else TypeError)(
                f"trackers has {choice!r}, which is no tracker; use "
                f"{', '.join(map(repr, trackers.LIBRARIES))}, or a function of (values, step)"
            )
    return choices


def _make(name: str, folder: Path) -> trackers.Tracker:
    trackers.check_installed(name)
    if name == "tensorboard":
        return trackers.TensorBoardTracker(folder)
    if name == "wandb":
        return trackers.WandBTracker(True, dir=os.environ.get("WANDB_DIR", folder))
    return trackers.MLflowTracker(adopt=True)
