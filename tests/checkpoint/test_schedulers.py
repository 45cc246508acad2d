"""A scheduler that was not prepared never starts again unnoticed, and preparing it late loses nothing."""

import pytest
import torch
from torch.optim import lr_scheduler as rates

import abreast
from tests.loops.script import PlainRun, net, points, sgd, squared
from tests.oracles.plain import assert_close, snapshot
from tests.support.pool import on

SCHEDULES = {
    "step": lambda optimizer: rates.StepLR(optimizer, 3, 0.5),
    "lambda": lambda optimizer: rates.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "plateau": lambda optimizer: rates.ReduceLROnPlateau(optimizer, factor=0.5, patience=2),
    "sequence": lambda optimizer: rates.SequentialLR(
        optimizer, [rates.LinearLR(optimizer, 0.1), rates.ExponentialLR(optimizer, 0.8)], [3]
    ),
    "chain": lambda optimizer: rates.ChainedScheduler(
        [rates.LinearLR(optimizer, 0.1), rates.ExponentialLR(optimizer, 0.8)]
    ),
}


def train(run, kind, end=8, prepared=(), after_prepare=lambda schedulers: None):
    """Two optimizers, whose schedulers are of one class and step at different intervals."""
    torch.manual_seed(0)
    model = net()
    model, *optimizers = run.prepare(model, sgd(model[0]), sgd(model[-1]))
    schedulers = [SCHEDULES[kind](optimizer) for optimizer in optimizers]
    for number in prepared:
        run.prepare(schedulers[number])
    after_prepare(schedulers)
    for step in range(run.step, end):
        batch = points(7, seed=step).tensors
        x, y = batch if isinstance(run, PlainRun) else run.share(batch)
        run.backward(squared(model, x, y))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers[: 1 + step % 2]:
            scheduler.step(*[1.0] * (kind == "plateau"))
    return snapshot(model), schedulers


def save_early(folder, kind, prepared=()):
    with abreast.Run() as run:
        _, schedulers = train(run, kind, 4, prepared)
        with pytest.warns(UserWarning, match="pass the scheduler to run.prepare"):
            run.save(folder)
    return schedulers


@on(3)
@pytest.mark.parametrize(("kind", "prepared"), [*((kind, []) for kind in SCHEDULES), ("step", [1])])
def test_it_is_refused_and_the_cure_gives_the_unbroken_run(kind, prepared, tmp_path):
    save_early(tmp_path, kind, prepared)
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="has started again"):
        train(run, kind, prepared=prepared, after_prepare=lambda _: run.load(tmp_path))
    for order in ([0, 1], [1, 0]):
        with abreast.Run() as run:
            resumed, _ = train(run, kind, prepared=order, after_prepare=lambda _: run.load(tmp_path))
        assert_close(resumed, train(PlainRun(), kind)[0])


@on(2)
def test_a_script_may_restore_it_by_itself(tmp_path):
    states = [scheduler.state_dict() for scheduler in save_early(tmp_path, "step")]

    def restore(schedulers):
        run.load(tmp_path)
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)

    with abreast.Run() as run:
        resumed, _ = train(run, "step", after_prepare=restore)
    assert_close(resumed, train(PlainRun(), "step")[0])


@on(1)
def test_a_state_that_cannot_be_saved_does_not_cost_the_checkpoint(tmp_path):
    with abreast.Run() as run:
        _, schedulers = train(run, "step", 4, prepared=[1])
        schedulers[0].settings = object()
        with pytest.warns(UserWarning, match="restore it yourself"):
            run.save(tmp_path)
        assert run.load(tmp_path)


@on(2)
@pytest.mark.parametrize("prepared_at_first", [[], [0]])
def test_two_of_a_class_on_one_optimizer_are_not_guessed_apart(prepared_at_first, tmp_path):
    def start(run, prepared, steps=(0, 0)):
        model = net()
        _, optimizer = run.prepare(model, sgd(model))
        schedulers = [rates.StepLR(optimizer, size) for size in (2, 3)]
        for scheduler, count in zip(schedulers, steps, strict=True):
            scheduler.last_epoch = count
        for number in prepared:
            run.prepare(schedulers[number])
        return schedulers

    with abreast.Run() as run, pytest.warns(UserWarning, match="pass the scheduler to run.prepare"):
        schedulers = start(run, prepared_at_first, steps=(5, 1))
        run.save(tmp_path)
    with abreast.Run() as run:
        schedulers = start(run, [0, 1])
        with pytest.raises(abreast.AbreastError, match="cannot tell which"):
            run.load(tmp_path)
        assert [scheduler.last_epoch for scheduler in schedulers] == [0, 0]
