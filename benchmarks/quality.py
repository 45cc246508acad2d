"""What compression costs in validation loss, on the example GPT.

abreast launch --cpu -n 2 benchmarks/quality.py            # the loss after 600 steps, by seed
python benchmarks/quality.py --rate 100mbit --json curves.json   # as root: the time to DDP's loss
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import contenders
import link
import torch
from torch.utils.data import DataLoader

import abreast

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_gpt as gpt

STEPS, START = 600, 10
OURS = {
    "none": lambda: None,
    **{name: lambda name=name: name for name in ("fp16", "bf16", "int8")},
    **{f"PowerSGD({r})": lambda r=r: abreast.PowerSGD(r, start_step=START) for r in (4, 16)},
    "PowerSGD(16, bf16)": lambda: abreast.PowerSGD(16, start_step=START, dtype="bf16"),
    "PowerSGD(16, batched)": lambda: abreast.PowerSGD(16, start_step=START, batched=True),
}
DDP = {"DDP": None, "DDP fp16": "fp16", "DDP PowerSGD(16)": "powersgd"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--contenders", nargs="+", choices=[*OURS, *DDP])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--rate", help="of a shaped link, such as 100mbit")
parser.add_argument("--json", help="write the curves here, for plot.py")
args = parser.parse_args()


def train(name, seed, every, target=None):
    """(step, seconds, validation loss) points, and the compression ratio. Validating takes no time.

    With a target, training goes on at the final learning rate until it is reached, within reason.
    """
    run = abreast.Run(seed=seed, compression=OURS[name]() if name in OURS else None)
    torch.manual_seed(seed)
    windows, held_out = gpt.read_windows()
    model = wrapped = gpt.GPT()
    optimizer, scheduler = gpt.make_optimizer(model, STEPS)
    loader, validation = run.prepare(
        DataLoader(windows, gpt.BATCH_SIZE, True, drop_last=True), DataLoader(held_out, 128)
    )
    if name in OURS:
        run.prepare(model, optimizer)
    else:
        wrapped = contenders.wrap_ddp(model, DDP[name], start_step=START, gradient_as_bucket_view=True)
    points, seconds, start = [], 0.0, time.perf_counter()
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        gpt.loss_of(wrapped, batch).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % (every if target is None or step < STEPS - 50 else 10) == 0:
            seconds += time.perf_counter() - start
            points.append((step, seconds, gpt.validate(run, model, validation)))
            if step >= STEPS if target is None else points[-1][2] <= target or step >= 1.5 * STEPS:
                return points, run.stats()["compression_ratio"]
            start = time.perf_counter()


def by_seed(run):
    run.print("| compression | fewer bytes | loss by seed | against the first |\n| --- | --- | --- | --- |")
    means = []
    for name in args.contenders or ["none", "fp16", "bf16", "int8", "PowerSGD(16)", "DDP PowerSGD(16)"]:
        results = [train(name, seed, STEPS) for seed in range(args.seeds)]
        losses = [points[-1][2] for points, _ in results]
        means.append(statistics.mean(losses))
        fewer = f"{results[0][1]:.2f}" if name in OURS else ""
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        run.print(f"| {name} | {fewer} | {listed} | {means[-1] / means[0] - 1:+.2%} |")


def by_time(run):
    curves = {"DDP": train("DDP", 0, 50)[0]}
    _, baseline, target = curves["DDP"][-1]
    run.print(f"| to a loss of {target:.4f} | steps | seconds | sooner |\n| --- | --- | --- | --- |")
    for name in ["DDP", *(args.contenders or ["int8", "PowerSGD(16, bf16)"])]:
        curves[name] = curves.get(name) or train(name, 0, 50, target)[0]
        step, seconds, loss = curves[name][-1]
        sooner = f"{baseline / seconds:.2f}" if loss <= target else "never"
        run.print(f"| {name} | {step} | {seconds:.0f} | {sooner} |")
    if args.json and run.is_main:
        Path(args.json).write_text(json.dumps(curves))


if args.rate and "RANK" not in os.environ:
    link.run_across(args.rate, *sys.argv)
else:
    (by_time if args.rate else by_seed)(abreast.Run())
