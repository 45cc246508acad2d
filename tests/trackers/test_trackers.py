"""`Run(trackers=...)` against the real libraries, offline, reading back what they wrote."""

import contextlib
import json
import re
import shutil
import sys
import threading
import time
import warnings
from unittest import mock

import pytest
import torch

import abreast
from tests.oracles.plain import cli, everyone, rank
from tests.support.offline_trackers import environment, mlflow_runs, offline, tensorboard_events, wandb_runs
from tests.support.pool import on
from tests.support.saving import cases


def log_two_steps(run, **more):
    optimizer = run.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
    for number in (1, 2):
        optimizer.step()
        run.log({"loss": run.mean(torch.tensor(1.0 * number + rank())), **more})


@on(2)
def test_every_tracker_gets_each_value_once(tmp_path):
    seen = []
    trackers = ["tensorboard", "wandb", "mlflow", lambda values, step: seen.append((values, step))]
    left_out = pytest.warns(UserWarning, match="mlflow tracker leaves out 'note'")
    with offline(tmp_path), left_out if rank() == 0 else contextlib.nullcontext() as caught:
        with abreast.Run(trackers=trackers, log_dir=tmp_path / "logs") as run:
            log_two_steps(run, note="fine", rates={"head": 0.25})
        everyone(None)
        if rank():
            assert not seen
            return
        (stored,) = mlflow_runs(tmp_path)
    losses, rates = [(1, 1.5), (2, 2.5)], [(1, 0.25), (2, 0.25)]
    assert sum("leaves out" in str(warning.message) for warning in caught) == 1
    assert seen == [({"loss": loss, "note": "fine", "rates": {"head": 0.25}}, step) for step, loss in losses]
    assert (stored["metrics"], stored["status"]) == ({"loss": losses, "rates/head": rates}, "FINISHED")
    (stored,) = wandb_runs(tmp_path / "logs")
    assert stored["rows"] == [{"step": s, "loss": v, "note": "fine", "rates.head": 0.25} for s, v in losses]
    assert stored["exit code"] == 0
    assert tensorboard_events(tmp_path / "logs") == {
        (".", "loss"): losses,
        (".", "note/text_summary"): [1, 2],
        (".", "rates/head"): rates,
    }
    lines = (tmp_path / "logs/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [1.5, 2.5]


@on(2)
def test_runs_that_the_script_started_are_used_and_left_open(tmp_path):
    with offline(tmp_path):
        with abreast.Run(trackers=("wandb", "mlflow")) as run:
            if run.is_main:
                import mlflow
                import wandb

                wandb.init(project="own")
                mlflow.start_run(run_name="own")
            log_two_steps(run)
        if run.is_main:
            wandb.log({"afterwards": 1}, step=5)
            wandb.finish()
            assert [(r["name"], r["status"], len(r["metrics"])) for r in mlflow_runs(tmp_path)] == [
                ("own", "RUNNING", 1)
            ]
            mlflow.end_run()
            assert [(r["project"], [row["step"] for row in r["rows"]]) for r in wandb_runs(tmp_path)] == [
                ("own", [1, 2, 5])
            ]


@on(2)
def test_an_error_marks_the_runs_as_failed(tmp_path):
    with offline(tmp_path):
        with pytest.raises(ZeroDivisionError), abreast.Run(trackers=("wandb", "mlflow")) as run:
            log_two_steps(run)
            raise ZeroDivisionError
        if run.is_main:
            assert [stored["status"] for stored in mlflow_runs(tmp_path)] == ["FAILED"]
            assert [stored["exit code"] for stored in wandb_runs(tmp_path)] == [1]


@on(2)
def test_a_store_that_mlflow_cannot_use_is_explained(tmp_path):
    with offline(tmp_path), mock.patch.dict("os.environ", MLFLOW_TRACKING_URI="nothing://"):
        with abreast.Run(trackers="mlflow") as run:
            if run.is_main:
                with pytest.warns(UserWarning, match="check that MLFLOW_TRACKING_URI"):
                    run.log({"loss": 1})


def test_trackers_that_fail_are_named_once_and_the_others_go_on(tmp_path):
    def flaky(values, step):
        seen.append(1 / values["loss"])

    seen, folder = [], tmp_path / "file"
    folder.touch()
    with (
        pytest.warns(UserWarning) as caught,
        abreast.Run(trackers=["tensorboard", flaky], log_dir=folder) as run,
    ):
        run.log({"loss": 0})
        run.log({"loss": 0})
        folder.unlink()
        run.log({"loss": 2})
    causes = ["tensorboard tracker could not start; .*log_dir", "jsonl tracker could not log; .*log_dir"]
    for warning, cause in zip(caught, [*causes, "flaky tracker .*ZeroDivisionError"], strict=True):
        assert re.search(cause, str(warning.message))
    assert seen == [0.5] and [line["loss"] for line in lines_in(folder)] == [2]


def lines_in(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


@on(3)
def test_a_url_is_no_log_dir(tmp_path):
    with contextlib.chdir(tmp_path), pytest.raises(ValueError, match=r"is a URL.*use a local folder"):
        abreast.Run(log_dir="s3://b/x")
    assert not list(tmp_path.iterdir())


@on(1)
@cases("size", quick=[20], slow=[1000])
def test_names_are_only_text_and_a_large_dict_is_cheap(tmp_path, size):
    names = [
        "step",
        "time",
        "step_",
        "acc@1",
        "acc_at_1",
        "../x",
        "/x",
        "a//b",
        "a",
        "time/data",
        "",
        "n" * 300,
    ]
    values = {name: float(number) for number, name in enumerate(names, 2000)}
    nested = {"../../out": {"../y": -1.0}, "layers": {str(number): float(number) for number in range(size)}}
    expected, logs = [-1, *range(size), *values.values()], tmp_path / "deep/logs"
    with offline(tmp_path), warnings.catch_warnings(action="error", category=UserWarning):
        with abreast.Run(trackers=["tensorboard", "mlflow"], log_dir=logs) as run:
            threads = threading.active_count()
            run.log(values | nested)
            assert threading.active_count() < threads + 5
        (stored,) = mlflow_runs(tmp_path)
    assert sorted(value for ((_, value),) in stored["metrics"].values()) == expected
    assert sorted(value for ((_, value),) in tensorboard_events(logs).values()) == expected
    (line,) = lines_in(logs)
    assert line.pop("step") == 0 and abs(line.pop("time") - time.time()) < 120
    renamed = {"step": "step__", "time": "time_"}
    assert line == {renamed.get(name, name): value for name, value in values.items()} | nested
    assert sorted(path.name for path in tmp_path.iterdir()) == ["deep", "mlruns"]
    assert list(logs.parent.iterdir()) == [logs] and len(list(logs.iterdir())) == 2


@on(1)
def test_the_scripts_own_wandb_calls_cost_no_values(tmp_path):
    with offline(tmp_path):
        import wandb

        wandb.init()
        with abreast.Run(trackers="wandb") as run:
            optimizer = run.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
            for number in (1, 2, 3):
                optimizer.step()
                run.log({"loss": 10 * number})
                wandb.log({"own": number})
                wandb.log({"own": -number})
        wandb.finish()
        (stored,) = wandb_runs(tmp_path)
    rows = stored["rows"]
    assert [(row.get("run_step", row["step"]), row["loss"]) for row in rows if "loss" in row] == [
        (number, 10 * number) for number in (1, 2, 3)
    ]
    assert [row["own"] for row in rows if "own" in row] == [1, -1, 2, -2, 3, -3]


@on(1)
def test_mlflow_takes_long_names_in_any_script(tmp_path):
    names = ["准确率" * 40, "准确率" * 40 + "/a", *("n" * 300 + str(number) for number in range(20)), "z"]
    with offline(tmp_path), warnings.catch_warnings(action="error", category=UserWarning):
        with abreast.Run(trackers="mlflow") as run:
            run.log({name: number for number, name in enumerate(names)})
        (stored,) = mlflow_runs(tmp_path)
    assert sorted(value for ((_, value),) in stored["metrics"].values()) == list(range(len(names)))


def job(folder, last_step, **options):
    """It saves at step 2 only, and logs at the top of each turn and after each step."""
    with abreast.Run(log_dir=folder / "logs", **options) as run:
        optimizer = run.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
        run.load(folder / "saved", missing_ok=True)
        while run.step < last_step:
            run.log({"valid": run.step / 4})
            optimizer.step()
            run.log({"loss": run.step / 2})
            if run.step == 2:
                run.save(folder / "saved")
        if last_step == 0:
            run.log({"test": 1.0})


@on(1)
def test_a_resumed_job_logs_each_step_once(tmp_path):
    logs, trackers = tmp_path / "logs", ["tensorboard", "mlflow"]
    with offline(tmp_path):
        import mlflow

        with mlflow.start_run():
            job(tmp_path, 4, trackers=trackers)
            with open(logs / "metrics.jsonl", "a") as file:
                file.write('{"step": 5, "ti')
            job(tmp_path, 3, trackers=trackers)
            job(tmp_path, 5, trackers=trackers)
            job(tmp_path, 0, trackers=trackers)  # it only evaluates the checkpoint
        (stored,) = mlflow_runs(tmp_path)
    expected = {
        "valid": [(step, step / 4) for step in range(5)],
        "loss": [(step, step / 2) for step in range(1, 6)],
        "test": [(2, 1.0)],
    }
    lines = lines_in(logs)
    assert {
        name: [(line["step"], line[name]) for line in lines if name in line] for name in expected
    } == expected
    assert {tag: points for (_, tag), points in tensorboard_events(logs).items()} == expected
    assert stored["metrics"] == expected
    assert '"step": 4' in (logs / "metrics.jsonl.superseded").read_text()


def test_a_resume_keeps_the_lines_of_an_older_run(tmp_path):
    job(tmp_path, 6)
    shutil.rmtree(tmp_path / "saved")
    job(tmp_path, 3)
    job(tmp_path, 4)
    assert [line["step"] for line in lines_in(tmp_path / "logs") if "loss" in line] == [
        *range(1, 7),
        *range(1, 5),
    ]


def experiment(folder, name, last_step, saves, tests=None):
    """Log under `name`, and save at the steps of `saves` into the folders that it names."""
    with abreast.Run(log_dir=folder) as run:
        optimizer = run.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
        run.load(folder / name, missing_ok=True)
        while run.step < last_step:
            optimizer.step()
            run.log({name: 1})
            if run.step in saves:
                run.save(folder / saves[run.step])
        if tests:
            run.load(folder / tests)
            run.log({"test": 1})


def steps_of(name, folder):
    return [line["step"] for line in lines_in(folder) if name in line]


def test_a_resume_replaces_the_steps_of_jobs_that_ended_with_their_best_checkpoint(tmp_path):
    experiment(tmp_path, "a", 5, {2: "best", 3: "a"}, tests="best")
    experiment(tmp_path, "a", 6, {4: "better"}, tests="best")
    experiment(tmp_path, "a", 7, {})
    assert steps_of("a", tmp_path) == list(range(1, 8))
    assert steps_of("test", tmp_path) == [2]


@on(2)
@pytest.mark.parametrize("library", ["tensorboard", "wandb", "mlflow"])
def test_a_library_that_one_worker_lacks_is_named_on_all(library):
    with mock.patch.dict(sys.modules, {library: None} if rank() == 0 else {}):
        with pytest.raises(ImportError, match=rf"pip install {library}.*abreast\[{library}\]"):
            abreast.Run(trackers=library)


def test_a_folder_of_wandb_runs_is_not_taken_for_the_library(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(ImportError, match="pip install wandb"):
        abreast.Run(trackers="wandb")


def test_tensorboard_has_the_values_before_the_run_closes(tmp_path):
    with abreast.Run(trackers="tensorboard", log_dir=tmp_path / "logs") as run:
        assert not (tmp_path / "logs").exists()
        run.log({f"loss {number}": number for number in range(8)})
        (file,) = tmp_path.glob("logs/events.out.*")
        assert b"loss 7" in file.read_bytes()
        assert tensorboard_events(tmp_path)["logs", "loss 7"] == [(0, 7)]


def test_functions_get_a_copy_each(tmp_path):
    seen = []
    trackers = [lambda values, _: values.pop("sizes").clear(), lambda values, _: seen.append(values)]
    with abreast.Run(trackers=trackers, log_dir=tmp_path) as run:
        run.log({"sizes": torch.tensor([1, 2])})
    assert seen == [{"sizes": [1, 2]}]


@pytest.mark.parametrize(
    ("given", "error"),
    [("comet", ValueError), ([3], TypeError), (True, TypeError), ({"wandb": {}}, TypeError)],
)
def test_what_is_no_tracker_is_refused(given, error):
    with pytest.raises(error, match=r"no tracker; use 'tensorboard', 'wandb', 'mlflow', or a function"):
        abreast.Run(trackers=given)


SCRIPT = """
import torch, abreast
run = abreast.Run(trackers=["tensorboard", "wandb", "mlflow"])
model = torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.ones(12, 1), 2)
model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for batch in loader:
    run.backward(model(batch).mean())
    optimizer.step()
    optimizer.zero_grad()
    run.log({"twice": 2 * run.step})
"""


@pytest.mark.slow
@pytest.mark.timeout(320)
def test_verify_starts_no_tracker_and_a_job_that_never_closes_loses_nothing(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.manual_seed(0)" + SCRIPT)
    result = cli("verify", "-n", 2, "train.py", cwd=tmp_path, env=environment(tmp_path))
    assert "SAME" in result.stdout, result.stdout + result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]

    result = cli("launch", "-n", 2, "train.py", cwd=tmp_path, env=environment(tmp_path))
    assert result.returncode == 0, result.stderr
    expected = [(step, 2 * step) for step in range(1, 7)]
    assert tensorboard_events(tmp_path) == {("logs", "twice"): expected}
    assert [[(row["step"], row["twice"]) for row in run["rows"]] for run in wandb_runs(tmp_path)] == [
        expected
    ]
    with offline(tmp_path):
        assert [(r["metrics"], r["status"]) for r in mlflow_runs(tmp_path)] == [
            ({"twice": expected}, "FINISHED")
        ]
