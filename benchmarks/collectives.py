"""Shared memory beside gloo:  abreast launch --cpu -n 2 benchmarks/collectives.py"""

import torch
import torch.distributed as dist
from timing import report, take_turns

import abreast
from abreast.comm import WorkerGroup

run = abreast.Run()
transport = (group := WorkerGroup(dist.group.WORLD, run.device)).transport
for megabytes in (1, 16):
    plain = torch.zeros(megabytes << 18)
    shared = transport.empty(len(plain), plain.dtype, run.device).zero_()
    contenders = {
        "gloo": lambda tensor=plain: dist.all_reduce(tensor),
        "shared memory": lambda tensor=shared: transport.all_reduce(tensor)(),
    }
    report(f"all-reduce of {megabytes} MB", take_turns(contenders, 11), "gloo")

x, layer, size = torch.randn(2, 2048, 32, 64), abreast.ReshardLayer(), run.world_size  # 32 MB


def by_hand():
    """[batch, length, heads / P, dim] -> [batch, length / P, heads, dim]"""
    sent = x.unflatten(1, (size, -1)).transpose(0, 1).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return received.permute(1, 2, 0, 3, 4).flatten(2, 3)


assert torch.equal(by_hand(), layer(x))
report("reshard of 32 MB", take_turns({"gloo": by_hand, "ReshardLayer": lambda: layer(x)}, 11), "gloo")
