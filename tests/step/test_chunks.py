"""`loader.steps(chunk_size=...)`. Where nothing is drawn, the oracle is the plain loop over the chunks."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import abreast
from tests.oracles.plain import (
    Stream,
    assert_close,
    assert_replicas_equal,
    everyone,
    mlp,
    mse,
    rank,
    samples,
    size,
    snapshot,
)
from tests.oracles.random_recipes import RECIPES, Augmented, classify, cnn, images
from tests.support.pool import call, on


def train(name, *, stream=False, workers=0, folder=None, stop=None, seed=3, **options):
    """Batches of 11, 11 and 3 samples, in chunks of 3: nothing divides, and there are fillers."""
    torch.manual_seed(seed)
    model, data, loss, collate, _ = RECIPES[name]()
    loader = DataLoader(
        Stream(data) if stream else data, 11, shuffle=not stream, collate_fn=collate, num_workers=workers
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with abreast.Run(timeout=60, **options) as run, warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="recipes|test_chunks")
        model, optimizer, loader = run.prepare(model, optimizer, loader)
        if folder is not None:
            run.load(folder, missing_ok=True)
        for _ in range(loader.epoch, 2):
            for step in loader.steps(chunk_size=3):
                gain = random.random() + np.random.rand() + torch.rand(()).item()
                for batch in step:
                    run.backward(loss(model, batch))
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter.grad += 0.01 * gain * torch.randn_like(parameter)
                optimizer.step()
                optimizer.zero_grad()
                if run.step == stop:
                    run.save(folder)
                    return None
        assert_replicas_equal(model)
    return snapshot(model.cpu())


def on_workers(count, name, **options):
    return call(count, lambda: train(name, **options))[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n % 3 > 0)) for n, name in enumerate(RECIPES)]
)
def test_recipes_do_not_depend_on_the_workers(name):
    alone = on_workers(1, name)
    assert all(value.isfinite().all() for value in alone.values())
    for count in (2, 3):
        assert_close(on_workers(count, name), alone, 1e-7 if name == "t5" else 1e-9)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2},
        {"stream": True},
        {"stream": True, "workers": 2},
        {"shard_optimizer": True, "transport": "torch"},
    ],
    ids=str,
)
def test_killed_on_two_workers_and_resumed_on_three(options, tmp_path):
    name = "cnn_with_batch_norm"
    alone = on_workers(1, name, **options | ({} if "stream" in options else {"workers": 0}))
    assert on_workers(2, name, folder=tmp_path, stop=4, **options) is None
    assert_close(on_workers(3, name, folder=tmp_path, **options), alone)


def test_another_seed_gives_other_draws():
    first, second = (call(1, draws_by_chunk, seed)[0][0] for seed in (0, 1))
    assert not set(first.values()) & set(second.values())


def draws_by_chunk(seed, own_seeds=False):
    torch.manual_seed(seed + rank() * own_seeds)
    drawn, contents = {}, set()
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(range(19), 14))
        for epoch in range(2):
            for step in loader.steps(chunk_size=4):
                for repeat in range(2):
                    for batch in step:
                        if loader.num_real:
                            contents.add(tuple(batch.tolist()))
                            numbers = (random.random(), np.random.rand(), torch.rand(()).item())
                            drawn |= {(epoch, repeat, int(batch[0]), n): x for n, x in enumerate(numbers)}
    return {k: v for own in everyone(drawn) for k, v in own.items()}, set().union(*everyone(contents))


def test_every_chunk_has_its_own_draws_and_neighbours_stay_together():
    drawn, contents = call(1, draws_by_chunk, 0)[0]
    assert len(set(drawn.values())) == len(drawn) == 2 * 2 * 6 * 3
    assert sorted(contents) == [(0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13), (14, 15, 16, 17), (18,)]
    assert call(3, draws_by_chunk, 0, True)[0] == (drawn, contents)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("momentum", [0.3, 1.0])
@pytest.mark.parametrize("sync_batch_norm", [True, False])
def test_batch_norm_is_that_of_one_process_going_through_the_chunks(momentum, sync_batch_norm):
    def loss(model, batch):
        """Each layer runs twice, and a third time in the backward pass."""
        again = checkpoint(model, -batch[0], use_reentrant=False)
        return classify(model, batch) + again.square().mean()

    plain, model = (torch.manual_seed(0) and cnn(momentum) for _ in range(2))
    plain[3].p = model[3].p = 0
    for x, y in DataLoader(images(), 11):
        for chunk in zip(x.split(3), y.split(3), strict=True):
            (loss(plain, chunk) * len(chunk[0]) / len(x)).backward()
    with abreast.Run(sync_batch_norm=sync_batch_norm) as run:
        model, loader = run.prepare(model, DataLoader(images(), 11))
        for step in loader.steps(chunk_size=3):
            for batch in step:
                run.backward(loss(model, batch))
    assert_close(snapshot(model), snapshot(plain))
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def train_gan(zipped):
    """Two backward passes on each chunk, with draws between them."""
    torch.manual_seed(0)
    critic, maker = cnn(), nn.Sequential(nn.Linear(4, 36), nn.Unflatten(1, (1, 6, 6)))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, maker)]
    with abreast.Run() as run:
        run.prepare(critic, maker, *optimizers)
        first, second = run.prepare(DataLoader(Augmented(), 11), DataLoader(Augmented(), 11, shuffle=True))
        for step, other in zip(first.steps(chunk_size=3), second.steps(chunk_size=3), strict=True):
            for batch, _ in zip(step, other if zipped else range(len(step)), strict=False):
                run.backward(classify(critic, batch))
                run.backward(
                    critic(maker(torch.randn(len(batch[0]), 4, device=run.device))).mean(), batch=batch
                )
            optimizers[0].step()
            for _, batch in zip(range(len(step)), step, strict=False):
                run.backward(
                    -critic(maker(torch.randn(len(batch[0]), 4, device=run.device))).mean(), batch=batch
                )
            optimizers[1].step()
            critic.zero_grad(), maker.zero_grad()
    return snapshot([critic.cpu(), maker.cpu()])


@pytest.mark.parametrize("zipped", [False, True])
def test_several_loops_and_backward_passes_in_one_turn(zipped):
    assert_close(call(3, train_gan, zipped)[2], call(1, train_gan, zipped)[0])


@on(3)
def test_a_share_is_gathered_in_order():
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(range(25), 11))
        shares = [run.gather(torch.cat(list(step))) for step in loader.steps(chunk_size=3)]
    assert torch.cat(shares).tolist() == list(range(25))


@on(3)
@pytest.mark.parametrize(("batch_size", "expected"), [(4, 1), (6, 0)])
def test_idle_workers_are_mentioned_once(batch_size, expected):
    with abreast.Run() as run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, loader = run.prepare(mlp(), DataLoader(samples(13), batch_size))
        for _ in range(2):
            for step in loader.steps(chunk_size=2):
                for batch in step:
                    run.backward(mse(model, batch))
    said = [str(warning.message) for warning in caught]
    assert sum(everyone(len(said))) == expected and all("1 of them are idle" in text for text in said)


@on(1, 3)
def test_bad_arguments_are_refused():
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(range(9), 4))
        for bad in (0, -1, 1.5, True, "2"):
            with pytest.raises(ValueError, match="chunk_size"):
                loader.steps(chunk_size=bad)
        with pytest.raises(ValueError, match="micro_batch_size does not go with chunk_size"):
            loader.steps(2, chunk_size=2)
        for name, value in [("split", "batches"), ("split", "none"), ("tail", "pad"), ("tail", "ragged")]:
            with pytest.raises(ValueError, match=f'chunk_size does not go with {name}="{value}"'):
                run.prepare_loader(loader, **{name: value}).steps(chunk_size=2)
        if size() > 1:
            with pytest.raises(abreast.AbreastError, match="chunk_size is 1 on worker 0 but 2 on worker 1"):
                next(iter(loader.steps(chunk_size=1 + rank())))


@on(1, 3)
@pytest.mark.parametrize("fault", ["read ahead", "unpaired"])
def test_a_backward_that_would_depend_on_the_workers_is_loud(fault):
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match=r"chunk|micro-batches"):
        model, first, second = run.prepare(mlp(), DataLoader(samples(), 6), DataLoader(samples(), 4))
        for step, other in zip(first.steps(chunk_size=2), second.steps(chunk_size=2), strict=False):
            batches = list(step) if fault == "read ahead" else (a for a, _ in zip(step, other, strict=False))
            for batch in batches:
                run.backward(mse(model, batch))
            run.clip_grad_norm_(model.parameters(), 1)


class Counting(nn.Module):
    """It has a buffer that the data changes, and a BatchNorm that does not count its calls."""

    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)

    def __init__(self):
        super().__init__()
        self.inner, self.norm = mlp(), self.Norm(2)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum()
        return self.norm(self.inner(x))


def skip_chunks(skipped):
    model, data = Counting(), samples(128)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with abreast.Run(seed=0, timeout=20) as run:
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data, 64))
        for step in loader.steps(chunk_size=2):
            for batch in step:
                if loader.num_real and batch[0][0, 0].item() != data[skipped][0][0].item():
                    run.backward(mse(model, batch))
            for parameter in model.parameters():
                parameter.grad += 0.1 * torch.randn_like(parameter)
            optimizer.step()
            optimizer.zero_grad()
    return snapshot(model.cpu())


@pytest.mark.sampled
@pytest.mark.parametrize("skipped", [30, 62])
def test_a_worker_may_skip_its_last_chunk(skipped):
    alone, *others = (call(count, skip_chunks, skipped)[0] for count in (1, 2, 3))
    assert_close(others, [alone, alone])
    assert alone["norm.running_var"].min() > 0


@on(1, 2, 3)
@pytest.mark.parametrize("cut", [{"chunk_size": 2}, {"micro_batch_size": 2}])
def test_a_micro_batch_that_the_collator_empties_is_not_gathered(cut):
    data = [None if number in (2, 3) else number for number in range(14)]

    def collate(items):
        return default_collate([item for item in items if item is not None])

    with abreast.Run() as run:
        loader = run.prepare(DataLoader(data, 10, collate_fn=collate))
        turns = [run.gather(torch.cat([batch * 1 for batch in step])) for step in loader.steps(**cut)]
    assert torch.cat(turns).tolist() == [0, 1, *range(4, 14)]


@on(1, 2, 3)
def test_changed_inputs_and_evaluation_inside_a_turn_raise_no_alarm(tmp_path):
    data, scored = samples(33), samples(17, seed=2)
    model = mlp()
    with abreast.Run() as run, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader, validation = run.prepare(
            model, optimizer, DataLoader(data, 11), DataLoader(scored, 7)
        )

        def check_score():
            meter = run.meter()
            with torch.no_grad():
                for batch in validation:
                    meter.add(mse(model, batch))
                whole = mse(model, [tensor.to(run.device) for tensor in default_collate(list(scored))])
            assert_close(meter.compute(), whole)

        for step in loader.steps(chunk_size=2):
            check_score()
            for x, _ in step:
                run.backward(model(x * 0.9).square().mean())
            check_score()
            optimizer.step()
            run.save(everyone(tmp_path)[0])


@on(2)
def test_habits_that_depend_on_the_workers_are_named():
    model = mlp()
    model.register_buffer("grown", torch.zeros(0))
    with abreast.Run() as run:
        model, loader = run.prepare(model, DataLoader(samples(8), 8))
        with pytest.raises(abreast.AbreastError, match=r"divided by len\(step\)"):
            for step in loader.steps(2):
                for batch in step:
                    run.backward(mse(model, batch) / len(step))
        with pytest.warns(UserWarning, match="grown of a Sequential has changed its shape"):
            for step in loader.steps(chunk_size=2):
                for batch in step:
                    model.grown = batch[0][0]
