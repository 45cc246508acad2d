"""A stopped and resumed run equals the unbroken one."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import abreast
from tests.oracles.plain import (
    Plain,
    Stream,
    assert_close,
    mlp,
    mse,
    rank,
    samples,
    seeded,
    shuffled,
    snapshot,
)
from tests.support.pool import call, on


def train(run, folder, source, *, stop=None, where="bottom", dropout=0.0, dtype=torch.float64):
    """Three epochs, or until the update `stop`. Returns the weights and the samples seen."""
    model = nn.Sequential(mlp(24), nn.Dropout(dropout)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, source, scheduler)
    seen = []
    if folder:
        run.load(folder, missing_ok=True)
    for _ in range(getattr(loader, "epoch", 0), 3):
        for batch in loader:
            if where == "top" and run.step == stop:
                run.save(folder)
                return None, seen
            seen.append(getattr(run, "gather", lambda x: x)(batch[1][:, 0]).tolist())
            run.backward(mse(model, [tensor.to(dtype) for tensor in batch]) / 16)
            optimizer.step()
            optimizer.zero_grad()
            if stop and run.step == stop and where == "bottom":
                run.save(folder)
                return None, seen
            if stop and run.step == stop and where == "after break":
                break
        else:
            scheduler.step()
            if not stop or run.step != stop or where == "top":
                continue
        run.save(folder)
        return None, seen
    return snapshot(model), seen


def leg(folder, options, source=shuffled, **settings):
    with abreast.Run(**options) as run:
        return train(run, folder, source(), **settings)


@pytest.mark.sampled
@pytest.mark.parametrize("sharded", [(False, False, False), (True, True, True), (True, False, True)], ids=str)
def test_from_2_workers_to_3_to_1(tmp_path, sharded):
    expected, order = call(1, lambda: train(Plain(), None, shuffled()))[0]
    seen = []
    for workers, stop, shard in zip((2, 3, 1), (3, 7, None), sharded, strict=True):
        weights, part = call(workers, lambda s=stop, o=shard: leg(tmp_path, {"shard_optimizer": o}, stop=s))[
            0
        ]
        seen += part
    assert seen == order
    assert_close(weights, expected)


class Augmented(data.Dataset):
    def __len__(self):
        return 49

    def __getitem__(self, index):
        x, y = samples()[index]
        return x + torch.rand(()) + random.random() + np.random.rand(), y


class Shuffling(data.IterableDataset):
    def __iter__(self):
        rows = list(samples(50))
        while rows:
            yield rows.pop(random.randrange(len(rows)))


class Remembering(data.IterableDataset):
    """Knows its own place, and must not be replayed."""

    def __init__(self):
        self.place = self.laps = 0

    def __iter__(self):
        while self.place < 49:
            self.place += 1
            yield samples()[(self.place + 7 * self.laps) % 49]
        self.place, self.laps = 0, self.laps + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Counting(data.Sampler):
    laps = 0

    def __iter__(self):
        self.laps += 1
        return iter(torch.randperm(49, generator=seeded(self.laps)).tolist())


SOURCES = {
    "seeded": lambda: DataLoader(samples(), 12, shuffle=True),
    "generator": shuffled,
    "augmented": lambda: DataLoader(Augmented(), 12, shuffle=True),
    "loader workers": lambda: DataLoader(Augmented(), 12, shuffle=True, generator=seeded(1), num_workers=2),
    "custom sampler": lambda: DataLoader(samples(), 12, sampler=Counting()),
    "stream": lambda: DataLoader(Shuffling(), 12),
    "stream with state": lambda: DataLoader(Remembering(), 12),
    "stream with workers": lambda: DataLoader(Stream(samples(53)), 13, num_workers=2),
    "already split": lambda: DataLoader(samples(58), 6, sampler=data.DistributedSampler(samples(58))),
}
STOPS = {"bottom": (1, 7, 8, 10), "top": (0, 5, 7, 9), "after break": (6, 10), "epoch end": (5, 10)}


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize(
    "where", ["bottom", *(pytest.param(where, marks=pytest.mark.slow) for where in list(STOPS)[1:])]
)
@pytest.mark.parametrize("name", SOURCES)
def test_bit_identical_with_dropout(tmp_path, name, where):
    expected, order = leg(None, {}, SOURCES[name], dropout=0.3)
    seen = []
    for stop in (*STOPS[where], None):
        weights, part = leg(tmp_path, {}, SOURCES[name], dropout=0.3, stop=stop, where=where)
        seen += part
    assert seen == order
    assert_close(weights, expected, 0)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"transport": "torch"}, 0),
        ({"shard_optimizer": True}, 0),
        ({"compression": "int8"}, 0),
        ({"compression": "fp16", "precision": "fp16"}, 0),
        ({"compression": abreast.PowerSGD(2, start_step=3)}, 1e-9),
        ({"compression": abreast.PowerSGD(2, start_step=3, batched=True, dtype="bf16")}, 0),
    ],
    ids=str,
)
def test_options_resume_as_unbroken(tmp_path, options, tolerance):
    settings = {"dropout": 0.3, "dtype": torch.float32 if "precision" in options else torch.float64}
    for stop in (2, 7, None):
        weights, _ = leg(tmp_path, options, stop=stop, **settings)
    assert_close(weights, leg(None, options, **settings)[0], tolerance)


def test_powersgd_resumes_on_another_worker_count(tmp_path):
    options = {"compression": abreast.PowerSGD(2, start_step=1)}
    call(2, lambda: leg(tmp_path, options, stop=7))
    assert_close(call(3, leg, tmp_path, options)[0][0], call(1, leg, None, options)[0][0])


@on(2)
def test_skipped_samples_are_not_loaded_and_a_peek_does_no_harm(tmp_path):
    class Logged(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    def make():
        run = abreast.Run()
        return run, run.prepare(DataLoader(Logged(range(10)), 2))

    loaded = []
    run, loader = make()
    for turn, _ in enumerate(loader):
        if turn == 2:
            run.save(tmp_path)
    run, loader = make()
    run.load(tmp_path)
    loaded.clear()
    assert next(iter(loader)).item() == 6 + rank()
    assert [batch.item() for batch in loader] == loaded[1:] == [6 + rank(), 8 + rank()]
    assert (loader.epoch, len(list(loader))) == (1, 5)


@on(2)
def test_gradients_accumulated_over_turns_survive(tmp_path):
    def accumulate(stop):
        with abreast.Run() as run:
            model = mlp()
            model, _, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 1), shuffled())
            run.load(tmp_path, missing_ok=True)
            for turn, batch in enumerate(loader):
                run.backward(mse(model, batch))
                if turn == stop:
                    return run.save(tmp_path)
            return model[0].weight.grad

    expected = accumulate(None)
    accumulate(1)
    assert_close(accumulate(None), expected, 0)


class Drifting(data.IterableDataset):
    def __init__(self):
        self.rows = list(samples())

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


@on(2)
def test_stream_that_cannot_be_replayed_is_an_error(tmp_path):
    leg(tmp_path, {}, lambda: DataLoader(Drifting(), 12), stop=7)
    with pytest.raises(abreast.AbreastError, match="set_epoch"):
        leg(tmp_path, {}, lambda: DataLoader(Drifting(), 12))


@on(1, 3)
def test_batches_that_the_script_draws_go_on_between_looks_at_a_prepared_loader(tmp_path):
    def drawn(resumes):
        torch.manual_seed(0)
        model, offsets = mlp(), []
        with abreast.Run() as run:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model, optimizer, validation = run.prepare(model, optimizer, DataLoader(samples(7), 4))
            if resumes:
                run.load(tmp_path)
            for step in range(run.step, 8):
                if step % 2 == 0:
                    with torch.no_grad():
                        for x, _ in validation:
                            run.gather(model(x))
                if step == 2 and not resumes:
                    run.save(tmp_path)
                offsets.append(torch.randint(1 << 30, ()).item())
                own = [tensor.to(run.device) for tensor in samples(2, offsets[-1]).tensors]
                run.backward(mse(model, own), weight=2, batch=())
                optimizer.step()
        return offsets[-6:]

    assert drawn(resumes=False) == drawn(resumes=True)
