"""MLflow."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from abreast.errors import warn
from abreast.trackers.base import Tracker, plain

if TYPE_CHECKING:
    from mlflow import ActiveRun


class MLflowTracker(Tracker):
    """`options` go to `mlflow.start_run`. With `adopt`, a run of the script's own is used and left open.

    An `experiment` that does not exist is made, with its artifacts in `artifact_location`. With none named,
    MLflow chooses by its own settings.
    """

    name = "mlflow"
    cure = (
        "check that MLFLOW_TRACKING_URI names your server or store, and that MLflow allows the names and "
        "options. A local database needs the package mlflow, not mlflow-skinny"
    )
    active_run: "ActiveRun"

    def __init__(
        self,
        adopt: bool = False,
        experiment: str | None = None,
        artifact_location: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._adopt = adopt
        self._experiment, self._artifact_location = experiment, artifact_location
        self._options = options
        self._is_ours = False

    @property
    def tracker(self) -> "ActiveRun":
        return self.active_run

    @property
    def _run_id(self) -> str:
        """Calls name it, since MLflow would start a new run for a call from another thread."""
        return str(self.active_run.info.run_id)

    def start(self) -> None:
        import mlflow

        active = mlflow.active_run() if self._adopt else None
        self._is_ours = active is None
        self.active_run = active or mlflow.start_run(experiment_id=self._find_experiment(), **self._options)

    def store_init_configuration(self, values: Mapping[str, object]) -> None:
        import mlflow
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        too_long = [name for name, value in values.items() if len(str(value)) > MAX_PARAM_VAL_LENGTH]
        if too_long:
            warn(
                f"the mlflow tracker leaves out {', '.join(too_long)}, since a parameter may have only "
                f"{MAX_PARAM_VAL_LENGTH} characters; record such values with log_artifact"
            )
        mlflow.log_params({k: v for k, v in values.items() if k not in too_long}, run_id=self._run_id)

    def log(self, values: Mapping[str, object], step: int | None = None, **options: Any) -> None:
        """The numbers in a dict become metrics named `outer/inner`."""
        import mlflow

        mlflow.log_metrics(dict(self._numbers(values, "")), step, run_id=self._run_id, **options)

    def log_figure(self, figure: object, artifact_file: str, **options: Any) -> None:
        import mlflow

        mlflow.MlflowClient().log_figure(self._run_id, figure, artifact_file, **options)

    def log_artifact(self, local_path: str | os.PathLike[str], artifact_path: str | None = None) -> None:
        import mlflow

        mlflow.log_artifact(os.fspath(local_path), artifact_path, self._run_id)

    def log_artifacts(self, local_dir: str | os.PathLike[str], artifact_path: str | None = None) -> None:
        import mlflow

        mlflow.log_artifacts(os.fspath(local_dir), artifact_path, self._run_id)

    def finish(self, failed: bool = False) -> None:
        import mlflow

        if self._is_ours:
            self._is_ours = False
            active, status = mlflow.active_run(), "FAILED" if failed else "FINISHED"
            if active is not None and active.info.run_id == self._run_id:
                mlflow.end_run(status)
            else:  # the script has another open
                mlflow.MlflowClient().set_terminated(self._run_id, status)

    def _find_experiment(self) -> str | None:
        import mlflow

        if self._experiment is None:
            return None
        if found := mlflow.get_experiment_by_name(self._experiment):
            return str(found.experiment_id)
        return str(
            mlflow.create_experiment(self._experiment, self._artifact_location, self._options.get("tags"))
        )

    def _numbers(self, values: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float]]:
        for key, given in values.items():
            name, value = f"{prefix}{key}", plain(given)
            if isinstance(value, (int, float)):
                yield name, float(value)
            elif isinstance(value, Mapping):
                yield from self._numbers(value, f"{name}/")
            else:
                self._leave_out(name, value, "numbers")
