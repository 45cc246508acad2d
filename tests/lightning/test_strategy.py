"""Lightning's Trainer with `AbreastStrategy` gives what it gives in one process."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import torch

import abreast
from abreast.lightning import AbreastStrategy
from tests.lightning import projects
from tests.oracles.layouts import whole
from tests.oracles.plain import ROOT, assert_close, cli, device
from tests.oracles.trainers import in_one_process
from tests.support.pool import call, on

slow = pytest.mark.slow
SCRIPT = ROOT / "tests/scripts/lightning_job.py"


def make(project, folder, options, package="lightning.pytorch", **settings):
    """A project's module, its Trainer and what that logs. Without `options`, it is the stock one."""
    pl, logs = importlib.import_module(package), []

    class Logger(pl.loggers.Logger):
        name, version = "list", 0

        def log_hyperparams(self, *_):
            """Keep none."""

        def log_metrics(self, metrics, step):
            logs.append(metrics | {"step": step})

    torch.manual_seed(0)
    module, own = project(pl)
    every = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    ends = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    saving = settings.pop("saves", False)
    own["callbacks"] = own.get("callbacks", []) + [every, ends] * saving
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": saving}
    strategy = "auto" if options is None else AbreastStrategy(timeout=30, **options)
    usual = {"accelerator": "cpu", "strategy": strategy, "logger": Logger(), "log_every_n_steps": 1}
    return module, pl.Trainer(**usual | quiet | own | settings), logs


def fit(project, folder, options, checkpoint=None, **settings):
    module, trainer, logs = make(project, folder, options, **settings)
    trainer.fit(module, ckpt_path=checkpoint)
    return whole(module), logs


def check(project, size, folder, options=(), tolerance=1e-9, **settings):
    expected, logs = in_one_process(fit, project, folder, None, **settings)
    for weights, own_logs in call(size, lambda: fit(project, folder, dict(options), **settings)):
        assert_close(weights, expected, tolerance)
        assert [entry.keys() for entry in own_logs] == [entry.keys() for entry in logs] != []
        torch.testing.assert_close(own_logs, logs, atol=max(tolerance, 1e-7), rtol=0, check_dtype=False)


@pytest.mark.sampled
@pytest.mark.parametrize("project", projects.ALL)
@pytest.mark.parametrize("size", [pytest.param(2, marks=slow), 3])
def test_projects_end_as_in_one_process(project, size, tmp_path):
    check(project, size, tmp_path)


@slow
@pytest.mark.parametrize("project", projects.ALL)
@pytest.mark.parametrize("option", ["shard_optimizer", "shard_parameters"])
def test_sharded_projects_do_too(project, option, tmp_path):
    check(project, 3, tmp_path, {option: True})


@slow
def test_the_other_package_name(tmp_path):
    check(projects.autoencoder, 3, tmp_path, package="pytorch_lightning")


@slow
def test_mixed_precision(tmp_path):
    def in_float32(pl):
        torch.set_default_dtype(torch.float32)
        return projects.adversarial(pl)

    check(in_float32, 3, tmp_path, tolerance=0.02, precision="bf16-mixed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "names", "first", "second"),
    [
        (projects.classifier, ["step=6"], {}, {}),
        pytest.param(projects.classifier, ["step=2", "epoch=0"], {}, {}, marks=slow),
        pytest.param(projects.classifier, ["step=6", "epoch=1"], {"shard_parameters": True}, {}, marks=slow),
        pytest.param(
            projects.adversarial,
            ["step=4", "step=12", "epoch=1"],
            {"shard_optimizer": True},
            {"shard_parameters": True},
            marks=slow,
        ),
        pytest.param(projects.language_model, ["step=3", "step=9", "step=14", "epoch=1"], {}, {}, marks=slow),
        pytest.param(projects.autoencoder, ["step=7", "step=13"], {}, {"shard_optimizer": True}, marks=slow),
        pytest.param(
            projects.semi_supervised, ["step=2", "step=5", "step=10", "epoch=0"], {}, {}, marks=slow
        ),
    ],
)
def test_a_resume_on_another_count_ends_at_the_unbroken_weights(project, names, first, second, tmp_path):
    expected, _ = in_one_process(fit, project, tmp_path, None)
    assert_close(call(3, lambda: fit(project, tmp_path, first, saves=True))[0][0], expected)
    for name in names:
        checkpoint = tmp_path / f"{name}.ckpt"
        assert torch.load(checkpoint, weights_only=True)["state_dict"].keys() == expected.keys()
        resumed = call(
            2, lambda path=checkpoint: fit(project, tmp_path / path.stem, second, path, saves=True)
        )
        assert_close({name: resumed[0][0]}, {name: expected})


@pytest.mark.parametrize("options", [{}, pytest.param({"shard_parameters": True}, marks=slow)], ids=str)
@slow
def test_the_best_checkpoint_is_tested_and_predicts(options, tmp_path):
    def job(folder, options):
        best = importlib.import_module("lightning.pytorch").callbacks.ModelCheckpoint(
            folder, monitor="by batch"
        )
        settings = {"callbacks": [best], "enable_checkpointing": True, "max_epochs": 3}
        module, trainer, _ = make(projects.classifier, folder, options, **settings)
        trainer.fit(module)
        trainer.save_checkpoint(folder / "final.ckpt")
        scores = trainer.test(module, ckpt_path="best", verbose=False)
        return scores, trainer.predict(module), torch.load(folder / "final.ckpt")["state_dict"]

    expected = in_one_process(job, tmp_path / "stock", None)
    for result in call(3, job, tmp_path / "ours", options):
        assert_close(result, expected, 1e-7)
    assert {path.name for path in tmp_path.glob("ours/*")} == {path.name for path in tmp_path.glob("stock/*")}


@on(2)
def test_a_logged_value_of_one_workers_outputs_is_refused(tmp_path):
    module, trainer, _ = make(projects.semi_supervised, tmp_path, {})
    module.on_validation_epoch_end = lambda: module.log("score", torch.cat(module.outputs).median())
    with pytest.raises(abreast.AbreastError, match="another value on each worker"):
        trainer.fit(module)


@on(1)
def test_a_runs_precision_reaches_a_step_that_calls_no_forward():
    module, _ = projects.autoencoder(importlib.import_module("lightning.pytorch"))
    module.encoder.register_forward_hook(lambda *call: types.append(call[-1].dtype))
    module.log, types = lambda *_: None, []
    with abreast.Run(precision="bf16") as run:
        run.prepare(module.float()).training_step([torch.ones(2, 5, dtype=torch.float32, device=device())])
    assert types == [torch.bfloat16]


@slow
def test_it_starts_under_either_launcher(tmp_path):
    def python(*arguments):
        command = [sys.executable, SCRIPT, *map(str, arguments)]
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=120,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )

    results = (
        python("stock", 1),
        python("ours", 1),
        python("ours", 2),
        cli("launch", "--cpu", "-n", 3, SCRIPT, "ours", 1),
    )
    assert [result.returncode for result in results] == [0] * 4, [result.stderr[-2000:] for result in results]
    sizes, weights = zip(*(json.loads(result.stdout) for result in results), strict=True)
    assert sizes == (1, 1, 2, 3)
    assert_close(weights, weights[:1] * 4)


def test_what_is_refused():
    with pytest.raises(ValueError, match="Trainer\\(logger"):
        AbreastStrategy(trackers="wandb")
    with pytest.raises(TypeError, match="shard_weights"):
        AbreastStrategy(shard_weights=True)
