"""Saving, beside `torch.save` plus fsync:  python benchmarks/checkpoint.py"""

import os
import resource
import tempfile
from pathlib import Path

import torch
from timing import report, take_turns

import abreast


def measure(megabytes, folder):
    model = torch.nn.ParameterList(torch.randn(1_250_000) for _ in range(megabytes // 5))
    run = abreast.Run()
    run.prepare(model)

    def plain():
        with open(folder / "new.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / "new.pt", folder / "model.pt")

    savers, extra = {"run.save": lambda: run.save(folder, keep=1), "torch.save": plain}, {}
    for name, save in savers.items():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        save()
        extra[name] = f"{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000:.0f}"
    report(f"{megabytes} MB", take_turns(savers, 3, warm_up=0), "torch.save", extra_peak_MB=extra.get)


for size in (100, 300, 1000):
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        measure(size, Path(scratch))
