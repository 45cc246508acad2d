"""Losses that are exact, losses in which samples meet, and a loop that trains on either."""

import contextlib
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.oracles.plain import assert_close, assert_replicas_equal, mlp, seeded, snapshot
from tests.recipes.script import PlainRun

# The number of samples, and the batch's size. On 3 workers, the last batch of "unequal" leaves a filler.
SHARES = {"equal": (36, 12), "unequal": (16, 7), "one_row": (9, 3)}


def data(count):
    generator = seeded(1)
    x, y = torch.randn(count, 5, generator=generator), torch.randn(count, 2, generator=generator)
    mask = torch.rand(count, 2, generator=generator) < 0.6
    mask[1:3], mask[::3, 0] = False, True  # some shares have no items, but no batch
    return TensorDataset(x, y, mask)


def train(run, loss_of, shares, micro=None, wrap=lambda model: model):
    count, batch_size = SHARES[shares]
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data(count), batch_size))
    is_plain, printed = isinstance(run, PlainRun), []
    forward = model if is_plain else wrap(model)
    for step in loader.steps(micro) if micro and not is_plain else ([batch] for batch in loader):
        for x, y, mask in step:
            run.backward(loss := loss_of(forward(x), y, mask, model))
        printed += [] if micro else [loss.item()]
        optimizer.step()
        optimizer.zero_grad()
    with contextlib.nullcontext() if is_plain else run.gathered(model):
        return snapshot(model), printed


def check_exact(loss_of, shares, micro=None, wrap=lambda model: model, **options):
    expected = train(PlainRun(), loss_of, shares)
    with abreast.Run(timeout=30, **options) as run:
        actual = train(run, loss_of, shares, micro, wrap)
    assert_close(actual[:1] if micro else actual, expected[:1] if micro else expected)
    assert_replicas_equal(actual)


def errors(out, y):
    return (out - y).square()


def labels(y, mask):
    return y.argmax(1).masked_fill(~mask[:, 0], -100)


def in_a_loop(out, y, *_):
    total = 0
    for own, wanted in zip(out, y, strict=True):
        total += errors(own, wanted).mean() + 0.1 * own.abs().max()
    return total / len(y)


def by_a_kept_length(out, y, *_):
    n = len(y)
    return (-0.5 * out.cos().sum() + errors(out, y).sum() / 2) / n


def times_a_kept_size(out, y, mask, _):
    n = out.shape[0]
    parts = torch.zeros(2, device=out.device)
    parts[0], parts[1] = errors(out, y).mean(), out[mask].abs().sum() / mask.sum().clamp(min=1)
    parts[1] *= 0.5
    return 0.1 * parts.sum() * n


def skips_an_empty_term(out, y, mask, _):
    loss = out.square().mean()
    if mask.any():
        loss = loss + F.l1_loss(out[mask], y[mask])
    return loss


def weighted(out, y, weights):
    return (errors(out, y) * weights).sum() / weights.sum()


def dice(out, y, *_):
    shares, wanted = out.sigmoid(), (y > 0).double()
    return 1 - ((2 * (shares * wanted).sum(0) + 1) / (shares.sum(0) + wanted.sum(0) + 1)).mean()


def balancing(out, y, *_):
    chances = out.softmax(1)
    return errors(out, y).mean() + (F.one_hot(chances.argmax(1), 2).double().mean(0) * chances.mean(0)).sum()


def counted_by_index(out, y, *_):
    uses = torch.zeros(2, device=out.device).scatter_add_(0, out.argmax(1), torch.ones_like(out[:, 0]))
    return (uses / out.size(0) * out.softmax(1).mean(0)).sum()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, y, mask):
        count = mask.sum().clamp(min=1)
        ctx.gradient = 2 * (out - y) * mask / count
        return (errors(out, y) * mask).sum() / count

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient, None, None


# These have one divisor, and so go with micro-batches too.
ONE_DIVISOR = {
    "masked": lambda out, y, mask, _: (errors(out, y) * mask).sum() / mask.sum().clamp(min=1),
    "selected": lambda out, y, mask, _: F.mse_loss(out[mask], y[mask]),
    "over_a_float": lambda out, y, mask, _: (errors(out, y) * mask).sum() / max(float(mask.sum()), 1.0),
    "over_an_item": lambda out, y, mask, _: (errors(out, y) * mask).sum() / (mask.sum().item() + 1e-3),
    "summed": lambda out, y, *_: 0.1 * errors(out, y).sum(),
    "over_a_constant": lambda out, y, *_: errors(out, y).sum() / 12,
    "over_a_constant_like_a_share": lambda out, y, *_: errors(out, y).sum() / 4 + errors(out, y).sum() / 6,
    "over_len": lambda out, y, *_: errors(out, y).sum() / len(y),
    "over_twice_len": lambda out, y, *_: errors(out, y).sum() / (2 * len(y)),
    "times_one_over_len": lambda out, y, *_: errors(out, y).sum() * (1.0 / len(y)),
    "over_numel": lambda out, y, *_: errors(out, y).sum() / y.numel(),
    "by_a_kept_length": by_a_kept_length,
    "rows_over_a_count": lambda out, y, mask, _: (errors(out, y) * mask / mask.sum()).sum(),
    "rows_over_len": lambda out, y, *_: (errors(out, y) / len(y)).sum(),
    "scaled_sum": lambda out, y, *_: errors(out, y).sum() * torch.tensor(0.05, device=out.device),
    "root_of_a_mean": lambda out, y, *_: errors(out, y).mean().sqrt(),
    "norm": lambda out, y, *_: (out - y).norm(),
    "two_sums": lambda out, y, *_: 0.1 * (F.mse_loss(out, y, reduction="sum") - 0.5 * out.cos().sum()),
    "two_means": lambda out, y, *_: F.mse_loss(out, y) + 4 * out.abs().mean(),
    "ignoring": lambda out, y, mask, _: F.cross_entropy(out, labels(y, mask), label_smoothing=0.1) / 3,
    "batchmean": lambda out, y, *_: F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "soft_targets": lambda out, y, *_: F.cross_entropy(out, y.softmax(1)),
    "in_a_loop": in_a_loop,
    "fused": lambda out, y, mask, _: Fused.apply(out, y, mask),
    "over_a_shapes_product": lambda out, y, *_: errors(out, y).sum() / y.shape.numel(),
    "over_numpys_integer": lambda out, y, *_: errors(out, y).sum() / y.size(0) / np.prod(y.shape[1:]),
    "expanded_weights": lambda out, y, *_: weighted(out, y, y.new_tensor([1, 3]).expand_as(y)),
    "repeated_weights": lambda out, y, *_: weighted(out, y, y.new_tensor([1, 3]).repeat(y.size(0), 1)),
    "weights_of_len": lambda out, y, *_: weighted(out, y, torch.ones(len(y), 2, device=y.device)),
    "indexed_by_a_range": lambda out, y, *_: out[range(len(y)), y.argmax(1)].mean() * 0.25 / math.log(2),
    "mapped": lambda out, y, *_: 0.1 * torch.vmap(errors)(out, y).sum(),
    "diagonal": lambda out, y, *_: (out @ y.T).diag().square().mean(),
}
SEVERAL = {
    "other_items": lambda out, y, mask, _: F.cross_entropy(out, labels(y, mask)) + errors(out, y).mean(),
    "times_len": lambda out, y, mask, _: 0.1 * (out[mask].square().mean() + errors(out, y).mean()) * len(y),
    "times_a_kept_size": times_a_kept_size,
    "skips_an_empty_term": skips_an_empty_term,
    "a_mean_and_a_sum": lambda out, y, *_: errors(out, y).mean() + 0.01 * out.abs().sum(),
    "guarded_in_line": lambda out, y, mask, _: out.square().mean() + (out[mask].mean() if mask.any() else 0),
    "dice": dice,
    "balancing": balancing,
    "counted_by_index": counted_by_index,
    "a_term_for_each_row": lambda out, y, *_: (errors(out, y).sum(1) + 0.3 * out.abs().mean()).mean(),
    "gram_matrix": lambda out, *_: (
        (out.T @ out / out.size(0) - torch.eye(2, device=out.device)).square().sum()
    ),
    "normalised_by_its_value": lambda out, y, *_: (loss := errors(out, y).mean()) / loss.item() + out.mean(),
}
WITH_WEIGHTS = {
    "regularised": lambda out, y, mask, model: (
        F.mse_loss(out[mask], y[mask]) + 0.1 * model[0].weight.abs().sum()
    ),
    "learnt_balance": lambda out, y, _, model: (
        errors(out, y).sum() * (-model[4].bias[0]).exp() / 9 + model[4].bias[0]
    ),
}
BY_LENGTH = {
    "weights_over_a_size": lambda out, y, _, model: F.mse_loss(out, y) + model[0].bias.norm() / y.size(0),
    "weights_times_len": lambda out, y, _, model: 0.1 * (out.sin().sum() + len(y) * model[0].bias.norm()),
    "expanded_parameter": lambda out, y, _, model: (out.sin().sum() + model[4].bias.expand_as(y).sum()) / 9,
}
LOSSES = BY_LENGTH | ONE_DIVISOR | SEVERAL | WITH_WEIGHTS

MIXING = {
    "pairs": lambda out, y, *_: (out @ y.T).logsumexp(1).mean(),
    "broadcast": lambda out, y, *_: (out[:, None] - y[None]).square().mean(),
    "einsum": lambda out, y, *_: torch.einsum("ad,bd->ab", out, y).square().mean(),
    "distances": lambda out, y, *_: torch.cdist(out, y).mean(),
    "flip": lambda out, y, *_: errors(out, y.flip(0)).mean(),
    "shuffle": lambda out, y, *_: errors(out, y[torch.randperm(len(y))]).mean(),
    "neighbours": lambda out, *_: errors(out[1:], out[:-1]).mean(),
    "first": lambda out, y, *_: errors(out, y[0]).mean(),
    "sort": lambda out, y, *_: out[:, 0][y[:, 0].argsort()].exp().cumsum(0).log().mean(),
    "hardest": lambda out, y, *_: errors(out, y).sum(1).topk(1).values.mean(),
    "largest": lambda out, y, *_: errors(out, y).max(),
    "standardised": lambda out, y, *_: (out * (y - y.mean()) / (y.std() + 1e-8)).mean(),
    "nuclear_norm": lambda out, *_: torch.linalg.svdvals(out).sum(),
    "by_the_largest_item": lambda out, y, *_: errors(out, y / y.abs().max().item()).mean(),
    "groups": lambda out, *_: out.view(2, -1, 2).std(0).mean(),
    "softmax": lambda out, y, *_: (out.softmax(0) * y).sum(),
    "class_weights": lambda out, y, *_: F.cross_entropy(
        out, y.argmax(1), 1 / (1 + y.argmax(1).bincount(minlength=2))
    ),
}
