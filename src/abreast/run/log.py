"""Where `run.log` writes."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast import trackers
from abreast._util.paths import local_folder
from abreast.step.observers import Observer

LogFunction = Callable[[dict[str, Any], Any], object]  # of the values and the step
TrackerChoice = str | LogFunction


class Log(Observer):
    """Feeds `metrics.jsonl` and the chosen trackers.

    Nothing is created or started before the first write. So a script may still start a W&B or MLflow run
    of its own after making the `Run`, and a log that nobody feeds, as under `abreast verify`, leaves nothing.
    """

    def __init__(
        self, folder: str | os.PathLike[str], chosen: TrackerChoice | Iterable[TrackerChoice] | None
    ) -> None:
        folder, choices = local_folder(folder), _as_list(chosen)
        names = dict.fromkeys(choice for choice in choices if isinstance(choice, str))
        self._file = trackers.JsonLinesTracker(folder)
        self._waiting = [self._file, *(_make(name, folder) for name in names)]
        self._started: list[trackers.BuiltinTracker] = []
        self._functions = [choice for choice in choices if callable(choice)]
        self._failures = trackers.TrackerFailures()
        self._loaded_step: int | None = None  # until training has gone on from it
        self._has_failed = False
        self.read_figures: Callable[[], Mapping[str, float]] = dict  # the run's own, to add to the script's

    def on_log(self, values: Mapping[str, object], step: int | None) -> None:
        values = {**values, **{name: own for name, own in self.read_figures().items() if name not in values}}
        while self._waiting:
            with self._failures.warn_on_error(tracker := self._waiting.pop(0), "start"):
                tracker.start()
                self._started.append(tracker)
        new = self._after_load(values, step)
        for tracker in self._started if new or not values else ():
            with self._failures.warn_on_error(tracker, "log"):
                tracker.log(new, step)
        for function in self._functions:
            with self._failures.warn_on_error(function, "log"):
                function(copy.deepcopy(dict(values)), step)

    def go_back_to(self, step: int) -> None:
        """Record that the run has gone back to a checkpoint of this step."""
        self._loaded_step = step

    def mark_failed(self) -> None:
        """Record that the run is about to close because of an error."""
        self._has_failed = True

    def close(self) -> None:
        for tracker in self._started:
            with self._failures.warn_on_error(tracker, "finish"):
                tracker.finish(self._has_failed)

    def _after_load(self, values: Mapping[str, object], step: int | None) -> Mapping[str, object]:
        """Keep a resumed run from logging anything twice, and return the values that are new.

        Later steps are given up only once training goes on, since a script may load just to evaluate.
        """
        loaded = self._loaded_step
        if loaded is None:
            return values
        if step == loaded:
            with self._failures.warn_on_error(self._file, "read its file"):
                return self._file.without_repeats(values, loaded)
            return values
        self._loaded_step = None
        for tracker in self._started:
            with self._failures.warn_on_error(tracker, "go back to the checkpoint's step"):
                tracker.go_back_to(loaded)
        return values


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


def _make(name: str, folder: Path) -> trackers.BuiltinTracker:
    trackers.check_installed(name)
    if name == "tensorboard":
        return trackers.TensorBoardTracker(folder)
    if name == "wandb":
        return trackers.WandBTracker(True, dir=os.environ.get("WANDB_DIR", folder))
    return trackers.MLflowTracker(adopt=True)
