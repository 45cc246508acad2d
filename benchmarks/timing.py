"""Contenders take turns in short rounds, so that a noisy machine treats them alike."""

import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from abreast._torch import modes
from abreast.loss.watch.calls import Mode


def local_clock():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def clock():
    local_clock()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def loopback_bytes():
    """Of all workers on this machine, headers and acknowledgements included."""
    clock()
    rows = dict(line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return next(int(row.split()[8]) for name, row in rows.items() if name.strip() == "lo")


def leave_modes():
    """Spares the next contender the watch of an earlier one's run, which switches itself on again."""
    modes.switch_on(mode := Mode())  # which replaces it
    modes.switch_off(mode)


def take_turns(contenders, rounds, seconds=0.4, warm_up=3):
    """Milliseconds per call, for each contender and round. Every worker must call it."""
    counts = {}
    for name, function in contenders.items():
        for _ in range(warm_up):
            function()
        start = clock()
        function()
        count = [max(1, round(seconds / (clock() - start)))]
        if dist.is_initialized():
            dist.broadcast_object_list(count)
        counts[name] = count[0]
    names, times = list(contenders), {name: [] for name in contenders}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            leave_modes()
            if counts[name] > 1:
                contenders[name]()  # brings its data back into the cache
            start = clock()
            for _ in range(counts[name]):
                contenders[name]()
            times[name].append((clock() - start) / counts[name] * 1000)
    return times


def ratio(first, second):
    """The median, over rounds, of one contender's time over another's."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def fastest(times, names):
    """By ratios within rounds, as everything else: a median time may come from a luckier round."""
    typical = [statistics.mean(own) for own in zip(*times.values(), strict=True)]
    return min(names, key=lambda name: ratio(times[name], typical))


def report(title, times, reference, **columns):
    """A Markdown table. Further columns are functions of the contender's name."""
    if dist.is_initialized() and dist.get_rank():
        return
    header = [title, "ms", f"speed against {reference}", *(name.replace("_", " ") for name in columns)]
    rows = [header, ["---"] * len(header)]
    for name, own in times.items():
        extras = [column(name) for column in columns.values()]
        rows.append([name, f"{statistics.median(own):.3f}", f"{ratio(times[reference], own):.3f}", *extras])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), end="\n\n", flush=True)
