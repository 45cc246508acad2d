"""Training recipes with random draws. Each gives a model, its samples, a collate function and a loss."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

from tests.oracles.plain import seeded

COUNT, WORDS = 25, 24
RECIPES = {}


class Recipe(NamedTuple):
    model: nn.Module
    samples: Any
    loss: Any
    collate: Any = default_collate
    tolerance: float = 1e-9


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def sentences():
    lengths = torch.randint(3, 9, (COUNT,), generator=seeded(1))
    return [torch.randint(2, WORDS, (length,), generator=seeded(n)) for n, length in enumerate(lengths)]


def images():
    pixels = torch.randn(COUNT, 1, 6, 6, generator=seeded(1))
    return list(zip(pixels, torch.randint(3, (COUNT,), generator=seeded(2)), strict=True))


def padded(rows, side="right"):
    tokens = pad_sequence(rows, batch_first=True, padding_side=side)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.where(tokens > 0, -100),
    }


def own_loss(model, batch):
    return model(**batch).loss


def next_token_loss(model, batch):
    """transformers would compute it in float32."""
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def tiny_bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return BertForMaskedLM(BertConfig(vocab_size=WORDS, **sizes)).train()


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, bos_token_id=1, eos_token_id=1, **sizes)).train()


@recipe
def bert():
    return Recipe(tiny_bert(), sentences(), own_loss, padded)


@recipe
def gpt2():
    return Recipe(tiny_gpt2(), sentences(), own_loss, padded)


@recipe
def gpt2_with_checkpointing():
    model = tiny_gpt2()
    model.gradient_checkpointing_enable()
    return Recipe(model, sentences(), next_token_loss, padded)


@recipe
def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))
    return Recipe(model.train(), sentences(), own_loss, padded, 1e-7)


@recipe
def masking_collator():
    def collate(rows):
        batch = padded(rows)
        hidden = torch.from_numpy(np.random.rand(*batch["labels"].shape) < 0.4)
        hidden[:, 0] = True
        batch["input_ids"] = batch["input_ids"].masked_fill(hidden, random.choice([1, 2]))
        return batch | {"labels": batch["labels"].where(hidden, -100)}

    return Recipe(tiny_bert(), sentences(), own_loss, collate)


@recipe
def left_padding():
    """GPT-2 numbers the positions from the batch's left edge, so it matters what is collated together."""
    return Recipe(tiny_gpt2(), sentences(), next_token_loss, lambda rows: padded(rows, "left"))


@recipe
def sampled_generation():
    def loss(model, prompts):
        tokens = model.generate(prompts, do_sample=True, max_new_tokens=4, pad_token_id=0)
        losses = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        return (losses.mean(1) * (tokens[:, -1] % 3 - 1)).mean()

    return Recipe(tiny_gpt2(), [row[:3] for row in sentences()], loss)


class DropPathViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, 8, 3, 3), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2))

    def forward(self, pixels):
        x = self.patches(pixels).flatten(2).mT
        for block in self.blocks:
            x = x + block(x) * x.new_empty(len(x), 1, 1).bernoulli_(0.7) / 0.7
        return self.head(x.mean(1))


@recipe
def vision_transformer():
    return Recipe(DropPathViT(), images(), classify)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(36, 6)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(36, 8), nn.Dropout(0.3), nn.Linear(8, 3)) for _ in range(6)
        )

    def forward(self, pixels):
        x = pixels.flatten(1)
        gates, chosen = (self.router(x) + torch.randn(len(x), 6).to(x.device)).softmax(1).max(1)
        result = x.new_zeros(len(x), 3)
        for number in chosen.unique():
            result[chosen == number] = self.experts[number](x[chosen == number])
        return result * gates[:, None]


@recipe
def mixture_of_experts():
    return Recipe(Experts(), images(), classify)


@recipe
def packed_lstm():
    model = nn.ModuleList([nn.Embedding(WORDS, 6), nn.LSTM(6, 6, 2, dropout=0.3), nn.Linear(6, WORDS)])

    def loss(model, packed):
        states, _ = model[1](packed._replace(data=model[0](packed.data)))
        return F.cross_entropy(model[2](states.data), packed.data)

    return Recipe(model, sentences(), loss, lambda rows: pack_sequence(rows, enforce_sorted=False))


@recipe
def diffusion():
    def loss(model, batch):
        noise, level = torch.randn_like(batch[0]), torch.rand(len(batch[0]), 1, 1, 1, device=batch[0].device)
        return F.mse_loss(model(batch[0] * level.sqrt() + noise * (1 - level).sqrt()), noise)

    return Recipe(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.SiLU(), nn.Conv2d(4, 1, 1)), images(), loss)


def cnn(momentum=0.1):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(), nn.Dropout2d(0.2)]
    return nn.Sequential(
        *layers, nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.Linear(12, 3)
    )


@recipe
def mixup():
    def loss(model, batch):
        (x, y), share, order = batch, np.random.beta(1, 1), torch.randperm(len(batch[0]))
        targets = F.one_hot(y, 3).to(x.dtype)
        mixed = [share * tensor + (1 - share) * tensor[order] for tensor in (x, targets)]
        return classify(model, mixed)

    return Recipe(nn.Sequential(nn.Flatten(), nn.Linear(36, 3)), images(), loss)


class Augmented:
    def __init__(self):
        self.images = images()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        pixels, label = self.images[index]
        return (pixels + 0.1 * torch.randn(6, 6)) * random.uniform(0.5, 1) + np.random.rand(), label


@recipe
def cnn_with_batch_norm():
    return Recipe(cnn(), Augmented(), classify)


@recipe
def spectral_norm():
    """Its buffers move in every forward."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(36, 3))
    return Recipe(nn.Sequential(nn.Flatten(), nn.Dropout(), layer), images(), classify)
