"""What the recipes have in common: a table of them, small data, and a stand-in for `Run`."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.oracles.plain import Plain, seeded

RECIPES = {}


class Recipe(NamedTuple):
    function: Callable
    refused: bool  # whether samples meet, or state follows the batch


def recipe(function=None, *, refused=False):
    """Adds `function(run, count, batch_size)` to the table. It returns models, printed losses and a score.

    A refused recipe also takes `cured`. With that it does as the error advises, and must be exact.
    """
    if function is None:
        return lambda function: recipe(function, refused=refused)
    assert function.__name__ not in RECIPES
    RECIPES[function.__name__] = Recipe(function, refused)
    return function


class PlainRun(Plain):
    def sum(self, value):
        return torch.as_tensor(value)

    def mean(self, value, weight=None):
        return torch.as_tensor(value).detach()

    def gather(self, value, *, grad=False, pad_value=None):
        if isinstance(value, tuple):
            return tuple(self.gather(item, grad=grad) for item in value)
        return value.detach() if torch.is_tensor(value) and not grad else value

    def meter(self):
        return PlainMeter(self)

    def prepare(self, *objects):
        self.batch_size = None
        return super().prepare(
            *(PlainLoader(self, item) if isinstance(item, DataLoader) else item for item in objects)
        )

    per_worker = staticmethod(contextlib.nullcontext)


class PlainLoader:
    """Tells its run the size of each batch, which is a meter's default weight."""

    def __init__(self, run, loader):
        self._run, self._loader, self.dataset = run, loader, loader.dataset

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        size = self._loader.batch_size
        for index, batch in enumerate(self._loader):
            self._run.batch_size = min(size, len(self.dataset) - index * size)
            yield batch


class PlainMeter:
    def __init__(self, run):
        self._run, self._total, self._weight = run, 0.0, 0.0

    def add(self, value, weight=None):
        weight = float(self._run.batch_size if weight is None else weight)
        self._total += float(value) * weight
        self._weight += weight

    def compute(self):
        return torch.tensor(self._total / self._weight)


def normal(*shape, seed=1):
    return torch.randn(shape, generator=seeded(seed))


def integers(high, *shape, seed=2):
    return torch.randint(high, shape, generator=seeded(seed))


def images(count, channels=1, side=4):
    return normal(count, channels, side, side)


def sentences(count, length=8, seed=3):
    """At least three tokens from 1 to 10, padded with 0."""
    lengths = 3 + integers(length - 2, count, 1, seed=seed + 100)
    return (1 + integers(10, count, length, seed=seed)) * (torch.arange(length) < lengths)


def unpadded(rows):
    return [row[row != 0] for row in rows]


def noise_like(x, salt=0):
    """Stands in for a draw. It depends on the sample alone, so it is the same on any worker."""
    return (37 * x + salt).sin()


def loaders(batch_size, *columns, collate_fn=None):
    """One loader for training and one for evaluation, over tensors or lists with an item for each sample."""
    tensors = all(map(torch.is_tensor, columns))
    data = TensorDataset(*columns) if tensors else list(zip(*columns, strict=True))
    return (
        DataLoader(data, batch_size, shuffle=True, generator=seeded(4), collate_fn=collate_fn),
        DataLoader(data, batch_size, collate_fn=collate_fn),
    )


def mlp(inputs, outputs, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def convnet(outputs):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU(), nn.Flatten(), nn.Linear(8, outputs))


def sgd(model, rate=0.05):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4)


def adam(model):
    """Its epsilon is large, so that a gradient of the wrong scale shows, and rounding does not."""
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def epochs(loader):
    for _ in range(2):
        yield from loader


def update(run, optimizer, loss, *terms):
    """Takes one step, and returns what the script would print: the loss and some of its terms."""
    optimizer.zero_grad()
    run.backward(loss)
    optimizer.step()
    return [value.item() for value in (loss, *terms)]


@torch.no_grad()
def follow(teacher, student, momentum=0.9):
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.mul_(momentum).add_(fast, alpha=1 - momentum)


@torch.no_grad()
def metered(run, validation, score):
    """The mean over all samples, where `score(*batch)` is the mean over a batch's."""
    meter = run.meter()
    for batch in validation:
        meter.add(score(*batch))
    return meter.compute()


@torch.no_grad()
def gathered(run, validation, rows):
    """Every sample's `rows(*batch)`, in the data's order."""
    return torch.cat([run.gather(rows(*batch)) for batch in validation])


def accuracy(run, model, validation):
    model.eval()
    return metered(run, validation, lambda x, y: (model(x).argmax(1) == y).double().mean())
