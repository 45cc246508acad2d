"""Idioms of image classification: torchvision's references, timm, and PyTorch's tutorials."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data

from tests.loops.script import batches, loop, net, points, setup, squared
from tests.oracles.plain import seeded


def images(count=18):
    x, y = points(count).tensors
    return data.TensorDataset(torch.randn(count, 2, 4, 4, generator=seeded(4)) + x[:, :1, None, None], y)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )


@loop
def quickstart(run, script):
    model, optimizer, loader = setup(run)
    test = run.prepare(batches(13, 6, seed=2, shuffle=False))
    for _ in script.epochs(loader):
        model.train()
        for x, y in loader:
            loss = nn.CrossEntropyLoss()(model(x.to(run.device)), y.to(run.device))
            loss.backward()
            script.update(optimizer)
        model.eval()
        accuracy = run.meter()
        with torch.no_grad():
            for x, y in test:
                accuracy.add((model(x).argmax(1) == y).double().mean(), len(x))
    return model, accuracy.compute()


@loop
def transfer_learning_with_phases(run, script):
    model, optimizer, train = setup(run)
    scheduler = run.prepare(lr_scheduler.StepLR(optimizer, 1, 0.5))
    loaders = {"train": train, "val": run.prepare(batches(7, 3, seed=2))}
    for epoch in script.epochs(train):
        for phase, loader in loaders.items():
            model.train(phase == "train")
            losses = run.meter()
            for x, y in loader:
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = F.cross_entropy(model(x), y)
                    if phase == "train":
                        run.backward(loss)
                        optimizer.step()
                losses.add(loss.item(), x.size(0))
            if phase == "train":
                scheduler.step()
        if epoch < 2:
            script.save()
    return model, losses.compute()


@loop
def splits_at_random_and_lowers_the_rate_on_a_plateau(run, script):
    train, held_out = data.random_split(points(24), [17, 7])
    model, optimizer, loader = setup(run, data.DataLoader(train, 8, shuffle=True))
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
    scheduler, validation = run.prepare(scheduler, data.DataLoader(held_out, 3))
    for _ in script.epochs(loader, 4):
        for x, y in loader:
            run.backward(F.nll_loss(model(x).log_softmax(1), y))
            script.update(optimizer)
        with torch.inference_mode():
            losses = [run.mean(F.cross_entropy(model(x), y)) for x, y in validation]
        scheduler.step(sum(losses))
    return model


@loop
def smooths_labels_clips_and_averages(run, script):
    model, optimizer, loader = setup(run, data.DataLoader(images(), 8, shuffle=True), convolutional())
    schedules = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 1), lr_scheduler.CosineAnnealingLR(optimizer, 3)]
    scheduler = run.prepare(lr_scheduler.SequentialLR(optimizer, schedules, [1]))
    average = swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.7), use_buffers=True)
    run.register(average=average)
    for _ in script.epochs(loader):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
            optimizer.zero_grad()
            run.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            average.update_parameters(model)
            script.save()
        scheduler.step()
    return model, average


@loop(loud="run.prepare has not had")
def averages_weights_and_updates_batch_norm(run, script):
    model, optimizer, loader = setup(run, data.DataLoader(images(), 8, shuffle=True), convolutional())
    average = swa_utils.AveragedModel(model)
    run.register(average=average)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.cross_entropy(model(x), y))
            script.update(optimizer)
        average.update_parameters(model)
    swa_utils.update_bn(loader, average)
    return average


@loop
def normalises_in_a_prefetcher(run, script):
    def prefetched(loader):
        ready = None
        for x, y in loader:
            following = x.to(run.device, non_blocking=True).sub_(0.1).div_(2), y.to(run.device)
            if ready is not None:
                yield ready
            ready = following
        if ready is not None:
            yield ready

    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in prefetched(loader):
            run.backward(F.cross_entropy(model(x), y))
            script.update(optimizer)
    return model


@loop
def scales_bytes_in_a_prefetcher(run, script):
    def prefetched(loader):
        ready = None
        for x, y in loader:
            following = x.double() / 255, y
            if ready is not None:
                yield ready
            ready = following
        if ready is not None:
            yield ready

    x, y = points().tensors
    pixels = data.TensorDataset((x.sigmoid() * 255).byte(), y)
    model, optimizer, loader = setup(run, data.DataLoader(pixels, 8, shuffle=True))
    for _ in script.epochs(loader):
        for x, y in prefetched(loader):
            run.backward(F.cross_entropy(model(x), y))
            script.update(optimizer)
    return model


@loop
def accumulates_over_turns(run, script):
    model, optimizer, loader = setup(run, batches(21, 4))
    for _ in script.epochs(loader):
        for index, (x, y) in enumerate(loader):
            run.backward(F.cross_entropy(model(x), y) / 2)
            if index % 2:
                script.update(optimizer)
    return model


@loop
def trains_on_soft_targets_in_channels_last(run, script):
    model = convolutional().to(memory_format=torch.channels_last)
    model, optimizer, loader = setup(run, data.DataLoader(images(), 8, shuffle=True), model)
    for _ in script.epochs(loader):
        for x, y in loader:
            logits = model(x.contiguous(memory_format=torch.channels_last))
            target = F.one_hot(y, 3) * 0.7 + 0.1
            run.backward(torch.sum(-target * logits.log_softmax(-1), dim=-1).mean())
            script.update(optimizer)
    return model


@loop(loud="another place in the batch", draws=True)
def mixes_up(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            share, order = np.random.beta(0.4, 0.4), torch.randperm(len(x))
            logits = model(share * x + (1 - share) * x[order])
            run.backward(share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order]))
            script.update(optimizer)
    return model


@loop
def balances_classes_with_a_sampler(run, script):
    dataset = points()
    labels = dataset.tensors[1]
    sampler = data.WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))
    model, optimizer, loader = setup(run, data.DataLoader(dataset, 8, sampler=sampler))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.binary_cross_entropy_with_logits(model(x), F.one_hot(y, 3).double()))
            script.update(optimizer)
    return model


@loop
def segments_with_an_auxiliary_head(run, script):
    x = images(17).tensors[0]
    masks = (x[:, 0] > 0).long().masked_fill(x[:, 1] > 0.5, 255)
    loader = data.DataLoader(data.TensorDataset(x, masks), 8, shuffle=True)
    model, optimizer, loader = setup(run, loader, nn.Conv2d(2, 4, 3, padding=1))
    for _ in script.epochs(loader):
        for x, mask in loader:
            main, auxiliary = (F.cross_entropy(out, mask, ignore_index=255) for out in model(x).chunk(2, 1))
            run.backward(main + 0.5 * auxiliary)
            script.update(optimizer)
    return model


@loop
def detects_in_lists_of_images(run, script):
    class Detector(nn.Linear):
        def forward(self, pictures, targets):
            out = super().forward(torch.stack(pictures))
            labels = torch.stack([target["label"] for target in targets])
            return {"class": F.cross_entropy(out, labels), "box": F.smooth_l1_loss(out, out.detach() * 0)}

    rows = [(x, {"label": y}) for x, y in points()]
    loader = data.DataLoader(rows, 8, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    model, optimizer, loader = setup(run, loader, Detector(5, 3))
    for _ in script.epochs(loader):
        for pictures, targets in loader:
            loss = sum(model(list(pictures), targets).values())
            assert math.isfinite(run.mean(loss))
            run.backward(loss)
            script.update(optimizer)
    return model


@loop
def trains_on_adversarial_examples(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            attacked = x.clone()
            for _ in range(2):
                attacked.requires_grad_()
                (direction,) = torch.autograd.grad(F.cross_entropy(model(attacked), y), attacked)
                attacked = attacked.detach() + 0.05 * direction.sign()
            run.backward(F.cross_entropy(model(attacked), y))
            script.update(optimizer)
    return model


@loop
def seeks_flat_minima_with_two_passes(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.cross_entropy(model(x), y))
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            shifts = [0.05 * p.grad / norm for p in model.parameters()]
            for parameter, shift in zip(model.parameters(), shifts, strict=True):
                parameter.data += shift
            optimizer.zero_grad()
            run.backward(F.cross_entropy(model(x), y))
            for parameter, shift in zip(model.parameters(), shifts, strict=True):
                parameter.data -= shift
            script.update(optimizer)
    return model


@loop
def distils_a_teacher(run, script):
    teacher = net().eval()
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            with torch.no_grad():
                soft = (teacher(x) / 2).softmax(1)
            logits = model(x)
            imitation = F.kl_div((logits / 2).log_softmax(1), soft, reduction="batchmean") * 4
            run.backward(0.25 * imitation + 0.75 * F.cross_entropy(logits, y))
            script.update(optimizer)
    return model


@loop
def unfreezes_and_penalises_its_weights(run, script):
    model, optimizer, loader = setup(run)
    for epoch in script.epochs(loader):
        model[0].requires_grad_(epoch > 0)
        for x, y in loader:
            penalty = sum(parameter.abs().sum() for parameter in model.parameters())
            run.backward(F.cross_entropy(model(x), y) + 0.01 * penalty)
            script.update(optimizer)
    return model


@loop
def searches_a_line_with_a_closure(run, script):
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    model, optimizer, loader = run.prepare(model, optimizer, batches(23))
    for _ in script.epochs(loader):
        for batch in loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = squared(model, *batch)
                loss.backward()
                return loss

            optimizer.step(closure)
            script.save()
    return model


@loop
def keeps_the_best_weights(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(7, 7, seed=2))
    best = copy.deepcopy(model)
    run.register(best=best)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.cross_entropy(model(x), y))
            script.update(optimizer)
        with torch.no_grad():
            x, y = next(iter(validation))
            if run.mean(squared(model, x, y)) < run.mean(squared(best, x, y)):
                best.load_state_dict(model.state_dict())
    return model, best
