"""Preparing a weighted sampler, beside one plain pass over it:

abreast launch --cpu -n 2 benchmarks/sampler.py
"""

import collections
from pathlib import Path

import torch
from timing import report, take_turns
from torch.utils.data import DataLoader, WeightedRandomSampler

import abreast

COUNT = 10_000_000


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1])


def added_megabytes(function):
    """To the peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    function()
    return f"{(kilobytes('VmHWM') - before) / 1000:.0f}"


run = abreast.Run()
torch.manual_seed(0)
sampler = WeightedRandomSampler(torch.rand(COUNT, dtype=torch.float64), COUNT)
contenders = {
    "a plain pass": lambda: collections.deque(sampler, maxlen=0),
    "prepare": lambda: run.prepare(DataLoader(range(COUNT), 64, sampler=sampler)),
}
peaks = {name: added_megabytes(function) for name, function in contenders.items()}
report(f"{COUNT:,} weights", take_turns(contenders, 3, warm_up=0), "a plain pass", MB=peaks.get)
