"""The Trainer deals its micro-batches by their work, and gives the stock one's result all the same."""

import functools

import datasets
import pytest
import transformers

import abreast
from tests.hf.test_trainer import same_as_stock
from tests.oracles.plain import assert_close
from tests.oracles.trainers import Stream, assert_continued, bert, build, causal, in_one_process, sft, train
from tests.support.pool import call, on

slow = pytest.mark.slow
LENGTHS = [30, 2, 2, *[4] * 9] * 3  # the first micro-batch of each update outweighs the other three
ROWS = [{"input_ids": [3 + n % 19] * length, "labels": n % 2} for n, length in enumerate(LENGTHS)]
DATA = {"list": list, "datasets": datasets.Dataset.from_list, "stream": Stream}
SETTINGS = {"train_sampling_strategy": "sequential", "max_steps": 3, "eval_strategy": "no"}


def uneven(data="list"):
    base, arguments, options = bert()
    return base, arguments, options | {"train_dataset": DATA[data](ROWS)}


@pytest.mark.parametrize(
    "data", [pytest.param(data, marks=() if data == "datasets" else slow) for data in DATA]
)
@pytest.mark.slow
def test_a_long_micro_batch_has_a_worker_to_itself(data, tmp_path):
    def widths():
        trainer, seen = build(functools.partial(uneven, data), tmp_path, **SETTINGS), []
        trainer.model.bert.embeddings.word_embeddings.register_forward_pre_hook(
            lambda _, args: seen.append((trainer.state.global_step, args[0].shape[1]))
        )
        trainer.train()
        return [width for step, width in seen if step == 2]

    assert call(2, widths) == [[30], [4, 4, 4]]
    same_as_stock(functools.partial(uneven, data), tmp_path, 2, **SETTINGS)


@slow
@pytest.mark.filterwarnings("ignore:a gather inside")
def test_a_step_that_gathers_gets_fillers(tmp_path):
    class Counting:
        def compute_loss(self, model, inputs, *args, **options):
            self.total = getattr(self, "total", 0) + self.accelerator.gather(inputs["labels"]).numel()
            return super().compute_loss(model, inputs, *args, **options)

    def total():
        trainer = build(uneven, tmp_path, subclass=Counting, **SETTINGS)
        trainer.train()
        return trainer.total

    assert call(2, total) == [36, 36]


needs_rebalance = pytest.mark.skipif(
    not hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler"), reason="this release lacks it"
)


@needs_rebalance
@pytest.mark.parametrize(
    ("script", "workers", "run_options"),
    [
        (bert, 3, None),
        pytest.param(bert, 1, None, marks=slow),
        pytest.param(causal, 2, None, marks=slow),
        pytest.param(causal, 3, {"shard_parameters": True}, marks=slow),
    ],
)
@pytest.mark.slow
def test_batch_rebalance(script, workers, run_options, tmp_path):
    same_as_stock(script, tmp_path, workers, run_options, train_sampling_strategy="batch_rebalance")


@slow
@needs_rebalance
def test_batch_rebalance_resumes_on_other_workers(tmp_path):
    settings = {"train_sampling_strategy": "batch_rebalance", "save_strategy": "steps", "save_steps": 6}
    script = functools.partial(bert, 0.2)
    expected, *_ = call(3, functools.partial(train, script, tmp_path, **settings))
    resumed = call(2, functools.partial(train, script, tmp_path, str(tmp_path / "checkpoint-6"), **settings))
    assert_continued(resumed, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "workers", "run_options"),
    [
        (causal, 3, None),
        pytest.param(causal, 1, None, marks=slow),
        pytest.param(sft, 2, {"shard_parameters": True}, marks=slow),
    ],
)
def test_a_token_budget_gives_the_stock_weights(script, workers, run_options, tmp_path):
    expected, log = in_one_process(train, script, tmp_path, ours=False)
    given = {"max_tokens": 14, "run_options": run_options}
    for weights, own in call(workers, functools.partial(train, script, tmp_path, given=given)):
        assert_close(weights, expected, 1e-5)
        assert own[-1]["train_loss"] == pytest.approx(log[-1]["train_loss"], abs=1e-5)


def with_a_mean_added():
    base, arguments, options = causal()

    class Regularized(base):
        def compute_loss(self, model, inputs, **given):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **given)
            return loss + 0.01 * self.state.global_step * outputs.logits.logsumexp(-1).mean()

    return Regularized, arguments, options


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize(
    ("script", "budget", "message"),
    [(bert, 20, "not divided"), (with_a_mean_added, 14, "not divided"), (causal, 5, "more than")],
)
def test_a_token_budget_that_cannot_work_is_refused(script, budget, message, tmp_path):
    with pytest.raises((ValueError, abreast.AbreastError), match=message):
        train(script, tmp_path, given={"max_tokens": budget})
