"""What a running job shows: its speed, its waits, and the samples behind a NaN."""

import contextlib
import io
import re
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.loaders.texts import Model, loader_of, loss_of, texts
from tests.oracles.plain import Stream, everyone, mlp, mse, rank, samples, size
from tests.support.pool import every_transport, on


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


@on(1, 3)
def test_each_log_has_the_figures_since_the_one_before(tmp_path):
    logs, times, model = [], [], Model()
    with abreast.Run(log_dir=tmp_path, trackers=lambda values, _: logs.append(values)) as run:
        loader = DataLoader(Slow(torch.ones(88, 5, dtype=torch.int64)), 11)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        run.log({"before": 1})
        for (tokens,) in loader:
            time.sleep(0.05 * (rank() == size() - 1))
            run.backward(loss_of(model, tokens))
            optimizer.step()
            if run.step % 4 == 0 and run.is_main:
                run.log({"run/peak_memory_bytes": -1} if run.step == 4 else {"loss": 1})
                times.append(time.perf_counter())
        run.log({"after": 1})
    if rank():
        return
    before, first, figures, after = logs
    assert (before, after, first["run/peak_memory_bytes"]) == ({"before": 1}, {"after": 1}, -1)
    assert figures["run/samples_per_second"] == pytest.approx(44 / (times[1] - times[0]), rel=0.3)
    assert figures["run/tokens_per_second"] == pytest.approx(5 * figures["run/samples_per_second"])
    shares = [figures[f"run/{kind}_share"] for kind in ("data", "compute", "wait")]
    assert sum(shares) == pytest.approx(1) and min(shares[: 2 + (size() > 1)]) > 0
    assert figures["run/slowest_worker"] == size() - 1 and figures["run/peak_memory_bytes"] > 0


@on(2)
def test_padding_is_no_token_and_other_data_has_none(tmp_path):
    def figures(loader, loss_of):
        logs, model = [], nn.Embedding(9, 2)
        with abreast.Run(log_dir=tmp_path, trackers=lambda values, _: logs.append(values)) as run:
            model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
            for step in loader.steps(1):
                for batch in step:
                    run.backward(loss_of(model, batch))
                optimizer.step()
            run.barrier()
            run.log({})
        return everyone(logs)[0][0]

    rows = [{"input_ids": torch.arange(4), "attention_mask": torch.tensor([1, 1, 1, 0])}] * 9
    text = figures(DataLoader(rows, 3), lambda model, batch: model(batch["input_ids"]).mean())
    assert text["run/tokens_per_second"] == pytest.approx(3 * text["run/samples_per_second"], rel=0.1)
    other = figures(DataLoader(samples(9), 3), lambda model, batch: (model.weight[0] * batch[1]).mean())
    assert "run/tokens_per_second" not in other


@on(2)
@every_transport
def test_collectives_and_waits_are_ranges_in_the_profiler(transport):
    with abreast.Run(transport=transport) as run:
        model, loader = run.prepare(mlp(), DataLoader(samples(24), 12))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for batch in loader:
                time.sleep(0.02 * rank())
                run.backward(mse(model, batch))
    names = {event.name for event in profile.events()}
    assert "abreast::all_reduce" in names
    assert rank() or any(name.startswith("abreast::waiting in") for name in names)


@on(1, 3)
@pytest.mark.parametrize(
    "steps", [None, {"micro_batch_size": 2}, {"chunk_size": 2}, {"max_tokens": 24}], ids=str
)
@pytest.mark.parametrize("num_loader_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:the global batch has")
def test_indices_are_those_of_the_real_samples(steps, num_loader_workers):
    rows, seen = texts(), []
    with abreast.Run() as run, torch.no_grad():
        lengths = len if steps == {"max_tokens": 24} else None
        loader = run.prepare_loader(
            loader_of(rows, shuffle=True, num_workers=num_loader_workers), lengths=lengths
        )
        assert loader.indices == []
        for step in loader.steps(**steps) if steps else ([batch] for batch in loader):
            for tokens in step:
                assert loader.indices == (tokens[: loader.num_real, 0] - 1).tolist()
                seen += loader.indices
        assert run.prepare(DataLoader(Stream(rows), 4)).indices is None
    assert sorted(index for own in everyone(seen) for index in own) == list(range(37))


def said_by_all(loss_of, data, steps=None, **options):
    model = mlp()
    with contextlib.redirect_stderr(io.StringIO()) as said, abreast.Run(**options) as run:
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        loader = run.prepare(DataLoader(data, 6))
        for step in loader.steps(**steps or {}):
            for batch in step:
                run.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return re.findall(r"abreast: (.* not finite.*)\. Later", "".join(everyone(said.getvalue())))


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("kind", ["the loss", "a gradient", "the loss of a formula"])
@pytest.mark.parametrize("options", [{}, {"shard_parameters": True}, {"bitwise": True}], ids=str)
def test_the_first_value_that_is_not_finite_is_reported_once(kind, options):
    def loss_of(model, batch):
        if kind == "a gradient":
            return (model(batch[0]) * batch[1]).abs().sqrt().mean()
        return mse(model, batch).sqrt() if "formula" in kind else mse(model, batch)

    data = samples(48)
    data.tensors[1][16] = 0 if kind == "a gradient" else torch.nan
    said = said_by_all(loss_of, data, {"chunk_size": 2} if "bitwise" in options else None, **options)
    what = kind.removesuffix(" of a formula")
    assert said == [f"in update 3, {what} of worker 2 is not finite. Its samples have the indices [16, 17]"]


@on(1)
def test_one_worker_reports_a_gradient():
    (data := samples(12)).tensors[1][7] = 0
    (said,) = said_by_all(lambda model, batch: (model(batch[0]) * batch[1]).abs().sqrt().mean(), data)
    assert said.startswith("in update 2, a gradient of worker 0")


@on(3)
def test_a_share_with_none_of_a_means_items_is_not_reported():
    def loss_of(model, batch):
        mask = batch[1][:, :1] > 0
        return (model(batch[0]) * mask).sum() / mask.sum() + mse(model, batch)

    (data := samples(12)).tensors[1][:, 0] = torch.tensor([1, 1, -1, -1, 1, -1] * 2)
    assert not said_by_all(loss_of, data)
