"""Loops of several kinds for the tests of `save_on_failure`. Each calls `tick` between its statements."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.oracles.plain import mlp, mse, samples, snapshot

EPOCHS = 3


def loaders(run, count=30):
    torch.manual_seed(0)
    return run.prepare(DataLoader(samples(count), 12, shuffle=True), DataLoader(samples(7, 3), 4))


def start(run, folder):
    run.load(folder, missing_ok=True)
    run.save_on_failure(folder)


def validate(run, model, loader, tick):
    with torch.no_grad():
        return sum(run.mean(tick() or mse(model, batch)).item() for batch in loader)


def usual(run, folder, tick, epochs=EPOCHS, saves=False):
    """It has chunks with BatchNorm and dropout, a rate for each update, and another for each epoch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, rate) for rate in (0.999, 0.99)]
    model, optimizer, each_update, each_epoch = run.prepare(model, optimizer, *schedulers)
    (loader, validation), counts = loaders(run), {"turns": 0, "scores": []}
    run.register(counts=counts)
    start(run, folder)
    for _ in range(loader.epoch, epochs):
        for step in loader.steps(chunk_size=3):
            for batch in step:
                run.backward(loss := mse(model.train(), batch))
            tick()
            optimizer.step()
            tick()
            each_update.step()
            counts["turns"] += 1
            optimizer.zero_grad()
            tick()
            run.mean(loss.detach(), batch=())
            if saves:
                run.save(folder, wait=run.step % 2 == 0)
            tick()
        counts["scores"].append(validate(run, model.eval(), validation, tick))
        each_epoch.step()
    with run.gathered(model):
        return snapshot(model), counts


def averaging(run, folder, tick):
    """It moves an average after a collective, and swaps that into the model to validate."""
    model = mlp()
    model, optimizer = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    (loader, validation), average = loaders(run), copy.deepcopy(model)
    run.register(average=average)
    start(run, folder)

    def swap():
        for own, other in zip(model.parameters(), average.parameters(), strict=True):
            before = own.data.clone()
            own.data.copy_(other.data), other.data.copy_(before)

    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            run.backward(loss := mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            tick()
            run.mean(loss)
            for own, other in zip(model.parameters(), average.parameters(), strict=True):
                other.data.lerp_(own.data, 0.3)
            tick()
        swap()
        validate(run, model, validation, tick)
        swap()
    return snapshot([model, average])


def validating(run, folder, tick):
    """It validates in every other turn, and lowers the rate by the score."""
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    model, optimizer, plateau = run.prepare(model, optimizer, plateau)
    loader, validation = loaders(run)
    start(run, folder)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            tick()
            if run.step % 2 == 0:
                plateau.step(validate(run, model, validation, tick))
    return snapshot(model)


def adversarial(run, folder, tick):
    models = [mlp(), mlp(seed=1)]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    run.prepare(*models, *optimizers)
    loader, _ = loaders(run)
    start(run, folder)
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                tick()
                run.backward((models[0](x) + sign * models[1](x) - y).square().mean())
                optimizer.step()
            tick()
    return snapshot(models)


def pretraining(run, folder, tick, fetches_ahead=True):
    """It draws its own batches, as nanoGPT does."""
    model, (x, y) = nn.Sequential(mlp(), nn.BatchNorm1d(2)), samples().tensors
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))
    start(run, folder)

    def fetch():
        rows = run.share(torch.randint(len(x), (7,)))
        return x[rows].to(run.device), y[rows].to(run.device)

    batch = fetch() if fetches_ahead else None
    while run.step < 9:
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + run.step)
        loss = mse(model, batch or fetch())
        tick()
        batch = fetch() if fetches_ahead else None
        run.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        tick()
    return snapshot(model)


def sharing(run, folder, tick):
    return pretraining(run, folder, tick, fetches_ahead=False)


def accumulating(run, folder, tick):
    """It steps in every other turn."""
    model = mlp()
    model, optimizer = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    loader, _ = loaders(run, 70)
    start(run, folder)
    for _ in range(loader.epoch, EPOCHS):
        for number, batch in enumerate(loader):
            run.backward(mse(model, batch))
            tick()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    return snapshot(model)
