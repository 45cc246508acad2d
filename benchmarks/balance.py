"""What dealing by work gains: on texts of uneven length, beside a slow worker, and on paper.

abreast launch --cpu -n 2 benchmarks/balance.py texts
abreast launch --cpu -n 2 benchmarks/balance.py slow
python benchmarks/balance.py plan
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
import timeit
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from contenders import adamw, wrap_ddp
from timing import clock, leave_modes, local_clock, report, take_turns
from torch.utils.data import DataLoader

import abreast
import abreast.hf
from abreast.data import balance, dealing
from abreast.data.plan import Cut
from abreast.step.pace import Pace

BATCH, MICRO_BATCH, VOCABULARY, MAX_LENGTH, WIDTH = 32, 8, 2048, 1024, 256
UPDATES, WARM_UP = 6, 2  # that are timed, and that come before them


def log_normal_lengths(count, seed=0):
    return np.random.default_rng(seed).lognormal(4.4, 1.0, count).clip(8, MAX_LENGTH).astype(int).tolist()


def llama(layers=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": WIDTH // 64}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def padded(rows):
    """Padding comes last, so a causal model needs no mask for it."""
    ids = [torch.as_tensor(row["input_ids"]) for row in rows]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, ids, batch_first=True)
    return {"input_ids": pad(), "labels": pad(padding_value=-100)}


def ddp_update(model, optimizer, batches, after_forward=lambda: None):
    for batch in batches:
        with contextlib.nullcontext() if batch is batches[-1] else model.no_sync():
            loss = model(**batch).loss
            after_forward()
            (loss / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()


def our_update(run, model, optimizer, step, after_forward=lambda: None):
    for batch in step:
        loss = model(**batch).loss
        after_forward()
        run.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


def time_updates(update, steps):
    """Milliseconds for each update after the first ones."""
    for number, step in enumerate(steps):
        if number == WARM_UP:
            start = clock()
        update(step)
    return (clock() - start) / UPDATES * 1000


def own_rows(batch):
    return batch[dist.get_rank() :: dist.get_world_size()]


def in_micro_batches(collate, batch):
    rows = own_rows(batch)
    return [collate(rows[start : start + MICRO_BATCH]) for start in range(0, len(rows), MICRO_BATCH)]


def real_tokens_alone(batch):
    """Rows of the mean length: no padding, no imbalance, and less attention than the real ones need."""
    length = round(statistics.mean(len(row["input_ids"]) for row in batch))
    return in_micro_batches(padded, [{"input_ids": [1] * length}] * len(batch))


def with_ddp(cut, batches):
    model = wrap_ddp(llama(), gradient_as_bucket_view=True)
    return time_updates(functools.partial(ddp_update, model, adamw(model)), map(cut, batches))


def with_abreast(batches, max_tokens):
    rows, model = [row for batch in batches for row in batch], llama()
    with abreast.Run(transport="torch") as run:
        model, optimizer = run.prepare(model, adamw(model))
        lengths = [len(row["input_ids"]) for row in rows]
        loader = run.prepare_loader(DataLoader(rows, BATCH, collate_fn=padded), lengths=lengths)
        update = functools.partial(our_update, run, model, optimizer)
        return time_updates(update, loader.steps(max_tokens=max_tokens))


def with_trainer(rows, **ours):
    """The Trainer's own sampler makes the same global batches as the others get."""
    stamps = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            stamps.append(local_clock())

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=BATCH // MICRO_BATCH // dist.get_world_size(),
            train_sampling_strategy="batch_rebalance",
            num_train_epochs=1,
            learning_rate=1e-6,
            max_grad_norm=0,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
            use_cpu=not torch.accelerator.is_available(),
        )
        kind = abreast.hf.Trainer if ours else transformers.Trainer
        trainer = kind(llama(), arguments, padded, rows, callbacks=[Clock], **ours)
        if not ours:
            trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        if ours:
            trainer.run.close()
    return (stamps[-1] - stamps[WARM_UP - 1]) / UPDATES * 1000


def texts(args):
    generator = torch.Generator().manual_seed(0)
    lengths = log_normal_lengths(BATCH * (WARM_UP + UPDATES))
    rows = [{"input_ids": torch.randint(VOCABULARY, (n,), generator=generator).tolist()} for n in lengths]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(42)).split(BATCH)
    batches = [[rows[index] for index in indices] for indices in order]
    flattened, over_gloo = transformers.DataCollatorWithFlattening(), {"run_options": {"transport": "torch"}}
    contenders = {
        "DDP, padded": lambda: with_ddp(functools.partial(in_micro_batches, padded), batches),
        "DDP, padding-free": lambda: with_ddp(functools.partial(in_micro_batches, flattened), batches),
        "stock Trainer, batch_rebalance": lambda: with_trainer(rows),
        "our Trainer, batch_rebalance": lambda: with_trainer(rows, **over_gloo),
        "our Trainer, max_tokens": lambda: with_trainer(rows, max_tokens=args.max_tokens, **over_gloo),
        "Abreast, max_tokens": lambda: with_abreast(batches, args.max_tokens),
        "the real tokens alone": lambda: with_ddp(real_tokens_alone, batches),
    }
    names, times = list(contenders), {name: [] for name in contenders}
    for number in range(args.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            leave_modes()
            times[name].append(contenders[name]())
    for reference in ("DDP, padded", "stock Trainer, batch_rebalance", "the real tokens alone"):
        report("log-normal lengths", times, reference)


def slow(args):
    rows = [{"input_ids": ids} for ids in torch.randint(VOCABULARY, (24, 64), generator=torch.Generator())]

    def ddp(delay):
        model, own = wrap_ddp(llama(2), gradient_as_bucket_view=True), own_rows(rows)
        batches = [padded(own[start : start + 2]) for start in range(0, len(own), 2)]
        return functools.partial(ddp_update, model, adamw(model), batches, delay)

    def ours(delay, is_timed=True):
        run, model = abreast.Run(transport="torch"), llama(2)
        order = itertools.repeat(list(range(len(rows))))
        loader = DataLoader(rows, batch_sampler=list(itertools.islice(order, 10**4)), collate_fn=padded)
        model, optimizer, loader = run.prepare(model, adamw(model), loader)
        steps = iter(loader.steps(chunk_size=2))
        with contextlib.nullcontext() if is_timed else mock.patch.object(Pace, "begin_pass"):
            our_update(run, model, optimizer, next(steps), delay)
        return lambda: our_update(run, model, optimizer, next(steps), delay)

    model, batch = llama(2), padded(rows[:2])
    chunk_seconds = statistics.median(
        timeit.repeat(lambda: model(**batch).loss.backward(), number=1, repeat=31)
    )

    def half_speed():
        time.sleep(chunk_seconds * (dist.get_rank() == 1))

    contenders = {"DDP": ddp(half_speed), "Abreast": ours(half_speed)}
    report("one worker at half speed", take_turns(contenders, args.rounds, 2, warm_up=12), "DDP")
    contenders = {"not timed": ours(lambda: None, is_timed=False), "Abreast": ours(lambda: None)}
    report("none slow", take_turns(contenders, 3 * args.rounds, 1, warm_up=12), "not timed")


def plan(args):
    lengths, speeds = log_normal_lengths(4096), [1.0] * 512
    for name, cut in {"shares": Cut(), "max_tokens": Cut(None, True, args.max_tokens)}.items():
        cut = cut._replace(attention_span=8 * 4096)
        planning = lambda cut=cut: dealing.deal(4096, lengths, cut, speeds).share(lengths, 0, 1)  # noqa: E731
        seconds = statistics.median(timeit.repeat(planning, number=1, repeat=51))
        print(f"planning {name} of 4,096 samples for 512 workers: {seconds * 1000:.1f} ms")

    work = functools.partial(balance.work_of, attention_span=8 * 4096)
    print("\n| workers | DDP, padded | DDP, padding-free | lengths | max_tokens |\n" + "| --- " * 5 + "|")
    for workers in (2, 8, 64):
        slowest, ideal = np.zeros(4), 0.0
        for seed in range(50):
            lengths = log_normal_lengths(16 * workers, seed)
            works = np.array([work(length) for length in lengths]).reshape(workers, -1, MICRO_BATCH)
            slowest[:2] += MICRO_BATCH * works.max(2).sum(1).max(), works.sum((1, 2)).max()
            for column, cut in enumerate((Cut(), Cut(None, True, args.max_tokens)), 2):
                dealt = dealing.deal(
                    len(lengths), lengths, cut._replace(attention_span=8 * 4096), [1] * workers
                )
                slowest[column] += max(sum(dealt.works[number] for number in own) for own in dealt.owned)
            ideal += works.sum() / workers
        print(f"| {workers} | {' | '.join(f'{own / ideal:.2f}' for own in slowest)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["texts", "slow", "plan"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--max-tokens", type=int, default=MAX_LENGTH)
    arguments = parser.parse_args()
    with abreast.Run():  # which makes the process group
        torch.set_num_threads(1)
        {"texts": texts, "slow": slow, "plan": plan}[arguments.part](arguments)
