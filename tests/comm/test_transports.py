import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast._util import flat_buffers
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.device_gather import all_gather_values
from abreast.comm.torch_transport import TorchTransport
from abreast.optim import partition
from tests.oracles.plain import (
    Stream,
    assert_close,
    assert_replicas_equal,
    lasting_shared_files,
    mlp,
    mse,
    rank,
    samples,
    seeded,
    size,
)
from tests.support.pool import every_transport, on

CPU = torch.device("cpu")


def cpu_group(transport):
    return WorkerGroup(dist.group.WORLD, CPU, share_memory=transport == "auto", timeout=60)


def values(worker, numel, dtype=torch.float64):
    return torch.randint(-20, 20, (numel,), generator=seeded(worker)).to(dtype)


@pytest.fixture(params=["shared memory", "gloo", "backend"])
def kind(request):
    return request.param


def open_transport(kind):
    """The last kind takes the path of every backend but gloo, as NCCL does, on top of gloo."""
    group = cpu_group("auto" if kind == "shared memory" else "torch")
    assert group.transport.name == ("none" if size() == 1 else "gloo" if kind == "backend" else kind)
    if kind == "backend" and size() > 1:
        return group, TorchTransport(dist.new_group(backend="gloo"), kind, group.watch)
    return group, group.transport


@pytest.mark.sampled
@on(1, 2, 3)
def test_contract_of_all_to_all(kind):
    group, transport = open_transport(kind)

    def piece(sender, receiver):
        """Of uneven sizes, some empty, and none contiguous."""
        rows = (2 * sender + receiver) % 3
        return values(10 * sender + receiver, rows * 5).view(5, rows).T

    outputs = [torch.empty(5, len(piece(r, rank()))).T for r in range(size())]
    transport.all_to_all(outputs, [piece(rank(), r) for r in range(size())])()
    assert_close(outputs, [piece(r, rank()) for r in range(size())], 0)
    group.close()


@on(1, 2, 3)
def test_contract_of_a_gather_that_is_filled_later(kind):
    group, transport = open_transport(kind)
    sizes = [3 + r for r in range(size())]
    flat = transport.empty(sum(sizes), torch.float64, CPU).zero_()
    wait = transport.all_gather_later(flat, sizes)
    flat.split(sizes)[rank()].fill_(rank() + 1)
    wait()
    assert flat.tolist() == [r + 1 for r in range(size()) for _ in range(sizes[r])]
    assert (transport.bytes_sent > 0) == (size() > 1)
    group.close()


@pytest.mark.sampled
@on(2, 3)
def test_contract_of_collectives_in_place(kind):
    group, transport = open_transport(kind)
    for numel, dtype in [
        (0, torch.float32),
        (1, torch.bfloat16),
        (7, torch.int32),
        (2_300_001, torch.float64),
    ]:
        for tensor in (transport.empty(numel, dtype, CPU), torch.empty(numel, dtype=dtype)):
            transport.all_reduce(tensor.copy_(values(rank(), numel, dtype)))()
            assert torch.equal(tensor, sum(values(r, numel, dtype) for r in range(size())))
            sizes = flat_buffers.split_sizes(numel, size())[::-1]
            transport.all_gather(tensor.fill_(rank()), sizes)()
            assert torch.equal(tensor.long(), torch.arange(size()).repeat_interleave(torch.tensor(sizes)))
            transport.broadcast(tensor.copy_(values(rank(), numel, dtype)), 1)()
            assert torch.equal(tensor, values(1, numel, dtype))
    messages = {r: bytes([r]) * (3_000_000 * r) for r in range(size())}
    assert group.all_gather_object(Call(Op.GATHER), messages[rank()]) == messages
    group.close()


@on(3)
@every_transport
def test_many_collectives_in_flight_give_the_same_bits(transport):
    group = cpu_group(transport)
    parts = group.transport.empty(600 * 10, torch.float32, CPU).copy_(
        torch.randn(6000, generator=seeded(rank()))
    )
    for wait in [group.transport.all_reduce(part) for part in parts.split(10)]:
        wait()
    assert_close(parts, sum(torch.randn(6000, generator=seeded(r)).float() for r in range(3)), 1e-5)
    assert_replicas_equal(parts)
    group.close()


@on(2, 3)
def test_a_sum_has_the_same_bits_whoever_lags():
    group = cpu_group("auto")
    parts = group.transport.empty(4 * 1001, torch.float32, CPU).view(4, -1)
    given = [torch.randn(parts.shape, generator=seeded(r)).float() for r in range(size())]
    for part in parts.copy_(given[rank()]):
        group.transport.all_reduce(part)()
    expected = parts.clone()
    assert_close(expected, sum(given), 1e-5)
    for late in range(size()):
        parts.copy_(given[rank()])
        if rank() == late:
            dist.barrier()
        waits = [group.transport.all_reduce(part) for part in parts]
        if rank() != late:
            dist.barrier()
        for wait in waits:
            wait()
        assert torch.equal(parts, expected)
    group.close()


@on(2)
def test_shared_memory_has_no_name_and_refuses_unequal_sizes():
    before = set(os.listdir("/dev/shm"))
    group = cpu_group("auto")
    tensor = group.transport.empty(100, torch.float32, CPU)
    assert not lasting_shared_files(before)
    with pytest.raises(abreast.AbreastError, match="different sizes"):
        group.transport.all_reduce(tensor[: 50 + rank()])()
    group.close()


@given(st.lists(st.tuples(st.integers(0, 50), st.sampled_from("ab"))), st.integers(1, 100))
def test_every_parameter_is_in_one_bucket_of_its_kind(entries, cap):
    buckets = flat_buffers.group([(index, *entry) for index, entry in enumerate(entries)], cap, 10)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(entries)))
    for bucket in buckets:
        assert len({entries[index][1] for index in bucket}) == 1
        assert sum(entries[index][0] for index in bucket[:-1]) < cap


@given(st.lists(st.integers(0, 300), min_size=1), st.integers(1, 9), st.booleans())
def test_every_element_has_one_owner(numels, workers, cut):
    parts = (partition.slices if cut else partition.whole_tensors)(numels, workers)
    taken = [parts.starts[i] + e for i, numel in enumerate(numels) for e in range(numel)]
    assert len(set(taken)) == len(taken) and all(place < sum(parts.sizes) for place in taken)
    for index, numel in enumerate(numels):
        spans = parts.spans(index, numel)
        assert [element for span in spans.values() for element in range(*span)] == list(range(numel))
        assert len(spans) == 1 or (cut and numel > partition.ALIGNMENT)


@on(3)
def test_what_is_said_in_every_step_is_summed_and_not_gathered():
    """A gather costs each worker more with every other."""
    with abreast.Run(transport="torch", compression="bf16") as run, pytest.MonkeyPatch.context() as patch:
        model, loader = run.prepare(mlp(), DataLoader(Stream(samples(60)), 6))
        for turn, batch in enumerate(loader):
            run.backward(mse(model, batch), weight=0.5 + turn * rank())
            if turn == 2:
                patch.setattr(TorchTransport, "all_gather_bytes", None)
        assert turn == 9


@on(3)
def test_numbers_on_the_host_are_gathered_in_one_collective():
    def numbers(rank):
        dtypes = (torch.bfloat16, torch.float64, torch.int64, torch.bool)
        return [*(torch.tensor(rank / 2).to(dtype) for dtype in dtypes), torch.tensor(rank * 1j).conj().imag]

    group = WorkerGroup(dist.group.WORLD, torch.device("cpu"), share_memory=False)
    before = group.bytes_sent
    group.barrier(Call(Op.GATHER))
    one_message = group.bytes_sent - before
    assert_close(all_gather_values(group, Call(Op.GATHER), numbers(rank())), [*map(numbers, range(3))], 0)
    assert group.bytes_sent - before == 2 * one_message
    group.close()


@on(2)
def test_a_compiled_model_is_cut_so_that_buckets_can_leave_during_backward():
    graphs = []
    with abreast.Run(transport="torch", device="cpu") as run:
        model = run.prepare(nn.Sequential(*(nn.Linear(700, 700) for _ in range(4))))
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        run.backward(compiled(torch.ones(1, 700)).sum())
    assert len(graphs) > 1


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1200, 1200) for _ in range(3))
        self.temperature = 0.5

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x) * self.temperature).tanh()
        return x


@on(2)
@pytest.mark.slow
def test_a_graph_that_torch_fails_to_cut_still_compiles():
    with abreast.Run(transport="torch", device="cpu") as run:
        model, x = run.prepare(Annealed()), torch.ones(2, 1200)
        output = torch.compile(model, backend="aot_eager", dynamic=True)(x)
        run.backward(output.sum())
        assert_close(output, model(x))
