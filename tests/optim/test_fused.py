"""The direct call of fused Adam's kernel, against torch's own `step`."""

import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import abreast
from tests.oracles.plain import Plain, assert_close, mlp, mse, same_as_plain, shuffled, snapshot
from tests.support.pool import on

SETTINGS = [
    (torch.optim.AdamW, {}),
    (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "eps": 1e-3}),
    (torch.optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.5, 0.7)}),
    (torch.optim.AdamW, {"lr": torch.tensor(0.01)}),
]


def train(run, kind, settings):
    model = mlp(20)
    groups = [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "weight_decay": 0.3}]
    settings = {key: value.clone() if torch.is_tensor(value) else value for key, value in settings.items()}
    optimizer = kind(groups, fused=True, **settings)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=13)
    model, optimizer, loader = run.prepare(model, optimizer, shuffled(49, 4))
    for turn, batch in enumerate(loader):
        model[0].requires_grad_(turn > 2)
        model[4].requires_grad_(turn != 5)
        if turn == 8:
            optimizer.state.clear()
        run.backward(mse(model, batch))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model


@pytest.mark.sampled
@pytest.mark.parametrize(("kind", "settings"), SETTINGS, ids=str)
def test_one_worker_gets_the_bits_of_plain_torch(kind, settings):
    with abreast.Run(device="cpu") as run:
        assert_close(snapshot(train(run, kind, settings)), snapshot(train(Plain(), kind, settings)), 0)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("number", range(len(SETTINGS)))
def test_many_workers(number, shard):
    same_as_plain(lambda run: train(run, *SETTINGS[number]), shard_optimizer=shard)


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("watcher", ["hook", "global hook", "patched class", "profiler"])
def test_whoever_watches_the_step_sees_every_one(watcher, shard):
    seen, model, stock = [], mlp(), torch.optim.AdamW.step

    @functools.wraps(stock)
    def patched(self):
        seen.append(self)
        return stock(self)

    with abreast.Run(shard_optimizer=shard) as run, pytest.MonkeyPatch.context() as patch:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if watcher == "patched class":
            patch.setattr(torch.optim.AdamW, "step", patched)
        elif watcher == "hook":
            optimizer.register_step_post_hook(lambda own, *_: seen.append(own))
        elif watcher == "global hook":
            handle = register_optimizer_step_pre_hook(lambda own, *_: seen.append(own))
        loader = run.prepare(model, optimizer, shuffled())[2]
        with torch.autograd.profiler.profile(enabled=watcher == "profiler") as profile:
            for batch in loader:
                run.backward(mse(model, batch))
                optimizer.step()
        if watcher == "global hook":
            handle.remove()
    if watcher == "profiler":
        seen = [event for event in profile.function_events if event.name == "Optimizer.step#AdamW.step"]
    assert len(seen) == 5
