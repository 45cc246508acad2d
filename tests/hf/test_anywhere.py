"""The Trainer with a bucket, with no shared disk, and after a failure."""

import contextlib
import functools
import io
import os
import signal

import pytest
import torch
import transformers

from tests.oracles.plain import assert_close, everyone, rank
from tests.oracles.trainers import (
    assert_continued,
    bert,
    build,
    encoder,
    in_one_process,
    lora,
    outcome,
    train,
)
from tests.support import s3
from tests.support.pool import call, call_once, on
from tests.support.saving import own_disk

slow = pytest.mark.slow
BEST = {
    "save_strategy": "steps",
    "save_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "logging_steps": 1,
}
BEST |= {
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "save_total_limit": 2,
}


class Notes(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            with open(f"{args.output_dir}/checkpoint-{state.global_step}/note.txt", "w") as file:
                file.write("a callback's")
            with open(f"{args.output_dir}/saves.txt", "a") as file:
                file.write(f"{state.global_step} ")


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def attempt(place, run_options, stop=None):
    context, folder = place()
    with context:
        trainer = build(bert, folder, given={"run_options": run_options}, **BEST)
        trainer.add_callback(Notes()), trainer.add_callback(Stop(stop))
        with contextlib.suppress(KeyboardInterrupt):
            trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
            trainer.save_model(), trainer.save_state(), trainer.save_metrics("eval", {"score": 1})
        assert trainer.args.output_dir == folder
        result = outcome(trainer)
        trainer.run.close()
        return result


LAYOUTS = pytest.mark.parametrize(
    ("first", "second"),
    [({"shard_optimizer": True}, {}), pytest.param({}, {"shard_parameters": True}, marks=slow)],
    ids=str,
)


@slow
@LAYOUTS
def test_a_bucket(first, second, endpoint, bucket, tmp_path):
    @contextlib.contextmanager
    def connected():
        with s3.client(endpoint), contextlib.chdir(tmp_path):
            yield

    call(3, attempt, lambda: (connected(), f"{bucket}/run"), first, 5)
    resumed = call(2, attempt, lambda: (connected(), f"{bucket}/run"), second)
    assert not list(tmp_path.iterdir())
    assert_continued(resumed, in_one_process(train, bert, tmp_path, ours=False, **BEST), 1e-7)
    with s3.client(endpoint) as system:
        names = {path.partition("/run/")[2] for path in system.find(bucket)}
        assert system.cat(f"{bucket}/run/saves.txt").split() == [b"2", b"4", b"6", b"8"]
    expected = {path.name for path in tmp_path.glob("checkpoint-*")}
    assert {name.partition("/")[0] for name in names if "/" in name} == expected
    assert names >= {
        "model.safetensors",
        "trainer_state.json",
        "all_results.json",
        f"{max(expected)}/note.txt",
    }


@pytest.mark.slow
@LAYOUTS
def test_no_shared_disk(first, second, tmp_path):
    call(3, attempt, lambda: (own_disk(tmp_path), "run"), first, 5)
    resumed = call(2, attempt, lambda: (own_disk(tmp_path), "run"), second)
    assert [path.parts[-3] for path in tmp_path.glob("*/run/*") if path.parts[-3] != "0"] == []
    assert_continued(resumed, in_one_process(train, bert, tmp_path / "stock", ours=False, **BEST), 1e-7)


@slow
def test_saving_a_step_again_in_a_bucket(endpoint, bucket):
    def twice():
        with s3.client(endpoint):
            settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "eval_strategy": "no"}
            results = [
                train(bert, bucket, resume, given={"run_options": {"shard_optimizer": True}}, **settings)
                for resume in (None, None, f"{bucket}/checkpoint-2")
            ]
            return results[0][0], results[2][0]

    assert_close(*call(2, twice)[0])
    with s3.client(endpoint) as system:
        assert len(system.ls(f"{bucket}/checkpoint-4/abreast")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "victim", "event"),
    [
        (functools.partial(bert, 0.2), 0, "on_step_end"),
        pytest.param(functools.partial(bert, 0.2), 2, "on_pre_optimizer_step", marks=slow),
        pytest.param(functools.partial(bert, 0.2), 1, "on_prediction_step", marks=slow),
        pytest.param(lora, 0, "on_step_begin", marks=slow),
        pytest.param(encoder, 0, "on_step_begin", marks=slow),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:18]),
)
def test_after_a_failure(script, victim, event, tmp_path):
    def die(self, args, state, *_, **__):
        if state.global_step >= 3 and rank() == victim:
            (tmp_path / f"failed-at-{state.global_step}").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def job(fails):
        trainer = build(script, tmp_path)
        trainer.add_callback(type("Fault", (transformers.TrainerCallback,), {event: die} if fails else {})())
        trainer.save_on_failure()
        trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
        weights, _ = outcome(trainer)
        trainer.run.close()
        return weights

    outcomes = call_once(3, job, True)
    (failed,), saved = (
        [int(path.name.rpartition("-")[2]) for path in tmp_path.glob(f"{name}-*")]
        for name in ("failed", "checkpoint")
    )
    assert saved in ([failed], [failed + 1], [failed - 1]), outcomes
    assert_close(call(2, job, False)[0], call(1, train, script, tmp_path / "unbroken")[0][0], 1e-7)


@on(1)
def test_an_evaluation_that_fails_is_repeated_and_a_second_failure_saves_too(tmp_path):
    def interrupt(self, args, state, *_, **__):
        if state.global_step in steps:
            steps.remove(state.global_step)
            raise KeyboardInterrupt

    steps, settings = {2, 6}, BEST | {"lr_scheduler_type": "reduce_lr_on_plateau", "save_total_limit": None}
    trainer = build(bert, tmp_path / "broken", **settings)
    trainer.add_callback(type("Fault", (transformers.TrainerCallback,), {"on_prediction_step": interrupt})())
    trainer.save_on_failure()
    for saved in (1, 5):
        with pytest.raises(KeyboardInterrupt):
            trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
        assert trainer.last_checkpoint().endswith(f"-{saved}")
    weights, _ = train(bert, tmp_path / "broken", True, **settings)
    assert_close(weights, train(bert, tmp_path / "unbroken", **settings)[0])


@on(2)
def test_the_log_has_figures_and_a_nan_is_reported(tmp_path):
    class Poisoned:
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            return loss * torch.nan if (self.state.global_step, rank()) == (2, 1) else loss

    trainer = build(bert, tmp_path, subclass=Poisoned, eval_strategy="no", max_steps=6)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer.train()
        trainer.run.close()
    (line,) = [
        line for text in everyone(said.getvalue()) for line in text.splitlines() if "not finite" in line
    ]
    assert "in update 3, the loss of worker 1" in line and "the indices [" in line
    figures = everyone(trainer.state.log_history[1])[0]
    assert (
        figures["run/tokens_per_second"] > figures["run/samples_per_second"] > 0 < figures["run/data_share"]
    )
