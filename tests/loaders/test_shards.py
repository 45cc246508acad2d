"""With `split="shards"`, each sample is read once, and the global batches do not depend on the workers."""

import json
import random
import re
import subprocess

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import abreast
from tests.loaders.texts import loader_of, pad, texts, train
from tests.oracles.plain import ROOT, Plain, assert_close, command, everyone
from tests.support.pool import call, on

pytestmark = pytest.mark.filterwarnings("ignore:the global batch has", "ignore:This DataLoader")
slow = pytest.mark.slow

SIZES = (9, 2, 0, 14, 5, 7, 11)  # of the shards
ROWS = texts(sum(SIZES))
READS = []


class Shard(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in random.sample(self.rows, len(self.rows)):
            READS.append(int(row[0]))
            yield row


class ShardWithState(Shard):
    taken = 0

    def __iter__(self):
        while self.taken < len(self.rows):
            self.taken += 1
            READS.append(int(self.rows[self.taken - 1][0]))
            yield self.rows[self.taken - 1]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Sharded(IterableDataset):
    def __init__(self, kind, sizes=SIZES):
        self.kind, self.sizes, self.num_shards = kind, sizes, len(sizes)

    def shard(self, num_shards, index):
        assert num_shards == self.num_shards
        start = sum(self.sizes[:index])
        return self.kind(ROWS[start : start + self.sizes[index]])

    def __iter__(self):
        raise AssertionError("only shards are read")


def rows_of(numbers):
    for number in numbers:
        yield from ({"ids": row.tolist()} for row in Sharded(Shard).shard(len(SIZES), number).rows)


def hugging_face():
    return datasets.IterableDataset.from_generator(rows_of, gen_kwargs={"numbers": list(range(len(SIZES)))})


STREAMS = {
    "state": lambda: Sharded(ShardWithState),
    "shuffling": lambda: Sharded(Shard),
    "hugging face": hugging_face,
    "hugging face, shuffled": lambda: hugging_face().shuffle(
        seed=1, buffer_size=4, max_buffer_input_shards=1
    ),
}


def collate(rows):
    return pad(torch.tensor(row["ids"]) if isinstance(row, dict) else row for row in rows)


def global_batches(stream, batch_size, folder=None, stop=None, num_workers=0, saves_first=False):
    """Returns the numbers in each global batch of two epochs, and those that this worker has read."""
    READS.clear()
    batches, model = [], torch.nn.Linear(1, 1)
    with abreast.Run(seed=1, timeout=30) as run:
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        original = DataLoader(STREAMS[stream](), batch_size, collate_fn=collate, num_workers=num_workers)
        loader = run.prepare_loader(original, split="shards")
        if folder is not None:
            run.load(folder, missing_ok=True)
        for _ in range(loader.epoch, 2):
            for tokens in loader:
                if saves_first and run.step == stop:
                    return run.save(folder) and (batches, list(READS))
                batches.append(run.gather(tokens[:, 0]).tolist())
                run.backward(model(tokens[:, :1].double()).mean())
                optimizer.step()
                if not saves_first and run.step == stop:
                    return run.save(folder) and (batches, list(READS))
    return batches, list(READS)


@pytest.mark.sampled
@pytest.mark.parametrize("batch_size", [5, pytest.param(11, marks=slow)])
@pytest.mark.parametrize("stream", STREAMS)
def test_the_global_batches_do_not_depend_on_the_workers(stream, batch_size):
    ((expected, _),) = call(1, global_batches, stream, batch_size)
    epoch = expected[: len(expected) // 2]
    assert sorted(number for batch in epoch for number in batch) == list(range(1, len(ROWS) + 1))
    assert {len(batch) for batch in epoch[:-1]} == {batch_size}
    for workers in (3, 4):
        batches, reads = zip(*call(workers, global_batches, stream, batch_size), strict=True)
        assert batches == (expected,) * workers
        assert "hugging" in stream or sum(map(len, reads)) == 2 * len(ROWS)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "way",
    [
        "after the step",
        *(pytest.param(way, marks=slow) for way in ("before the step", "with loader workers")),
    ],
)
@pytest.mark.parametrize(
    "stream", [name if name != "shuffling" else pytest.param(name, marks=slow) for name in STREAMS]
)
def test_a_resume_on_other_workers_goes_on_and_reads_nothing_again(stream, way, tmp_path):
    ((expected, _),), batches, num_reads = call(1, global_batches, stream, 5), [], 0
    options = (2 * (way == "with loader workers"), way == "before the step")
    for workers, stop in [(3, 3), (1, 7), (4, 10), (3, 14), (1, None)]:
        results = call(workers, global_batches, stream, 5, tmp_path, stop, *options)
        batches += results[0][0]
        num_reads += sum(len(reads) for _, reads in results)
    assert batches == expected
    assert (stream, way) != ("state", "after the step") or num_reads == 2 * len(ROWS)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize(
    ("steps", "lengths", "run_options"),
    [
        (None, None, {}),
        (None, len, {"transport": "torch"}),
        ({"micro_batch_size": 2}, None, {"shard_parameters": True}),
        ({"chunk_size": 2}, None, {"bitwise": True}),
        ({"max_tokens": 24}, len, {}),
    ],
    ids=str,
)
def test_training_is_that_of_the_plain_loop_on_the_same_batches(steps, lengths, run_options):
    batches, _ = global_batches("state", 11)
    expected = train(Plain(), [pad(ROWS[number - 1] for number in batch) for batch in batches[:5]])
    with abreast.Run(timeout=30, **run_options) as run:
        actual = train(run, loader_of(Sharded(ShardWithState), 11), steps, split="shards", lengths=lengths)
    assert_close(actual, expected)


@on(3)
def test_each_worker_reads_its_part_and_drop_last_holds():
    READS.clear()
    with abreast.Run() as run:
        loader = run.prepare_loader(loader_of(Sharded(Shard, (4,) * 12), 10, drop_last=True), split="shards")
        assert [int(run.sum(len(tokens))) for tokens in loader] == [10] * 4
    assert everyone(len(READS)) == [16, 16, 16]


@on(3)
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Sharded(Shard, (4, 4)), {}, "2 shard.* for 3 workers"),
        (ROWS, {}, "needs an IterableDataset with num_shards"),
        (Sharded(Shard), {"tail": "pad"}, 'does not go with tail="pad"'),
    ],
    ids=["few", "list", "tail"],
)
def test_what_cannot_be_read_in_shards_is_refused(data, options, message):
    with abreast.Run() as run, pytest.raises(ValueError, match=message):
        run.prepare_loader(loader_of(data), split="shards", **options)


@on(1)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stream: stream.skip(3), "skip would"),
        (lambda stream: stream.take(9).map(dict), "take would"),
        (lambda stream: stream.map(lambda row, _: row, with_indices=True), "with_indices"),
        (lambda stream: datasets.interleave_datasets([stream, stream]), "interleave"),
        (lambda stream: stream.repeat(None), "for ever"),
    ],
)
def test_a_step_that_goes_across_shards_is_refused(change, message):
    with abreast.Run() as run, pytest.raises(ValueError, match=message):
        run.prepare_loader(DataLoader(change(hugging_face()), 4), split="shards")


@on(3)
@pytest.mark.parametrize(
    "stream",
    [
        lambda rank: hugging_face().shuffle(buffer_size=2, max_buffer_input_shards=1),
        lambda rank: Sharded(Shard, SIZES[rank:] + SIZES[:rank]),
        lambda rank: Sharded(Shard, [f"part={(number + rank) % 3}/train.jsonl" for number in range(3)]),
    ],
)
def test_shards_that_differ_by_worker_are_refused(stream):
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="order of the shards"):
        run.prepare_loader(DataLoader(stream(run.rank), 4), split="shards")


@slow
def test_the_global_batches_go_on_after_a_kill(tmp_path):
    def launch(workers, fatal):
        script = ROOT / "tests/scripts/killed_in_shards.py"
        arguments = command("launch", "--cpu", "-n", workers, script, tmp_path, fatal)
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
        assert (done.returncode == 0) == (fatal < 0), done.stderr
        return [json.loads(batch) for batch in re.findall(r"batch (\[.*\])", done.stdout)]

    ((expected, _),) = call(1, global_batches, "state", 5)
    assert launch(3, 4) + launch(2, -1) == expected
