"""Step time across a slow link, as root:  python benchmarks/slow_link.py"""

import argparse
import functools
import os
import sys

import contenders
import link
import torch
from timing import clock, ratio, report, take_turns
from workloads import WORKLOADS, build

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", nargs="+", default=["1gbit", "100mbit"])
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["wide", "transformer"])
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--compile", action="store_true", help="only DDP and plain Abreast, with compiled models")
args = parser.parse_args()


def powersgd(model, loss_of, **options):
    return contenders.ours(model, loss_of, compression=abreast.PowerSGD(16, start_step=0, **options))


CONTENDERS = {
    "no communication": contenders.alone,  # the most that any compressor could gain
    "DDP": contenders.tuned_ddp,
    "DDP fp16": functools.partial(contenders.tuned_ddp, hook="fp16"),
    "DDP PowerSGD": functools.partial(contenders.tuned_ddp, hook="powersgd"),
    "Abreast": contenders.ours,
    **{f"Abreast {name}": functools.partial(contenders.ours, compression=name) for name in ("fp16", "int8")},
    "Abreast PowerSGD": powersgd,
    "Abreast PowerSGD batched": functools.partial(powersgd, batched=True),
}


def measure_compiled(run, workload):
    steps = {}
    for name in ("DDP", "Abreast"):
        model, loss_of = build(workload, run.rank, run.device)
        steps[name] = CONTENDERS[name](torch.compile(model), loss_of)
    times = take_turns(steps, args.rounds, seconds=1.2)
    report(f"compiled {workload} at {args.rates[0]}", times, "DDP")


def measure(run, workload):
    steps = {name: make(*build(workload, run.rank, run.device)) for name, make in CONTENDERS.items()}
    steps["DDP PowerSGD"]()  # it compresses from its third step
    times, sent = take_turns(steps, args.rounds, seconds=1.2, warm_up=1), {}
    for name, step in steps.items():
        clock()
        before = link.bytes_sent()
        step()
        clock()
        sent[name] = f"{(link.bytes_sent() - before) / 1e6:.2f}"
    against = lambda name: f"{ratio(times['DDP PowerSGD'], times[name]):.2f}"  # noqa: E731
    report(f"{workload} at {args.rates[0]}", times, "DDP", against_DDP_PowerSGD=against, MB_sent=sent.get)


if "RANK" in os.environ:
    for workload in args.workloads:
        (measure_compiled if args.compile else measure)(abreast.Run(), workload)
else:
    for rate in args.rates:
        link.run_across(rate, __file__, *sys.argv[1:], "--rates", rate)
