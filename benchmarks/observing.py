"""What `save_on_failure` and the figures of a log add to a step.

abreast launch --cpu -n 2 benchmarks/observing.py [WORKLOAD ...]

Two steps differ by more than that from one round to the next. So it also gives the time inside those parts.
"""

import statistics
import sys
import tempfile
import time

import contenders
from checkpoint import of_all_workers
from timing import report, take_turns
from workloads import build

import abreast
from abreast.checkpoint.rescue.records import Records
from abreast.step.not_finite import NotFinite
from abreast.step.throughput import Throughput

PARTS = {
    Records: ("before_step", "after_step", "end_update", "_before_collective"),
    Throughput: ("on_forward", "on_backward", "after_step", "figures"),
    NotFinite: ("on_backward", "look_at", "end_reduction"),
}
seconds = dict.fromkeys(PARTS, 0.0)


def timed(kind, method):
    def call(*args):
        start = time.thread_time()
        result = method(*args)
        seconds[kind] += time.thread_time() - start
        return result

    return call


def observed(workload, folder):
    step = contenders.ours(*build(workload, run.rank, run.device), log_dir=folder)
    step.run.save_on_failure(folder)
    return lambda: (step(), step.run.log({}))


def unobserved(workload):
    step = contenders.ours(*build(workload, run.rank, run.device))
    step.run.integration.not_finite.looks_at_gradients = False
    return step


def shares_of(step, count=20):
    """The part of a step's time that each kind of observer takes, as the median over some steps."""
    shares = []
    for _ in range(count):
        seconds.update(dict.fromkeys(PARTS, 0.0))
        start = time.perf_counter()
        step()
        shares.append([own / (time.perf_counter() - start) for own in seconds.values()])
    return [statistics.median(own) for own in zip(*shares, strict=True)]


for kind, names in PARTS.items():
    for name in names:
        setattr(kind, name, timed(kind, getattr(kind, name)))

with abreast.Run() as run, tempfile.TemporaryDirectory() as own_folder:
    for workload in sys.argv[1:] or ("transformer", "wide", "small"):
        on = observed(workload, of_all_workers(own_folder)[0])
        report(workload, take_turns({"without": unobserved(workload), "with": on}, 21), "without")
        parts = zip(PARTS, shares_of(on), strict=True)
        run.print(", ".join(f"{kind.__name__} {share:.2%}" for kind, share in parts), end="\n\n")
