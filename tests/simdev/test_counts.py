"""What a step costs on the test device, beside stock torch. `make bench-sim` prints the same figures."""

import pytest
import torch
from torch import nn

import abreast
from tests.oracles.plain import assert_close, gradients
from tests.simdev import faults, steps, timeline, trace
from tests.support.pool import call, on

slow = pytest.mark.slow


def measure(*arguments):
    entries = steps.trace(*arguments)
    assert not faults.find_races(entries)
    times = {machine: timeline.predict(entries, machine) for machine in (timeline.NVLINK, timeline.NETWORK)}
    return timeline.count(entries), times


def compare(workload, stock, options, workers, micro_batches=1):
    """Return our counts, the stock ones, and our figures over the stock ones."""
    (ours, our_times), (theirs, their_times) = (
        call(1, measure, workload, contender, workers, micro_batches, backend="sim")[0]
        for contender in (options, stock)
    )
    ratios = {name: ours[name] / theirs[name] for name in ("bytes sent", "peak bytes", "kernels")}
    assert ours["syncs"] == 0
    return (
        ours,
        theirs,
        ratios | {machine: our_times[machine] / their_times[machine] for machine in our_times},
    )


@pytest.mark.parametrize(
    ("workload", "stock", "shards", "workers", "micro_batches"),
    [
        ("GPT", "FSDP2", True, 8, 1),
        pytest.param("GPT", "FSDP2", True, 64, 2, marks=slow),
        pytest.param("GPT", "HSDP", 8, 64, 1, marks=slow),
        pytest.param("Llama", "FSDP2", True, 8, 1, marks=slow),
        pytest.param("Llama", "HSDP", 8, 64, 1, marks=slow),
    ],
)
def test_sharded_parameters(workload, stock, shards, workers, micro_batches):
    ours, theirs, ratios = compare(workload, stock, {"shard_parameters": shards}, workers, micro_batches)
    assert ours["collectives"] <= theirs["collectives"] + 3 and ours["messages"] == 1
    assert ours["reduce_scatter"] == theirs["reduce_scatter"]
    assert ratios["bytes sent"] < 1.05 and ratios["peak bytes"] < (1.05 if micro_batches == 1 else 1.07)
    assert ratios[timeline.NVLINK] < 1.03 and ratios[timeline.NETWORK] < 1.05


@slow
@pytest.mark.parametrize(("options", "gathers"), [({}, 0), ({"shard_optimizer": True}, 10)], ids=str)
def test_replicated_parameters(options, gathers):
    ours, theirs, ratios = compare("GPT", "DDP", options, 8)
    assert ours["collectives"] <= theirs["collectives"] + 1 + gathers and ours["messages"] <= 2
    assert ratios["peak bytes"] < 1.01 and ratios["kernels"] < 1.2 and ratios[timeline.NVLINK] < 1.03


@slow
def test_batch_norm():
    ours, theirs, ratios = compare("ResNet-50", "DDP", {}, 8)
    assert ours["collectives"] <= theirs["collectives"] + 2 * 53 and ours["messages"] == 1
    assert ratios["peak bytes"] < 1.05 and ratios["kernels"] < 1.25 and ratios[timeline.NVLINK] < 1.32


@on(2, backend="sim")
def test_a_sharded_optimizer_moves_the_parameters_only_in_prepare():
    with abreast.Run(shard_optimizer=True) as run:
        model = nn.Sequential(nn.Linear(5, 30), nn.Linear(30, 2))
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        run.backward(model(torch.ones(1, 5, device=run.device)).mean())
        optimizer.step()
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


@on(2, backend="sim")
@pytest.mark.parametrize("pooled", [False, True])
def test_a_lone_worker_holds_accumulated_gradients_once(pooled):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(64, 64) for _ in range(10)))

    plain, rows = make(), torch.randn(2, 1, 64)
    for x in rows:
        (plain(x).mean() / (2 if pooled else 1)).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("abreast.launcher.world.World.process_group", None)
        run = abreast.Run()
    with run, trace.tracing() as entries:
        model = run.prepare(make())
        with run.no_sync() if pooled else torch.enable_grad():
            run.backward(model(rows[0].to(run.device)).mean())
        trace.mark("step")
        run.backward(model(rows[1].to(run.device)).mean())
        trace.mark("step")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert timeline.count(entries)["peak bytes"] < 2.3 * weights
    assert_close(gradients(model), gradients(plain))
