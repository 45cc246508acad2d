"""The names of `accelerate.tracking`, and the trackers of one `Accelerator`."""

import contextlib
import enum
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast import trackers
from abreast._util.paths import as_url, local_folder
from abreast.compat import environment
from abreast.compat.options import unsupported
from abreast.compat.state import PartialState

_NAMES = (*trackers.LIBRARIES, "jsonl")

TrackerOptions = Mapping[str, Mapping[str, Any]]  # by the name of the tracker


class LoggerType(enum.StrEnum):
    ALL = "all"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"


class GeneralTracker:
    """The base of a script's own tracker, which adds `name`, `requires_logging_directory` and `tracker`.

    As it stands it records nothing, and is what `get_tracker` gives a process that has no trackers.
    """

    name: str
    main_process_only = True

    def __init__(self, _blank: bool = False) -> None:
        missing = [a for a in ("name", "requires_logging_directory", "tracker") if a not in dir(self)]
        if missing and not _blank:
            raise NotImplementedError(f"{type(self).__name__} lacks {', '.join(missing)}; define them")

    def start(self) -> None:
        """Open the tracker. `init_trackers` calls it first."""

    def store_init_configuration(self, values: Mapping[str, object]) -> None:
        """Record the hyperparameters."""

    def log(self, values: Mapping[str, object], step: int | None = None, **options: Any) -> None:
        """Record the values of one step."""

    def finish(self) -> None:
        """Close the tracker. `end_training` calls it."""


def on_main_process(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a tracker's method to run on the main process only, unless `main_process_only` is false."""

    @functools.wraps(method)
    def guarded(self: GeneralTracker, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "main_process_only", False) and not PartialState().is_main_process:
            return None
        return method(self, *args, **kwargs)

    return guarded


AnyTracker = trackers.BuiltinTracker | GeneralTracker
LogWith = str | GeneralTracker | Iterable[str | GeneralTracker] | None


class TrackerSet:
    """The trackers of one accelerator. Every process checks `log_with`, and only the main one starts them."""

    def __init__(self, log_with: LogWith) -> None:
        self.choose(log_with)
        self.started: list[AnyTracker] = []  # scripts add their own, and take some out
        self._unlisted: list[AnyTracker] = []
        self._finished: list[AnyTracker] = []
        self._failures = trackers.TrackerFailures()

    def choose(self, log_with: LogWith) -> None:
        is_several = isinstance(log_with, Iterable) and not isinstance(log_with, (str, Mapping))
        given: list[object] = [] if log_with is None else [*log_with] if is_several else [log_with]  # type: ignore[misc]
        chosen: list[str | GeneralTracker] = []
        for choice in given:
            chosen += [item for item in _expand(choice) if item not in chosen]
        self.chosen = chosen
        # TensorBoard brings metrics.jsonl along, unlisted: scripts expect only those that they named.
        self._adds_jsonl = ("tensorboard" in given or "all" in given) and "jsonl" not in given

    def start(self, project: str, root: str | None, config: Any, options: TrackerOptions) -> None:
        """Start the chosen trackers in place of an earlier call's, and keep those that the script added."""
        settings = _as_settings(config)
        added = [t for t in self.started if isinstance(t, GeneralTracker) and t not in self.chosen]
        self._finish([tracker for tracker in self.started if tracker not in added])
        self.started.clear()
        self._finished.clear()
        if root and ("tensorboard" in self.chosen or "jsonl" in self.chosen):
            local_folder(root)
        folder = Path(root if root and not as_url(root) else "logs", project).expanduser()
        for choice in (*added, *self.chosen):
            tracker = _make(choice, project, folder, options) if isinstance(choice, str) else choice
            with _explaining(tracker, "start"):
                tracker.start()
            self.started.append(tracker)
        self._unlisted = [trackers.JsonLinesTracker(folder)] if self._adds_jsonl else []
        if settings:
            for tracker in (*self.started, *self._unlisted):
                with _explaining(tracker, "store the configuration"):
                    tracker.store_init_configuration(
                        config if isinstance(tracker, GeneralTracker) else settings
                    )

    def get(self, name: str, unwrap: bool) -> Any:
        if not self.started:
            return GeneralTracker(_blank=True)
        for tracker in self.started:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker  # type: ignore[union-attr]
        names = ", ".join(repr(tracker.name) for tracker in self.started)
        raise ValueError(f"there is no tracker {name!r}, only {names}; add it to log_with")

    def log(self, values: Mapping[str, object], step: int | None, options: TrackerOptions) -> None:
        trackers.check_is_mapping(values)
        for tracker in (*self._unlisted, *self.started):
            with self._failures.warn_on_error(tracker, "log"):
                tracker.log(values, step=trackers.plain(step), **options.get(tracker.name, {}))

    def finish(self) -> None:
        self._finish(self.started)

    def _finish(self, chosen: Sequence[AnyTracker]) -> None:
        unfinished = [tracker for tracker in chosen if tracker not in self._finished]
        self._finished += unfinished
        for tracker in unfinished:
            with self._failures.warn_on_error(tracker, "finish"):
                tracker.finish()


@contextlib.contextmanager
def _explaining(tracker: AnyTracker, action: str) -> Iterator[None]:
    """Add the cure to an error of one of our trackers, since their libraries seldom say what to change."""
    try:
        yield
    except Exception as error:
        if isinstance(tracker, trackers.BuiltinTracker):
            error.add_note(f"abreast: the {tracker.name} tracker could not {action}; {tracker.cure}")
        raise


def _as_settings(config: object) -> Mapping[str, object]:
    """Return a configuration as a mapping. Scripts for W&B pass a `Namespace` or a dataclass."""
    if config is None:
        return {}
    if isinstance(config, Mapping):
        return config
    if not hasattr(config, "__dict__"):
        raise TypeError(f"config is a {type(config).__name__}; give init_trackers a dict, such as vars(args)")
    return vars(config)


def _expand(choice: object) -> Sequence[str | GeneralTracker]:
    if isinstance(choice, GeneralTracker):
        return [choice]
    if choice == "all":
        return list(filter(trackers.is_installed, trackers.LIBRARIES))
    if not isinstance(choice, str) or choice not in _NAMES:
        names = ", ".join(map(repr, _NAMES))
        raise unsupported(
            f"log_with={choice!r}", f"use {names}, or an abreast.compat.tracking.GeneralTracker"
        )
    if choice != "jsonl":
        trackers.check_installed(str(choice))
    return [str(choice)]


def _make(name: str, project: str, folder: Path, all_options: TrackerOptions) -> trackers.BuiltinTracker:
    options = dict(all_options.get(name, {}))
    if name == "tensorboard":
        return trackers.TensorBoardTracker(folder, **options)
    if name == "wandb":
        return trackers.WandBTracker(**{"project": project} | options)
    if name == "mlflow":
        return _make_mlflow(project, **options)
    return trackers.JsonLinesTracker(folder, **options)


def _make_mlflow(
    project: str,
    logging_dir: str | None = None,
    run_id: str | None = None,
    tags: Mapping[str, object] | str | None = None,
    nested_run: bool = False,
    run_name: str | None = None,
    description: str | None = None,
) -> trackers.MLflowTracker:
    """Make the MLflow tracker from Accelerate's options, which the environment overrides, as there."""
    tags = os.environ.get("MLFLOW_TAGS", tags)
    return trackers.MLflowTracker(
        experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME", project),
        artifact_location=logging_dir and os.fspath(logging_dir),
        run_id=os.environ.get("MLFLOW_RUN_ID", run_id),
        tags=json.loads(tags) if isinstance(tags, str) else tags,
        nested=environment.flag("MLFLOW_NESTED_RUN", nested_run),
        run_name=run_name,
        description=description,
    )
