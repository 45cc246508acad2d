"""Choosing devices and backends. The `npu` here is the test device with HCCL's limits, not Ascend."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import abreast
from abreast.launcher import slurm_mpi, world
from tests.oracles.plain import Plain, assert_close, mlp, mse, shuffled, snapshot
from tests.simdev.collectives import Group
from tests.support.pool import call


def train_over_hccl(folder):
    def train(run, dtype):
        model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(2)).to(dtype)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), shuffled(50))
        for batch in loader:
            run.backward(mse(model, [tensor.to(dtype) for tensor in batch]))
            optimizer.step()
            optimizer.zero_grad()
        with contextlib.nullcontext() if isinstance(run, Plain) else run.gathered(model):
            return snapshot(model)

    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float64, 1e-9)]:
        for option in ("shard_optimizer", "shard_parameters"):
            with abreast.Run(**{option: True}) as run:
                assert_close(train(run, dtype), train(Plain(), dtype), tolerance)
                assert run.mean(torch.tensor(run.rank, dtype=torch.float64, device=run.device)) == 1
    with abreast.Run(compression="int8") as run:
        train(run, torch.float32)
        run.save(folder)
    made = Group.made
    first = abreast.Run()
    assert Group.made == made  # it took over the group of a closed run
    with abreast.Run(timeout=7200):
        assert Group.made == made + 1 and Group.latest_timeout.total_seconds() > 7200
    if first.rank:  # the workers differ in what they have closed
        first.close()
    with abreast.Run() as run:
        assert_close(train(run, torch.float64), train(Plain(), torch.float64))
    return dist.get_backend(), str(run.device)


@pytest.mark.slow
def test_backend_follows_the_device_and_hccl_limits_hold(tmp_path):
    assert call(3, train_over_hccl, tmp_path, backend="npu") == [("hccl", f"npu:{rank}") for rank in range(3)]


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_each_worker_gets_its_own_accelerator(monkeypatch, kind):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert world.choose_device(None, 1) == torch.device(kind, 1)
    assert world.choose_device("cpu", 1) == torch.device("cpu")
    with pytest.raises(abreast.AbreastError, match="one worker per device"):
        world.choose_device(None, 2)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]n[7,9]", "r1n7")]
)
def test_slurm_variables(nodes, first):
    step = {
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NUM_TASKS": "8",
        "SLURM_STEP_NODELIST": nodes,
    }
    found = slurm_mpi.scheduler_environment(step)
    assert [found[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")] == [
        "5",
        "1",
        "8",
        first,
    ]
    assert slurm_mpi.scheduler_environment({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == {}
