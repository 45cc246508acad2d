"""Small Trainer scripts, which run on the stock Trainer and on ours."""

import random
import tempfile

import datasets
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import IterableDataset

import abreast.hf
from tests.oracles.layouts import causal_model, whole
from tests.oracles.plain import assert_close, device, seeded

WORDS = ["[PAD]", "[UNK]", "[EOS]", *"abcdefghijklmnopqrs"]
MICRO_BATCH, GLOBAL_BATCH = 3, 12  # 37 samples end with an update of one sample
_TIMINGS = ("run/", "runtime", "per_second", "preparation_time", "step_time")


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]", eos_token="[EOS]", model_max_length=32
    )


def saved_model(folder, **settings):
    """The name of a Llama, for a trainer that loads its model itself."""
    causal_model("llama", **settings).save_pretrained(folder)
    return str(folder)


def rows(count, seed, labelled):
    generator = seeded(seed)
    ids = [torch.randint(3, 22, (3 + number % 5,), generator=generator).tolist() for number in range(count)]
    return [{"input_ids": own, "attention_mask": [1] * len(own), "labels": labelled(own)} for own in ids]


def sentences(count, seed, *columns):
    dice = random.Random(seed)
    return datasets.Dataset.from_dict(
        {
            column: [" ".join(dice.choices(WORDS[3:], k=dice.randint(2, 6))) + " " for _ in range(count)]
            for column in columns
        }
    )


def bert_config(dropout=0.0):
    return transformers.BertConfig(
        vocab_size=22,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=10,
        max_position_embeddings=32,
        initializer_range=0.2,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def bert(dropout=0.0):
    return (
        transformers.Trainer,
        transformers.TrainingArguments,
        {
            "model": transformers.BertForSequenceClassification(bert_config(dropout)),
            "train_dataset": rows(37, 1, lambda ids: ids[0] % 2),
            "eval_dataset": rows(13, 2, lambda ids: ids[0] % 2),
            "processing_class": tokenizer(),
            "compute_metrics": accuracy,
        },
    )


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.rows[self.epoch :] + self.rows[: self.epoch])


def streamed(dropout=0.0):
    base, arguments, options = bert(dropout)
    return (
        base,
        arguments,
        options | {name: Stream(options[name]) for name in ("train_dataset", "eval_dataset")},
    )


def causal():
    return (
        transformers.Trainer,
        transformers.TrainingArguments,
        {
            "model": causal_model("llama"),
            "train_dataset": rows(37, 1, list),
            "eval_dataset": rows(13, 2, list),
            "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()),
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
            "compute_metrics": lambda result: {"sum": result.predictions.sum() + result.label_ids.sum()},
        },
    )


def seq2seq():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=22, eos_token_id=2, decoder_start_token_id=0, **sizes)

    def arguments(*args, **options):
        options |= {"predict_with_generate": True, "generation_max_length": 6}
        return transformers.Seq2SeqTrainingArguments(*args, **options)

    return (
        transformers.Seq2SeqTrainer,
        arguments,
        {
            "model": transformers.T5ForConditionalGeneration(config),
            "train_dataset": rows(37, 1, lambda ids: [*ids[::2], 2]),
            "eval_dataset": rows(13, 2, lambda ids: [*ids[::2], 2]),
            "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()),
            "compute_metrics": lambda result: {"sum": (result.predictions.T * range(13)).sum()},
        },
    )


def sft():
    import trl

    return (
        trl.SFTTrainer,
        trl.SFTConfig,
        {
            "model": causal_model("llama"),
            "train_dataset": sentences(37, 1, "text"),
            "eval_dataset": sentences(13, 2, "text"),
            "processing_class": tokenizer(),
        },
    )


def lora():
    import peft

    base, arguments, options = sft()
    return base, arguments, options | {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")}


def dpo():
    import trl

    return (
        trl.DPOTrainer,
        trl.DPOConfig,
        {
            "model": causal_model("llama"),
            "ref_model": causal_model("llama"),
            "train_dataset": sentences(37, 1, "prompt", "chosen", "rejected"),
            "eval_dataset": sentences(13, 2, "prompt", "chosen", "rejected"),
            "processing_class": tokenizer(),
        },
    )


def orpo():
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    return ORPOTrainer, ORPOConfig, {name: own for name, own in dpo()[2].items() if name != "ref_model"}


def masked(seed):
    words = tokenizer()
    words.mask_token = "[UNK]"
    return (
        transformers.Trainer,
        transformers.TrainingArguments,
        {
            "model": transformers.BertForMaskedLM(bert_config()),
            "train_dataset": [{"input_ids": row["input_ids"]} for row in rows(37, 1, list)],
            "eval_dataset": [{"input_ids": row["input_ids"]} for row in rows(13, 2, list)],
            "data_collator": transformers.DataCollatorForLanguageModeling(
                words, mlm_probability=0.6, seed=seed
            ),
        },
    )


def encoder(loss="MultipleNegativesRankingLoss", **loss_options):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    with tempfile.TemporaryDirectory() as folder:
        bert_config().to_json_file(f"{folder}/config.json")  # save_pretrained would write on worker 0 alone
        save_file(transformers.BertModel(bert_config()).state_dict(), f"{folder}/model.safetensors")
        tokenizer().save_pretrained(folder)
        model = st.SentenceTransformer(folder, device="cpu").double()
    model.model_card_data.generate_widget_examples = False
    return (
        st.SentenceTransformerTrainer,
        st.SentenceTransformerTrainingArguments,
        {
            "model": model,
            "train_dataset": sentences(37, 1, "anchor", "positive"),
            "eval_dataset": sentences(13, 2, "anchor", "positive"),
            "loss": getattr(losses, loss)(model, **loss_options),
        },
    )


def build(script, folder, *, ours=True, subclass=None, given=None, **settings):
    """The trainer of a script. `given` goes to the trainer, and `settings` to its arguments."""
    torch.manual_seed(0)
    base, arguments, options = script()
    base = type("Stock", (subclass, base), {}) if subclass and not ours else base
    if ours:
        base = type("Ours", (*[subclass] * bool(subclass), abreast.hf.TrainerMixin, base), {})
        options["global_batch_size"] = GLOBAL_BATCH
    usual = {
        "per_device_train_batch_size": MICRO_BATCH,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 1 if ours else GLOBAL_BATCH // MICRO_BATCH,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # or Adam would blow up gradients that are nothing but rounding
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "all",
        "use_cpu": not ours or device().type == "cpu",
        "bf16": False,
        "disable_tqdm": True,
        "ddp_timeout": 60,
    }
    return base(args=arguments(str(folder), **usual | settings), **options | (given or {}))


def outcome(trainer):
    """Its weights, and its log without the timings."""
    log = [
        {name: value for name, value in entry.items() if not any(word in name for word in _TIMINGS)}
        for entry in trainer.state.log_history
    ]
    return {name: tensor.cpu() for name, tensor in whole(trainer.model).items()}, log


def train(script, folder, resume=None, **options):
    trainer = build(script, folder, **options)
    trainer.train(resume_from_checkpoint=resume)
    result = outcome(trainer)
    if isinstance(trainer, abreast.hf.TrainerMixin):
        trainer.run.close()
    return result


def in_one_process(function, *args, **options):
    """In the tests' own process, which no launcher has started."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    try:
        return function(*args, **options)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


def assert_same(everyone, expected, tolerance=1e-9):
    """The Trainer sums its logged losses in float32."""
    for weights, log in everyone:
        assert_close(weights, expected[0], tolerance)
        assert [entry.keys() for entry in log] == [entry.keys() for entry in expected[1]]
        torch.testing.assert_close(log, expected[1], atol=max(tolerance, 1e-6), rtol=1e-6, check_dtype=False)


def assert_continued(everyone, expected, tolerance=1e-9):
    """The last entry of a log sums up one call of `train`."""
    cut = [(weights, log[:-1]) for weights, log in [expected, *everyone]]
    assert_same(cut[1:], cut[0], tolerance)
