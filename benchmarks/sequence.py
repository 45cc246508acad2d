"""A small Llama on long sequences.

abreast launch --cpu -n 2 benchmarks/sequence.py    length 8,192, whole on one worker and split over two
python benchmarks/sequence.py --memory              the peak of one step at P = 2, in new processes (Linux)
"""

import argparse
import re
import time
from pathlib import Path

import contenders
import torch
from timing import report, take_turns
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM

import abreast

SIZES = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 1024, "num_hidden_layers": 2}
CASES = ["plain", "8 documents", "short documents", "window", "left padding", "scattered padding"]
WINDOW = 4096


def compare_with_one_worker():
    run = abreast.Run(sequence_parallel=2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ids = torch.randint(1024, (1, 8192), device=run.device)
    whole, split = (LlamaForCausalLM(LlamaConfig(**SIZES)) for _ in range(2))
    optimizers = [contenders.adamw(model.to(run.device)) for model in (whole, split)]
    run.prepare(split, optimizers[1])
    part, num_targets = run.split_sequence({"input_ids": ids, "labels": ids})
    losses = {
        "P = 1": lambda: whole(ids, labels=ids, use_cache=False).loss,
        "P = 2": lambda: split(**part).loss,
    }

    def activations(name):
        """MB that autograd keeps for backward, each storage counted once and weights left out."""
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            losses[name]()
        weights = {p.untyped_storage().data_ptr() for model in (whole, split) for p in model.parameters()}
        return f"{sum(size for address, size in saved.items() if address not in weights) / 1e6:.0f}"

    alone = contenders.loop(None, optimizers[0], torch.Tensor.backward, lambda _: losses["P = 1"]())
    steps = {
        "P = 1": alone if run.is_main else lambda: None,  # the other worker sleeps
        "P = 2": contenders.loop(
            None, optimizers[1], lambda loss: run.backward(loss, num_targets), lambda _: losses["P = 2"]()
        ),
    }
    report(
        "Llama, length 8,192",
        take_turns(steps, 5, warm_up=1),
        "P = 1",
        activations_MB={n: activations(n) for n in losses}.get,
    )


def make_batch(case, length):
    """One row. Documents have random lengths: an eighth of the row on average, or 64 tokens."""
    torch.manual_seed(0)
    ids, tokens = torch.randint(1024, (1, length)), torch.arange(length)[None]
    batch = {"input_ids": ids, "labels": ids}
    if "documents" in case:
        count = 8 if case == "8 documents" else length // 64
        begins = (torch.rand(count - 1, generator=torch.Generator().manual_seed(0)) * length).long()
        batch["position_ids"] = tokens - (tokens * torch.isin(tokens, begins)).cummax(1).values
    elif case == "left padding":
        batch["attention_mask"] = (tokens >= length // 4).long()
    elif case == "scattered padding":
        batch["attention_mask"] = (torch.rand(1, length) >= 0.25).long()
    return batch


def resident(field):
    """In MB: VmRSS is this process's resident memory now, and VmHWM the most that it has had."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def one_step(case, length):
    """A worker's peak memory, its peak above the memory before the step, and the step's seconds."""
    run = abreast.Run(sequence_parallel=2)
    torch.set_num_threads(1)
    if case == "window":
        model = MistralForCausalLM(MistralConfig(sliding_window=WINDOW, **SIZES))
    else:
        model = LlamaForCausalLM(LlamaConfig(**SIZES))
    model, optimizer = run.prepare(model, contenders.adamw(model))

    def step(batch):
        part, num_targets = run.split_sequence(batch)
        run.backward(model(**part).loss, num_targets)
        optimizer.step()
        optimizer.zero_grad()

    step(make_batch(case, 64))  # makes the optimizer's state and the buckets
    before, start = resident("VmRSS"), time.perf_counter()
    step(make_batch(case, length))
    return resident("VmHWM"), resident("VmHWM") - before, time.perf_counter() - start


def measure_memory(cases, lengths):
    """Each figure is the larger of the two workers', and each ratio is to the first length."""
    print("| Case | length | peak MB | ratio | above the start, MB | ratio | seconds |")
    print("| --- " * 7 + "|")
    for case in cases:
        first = None
        for length in lengths:
            results = abreast.launch(one_step, (case, length), num_workers=2, options=["--cpu"])
            peak, above, seconds = (max(figures) for figures in zip(*results, strict=True))
            first = first or (peak, above)
            memory = f"{peak:.0f} | {peak / first[0]:.2f} | {above:.0f} | {above / first[1]:.2f}"
            print(f"| {case} | {length:,} | {memory} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192, 32768])
    args = parser.parse_args()
    if args.memory:
        measure_memory(args.cases, args.lengths)
    else:
        compare_with_one_worker()
