"""Sharded references, models by name, merged adapters, long sequences, and steps of the script's own."""

import copy
import functools
import time
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers

import abreast
from abreast._util import shards
from tests.oracles.layouts import causal_model, whole
from tests.oracles.plain import assert_close
from tests.oracles.trainers import (
    assert_continued,
    assert_same,
    bert,
    build,
    causal,
    dpo,
    in_one_process,
    lora,
    outcome,
    saved_model,
    sft,
    train,
)
from tests.support.pool import call, on

slow = pytest.mark.slow
SHARDED = {"run_options": {"shard_parameters": True}}


def check_is_stock(size, script, folder, given, tolerance=1e-6, **options):
    expected = in_one_process(train, script, folder, ours=False, **options)
    assert_same(
        call(size, functools.partial(train, given=given, **options), script, folder), expected, tolerance
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
        pytest.param({"precompute_ref_log_probs": True}, marks=slow),
    ],
    ids=["following", "precomputed"],
)
@slow
def test_a_reference_is_sharded_with_the_policy(settings, tmp_path):
    def is_sharded():
        return all(map(shards.is_sharded, build(dpo, tmp_path, given=SHARDED).ref_model.parameters()))

    def on_disk():
        base, arguments, options = dpo()
        return (
            base,
            arguments,
            options
            | dict.fromkeys(["train_dataset", "eval_dataset"], datasets.load_from_disk(tmp_path / "data")),
        )

    dpo()[2]["train_dataset"].save_to_disk(tmp_path / "data")  # where TRL caches what it has precomputed
    assert all(call(3, is_sharded))
    check_is_stock(3, on_disk, tmp_path, SHARDED, **settings)


def adapted_embeddings():
    base, arguments, options = sft()
    return (
        base,
        arguments,
        options | {"peft_config": peft.LoraConfig(r=2, target_modules=["embed_tokens", "v_proj"])},
    )


@pytest.mark.parametrize(
    "script", [adapted_embeddings, *(pytest.param(own, marks=slow) for own in (lora, sft, dpo))]
)
@slow
def test_a_model_that_is_given_by_name_is_never_loaded_whole(script, tmp_path):
    def by_name():
        base, arguments, options = script()
        options.pop("ref_model", None)
        return base, arguments, options | {"model": source}

    def job():
        with mock.patch.object(transformers.LlamaForCausalLM, "from_pretrained", None):
            return train(by_name, tmp_path, given=SHARDED, **settings)

    source, settings = (
        in_one_process(saved_model, tmp_path / "source"),
        {"model_init_kwargs": {"dtype": torch.float64}},
    )
    assert_same(call(3, job), in_one_process(train, by_name, tmp_path, ours=False, **settings), 1e-6)


@slow
def test_an_empty_model_is_filled_once_the_trainer_has_it(tmp_path):
    def job():
        with abreast.empty_parameters():
            model = causal_model("llama")
        trainer = build(causal, tmp_path, given=SHARDED | {"model": model})
        trainer.run.load_weights(model, source)
        trainer.train()
        return outcome(trainer)

    source = in_one_process(saved_model, tmp_path / "source")
    assert_same(call(2, job), in_one_process(train, causal, tmp_path, ours=False), 1e-6)


def experts():
    base, arguments, options = sft()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    return base, arguments, options | {"model": causal_model("mixtral"), "peft_config": config}


@slow
def test_lora_on_the_parameters_of_sharded_experts(tmp_path):
    check_is_stock(3, experts, tmp_path, SHARDED)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=["a new head", "tied", "two copies", "biases", "experts"],
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_are_merged_as_they_are_exported(family, options, tmp_path):
    model = peft.get_peft_model(causal_model(family), peft.LoraConfig(r=2, **options))
    for parameter in filter(lambda own: own.requires_grad, model.parameters()):
        parameter.data.normal_()
    before, expected = whole(model), copy.deepcopy(model).merge_and_unload()
    with abreast.Run(shard_parameters=True) as run:
        run.export(run.prepare(model), tmp_path, merge=True)
        assert_close(whole(model), before, 0)
        if run.world_size > 1:
            with pytest.raises(abreast.AbreastError, match="merge=True"):
                model.merge_and_unload()
    assert_close(whole(type(expected).from_pretrained(tmp_path)), whole(expected))


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral", "bert", "mamba"])
def test_init_weights_gives_the_same_on_any_layout(family):
    def make():
        if family in ("bert", "mamba"):  # a tied head with a bias, and layers that initialise their children
            sizes = {"vocab_size": 11, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 7}
            return transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(family, **sizes)
            )
        return causal_model(family, pad_token_id=9)

    def initialised(options):
        with abreast.Run(**options) as run:
            with abreast.empty_parameters():
                model = make()
            torch.manual_seed(0)
            run.prepare(model).init_weights()
            run.backward(model(ids := torch.arange(6, device=run.device)[None], labels=ids).loss)
            return whole(model)

    (expected,) = call(1, initialised, {})
    assert all(own.isfinite().all() for own in expected.values())
    assert_close(call(3, initialised, SHARDED["run_options"])[0], expected, 0)


@pytest.mark.parametrize(
    ("script", "size", "options", "settings"),
    [
        (causal, 3, {"sequence_parallel": 3}, {"label_smoothing_factor": 0.1}),
        pytest.param(
            sft, 4, {"sequence_parallel": 2}, {"padding_free": True, "max_length": None}, marks=slow
        ),
        pytest.param(lora, 2, {"sequence_parallel": 2, "shard_optimizer": True}, {}, marks=slow),
        pytest.param(dpo, 4, {"sequence_parallel": 2, "shard_parameters": True}, {}, marks=slow),
    ],
)
@slow
def test_sequences_are_split(script, size, options, settings, tmp_path):
    def longest_input():
        trainer, lengths = (
            build(script, tmp_path, given={"run_options": options}, **settings, max_steps=1),
            [],
        )
        layer = next(own for name, own in trainer.model.named_modules() if name.endswith("mlp"))
        layer.register_forward_pre_hook(lambda own, inputs: lengths.append(inputs[0].shape[1] * own.training))
        trainer.train()
        trainer.run.close()
        return max(lengths)

    assert script is not causal or max(call(size, longest_input)) == 3  # of 7
    check_is_stock(size, script, tmp_path, {"run_options": options}, **settings)


@slow
@pytest.mark.parametrize("restores", [False, True])
def test_a_run_that_a_callback_has_stopped_resumes_as_the_stock_one(restores, tmp_path):
    def job(folder, ours):
        settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
        settings |= {"metric_for_best_model": "loss", "restore_callback_states_from_checkpoint": restores}
        for resume in (None, True):
            given = {"callbacks": [transformers.EarlyStoppingCallback(2, 10.0)]}
            result = train(bert, folder, resume, ours=ours, given=given, logging_steps=1, **settings)
        return result

    assert_continued(call(2, job, tmp_path / "ours", True), in_one_process(job, tmp_path / "stock", False))


@on(2)
@slow
def test_a_slow_data_set_is_booked_as_data(tmp_path):
    class Slow(list):
        def __getitem__(self, index):
            waits.append(time.sleep(0.01))
            return super().__getitem__(index)

    waits = []
    trainer = build(bert, tmp_path, given={"train_dataset": Slow(bert()[2]["train_dataset"])}, max_steps=3)
    waits.clear()
    trainer.args.eval_strategy = "no"
    trainer.train()
    assert trainer.run.stats()["data_seconds"] > 0.01 * len(waits) / 2 > 0


@slow
@on(2)
def test_generating_in_a_step_is_not_split(tmp_path):
    class Generating:
        def prediction_step(self, model, inputs, *args, **options):
            prompts = {name: inputs[name][:, :2] for name in ("input_ids", "attention_mask")}
            self.texts.append(model.generate(**prompts, max_new_tokens=3).tolist())
            return super().prediction_step(model, inputs, *args, **options)

    def texts(options):
        trainer = build(causal, tmp_path, subclass=Generating, given={"run_options": options})
        trainer.texts = []
        trainer.evaluate()
        trainer.run.close()
        return trainer.texts

    assert texts({"sequence_parallel": 2}) == texts({}) != []
    with pytest.raises(ValueError, match="neftune_noise_alpha does not go with sequence_parallel"):
        build(causal, tmp_path, given={"run_options": {"sequence_parallel": 2}}, neftune_noise_alpha=5)
