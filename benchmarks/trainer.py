"""The Trainer's step beside the stock Trainer's on DDP:  abreast launch -n 2 benchmarks/trainer.py"""

import argparse
import gc
import tempfile

import torch
import transformers
from timing import local_clock, report

import abreast.hf

WARM_UP = 3


def bert(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    config = transformers.BertConfig(vocab_size=4096, num_hidden_layers=layers, **sizes)
    return transformers.BertForSequenceClassification(config)


def llama(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


# name: (the model, its width and layers, the micro-batch's rows and length, accumulation, timed steps)
WORKLOADS = {
    "tiny BERT": (bert, 64, 2, 4, 16, 1, 40),
    "BERT": (bert, 256, 4, 8, 64, 1, 6),
    "Llama": (llama, 384, 4, 2, 64, 1, 6),
    "Llama, 4 micro-batches": (llama, 384, 4, 2, 64, 4, 3),
    "large Llama": (llama, 1024, 12, 4, 1024, 1, 10),
}
CONTENDERS = {
    "stock Trainer": None,
    "Abreast": {},
    "Abreast sharded": {"shard_optimizer": True},
    "Abreast torch": {"transport": "torch"},
}


def time_a_step(workload, run_options, folder):
    kind, width, layers, rows, length, accumulation, steps = WORKLOADS[workload]
    torch.manual_seed(0)
    data = [
        {"input_ids": ids, "labels": ids if kind is llama else ids[0] % 2}
        for ids in torch.randint(4096, (4096, length))
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulation,
        max_steps=WARM_UP + steps + 1,
        optim="adamw_torch_fused",
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    model, forwards = kind(width, layers), []
    model.register_forward_pre_hook(
        lambda *_: forwards.append(local_clock())
    )  # a callback would cost a message
    options = {"model": model, "args": arguments, "train_dataset": data}
    if run_options is None:
        trainer = transformers.Trainer(**options)
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    else:
        trainer = abreast.hf.Trainer(**options, run_options=run_options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    if run_options is not None:
        trainer.run.close()
    starts = forwards[::accumulation]
    return (starts[-1] - starts[WARM_UP]) / steps * 1000


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:-1])
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()

names = list(CONTENDERS)
for workload in args.workloads:
    times = {name: [] for name in names}
    for number in range(args.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            with tempfile.TemporaryDirectory() as folder:
                times[name].append(time_a_step(workload, CONTENDERS[name], folder))
            gc.collect()
    report(workload, times, "stock Trainer")
