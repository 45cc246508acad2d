"""Losses over the global batch: `gather(grad=True)` and `backward_coupled`, against the plain loop."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.comm import pickling
from tests.oracles.plain import (
    assert_close,
    device,
    gradients,
    mlp,
    rank,
    same_as_plain,
    samples,
    size,
    snapshot,
)
from tests.support.pool import call, every_transport, on


class Clip(nn.Module):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.images = nn.Sequential(nn.Linear(5, 6), middle(6), nn.Tanh(), nn.Linear(6, 4))
        self.texts = nn.Sequential(nn.Linear(2, 6), middle(6), nn.Tanh(), nn.Linear(6, 4))
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        return F.normalize(self.images(batch[0])), F.normalize(self.texts(batch[1]))

    def loss(self, images, texts):
        logits = self.log_scale.exp() * images @ texts.T
        by_row = F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
        return (by_row + F.cross_entropy(logits.T, torch.arange(len(logits), device=logits.device))) / 2


def dropout(_):
    return nn.Dropout(0.3)


def train(backward, middle, run):
    """The last batch has 2 samples, so that there are fillers."""
    model = Clip(middle)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(24), 11))
    losses = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for loss in backward(run, model, loader) if isinstance(run, abreast.Run) else plain(model, loader):
            losses.append(loss.detach())
            optimizer.step()
            optimizer.zero_grad()
    return model, losses


def plain(model, loader):
    for batch in loader:
        (loss := model.loss(*model(batch))).backward()
        yield loss


def gathering(kind, run, model, loader):
    for batch in loader:
        images, texts = model(batch)
        if kind == "one by one":
            loss = model.loss(run.gather(images, grad=True), run.gather(texts, grad=True))
        else:
            loss = model.loss(*run.gather((images, texts), grad=True))
        if kind == "bare":
            loss.backward()
        elif kind == "weight 0":
            skips = run.rank == 0 and size() > 1
            run.backward(loss * (torch.nan if skips else 1), torch.tensor(0 if skips else 1.5 + run.rank))
        else:
            run.backward(loss)
        yield loss


def coupled(cut, run, model, loader):
    for step in loader.steps(**cut):
        yield run.backward_coupled(step, model, model.loss)


@pytest.mark.sampled
@on(1, 2, 3)
@pytest.mark.parametrize("kind", ["together", "one by one", "bare", "weight 0"])
@pytest.mark.parametrize("middle", [nn.Identity, nn.BatchNorm1d])
def test_a_contrastive_loss_through_gather(kind, middle, transport):
    same_as_plain(functools.partial(train, functools.partial(gathering, kind), middle), transport=transport)


@on(3)
@every_transport
def test_each_worker_may_score_only_its_own_rows(transport):
    def loop(run):
        model, loader = run.prepare(Clip(), DataLoader(samples(24), 11))
        for batch in loader:
            images, texts = model(batch)
            everyone = run.gather(texts, grad=True) if isinstance(run, abreast.Run) else texts
            run.backward(((images @ everyone.T).logsumexp(1) - (images * texts).sum(1)).mean())
        return gradients(model)

    same_as_plain(loop, transport=transport)


@pytest.mark.sampled
@on(1, 2, 3)
@pytest.mark.parametrize(
    ("cut", "middle", "options"),
    [
        ({}, nn.BatchNorm1d, {}),
        ({"micro_batch_size": 2}, nn.Identity, {"shard_optimizer": True}),
        ({"chunk_size": 3}, nn.Identity, {}),
        ({"chunk_size": 3}, nn.Identity, {"bitwise": True}),
    ],
)
def test_a_contrastive_loss_in_micro_batches(cut, middle, options):
    same_as_plain(functools.partial(train, functools.partial(coupled, cut), middle), **options)


def train_with_dropout_in_float32():
    torch.set_default_dtype(torch.float32)
    with abreast.Run(bitwise=True) as run:
        middle = lambda width: nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.3))  # noqa: E731
        model, losses = train(functools.partial(coupled, {"chunk_size": 3}), middle, run)
    return snapshot([model.cpu(), [loss.cpu() for loss in losses]])


def test_a_contrastive_loss_with_dropout_has_equal_bits():
    assert_close(call(3, train_with_dropout_in_float32)[2], call(1, train_with_dropout_in_float32)[0], 0)


@on(3)
@pytest.mark.parametrize("cut", [{"micro_batch_size": 2}, {"chunk_size": 3}])
def test_both_passes_draw_the_same(cut):
    drawn = []

    def encode(batch):
        outputs = model(batch)
        drawn.append((np.random.rand(), outputs[0].tolist()))
        return outputs

    def loss(images, texts):
        return model.loss(F.dropout(images), texts)

    with abreast.Run() as run:
        model, loader = run.prepare(Clip(dropout), DataLoader(samples(22), 11))
        for step in loader.steps(**cut):
            assert len(set(run.gather(run.backward_coupled(step, encode, loss)).tolist())) == 1
    assert drawn[0:2] == drawn[2:4] and drawn[4:6] == drawn[6:8] and len({n for n, _ in drawn}) == 4


@on(1)
def test_what_is_kept_for_backward_does_not_grow_with_the_batch():
    class Kept:
        now = peak = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Kept.now += tensor.numel()
            Kept.peak = max(Kept.peak, Kept.now)

        def __del__(self):
            Kept.now -= self.tensor.numel()

    def encode(batch):
        with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
            return model(batch)

    peaks = []
    for batch_size in (4, 40):
        with abreast.Run() as run:
            model, loader = run.prepare(Clip(), DataLoader(samples(batch_size), batch_size))
            for step in loader.steps(2):
                run.backward_coupled(step, encode, model.loss)
        peaks.append(Kept.peak)
    assert peaks[0] == peaks[1] > 0


@on(1, 3)
def test_misuse_is_loud_on_every_worker():
    with abreast.Run() as run:
        model, loader = run.prepare(Clip(), DataLoader(samples(4), 4))
        for cut in ({"micro_batch_size": 4}, {"chunk_size": 1}):
            with pytest.raises(abreast.AbreastError, match="backward_coupled"):
                for step in loader.steps(**cut):
                    for batch in step:
                        run.gather(model(batch), grad=True)
        with pytest.raises(TypeError, match=r"loader\.steps"):
            run.backward_coupled(next(iter(loader)), model, model.loss)
        if size() > 1:  # alone, each row is counted once
            with pytest.raises(abreast.AbreastError, match="a sum over rows that were gathered"):
                for batch in loader:
                    run.backward(run.gather(model(batch)[0], grad=True).sum(), reduction="sum")
        own = torch.Generator(device())
        for encode, message in [
            (lambda batch: (*model(batch), model.log_scale), "one row for each sample"),
            (
                lambda batch: [x * torch.rand((), generator=own, device=x.device) for x in model(batch)],
                "twice",
            ),
        ]:
            with pytest.raises((ValueError, abreast.AbreastError), match=message):
                for step in loader.steps(2):
                    run.backward_coupled(step, encode, model.loss)


@on(2)
def test_a_sequence_split_is_refused_by_name():
    with (
        abreast.Run(sequence_parallel=2) as run,
        pytest.raises(abreast.AbreastError, match="sequence_parallel"),
    ):
        run.gather(torch.ones(2, requires_grad=True), grad=True)


@on(1, 3)
def test_a_graph_is_dropped_unless_it_is_asked_for():
    with abreast.Run() as run:
        outputs = run.prepare(mlp())(torch.ones(2, 5, device=run.device))
        assert not run.gather(outputs, grad=False).requires_grad and not run.gather(outputs).requires_grad
        assert run.gather(outputs, grad=True).requires_grad


@on(3)
def test_later_axes_are_padded_and_no_tensor_is_pickled():
    own = torch.full((1 + rank() % 2, 1 + rank(), 2), 1.0 + rank(), device=device(), requires_grad=True)
    expected = torch.full((4, 3, 2), -1.0)
    expected[0, :1], expected[1:3, :2], expected[3] = 1, 2, 3
    with abreast.Run() as run, pytest.MonkeyPatch.context() as patch:
        patch.delattr(pickling, "_dense")
        result = run.gather({"tensor": own, "array": own.detach().cpu().numpy()}, grad=True, pad_value=-1)
        assert_close([result["tensor"].detach(), torch.from_numpy(result["array"])], [expected] * 2)
        with pytest.raises(abreast.AbreastError, match="pad_value"):
            run.gather(own, grad=False)
    assert result["tensor"].requires_grad and result["tensor"].device == device()


@on(1, 3)
@pytest.mark.parametrize(
    "kind",
    ["BatchNorm behind the gather", "frozen encoder", pytest.param("compiled loss", marks=pytest.mark.slow)],
)
def test_a_head_on_the_global_batch(kind):
    def train(run):
        model = nn.ModuleList([mlp(), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 3))])
        model[0].requires_grad_(kind != "frozen encoder")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(24), 11))
        head = model[1][1] if kind == "compiled loss" else model[1]

        def loss_fn(rows):
            return (head(rows).tanh() @ head(rows).T).logsumexp(1).mean()

        if not isinstance(run, abreast.Run):
            losses = (loss_fn(model[0](x)).backward() for x, _ in loader)
        elif kind == "BatchNorm behind the gather":
            losses = (run.backward(loss_fn(run.gather(model[0](x), grad=True))) for x, _ in loader)
        else:
            chosen = torch.compile(loss_fn, backend="aot_eager") if kind == "compiled loss" else loss_fn
            steps = loader.steps(chunk_size=3)
            losses = (run.backward_coupled(step, lambda batch: model[0](batch[0]), chosen) for step in steps)
        for _ in losses:
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train)


@on(2)
def test_autograd_grad_through_a_gather_is_refused():
    with abreast.Run() as run:
        model, loader = run.prepare(mlp(), DataLoader(samples(4), 4))
        for x, _ in loader:
            loss = run.gather(model(x.requires_grad_()), grad=True).square().mean()
            with pytest.raises(abreast.AbreastError, match="cannot go through gather"):
                torch.autograd.grad(loss, x)


@on(3)
def test_a_worker_with_a_filler_of_one_loader_passes_on_the_gradients_of_anothers_rows():
    def gradient(prepare, gather):
        model, *loaders = prepare(mlp(), DataLoader(samples(2), 5), DataLoader(samples(8, 3), 8))
        for labelled, (others, _) in zip(*loaders, strict=True):
            codes = gather(model(others))
            (
                (model(labelled[0]) - labelled[1]).square().mean() + (codes @ codes.T).logsumexp(1).mean()
            ).backward()
        return model[0].weight.grad

    expected = gradient(lambda *objects: objects, lambda rows: rows)
    with abreast.Run() as run:
        assert_close(gradient(run.prepare, lambda rows: run.gather(rows, grad=True)), expected)
