"""Dealing by `lengths=` and `max_tokens=` changes who computes what, and nothing else."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.loaders.texts import Model, Stream, loader_of, loss_of, pad, texts, train
from tests.oracles.plain import (
    Plain,
    assert_close,
    assert_replicas_equal,
    everyone,
    rank,
    seeded,
    size,
    snapshot,
)
from tests.support.pool import call, on

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:the global batch has", "ignore:This DataLoader"
)
slow = pytest.mark.slow

ROWS = texts()  # the last batch has one sample
LENGTHS = [len(row) for row in ROWS]
SORTED = [torch.ones(length, dtype=torch.int64) for length in range(8, 14)]
STEPS = {
    "shares": None,
    "micro": {"micro_batch_size": 2},
    "chunks": {"chunk_size": 2},
    "tokens": {"max_tokens": 24},
}
SOURCES = {
    "table": lambda **more: (loader_of(ROWS, shuffle=True, generator=seeded(2), **more), LENGTHS),
    "function": lambda **more: (loader_of(ROWS, shuffle=True, generator=seeded(2), **more), len),
    "stream": lambda **more: (loader_of(Stream(ROWS), **more), len),
}
every_cut = pytest.mark.parametrize("steps", STEPS)


def check_exact(source, steps, num_workers=0, **run_options):
    expected = train(Plain(), SOURCES[source](num_workers=num_workers)[0])
    loader, lengths = SOURCES[source](num_workers=num_workers)
    with abreast.Run(timeout=30, **run_options) as run:
        actual = train(run, loader, STEPS[steps], lengths=lengths)
    assert_close(actual, expected)
    assert_replicas_equal(actual)


@pytest.mark.sampled
@on(1, 3)
@every_cut
@pytest.mark.parametrize("source", SOURCES)
def test_training_is_that_of_the_plain_loop(source, steps):
    check_exact(source, steps)


@slow
@on(2, 4)
@every_cut
@pytest.mark.parametrize("source", SOURCES)
def test_training_on_other_workers(source, steps):
    check_exact(source, steps, transport="torch")


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("steps", [pytest.param("shares", marks=slow), "tokens"])
@pytest.mark.parametrize("source", SOURCES)
def test_loader_workers(source, steps):
    check_exact(source, steps, 2)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("steps", ["micro", "tokens"])
@pytest.mark.parametrize("options", [{"shard_parameters": True}, {"shard_optimizer": True}], ids=str)
def test_sharding(options, steps):
    check_exact("table", steps, **options)


def with_dropout(source, folder=None, stop=None, **run_options):
    loader, lengths = SOURCES[source]()
    with abreast.Run(seed=3, **run_options) as run:
        return train(run, loader, STEPS["tokens"], 0.3, folder, stop, lengths=lengths)


@pytest.mark.sampled
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("bitwise", [False, True])
def test_dropout_is_the_same_on_any_workers_and_after_a_resume(source, bitwise, tmp_path):
    (expected,) = call(1, lambda: with_dropout(source, bitwise=bitwise))
    for workers, stop in [(3, 2), (1, 5), (3, None)]:
        actual = call(workers, lambda stop=stop: with_dropout(source, tmp_path, stop, bitwise=bitwise))
    assert_close(actual[0], expected, 0 if bitwise else 1e-9)


@on(3)
def test_shares_have_like_work():
    rows = [torch.ones(length) for length in (30, 28, 2, 3, 2, 25, 2, 4, 3)]
    with abreast.Run() as run:
        (share,) = run.prepare_loader(loader_of(rows, 9), lengths=len)
    assert all(30 <= tokens <= 35 for tokens in everyone(share.sum().item()))


@on(3)
@pytest.mark.parametrize("collective", [None, "mean", "all_reduce", "at the end"])
@pytest.mark.parametrize("steps", ["micro", "tokens"])
def test_fillers_come_only_if_the_loop_has_a_collective(steps, collective):
    rows, counts = [torch.arange(1, 1 + length) for length in (24, 4, 4, 5, 3, 4, 3, 3, 2, 3, 4, 5)] * 2, []
    plain, model = Model(), Model()
    for tokens in loader_of(rows):
        loss_of(plain, tokens).backward()
    with abreast.Run(timeout=30) as run:
        model, loader = run.prepare(model), run.prepare_loader(loader_of(rows), lengths=len)
        for step in loader.steps(**STEPS[steps] if steps == "micro" else {"max_tokens": 24}):
            counts.append(0)
            for number, tokens in enumerate(step):
                is_last = collective == "at the end" and number == len(step) - 1
                run.backward(loss := loss_of(model, tokens))
                counts[-1] += 1
                assert collective or loader.num_real
                if collective == "mean" or is_last:
                    run.mean(loss)
                elif collective == "all_reduce":
                    dist.all_reduce(torch.ones(1, device=run.device))
    assert (len(set(everyone(counts[1]))) == 1) == bool(collective)
    assert_close(model.embed.weight.grad, plain.embed.weight.grad)


@on(1, 3)
@every_cut
@pytest.mark.parametrize("when", ["turn", "pass"])
def test_gather_returns_the_order_of_the_data(steps, when):
    with abreast.Run() as run, torch.no_grad():
        loader, results, numbers, rows = run.prepare_loader(loader_of(ROWS), lengths=LENGTHS), [], [], []
        for step in loader.steps(**STEPS[steps] or {}):
            for tokens in step:
                numbers.append(tokens[:, 0])
                rows += [row[row != 0] for row in tokens]
            if when == "turn":
                results.append(run.gather((torch.cat(numbers), rows)))
                numbers, rows = [], []
        results += [run.gather({"n": torch.cat(numbers), "rows": rows}).values()] if when == "pass" else []
    numbers, rows = zip(*results, strict=True)
    assert torch.cat(numbers).tolist() == list(range(1, 38))
    assert_close([row for own in rows for row in own], ROWS, 0)


@on(3)
def test_gather_refuses_rows_that_it_cannot_put_in_order():
    with abreast.Run() as run, torch.no_grad():
        tokens = next(iter(run.prepare_loader(loader_of(ROWS), lengths=LENGTHS)))
        assert_close(run.gather(tokens, pad_value=0), pad(ROWS[:12]))
        with pytest.raises(abreast.AbreastError, match="a list with one tensor for each"):
            run.gather(tokens[tokens != 0])
        rows = [torch.ones(length) for length in (3, 3, 3, 1, 1, 1)]  # each share has twice its samples
        (packed,) = run.prepare_loader(DataLoader(rows, 6, collate_fn=torch.cat), lengths=len)
        with pytest.raises(abreast.AbreastError, match="which rows are whose"):
            run.gather(packed)


@on(3)
@pytest.mark.parametrize("way", ["gather", "coupled"])
def test_a_loss_over_the_global_batch_sees_the_order_of_the_data(way):
    def encode(tokens):
        return (model(tokens) * (tokens != 0)[..., None]).sum(1)

    def loss_fn(rows):
        return F.mse_loss(rows[1:], rows[:-1])

    model = plain = Model()
    loss_fn(encode(pad(ROWS[:12]))).backward()
    with abreast.Run() as run:
        model, loader = run.prepare(Model()), run.prepare_loader(loader_of(ROWS[:12]), lengths=len)
        if way == "gather":
            run.backward(loss_fn(run.gather(encode(next(iter(loader))), grad=True)))
        for step in loader.steps(max_tokens=24) if way == "coupled" else ():
            run.backward_coupled(step, encode, loss_fn)
    assert_close(model.embed.weight.grad, plain.embed.weight.grad)


def buffers_after_chunks():
    model = nn.Sequential(nn.Embedding(50, 3), nn.Flatten(0, 1), nn.BatchNorm1d(3))
    model.register_buffer("width", torch.zeros(()))
    nn.init.normal_(model[0].weight, generator=seeded(0))
    with abreast.Run() as run:
        model, loader = run.prepare(model), run.prepare_loader(loader_of(ROWS), lengths=LENGTHS)
        for step in loader.steps(chunk_size=2):
            for tokens in step:
                model.width.add_(tokens.shape[1])
                run.backward(model(tokens).sin().mean())
    return snapshot(model)


def test_buffers_follow_the_chunks_in_their_order():
    assert_close(call(3, buffers_after_chunks), call(1, buffers_after_chunks) * 3)


@on(1, 3)
@pytest.mark.parametrize(
    ("data", "options", "steps", "message"),
    [
        (ROWS, {"lengths": LENGTHS[1:]}, {}, "36 numbers, and the data set has 37"),
        (ROWS, {"lengths": [-1, *LENGTHS[1:]]}, {}, "has -1 for sample 0"),
        (ROWS, {"lengths": "lengths"}, {}, "no row of numbers"),
        (ROWS, {"lengths": lambda row: -len(row)}, {}, "lengths gave -"),
        (ROWS, {"lengths": LENGTHS}, {"max_tokens": 9}, "more than max_tokens=9"),
        (Stream(ROWS), {"lengths": len}, {"max_tokens": 9}, "more than max_tokens=9"),
        (Stream(ROWS), {"lengths": LENGTHS}, {}, "must be a function"),
        (ROWS, {}, {"max_tokens": 30}, "lengths="),
        (
            ROWS,
            {"lengths": len},
            {"max_tokens": 30, "chunk_size": 2},
            "chunk_size does not go with max_tokens",
        ),
        (ROWS, {"lengths": len, "split": "batches"}, {}, 'lengths does not go with split="batches"'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_lengths_and_budgets_are_refused(data, options, steps, message):
    with abreast.Run(timeout=30) as run, pytest.raises(ValueError, match=message):
        list(run.prepare_loader(loader_of(data), **options).steps(**steps))


@on(3)
@pytest.mark.parametrize("is_function", [False, True])
def test_lengths_that_differ_by_worker_are_refused(is_function):
    extra = rank() == size() - 1
    lengths = (lambda row: len(row) + extra) if is_function else [length + extra for length in LENGTHS]
    with pytest.raises(abreast.AbreastError, match="length"), abreast.Run(timeout=30) as run:
        list(run.prepare_loader(loader_of(ROWS), lengths=lengths))


@on(1, 3)
def test_a_loss_of_several_terms_under_a_budget_is_refused_and_cured():
    def attempt(run, is_weighed):
        model, is_plain = Model(), isinstance(run, Plain)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.3))
        loader = loader_of(ROWS) if is_plain else run.prepare_loader(loader_of(ROWS), lengths=LENGTHS)
        for step in ([batch] for batch in loader) if is_plain else loader.steps(max_tokens=30):
            for tokens in step:
                is_target = tokens[:, 1:] != 0
                loss = loss_of(model, tokens) + model(tokens[:, :-1]).logsumexp(-1)[is_target].square().mean()
                run.backward(loss, **{"weight": is_target.sum()} if is_weighed else {})
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(model)

    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="under max_tokens"):
        attempt(run, is_weighed=False)
    expected = attempt(Plain(), is_weighed=False)
    with abreast.Run() as run:
        assert_close(attempt(run, is_weighed=True), expected)


@on(3)
def test_paired_loaders_need_the_same_lengths():
    def attempt(run, lengths):
        model = run.prepare(Model())
        inputs = run.prepare_loader(loader_of(torch.arange(24)[:, None]), lengths=[5] * 24)
        targets = run.prepare_loader(loader_of(torch.arange(24)[:, None]), lengths=lengths)
        for x, y in zip(inputs, targets, strict=True):
            run.backward(F.cross_entropy(model(x)[:, 0], y[:, 0]))
            assert torch.equal(x, y)

    with abreast.Run() as run:
        attempt(run, [5] * 24)
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="the same sequence as lengths="):
        attempt(run, None)
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="the same sequence as lengths="):
        model = run.prepare(Model())
        paired = (
            run.prepare_loader(loader_of(rows), lengths=len) for rows in (SORTED, SORTED[1:] + SORTED[:1])
        )
        for x, y in zip(*paired, strict=True):
            run.backward(F.mse_loss(model(x)[:, 0], model(y)[:, 0]))
