"""On any number of workers, the Trainer and its subclasses give what the stock ones give in one process."""

import functools
import importlib
import multiprocessing
import os
import random
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import abreast.hf
from tests.oracles import trainers
from tests.oracles.plain import assert_close, everyone, rank
from tests.oracles.trainers import (
    Stream,
    assert_same,
    bert,
    build,
    causal,
    dpo,
    encoder,
    in_one_process,
    lora,
    masked,
    orpo,
    seq2seq,
    sft,
    streamed,
    train,
)
from tests.support.pool import call, on

slow = pytest.mark.slow
# All but the first compute their loss, or more, in float32.
TOLERANCES = {bert: 1e-9, causal: 1e-5, seq2seq: 1e-5, sft: 1e-5, lora: 1e-5, dpo: 1e-5, encoder: 1e-5}


def same_as_stock(script, folder, workers=3, run_options=None, tolerance=None, **options):
    expected = in_one_process(train, script, folder / "stock", ours=False, **options)
    options["given"] = options.get("given", {}) | {"run_options": run_options}
    actual = call(workers, functools.partial(train, script, folder / "ours", **options))
    assert_same(actual, expected, tolerance or TOLERANCES.get(script, 1e-9))
    return expected


@pytest.mark.sampled
@pytest.mark.parametrize("workers", [pytest.param(1, marks=slow), pytest.param(2, marks=slow), 3])
@pytest.mark.parametrize(
    "script", [each if each in (bert, causal) else pytest.param(each, marks=slow) for each in TOLERANCES]
)
def test_weights_logs_and_metrics(tmp_path, script, workers):
    _, log = same_as_stock(script, tmp_path, workers)
    assert log[-1]["step"] == 8 and any("eval_loss" in entry for entry in log)


@slow
@pytest.mark.parametrize(
    ("script", "workers", "run_options"),
    [
        (bert, 3, {"shard_optimizer": True}),
        *((each, 3, {"shard_parameters": True}) for each in TOLERANCES),
        (causal, 4, {"tensor_parallel": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_sharded(tmp_path, script, workers, run_options):
    same_as_stock(script, tmp_path, workers, run_options)


@slow
def test_label_smoothing_shifts_the_labels_of_a_sharded_causal_model(tmp_path):
    same_as_stock(causal, tmp_path, 3, {"shard_parameters": True}, label_smoothing_factor=0.1)


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"train_sampling_strategy": "group_by_length", "eval_strategy": "steps", "eval_steps": 3},
        {"dataloader_drop_last": True, "max_steps": 7, "data_seed": 5, "max_grad_norm": 0},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "eval_on_start": True},
        {"activation_checkpointing": True, "label_smoothing_factor": 0.1, "weight_decay": 0.1},
        {
            "accelerator_config": {"use_seedable_sampler": False},
            "include_num_input_tokens_seen": "non_padding",
        },
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_arguments(tmp_path, settings):
    same_as_stock(
        bert, tmp_path, tolerance=1e-6 if "label_smoothing_factor" in settings else None, **settings
    )


@slow
def test_bf16(tmp_path):
    def script():
        base, arguments, options = bert()
        return base, arguments, options | {"model": options["model"].float()}

    expected = in_one_process(train, script, tmp_path, ours=False, bf16=True)
    exact = in_one_process(train, script, tmp_path, ours=False)
    for weights, _ in call(2, functools.partial(train, script, tmp_path, bf16=True)):
        assert_close(weights, expected[0], 2e-3)
        assert max((weights[name] - exact[0][name]).abs().max() for name in weights) > 1e-5


@slow
def test_streams(tmp_path):
    same_as_stock(streamed, tmp_path, max_steps=9)


def predictions(script, folder, **options):
    trainer = build(script, folder, **options)
    result = trainer.predict(trainer.eval_dataset)
    return result.predictions, result.label_ids, result.metrics["test_loss"]


@pytest.mark.parametrize("script", [bert, causal, pytest.param(seq2seq, marks=slow)])
def test_predict_before_training(tmp_path, script):
    expected = in_one_process(predictions, script, tmp_path, ours=False)
    assert_close(call(3, predictions, script, tmp_path), [expected] * 3, TOLERANCES[script])


@slow
def test_metrics_get_each_batch_as_in_one_process(tmp_path):
    def batches(ours):
        seen = []

        def note(result, compute_result):
            seen.append([result.predictions, result.inputs["input_ids"], result.losses, compute_result])
            return {}

        settings = {"batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"]}
        build(bert, tmp_path, ours=ours, given={"compute_metrics": note}, **settings).evaluate()
        return seen

    assert_close(call(3, batches, True), [in_one_process(batches, False)] * 3)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(22, 4), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 2))

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids[:, :2])
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@slow
def test_plain_module_with_batch_norm(tmp_path):
    def script():
        base, arguments, options = bert()
        collate = transformers.DataCollatorWithPadding(trainers.tokenizer(), return_tensors="pt")
        given = {"model": Normed(), "data_collator": lambda rows: {k: collate(rows)[k] for k in rows[0]}}
        return base, arguments, options | given

    same_as_stock(script, tmp_path)


class Custom:
    """Overrides, as users write them. They stand before the mixin."""

    num_rows = 0

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 3, shuffle=True, collate_fn=self.data_collator)

    def training_step(self, model, inputs, num_items_in_batch=None):
        rows = torch.tensor(len(inputs["labels"]), device=self.args.device)
        self.num_rows += self.accelerator.gather(rows).sum().item()
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss * self.accelerator.num_processes + outputs.logits.std()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args):
        super().log(logs | {"rows": self.num_rows}, *args)


@slow
def test_subclass_with_its_own_loader_loss_and_gather(tmp_path):
    _, log = same_as_stock(bert, tmp_path, subclass=Custom)
    assert log[-1]["rows"] == 74


@slow
def test_callbacks_hear_what_they_would_in_one_process(tmp_path):
    def events(ours):
        heard = []

        def listener(name):
            return lambda self, args, state, control, **_: heard.append(
                (name, state.global_step, state.epoch)
            )

        names = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]
        callback = type("Listener", (transformers.TrainerCallback,), {name: listener(name) for name in names})
        train(bert, tmp_path, ours=ours, given={"callbacks": [callback]})
        return heard

    assert call(3, events, True) == [in_one_process(events, False)] * 3


@slow
@pytest.mark.parametrize("asking", [0, 2])
def test_what_a_callback_asks_for_on_one_worker_all_do(tmp_path, asking):
    class Asks(transformers.TrainerCallback):
        def ask(self, args, state, control, step, request):
            if state.global_step == step and args.process_index == asking % args.world_size:
                setattr(control, request, True)

        def on_step_end(self, args, state, control, **_):
            self.ask(args, state, control, 2, "should_log")

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                self.ask(args, state, control, 2, "should_evaluate")

        def on_evaluate(self, args, state, control, **_):
            self.ask(args, state, control, 2, "should_save")

        def on_save(self, args, state, control, **_):
            self.ask(args, state, control, 2, "should_training_stop")

    _, log = same_as_stock(bert, tmp_path, given={"callbacks": [Asks]})
    assert log[-1]["step"] == 2 and (tmp_path / "ours/checkpoint-2").exists()


@slow
@on(3)
def test_an_epoch_cannot_end_in_the_middle_of_an_update(tmp_path):
    class Stops(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    with pytest.raises(abreast.AbreastError, match="in the middle of an update"):
        train(bert, tmp_path, given={"callbacks": [Stops]}, eval_strategy="no")


@slow
def test_a_callbacks_loaders_have_all_batches(tmp_path):
    class Reads(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, train_dataloader, eval_dataloader, **_):
            total = sum(model(**batch).logits.sum().item() for batch in eval_dataloader)
            rows = sum(len(batch["labels"]) for batch in train_dataloader)
            state.log_history.append({"total": total, "rows": rows})

    same_as_stock(bert, tmp_path, given={"callbacks": [Reads]})


@slow
@on(3)
def test_loader_workers_outlive_the_signal_that_asks_for_a_stop(tmp_path):
    trainer = build(
        bert, tmp_path, dataloader_num_workers=1, per_device_train_batch_size=2, eval_strategy="no"
    )

    class Preempted(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if trainer.run.should_stop:
                control.should_save = control.should_training_stop = True
            elif state.global_step == 1:
                ids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                subprocess.run(
                    f"kill -TERM {' '.join(map(str, ids))}", shell=True, check=True
                )  # as Slurm does
                time.sleep(1)

    trainer.add_callback(Preempted)
    step = trainer.train().global_step
    assert step < 4 and (tmp_path / f"checkpoint-{step}").exists()
    trainer.run.close()


@slow
def test_an_epoch_ends_at_a_length_that_is_too_short(tmp_path):
    """The sampler `no_duplicates` of sentence-transformers has such a length too."""

    class Estimated(Stream):
        def __len__(self):
            return 27

    same_as_stock(bert, tmp_path, given={"train_dataset": Estimated(trainers.rows(37, 1, lambda ids: 0))})


class Augmented(Dataset):
    def __init__(self, seed):
        self.rows = trainers.rows(37, 1, lambda ids: ids[0] % 2)
        self.python, self.torch = random.Random(seed), torch.Generator().manual_seed(seed)
        self.numpy, self.old_numpy = np.random.default_rng(seed), np.random.RandomState(seed)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        draws = [self.python.random(), self.numpy.random(), self.old_numpy.random()]
        draws.append(torch.rand((), generator=self.torch).item())
        return self.rows[index] | {"input_ids": [int(22 * draw) for draw in draws], "attention_mask": [1] * 4}


def augmented(seed):
    base, arguments, options = bert()
    return base, arguments, options | {"train_dataset": Augmented(seed)}


@slow
@pytest.mark.parametrize("script", [masked, augmented])
def test_generators_of_a_collator_or_data_set_do_not_depend_on_the_workers(tmp_path, script):
    expected, other = (in_one_process(train, functools.partial(script, seed), tmp_path) for seed in (5, 6))
    assert_same(call(3, train, functools.partial(script, 5), tmp_path), expected)
    assert expected[1][0]["loss"] != other[1][0]["loss"]


@slow
@on(3)
def test_samples_that_differ_among_the_workers_are_loud(tmp_path):
    class Columns(Dataset):
        def __init__(self, rows):
            self.encodings = transformers.BatchEncoding({"input_ids": [row["input_ids"] for row in rows]})
            self.cache = [None] * len(rows)

        def __len__(self):
            return len(self.cache)

        def __getitem__(self, index):
            self.cache[index] = {"input_ids": self.encodings["input_ids"][index], "labels": 0}
            return self.cache[index]

    rows = trainers.rows(37, 1, lambda ids: 0)
    same = Columns(rows)
    train(bert, tmp_path, given={"train_dataset": same, "eval_dataset": same})
    random.Random(rank()).shuffle(rows)
    with pytest.raises(abreast.AbreastError, match="different samples in list"):
        build(bert, tmp_path).evaluate(rows)
    with pytest.raises(abreast.AbreastError, match=r"different samples in Columns\.encodings\.input_ids"):
        train(bert, tmp_path, given={"train_dataset": Columns(rows)})


def subclass_of_sft():
    base, arguments, options = sft()

    class Mine(base):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options)

    return Mine, arguments, options


@slow
@pytest.mark.parametrize("script", [subclass_of_sft, orpo])
def test_what_other_trainers_of_trl_log(tmp_path, script):
    same_as_stock(script, tmp_path, tolerance=1e-5)


@slow
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (dpo, {"precompute_ref_log_probs": True}),
        (sft, {"packing": True, "packing_strategy": "wrapped", "max_length": 4}),
        (functools.partial(encoder, "CachedMultipleNegativesRankingLoss", mini_batch_size=2), {}),
        (encoder, {"batch_sampler": "no_duplicates"}),
    ],
    ids=["precomputed", "packed", "cached loss", "no duplicates"],
)
def test_options_of_other_libraries(tmp_path, script, settings):
    if script is dpo:  # it needs a file for its cache
        data = trainers.sentences(37, 1, "prompt", "chosen", "rejected")
        data.save_to_disk(tmp_path / "data")
        on_disk = type(data).load_from_disk(tmp_path / "data")
        settings = settings | {"given": {"train_dataset": on_disk, "eval_dataset": on_disk}}
        actual = call(3, functools.partial(train, script, tmp_path, **settings))
        for cache in (tmp_path / "data").glob("cache-*"):
            cache.unlink()
        assert_same(actual, in_one_process(train, script, tmp_path, ours=False, **settings), 1e-5)
    else:
        same_as_stock(script, tmp_path, tolerance=1e-5, **settings)


@slow
@on(3)
def test_default_global_batch_is_the_stock_trainers(tmp_path):
    trainer = build(bert, tmp_path, given={"global_batch_size": None}, gradient_accumulation_steps=2)
    assert trainer.train().global_step == 2 * 3 and trainer.global_batch_size == 18
    assert trainer.args.gradient_accumulation_steps == 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader, gather = trainer.get_eval_dataloader(), trainer.accelerator.gather_for_metrics
        assert sum(len(gather(batch["labels"])) for batch in loader) == 13
        assert sum(len(batch["labels"]) for batch in loader.whole()) == 13
        assert not caught
        labels = [batch["labels"] for batch in loader]
    assert "only this worker's batches" in str(caught[0].message)
    assert len(labels) == 2 and sum(everyone(len(labels[0]))) == 12


@slow
@on(3)
def test_idle_workers_are_warned_of(tmp_path):
    trainer = build(bert, tmp_path, per_device_train_batch_size=6, max_steps=1, eval_strategy="no")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert any(everyone(any("workers are idle" in str(each.message) for each in caught)))


@on(3)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"global_batch_size": 10}}, "10 is no multiple of per_device_train_batch_size=3"),
        ({"fsdp": True}, "cannot honour fsdp.*shard_parameters"),
        ({"auto_find_batch_size": True}, "cannot honour auto_find_batch_size"),
        ({"given": {"run_options": {"seed": 1}}}, "cannot have seed"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_arguments_that_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        build(bert, tmp_path, **options)


def test_classes_and_versions_that_are_refused_or_warned_of(tmp_path, monkeypatch):
    import trl

    with pytest.raises(TypeError, match="cannot run GKDTrainer"):
        type(
            "Ours", (abreast.hf.TrainerMixin, importlib.import_module("trl.experimental.gkd").GKDTrainer), {}
        )()
    with pytest.raises(TypeError, match="must come first"):
        type("Ours", (trl.SFTTrainer, abreast.hf.TrainerMixin), {})
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    args.deepspeed = "config.json"
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.28.0")
    with (
        pytest.warns(UserWarning, match="this is 5.28"),
        pytest.raises(ValueError, match="honour deepspeed"),
    ):
        abreast.hf.Trainer(nn.Linear(1, 1), args)


@on(3)
def test_data_and_steps_that_depend_on_the_worker_are_loud(tmp_path):
    rows = trainers.rows(37, 1, lambda ids: 0)
    with pytest.raises(abreast.AbreastError, match="read different batches"):
        train(bert, tmp_path, given={"train_dataset": Stream(rows[rank() :: 2])}, max_steps=3)

    class Split:
        def _get_train_sampler(self, dataset):
            return DistributedSampler(dataset)

    with pytest.raises(ValueError, match="already split by worker"):
        train(bert, tmp_path, subclass=Split)

    class Bare:
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**self._prepare_inputs(inputs)).loss.detach()

    with pytest.raises(abreast.AbreastError, match=r"without calling self\.accelerator\.backward"):
        train(bert, tmp_path, subclass=Bare)
