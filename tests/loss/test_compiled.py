"""What compiled code returns is known wherever it goes, and so is exact or refused as without compiling."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from tests.loss.formulas import LOSSES, check_exact, data, errors, labels
from tests.oracles.plain import assert_close, mlp, rank, snapshot
from tests.recipes.script import PlainRun
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
slow = pytest.mark.slow


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.inner, self.head = mlp(), head

    def forward(self, x, *rest):
        return self.head(self.inner(x), *rest)


def compiled(run, function):
    torch.compiler.reset()
    return function if isinstance(run, PlainRun) else torch.compile(function, backend="aot_eager")


def train(run, head, loss_of, count=40, chunks=None):
    """Makes four updates, of which the last is short."""
    model, printed = Model(head), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data(count), 11))
    forward, is_cut = compiled(run, model), chunks and not isinstance(run, PlainRun)
    for turn, step in enumerate(loader.steps(chunk_size=chunks) if is_cut else ([own] for own in loader)):
        for batch in step:
            run.backward(loss := loss_of(forward, turn, *batch))
        printed += [] if chunks else [loss.item()]
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model), printed


def entropy(out, y, mask):
    return F.cross_entropy(out, labels(y, mask))


def teacher(forward, turn, x, y, mask):
    loss = errors(forward(x), y).mean()
    with torch.no_grad():
        is_sure = forward(x * 0.9).softmax(1).amax(1) > 0.55
    return loss + (forward(x).sum(1) * is_sure).sum() / is_sure.sum().clamp(min=1) if turn else loss


def router(forward, _, x, y, mask):
    out, shares, (largest, _) = forward(x)
    return errors(out, y).mean() + (shares * shares.log()).sum() + largest.sum() / 50


EXACT = {
    "two entropies": (entropy, lambda f, _, x, y, mask: f(x, y, mask) + 0.5 * f(-x, y, mask | (y > 0))),
    "a size on the line": (nn.Identity(), lambda f, _, x, y, __: f(x.view(x.size(0), -1)).sum() / x.size(0)),
    "a later line": (torch.flatten, lambda f, turn, x, *_: f(x).abs().sum() if turn > 1 else f(x).mean()),
    "a later teacher": (nn.Identity(), teacher),
    "a vector of means": (lambda out: (out, out.softmax(1).mean(0), out.max(1)), router),
    "checkpointing": (
        lambda out: checkpoint(torch.sin, out, use_reentrant=False) * 2,
        lambda f, _, x, *__: f(x).sum(),
    ),
    "crops": (
        nn.Identity(),
        lambda f, _, x, *__: f(torch.stack([x, -x], 1).flatten(0, 1)).view(-1, 4).norm(),
    ),
}
REFUSED = {
    "a masked mean": (lambda *args: LOSSES["masked"](*args, None), lambda f, _, *batch: f(*batch)),
    "a clamped mean": (lambda out: out.mean().clamp(min=0.1), lambda f, _, x, *__: f(x)),
    "a sum and a constant": (lambda out: out.sum() + 1, lambda f, _, x, *__: f(x)),
    "rows over a count": (lambda out, mask: out / mask.sum(), lambda f, _, x, __, mask: f(x, mask).sum()),
    "a later branch": (
        lambda out, is_late: out.mean() + (out.abs().sum() if is_late else 0),
        lambda f, turn, x, *_: f(x, turn > 1),
    ),
    "a later mixture": (
        lambda out: (out, out - out.mean(0)),
        lambda f, turn, x, *_: f(x)[turn > 1].square().mean(),
    ),
}


def cases(table, *quick):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in quick else slow) for n in table])


@pytest.mark.sampled
@on(3)
@cases(EXACT, "two entropies", "a later line", "a vector of means")
def test_a_loss_of_what_compiled_code_returns_is_exact(name):
    with abreast.Run(timeout=30) as run:
        assert_close(train(run, *EXACT[name]), train(PlainRun(), *EXACT[name]))


@pytest.mark.sampled
@on(3)
@cases(REFUSED, "a masked mean", "a later branch")
def test_a_loss_that_is_no_mean_or_sum_in_compiled_code_is_refused(name):
    with pytest.raises(abreast.AbreastError, match=r"(test_compiled|formulas)\.py:\d+"), abreast.Run() as run:
        train(run, *REFUSED[name])


@slow
@on(3)
@pytest.mark.parametrize("name", ["ignoring", "summed", "two_means", "other_items"])
def test_a_whole_loss_in_one_graph(name):
    torch.compiler.reset()
    loss_of = torch.compile(LOSSES[name], backend="aot_eager", fullgraph=True)
    is_refused = name == "other_items"
    with (
        pytest.raises(abreast.AbreastError, match="compiled code") if is_refused else contextlib.nullcontext()
    ):
        check_exact(loss_of, "equal")


@pytest.mark.sampled
@on(1, 3)
def test_a_compiled_cross_entropy_in_chunks_weighs_its_targets():
    script = (entropy, lambda forward, _, *batch: forward(*batch), 33)
    with abreast.Run() as run:
        assert_close(train(run, *script, chunks=4), train(PlainRun(), *script, chunks=4))


@on(3)
def test_an_evaluation_collects_what_compiled_code_returns(tmp_path):
    def evaluate(run):
        model, loader = run.prepare(mlp(), DataLoader(data(23), 11))
        forward = compiled(run, model)
        outputs = run.gather(torch.cat([forward(x) for x, *_ in loader]))
        total = run.sum(sum(forward(x).square().sum() for x, *_ in loader))
        torch.save([forward(x) for x, *_ in loader], path := tmp_path / str(rank()))
        return outputs, total, len(torch.load(path))

    with torch.no_grad():
        expected = evaluate(PlainRun())
        with abreast.Run() as run:
            assert_close(evaluate(run), expected)


@slow
@on(3)
@pytest.mark.filterwarnings("ignore:.*Dynamo")
def test_a_compiled_model_may_call_the_run():
    def centred(run):
        return train(
            run, lambda out: out - run.sum(out.sum(0)) / 11, lambda f, _, x, *__: f(x).square().mean()
        )

    with abreast.Run() as run:
        assert_close(centred(run), centred(PlainRun()))


@on(3)
def test_a_resumed_run_needs_no_eager_turn(tmp_path):
    graphs = []

    def backend(graph, _):
        return lambda *args: graphs.append(graph) or torch.compiler.disable(graph.forward)(*args)

    def attempt(stop):
        torch.compiler.reset()
        with abreast.Run() as run:
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), 0.02)
            model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data(36), 12))
            compiled = torch.compile(model, backend=backend)
            run.load(tmp_path, missing_ok=True)
            for x, *_ in loader:
                run.backward(compiled(x).square().sum())
                optimizer.step()
                if run.step == stop:
                    run.save(tmp_path)
                    break
        return len(graphs)

    assert [attempt(1), attempt(None)] == [0, 2]


@pytest.mark.slow
@on(3)
def test_a_mean_that_later_becomes_a_sum_is_refused():
    def head(out, y, is_summed):
        return F.mse_loss(out, y, reduction="sum" if is_summed else "mean")

    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="out of sight"):
        train(run, head, lambda forward, turn, x, y, mask: forward(x, y, turn > 1))


@on(3)
@pytest.mark.parametrize("period", [1, pytest.param(5, marks=slow)])
def test_samples_that_meet_in_a_later_branch_are_refused(period):
    def head(out, is_late):
        return out - out.mean(0) if is_late else out

    def loss_of(forward, turn, x, *_):
        return (forward(x, turn > 2 and turn % period == 0) + 1).square().mean()

    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="statistic of the batch"):
        train(run, head, loss_of, count=132)


@slow
@on(3)
def test_a_later_branch_is_watched_once_and_then_compiled():
    ran_compiled = []

    def head(out, is_late):
        return out.tanh() if is_late else out, torch.compiler.is_compiling()

    def loss_of(forward, turn, x, *_):
        out, is_compiled = forward(x, turn > 4)
        ran_compiled.append(is_compiled)
        return out.square().mean()

    with abreast.Run() as run:
        assert_close(train(run, head, loss_of, count=132), train(PlainRun(), head, loss_of, count=132))
    assert [turn for turn in range(12) if not ran_compiled[turn]] == [0, 6]
