"""GRPO and RLOO give the same run on any number of workers, and the stock trainer's update."""

import collections
import functools
import os
import signal
import sys
from unittest import mock

import pytest
import torch
import transformers

from abreast.hf import sampling
from tests.oracles.layouts import causal_model
from tests.oracles.plain import assert_close, rank, seeded
from tests.oracles.trainers import (
    WORDS,
    assert_same,
    build,
    in_one_process,
    outcome,
    saved_model,
    sentences,
    tokenizer,
    train,
)
from tests.support.pool import call, call_once, on

slow = pytest.mark.slow
USUAL = {"num_generations": 3, "max_completion_length": 6, "num_train_epochs": 2, "logging_steps": 1}
USUAL |= {"include_num_input_tokens_seen": "no", "eval_strategy": "no", "per_device_eval_batch_size": 6}
SHARDED = {"shard_parameters": True}


def vowels(completions, log_metric, **_):
    log_metric("longest", max(map(len, completions)))
    return [sum(word in "aei" for word in text.split()) for text in completions]


def above_the_batch(completion_ids, **_):
    """It compares all completions of a generation."""
    mean = sum(map(len, completion_ids)) / len(completion_ids)
    return [len(ids) - mean for ids in completion_ids]


def script(kind, source, lora=False, judge=False, stream=False):
    import peft
    import trl

    prompts = sentences(10, 1, "prompt")
    options = {
        "model": source,
        "reward_funcs": [vowels, above_the_batch],
        "train_dataset": prompts.to_iterable_dataset() if stream else prompts,
        "eval_dataset": sentences(3, 2, "prompt"),
        "processing_class": tokenizer(),
        "peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
    }
    if judge:
        config = causal_model("llama", num_labels=1).config
        options["reward_funcs"].insert(1, transformers.LlamaForSequenceClassification(config))
        options["reward_processing_classes"] = [None, tokenizer(), None]
    arguments = functools.partial(getattr(trl, f"{kind}Config"), model_init_kwargs={"dtype": torch.float64})
    return getattr(trl, f"{kind}Trainer"), arguments, options


class Recording:
    """It notes the completions, and shuffles by a fixed rule, since the stock order follows the sampling."""

    def train(self, *args, **options):
        def shuffled(batch):
            return module.permute_sequence_dict(
                batch, torch.randperm(len(batch["advantages"]), generator=seeded(0))
            )

        base = next(own for own in type(self).__mro__ if own.__name__ in ("GRPOTrainer", "RLOOTrainer"))
        module, self.completions = sys.modules[base.__module__], []
        with mock.patch.object(module, "shuffle_sequence_dict", shuffled):
            return super().train(*args, **options)

    def _generate(self, prompts):
        result = super()._generate(prompts)
        if self.model.training:
            self.completions.append(result[1])
        return result


def ours(script, folder, run_options, settings):
    trainer = build(
        script, folder, subclass=Recording, given={"run_options": run_options}, **USUAL | settings
    )
    trainer.train()
    result = outcome(trainer), trainer.completions
    trainer.run.close()
    return result


def stock(script, folder, completions, settings):
    class Replaying(Recording):
        def _generate_single_turn(self, *args, **options):
            result, given = (
                super()._generate_single_turn(*args, **options),
                completions[len(self.completions)],
            )
            return (given, *result[1:]) if isinstance(result, tuple) else given

    return train(script, folder, ours=False, subclass=Replaying, **USUAL | settings)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return in_one_process(saved_model, tmp_path_factory.mktemp("source"))


def case(name, kind, settings=(), run_options=(), workers=(3,), marks=slow, **options):
    return pytest.param(kind, options, dict(settings), dict(run_options), workers, id=name, marks=marks)


LONG_GENERATIONS = {"steps_per_generation": 8, "num_iterations": 2, "beta": 0.1}


@pytest.mark.parametrize(
    ("kind", "options", "settings", "run_options", "workers"),
    [
        case("GRPO", "GRPO", marks=()),
        case("RLOO", "RLOO", {"num_iterations": 2}, SHARDED, judge=True),
        case("a float32 head", "GRPO", {"cast_lm_head_to_fp32": True}, SHARDED),
        case("on 2 and 4", "GRPO", {"beta": 0.1, "temperature": 0.7, "top_k": 9}, workers=(2, 4)),
        case("iterations", "GRPO", LONG_GENERATIONS | {"loss_type": "bnpo", "scale_rewards": "batch"}),
        case("two generations", "GRPO", {"generation_batch_size": 18, "top_entropy_quantile": 0.5}),
        case("LoRA", "GRPO", {"beta": 0.1}, SHARDED, lora=True),
        case("never whole", "GRPO", {"beta": 0.1, "ds3_gather_for_generation": False}, SHARDED, judge=True),
        case("sync", "GRPO", {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}, SHARDED),
        case("stream", "RLOO", {"max_steps": 5}, {"shard_optimizer": True}, stream=True),
        case("sequences", "GRPO", {"beta": 0.1}, {"sequence_parallel": 2}, workers=(4,)),
    ],
)
def test_any_count_has_the_same_completions_and_the_stock_update(
    kind, options, settings, run_options, workers, source, tmp_path
):
    chosen = functools.partial(script, kind, source, **options)
    _, completions = in_one_process(ours, chosen, tmp_path, {}, settings)
    assert len({tuple(ids) for ids in completions[0]}) > 8
    expected = in_one_process(stock, chosen, tmp_path, completions, settings)
    for size in workers:
        results, others = zip(*call(size, ours, chosen, tmp_path, run_options, settings), strict=True)
        assert others == (completions,) * size
        assert_same(results, expected, 1e-6)


class Rescoring(Recording):
    """It works on all rewards, and asks for entropies."""

    def _calculate_rewards(self, *columns):
        rewards = super()._calculate_rewards(*columns)
        self._metrics["train" if self.model.training else "eval"]["best"].append(rewards.max().item())
        return rewards / rewards.std(0).clamp(min=1)

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        whole = (
            torch.cat([batch[f"prompt_{end}"], batch[f"completion_{end}"]], 1) for end in ("ids", "mask")
        )
        with torch.no_grad():
            _, entropies, *_ = self._get_per_token_logps_and_entropies(
                self.model, *whole, 1, batch_size=3, compute_entropy=True
            )
        return batch | {"advantages": batch["advantages"] + entropies[:, 0]}


@slow
@pytest.mark.parametrize(
    ("kind", "size", "options"), [("GRPO", 3, {}), ("RLOO", 2, {}), ("GRPO", 4, {"sequence_parallel": 2})]
)
def test_a_subclass_a_reward_with_a_memory_and_a_second_training(kind, size, options, source, tmp_path):
    def job(options):
        def novelty(completion_ids, **_):
            rewards = [sum(1 / (1 + seen[token]) for token in ids) for ids in completion_ids]
            seen.update(token for ids in completion_ids for token in ids)
            return rewards

        def chosen():
            base, arguments, given = script(kind, source, judge=True)
            given["reward_funcs"][0] = novelty
            return base, arguments, given | {"eval_dataset": sentences(7, 2, "prompt")}

        seen = collections.Counter()
        settings = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 3, "num_iterations": 2}
        settings |= {"generation_kwargs": {"min_length": 9}, "pad_to_multiple_of": None}
        trainer = build(
            chosen, tmp_path, subclass=Rescoring, given={"run_options": options}, **USUAL | settings
        )
        trainer.train()
        trainer.train()
        return outcome(trainer)

    assert_same(call(size, job, options), in_one_process(job, {}), 1e-6)


@slow
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_evaluation_and_dropout_are_the_same_on_any_count(kind, tmp_path):
    source = in_one_process(saved_model, tmp_path / "source", attention_dropout=0.2)

    def job():
        settings = USUAL | {"eval_strategy": "epoch", "num_iterations": 2, "num_train_epochs": 1}
        trainer = build(functools.partial(script, kind, source), tmp_path, **settings)
        trainer.train()
        return outcome(trainer), list(trainer._logs["completion"])  # noqa: SLF001

    (expected, table), (results, tables) = in_one_process(job), zip(*call(3, job), strict=True)
    assert_same(results, expected, 1e-6)
    assert tables == (table,) * 3 and any("eval_reward" in entry for entry in expected[1])


@slow
@pytest.mark.parametrize(
    ("kind", "run_options", "settings"),
    [
        ("GRPO", SHARDED, {"save_strategy": "steps", "save_steps": 1, "sync_ref_model": True}),
        ("RLOO", {}, {}),
    ],
)
def test_a_kill_inside_a_generation(kind, run_options, settings, source, tmp_path):
    def die(self, args, state, *_, **__):
        if state.global_step == 5 and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def job(folder, dies):
        all_settings = USUAL | LONG_GENERATIONS | settings | {"ref_model_sync_steps": 2}
        chosen = functools.partial(script, kind, source)
        trainer = build(chosen, folder, given={"run_options": run_options}, **all_settings)
        trainer.add_callback(
            type("Fault", (transformers.TrainerCallback,), {"on_step_begin": die} if dies else {})()
        )
        if not settings:
            trainer.save_on_failure()
        trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
        weights, _ = outcome(trainer)
        trainer.run.close()
        return weights

    call_once(3, job, tmp_path / "killed", True)
    assert (tmp_path / "killed/checkpoint-5").exists()
    assert_close(
        call(2, job, tmp_path / "killed", False)[0], call(1, job, tmp_path / "whole", False)[0], 1e-6
    )


@slow
def test_the_reward_rises_as_under_stock_trl(source, tmp_path):
    def rewards(is_ours):
        given = {"reward_funcs": vowels, "train_dataset": sentences(120, 1, "prompt")}
        settings = USUAL | {"num_train_epochs": 1, "learning_rate": 0.03, "adam_epsilon": 1e-8}
        _, log = train(
            functools.partial(script, "GRPO", source), tmp_path, ours=is_ours, given=given, **settings
        )
        values = [entry["reward"] for entry in log[:-1]]
        return sum(values[:5]) / 5, sum(values[-5:]) / 5

    (first, last), (_, stock_last) = call(2, rewards, True)[0], in_one_process(rewards, False)
    assert first < 2 and last > 4 and stock_last > 4


def test_rows_are_sampled_from_the_models_distribution():
    model, count = causal_model("llama"), 4000
    ids = torch.full((count, 1), 5)
    with sampling.by_row(model, list(range(count))):
        tokens = model.generate(ids, do_sample=True, temperature=0.5, top_k=6, max_new_tokens=1)[:, 1]
    best = (model(ids[:1]).logits[0, 0] / 0.5).topk(6)
    assert_close(
        tokens.bincount(minlength=len(WORDS))[best.indices] / count, best.values.softmax(0).float(), 0.025
    )
    assert torch.isin(tokens, best.indices).all()


@pytest.mark.slow
@on(2)
def test_a_reward_function_that_raises_does_so_on_all_workers(source, tmp_path):
    trainer = build(
        functools.partial(script, "GRPO", source),
        tmp_path,
        given={"reward_funcs": lambda **_: 1 / 0},
        **USUAL,
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ({}, {"use_vllm": True}, "use_vllm"),
        ({}, {"use_adaptive_entropy": True}, "use_adaptive_entropy"),
        ({}, {"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"rollout_func": print}, {}, "rollout_func"),
        ({"max_tokens": 9}, {}, "max_tokens"),
        (
            {"global_batch_size": 6},
            {"num_generations": 4, "gradient_accumulation_steps": 4},
            "no whole groups",
        ),
    ],
)
def test_what_is_refused(given, settings, message, source, tmp_path):
    with pytest.raises(ValueError, match=message):
        in_one_process(
            train, functools.partial(script, "GRPO", source), tmp_path, given=given, **USUAL | settings
        )
