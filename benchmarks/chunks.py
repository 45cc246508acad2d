"""What chunks and equal bits cost, on the *transformer* workload.

abreast launch --cpu -n 2 benchmarks/chunks.py
python benchmarks/chunks.py --memory
"""

import argparse

import torch
import torch.nn.functional as F
from contenders import adamw
from memory import peak_memory
from timing import report, take_turns
from torch.utils.data import DataLoader
from workloads import Transformer

import abreast

ROWS, TOKENS = 2, 64  # of one micro-batch
NUM_SAMPLES = 16384  # fixed, so that the data takes the same memory for any batch
KINDS = ["micro-batches", "chunks", "bitwise"]


def make_step(kind, num_chunks, transport="auto"):
    """One update, with `num_chunks` micro-batches on each worker."""
    run = abreast.Run(bitwise=kind == "bitwise", transport=transport)
    torch.manual_seed(0)
    model, batch_size = Transformer(), ROWS * num_chunks * run.world_size
    loader = DataLoader(torch.randint(8192, (NUM_SAMPLES, TOKENS)), batch_size)
    model, optimizer, loader = run.prepare(model, adamw(model), loader)
    cut = {"micro_batch_size": ROWS} if kind == "micro-batches" else {"chunk_size": ROWS}
    steps = iter(loader.steps(**cut))

    def encode(tokens):
        return model(tokens).unflatten(0, (len(tokens), 2, -1)).mean(2)[..., :384].unbind(1)

    def contrast(first, second):
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=run.device))

    def step():
        torch.use_deterministic_algorithms(kind == "bitwise")  # the contenders share a process
        if kind == "backward_coupled":
            run.backward_coupled(next(steps), encode, contrast)
        elif kind == "gather(grad=True)":
            share = torch.cat(list(next(steps)))
            run.backward(contrast(*run.gather(encode(share), grad=True)))
        else:
            for tokens in next(steps):
                run.backward(F.cross_entropy(model(tokens), tokens.flatten()))
        optimizer.step()
        optimizer.zero_grad()

    return step


def three_steps(kind, num_chunks):
    step = make_step(kind, num_chunks)
    for _ in range(3):
        step()


def report_memory():
    print("| peak MB | 4 chunks a worker | 32 |\n| --- | --- | --- |")
    for kind in [*KINDS, "backward_coupled", "gather(grad=True)"]:
        peaks = [f"{peak_memory(three_steps, kind, num_chunks)[0]:.0f}" for num_chunks in (4, 32)]
        print(f"| {kind} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    if args.memory:
        report_memory()
    for transport in () if args.memory else ("auto", "torch"):
        contenders = {kind: make_step(kind, 4, transport) for kind in KINDS}
        report(f"transport={transport}", take_turns(contenders, args.rounds), KINDS[0])
