import contextlib
import itertools
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, default_collate

import abreast
from tests.oracles.plain import (
    Stream,
    assert_close,
    assert_replicas_equal,
    mlp,
    mse,
    rank,
    samples,
    size,
    snapshot,
)
from tests.support.pool import every_transport, on


def make():
    model = nn.Sequential(mlp(24), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), 0.8)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    model[1].weight.data.mul_(0.99)


def own_rows(worker):
    return list(samples([12, 19, 7][worker], seed=worker))


def plain_on_merged_batches(epochs=3):
    parts = make()
    batches = [DataLoader(own_rows(worker), 4, collate_fn=list) for worker in range(size())]
    for _ in range(epochs):
        for turn in itertools.zip_longest(*batches, fillvalue=[]):
            mse(parts[0], default_collate([row for batch in turn for row in batch])).backward()
            update(*parts)
    return parts


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("how", ["exact", "exact, micro", "join per epoch", "join around epochs"])
def test_streams_of_unequal_length(transport, how, shard):
    plain = plain_on_merged_batches()
    with abreast.Run(transport=transport, shard_optimizer=shard) as run:
        parts = run.prepare(*make())
        source = DataLoader(Stream(own_rows(rank())), 4)
        loader = run.prepare_loader(source, split="none", tail="ragged" if "join" in how else "exact")
        with run.join() if "around" in how else contextlib.nullcontext():
            for _ in range(3):
                with run.join() if "per" in how else contextlib.nullcontext():
                    for step in loader.steps(4 if "micro" in how else None):
                        for batch in step:
                            run.backward(loss := mse(parts[0], batch))
                            assert run.mean(loss) > 0
                        update(*parts)
        assert run.step == 15
    assert_close(snapshot(parts[: 2 - shard]), snapshot(plain[: 2 - shard]))
    assert parts[2].state_dict() == plain[2].state_dict()
    assert_replicas_equal(parts[: 2 - shard])


@on(2)
@every_transport
def test_three_samples_with_a_bare_backward(transport):
    with abreast.Run(transport=transport) as run:
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 1))
        source = DataLoader(torch.tensor([[1.0], [3.0], [10.0]]), 1)
        loader, seen = run.prepare_loader(source, split="batches", tail="ragged"), []
        with run.join():
            for index, batch in enumerate(loader):
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                seen.append(index)
        assert seen == [[0, 1], [0]][run.rank] and model.weight == -12


@on(3)
def test_sitting_out_in_the_middle_of_an_epoch():
    source = DataLoader(samples(14), batch_sampler=[[0, 1, 2], [3, 4], [5, 6, 7, 8], [9, 10], [11, 12, 13]])
    plain = make()
    for batch in source:
        mse(plain[0], batch).backward()
        update(*plain)
    with abreast.Run() as run:
        parts = run.prepare(*make())
        with run.join():
            for batch in run.prepare_loader(source, tail="ragged"):
                run.backward(mse(parts[0], batch))
                update(*parts)
    assert_close(snapshot(parts[:2]), snapshot(plain[:2]))


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("compression", [None, "int8", "powersgd"])
@every_transport
def test_running_dry_inside_a_window_with_compression(transport, compression):
    """Exact tails and join must give one and the same run."""

    def train(tail):
        compressor = abreast.PowerSGD(2, start_step=1) if compression == "powersgd" else compression
        with abreast.Run(transport=transport, compression=compressor) as run:
            parts = run.prepare(*make())
            loader = run.prepare_loader(DataLoader(own_rows(rank()), 4), split="none", tail=tail)
            for _ in range(2):
                with run.join():
                    for turn, batch in enumerate(loader):
                        with run.no_sync() if turn in (0, 2) else contextlib.nullcontext():
                            run.backward(mse(parts[0], batch))
                        if turn not in (0, 2):
                            update(*parts)
        return snapshot(parts[:2])

    ragged = train("ragged")
    assert_replicas_equal(ragged)
    assert_close(ragged, train("exact"))


@on(2)
@pytest.mark.parametrize(("count", "missing"), [(1, "this AdamW"), (2, "this ExponentialLR")])
def test_an_unprepared_optimizer_or_scheduler_is_refused(count, missing):
    with abreast.Run() as run:
        parts = make()
        run.prepare(*parts[:count])
        with pytest.raises(abreast.AbreastError, match=f"does not know {missing}.*run.prepare"), run.join():
            for batch in run.prepare_loader(DataLoader(samples(8), 4), tail="ragged"):
                run.backward(mse(parts[0], batch))
                update(*parts)
        assert run.step == count - 1


def uneven_steps(model, optimizer, after_step):
    for _ in range(2 + 2 * rank()):
        model(torch.full((2, 3), rank() + 1.0)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def replicated():
    model = abreast.DataParallel(nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1)


@on(2)
def test_a_scheduler_that_leaves_no_trace_or_is_made_inside_is_refused():
    model, optimizer = replicated()
    step = lr_scheduler.ReduceLROnPlateau(optimizer).step
    with pytest.raises(abreast.AbreastError, match="this ReduceLROnPlateau"), model.join(optimizer):
        uneven_steps(model, optimizer, lambda: step(1.0))
    with pytest.raises(abreast.AbreastError, match=r"this StepLR.*before join"), model.join(optimizer):
        lr_scheduler.StepLR(optimizer, 1)
    assert "__setattr__" not in vars(lr_scheduler.LRScheduler)


@on(2)
def test_only_schedulers_that_step_inside_must_be_named_and_their_parts_need_not():
    model, optimizer = replicated()
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=1), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [1])
    with model.join(optimizer, scheduler):
        uneven_steps(model, optimizer, scheduler.step)
    with model.join(optimizer):
        uneven_steps(model, optimizer, lambda: None)
    assert scheduler.last_epoch == 4
    assert_replicas_equal([model.module, optimizer])


@on(2)
def test_what_needs_every_worker_is_refused_by_name(tmp_path):
    with abreast.Run() as run:
        loader = run.prepare_loader(DataLoader(range(3), 1), split="batches", tail="ragged")
        with (
            pytest.raises(abreast.AbreastError, match=r"save.* needs every worker, but worker 1"),
            run.join(),
        ):
            for _ in loader:
                run.save(tmp_path)


@on(3)
def test_a_slow_worker_beside_a_dry_one_is_no_mismatch():
    with abreast.Run() as run, run.join():
        time.sleep(1.5 * (run.rank == 2))
        assert run.rank == 0 or run.mean(run.rank) == 1.5
