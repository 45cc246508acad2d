"""A job that kills a random worker at a random moment in each attempt, and has no periodic save.

abreast launch --cpu -n 3 --max-restarts 50 tests/scripts/losing_workers.py FOLDER --kills 50
"""

import argparse
import json
import os
import random
import signal
import statistics
import threading
import time
from pathlib import Path

import torch

import abreast
from tests.checkpoint.failing_loops import usual

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--kills", type=int, required=True)
args = parser.parse_args()
torch.set_default_dtype(torch.float64)
attempt, run = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), abreast.Run(timeout=60)
dice, steps, events = random.Random(attempt), [], args.folder / "events"
victim, delay, is_last = dice.randrange(run.world_size), dice.uniform(0, 0.2), attempt == args.kills


def note(event, step):
    with events.open("a") as file:
        print(json.dumps([event, step, time.time()]), file=file)


def die():
    note("kill", run.step)
    os.kill(os.getpid(), signal.SIGKILL)


def tick():
    if run.step in steps[-1:]:
        return
    steps.append(run.step)
    if len(steps) == 2 and run.rank == victim:
        note("update", steps[0])
    if len(steps) == 3 and run.rank == victim and not is_last:
        threading.Timer(delay, die).start()


history = [json.loads(line) for line in events.read_text().splitlines()] if attempt else []
epochs = history[-1][1] // 3 + 3 if is_last else 10**6
resumed, _ = usual(run, args.folder, tick, epochs)
run.close()

with abreast.Run() as run:
    unbroken, _ = usual(run, args.folder / "unbroken", lambda: None, epochs)
    history = [json.loads(line) for line in events.read_text().splitlines()]
    pairs = list(zip(history[1::2], history[2::2], strict=True))  # each kill, and the update after it
    report = {
        "most updates lost": max(kill[1] - update[1] for kill, update in pairs),
        "seconds from a kill to the next update": statistics.median(
            update[2] - kill[2] for kill, update in pairs
        ),
        "difference": max((resumed[name] - unbroken[name]).abs().max().item() for name in resumed),
    }
    run.print("report:", json.dumps(report))
