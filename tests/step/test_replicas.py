"""Replicas cannot part unnoticed."""

import os

import pytest
import torch

import abreast
from abreast.errors import MismatchError
from tests.loops.script import batches, net, setup, squared
from tests.oracles.plain import assert_close, cli, everyone, snapshot
from tests.support.pool import call, on
from tests.support.saving import cases


def updates(run, model, optimizer, loader):
    while True:
        for x, y in loader:
            run.backward(squared(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
            yield run.step


@on(2, 3)
@pytest.mark.parametrize("at", [0, 4])
def test_a_step_that_one_worker_skips(at):
    turns = 0
    with pytest.raises(abreast.AbreastError, match=r"step"), abreast.Run(timeout=20) as run:
        model, optimizer, loader = setup(run, batches(48, 6))
        for x, y in loader:
            run.backward(squared(model, x, y))
            if (run.rank, turns) != (1, at):
                optimizer.step()
            optimizer.zero_grad()
            turns += 1
    assert turns <= at + 1


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize("then", ["train", "save", "close"])
def test_an_edit_on_one_worker(then, tmp_path):
    with pytest.raises(MismatchError, match=r"2\.bias differs between workers 0 and 1"):
        with abreast.Run(timeout=20) as run:
            model, optimizer, loader = setup(run)
            for step in updates(run, model, optimizer, loader):
                if (run.rank, step) == (1, 2):
                    model[2].bias.data[1] += 1e-7
                if step == 3 and then != "train":
                    break
                assert step <= 100
            if then == "save":
                run.save(tmp_path)
    assert not list(tmp_path.glob("checkpoint*"))


@on(2)
def test_an_optimizer_that_changes_weights_outside_its_step_is_not_sharded():
    class AdamWScheduleFree(torch.optim.AdamW):
        def train(self): ...

        def eval(self): ...

    model = net()
    with (
        abreast.Run(shard_optimizer=True) as run,
        pytest.raises(abreast.AbreastError, match="shard_optimizer"),
    ):
        run.prepare(model, AdamWScheduleFree(model.parameters()))


@on(2)
def test_a_forked_child_edits_only_its_own_weights():
    with abreast.Run(shard_optimizer=True) as run:
        model, optimizer, loader = setup(run)
        next(updates(run, model, optimizer, loader))
        before = snapshot(model)
        if (child := os.fork()) == 0:
            for parameter in model.parameters():
                parameter.data.zero_()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        run.barrier()
        assert_close(snapshot(model), before, 0)


@on(2, 3)
def test_draws_are_shared_before_a_step_and_not_before_a_backward():
    with abreast.Run() as run:
        model, optimizer, loader = setup(run)
        for x, y in loader:
            first = torch.rand(()).item()
            run.backward(squared(model, x, y))
            before_step = torch.rand(()).item()
            optimizer.step()
            second = torch.rand(()).item()
            run.backward(squared(model, x, y))
            optimizer.step()
            counts = [len(set(everyone(value))) for value in (first, before_step, second)]
            assert counts == [run.world_size, 1, run.world_size]


def edit_a_copy_of_a_part():
    with pytest.raises(MismatchError, match=r"0\.weight differs between workers 0 and 2"):
        with abreast.Run(timeout=20, shard_parameters=2) as run:
            model, optimizer, loader = setup(run)
            next(updates(run, model, optimizer, loader))
            if run.rank == 2:
                model[0].weight.to_local().data += 1


@pytest.mark.slow
def test_close_compares_the_copies_of_sharded_parts():
    call(4, edit_a_copy_of_a_part)


SCRIPT = """
import copy, gc, sys, time, torch, abreast

def main(ending):
    run = abreast.Run(timeout=60)
    torch.manual_seed(0)
    model, epochs = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(torch.ones(7, 1), 7))
    for epoch in range(3):
        for x in loader:
            run.backward(model(x).mean())
            if (run.rank, epoch) == (1, 2) and "raises" in ending:
                raise ZeroDivisionError
            if (run.rank, epoch) == (1, 2) and "exits" in ending:
                sys.exit(3)
            optimizer.step()
        epochs.append(copy.deepcopy(model.state_dict()))
    if "closes" in ending:
        run.close()
    model.load_state_dict(epochs[run.rank == 2 if "differs" in ending else 0])
    if "destroys" in ending:
        torch.distributed.destroy_process_group()
    if "late" in ending and run.rank == 2:
        time.sleep(7)

main(sys.argv[1])
gc.collect()
"""


def launched(tmp_path, ending):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = cli("launch", "-n", 3, "train.py", ending, cwd=tmp_path, timeout=100)
    return result.returncode, result.stdout + result.stderr


@cases("ending", ["differs"], ["differs and destroys", "differs late"])
@pytest.mark.slow
def test_a_script_that_ends_with_different_models_fails_without_close(tmp_path, ending):
    code, output = launched(tmp_path, ending)
    assert code and "at the end of the script, weight differs between workers 0 and 2" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["alike", "destroys", "closes and differs"])
def test_a_script_that_ends_well_hears_nothing(tmp_path, ending):
    code, output = launched(tmp_path, ending)
    assert code == 0 and all(line.endswith("s waiting") for line in output.splitlines()), output


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "cause"), [("raises", "ZeroDivisionError"), ("exits", "code 3")])
def test_a_worker_that_fails_is_not_compared(tmp_path, ending, cause):
    code, output = launched(tmp_path, ending)
    assert code and cause in output and "differs" not in output, output
