"""Learning without labels. Most of these methods compare samples, or remember them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.recipes.script import (
    adam,
    epochs,
    follow,
    gathered,
    loaders,
    metered,
    mlp,
    noise_like,
    normal,
    recipe,
    sgd,
    update,
)


def setup(run, model, count, batch_size):
    """Each sample has two views."""
    x = normal(count, 5)
    return run.prepare(model, sgd(model), *loaders(batch_size, x, x + 0.5 * noise_like(x)))


def frozen_copy(model):
    return copy.deepcopy(model).requires_grad_(False)


class MaskedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(4, 8), mlp(8, 4)
        self.blank, self.positions = nn.Parameter(torch.zeros(1, 1, 8)), nn.Parameter(normal(1, 6, 8))

    def forward(self, patches):
        size, length, width = patches.shape
        order = noise_like(patches[..., 0]).argsort(dim=1)
        back = order.argsort(dim=1)
        seen = self.encoder(patches.gather(1, order[:, :2, None].repeat(1, 1, width)))
        tokens = torch.cat([seen, self.blank.repeat(size, length - 2, 1)], dim=1)
        tokens = tokens.gather(1, back[..., None].repeat(1, 1, 8)) + self.positions
        guess = self.decoder(tokens + tokens.mean(1, keepdim=True))
        hidden = torch.ones(size, length, device=patches.device)
        hidden[:, :2] = 0
        hidden = hidden.gather(1, back)
        target = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6) ** 0.5
        return (((guess - target) ** 2).mean(-1) * hidden).sum() / hidden.sum()


@recipe
def masked_autoencoder(run, count, batch_size):
    model = MaskedAutoencoder()
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, normal(count, 6, 4))
    )
    printed = []
    for (patches,) in epochs(loader):
        loss = model(patches)
        assert torch.isfinite(loss)
        printed += update(run, optimizer, loss)
    return [model], printed, metered(run, validation, model)


@recipe(refused=True)
def clip(run, count, batch_size, cured=False):
    """Every image is scored against every caption."""
    model = nn.ModuleDict({"image": mlp(5, 4), "text": mlp(5, 4)})
    model.scale = nn.Parameter(torch.tensor(1.0))
    model, optimizer, loader, validation = setup(run, model, count, batch_size)
    printed = []
    for image, text in epochs(loader):
        left, right = F.normalize(model["image"](image)), F.normalize(model["text"](text))
        if cured:
            left, right = run.gather((left, right), grad=True)
        logits = model.scale.exp() * left @ right.T
        labels = torch.arange(len(logits), device=logits.device)
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        printed += update(run, optimizer, loss)
    with torch.no_grad():
        pairs = [run.gather((model["image"](image), model["text"](text))) for image, text in validation]
    left, right = (F.normalize(torch.cat(side)) for side in zip(*pairs, strict=True))
    return [model], printed, (left @ right.T).argmax(1)


@recipe(refused=True)
def simclr(run, count, batch_size, cured=False):
    """The other samples' views are the negatives."""
    model, optimizer, loader, validation = setup(run, mlp(5, 4), count, batch_size)
    printed = []
    for views in epochs(loader):
        features = model(torch.cat(views))
        if cured:
            features = torch.cat(run.gather(features.chunk(2), grad=True))
        similarity = F.cosine_similarity(features[:, None], features[None], dim=-1) / 0.5
        itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
        similarity = similarity.masked_fill(itself, -1e9)
        partner = itself.roll(len(features) // 2, 0)
        printed += update(run, optimizer, (similarity.logsumexp(-1) - similarity[partner]).mean())
    return [model], printed, gathered(run, validation, lambda x, _: model(x))


@recipe(refused=True)
def moco(run, count, batch_size, cured=False):
    """A queue keeps the keys of past batches."""
    model = nn.ModuleDict({"query": mlp(5, 4)})
    model["key"] = frozen_copy(model["query"])
    model.register_buffer("queue", F.normalize(normal(4, 32), dim=0))
    model.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
    model, optimizer, loader, validation = setup(run, model, count, batch_size)
    printed = []
    for first, second in epochs(loader):
        queries = F.normalize(model["query"](first))
        follow(model["key"], model["query"])
        keys = F.normalize(model["key"](second))
        own = torch.einsum("nc,nc->n", queries, keys)[:, None]
        logits = torch.cat([own, torch.einsum("nc,ck->nk", queries, model.queue.clone())], 1) / 0.2
        if cured:
            keys = run.gather(keys)
        start = int(model.pointer)
        model.queue[:, torch.arange(start, start + len(keys)) % 32] = keys.T
        model.pointer[0] = (start + len(keys)) % 32
        labels = torch.zeros(logits.shape[0], dtype=torch.long, device=logits.device)
        printed += update(run, optimizer, F.cross_entropy(logits, labels))
    return [model], printed, gathered(run, validation, lambda x, _: model["query"](x))


class DinoLoss(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total = total
        self.register_buffer("centre", torch.zeros(1, 8))

    def forward(self, student, teacher):
        wanted = F.softmax((teacher - self.centre) / 0.2, dim=-1).chunk(2)
        given = F.log_softmax(student / 0.5, dim=-1).chunk(2)
        loss = sum(torch.sum(-wanted[view] * given[1 - view], dim=-1).mean() for view in range(2)) / 2
        mean = self.total(teacher.sum(0, keepdim=True)) / self.total(len(teacher))
        self.centre = 0.9 * self.centre + 0.1 * mean
        return loss


@recipe(refused=True)
def dino(run, count, batch_size, cured=False):
    """The centre of the teacher's outputs follows the batch."""
    student = mlp(5, 8)
    teacher, criterion = run.prepare(frozen_copy(student), DinoLoss(run.sum if cured else lambda x: x))
    student, optimizer, loader, validation = setup(run, student, count, batch_size)
    printed = []
    for views in epochs(loader):
        crops = torch.cat(views)
        printed += update(run, optimizer, criterion(student(crops), teacher(crops)))
        follow(teacher, student)
    return [student, teacher, criterion], printed, gathered(run, validation, lambda x, _: teacher(x))


@recipe
def byol(run, count, batch_size):
    """The target follows the weights, and not the batch."""
    online = nn.Sequential(nn.Sequential(mlp(5, 4), nn.LayerNorm(4)), mlp(4, 4))
    target = run.prepare(frozen_copy(online[0]))
    online, optimizer, loader, validation = setup(run, online, count, batch_size)

    def distance(first, second):
        return 2 - 2 * (F.normalize(online(first)) * F.normalize(target(second)).detach()).sum(-1)

    printed = []
    for first, second in epochs(loader):
        printed += update(run, optimizer, (distance(first, second) + distance(second, first)).mean())
        follow(target, online[0])
    with torch.no_grad():
        means = [run.mean(distance(first, second).mean()) for first, second in validation]
    return [online, target], printed, means
