"""`run.share` makes a turn of a batch that the script has drawn itself."""

import contextlib
import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import abreast
from tests.loaders.texts import VOCABULARY, Model
from tests.oracles.plain import (
    assert_close,
    assert_replicas_equal,
    everyone,
    mlp,
    rank,
    seeded,
    size,
    snapshot,
)
from tests.recipes.script import PlainRun
from tests.support.pool import call, on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS = torch.randint(VOCABULARY, (500,), generator=seeded(1))
OFFSETS = {
    "torch": lambda count: torch.randint(490, (count,)),
    "shuffle": lambda count: torch.randperm(490)[:count],
    "numpy": lambda count: np.random.randint(490, size=count),
    "python": lambda count: random.sample(range(490), count),
}


def pretrain(run, draw="torch", count=7, prefetches=False, dropout=0.0, wrap=None, folder=None, stop=None):
    """A loop as nanoGPT's, with an evaluation, two batches in each update, and a masked mean."""
    is_plain, printed, drawn = isinstance(run, PlainRun), [], []

    def get_batch(count):
        drawn.append(torch.as_tensor(offsets := OFFSETS[draw](count)).tolist())
        offsets = offsets if is_plain else run.share(offsets)
        x, y = (torch.stack([TOKENS[i + shift : i + shift + 6] for i in offsets]) for shift in (0, 1))
        return x.to(run.device), y.to(run.device)

    def loss_of(x, y):
        losses = F.cross_entropy(forward(x).transpose(1, 2), y, reduction="none")
        return (losses * (y > 9)).sum() / (y > 9).sum()

    model = Model(dropout)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.3))
    forward = model if is_plain or wrap is None else wrap(model)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    first = run.step if folder is not None and run.load(folder, missing_ok=True) else 0
    batch = get_batch(count) if prefetches else None
    for step in range(first, 6):
        for _ in range(2):
            loss = loss_of(*batch or get_batch(count))
            batch = get_batch(count) if prefetches else None
            run.backward(loss / 2)
        printed.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == stop:
            return run.save(folder)
        if step % 3 == 0:
            with torch.no_grad():
                printed += [run.mean(loss_of(*get_batch(4))).item() for _ in range(2)]
    with contextlib.nullcontext() if is_plain else run.gathered(model):
        return snapshot(model), printed, drawn, torch.rand(3)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("prefetches", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(("draw", "count"), [*((draw, 7) for draw in OFFSETS), ("torch", 12), ("torch", 2)])
def test_a_loop_that_draws_its_batches_is_the_plain_one(draw, count, prefetches):
    expected = pretrain(PlainRun(), draw, count, prefetches)
    with abreast.Run(timeout=30) as run:
        assert_close(pretrain(run, draw, count, prefetches), expected)


@pytest.mark.slow
@on(2, 4)
@pytest.mark.parametrize("options", [{}, {"shard_parameters": True}, {"transport": "torch"}], ids=str)
def test_other_workers_and_options(options):
    expected = pretrain(PlainRun())
    with abreast.Run(timeout=30, **options) as run:
        assert_close(pretrain(run), expected)


@on(3)
@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dropout_leaves_the_batches_as_they_are(is_compiled, prefetches):
    torch.compiler.reset()
    wrap = (lambda model: torch.compile(model, backend="aot_eager")) if is_compiled else None
    *_, expected, after = pretrain(PlainRun(), prefetches=prefetches)
    with abreast.Run(timeout=30) as run:
        weights, _, *draws = pretrain(run, prefetches=prefetches, dropout=0.3, wrap=wrap)
    assert_replicas_equal(weights)
    assert draws[0] == expected and (is_compiled or torch.equal(draws[1], after))


@pytest.mark.sampled
@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize(("workers", "dropout"), [(1, 0.0), (3, 0.3)])
def test_a_resumed_run_draws_on(workers, dropout, prefetches, tmp_path):
    def attempt(folder=None, stop=None):
        with abreast.Run() as run:
            return pretrain(run, "numpy", 7, prefetches, dropout, folder=folder, stop=stop)

    expected = call(3, attempt)[0][0]
    call(3, attempt, tmp_path, 2)
    assert_close(call(workers, attempt, tmp_path)[0][0], expected, 0 if workers == 3 else 1e-9)


@on(3)
def test_draws_for_the_share_differ_by_worker_and_those_for_a_batch_do_not():
    model = mlp()
    with abreast.Run() as run:
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            x = run.share(torch.randn(6, 5))
            own = [torch.rand(3), torch.tensor(np.random.rand())]
            y = run.share(torch.randn(6, 2))
            out = model(x.to(run.device))
            own += [torch.randn_like(out), torch.rand(len(x)), torch.randn(x.size(0), 4)]
            run.backward(F.mse_loss(out, y.to(run.device)))
            alike = torch.randn_like(model[0].bias.grad)
            optimizer.step()
            assert all(len(set(everyone(draw.sum().item()))) == 3 for draw in own)
            assert_replicas_equal(alike)


@on(3)
@pytest.mark.parametrize("drawn", ["a decision", "NumPy", "Python"])
def test_noise_for_a_later_forward_that_all_workers_have_alike_is_refused(drawn):
    noise = {
        "a decision": lambda count: np.full((count, 5), random.random() * np.random.beta(0.75, 0.75), float),
        "NumPy": lambda count: np.random.normal(size=(count, 5)),
        "Python": lambda count: np.array([[random.gauss(0, 1) for _ in range(5)] for _ in range(count)]),
    }[drawn]
    refusal = pytest.raises(abreast.AbreastError, match=f"{drawn} has drawn")
    with abreast.Run() as run, contextlib.nullcontext() if drawn == "a decision" else refusal:
        model = mlp()
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        np.random.seed(0)
        for _ in range(2):
            x = run.share(torch.from_numpy(np.random.normal(size=(24, 5))))
            run.backward(model(x.to(run.device)).mean())
            optimizer.step()
            run.backward(model(torch.from_numpy(noise(len(x))).to(run.device)).mean())
            optimizer.step()
    assert run.step == (4 if drawn == "a decision" else 1)


@on(1, 3)
def test_any_nest_is_cut_by_its_samples():
    numbers, names = torch.arange(4), list("abcd")
    ragged = [torch.ones(length) for length in (1, 2, 3, 4)]
    batches = [numbers, numbers.numpy(), names, ragged, (numbers, names), [numbers, numbers[:, None] / 2]]
    batches += [{"x": numbers, "inner": {"names": names, "rows": ragged}}]
    with abreast.Run() as run:
        for batch in batches:
            assert repr(run.gather(run.share(batch))) == repr(batch) or run.device.type != "cpu"
        assert list(run.share(range(size()))) == [rank()]
        assert run.share({"x": numbers, "scale": 2, "nothing": None})["scale"] == 2
        assert run.sum(run.share(torch.tensor([5]))) == 5


@on(1, 3)
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(3), torch.ones(4)), "fields of 3 and 4 rows"),
        (torch.ones(0), "no samples"),
        (5, "no samples"),
        ([torch.ones(4, 2), torch.ones(4, 2)], "may be fields or samples"),
    ],
    ids=["sizes", "empty", "number", "ambiguous"],
)
def test_a_batch_that_cannot_be_cut_is_refused(batch, message):
    with abreast.Run() as run, pytest.raises(ValueError, match=message):
        run.share(batch)


@on(3)
@pytest.mark.parametrize(
    "batch_of",
    [
        lambda odd: torch.arange(6).roll(odd),
        lambda odd: torch.ones(6 + odd),
        lambda odd: {"x": np.arange(6.0), "y": np.eye(6)[::-1] if odd else np.eye(6)},
        lambda odd: ["a", "b", "cd"[odd]],
    ],
)
def test_a_batch_that_differs_by_worker_is_refused(batch_of):
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="differs between workers 0 and 2"):
        run.share(batch_of(int(rank() == 2)))


@on(2, backend="sim")
def test_a_batch_on_the_device_is_compared_a_little_later():
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="differs between workers"):
        for turn in range(9):
            run.share(torch.arange(6.0, device=run.device).roll(rank() * (turn == 3)))
    assert turn == 7


@on(3)
@pytest.mark.parametrize("way", ["tensor", "rows", "number", "never pooled"])
def test_an_evaluation_over_several_shares_is_right_or_refused(way):
    model, x = mlp(), torch.randn(13, 5, generator=seeded(1))
    expected = model(x).detach()[:, 0]
    with abreast.Run() as run, torch.no_grad():
        model = run.prepare(model)
        results = (model(run.share(part).to(run.device))[:, 0] for part in x.split(6))
        if way == "tensor":
            assert_close(run.sum(sum(own.sum() for own in results)), expected.sum())
        elif way == "rows":
            assert_close(run.gather(torch.cat(list(results))), expected)
        else:
            total = sum(own.sum().item() for own in results)
            with pytest.raises(abreast.AbreastError, match="filler" if way == "number" else way):
                run.sum(total) if way == "number" else run.barrier()


@on(3)
@pytest.mark.parametrize("data", ["same", "own", "shared"])
def test_a_run_whose_workers_all_compute_the_same_says_so_once(data):
    model = mlp()
    with contextlib.redirect_stderr(io.StringIO()) as said, abreast.Run() as run:
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.manual_seed(rank() * (data == "own"))
        for _ in range(5):
            x = run.share(torch.randn(1, 5)) if data == "shared" else torch.randn(4, 5)
            run.backward(model(x.to(run.device)).square().mean())
            optimizer.step()
    assert said.getvalue().count("run.share") == (data == "same" and rank() == 0)


X, Y = torch.randn(2, 50, 5, generator=seeded(2), dtype=torch.float64)
ROWS_BY = {
    "numpy indices": lambda share, rows: (X[i := share(np.array(rows))], Y[i]),
    "a range": lambda share, rows: (X[i := share(rows)], Y[i]),
    "arrays": lambda share, rows: map(torch.from_numpy, share((X.numpy()[rows], Y.numpy()[rows]))),
}


@on(3)
@pytest.mark.parametrize("way", ROWS_BY)
def test_rows_that_come_by_way_of_numpy_are_followed(way):
    def train(run, share, weigh):
        model, total = mlp(), 0
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for rows in (range(7), range(7, 13), range(13, 15)):
            x, y = (own.to(run.device) for own in ROWS_BY[way](share, rows))
            run.backward(weigh((model(x) - y[:, :2]).square(), y[:, 3:].abs()))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for rows in (range(7), range(7, 8)):
                total = total + list(ROWS_BY[way](share, rows))[1].sum()
        return snapshot(model), total

    def weighted(errors, weights):
        return (errors * (weights / weights.sum())).sum()

    expected, whole = train(PlainRun(), lambda batch: batch, weighted)
    with abreast.Run() as run:
        weights, total = train(run, run.share, weighted)
        assert_close(weights, expected)
        assert float(run.sum(total)) == pytest.approx(float(whole), abs=1e-9)
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="statistic of the batch"):
        train(run, run.share, lambda errors, weights: (errors * (weights - weights.mean()).exp()).mean())


@on(3)
def test_two_batches_are_drawn_in_a_row_and_rows_of_several_turns_are_gathered():
    model, rows = mlp(), []
    with abreast.Run() as run:
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.manual_seed(0)
        first, second = run.share(torch.randint(50, (7,))), run.share(torch.randint(50, (5,)))
        run.backward(model(X[first].to(run.device)).mean() + model(X[second].to(run.device)).mean())
        for start, end in ((0, 7), (7, 14), (14, 16)):
            rows.append(run.share(torch.arange(start, end)))
            run.backward(model(X[rows[-1]].to(run.device)).mean())
            optimizer.step()
        assert run.gather(torch.cat(rows)).tolist() == list(range(16))


def test_a_resumed_run_skips_the_draws_of_an_evaluation_after_the_fetch(tmp_path):
    def attempt(folder=None, stop=None):
        model = mlp()
        with abreast.Run() as run:
            model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
            torch.manual_seed(1)
            if folder is not None:
                run.load(folder, missing_ok=True)

            def fetch():
                return X[run.share(torch.randint(50, (7,)))].to(run.device)

            x = fetch()
            while run.step < 4:
                loss, x = model(x).square().mean(), fetch()
                run.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    run.mean(model(fetch()).mean())
                if run.step == stop:
                    return run.save(folder)
            return snapshot(model)

    expected, *_ = call(1, attempt)
    call(3, attempt, tmp_path, 2)
    assert_close(call(1, attempt, tmp_path)[0], expected)


@on(3)
def test_loaded_weights_as_wide_as_a_share_are_no_rows():
    def train(run, share):
        model, anchor = mlp(4), {name: own.numpy() for name, own in mlp(4, seed=1).state_dict().items()}
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        x = torch.from_numpy(X.numpy()[share(np.arange(12))]).to(run.device)
        drift = sum(
            (own.cpu() - torch.from_numpy(anchor[name])).square().sum()
            for name, own in model.named_parameters()
        )
        run.backward(model(x).square().mean() + drift + model[0].weight[[0, 1, 2, 3]].square().sum())
        optimizer.step()
        return snapshot(model)

    with abreast.Run() as run:
        assert_close(train(run, run.share), train(PlainRun(), lambda batch: batch))


@on(3)
def test_several_negatives_for_each_sample_are_the_workers_own():
    with abreast.Run() as run:
        model = run.prepare(mlp())
        for _ in range(3):
            x = X[run.share(torch.randint(50, (7,)))].to(run.device)
            negatives = torch.randint(10**6, (len(x) * 4,))
            run.backward(model(x).mean())
            assert len(set(everyone(negatives[0].item()))) == 3
