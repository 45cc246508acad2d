"""The control messages of a step, in bytes:  abreast launch --cpu -n 4 benchmarks/control.py

The model has one parameter, so nearly all bytes are control messages. A stream makes the workers agree on
each turn, and a fractional weight makes the header a message of its own, as it is on accelerators.
"""

import itertools

import torch
from timing import loopback_bytes
from torch.utils.data import DataLoader, IterableDataset

import abreast

WARM_UP, STEPS = 5, 200


class Ones(IterableDataset):
    def __iter__(self):
        return itertools.repeat(torch.ones(1))


run = abreast.Run(transport="torch")
model, loader = run.prepare(torch.nn.Linear(1, 1, bias=False), DataLoader(Ones(), run.world_size))
for step, batch in enumerate(itertools.islice(loader, WARM_UP + STEPS)):
    run.backward(model(batch).mean(), weight=0.5 + run.rank)
    if step == WARM_UP - 1:
        counted, seen = run.stats()["bytes_sent"], loopback_bytes()
counted, seen = run.stats()["bytes_sent"] - counted, (loopback_bytes() - seen) / run.world_size
run.print(
    f"{run.world_size} workers, bytes for each worker and step: {run.mean(counted, batch=()) / STEPS:.0f} by "
    f"stats(), {seen / STEPS:.0f} at the interface"
)
