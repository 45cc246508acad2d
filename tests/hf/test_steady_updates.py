"""What an update of the Trainer costs once it has settled, and that what it defers comes out right."""

import collections
import functools
import math
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from abreast import AbreastError
from abreast.comm import WorkerGroup
from tests.hf.test_trainer import same_as_stock, slow
from tests.oracles import trainers
from tests.oracles.trainers import bert, build, causal
from tests.simdev import trace
from tests.support.pool import call, on

QUIET = {"include_num_input_tokens_seen": "no", "eval_strategy": "no", "num_train_epochs": 1}


def long_causal():
    """Has ten updates in an epoch, of which the last is short."""
    base, arguments, options = causal()
    return base, arguments, options | {"train_dataset": trainers.rows(112, 1, list)}


class Listens(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        state.log_history.append({"tokens": state.num_input_tokens_seen})


def steady_update(trainer):
    """Train, and return the trace from one step of the optimizer to the next, with marks for messages."""
    original = WorkerGroup._gather_once  # noqa: SLF001

    def gather_once(*args):
        trace.mark("message")
        return original(*args)

    trainer.create_optimizer().register_step_post_hook(lambda *_: trace.mark("step"))
    with trace.tracing() as entries, mock.patch.object(WorkerGroup, "_gather_once", gather_once):
        trainer.train()
    marks = [position for position, entry in enumerate(entries) if entry.name == "step"]
    return entries[marks[6] : marks[7]]


@pytest.mark.sampled
@on(2, backend="sim")
@pytest.mark.parametrize(
    ("given", "messages"),
    [
        ({}, 1),
        ({"run_options": {"shard_parameters": True}}, 1),
        pytest.param({"callbacks": [Listens]}, 2, marks=slow),
    ],
    ids=["plain", "sharded", "callback"],
)
def test_messages_and_waits(tmp_path, given, messages):
    trainer = build(long_causal, tmp_path, given=given, logging_steps=100, **QUIET)
    update = steady_update(trainer)
    trainer.run.close()
    assert [entry.name for entry in update].count("message") == messages
    waits = [line for line in trace.syncs(update) if "/abreast/" in line or "/trainer.py" in line]
    assert not waits, waits


class SometimesInfinite(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(22, 2)

    def forward(self, input_ids, labels, attention_mask):
        loss = nn.functional.cross_entropy(self.embedding(input_ids).mean(1), labels)
        return {"loss": loss + torch.where(input_ids[0, 0] % 5 == 0, math.inf, 0)}


def classifier(model=SometimesInfinite):
    base, arguments, options = bert()
    rows = trainers.rows(112, 1, lambda ids: ids[0] % 2)
    return base, arguments, options | {"model": model(), "train_dataset": rows}


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (long_causal, {}),
        (classifier, {}),
        pytest.param(long_causal, {"given": {"callbacks": [Listens]}}, marks=slow),
        pytest.param(long_causal, {"workers": 5}, marks=slow),
        pytest.param(long_causal, {"workers": 4, "run_options": {"tensor_parallel": 2}}, marks=slow),
    ],
    ids=["counted", "infinite", "callback", "idle worker", "tensor parallel"],
)
@pytest.mark.slow
def test_logs_are_those_of_one_process(tmp_path, script, options):
    same_as_stock(script, tmp_path, tolerance=1e-5, eval_strategy="no", logging_steps=7, **options)


class Buffered(SometimesInfinite):
    def __init__(self, changes_from=math.inf, through_data=False):
        super().__init__()
        self.register_buffer("table", torch.arange(1234.0))
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.changes_from, self.through_data = 0, changes_from, through_data

    def forward(self, input_ids, labels, attention_mask):
        self.calls += 1
        if self.calls >= self.changes_from:
            (self.seen.data if self.through_data else self.seen).add_(input_ids.sum())
        return super().forward(input_ids, labels, attention_mask)


@on(2, backend="sim")
def test_a_constant_buffer_is_not_copied(tmp_path):
    trainer = build(functools.partial(classifier, Buffered), tmp_path, logging_steps=100, **QUIET)
    update = steady_update(trainer)
    trainer.run.close()
    sizes = collections.Counter(math.prod(access.shape) for entry in update for access in entry.accesses)
    assert sizes and not sizes[1234]


@slow
@on(2)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_begins_to_change_late_is_noticed(tmp_path, through_data):
    script = functools.partial(classifier, functools.partial(Buffered, 9, through_data))
    trainer = build(script, tmp_path, **QUIET)
    with pytest.raises(AbreastError, match=r"changes its buffer \.seen"):
        trainer.train()


@slow
@pytest.mark.parametrize("when, last_step", [("forward", 5), ("after the reduction", 6)])
def test_a_request_from_outside_the_callbacks_rides_in_the_next_header(tmp_path, when, last_step):
    def work():
        trainer = build(classifier, tmp_path, logging_steps=7, **QUIET)

        def ask(*_):
            trainer.control.should_training_stop |= (trainer.run.rank, trainer.state.global_step) == (1, 4)

        if when == "forward":
            trainer.model.register_forward_hook(ask)
        else:
            trainer.create_optimizer().register_step_post_hook(ask)
        with trainer.run:
            return trainer.train().global_step

    assert call(2, work) == [last_step] * 2
