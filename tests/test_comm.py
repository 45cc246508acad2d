import os

import pytest
import torch
import torch.distributed as dist
from common import assert_close, assert_replicas_equal, lasting_shared_files, rank, seeded, size
from hypothesis import given
from hypothesis import strategies as st
from pool import on

import abreast
from abreast import layout
from abreast.comm import Team
from abreast.optim import partition

CPU = torch.device("cpu")


def cpu_team(transport):
    return Team(dist.group.WORLD, CPU, share_memory=transport == "auto", timeout=60)


def values(worker, numel, dtype=torch.float64):
    return torch.randint(-20, 20, (numel,), generator=seeded(worker)).to(dtype)


@on(2, 3)
def test_collectives(transport):
    team = cpu_team(transport)
    assert team.data.name == {"auto": "shared memory", "torch": "gloo"}[transport]
    for numel, dtype in [
        (0, torch.float32),
        (1, torch.bfloat16),
        (7, torch.int32),
        (2_300_001, torch.float64),
    ]:
        for tensor in (team.data.empty(numel, dtype, CPU), torch.empty(numel, dtype=dtype)):
            team.data.all_reduce(tensor.copy_(values(rank(), numel, dtype)))()
            assert torch.equal(tensor, sum(values(r, numel, dtype) for r in range(size())))
            sizes = layout.split_sizes(numel, size())[::-1]
            team.data.all_gather(tensor.fill_(rank()), sizes)()
            assert torch.equal(tensor.long(), torch.arange(size()).repeat_interleave(torch.tensor(sizes)))
            team.data.broadcast(tensor.copy_(values(rank(), numel, dtype)), 1)()
            assert torch.equal(tensor, values(1, numel, dtype))
    messages = {r: bytes([r]) * (3_000_000 * r) for r in range(size())}
    assert team.exchange("test", messages[rank()]) == messages
    team.close()


@on(3)
def test_many_collectives_in_flight_give_the_same_bits(transport):
    team = cpu_team(transport)
    parts = team.data.empty(600 * 10, torch.float32, CPU).copy_(torch.randn(6000, generator=seeded(rank())))
    for wait in [team.data.all_reduce(part) for part in parts.split(10)]:
        wait()
    assert_close(parts, sum(torch.randn(6000, generator=seeded(r)).float() for r in range(3)), 1e-5)
    assert_replicas_equal(parts)
    team.close()


@on(2, 3)
def test_a_sum_has_the_same_bits_whoever_lags():
    team = cpu_team("auto")
    parts = team.data.empty(4 * 1001, torch.float32, CPU).view(4, -1)
    given = [torch.randn(parts.shape, generator=seeded(r)).float() for r in range(size())]
    for part in parts.copy_(given[rank()]):
        team.data.all_reduce(part)()
    expected = parts.clone()
    assert_close(expected, sum(given), 1e-5)
    for late in range(size()):
        parts.copy_(given[rank()])
        if rank() == late:
            dist.barrier()
        waits = [team.data.all_reduce(part) for part in parts]
        if rank() != late:
            dist.barrier()
        for wait in waits:
            wait()
        assert torch.equal(parts, expected)
    team.close()


@on(2)
def test_shared_memory_has_no_name_and_refuses_unequal_sizes():
    before = set(os.listdir("/dev/shm"))
    team = cpu_team("auto")
    tensor = team.data.empty(100, torch.float32, CPU)
    assert not lasting_shared_files(before)
    with pytest.raises(abreast.AbreastError, match="different sizes"):
        team.data.all_reduce(tensor[: 50 + rank()])()
    team.close()


@given(st.lists(st.tuples(st.integers(0, 50), st.sampled_from("ab"))), st.integers(1, 100))
def test_every_parameter_is_in_one_bucket_of_its_kind(entries, cap):
    buckets = layout.group([(index, *entry) for index, entry in enumerate(entries)], cap, 10)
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
