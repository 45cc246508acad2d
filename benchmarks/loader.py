"""The cost of a loader per batch:  abreast launch --cpu -n 2 benchmarks/loader.py"""

import itertools
import tracemalloc

import torch
from accelerate import Accelerator
from timing import report, take_turns
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import abreast

BATCH = 32  # per worker


run, accelerator = abreast.Run(), Accelerator(cpu=True)
for count in (20_000, 200_000):
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(count, 16), torch.arange(count))
    loaders = {
        "DistributedSampler": DataLoader(rows, BATCH, sampler=DistributedSampler(rows)),
        "Accelerate": accelerator.prepare(DataLoader(rows, BATCH, shuffle=True)),
        "Abreast": run.prepare(DataLoader(rows, BATCH * run.world_size, shuffle=True)),
    }
    epochs = {name: lambda loader=loader: sum(1 for _ in loader) for name, loader in loaders.items()}
    times = take_turns(epochs, 9, warm_up=1)
    per_batch = {name: [ms / len(loaders[name]) for ms in own] for name, own in times.items()}

    def allocated(name, loaders=loaders):
        """The peak of Python's heap over 200 batches, once the epoch's order has been drawn."""
        batches = iter(loaders[name])
        next(batches)
        tracemalloc.start()
        sum(1 for _ in itertools.islice(batches, 200))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{peak / 1000:.0f}"

    peaks = {name: allocated(name) for name in loaders}
    report(f"one batch of {count:,} samples", per_batch, "DistributedSampler", kB=peaks.get)
