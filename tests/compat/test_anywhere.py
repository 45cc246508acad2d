"""`save_state` and `save_model` with a bucket, and with no shared disk."""

import contextlib

import pytest
import safetensors.torch
import torch

from abreast import compat
from tests.compat.test_saving import Job
from tests.oracles.plain import assert_close, everyone, snapshot
from tests.support import s3
from tests.support.pool import call, on
from tests.support.saving import own_disk


def check_resumes(folder, hooks):
    job = Job(hooks=hooks)
    for _ in range(2):  # the second replaces the first
        job.train()
        job.accelerator.save_state(folder)
    expected, draw = job.train(), torch.rand(3)
    resumed = Job(hooks=hooks)
    resumed.accelerator.load_state(folder)
    assert_close((resumed.train(), torch.rand(3)), (expected, draw), 0)


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_state_in_a_bucket(hooks, endpoint, bucket, tmp_path):
    def job():
        with s3.client(endpoint), contextlib.chdir(tmp_path):
            check_resumes(f"{bucket}/state", hooks)

    call(2, job)
    with s3.client(endpoint) as system:
        names = {path.rpartition("/")[2] for path in system.ls(f"{bucket}/state")}
    assert names - {"second", "name.txt"} == {"checkpoint-000002-step-0", "model.safetensors", "process-1"}
    assert not list(tmp_path.iterdir())


@on(2)
def test_a_state_with_no_shared_disk(tmp_path):
    with own_disk(tmp_path):
        check_resumes("state", hooks=True)


@pytest.mark.slow
def test_numbered_states_and_a_model_in_a_bucket(endpoint, bucket):
    def job():
        with s3.client(endpoint):
            project = compat.ProjectConfiguration(bucket, automatic_checkpoint_naming=True, total_limit=2)
            accelerator = compat.Accelerator(cpu=True, project_config=project)
            model = accelerator.prepare(torch.nn.Linear(2, 2))
            for _ in range(3):
                accelerator.save_state()
                everyone(None)
            accelerator.load_state()
            accelerator.save_model(model, f"{bucket}/model")
            accelerator.save({"a": 1}, f"{bucket}/model/object.pt")
            return snapshot(accelerator.unwrap_model(model)), project.iteration

    weights, iteration = call(2, job)[0]
    with s3.client(endpoint) as system:
        assert (iteration, [path[-1] for path in system.ls(f"{bucket}/checkpoints")]) == (3, ["1", "2"])
        assert_close(safetensors.torch.load(system.cat(f"{bucket}/model/model.safetensors")), weights, 0)
        assert torch.load(system.open(f"{bucket}/model/object.pt")) == {"a": 1}
