"""Formulas stay exact, and mixtures refused, with sharding, compilation, compression and a resume."""

import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from tests.loss.formulas import (
    BY_LENGTH,
    LOSSES,
    MIXING,
    ONE_DIVISOR,
    SHARES,
    WITH_WEIGHTS,
    check_exact,
    data,
    train,
)
from tests.oracles.plain import assert_close, device, mlp, snapshot
from tests.recipes.script import PlainRun
from tests.simdev import trace
from tests.support import pool
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def formulas(*quick, among=LOSSES):
    marks = {name: () if name in quick else pytest.mark.slow for name in among}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in among])


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.slow
@on(2, 3)
@formulas("masked", "dice")
@pytest.mark.parametrize(
    "options", [{"shard_parameters": True}, {"shard_optimizer": True, "transport": "torch"}], ids=str
)
def test_a_formula_with_sharding(name, options):
    if name in WITH_WEIGHTS | BY_LENGTH and "shard_parameters" in options:
        with pytest.raises(abreast.AbreastError, match="sharded parameter"):
            check_exact(LOSSES[name], "unequal", **options)
        return
    for shares in SHARES:
        check_exact(LOSSES[name], shares, **options)
    if name in ONE_DIVISOR:
        check_exact(LOSSES[name], "unequal", micro=2, **options)


@pytest.mark.slow
@on(3)
@formulas("masked", "summed", "dice")
def test_a_formula_of_a_compiled_models_output(name):
    for shares in SHARES:
        check_exact(LOSSES[name], shares, wrap=compiled)


@pytest.mark.sampled
@on(3)
@formulas("flip", among=MIXING)
@pytest.mark.parametrize(
    "setting", [{"shard_parameters": True}, {"wrap": compiled}, {"micro": 2}], ids=lambda own: next(iter(own))
)
def test_samples_that_meet_are_refused(name, setting):
    with pytest.raises(abreast.AbreastError, match=r"formulas\.py:\d+ .*per_worker"):
        check_exact(MIXING[name], "equal", **setting)


@on(3)
@formulas("dice", among=["summed", "other_items", "dice"])
def test_a_formula_with_compression(name):
    start, (expected, _) = snapshot(mlp()), train(PlainRun(), LOSSES[name], "unequal")
    with abreast.Run(compression="fp16") as run:
        actual, _ = train(run, LOSSES[name], "unequal")
    moved = max((expected[key] - start[key]).abs().max() for key in start)
    assert_close(actual, expected, 2e-3 * moved)


def train_until(name, folder, stop):
    with abreast.Run() as run:
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data(40), 6))
        run.load(folder, missing_ok=True)
        for _ in range(loader.epoch, 2):
            for x, y, mask in loader:
                run.backward(LOSSES[name](model(x), y, mask, model))
                optimizer.step()
                optimizer.zero_grad()
                if run.step == stop:
                    return run.save(folder)
        return snapshot(model)


@formulas("other_items", among=["ignoring", "over_a_float", "by_a_kept_length", "other_items", "regularised"])
def test_a_resume_in_new_processes_has_the_same_bits(name, tmp_path):
    expected = pool.call(3, train_until, name, tmp_path, None)
    for stop in (3, 9, None):
        pool.close_all()
        actual = pool.call(3, train_until, name, tmp_path, stop)
    assert_close(actual, expected, 0)


def syncs_in_steady_steps(run, loss_of):
    model = mlp().to(device())
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data(60), 12))
    found = 0
    for turn, batch in enumerate(loader):
        x, y, mask = (tensor.to(device()) for tensor in batch)
        with trace.tracing() as entries:
            run.backward(loss_of(model(x), y, mask, model))
            optimizer.step()
        found += len(trace.syncs(entries)) if turn > 2 else 0
    return found


@pytest.mark.sampled
@on(3, backend="sim")
@formulas("masked", "other_items", "dice")
def test_a_formula_on_the_device_waits_only_where_the_script_does(name):
    for shares in SHARES:
        check_exact(LOSSES[name], shares)
    with abreast.Run() as run:
        found = syncs_in_steady_steps(run, LOSSES[name])
    assert found <= syncs_in_steady_steps(PlainRun(), LOSSES[name])
