"""The watchdog's cost, and the bytes of a step:  abreast launch --cpu -n 2 benchmarks/overheads.py"""

import argparse
import functools
from pathlib import Path

import contenders
from timing import clock, report, take_turns
from workloads import build

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--bytes-only", action="store_true")
args = parser.parse_args()
run = abreast.Run()


def loopback_bytes():
    clock()
    row = next(
        line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:")
    )
    return int(row.split(":")[1].split()[8])


run.print(f"| wide on {run.world_size} workers | MB by stats() | MB at the interface |\n| --- | --- | --- |")
for name, options in {
    "plain": {},
    "sharded": {"shard_optimizer": True},
    "int8": {"compression": "int8"},
    "PowerSGD(16)": {"compression": abreast.PowerSGD(16, start_step=0)},
}.items():
    step = contenders.ours(*build("wide", run.rank, run.device), transport="torch", **options)
    step()
    counted, seen = step.run.stats()["bytes_sent"], loopback_bytes()
    step()
    counted, seen = step.run.stats()["bytes_sent"] - counted, (loopback_bytes() - seen) / run.world_size
    run.print(f"| {name} | {run.mean(counted) / 1e6:.2f} | {seen / 1e6:.2f} |")
run.print()
del step


def watched(step, on):
    """Off means that the watchdog's thread rests, and that waits go straight to the transport."""
    watchdog = step.run._team.watchdog
    if not on:
        watchdog._closed.set()
        watchdog.wait = lambda poll, argument: next(
            filter(None, iter(functools.partial(poll, argument), None))
        )
    return step


for workload in () if args.bytes_only else ("wide", "transformer"):
    steps = {
        f"watchdog {w}": watched(contenders.ours(*build(workload, run.rank, run.device)), w == "on")
        for w in ("off", "on")
    }
    report(workload, take_turns(steps, 21), "watchdog off")
