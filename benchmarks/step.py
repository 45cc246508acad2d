"""Step time beside the peers, on CPUs or accelerators:  abreast launch -n 2 benchmarks/step.py"""

import argparse
import gc
import json
import statistics
from pathlib import Path

import contenders
import torch
from timing import fastest, ratio, report, take_turns
from workloads import WORKLOADS, build

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
parser.add_argument("--contenders", nargs="+", choices=contenders.ALL, default=list(contenders.ALL))
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=0.2, help="for each contender in each round")
parser.add_argument("--compile", action="store_true", help="compile every contender's model")
parser.add_argument("--json", type=Path, help="write the median times here, for plot.py")
args = parser.parse_args()

run, medians = abreast.Run(), {}
for workload in args.workloads:
    steps = {}
    for name in args.contenders:
        model, loss_of = build(workload, run.rank, run.device)
        if args.compile:
            model = torch.compile(model)
        steps[name] = contenders.ALL[name](model, loss_of)
    torch.set_num_threads(1)
    times = take_turns(steps, args.rounds, args.seconds)
    peer = fastest(times, [name for name in times if name in contenders.PEERS] or list(times))
    columns = {}
    if floor := times.get("no communication"):
        over_floor = {name: f"{ratio(own, floor):.2f}" for name, own in times.items()}
        columns["time_over_no_communication"] = over_floor.get
    report(workload, times, peer, **columns)
    medians[workload] = {name: statistics.median(own) for name, own in times.items()}
    del steps, model
    gc.collect()
if args.json and run.is_main:
    args.json.write_text(json.dumps(medians))
