"""What watching a loss costs, beside the same loss with its weight given and the watch off.

abreast launch --cpu -n 2 benchmarks/losses.py
python benchmarks/losses.py --memory
"""

import argparse
import resource
import statistics

import torch
import torch.nn.functional as F
from contenders import adamw
from timing import report, take_turns
from workloads import WORKLOADS

import abreast


def entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def by_hand(logits, labels):
    mask = labels > 0
    return (F.cross_entropy(logits, labels, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


def make_step(workload, loss_of, is_watched):
    make_model, make_inputs, num_targets, num_classes = WORKLOADS[workload]
    torch.manual_seed(0)
    run, model = abreast.Run(), make_model()
    if not is_watched:
        run.integration.stop_watching()
    inputs = torch.cat([make_inputs() for _ in range(run.world_size)])
    labels = torch.randint(num_classes, (len(inputs), num_targets * run.world_size // len(inputs)))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), len(inputs))
    model, optimizer, loader = run.prepare(model, adamw(model), loader)
    ((x, y),) = list(loader)
    y = y.flatten()

    def step():
        run.backward(loss_of(model(x), y), None if is_watched else len(y))
        optimizer.step()
        optimizer.zero_grad()

    return step


def first_update(is_watched):
    """Return the process's peak memory in MB."""
    make_step("transformer", by_hand, is_watched)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if args.memory:
        peaks = [
            [statistics.mean(abreast.launch(first_update, (on,), num_workers=2)) for on in (False, True)]
            for _ in range(5)
        ]
        unwatched, watched = map(statistics.median, zip(*peaks, strict=True))
        print(f"peak MB in the first update: {watched:.0f} watched, {unwatched:.0f} unwatched")
    for loss_of in () if args.memory else (entropy, by_hand):
        steps = {name: make_step("small", loss_of, name == "watched") for name in ("unwatched", "watched")}
        times = take_turns(steps, args.rounds, seconds=0.2)
        report(loss_of.__name__, times, "unwatched")
        added = statistics.median(a - b for a, b in zip(times["watched"], times["unwatched"], strict=True))
        if torch.distributed.get_rank() == 0:
            print(f"watching adds {added:.2f} ms\n")
