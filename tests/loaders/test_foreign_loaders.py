"""Loaders and data sets of other libraries, and batches and optimizers that are particular about devices."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import abreast
from abreast._util.nested import to_device
from abreast.optim.prepared import move_state
from tests.oracles.plain import Plain, assert_close, mlp, rank, samples, seeded, size, snapshot
from tests.support.pool import on


@on(2)
def test_a_map_style_data_set_that_is_split_by_node_is_refused():
    import datasets.distributed

    whole = datasets.Dataset.from_dict({"n": list(range(16))})
    with abreast.Run() as run:
        own = data.DataLoader(datasets.distributed.split_dataset_by_node(whole, rank(), size()), 4)
        with pytest.raises(abreast.AbreastError, match='split="none"'):
            run.prepare(own)
        for loader in (run.prepare_loader(own, split="none"), run.prepare(data.DataLoader(whole, 4))):
            assert sorted(torch.cat([run.gather(batch["n"]) for batch in loader]).tolist()) == list(range(16))


class Wrapping(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@on(2)
def test_the_sampler_inside_a_subclass_is_told_the_epoch():
    sampler = data.DistributedSampler(range(12))
    with abreast.Run() as run:
        loader = run.prepare(Wrapping(range(12), 3, sampler=data.DistributedSampler(range(12))))
        for epoch in range(3):
            sampler.set_epoch(epoch)
            assert torch.cat(list(loader)).tolist() == list(sampler)


def train_with_torchdata(run, split, folder=None, stop=None):
    from torchdata.stateful_dataloader import StatefulDataLoader

    model = mlp()
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = StatefulDataLoader(samples(), 12, shuffle=True)
    if folder:
        loader = run.prepare_loader(loader, split=split)
        run.load(folder, missing_ok=True)
    for _ in range(getattr(loader, "epoch", 0), 3):
        for x, y in loader:
            run.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            if stop and run.step == stop:
                return run.save(folder)
    return snapshot(model)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("split", ["samples", "batches"])
def test_torchdatas_loader_resumes(split, tmp_path):
    with abreast.Run() as run:
        expected = train_with_torchdata(run, split, tmp_path / "unbroken")
    if split == "samples" or size() == 1:
        assert_close(expected, train_with_torchdata(Plain(), split))
    for stop in (1, 3, 4, 5, None):
        with abreast.Run() as run:
            result = train_with_torchdata(run, split, tmp_path / "broken", stop)
    assert_close(result, expected, 0)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("loader_workers", [0, 2])
@pytest.mark.parametrize("generator", [False, True])
def test_a_data_pipe_gives_each_sample_once(loader_workers, generator):
    def make():
        torch.manual_seed(4)
        pipe = IterableWrapper(range(23)).shuffle().sharding_filter()
        return data.DataLoader(
            pipe, 5, num_workers=loader_workers, generator=seeded(1) if generator else None
        )

    with abreast.Run() as run:
        loader = run.prepare(make())
        epochs = [torch.cat([run.gather(batch) for batch in loader]).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23)) and epochs[0] != epochs[1]
    if size() == 1:  # with a process group, the plain loader splits a pipe by itself
        loader = make()
        assert epochs == [torch.cat(list(loader)).tolist() for _ in range(2)]


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    batch = {"text": pack_sequence([torch.ones(3), torch.ones(2)]), "label": [torch.ones(2)]}
    moved = to_device(batch, torch.device("meta"))
    assert moved["text"].data.is_meta and moved["text"].batch_sizes.is_cpu and moved["label"][0].is_meta


@pytest.mark.parametrize("fused", [False, True])
def test_a_fused_optimizers_count_follows_its_parameter(fused):
    parameter = torch.nn.Parameter(torch.ones(2, device="meta"))
    optimizer = torch.optim.Adam([parameter], fused=fused)
    state = optimizer.state[parameter] = {"step": torch.ones(()), "exp_avg": torch.ones(2)}
    move_state(optimizer)
    assert state["exp_avg"].is_meta and state["step"].is_meta == fused
