"""Peak memory per worker, as proportional set size (Linux):  python benchmarks/memory.py

Each contender gets new processes, whose memory this one samples from outside.
"""

import argparse
import statistics
import threading

import contenders
import psutil
import torch
from workloads import WORKLOADS, build

import abreast

NAMES = ["no communication", "DDP", "DDP tuned", "DDP + ZeRO", "Abreast", "Abreast sharded", "Abreast torch"]


def work(workload, name, steps):
    """Memory after a tenth of the steps and after all, and the accelerator's peak, in MB."""
    run, held = abreast.Run(), []
    step = contenders.ALL[name](*build(workload, run.rank, run.device))
    for number in range(1, steps + 1):
        step()
        if number in (max(steps // 10, 3), steps):
            held.append(psutil.Process().memory_full_info().pss / 1e6)
    run.barrier()
    return held, torch.accelerator.max_memory_allocated() / 1e6 if run.device.type != "cpu" else 0


def peak_memory(function, *arguments, num_workers=2):
    """The mean peak in MB of new workers that run the function, and worker 0's result."""
    peaks, done = {}, threading.Event()

    def sample():
        while not done.wait(0.02):
            for launcher in psutil.Process().children():
                try:
                    for worker in launcher.children():
                        peaks[worker.pid] = max(peaks.get(worker.pid, 0), worker.memory_full_info().pss / 1e6)
                except psutil.NoSuchProcess:
                    continue

    (sampler := threading.Thread(target=sample)).start()
    try:
        result = abreast.launch(function, arguments, num_workers=num_workers)[0]
    finally:
        done.set()
        sampler.join()
    return statistics.mean(sorted(peaks.values())[-num_workers:]), result


def measure(*arguments):
    peak, ((early, late), device) = peak_memory(work, *arguments)
    return f"{peak:.0f} | {device:.0f} | {late - early:+.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["wide", "transformer"])
    parser.add_argument("--contenders", nargs="+", choices=contenders.ALL, default=NAMES)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    for workload in args.workloads:
        print(f"| {workload} | peak MB | on the accelerator | growth MB |\n| --- | --- | --- | --- |")
        for name in args.contenders:
            print(f"| {name} | {measure(workload, name, args.steps)} |", flush=True)
        print()
