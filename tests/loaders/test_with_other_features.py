"""Lengths, `run.share` and shards go with compression and with a sequence split."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import abreast
from abreast.compression import PowerSGD
from tests.loaders.test_shards import ROWS, Sharded, ShardWithState
from tests.loaders.texts import VOCABULARY, Model, loss_of, pad
from tests.oracles.plain import assert_close, snapshot
from tests.support.pool import call

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the global batch has")]
every_way = pytest.mark.parametrize("way", ["lengths", "max_tokens", "share", "shards"])


def steps_of(run, way):
    """Yields the micro-batches of each update."""
    if way == "share":
        for start in range(0, len(ROWS), 11):
            yield [run.share(pad(ROWS[start : start + 11])).to(run.device)]
        return
    source, options = (
        (Sharded(ShardWithState), {"split": "shards"}) if way == "shards" else (ROWS, {"lengths": len})
    )
    loader = run.prepare_loader(DataLoader(source, 11, collate_fn=pad), **options)
    yield from loader.steps(max_tokens=40) if way == "max_tokens" else ([batch] for batch in loader)


def train(run, model, way, backward):
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in steps_of(run, way):
        for tokens in step:
            backward(model, tokens)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model)


@every_way
def test_compression(way):
    def attempt():
        # PowerSGD is linear in the gradients, so its result does not depend on who has which sample.
        with abreast.Run(timeout=30, compression=PowerSGD(1, start_step=0, min_compression_rate=1)) as run:
            return train(run, Model(), way, lambda model, tokens: run.backward(loss_of(model, tokens)))

    assert_close(call(3, attempt)[0], call(2, attempt)[0], 1e-8)


@every_way
def test_a_sequence_split(way):
    def attempt(sequence_parallel):
        def backward(model, tokens):
            batch = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}
            part, num_targets = run.split_sequence(batch)
            run.backward(model(**part).loss, weight=num_targets)

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
        with abreast.Run(timeout=30, sequence_parallel=sequence_parallel) as run:
            return train(run, model, way, backward)

    assert_close(call(4, attempt, 2)[0], call(1, attempt, 1)[0], 1e-6)  # transformers' loss is in float32
