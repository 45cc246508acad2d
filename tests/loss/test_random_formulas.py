"""Random losses of sums, means, masks, constants and counts are exact, or refused if samples meet."""

import random

import pytest
import torch

import abreast
from tests.loss.test_formulas import SHARES, check_exact
from tests.support.pool import on

ROWS = (
    lambda out, y: (out - y).square(),
    lambda out, y: (out * y).tanh() + 2,
    lambda out, y: out.softmax(1),
    lambda out, y: (out - out.mean(1, keepdim=True)).exp(),
    lambda out, y: torch.cat([out, y], 1).cumsum(1)[:, 1:3].abs(),
    lambda out, y: torch.stack([out, y]).transpose(0, 1).reshape(-1, 2, 2).square().sum(1),
)
POOLINGS = (
    lambda rows, mask: rows.sum(),
    lambda rows, mask: rows.mean(),
    lambda rows, mask: rows.sum(1).mean(),
    lambda rows, mask: rows.mean(0).square().sum(),
    lambda rows, mask: rows.flatten().norm(3),
    lambda rows, mask: rows[mask].mean(),
    lambda rows, mask: (rows * mask).sum() / mask.sum().clamp(min=1),
    lambda rows, mask: (rows * mask).sum() / max(mask.sum().item(), 1),
    lambda rows, mask: rows.sum() / len(rows),
    lambda rows, mask: rows.sum() / rows.numel(),
    lambda rows, mask: rows.mean() * rows.size(0),
    lambda rows, mask: torch.stack([row.sum() for row in rows]).mean(),
)
JOINS = (
    lambda a, b, c: a + c * b,
    lambda a, b, c: a * b / 7,
    lambda a, b, c: a / (b + c),
    lambda a, b, c: torch.stack([a, b]).mean(),
    lambda a, b, c: (a + 1).log() + b.clamp(max=c),
    lambda a, b, c: torch.maximum(a, b * c),
)
MIXTURES = (
    lambda rows: rows + rows.flip(0),
    lambda rows: rows * rows.roll(1, 0),
    lambda rows: (rows - rows.mean(0)).square(),
    lambda rows: rows.cumsum(0),
    lambda rows: (rows @ rows.T).softmax(1) @ rows,
    lambda rows: rows / rows.amax(0),
    lambda rows: rows.sort(0).values * rows,
)


def random_loss(seed, mixes):
    draws = random.Random(seed)
    terms = [(draws.choice(ROWS), draws.choice(POOLINGS)) for _ in range(draws.randint(1, 4))]
    joins = [(draws.choice(JOINS), draws.choice([0.5, 2, 3, 4, 6, 0.25])) for _ in terms[1:]]
    mixed, mixture = draws.randrange(len(terms)), draws.choice(MIXTURES)

    def loss_of(out, y, mask, _):
        values = []
        for number, (rows_of, pool) in enumerate(terms):
            rows = rows_of(out, y)
            values.append(pool(mixture(rows) if mixes and number == mixed else rows, mask))
        loss = values[0]
        for value, (join, constant) in zip(values[1:], joins, strict=True):
            loss = join(loss, value, constant)
        return (loss + 1).log()

    return loss_of, draws.choice(list(SHARES))


def check(seed):
    check_exact(*random_loss(seed, mixes=False))
    with pytest.raises(abreast.AbreastError, match="would depend on the number of workers"):
        check_exact(*random_loss(seed, mixes=True))


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("seed", [*range(20), 84])
def test_random_losses(seed):
    check(seed)


@pytest.mark.slow
@on(2, 3)
@pytest.mark.parametrize("seed", range(20, 100))
def test_more_random_losses(seed):
    check(seed)
