"""With `offload`, shards and their optimizer's state stay on the host, and the result is the plain one."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast._util import shards
from tests.oracles.layouts import whole
from tests.oracles.plain import assert_close, mse, samples
from tests.simdev import timeline, trace
from tests.support.pool import on

OFFLOAD = {"shard_parameters": True, "offload": True}


class Scaled(nn.Module):
    """Its scale has no axis, and so stays whole and on the device."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 2))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.blocks(x) * self.scale


def prepared(run, kind=torch.optim.AdamW):
    model = Scaled()
    return run.prepare(model, kind(model.parameters(), 0.01), DataLoader(samples(25), 12))


def train(run, model, optimizer, loader):
    for step in loader.steps(2):
        for batch in step:
            run.backward(mse(model, batch))
        run.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def weights(run, model):
    with run.gathered(model):
        return whole(model)


@pytest.mark.sampled
@on(1, 3, backend="sim")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_it_is_exact_and_resumes_in_another_layout(kind, tmp_path):
    model = Scaled()
    optimizer = kind(model.parameters(), 0.01)
    for batch in [*DataLoader(samples(25), 12)] * 3:
        mse(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    for options in (OFFLOAD, {}, OFFLOAD):
        with abreast.Run(**options) as run:
            objects = prepared(run, kind)
            run.load(tmp_path / "run", missing_ok=True)
            train(run, *objects)
            run.save(tmp_path / "run")
            run.export(objects[0], tmp_path / "export")
            result = weights(run, objects[0])
    assert_close(result, whole(model))
    state = [own for each in objects[1].state.values() for own in each.values() if shards.is_sharded(own)]
    assert all(shards.local(own).is_cpu for own in (*objects[0].blocks.parameters(), *state))


@pytest.mark.sampled
@on(2, backend="sim")
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_device_holds_only_the_blocks_in_use(precision):
    block = 128 * 128 * 4
    with trace.tracing() as entries, abreast.Run(precision=precision, **OFFLOAD) as run:
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(40))).float()
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in range(4):
            run.backward(model(torch.ones(1, 128, dtype=torch.float32, device=run.device)).mean())
            optimizer.step()
            trace.mark("step")
    assert block < timeline.count(entries)["peak bytes"] < 8 * block  # its shards alone would be 80


@on(2, backend="sim")
def test_norms_of_offloaded_tensors():
    def norms(options):
        with abreast.Run(**options) as run:
            model, _, loader = prepared(run)
            run.backward(mse(model, next(iter(loader))))
            total = torch.nn.utils.clip_grad_norm_(model.blocks.parameters(), 0.01)
            return [total.item(), *(own.grad.norm().item() for own in model.parameters())]

    assert_close(norms(OFFLOAD), norms({}))


@on(2)
def test_on_the_cpu_it_changes_nothing():
    def trained(options):
        with abreast.Run(**options) as run:
            train(run, *(objects := prepared(run)))
            return weights(run, objects[0])

    assert_close(trained(OFFLOAD), trained({}))


def test_it_needs_sharded_parameters():
    with pytest.raises(ValueError, match="pass shard_parameters=True too"):
        abreast.Run(offload=True)
