import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.oracles.plain import (
    Plain,
    assert_close,
    assert_replicas_equal,
    everyone,
    gradients,
    seeded,
    size,
    snapshot,
)
from tests.support.pool import call, on


def tiny(family, heads=4, **settings):
    import transformers

    torch.manual_seed(0)
    if family == "gpt2":
        sizes = {"n_embd": 8 * heads, "n_head": heads, "n_layer": 2, "n_positions": 32, "bos_token_id": 1}
        settings |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "eos_token_id": 2}
    else:
        sizes = {"hidden_size": 8 * heads, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    if family == "mistral":
        settings["sliding_window"] = 4
    if family == "qwen2":
        settings |= {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=19, initializer_range=0.2, **sizes, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).float()


def rows(count=7, length=11):
    """Some are padded on the left, some on the right, and some begin with a long prompt."""
    result = []
    for index, ids in enumerate(torch.randint(3, 19, (count, length), generator=seeded(1))):
        mask = torch.ones(length, dtype=torch.int64)
        mask[[slice(0), slice(5, None), slice(3)][index % 3]] = 0
        labels = ids.masked_fill(mask == 0, -100)
        labels[: 8 * (index % 3 == 0)] = -100
        result.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return result


def check_training(family, degree, recompute=None, micro=None, **options):
    plain, losses = tiny(family), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for batch in DataLoader(rows(), 3):
        losses.append(plain(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with abreast.Run(sequence_parallel=degree, **options) as run:
        model = tiny(family)
        if recompute is not None:
            model.gradient_checkpointing_enable({"use_reentrant": recompute})
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(rows(), 3))
        for step, expected, whole in zip(loader.steps(micro), losses, DataLoader(rows(), 3), strict=True):
            for batch in step:
                part, num_targets = run.split_sequence(batch)
                run.backward(loss := model(**part).loss, weight=num_targets)
                if micro is None:
                    assert_close(run.mean(loss, num_targets), expected.detach(), 1e-5)
                    assert_close(run.gather(batch["input_ids"]), whole["input_ids"], 0)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(snapshot(model), snapshot(plain), 1e-5)
    assert_replicas_equal(model)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "workers", "degree"),
    [
        pytest.param(
            family, workers, degree, marks=() if workers == 3 or family == "llama" else pytest.mark.slow
        )
        for family in ("gpt2", "llama", "qwen2", "mistral", "qwen3")
        for workers, degree in [(2, 1), (2, 2), (3, 3), (4, 2)]
    ],
)
def test_families_train_as_the_plain_loop(family, workers, degree):
    call(workers, check_training, family, degree)


@pytest.mark.sampled
@on(4)
@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "mistral"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_recomputation_micro_batches_and_a_sharded_optimizer(transport, family, reentrant):
    check_training(family, 2, reentrant, 1, shard_optimizer=True, transport=transport)


def whole_logits(run, model, batch):
    part, _ = run.split_sequence({name: value.to(run.device) for name, value in batch.items()})
    with torch.no_grad():
        return torch.cat(everyone(model(**part).logits.cpu()), 1)


@pytest.mark.sampled
@on(1, 2, 3)
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("lengths", [(6, 6), (4, 1, 7), (3, 5)])
def test_packed_documents_do_not_see_each_other(family, lengths):
    plain, ids = tiny(family), torch.randint(3, 19, (1, 12), generator=seeded(0))
    used = sum(lengths)
    expected = torch.cat([plain(document).logits for document in ids[:, :used].split(lengths, 1)], 1)
    positions = F.pad(torch.cat([torch.arange(length) for length in lengths]), (0, 12 - used))[None]
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": (torch.arange(12) < used).long()[None],
    }
    with abreast.Run(sequence_parallel=size()) as run:
        assert_close(whole_logits(run, run.prepare(tiny(family)), batch)[:, :used], expected.detach(), 1e-5)


@on(3)
def test_two_models_short_sequences_and_generate():
    from transformers import BatchEncoding

    with abreast.Run(sequence_parallel=3) as run:
        models = run.prepare(tiny("llama", 2).eval(), tiny("llama", 6).eval())
        for model, heads, length in zip(models, (2, 6), (2, 10), strict=True):
            plain, ids = tiny("llama", heads), torch.arange(3, 3 + length)[None]
            logits = whole_logits(run, model, BatchEncoding({"input_ids": ids}))
            assert_close(logits[:, :length], plain(ids).logits.detach(), 1e-5)
            if run.is_main:
                options = {"max_new_tokens": 4, "do_sample": False}
                assert_close(model.generate(ids.to(run.device), **options), plain.generate(ids, **options), 0)


@on(2)
def test_8_tokens_are_7_targets():
    with abreast.Run(sequence_parallel=2) as run:
        ids = torch.arange(8)[None]
        part, num_targets = run.split_sequence({"input_ids": ids, "labels": ids})
        assert (num_targets, part["labels"].tolist()) == [(4, [[1, 2, 3, 4]]), (3, [[5, 6, 7, -100]])][
            run.rank
        ]
        assert part["position_ids"].tolist() == part["input_ids"].tolist()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(19, 3 * 2 * 4), nn.Linear(8, 19)

    def forward(self, ids, attend):
        query, key, value = self.embed(ids).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.head(attend(query, key, value).transpose(1, 2).flatten(2))


def masked_mean(logits, labels):
    """0 / 0 where there are no targets, and so is its gradient."""
    losses = F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0), reduction="none")
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


@on(3)
def test_shard_of_only_prompt_passes_gradients_back(transport):
    batch, plain = {name: value[None] for name, value in rows()[0].items()}, Own()
    logits = plain(batch["input_ids"], lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    masked_mean(logits[:, :-1], batch["labels"][:, 1:]).backward()
    with abreast.Run(sequence_parallel=3, transport=transport) as run:
        model = run.prepare(Own())
        part, count = run.split_sequence({name: value.to(run.device) for name, value in batch.items()})
        attend = lambda *qkv: abreast.sequence_attention(*qkv, group=run.sequence_group, is_causal=True)  # noqa: E731
        loss = masked_mean(model(part["input_ids"], attend), part["labels"])
        assert loss.isnan() == (run.rank == 0)
        with pytest.raises(abreast.AbreastError, match="weight=num_targets"):
            run.backward(loss)
        run.backward(loss, weight=count)
    assert_close(gradients(model), gradients(plain))


class Smear(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


@on(2)
def test_what_cannot_be_split_is_refused_by_name():
    import transformers

    smeared = tiny("llama")
    smeared.model.layers[1].mlp = nn.Sequential(smeared.model.layers[1].mlp, Smear())
    mamba = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with abreast.Run(sequence_parallel=2) as run:
        for model, message in [
            (smeared, r"layers\.1\.mlp\.1 \(Smear\) mixes tokens"),
            (transformers.MambaForCausalLM(mamba), r"MambaForCausalLM .*conv1d"),
            (tiny("llama", rope_parameters=rope), "dynamic RoPE"),
            (
                transformers.LlamaForSequenceClassification(tiny("llama").config),
                "LlamaForSequenceClassification",
            ),
            (nn.ModuleDict({"memory": nn.LSTM(2, 2)}), r"memory \(LSTM\) mixes tokens"),
        ]:
            with pytest.raises(abreast.AbreastError, match=message):
                run.prepare(model)
        part, _ = run.split_sequence({"input_ids": torch.ones(1, 4, dtype=torch.int64, device=run.device)})
        with pytest.raises(abreast.AbreastError, match=r"model\(\*\*batch\)"):
            run.prepare(tiny("gpt2"))(part["input_ids"])
        with pytest.raises(abreast.AbreastError, match="different input_ids"):
            run.split_sequence({"input_ids": torch.full((1, 4), run.rank)})


def train_own(run, attend, loader, split, folder=None, stop=None):
    """Two epochs, or until the update `stop`."""
    model = Own()
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.9))
    if folder:
        run.load(folder, missing_ok=True)
    for _ in range(getattr(loader, "epoch", 0), 2):
        with getattr(run, "join", contextlib.nullcontext)():
            for batch in loader:
                part, count = split(batch)
                run.backward(masked_mean(model(part["input_ids"], attend), part["labels"]), weight=count)
                optimizer.step()
                optimizer.zero_grad()
                if stop and run.step == stop:
                    run.save(folder)
                    return None
    return snapshot(model)


def own_plain():
    def shift(batch):
        return batch | {"labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}, None

    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    return train_own(Plain(), attend, DataLoader(rows(), 3), shift)


def own_split(degree, options, tail="exact", **settings):
    with abreast.Run(sequence_parallel=degree, timeout=30, **options) as run:
        attend = functools.partial(abreast.sequence_attention, group=run.sequence_group, is_causal=True)
        loader = run.prepare_loader(DataLoader(rows(), 3), tail=tail)
        return train_own(run, attend, loader, run.split_sequence, **settings)


@on(4)
@pytest.mark.parametrize("shard", [False, True])
def test_a_whole_group_runs_dry_inside_join(transport, shard):
    assert_close(own_split(2, {"transport": transport, "shard_optimizer": shard}, "ragged"), own_plain())


@pytest.mark.sampled
@pytest.mark.parametrize("shard", [False, True])
def test_resuming_on_another_mesh(tmp_path, shard):
    for workers, degree, stop in [(4, 2, 1), (3, 3, 4), (2, 1, None)]:
        leg = functools.partial(own_split, degree, {"shard_optimizer": shard}, folder=tmp_path, stop=stop)
        weights = call(workers, leg)[0]
    assert_close(weights, call(1, own_plain)[0])


def test_powersgd_gives_one_result_on_any_mesh():
    def leg(degree, shard):
        return own_split(degree, {"compression": abreast.PowerSGD(1, start_step=1), "shard_optimizer": shard})

    alone = call(1, leg, 1, False)[0]
    assert_close(call(4, leg, 2, True)[3], alone)
    assert (alone["head.weight"].cpu() - call(1, own_plain)[0]["head.weight"]).abs().max() > 1e-3
