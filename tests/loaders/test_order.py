"""Order and randomness follow torch's generator, or the run's seed."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from tests.loops.script import PlainRun, batches, setup, squared
from tests.oracles.plain import everyone
from tests.support.pool import on


def shuffled():
    return DataLoader(range(17), 8, shuffle=True)


def order(run, loader):
    return torch.cat([run.gather(batch) for batch in loader]).tolist()


@pytest.mark.sampled
@on(1, 2, 3)
@pytest.mark.parametrize("workers", [0, 2])
def test_manual_seed_gives_the_plain_orders(workers):
    def orders(run, seed):
        torch.manual_seed(seed)
        loader = run.prepare(DataLoader(range(17), 8, shuffle=True, num_workers=workers))
        return [order(run, loader) for _ in range(3)]

    for seed in (0, 1, 1234):
        expected = orders(PlainRun(), seed)
        with abreast.Run() as run:
            assert orders(run, seed) == expected


@on(1, 3)
def test_manual_seed_governs_the_noise_in_the_loop():
    def noise(seed):
        torch.manual_seed(seed)
        with abreast.Run() as run:
            return tuple(torch.rand(()).item() for _ in run.prepare(DataLoader(range(6), 3)))

    assert noise(1) == noise(1)
    drawn = everyone(noise(1)) + everyone(noise(2))
    assert len(set(drawn)) == len(drawn)


@on(3)
def test_workers_that_are_seeded_apart_follow_worker_0():
    torch.manual_seed(5)
    expected = order(PlainRun(), shuffled())
    with abreast.Run() as run:
        torch.manual_seed(5 + run.rank)
        assert order(run, run.prepare(shuffled())) == expected


class Shuffler(torch.utils.data.Sampler):
    def __iter__(self):
        indices = np.random.permutation(17).tolist()
        random.shuffle(indices)
        return iter(indices)


@pytest.mark.sampled
@on(1, 3)
def test_python_and_numpy_are_followed_if_seeded_with_torch():
    def orders(run, other_seed):
        torch.manual_seed(11)
        random.seed(other_seed)
        np.random.seed(other_seed)
        np.random.rand(10_000)
        loader = run.prepare(DataLoader(range(17), 8, sampler=Shuffler()))
        return [order(run, loader) for _ in range(3)]

    assert orders(abreast.Run(), 11) == orders(PlainRun(), 11)
    unseeded = orders(abreast.Run(), None)
    assert unseeded == orders(abreast.Run(), None) and unseeded[0] != unseeded[1]


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.sampled
@on(1, 2, 3)
@pytest.mark.parametrize("seed", [None, 0, 3])
@pytest.mark.parametrize("kind", ["shuffled", "augmented"])
def test_each_loader_and_each_pass_differs(seed, kind):
    make = shuffled if kind == "shuffled" else lambda: DataLoader(Noise(), 3)
    with abreast.Run(seed=seed) as run:
        first, second = run.prepare(make(), make())
        for a, b in zip(first, second, strict=True):
            assert run.gather(a).tolist() != run.gather(b).tolist()
        seen = [tuple(order(run, loader)) for loader in (first, first, second, run.prepare(make()))]
    assert len(set(seen)) == len(seen)


@on(1, 2, 3)
def test_ten_looks_give_the_plain_ten():
    def looks(run):
        torch.manual_seed(3)
        loader = run.prepare(shuffled())
        return [run.gather(next(iter(loader))).tolist() for _ in range(10)]

    with abreast.Run() as run:
        assert looks(run) == looks(PlainRun())


@on(1, 2, 3)
def test_a_loop_that_goes_on_after_a_bad_sample_is_stopped():
    class Broken(list):
        def __getitem__(self, index):
            if index == 9:
                raise OSError("unreadable")
            return super().__getitem__(index)

    with (
        pytest.raises(abreast.AbreastError, match="unreadable"),
        abreast.Run(timeout=20) as run,
    ):
        model, _, loader = setup(run, DataLoader(Broken(batches().dataset), 8))
        iterator = iter(loader)
        for _ in range(3):
            with contextlib.suppress(OSError):
                run.backward(squared(model, *next(iterator)))


@pytest.mark.slow
def test_a_script_that_never_seeds_has_one_order_on_all_workers_and_after_a_resume(tmp_path):
    """It needs new processes, each of which has an arbitrary seed of its own."""

    def orders(stop=None, **options):
        run, model = abreast.Run(**options), torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(range(17), 8, shuffle=True)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0), loader)
        if not options:
            run.load(tmp_path, missing_ok=True)
        seen = []
        for _ in range(loader.epoch, 3):
            for batch in loader:
                run.backward(model(torch.ones(1)).sum(), batch=batch)
                optimizer.step()
                seen += run.gather(batch).tolist()
                if run.step == stop:
                    run.save(tmp_path)
                    return seen
        return seen

    first, _ = abreast.launch(orders, (2,), num_workers=2, options=["--cpu"])
    ((rest, expected),) = abreast.launch(lambda: (orders(), orders(seed=0)), num_workers=1, options=["--cpu"])
    assert first + rest == expected and sorted(expected[:17]) == list(range(17))
