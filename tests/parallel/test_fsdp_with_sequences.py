"""Sequence parallelism together with sharded or empty parameters."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.errors import MismatchError
from tests.oracles.layouts import SHARDED, Block, causal_model, layouts, same_as_plain, slow, texts, whole
from tests.oracles.plain import Plain, assert_close
from tests.support.pool import call, on
from tests.support.saving import on_worker_0

HALVES = SHARDED | {"sequence_parallel": 2}


class Experts(nn.Module):
    """Before and after each attention, only one token in all has a use for a block."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(22, 10), nn.Linear(10, 22)
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, ids, attend):
        hidden = self.embedding(ids).unflatten(2, (2, 5))
        for number, expert in enumerate(self.experts):
            if number:
                heads = hidden.transpose(1, 2)
                hidden = hidden + attend(heads, heads, heads, is_causal=True).transpose(1, 2)
            if (chosen := ids == 3 + number).any():
                hidden = hidden.index_put((chosen,), expert(hidden[chosen]))
        return self.head(hidden.flatten(2))


def train_experts(run, names_group=True):
    model = Experts()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(texts(7), 3))
    for batch in loader:
        if isinstance(run, Plain):
            ids, targets = batch["input_ids"], F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
            attend, count = F.scaled_dot_product_attention, None
        else:
            part, count = run.split_sequence(batch)
            ids, targets = part["input_ids"], part["shift_labels"]
            group = run.sequence_group if names_group else None
            attend = functools.partial(abreast.sequence_attention, group=group)
        run.backward(F.cross_entropy(model(ids, attend).flatten(0, 1), targets.flatten()), count)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.sampled
@layouts(
    (3, SHARDED | {"sequence_parallel": 3}),
    (4, HALVES),
    (4, HALVES | {"shard_parameters": 2}, slow),
    (4, HALVES | {"transport": "torch"}, slow),
)
def test_blocks_that_only_some_workers_run(workers, options):
    call(workers, same_as_plain, train_experts, options)


@on(2)
def test_attention_over_the_default_group():
    same_as_plain(functools.partial(train_experts, names_group=False), HALVES)


@on(2)
def test_attention_that_one_worker_of_a_sequence_skips_is_refused():
    with (
        pytest.raises(MismatchError, match=r"worker 0 waits for worker 1.*or all skip it"),
        abreast.Run(timeout=20, **HALVES) as run,
    ):
        run.prepare(Experts())
        if run.rank == 0:
            heads = torch.ones(1, 2, 3, 4, device=run.device)
            abreast.sequence_attention(heads, heads, heads, group=run.sequence_group)
        run.barrier()


def train_from_empty(family, options, folder):
    plain, batch = causal_model(family), next(iter(DataLoader(texts(), 3)))
    on_worker_0(lambda: plain.save_pretrained(folder))
    plain(**batch).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    with abreast.Run(timeout=30, **options) as run:
        with abreast.empty_parameters():
            model = causal_model(family)
        model, loader = run.prepare(model, DataLoader(texts(), 3))
        optimizer = run.prepare(torch.optim.SGD(model.parameters(), 0.1))
        run.load_weights(model, folder)
        part, count = run.split_sequence(next(iter(loader)))
        run.backward(model(**part).loss, count)
        optimizer.step()
        assert_close(whole(model), whole(plain), 1e-6)  # transformers takes the loss in float32


@pytest.mark.sampled
@layouts((3, SHARDED | {"sequence_parallel": 3}), (2, {"sequence_parallel": 2}))
@pytest.mark.parametrize("family", ["llama", "gpt2", pytest.param("qwen3", marks=slow)])
def test_a_model_with_empty_parameters(workers, options, family, tmp_path):
    call(workers, train_from_empty, family, options, tmp_path)


class Smoothing(nn.Linear):
    def forward(self, x):
        return x + super().forward(x.cumsum(1))


@on(2)
def test_a_layer_that_mixes_tokens_is_found_among_empty_parameters():
    with abreast.empty_parameters():
        model = causal_model("llama")
        model.model.layers[1].mlp = Smoothing(8, 8)
    with (
        abreast.Run(**HALVES) as run,
        pytest.raises(abreast.AbreastError, match=r"1\.mlp \(Smoothing\) mixes"),
    ):
        run.prepare(model)
