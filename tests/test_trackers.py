"""`Run(trackers=...)` against the real libraries, offline, reading back what they wrote."""

import contextlib
import json
import sys
from unittest import mock

import pytest
import torch
from common import cli, everyone, rank
from offline import environment, mlflow_runs, offline, tensorboard_events, wandb_runs
from pool import on

import abreast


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
        with abreast.Run(trackers=trackers, log_dir=tmp_path / "logs", tensorboard=True) as run:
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
        ("rates_head", "rates"): rates,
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
                with pytest.raises(Exception, match="check that MLFLOW_TRACKING_URI"):
                    run.log({"loss": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trackers", "log_dir", "note"),
    [
        ("tensorboard", "file", "tensorboard tracker could not start; .*log_dir"),
        ((), "file", "jsonl tracker could not log; .*log_dir"),
        ("mlflow", "logs", "mlflow tracker could not log; .*allows the names"),
    ],
)
def test_a_tracker_that_fails_is_named_with_a_cure(tmp_path, trackers, log_dir, note):
    (tmp_path / "file").touch()
    with offline(tmp_path), abreast.Run(trackers=trackers, log_dir=log_dir) as run:
        with pytest.raises(Exception, match=note):
            run.log({"accuracy@1": 1})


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
