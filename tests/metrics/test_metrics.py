import collections
import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from tests.oracles.plain import assert_close
from tests.support.pool import on

Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.sampled
@on(1, 4)
@pytest.mark.parametrize("split", ["samples", "batches"])
@pytest.mark.parametrize("tail", ["exact", "pad"])
def test_each_sample_is_scored_once_in_order(transport, split, tail):
    with abreast.Run(transport=transport) as run:
        for count, batch_size, drop_last, expected in [
            (499, 16, False, 499),
            (1, 8, False, 1),
            (9, 5, True, 5),
        ]:
            source = DataLoader(range(count), batch_size, drop_last=drop_last)
            results = [run.gather(batch) for batch in run.prepare_loader(source, split=split, tail=tail)]
            assert torch.cat(results).tolist() == list(range(expected))


@on(3)
@pytest.mark.parametrize("batch_size", [2, 5, 6])
def test_structure_and_dtype_are_kept(transport, batch_size):
    def results(batch):
        numbers, words = batch
        return {
            "batch": batch,
            "even": Pair(numbers % 2 == 0, numbers.bfloat16()[:, None]),
            "words": [word.upper() for word in words],
            "records": [{"n": n, "digits": [n, n]} for n in numbers.tolist()],
            "repeated": numbers.repeat_interleave(numbers),
            "lengths": [torch.ones(n + 7) for n in numbers.tolist()],
            "array": numbers.cpu().numpy(),
            "nothing": None,
        }

    source = DataLoader([(n, f"w{n}") for n in range(7)], batch_size)
    with abreast.Run(transport=transport) as run:
        for own, whole in zip(run.prepare(source), source, strict=True):
            actual, expected = run.gather(results(own)), results(whole)
            assert actual["batch"].pop() == expected["batch"].pop() and type(actual["even"]) is Pair
            assert actual.pop("words") == expected.pop("words")
            assert_close(actual, expected, 0)


@on(2)
def test_outside_a_loop():
    with abreast.Run() as run:
        assert run.gather(torch.zeros(1 + 3 * run.rank, 2)).shape == (5, 2)
        assert run.gather(torch.tensor(run.rank)).tolist() == run.gather(run.rank) == [0, 1]
        assert run.gather(["a"] * run.rank) == ["a"]
        assert run.mean(run.rank) == 0.5 and run.mean(np.float32(4 * run.rank), weight=1 + 2 * run.rank) == 3
        assert run.mean(torch.tensor([1.0, 2.0]).float()).dtype == torch.float32
        with pytest.raises(abreast.AbreastError, match="beyond the first axis"):
            run.gather(torch.zeros(2, 1 + run.rank))


@on(3)
def test_fillers_count_for_nothing():
    with abreast.Run() as run:
        loader = run.prepare(DataLoader(range(25), 12))
        means = [
            run.mean(batch.double().mean() if loader.num_real else torch.nan, len(batch)) for batch in loader
        ]
        assert means == [5.5, 17.5, 24]
        assert run.gather(list(loader)[-1]).tolist() == [24]
        with pytest.raises(abreast.AbreastError, match="inside the loop"):
            run.gather(torch.cat(list(loader))[2:])
        assert run.gather(torch.cat(list(loader))).tolist() == list(range(25))
        assert run.gather([n for batch in loader for n in batch[: loader.num_real].tolist()]) == list(
            range(25)
        )
        shares = [run.gather(torch.cat(list(step))) for step in run.prepare(DataLoader(range(7), 7)).steps(2)]
        assert shares[0].tolist() == list(range(7))


@on(2)
def test_log_print_and_summary(tmp_path):
    import contextlib
    import io

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        with abreast.Run(log_dir=tmp_path, trackers="tensorboard") as run:
            optimizer = run.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
            for _ in run.progress(range(2), desc="turns"):
                optimizer.step()
                run.log({"loss": run.mean(torch.tensor(1.0 * run.rank)), "bad": torch.nan, "note": "é"})
            run.print("hello", 1)
            with pytest.raises(TypeError, match="cannot log x"):
                run.log({"x": object()})
    assert out.getvalue() == "hello 1\n" * run.is_main and ("turns" in errors.getvalue()) == run.is_main
    assert f"worker {run.rank}: 0.0 s data" in errors.getvalue()
    if run.is_main:
        lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
        assert [(r["step"], r["loss"], r["bad"], r["note"]) for r in lines] == [
            (s, 0.5, "nan", "é") for s in (1, 2)
        ]
        assert [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == [
            0.5,
            0.5,
        ]


@on(3)
@pytest.mark.parametrize("pooled_by", ["mean", "meter"])
@pytest.mark.parametrize(("statistic", "cure"), [("sum", "run.sum"), ("max", "gather"), ("median", "gather")])
def test_a_value_whose_average_depends_on_the_workers_is_refused(statistic, cure, pooled_by):
    def pool(value):
        if pooled_by == "mean":
            return run.mean(value)
        (meter := run.meter()).add(value)
        return meter.compute()

    data, compute = torch.arange(6.0).double(), getattr(torch, statistic)
    with abreast.Run() as run:
        for x in run.prepare_loader(DataLoader(data, 6)):
            with pytest.raises(abreast.AbreastError, match=rf"test_metrics\.py:\d+.*{cure}"):
                pool(compute(x))
            assert (run.sum(x.sum()) if statistic == "sum" else compute(run.gather(x))) == compute(data)
            with run.per_worker():
                own = compute(x)
            assert pool(own).item() == pytest.approx(torch.stack([*map(compute, data.split(2))]).mean())


@on(3)
def test_a_percentage_is_a_mean():
    """With no float64 model, sums travel on a device as float32."""
    with abreast.Run() as run:
        for x in run.prepare_loader(DataLoader(torch.arange(7), 7)):
            assert_close(run.mean((x > 1).double().sum() * (100.0 / x.size(0))).item(), 500 / 7, 1e-5)
