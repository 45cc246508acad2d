"""The control messages of a step, in bytes:  abreast launch --cpu -n 4 benchmarks/control.py

A stream makes the workers agree on each turn, and a fractional weight makes the header a message of its own,
as it is on accelerators. The bytes of a step with neither are subtracted.
"""

import itertools

import torch
from timing import loopback_bytes
from torch.utils.data import DataLoader, IterableDataset

import abreast

WARM_UP, STEPS = 5, 60


class Ones(IterableDataset):
    def __iter__(self):
        return itertools.repeat(torch.ones(1))


def bytes_of_a_step(batches, weight):
    """By `stats()` and at the interface, for each worker."""
    for step, batch in enumerate(itertools.islice(batches, WARM_UP + STEPS)):
        run.backward(model(batch).mean(), weight, batch=())
        if step == WARM_UP - 1:
            counted, seen = run.stats()["bytes_sent"], loopback_bytes()
    counted, seen = run.stats()["bytes_sent"] - counted, (loopback_bytes() - seen) / run.world_size
    return torch.tensor([counted, seen]) / STEPS


run = abreast.Run(transport="torch")
model, loader = run.prepare(torch.nn.Linear(1, 1, bias=False), DataLoader(Ones(), run.world_size))
counted, seen = bytes_of_a_step(loader, 0.5 + run.rank) - bytes_of_a_step(Ones(), 1)
run.print(f"{run.world_size} workers: {counted:.0f} bytes by stats(), {seen:.0f} at the interface")
