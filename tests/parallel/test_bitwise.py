"""`Run(bitwise=True)`. Equal bits are tried in float32, and the values against the plain loop in float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.parallel.bitwise import sum_tree
from tests.oracles.plain import (
    Branching,
    assert_close,
    gradients,
    mlp,
    mse,
    same_as_plain,
    samples,
    seeded,
    size,
    snapshot,
)
from tests.oracles.random_recipes import classify, cnn, images
from tests.support.pool import call, on


@given(chunks=st.sets(st.integers(0, 20), min_size=1), cuts=st.sets(st.integers(0, 20)))
def test_the_tree_has_one_shape_however_it_is_dealt(chunks, cuts):
    def add(first, second):
        return frozenset((first, second))

    def expected(start, width):
        if width == 1:
            return start if start in chunks else None
        halves = [h for s in (start, start + width // 2) if (h := expected(s, width // 2)) is not None]
        return add(*halves) if len(halves) == 2 else next(iter(halves), None)

    everyone = {}
    for worker in range(len(cuts) + 1):
        own = {sum_tree.Span(0, 0, c): c for c in chunks if sum(cut <= c for cut in cuts) == worker}
        sum_tree.join_siblings(own, add)
        everyone |= own
    assert sum_tree.total(everyone, add) == expected(0, 32)


class Mixed(nn.Module):
    """With BatchNorm, dropout, a sparse gradient, a layer that few samples take, and channels last."""

    def __init__(self):
        super().__init__()
        self.cnn, self.rare = cnn().to(memory_format=torch.channels_last), nn.Linear(3, 3)
        self.table = nn.Embedding(4, 3, sparse=True)
        self.wide = nn.Sequential(nn.Linear(3, 333), nn.Linear(333, 3))

    def forward(self, x):
        logits = self.wide(self.cnn(x)) + self.table((x[:, 0, 0, :3] > 0).sum(1))
        return self.rare(logits) if x[0, 0, 0, 0] > 0.8 else logits


def train(folder=None, stop=None, **options):
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    model, seen = Mixed(), []
    dense = [parameter for parameter in model.parameters() if parameter is not model.table.weight]
    optimizers = [torch.optim.AdamW(dense, 0.01, fused=True), torch.optim.SGD(model.table.parameters(), 0.1)]
    with abreast.Run(**{"bitwise": True} | options) as run:
        loader = run.prepare(model, *optimizers, DataLoader(images(), 15, shuffle=True))[-1]
        if folder is not None:
            run.load(folder, missing_ok=True)
        for _ in range(loader.epoch, 4):
            for step in loader.steps(chunk_size=2):
                meter = run.meter()
                for batch in step:
                    weight = torch.rand(()).item() * (torch.rand(()) > 0.2)
                    run.backward(loss := classify(model, batch), weight)
                    meter.add(loss, weight)
                norm = run.clip_grad_norm_(model.parameters(), 1.0)
                seen += [meter.compute(), norm, run.mean(norm.item() / 7)]
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                if run.step == stop:
                    run.save(folder)
                    return None
    return snapshot(model.cpu()), [value.cpu() for value in seen[-6:]]


def on_workers(count, **options):
    return call(count, functools.partial(train, **options))[-1]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transport": "torch", "shard_optimizer": True},
        pytest.param({"precision": "bf16"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_equal_bits_on_any_number_of_workers(options):
    alone = on_workers(1, **options)
    for count in (2, 3, 4):
        assert_close(on_workers(count, **options), alone, 0)


def test_chunks_alone_do_not_give_equal_bits():
    with pytest.raises(AssertionError, match="not equal"):
        assert_close(on_workers(3, bitwise=False), on_workers(1, bitwise=False), 0)


def test_equal_bits_when_killed_on_two_workers_and_resumed_on_three(tmp_path):
    on_workers(2, folder=tmp_path, stop=3, shard_optimizer=True)
    assert_close(on_workers(3, folder=tmp_path), on_workers(1), 0)


def search_lines(pooled):
    torch.set_default_dtype(torch.float32)
    model, data = mlp(), samples(11)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        meter = run.meter()
        for batch in step:
            run.backward(loss := mse(model, batch))
            meter.add(loss)
        return meter.compute() if pooled else loss

    with abreast.Run(bitwise=True) as run:
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data, 11))
        for step in loader.steps(chunk_size=2):  # noqa: B007
            optimizer.step(closure)
    return snapshot(model.cpu())


def test_a_line_search_keeps_the_bits_or_is_refused():
    assert_close(call(3, search_lines, True)[0], call(1, search_lines, True)[0], 0)

    def refused():
        with pytest.raises(abreast.AbreastError, match=r"meter\.compute"):
            search_lines(pooled=False)

    call(3, refused)


def in_chunks(loader):
    if isinstance(loader, DataLoader):
        return ([batch] for batch in loader)
    return loader.steps(chunk_size=2)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("kind", ["mean", "bare", "sum", "twice", "no_sync"])
def test_the_values_are_those_of_the_plain_loop(kind):
    def loop(run):
        model = Branching()
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(34), 11))
        for step in in_chunks(loader):
            for x, y in step:
                loss = F.mse_loss(model(x), y, reduction="sum" if kind == "sum" else "mean")
                if kind == "no_sync" and isinstance(run, abreast.Run):
                    with run.no_sync():
                        run.backward(mse(model, (x, y)))
                loss.backward() if kind == "bare" else run.backward(loss)
                if kind == "twice":
                    run.backward(model(-x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    same_as_plain(loop, bitwise=True)


@on(1, 3)
def test_a_window_may_span_turns_and_be_dropped():
    plain, data = mlp(), samples(21)
    mse(plain, data[7:]).backward()
    with abreast.Run(bitwise=True) as run:
        model, loader = run.prepare(mlp(), DataLoader(data, 7))
        for turn, step in enumerate(loader.steps(chunk_size=2)):
            with run.no_sync() if turn < 2 else torch.enable_grad():
                for batch in step:
                    run.backward(mse(model, batch))
            if turn == 0:
                model.zero_grad(set_to_none=size() == 1)
    assert_close(gradients(model), gradients(plain))


@on(3)
def test_a_batch_with_no_targets_gives_zeros():
    data = TensorDataset(torch.randn(4, 5, generator=seeded(0)), torch.full((4,), -100))
    with abreast.Run(bitwise=True) as run:
        model, loader = run.prepare(mlp(), DataLoader(data, 4))
        meter = run.meter()
        for batch in next(steps := iter(loader.steps(chunk_size=1))):
            run.backward(loss := classify(model, batch))
            meter.add(loss)
        assert math.isnan(meter.compute()) and not list(steps)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@on(2)
def test_what_cannot_keep_the_bits_is_refused_by_name():
    for name, value in [("compression", "fp16"), ("sequence_parallel", 2)]:
        with pytest.raises(ValueError, match=f"bitwise=True does not go with {name}"):
            abreast.Run(bitwise=True, **{name: value})
    with abreast.Run(bitwise=True) as run:
        model, loader = run.prepare(mlp(), DataLoader(samples(), 8))
        with pytest.raises(ValueError, match="join"):
            run.join()
        with pytest.raises(abreast.AbreastError, match="chunk_size"):
            run.backward(mse(model, next(iter(loader))))
        with pytest.raises(abreast.AbreastError, match="chunk_size"):
            for step in loader.steps(2):
                for batch in step:
                    mse(model, batch).backward()
        torch.set_num_threads(1 + run.rank)
        with pytest.raises(abreast.AbreastError, match="threads"):
            for step in loader.steps(chunk_size=2):
                for batch in step:
                    run.backward(mse(model, batch))


@on(1)
def test_torch_is_set_up_until_the_run_closes():
    torch.set_num_threads(2)
    with abreast.Run(bitwise=True):
        assert torch.get_num_threads() == 1 and torch.are_deterministic_algorithms_enabled()
    assert torch.get_num_threads() == 2 and not torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)


def half_gradients():
    with abreast.Run(bitwise=True) as run:
        model, loader = run.prepare(mlp().bfloat16(), DataLoader(samples(11), 11))
        for step in loader.steps(chunk_size=2):
            for batch in step:
                run.backward(mse(model, [tensor.bfloat16() for tensor in batch]))
    return [parameter.grad.cpu() for parameter in model.parameters()]


def test_parameters_in_a_half_type_keep_their_bits():
    alone, together = (call(count, half_gradients)[0] for count in (1, 3))
    assert all(map(torch.equal, alone, together))
