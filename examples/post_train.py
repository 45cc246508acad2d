"""Take a chat model through SFT, DPO and GRPO, each stage starting from the one before.

abreast launch -n 2 examples/post_train.py --output tuned

Kill it and start it again, on any number of workers: it continues, and ends at the same weights.
Needs `pip install ".[hf]" trl peft`, and downloads the model from huggingface.co.
"""

import argparse
import os
from pathlib import Path

import torch
import trl
from finetune_lora import read_examples
from peft import LoraConfig
from transformers import set_seed

from abreast.hf import TrainerMixin

FIELDS = ("question", "answer", "wrong")


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    pass


class GRPOTrainer(TrainerMixin, trl.GRPOTrainer):
    pass


def said(role, text):
    return [{"role": role, "content": text}]


def for_sft(row):
    return {"prompt": said("user", row["question"]), "completion": said("assistant", row["answer"])}


def for_dpo(row):
    replies = {"chosen": said("assistant", row["answer"]), "rejected": said("assistant", row["wrong"])}
    return {"prompt": said("user", row["question"]), **replies}


def for_grpo(row):
    return {"prompt": said("user", row["question"]), "expected": row["answer"]}


def right_and_short(completions, expected, **_):
    """The reward: 1 for the right answer, less a little for each character."""
    texts = [completion[0]["content"].lower() for completion in completions]
    return [(answer.lower() in text) - len(text) / 100 for text, answer in zip(texts, expected, strict=True)]


def run_stage(name, kind, config, source, data, args, settings=(), **options):
    """Train one stage, or finish it, and return the folder of its whole weights."""
    folder = os.path.join(args.output, name)
    arguments = config(
        f"{folder}-checkpoints",
        per_device_train_batch_size=4,
        max_steps=args.steps,
        logging_steps=1,
        save_steps=2,
        save_total_limit=1,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.accelerator.is_available(),
        **dict(settings),
    )
    set_seed(arguments.seed)  # an adapter's first weights are drawn before the Trainer seeds torch
    trainer = kind(
        model=source,
        args=arguments,
        train_dataset=data,
        global_batch_size=8,
        run_options={"shard_parameters": True},
        **options,
    )
    trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
    trainer.run.export(trainer.model, folder, merge="peft_config" in options)
    with trainer.run.main_first():
        if trainer.run.is_main:
            trainer.processing_class.save_pretrained(folder)
    trainer.run.close()
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument(
        "--data",
        default=Path(__file__).with_name("status_codes.jsonl"),
        help=f"JSON Lines in UTF-8, with the texts {', '.join(FIELDS)}",
    )
    parser.add_argument("--steps", type=int, default=4, help="of each stage")
    parser.add_argument("--output", default="tuned", help="a folder for the stages' models and checkpoints")
    args = parser.parse_args()

    try:
        rows = read_examples(args.data)
    except UnicodeError as error:
        parser.error(f"cannot read {args.data} ({error}); save it as UTF-8")
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"cannot read {args.data}: {error}")
    for number, row in enumerate(rows, 1):
        for field in FIELDS:
            if not isinstance(row.get(field), str):
                parser.error(f"example {number} of {args.data} has no text as its {field}; give it one")
    sft, dpo, grpo = (
        rows.map(form, remove_columns=rows.column_names) for form in (for_sft, for_dpo, for_grpo)
    )

    def lora():
        return LoraConfig(r=8, task_type="CAUSAL_LM")

    model = run_stage(
        "sft", SFTTrainer, trl.SFTConfig, args.model, sft, args, {"learning_rate": 2e-3}, peft_config=lora()
    )
    model = run_stage("dpo", DPOTrainer, trl.DPOConfig, model, dpo, args, {"learning_rate": 1e-6})
    sampling = {"learning_rate": 1e-3, "num_generations": 4, "max_completion_length": 12, "beta": 0.02}
    run_stage(
        "grpo",
        GRPOTrainer,
        trl.GRPOConfig,
        model,
        grpo,
        args,
        sampling,
        peft_config=lora(),
        reward_funcs=right_and_short,
    )


if __name__ == "__main__":
    main()
