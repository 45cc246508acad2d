"""The promise itself: the weights of the plain loop, with every feature in play at once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.oracles.plain import (
    Plain,
    assert_close,
    assert_replicas_equal,
    mlp,
    mse,
    same_as_plain,
    seeded,
    shuffled,
    snapshot,
)
from tests.support.pool import every_transport, on


def train_language_model(run, micro):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 12), nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 11))
    tokens = torch.randint(11, (50, 6), generator=seeded(1))
    targets = tokens.roll(1, 1).masked_fill(torch.rand(50, 6, generator=seeded(2)) < 0.4, -100)
    targets[::7] = -100
    targets[1::7, 0] = 3
    loader = DataLoader(TensorDataset(tokens, targets), 12, shuffle=True, generator=seeded(3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=15)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, loader, scheduler)
    norms = []
    for _ in range(3):
        for step in loader.steps(micro) if micro else ([batch] for batch in loader):
            for x, y in step:
                run.backward(F.cross_entropy(model(x).flatten(0, 1), y.flatten()), weight=(y != -100).sum())
            norms.append(run.clip_grad_norm_(model.parameters(), 0.4))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert min(norms) < 0.4 < max(norms)
    return model, torch.stack(norms)


@pytest.mark.sampled
@on(1, 2, 3, 4)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("micro", [None, 2])
def test_token_weights_clipping_and_schedule(transport, micro, shard):
    expected = snapshot(train_language_model(Plain(), None))
    with abreast.Run(transport=transport, shard_optimizer=shard) as run:
        actual = snapshot(train_language_model(run, micro))
        assert run.step == 15
    assert_close(actual, expected)
    assert_replicas_equal(actual)


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize("bare", [False, True])
@every_transport
def test_49_samples_in_batches_of_12(transport, bare):
    def train(run):
        model = mlp()
        optimizer, loader, model = run.prepare(torch.optim.Adam(model.parameters(), 0.01), shuffled(), model)
        for _ in range(3):
            for batch in loader:
                mse(model, batch).backward() if bare else run.backward(mse(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        return model, optimizer

    same_as_plain(train, transport=transport)


@pytest.mark.sampled
@on(2, 3)
@every_transport
def test_many_buckets(transport):
    def train(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 801), *[nn.Linear(801, 801) for _ in range(3)], nn.Linear(801, 2))
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01), shuffled())
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, transport=transport)


@pytest.mark.slow
@on(2)
def test_compiled_model():
    def train(run):
        model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), mlp(8, 0)[1], nn.Linear(4, 2))
        torch.manual_seed(0)
        for layer in (model[0], model[3]):
            layer.reset_parameters()
        compiled = model if isinstance(run, Plain) else torch.compile(model, backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        compiled, optimizer, loader = run.prepare(compiled, optimizer, shuffled(51))
        for batch in loader:
            run.backward(mse(compiled, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, shard_optimizer=True)


@on(3)
def test_line_search_sees_the_global_loss():
    def train(run):
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        model, optimizer, loader = run.prepare(model, optimizer, shuffled(25, 13))
        for batch in loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                run.backward(loss := mse(model, batch))
                return loss.detach()

            optimizer.step(closure)
        return model

    same_as_plain(train)
