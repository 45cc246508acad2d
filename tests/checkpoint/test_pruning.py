"""What pruning spares, and what it does to other jobs and readers in the same folder."""

import contextlib
import errno
import fcntl
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import abreast
from abreast import compat
from abreast._util import shards
from abreast.checkpoint.format import decode, lazy_tensors
from abreast.checkpoint.storage import files
from abreast.cli import export, inspect
from tests.oracles.layouts import SHARDED, whole
from tests.oracles.plain import assert_close, mlp, rank, size, snapshot
from tests.support.pool import on
from tests.support.saving import cases, listing, prepared, update


@pytest.mark.sampled
@on(3)
@cases(
    "options, wait, value",
    quick=[({}, False, "nan"), (SHARDED, True, "inf")],
    slow=[({"shard_optimizer": True}, True, "nan")],
)
def test_last_finite_checkpoint_is_never_pruned_and_is_loaded(tmp_path, options, wait, value):
    run, model, *objects = prepared(**options)
    with run:
        for _ in range(2):
            update(run, model, *objects)
            good = run.save(tmp_path, keep=1, wait=wait)
        expected, weight = whole(model), next(model.parameters())
        if not shards.is_sharded(weight) or rank() == size() - 1:
            shards.local(weight).data[-1] = float(value)
        for _ in range(3):
            bad = run.save(tmp_path, keep=1, wait=wait)
        with pytest.warns(
            UserWarning, match=f"{bad.name} has weights that are not finite.*{good.name} is used"
        ):
            assert run.load(tmp_path)
        assert listing(tmp_path) == [good, bad]
        assert_close(whole(model), expected, 0)
        assert [run.save(tmp_path, keep=1)] == listing(tmp_path)


def test_only_trained_weights_need_to_be_finite(tmp_path):
    model = mlp().half()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model[0].bias.requires_grad_(False).fill_(torch.nan)
    model[0].weight.data.fill_(60_000)  # their sum overflows
    with abreast.Run() as run, warnings.catch_warnings(action="error"):
        run.prepare(model)
        assert run.load(run.save(tmp_path))


def test_checkpoint_that_is_not_finite_loads_when_it_is_named(tmp_path):
    with abreast.Run() as run:
        model = run.prepare(mlp())
        run.save(tmp_path)
        model[0].bias.data.fill_(torch.nan)
        bad = run.save(tmp_path)
        model[0].bias.data.zero_()
        with pytest.warns(UserWarning, match="not finite"):
            assert run.load(bad) and model[0].bias.isnan().all()


@pytest.mark.parametrize("is_numbered", [False, True])
def test_accelerator_keeps_and_loads_its_last_finite_state(tmp_path, is_numbered):
    project = compat.utils.ProjectConfiguration(str(tmp_path), None, is_numbered, total_limit=1)
    accelerator, folder = compat.Accelerator(project_config=project), None if is_numbered else tmp_path
    model = accelerator.prepare(mlp())
    accelerator.register_save_state_pre_hook(lambda _, weights, to: save_file(weights.pop(), f"{to}/own"))
    accelerator.register_load_state_pre_hook(
        lambda own, at: own.pop().load_state_dict(load_file(f"{at}/own"))
    )
    accelerator.save_state(folder)
    model[0].bias.data.fill_(torch.nan)
    for _ in range(2):
        accelerator.save_state(folder)
    with pytest.warns(UserWarning, match="not finite"):
        accelerator.load_state(folder)
    assert_close(snapshot(model), snapshot(mlp()), 0)


@on(3)
def test_state_that_is_not_finite_replaces_no_file_of_any_process(tmp_path):
    accelerator, read = compat.Accelerator(cpu=True), []
    bias = accelerator.unwrap_model(accelerator.prepare(mlp()))[0].bias.data
    accelerator.register_save_state_pre_hook(lambda _, __, to: torch.save(bias, f"{to}/own-{rank()}"))
    accelerator.register_load_state_pre_hook(lambda _, at: read.append(torch.load(f"{at}/own-{rank()}")))
    for value in (1, torch.nan):
        bias.fill_(value)
        accelerator.save_state(tmp_path)
    for folder in (tmp_path / "not-finite", tmp_path):
        with pytest.warns(UserWarning, match="not finite"):
            accelerator.load_state(folder)
    assert read[0].isnan().all() and (read[1] == 1).all() and (bias == 1).all()
    accelerator.save_state(tmp_path)
    assert tmp_path / "not-finite" not in listing(tmp_path)


@on(2)
@pytest.mark.parametrize("name", ["checkpoint-*/state.json", "own", "process-1/checkpoint-*/state.json"])
def test_accelerator_falls_back_to_an_older_numbered_state(tmp_path, name):
    project = compat.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = compat.Accelerator(cpu=True, project_config=project)
    model = accelerator.prepare(mlp())
    accelerator.register_save_state_pre_hook(lambda _, weights, to: save_file(weights[0], f"{to}/own"))
    accelerator.register_load_state_pre_hook(lambda models, folder: None)
    accelerator.save_state()
    next(model.parameters()).data.zero_()
    accelerator.save_state()
    accelerator.wait_for_everyone()
    if rank() == 0:
        next(tmp_path.glob(f"checkpoints/checkpoint_1/{name}")).write_text("{}")
    with pytest.warns(UserWarning, match=f"checkpoint_1/.*{name.rpartition('/')[2]}"):
        accelerator.load_state()
    assert_close(snapshot(accelerator.unwrap_model(model)), snapshot(mlp()), 0)


@pytest.mark.parametrize("operation", ["unlink", "rename"])
def test_checkpoint_that_cannot_be_deleted_gets_one_warning(tmp_path, operation):
    real = getattr(os, operation)

    def stuck(path, *arguments, **options):
        if os.path.basename(path) in ("model.safetensors", "checkpoint-000001-step-0"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return real(path, *arguments, **options)

    with prepared()[0] as run:
        with mock.patch.object(os, operation, stuck), pytest.warns(UserWarning) as caught:
            paths = [run.save(tmp_path, keep=1) for _ in range(4)]
        assert ["cannot be deleted" in str(warning.message) for warning in caught] == [True]
        assert paths[-1].exists() and not paths[-2].exists() and run.load(tmp_path)
        assert [run.save(tmp_path, keep=1)] == listing(tmp_path)


@contextlib.contextmanager
def pruned_during(owner, name, folder):
    """The first time that worker 0 calls this function, another job saves other weights, and prunes."""
    real, is_due = getattr(owner, name), [rank() == 0]

    def after_a_save(*arguments, **options):
        if is_due[0]:
            is_due[0] = False
            (old,) = folder.iterdir()
            next(folder.with_name("later").iterdir()).rename(folder / "checkpoint-000002-step-0")
            old.rename(folder.with_name("pruned"))
        return real(*arguments, **options)

    for seed, place in enumerate((folder, folder.with_name("later")), 1):
        with prepared(seed)[0] as run:
            run.save(place)
    with mock.patch.object(owner, name, after_a_save), warnings.catch_warnings(action="error"):
        yield
    assert not is_due[0]


MOMENTS = {
    "verifying": (files, "verify"),
    "decoding": (decode, "read"),
    "reading": (lazy_tensors.LazyTensor, "read_into"),
}


@on(3)
@cases("moment", quick=["reading"], slow=["verifying", "decoding"])
def test_load_of_a_checkpoint_that_is_pruned_meanwhile_takes_the_newer(tmp_path, moment):
    with pruned_during(*MOMENTS[moment], tmp_path / "run"):
        run, model, *_ = prepared()
        with run:
            assert run.load(tmp_path / "run")
    assert_close(snapshot(model), snapshot(mlp(7, 2)), 0)


@cases("moment", quick=["verifying"], slow=["decoding", "reading"])
def test_commands_take_the_newer_checkpoint_too(tmp_path, capsys, moment):
    with pruned_during(*MOMENTS[moment], tmp_path / "a/run"):
        assert export.main([str(tmp_path / "a/run"), str(tmp_path / "out")]) == 0
    assert_close(load_file(tmp_path / "out/model.safetensors"), snapshot(mlp(7, 2)), 0)
    assert not capsys.readouterr().err
    with pruned_during(*MOMENTS[moment], tmp_path / "b/run"):
        assert inspect.main([str(tmp_path / "b/run")]) == 0
    assert ": whole" in capsys.readouterr().out


RIVAL = """
import sys, warnings, abreast
from tests.support.saving import prepared
warnings.simplefilter("ignore")
run, refusals = prepared()[0], 0
print(flush=True)
sys.stdin.readline()
for _ in range(400):
    try:
        assert (run.save(sys.argv[1], keep=1) / "manifest.json").exists()
    except abreast.AbreastError as error:
        assert "another job is writing" in str(error), error
        refusals += 1
print(refusals)
"""


@pytest.mark.slow
def test_two_jobs_that_save_without_a_pause_harm_nothing(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([sys.executable, "-c", RIVAL, tmp_path], **pipes) for _ in range(2)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    refusals = [int(job.stdout.read()) for job in jobs]
    assert [job.wait() for job in jobs] == [0, 0] and sum(refusals)
    assert len(list(tmp_path.iterdir())) <= 2 and inspect.main([str(tmp_path)]) == 0


def test_lock_that_its_holder_removes_meanwhile_is_not_taken_for_held(tmp_path):
    """This job has opened the lock's file when its holder leaves, and a third job takes a new one."""
    flock, third = fcntl.flock, []

    def late(descriptor, flags):
        if not third:
            (tmp_path / ".abreast-lock").unlink()
            third.append(os.open(tmp_path / ".abreast-lock", os.O_CREAT))
            flock(third[0], fcntl.LOCK_EX)
        flock(descriptor, flags)

    with prepared()[0] as run, mock.patch.object(fcntl, "flock", late):
        with pytest.raises(abreast.AbreastError, match="another job is writing"):
            run.save(tmp_path)
    os.close(third[0])
