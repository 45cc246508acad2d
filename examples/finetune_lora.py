"""Fine-tune a chat model with LoRA and TRL's SFTTrainer.

abreast launch -n 2 examples/finetune_lora.py --output adapter

Kill it and start it again, on any number of workers: it continues, and ends at the same adapter.
Needs `pip install ".[hf]" trl peft`, and downloads the model from huggingface.co.
"""

import argparse
import json
from http import HTTPStatus
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import abreast.hf


class Trainer(abreast.hf.TrainerMixin, SFTTrainer):
    pass


def parse(text, line):
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        raise ValueError(f"line {line} is not JSON ({error.msg}); give one object on each line") from None


def read_examples(path):
    """Read JSON Lines, or one list. `Dataset.from_json` would make timestamps of texts that are dates."""
    text = Path(path).read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        rows = parse(text, 1)
    else:
        rows = [parse(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it must hold JSON objects, one on each line")
    fields = dict.fromkeys(field for row in rows for field in row)
    columns = {field: [row.get(field) for row in rows] for field in fields}
    for field in ("text", "messages", "prompt", "completion"):
        if None in columns.get(field, []):
            raise ValueError(f"example {columns[field].index(None) + 1} has no {field}; give it one")
    return Dataset.from_dict(columns)


def http_codes():
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What does HTTP status {status.value} mean?"}],
                "completion": [{"role": "assistant", "content": f"It means {status.phrase}."}],
            }
            for status in HTTPStatus
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument(
        "--data", help="JSON Lines in UTF-8, with the fields that TRL reads; default: HTTP codes"
    )
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--max-tokens", type=int, default=1024, help="in a micro-batch; longer examples are cut"
    )
    parser.add_argument("--shard", action="store_true", help="let each worker hold only a part of the model")
    parser.add_argument("--output", default="adapter", help="a folder for the adapter and its checkpoints")
    args = parser.parse_args()

    try:
        data = read_examples(args.data) if args.data else http_codes()
    except UnicodeError as error:
        parser.error(f"cannot read {args.data} ({error}); save it as UTF-8")
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"cannot read {args.data}: {error}")

    config = SFTConfig(
        args.output,
        per_device_train_batch_size=2,
        max_length=args.max_tokens,
        learning_rate=1e-3,
        max_steps=args.steps,
        logging_steps=1,
        save_steps=4,
        save_total_limit=2,
        bf16=torch.cuda.is_available(),
    )
    set_seed(config.seed)  # the adapter's first weights are drawn before the Trainer seeds torch
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        args=config,
        train_dataset=data,
        peft_config=LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"),
        global_batch_size=12,
        max_tokens=args.max_tokens,
        run_options={"shard_parameters": args.shard},
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    trainer.save_model()  # for peft.AutoPeftModelForCausalLM.from_pretrained


if __name__ == "__main__":
    main()
