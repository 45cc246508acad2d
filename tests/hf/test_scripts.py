"""What scripts for the stock Trainer do: scale a loss for DDP, resume with other sizes, and give URLs."""

import functools
import inspect
import math
import os
import re

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed import get_world_size
from transformers.loss import loss_for_object_detection

import abreast
from tests.oracles.trainers import assert_continued, assert_same, bert, causal, in_one_process, train
from tests.support.pool import call, on

slow = pytest.mark.slow


def counts_of_processes(trainer):
    """Each way in which a script asks."""
    return [
        trainer.args.world_size,
        trainer.accelerator.num_processes,
        trainer.accelerator.state.num_processes,
        accelerate.PartialState().num_processes,
        int(os.environ.get("WORLD_SIZE", 1)),
        *(
            [get_world_size(), dist.get_world_size(), dist.group.WORLD.size()]
            if dist.is_initialized()
            else []
        ),
    ]


class ScaledForDdp:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss * math.prod(counts_of_processes(self))
        rows = loss_for_object_detection.reduce(torch.tensor(len(inputs["labels"]), device=loss.device))
        loss = loss * rows / len(inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args):
        assert set(counts_of_processes(self)) == {get_world_size() if dist.is_initialized() else 1}
        super().log(logs, *args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "workers", "run_options", "settings"),
    [
        (bert, 3, None, {}),
        pytest.param(
            causal, 2, None, {"torch_compile": True, "torch_compile_backend": "aot_eager"}, marks=slow
        ),
        pytest.param(causal, 3, {"shard_parameters": True}, {}, marks=slow),
        pytest.param(causal, 4, {"tensor_parallel": 2}, {}, marks=slow),
    ],
    ids=["plain", "compiled", "sharded", "tensor"],
)
def test_a_loss_that_is_scaled_for_ddp_gives_the_stock_result(
    tmp_path, script, workers, run_options, settings
):
    options = {"subclass": ScaledForDdp, "max_grad_norm": 0}
    if settings:  # each new shape is compiled anew
        options |= {"max_steps": 1, "eval_strategy": "no"}
    expected = in_one_process(train, script, tmp_path, ours=False, **options)
    options |= settings | {"given": {"run_options": run_options}}
    actual = call(workers, functools.partial(train, script, tmp_path, **options))
    assert_same(actual, expected, 1e-9 if script is bert else 1e-5)


@on(3)
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "all_gather_object", "gather_object"])
def test_a_collective_of_torch_in_a_loss_is_refused(tmp_path, name):
    class Pools:
        def compute_loss(self, model, inputs, **options):
            count = torch.ones(1, device=self.args.device)
            places = [] if name == "all_reduce" else [[count.clone() for _ in range(get_world_size())]]
            if name == "gather_object":
                accelerate.utils.gather_object(["text"])
            elif get_world_size() > 1 and self.args.world_size != 1:
                getattr(dist, name)(*places, count)
            return super().compute_loss(model, inputs, **options) / count

    with pytest.raises(abreast.AbreastError, match=r"inside the Trainer's step.*accelerator\.gather"):
        train(bert, tmp_path, subclass=Pools)
    assert get_world_size() == 3


@pytest.mark.slow
def test_a_step_can_pad_and_gather(tmp_path):
    class Counts:
        num_tokens = 0

        def training_step(self, model, inputs, num_items_in_batch=None):
            padded = self.accelerator.pad_across_processes(inputs["attention_mask"], dim=1)
            self.num_tokens += self.accelerator.gather(padded).sum().item()
            return super().training_step(model, inputs, num_items_in_batch)

        def log(self, logs, *args):
            super().log(logs | {"tokens": self.num_tokens}, *args)

    expected = in_one_process(train, bert, tmp_path, ours=False, subclass=Counts)
    assert_same(call(3, functools.partial(train, bert, tmp_path, subclass=Counts)), expected)


def resumed_as_the_error_says(folder, cure, **settings):
    def resume():
        given = {"global_batch_size": settings["global_batch_size"]}
        others = {name: value for name, value in settings.items() if name not in given}
        return train(bert, folder, str(folder / "checkpoint-2"), given=given, eval_strategy="no", **others)

    with pytest.raises(ValueError, match="; set") as error:
        resume()
    advice = str(error.value).partition("; set")[2].split(". Or")[cure]
    settings |= {name: value == "True" or int(value) for name, value in re.findall(r"(\w+)=(\w+)", advice)}
    return resume()


@pytest.mark.parametrize(
    ("given", "size"),
    [(None, 8), *(pytest.param(*sizes, marks=slow) for sizes in ((12, 8), (16, 8), (18, 6)))],
)
@pytest.mark.slow
def test_a_larger_micro_batch_on_resuming_gets_one_error_whose_cures_work(tmp_path, given, size):
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}
    call(3, functools.partial(train, bert, tmp_path, **saving))
    settings = {"global_batch_size": given, "per_device_train_batch_size": size}
    resume = functools.partial(resumed_as_the_error_says, tmp_path, **settings)
    stock = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "eval_strategy": "no"}
    expected = in_one_process(train, bert, tmp_path, str(tmp_path / "checkpoint-2"), ours=False, **stock)
    assert_continued(call(3, resume, 0), expected)
    if given != 12:  # that one is refused before the checkpoint is known, with the first cure alone
        stock |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": (given or 16) // size}
        stock["ignore_data_skip"] = True
        expected = in_one_process(train, bert, tmp_path, str(tmp_path / "checkpoint-2"), ours=False, **stock)
        assert_continued(call(3, resume, 1), expected)


def test_importing_changes_nothing_in_transformers():
    for owner in (transformers.TrainingArguments, transformers.Trainer):
        functions = filter(inspect.isfunction, vars(owner).values())
        assert not [own for own in functions if own.__globals__["__name__"].startswith("abreast")]
