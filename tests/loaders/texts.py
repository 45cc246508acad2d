"""Texts of uneven length, a small model of them, and a loop that trains it."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.oracles.plain import Plain, seeded, snapshot

VOCABULARY = 50


def texts(count=37, seed=1):
    """Each begins with its own number, plus 1."""
    generator = seeded(seed)
    lengths = torch.empty(count).log_normal_(1.6, 0.7, generator=generator).clamp(2, 24).long().tolist()
    rows = [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]
    for number, row in enumerate(rows):
        row[0] = 1 + number % (VOCABULARY - 1)
    return rows


def pad(rows):
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows if worker is None else self.rows[worker.id :: worker.num_workers])


def loader_of(rows, batch_size=12, **options):
    return DataLoader(rows, batch_size, collate_fn=pad, **options)


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.drop = nn.Embedding(VOCABULARY, 6), nn.Dropout(dropout)
        self.blocks = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, VOCABULARY)])

    def forward(self, tokens):
        return self.blocks[1](self.drop(self.blocks[0](self.embed(tokens).cumsum(1)).tanh()))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=0)


def train(run, loader, steps=None, dropout=0.0, folder=None, stop=None, in_loop=lambda loss: None, **options):
    """Trains for two epochs, or until the update `stop`, where it saves. `steps` are the options of that."""
    model, is_plain = Model(dropout), isinstance(run, Plain)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.5))
    loader = loader if is_plain else run.prepare_loader(loader, **options)
    if folder is not None:
        run.load(folder, missing_ok=True)
    for _ in range(getattr(loader, "epoch", 0), 2):
        for step in loader.steps(**steps) if steps and not is_plain else ([batch] for batch in loader):
            for tokens in step:
                run.backward(loss := loss_of(model, tokens))
                in_loop(loss)
            optimizer.step()
            optimizer.zero_grad()
            if stop is not None and run.step == stop:
                return run.save(folder)
    with contextlib.nullcontext() if is_plain else run.gathered(model):
        return snapshot(model)
