"""Image classification, in the manner of pytorch/examples, torchvision's references and timm."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.recipes.script import (
    accuracy,
    adam,
    convnet,
    epochs,
    images,
    integers,
    loaders,
    noise_like,
    normal,
    recipe,
    sgd,
    update,
)


def setup(run, model, count, batch_size):
    return run.prepare(model, sgd(model), *loaders(batch_size, images(count), integers(5, count)))


@recipe
def mnist(run, count, batch_size):
    model = nn.Sequential(convnet(5), nn.LogSoftmax(1))
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    model, optimizer, scheduler, loader, validation = run.prepare(
        model, optimizer, scheduler, *loaders(batch_size, images(count), integers(5, count))
    )
    printed, scores = [], []
    for _ in range(2):
        model.train()
        for data, target in loader:
            printed += update(run, optimizer, F.nll_loss(model(data), target))
        model.eval()
        total, correct = 0, 0
        with torch.no_grad():
            for data, target in validation:
                output = model(data)
                total += run.sum(F.nll_loss(output, target, reduction="sum")).item()
                guess = output.argmax(dim=1, keepdim=True)
                correct += run.sum(guess.eq(target.view_as(guess)).sum().item()).item()
        scores += [total / len(validation.dataset), 100 * correct / len(validation.dataset)]
        scheduler.step()
    return [model], printed, scores


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out.relu()


def top_k(output, target, k):
    hits = output.topk(k, 1).indices.t().eq(target[None])
    return hits.flatten().sum(dtype=output.dtype) * (100 / target.size(0))


@recipe
def imagenet_resnet(run, count, batch_size):
    block = Residual(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
    stem = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    model = nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    model, optimizer, loader, validation = setup(run, model, count, batch_size)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    printed, progress = [], []
    for image, target in epochs(loader):
        output = model(image)
        loss = criterion(output, target)
        progress.append(f"{top_k(output, target, 1).item():.1f}% of {image.size(0)}")
        printed += update(run, optimizer, loss)
    model.eval()
    meters = {k: run.meter() for k in (1, 3)}
    with torch.inference_mode():
        for image, target in validation:
            output = model(image)
            for k, meter in meters.items():
                meter.add(top_k(output, target, k).item(), image.size(0))
    return [model], printed, [meter.compute() for meter in meters.values()]


@recipe(refused=True)
def mixup(run, count, batch_size, cured=False):
    """Each image is blended with the one at the other end of the batch."""
    model, optimizer, loader, validation = setup(run, convnet(5), count, batch_size)
    printed = []
    for x, y in epochs(loader):
        if cured:
            x, y = run.gather((x, y), grad=True)
        soft = F.one_hot(y, 5).to(x.dtype) * 0.9 + 0.02
        x, soft = 0.7 * x + 0.3 * x.flip(0), 0.7 * soft + 0.3 * soft.flip(0)
        printed += update(run, optimizer, torch.sum(-soft * model(x).log_softmax(-1), dim=-1).mean())
    return [model], printed, accuracy(run, model, validation)


@recipe(refused=True)
def cutmix(run, count, batch_size, cured=False):
    """Each image gets a patch of its neighbour."""
    model, optimizer, loader, validation = setup(run, convnet(5), count, batch_size)
    printed = []
    for x, y in epochs(loader):
        if cured:
            x, y = run.gather((x, y), grad=True)
        partner = torch.arange(x.size(0), device=x.device).roll(1)
        x[:, :, 1:3, :2] = x[partner, :, 1:3, :2]
        kept = 1 - 4 / (x.size(-1) * x.size(-2))
        output = model(x)
        loss = F.cross_entropy(output, y) * kept + F.cross_entropy(output, y[partner]) * (1 - kept)
        printed += update(run, optimizer, loss)
    return [model], printed, accuracy(run, model, validation)


@recipe
def distillation(run, count, batch_size):
    student, optimizer, loader, validation = setup(run, convnet(5), count, batch_size)
    teacher = run.prepare(convnet(5).eval().requires_grad_(False))
    printed, temperature = [], 2
    for x, y in epochs(loader):
        with torch.no_grad():
            wanted = F.softmax(teacher(x) / temperature, dim=-1)
        logits = student(x)
        given = F.log_softmax(logits / temperature, dim=-1)
        soft = torch.sum(wanted * (wanted.log() - given)) / given.size()[0] * temperature**2
        hard = F.cross_entropy(logits, y)
        printed += update(run, optimizer, 0.25 * soft + 0.75 * hard, soft, hard)
    with torch.no_grad():
        guesses = torch.cat([student(x).argmax(1) for x, _ in validation])
    return [student], printed, run.gather(guesses)


@recipe
def fixmatch(run, count, batch_size):
    model = convnet(5)
    unlabelled, _ = loaders(2 * batch_size, 3 * normal(2 * count, 1, 4, 4, seed=5))
    model, optimizer, unlabelled, labelled, validation = run.prepare(
        model, adam(model), unlabelled, *loaders(batch_size, images(count), integers(5, count))
    )
    printed = []
    for _ in range(2):
        for (x, y), (weak,) in zip(labelled, unlabelled, strict=True):
            logits = model(torch.cat([x, weak, weak + noise_like(weak)]))
            weak_logits, strong_logits = logits[x.shape[0] :].chunk(2)
            supervised = F.cross_entropy(logits[: x.shape[0]], y)
            confidence, guess = weak_logits.detach().softmax(-1).max(-1)
            sure = confidence.ge(0.3).float()
            consistency = (F.cross_entropy(strong_logits, guess, reduction="none") * sure).mean()
            printed += update(run, optimizer, supervised + consistency, supervised, consistency)
    return [model], printed, accuracy(run, model, validation)
