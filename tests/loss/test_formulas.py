"""A formula over sums has its one-process gradient and value, and samples that meet are refused."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.loss.formulas import (
    LOSSES,
    MIXING,
    ONE_DIVISOR,
    SHARES,
    WITH_WEIGHTS,
    check_exact,
    data,
    errors,
    labels,
    train,
    weighted,
)
from tests.oracles.plain import assert_close, mlp
from tests.recipes.script import PlainRun
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
slow = pytest.mark.slow


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("shares", [pytest.param(key, marks=[slow] * (key == "equal")) for key in SHARES])
@pytest.mark.parametrize("name", LOSSES)
def test_a_formula_is_exact(name, shares):
    check_exact(LOSSES[name], shares)


@slow
@on(1, 2)
@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("name", LOSSES)
def test_a_formula_is_exact_on_fewer_workers(name, shares):
    check_exact(LOSSES[name], shares)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("shares", ["equal", pytest.param("unequal", marks=slow)])
@pytest.mark.parametrize("name", ONE_DIVISOR | WITH_WEIGHTS)
def test_one_divisor_waits_for_the_last_micro_batch(name, shares):
    check_exact(LOSSES[name], shares, micro=2)


@on(1, 3)
@pytest.mark.parametrize("name", ["other_items", "dice", "a_mean_and_a_sum"])
def test_several_divisors_are_refused_in_micro_batches(name):
    with pytest.raises(abreast.AbreastError, match="not in proportion"):
        check_exact(LOSSES[name], "equal", micro=2)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize(
    ("name", "shares"),  # a share's only sample is also its first, and forms no groups
    [(name, "equal") for name in MIXING]
    + [(name, "one_row") for name in MIXING if name not in ("first", "groups")],
)
def test_samples_that_meet_are_refused_with_their_line(name, shares):
    loss_of, model = MIXING[name], mlp()
    with abreast.Run(timeout=30) as run:
        model, loader = run.prepare(model, DataLoader(data(SHARES[shares][0]), SHARES[shares][1]))
        x, y, mask = next(iter(loader))
        with pytest.raises(abreast.AbreastError, match=r"formulas\.py:\d+ .*gather.*run\.sum.*per_worker"):
            run.backward(loss_of(model(x), y, mask, model))
        assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("name", sorted(MIXING.keys() - {"shuffle", "groups"}))
def test_gathering_cures_samples_that_meet(name):
    def cured(run):
        return lambda out, y, *_: MIXING[name](*run.gather((out, y), grad=True))

    with abreast.Run(timeout=30) as run:
        assert_close(train(run, cured(run), "unequal"), train(PlainRun(), MIXING[name], "unequal"))


@on(3)
def test_sums_cure_a_statistic_with_a_gradient():
    def standardised(run):
        def loss_of(out, y, *_):
            mean = run.sum(out.sum(0)) / run.sum(len(out))
            return errors(out - mean, y).mean()

        return loss_of

    with abreast.Run(timeout=30) as run:
        assert_close(
            train(run, standardised(run), "unequal"), train(PlainRun(), standardised(PlainRun()), "unequal")
        )


@on(2)
@pytest.mark.parametrize("name", ["pairs", "standardised", "largest", "dice"])
def test_per_worker_gives_what_ddp_does(name):
    loss_of = (MIXING | LOSSES)[name]

    def accepted(*args):
        with run.per_worker():
            return loss_of(*args)

    def by_halves(out, y, mask, model):
        return (
            sum(loss_of(*half, model) for half in zip(out.chunk(2), y.chunk(2), mask.chunk(2), strict=True))
            / 2
        )

    with abreast.Run(timeout=30) as run:
        assert_close(train(run, accepted, "equal"), train(PlainRun(), by_halves, "equal"))


@on(1, 3)
def test_chunks_are_whole_batches_to_a_loss():
    x, y, _ = data(12).tensors
    plain = mlp()
    sum(MIXING["pairs"](plain(a), b) for a, b in zip(x.split(2), y.split(2), strict=True)).div(6).backward()
    with abreast.Run() as run:
        model, loader = run.prepare(mlp(), DataLoader(data(12), 12))
        for step in loader.steps(chunk_size=2):
            for a, b, _ in step:
                run.backward(MIXING["pairs"](model(a), b))
    assert_close(model[0].weight.grad, plain[0].weight.grad)


@on(1, 3)
def test_a_window_of_batches_gives_one_mean_and_refuses_a_second_division():
    x, y, mask = data(14).tensors
    plain = mlp()
    LOSSES["masked"](plain(x), y, mask, plain).backward()
    for divisor in (1, 2):
        with abreast.Run() as run:
            model, loader = run.prepare(mlp(), DataLoader(data(14), 7))
            with (
                pytest.raises(abreast.AbreastError, match="no_sync")
                if divisor > 1
                else contextlib.nullcontext()
            ):
                for number, (a, b, kept) in enumerate(loader):
                    with contextlib.nullcontext() if number else run.no_sync():
                        run.backward(LOSSES["masked"](model(a), b, kept, model) / divisor)
                assert_close(model[0].weight.grad, plain[0].weight.grad)


@on(3)
def test_a_bare_backward_and_a_scaler_give_global_terms():
    def terms(run, backward):
        model, loader = run.prepare(mlp(), DataLoader(data(7), 7))
        scaler = torch.amp.GradScaler(run.device.type, init_scale=8.0)
        for x, y, mask in loader:
            out, count = model(x), mask.sum()
            first, second = errors(out, y).sum(), (out * mask).sum() / count
            backward(scaler.scale(loss := first + second))
        return [value.detach() for value in (loss, first, second, run.sum(count), model[0].weight.grad)]

    with abreast.Run() as run:
        assert_close(terms(run, torch.Tensor.backward), terms(PlainRun(), torch.Tensor.backward))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it is new in torch 2.13")
@on(3)
def test_a_linear_cross_entropy_with_options():
    def loss_of(out, y, mask, model):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return F.linear_cross_entropy(out, model[0].weight[:2, :2], labels(y, mask), options=options)

    check_exact(loss_of, "unequal")


@on(3)
def test_a_loss_that_is_computed_outside_torch_needs_its_weight():
    class InNumpy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, out):
            ctx.gradient = 2 * out / out.numel()
            return out.new_tensor((out.cpu().numpy() ** 2).mean())

        @staticmethod
        def backward(ctx, gradient):
            return ctx.gradient * gradient

    plain, (x, *_) = mlp(), data(7).tensors
    plain(x).square().mean().backward()
    with abreast.Run() as run:
        model, loader = run.prepare(mlp(), DataLoader(data(7), 7))
        for x, *_ in loader:
            with pytest.raises(abreast.AbreastError, match="weight="):
                run.backward(InNumpy.apply(model(x)))
            run.backward(InNumpy.apply(model(x)), weight=len(x))
    assert_close(model[0].weight.grad, plain[0].weight.grad)


@on(2)
def test_a_number_that_may_be_a_length_or_a_constant_is_refused():
    def loss_of(out, y, *_):
        n = len(y)
        return errors(out, y).mean() * n

    with pytest.raises(abreast.AbreastError, match=r"x\.size\(0\)"):
        check_exact(loss_of, "equal")
    check_exact(loss_of, "unequal")


@on(2)
@pytest.mark.parametrize("way", ["rate", "step", "term"])
def test_a_read_that_steers_the_workers_apart_is_named(way):
    model = mlp()
    with (
        pytest.raises(abreast.AbreastError, match=r"test_formulas\.py:\d+ (reads|has read)"),
        abreast.Run(timeout=30) as run,
    ):
        model, optimizer, loader = run.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data(36), 4)
        )
        for turn, (x, y, _) in enumerate(loader):
            loss = errors(model(x), y).mean()
            is_steered = loss.item() > 0 and (turn, run.rank) == (5, 1)
            run.backward(loss + model(x).abs().mean() if is_steered and way == "term" else loss)
            optimizer.param_groups[0]["lr"] /= 1 + (is_steered and way == "rate")
            if not (is_steered and way == "step"):
                optimizer.step()


@on(3)
@pytest.mark.parametrize("count", [len, lambda y: y.size(0)])
def test_a_sum_over_its_count_is_a_mean_with_no_loader(count):
    plain, (x, y, _) = mlp(), data(12).tensors
    F.mse_loss(plain(x), y, reduction="sum").div(12).backward()
    with abreast.Run() as run:
        model, x, y = (
            run.prepare(mlp()),
            x.chunk(3)[run.rank].to(run.device),
            y.chunk(3)[run.rank].to(run.device),
        )
        run.backward(F.mse_loss(model(x), y, reduction="sum") / count(y))
    assert_close(model[0].weight.grad, plain[0].weight.grad)


def half_over_a_kept_length(out, *_):
    n = len(out)
    return 0.5 / n * out.square().sum()


@on(3)
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda out, *_: out.square().sum() / (out.size(0) - 1),
        lambda out, *_: out.norm() / out.size(0) ** 0.5,
        half_over_a_kept_length,
    ],
)
def test_a_length_that_is_changed_by_more_than_a_factor_is_refused(loss_of):
    with pytest.raises(abreast.AbreastError, match="may be a constant"):
        check_exact(loss_of, "equal")


@on(3)
def test_a_term_whose_graph_was_retained_goes_into_another_formula():
    def gradient(run):
        model, loader = run.prepare(mlp(), DataLoader(data(7), 7))
        for x, y, _ in loader:
            first, second = F.mse_loss(out := model(x), y), out.abs().mean()
            run.backward(first, retain_graph=True)
            run.backward(first * second)
        return model[0].weight.grad

    with abreast.Run() as run:
        assert_close(gradient(run), gradient(PlainRun()))


@on(3)
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda out, *_: out.square().sum() / torch.tensor(out.shape).prod(),
        lambda out, y, *_: weighted(out, y, torch.from_numpy(np.tile([0.0, 1.0], (y.size(0), 1))).to(y)),
    ],
)
def test_a_count_that_was_made_out_of_sight_is_refused(loss_of):
    with pytest.raises(abreast.AbreastError, match="may count this worker's samples"):
        check_exact(loss_of, "equal")


@on(3)
@pytest.mark.parametrize("shares", ["equal", "unequal"])
def test_a_term_whose_factor_starts_at_zero_gets_its_global_value(shares):
    def printed(run):
        model, loader = run.prepare(mlp(), DataLoader(data(SHARES[shares][0]), SHARES[shares][1]))
        values = []
        for turn, (x, y, _) in enumerate(loader):
            fit, divergence = F.mse_loss(out := model(x), y), out.square().sum() / x.size(0)
            loss = fit + turn / 10 * divergence + 0 * out.sum()
            assert not loss.isnan()
            values += [run.mean(0 * fit).item()]
            run.backward(loss)
            values += [loss.item(), fit.item(), divergence.item()]
        return values, model[0].weight.grad

    with abreast.Run() as run:
        assert_close(printed(run), printed(PlainRun()))


@on(3)
def test_a_step_along_the_gradient_of_a_mean_is_that_of_the_whole_batch():
    def loss_of(out, y, *_):
        (slope,) = torch.autograd.grad(F.mse_loss(out, y), out, retain_graph=True)
        return F.mse_loss(out + 5 * slope, y)

    check_exact(loss_of, "unequal")


@on(3)
def test_pairs_are_refused_in_a_batch_as_long_as_it_is_wide():
    loader = DataLoader(list(torch.arange(48).view(12, 4)), 12, collate_fn=torch.stack)
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="pairs each sample"):
        model, loader = run.prepare(nn.Embedding(48, 5), loader)
        for tokens in loader:
            features = model(tokens)[:, 0]
            run.backward((features @ features.T).logsumexp(1).mean())
