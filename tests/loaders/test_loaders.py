import itertools
import json
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import abreast
from tests.oracles.plain import (
    Stream,
    everyone,
    mlp,
    mse,
    rank,
    same_as_plain,
    samples,
    seeded,
    shuffled,
    size,
)
from tests.support.pool import call, every_transport, on


def gathered(run, loader):
    return [run.gather(batch).tolist() for batch in loader]


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("count", "batch_size", "tail", "expected"),
    [
        (3, 1, "pad", [[[0], [2]], [[1], [0]]]),
        (3, 1, "ragged", [[[0], [2]], [[1]]]),
        (7, 2, "pad", [[[0, 1], [4, 5]], [[2, 3], [6, 0]]]),
        (7, 2, "ragged", [[[0, 1], [4, 5]], [[2, 3], [6]]]),
    ],
)
def test_dealt_batches(stream, count, batch_size, tail, expected):
    with abreast.Run() as run:
        source = DataLoader(Stream(range(count)) if stream else range(count), batch_size)
        loader = run.prepare_loader(source, split="batches", tail=tail)
        assert listed(loader) == expected[run.rank]
        assert stream or len(loader) == len(expected[run.rank])


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("kind", ["indexed", "stream", "indexed+workers", "stream+workers"])
@pytest.mark.parametrize("split", ["samples", "batches", "none"])
def test_every_sample_once(kind, split):
    counts = [17] if "workers" in kind else [0, 1, 17]
    with abreast.Run() as run:
        for count, tail, micro in itertools.product(counts, ["exact", "pad", "ragged"], [None, 1]):
            items = range(count)[: count * run.rank // 2] if split == "none" else range(count)
            source = DataLoader(
                Stream(items) if "stream" in kind else items, 4, num_workers=2 * ("+" in kind)
            )
            if "+" in kind and (tail, micro) not in [("exact", 1), ("pad", None)]:
                continue
            loader = run.prepare_loader(source, split=split, tail=tail)
            turns = [[b.tolist()[: loader.num_real] for b in step] for step in loader.steps(micro)]
            seen = sorted(item for own in everyone(turns) for turn in own for batch in turn for item in batch)
            expected = [i for own in everyone(list(items))[: 3 if split == "none" else 1] for i in own]
            assert seen == sorted(expected)
            if tail != "ragged":
                assert len({tuple(map(len, own)) for own in everyone(turns)}) == 1
            assert "stream" in kind or len(loader) == len(turns)
            assert loader.epoch == 1


class Watched(data.Dataset):
    def __init__(self):
        self.loaded, self.epoch = [], None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return 100 * self.epoch + index

    def set_epoch(self, epoch):
        self.epoch = epoch


@on(3)
def test_each_worker_loads_only_its_contiguous_share():
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(Watched(), 5))
        assert listed(loader) == [[[0, 1], [5, 6]], [[2, 3], [7, 8]], [[4], [9]]][run.rank]
        assert loader.dataset.loaded == [[0, 1, 5, 6], [2, 3, 7, 8], [4, 9]][run.rank]
        persistent = run.prepare(DataLoader(Watched(), 10, num_workers=1, persistent_workers=True))
        assert [gathered(run, persistent)[0][1] for _ in range(2)] == [1, 101]
        persistent.set_epoch(7)
        assert (gathered(run, persistent)[0][1], persistent.epoch) == (701, 8)


@on(3)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_own_generator_gives_the_plain_order(options):
    def make(seed=5):
        return DataLoader(range(23), 6, shuffle=True, generator=seeded(seed), **options)

    plain = make()
    with abreast.Run(seed=9) as run:
        loader = run.prepare(make(5 + rank()))
        assert [gathered(run, loader) for _ in range(3)] == [listed(plain) for _ in range(3)]


@pytest.mark.slow
@on(2)
def test_an_evaluation_with_persistent_workers_leaves_the_plain_order():
    def orders(run):
        torch.manual_seed(0)
        model, found = torch.nn.Linear(1, 1), []
        objects = [model, torch.optim.SGD(model.parameters()), DataLoader(range(23), 6, shuffle=True)]
        objects.append(DataLoader(range(4), 2, num_workers=1, persistent_workers=True))
        *_, training, evaluation = run.prepare(*objects) if run else objects
        for _ in range(3):
            for batch in training:
                found += (run.gather(batch) if run else batch).tolist()
                model.bias.sum().backward()
            assert len(list(evaluation)) == 2
        return found

    with abreast.Run() as run:
        assert orders(run) == orders(None)


class Dice(data.Sampler):
    def __iter__(self):
        items = list(np.random.permutation(20))
        while items:
            yield items.pop(random.randrange(len(items)) * int(torch.rand(()) < 0.5))


def orders(seed):
    torch.manual_seed(rank())
    random.seed(rank())
    np.random.seed(rank())
    samplers = [
        data.RandomSampler(range(20)),
        data.WeightedRandomSampler(torch.arange(20.0), 15),
        data.SubsetRandomSampler(range(5, 20)),
        Dice(),
    ]
    with abreast.Run(seed=seed) as run:
        loaders = [run.prepare(DataLoader(range(20), 6, sampler=sampler)) for sampler in samplers]
        return [
            [
                [(torch.rand(run.rank), random.random(), run.gather(b).tolist())[2] for b in loader]
                for _ in range(2)
            ]
            for loader in loaders
        ]


def test_order_depends_on_seed_and_epoch_alone():
    (alone,), (other_seed,) = call(1, orders, 0), call(1, orders, 1)
    assert call(3, orders, 0) == [alone] * 3
    for first, second in zip(alone, other_seed, strict=True):
        assert len({str(order) for order in first + second}) == 4


@on(2, 3)
def test_token_budget_batches():
    batches = [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10, 11, 12, 13, 14]]

    def train(run):
        model = mlp()
        loader = DataLoader(samples(15), batch_sampler=batches)
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train)


def pad_to_longest(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.ones(row["length"]) for row in rows], batch_first=True)
    return {"ids": ids, "text": [row["text"] for row in rows]}


@on(3)
def test_stream_of_text_padded_to_its_own_longest_row():
    rows = [{"length": 1 + index % 5, "text": f"row {index}"} for index in range(13)]
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(Stream(rows), 4, collate_fn=pad_to_longest))
        seen = [run.gather((batch["ids"].sum(1), batch.pop("text"))) for batch in loader]
    assert [text for _, texts in seen for text in texts] == [row["text"] for row in rows]
    assert torch.cat([lengths for lengths, _ in seen]).tolist() == [row["length"] for row in rows]


@on(3)
def test_distributed_sampler_is_not_split_again():
    with abreast.Run() as run:
        with pytest.warns(UserWarning, match="repeating 2"):
            loader = run.prepare(DataLoader(range(100), 10, sampler=data.DistributedSampler(range(100))))
        first, second = listed(loader), listed(loader)
        assert list(map(len, first)) == [10, 10, 10, 4] and first != second
        assert {item for own in everyone(first) for batch in own for item in batch} == set(range(100))


@on(3)
@pytest.mark.parametrize("kind", ["loader", "list"])
def test_ready_made_batches(kind):
    batches = [{"x": torch.arange(start, stop)} for start, stop in [(0, 3), (3, 4), (4, 9), (9, 11)]]
    source = DataLoader(batches, batch_size=None) if kind == "loader" else batches
    with abreast.Run() as run:
        with pytest.raises(ValueError, match='split="batches"'):
            run.prepare_loader(source)
        loader = run.prepare_loader(source, split="batches")
        assert [run.gather(batch)["x"].tolist() for batch in loader] == [list(range(9)), [9, 10]]
        assert [run.mean(batch["x"].double().mean()) for batch in loader] == [4, 9.5]
        pieces = [run.gather(batch)["x"].tolist() for step in loader.steps(2) for batch in step]
        assert pieces == [[0, 1, 3, 4, 5], [2, 6, 7], [8], [9, 10]]


class Noisy(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()])


@on(2)
@pytest.mark.parametrize("loader_workers", [0, 2])
def test_augmentation_is_distinct_and_repeatable(loader_workers):
    def draws():
        torch.manual_seed(0)
        with abreast.Run() as run:
            loader = run.prepare(DataLoader(Noisy(), 4, num_workers=loader_workers))
            return torch.cat([run.gather(batch) for _ in range(2) for batch in loader]).flatten().tolist()

    first = draws()
    assert len(set(first)) == 48 and draws() == first


@pytest.mark.slow
@on(2)
@pytest.mark.parametrize("rows", [range(7), Stream(range(7))], ids=["indexed", "stream"])
def test_loader_workers_that_are_spawned(rows):
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(rows, 3, num_workers=1, multiprocessing_context="spawn"))
        assert [run.gather(batch).tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5], [6]]


@on(2)
def test_streams_part_only_in_the_loop_and_validation_changes_nothing():
    def draws(validate):
        torch.manual_seed(3)
        with abreast.Run(seed=0) as run:
            loader, other = run.prepare(DataLoader(samples(), 12, shuffle=True), shuffled())
            model, seen = run.prepare(mlp(seed=3)), []
            before = torch.get_rng_state()
            if validate:
                next(iter(loader))
            for _ in range(2):
                for batch in loader:
                    run.backward(mse(model, batch))
                    if validate:
                        assert all(torch.rand(()) < 1 for _ in itertools.chain(other, loader))
                    seen.append((batch[0].sum().item(), torch.rand(()).item(), loader.num_real, loader.epoch))
            assert torch.equal(before, torch.get_rng_state())
            return seen

    first = draws(False)
    assert draws(True) == first and len({own[0][1] for own in everyone(first)}) == 2


@on(2)
def test_different_data_is_an_error_naming_the_cause():
    with abreast.Run() as run:
        with pytest.raises(abreast.AbreastError, match=r"length of the data set .* \(10 and 11\)"):
            run.prepare(DataLoader(range(10 + run.rank), 4))
        torch.manual_seed(run.rank)
        with pytest.raises(abreast.AbreastError, match="random_split"):
            run.prepare(DataLoader(data.random_split(range(20), [15, 5])[0], 4))
        with pytest.raises(abreast.AbreastError, match="content of tensor 0"):
            run.prepare(DataLoader(samples(seed=run.rank), 4))
        with pytest.raises(abreast.AbreastError, match="streams differ in length"):
            listed(run.prepare(DataLoader(Stream(range(10 + run.rank)), 4)))
        with pytest.raises(abreast.AbreastError, match="another order on each worker"):
            listed(run.prepare(DataLoader(range(9), 4, sampler=tuple(torch.randperm(9)))))
        for options in ({"split": "rows"}, {"tail": "drop"}):
            with pytest.raises(ValueError, match="use one of"):
                run.prepare_loader(shuffled(), **options)


class Broken(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7:
            raise KeyError("sample 7 is unreadable")
        return index


@on(2)
@every_transport
def test_error_in_one_workers_data_reaches_all(transport):
    with abreast.Run(transport=transport) as run:
        with pytest.raises(KeyError if run.rank else abreast.AbreastError, match="sample 7 is unreadable"):
            gathered(run, run.prepare(DataLoader(Broken(), 4)))
        everyone(None)  # the worker whose data raised lives on


@pytest.mark.slow
@on(2)
@pytest.mark.parametrize("split", ["samples", "none"])
def test_memory_does_not_grow_with_a_stream(split):
    with abreast.Run() as run:
        held = []
        tracemalloc.start()
        for turn, _ in enumerate(run.prepare_loader(DataLoader(Stream(range(1000)), 2), split=split)):
            if turn in (100, 499):
                sys._clear_type_cache()  # noqa: SLF001
                held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 15_000


@on(3)
@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(tmp_path, streaming):
    import datasets

    path = tmp_path / f"rows-{rank()}.jsonl"
    path.write_text("".join(json.dumps({"n": n, "text": f"row {n}"}) + "\n" for n in range(23)))

    def make():
        cache = str(tmp_path / f"cache-{rank()}")
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        rows = rows.to_iterable_dataset() if streaming else rows
        rows = rows.shuffle(seed=1, **{"buffer_size": 8} if streaming else {})
        return DataLoader(rows.map(lambda row: {"square": row["n"] ** 2}).with_format("torch"), 5)

    expected = [batch["text"] for batch in make()]
    with abreast.Run() as run:
        loader, seen = run.prepare(make()), []
        for batch in loader:
            seen.append(run.gather(batch)["text"])
            if len(seen) == 2:
                run.save(tmp_path / "checkpoints")
    assert seen == expected and size() == 3
    with abreast.Run() as run:
        loader = run.prepare(make())
        run.load(tmp_path / "checkpoints")
        assert [run.gather(batch)["text"] for batch in loader] == expected[2:]


class Wrapped(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)


@on(2)
def test_differences_inside_wrappers_and_streams_are_found():
    torch.manual_seed(rank())
    with abreast.Run() as run:
        with pytest.raises(abreast.AbreastError, match="indices in inner"):
            run.prepare(DataLoader(Wrapped(data.random_split(range(20), [15, 5])[0]), 4))
        with pytest.raises(abreast.AbreastError, match="length or content"):
            listed(run.prepare(DataLoader(Stream(range(rank(), 20, 2)), 4)))


@on(2)
def test_stored_batches_are_plain_and_a_kept_iterator_is_harmless():
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), shuffled())
        next(kept := iter(loader))
        for batch in itertools.islice(itertools.cycle(loader), 12):
            run.backward(mse(model, batch))
            optimizer.step()
        inputs = getattr(run, "gather", lambda x: x)(torch.cat([x for x, _ in loader]))
        del kept
        return model, inputs

    same_as_plain(train)
