"""A run that is stopped and resumed in another layout, for the tests of each kind of folder."""

import pytest
import torch

import abreast
from tests.oracles.plain import assert_close, mlp, mse, shuffled, snapshot
from tests.support.pool import call

LAYOUTS = [
    ((3, {"shard_parameters": True}), (2, {"shard_optimizer": True})),
    pytest.param((2, {"shard_optimizer": True}), (3, {}), marks=pytest.mark.slow),
    pytest.param((1, {}), (3, {"shard_parameters": True}), marks=pytest.mark.slow),
]


def train(folder, options, stop):
    """Makes ten updates. It saves after every third, by turns in the background, and at the end."""
    model = mlp()
    with abreast.Run(timeout=60, **options) as run:
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), shuffled())
        run.load(folder, missing_ok=True)
        first = run.step
        for _ in range(loader.epoch, 2):
            for batch in loader:
                run.backward(mse(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                if run.step % 3 == 0 or run.step == 10:
                    run.save(folder, wait=run.step % 2 == 1)
                if run.step == stop:
                    return None
        assert first in (0, 6) and (stop is None or first)
        with run.gathered(model):
            return snapshot(model)


def plain():
    model = mlp()
    optimizer, loader = torch.optim.Adam(model.parameters(), 0.01), shuffled()
    for batch in (batch for _ in range(2) for batch in loader):
        mse(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model)


def check_resumes(first, second, place):
    """Each layout is a count of workers and their options. `place()` gives a context and the folder."""

    def attempt(options, stop):
        context, folder = place()
        with context:
            return train(folder, options, stop)

    call(first[0], attempt, first[1], 6)
    assert_close(call(second[0], attempt, second[1], 11)[-1], call(1, plain)[0])
