"""GRPO, Lightning and DPO beside the stock ones on tuned DDP, at the same global batch.

abreast launch --cpu -n 2 benchmarks/post_training.py grpo lightning
python benchmarks/post_training.py memory
"""

import argparse
import gc
import tempfile
import time

import torch
import transformers
from memory import peak_memory
from timing import report
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, TensorDataset

import abreast.hf
import abreast.lightning

VOCABULARY, WARM_UP = 4096, 2
QUIET = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 10**6, "optim": "adamw_torch_fused"}
ON_CPU = {"use_cpu": True, "bf16": False, "ddp_find_unused_parameters": False}


def llama_config(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    return transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)


def tokenizer():
    inner = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w1"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0", eos_token="w2")


def texts(*columns):
    import datasets

    words = torch.randint(3, VOCABULARY, (len(columns), 256, 16), generator=torch.Generator().manual_seed(0))
    rows = ([" ".join(f"w{word}" for word in row) + " " for row in column] for column in words.tolist())
    return datasets.Dataset.from_dict(dict(zip(columns, rows, strict=True)))


def trainer_of(base, run_options, make_arguments, **options):
    if run_options is None:
        trainer = base(args=make_arguments(), **options)
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    else:
        kind = type("Trainer", (abreast.hf.TrainerMixin, base), {})
        trainer = kind(args=make_arguments(), run_options=run_options, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def grpo(run_options, steps=3):
    """16 completions of 32 tokens for 4 prompts, from a Llama of 4 layers of 256."""
    import trl

    def reward(completion_ids, **_):
        return [sum(ids) / 1e5 for ids in completion_ids]

    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
    settings |= {"max_completion_length": 32, "max_steps": WARM_UP + steps, **QUIET, **ON_CPU}

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(
            trl.GRPOTrainer,
            run_options,
            lambda: trl.GRPOConfig(folder, **settings),
            model=transformers.LlamaForCausalLM(llama_config(256, 4)),
            reward_funcs=reward,
            train_dataset=texts("prompt"),
            processing_class=tokenizer(),
        )
        trainer.add_callback(Clock(ends := []))
        trainer.train()
    if run_options is not None:
        trainer.run.close()
    return (ends[-1] - ends[WARM_UP - 1]) / steps * 1000


class Clock(transformers.TrainerCallback):
    def __init__(self, ends):
        self.ends = ends

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def lightning(run_options, width, steps):
    """An MLP of 4 layers, which logs its loss, on 32 samples for each worker."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            layers = (own for _ in range(4) for own in (torch.nn.Linear(width, width), torch.nn.ReLU()))
            self.net = torch.nn.Sequential(*layers)

        def training_step(self, batch):
            starts.append(time.perf_counter())
            self.log("loss", loss := torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-6, fused=True)

    starts, count, size = [], 64 * (steps + 9), torch.distributed.get_world_size()
    data = TensorDataset(torch.randn(count, width), torch.zeros(count, dtype=torch.int64))
    if run_options is None:
        strategy, loader = pl.strategies.DDPStrategy(gradient_as_bucket_view=True), DataLoader(data, 32)
    else:
        strategy, loader = abreast.lightning.AbreastStrategy(**run_options), DataLoader(data, 32 * size)
    pl.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=strategy,
        max_steps=steps + 9,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), loader)
    return (starts[-1] - starts[8]) / steps * 1000


def dpo(source, run_options):
    import trl

    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 2, "max_steps": 3, **QUIET, **ON_CPU}
        data = texts("prompt", "chosen", "rejected")
        options = {"model": source, "train_dataset": data, "processing_class": tokenizer()}
        trainer_of(trl.DPOTrainer, run_options, lambda: trl.DPOConfig(folder, **settings), **options).train()


def compare_memory():
    with tempfile.TemporaryDirectory() as source:
        transformers.LlamaForCausalLM(llama_config(1024, 12)).save_pretrained(source)
        stock, ours = (peak_memory(dpo, source, own)[0] for own in (None, {"shard_parameters": True}))
    print(f"DPO, peak MB per worker: {stock:.0f} on DDP, {ours:.0f} sharded ({ours / stock:.2f} times)")


def compare(title, time_a_step, rounds):
    contenders = {"stock": None, "Abreast": {}, "Abreast torch": {"transport": "torch"}}
    names, times = list(contenders), {name: [] for name in contenders}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            torch.manual_seed(0)
            times[name].append(time_a_step(contenders[name]))
            gc.collect()
    report(title, times, "stock")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=["grpo", "lightning", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "memory" in args.measures:
        compare_memory()
        return
    abreast.Run().close()  # which makes the process group
    if "grpo" in args.measures:
        compare("GRPO", grpo, args.rounds)
    for width, steps in [(256, 100), (1024, 20)] if "lightning" in args.measures else []:
        compare(f"Lightning, width {width}", lambda own, w=width, s=steps: lightning(own, w, s), args.rounds)


if __name__ == "__main__":
    main()
