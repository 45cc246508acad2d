"""This tree's step beside that of an earlier commit, in one run:

abreast launch -n 2 benchmarks/against_commit.py COMMIT
"""

import argparse
import gc
import importlib
import io
import itertools
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import contenders
import torch
import torch.nn.functional as F
from timing import report, take_turns
from torch.utils.data import DataLoader
from workloads import WORKLOADS, build

import abreast

OPTIONS = {"plain": {}, "sharded": {"shard_optimizer": True}, "torch": {"transport": "torch"}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("commit")
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:5])
parser.add_argument("--options", nargs="+", choices=OPTIONS, default=["plain"])
parser.add_argument("--rounds", type=int, default=31)
parser.add_argument("--loader", action="store_true", help="take each batch from a prepared loader")
args = parser.parse_args()


def import_commit(commit, folder):
    """That commit's package, under another name."""
    command = ["git", "-C", Path(__file__).parent.parent, "archive", f"{commit}:src/abreast"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(Path(folder, "earlier"), filter="data")
    for path in Path(folder).rglob("*.py"):
        path.write_text(re.sub(r"\b(from|import) abreast\b", r"\1 earlier", path.read_text()))
    sys.path.append(folder)
    return importlib.import_module("earlier")


def make_step(library, workload, options):
    run = library.Run(**options)
    model, loss_of = build(workload, run.rank, run.device)
    model, optimizer = run.prepare(model, contenders.adamw(model))
    if args.loader:
        _, make_inputs, num_targets, classes = WORKLOADS[workload]
        inputs = torch.cat([make_inputs() for _ in range(run.world_size)])
        targets = torch.randint(classes, (num_targets * run.world_size,)).view(len(inputs), -1)
        rows = list(zip(inputs, targets, strict=True)) * 100
        loader = run.prepare(DataLoader(rows, len(inputs)))
        batches = itertools.chain.from_iterable(itertools.repeat(loader))

        def loss_of(model):
            x, y = next(batches)
            return F.cross_entropy(model(x), y.flatten())

    return contenders.loop(model, optimizer, run.backward, loss_of)


with tempfile.TemporaryDirectory() as scratch:
    libraries = {args.commit: import_commit(args.commit, scratch), "this tree": abreast}
    for workload, name in itertools.product(args.workloads, args.options):
        steps = {title: make_step(library, workload, OPTIONS[name]) for title, library in libraries.items()}
        report(f"{workload}, {name}", take_turns(steps, args.rounds, seconds=0.15), args.commit)
        del steps
        gc.collect()
