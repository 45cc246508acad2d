"""Idioms with several loaders: pseudo-labels, domain adaptation, several tasks, and meta-learning."""

import itertools

import torch
import torch.nn.functional as F

from tests.loops.language import forever
from tests.loops.script import batches, loop, net, setup, sgd, squared


def confident_loss(model, x):
    with torch.no_grad():
        confidence, guess = model(x).softmax(1).max(1)
    return (F.cross_entropy(model(x * 1.1), guess, reduction="none") * (confidence > 0.4)).mean()


@loop
def joins_labelled_and_unlabelled_in_one_forward(run, script):
    model, optimizer, labelled = setup(run, batches(13, 6, drop_last=True))
    unlabelled = run.prepare(batches(40, 12, seed=2, drop_last=True))
    script.load()
    first, second = forever(labelled), forever(unlabelled)
    while run.step < 9:
        (x, y), (u, _) = next(first), next(second)
        known, weak, strong = model(torch.cat([x, u, u * 1.1])).split([len(x), len(u), len(u)])
        run.backward(F.cross_entropy(known, y) + F.cross_entropy(strong, weak.argmax(1)))
        script.update(optimizer)
    return model


@loop
def joins_batches_that_are_out_of_proportion(run, script):
    model, optimizer, labelled = setup(run, batches(15, 5))
    unlabelled = run.prepare(batches(24, 8, seed=2))
    for _ in script.epochs(labelled):
        for (x, y), (u, _) in zip(labelled, unlabelled, strict=False):
            known, unknown = model(torch.cat([x, u])).split([len(x), len(u)])
            run.backward((known - F.one_hot(y, 3)).square().mean() + unknown.softmax(1).square().mean())
            script.update(optimizer)
    return model


@loop
def repeats_the_labelled_loader_inside_the_other(run, script):
    model, optimizer, unlabelled = setup(run)
    labelled = run.prepare(batches(7, 4, seed=2))
    epochs = script.epochs(unlabelled)
    stream = forever(labelled)
    for _ in epochs:
        for u, _ in unlabelled:
            x, y = next(stream)
            run.backward(F.cross_entropy(model(x), y))
            run.backward(confident_loss(model, u), batch=u)
            script.update(optimizer)
    return model


@loop
def alternates_whole_passes(run, script):
    model, optimizer, unlabelled = setup(run)
    labelled = run.prepare(batches(7, 4, seed=2))
    for _ in script.epochs(unlabelled, 2):
        for u, _ in unlabelled:
            run.backward(confident_loss(model, u))
            optimizer.step()
            optimizer.zero_grad()
            for x, y in labelled:
                run.backward(squared(model, x, y))
                optimizer.step()
                optimizer.zero_grad()
            script.save()
    return model


@loop
def labels_its_data_anew_in_each_round(run, script):
    model, optimizer, loader = setup(run, batches(shuffle=False))
    labels = loader.dataset.tensors[1]
    for _ in script.epochs(loader):
        with torch.no_grad():
            labels.copy_(torch.cat([run.gather(model(x).argmin(1)) for x, _ in loader]))
        for x, y in loader:
            run.backward(squared(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
        script.save()
    return model


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@loop
def adapts_to_a_domain_with_reversed_gradients(run, script):
    features, classes, domains = net(5, 4), net(4, 3), net(4, 1)
    *_, optimizer = run.prepare(features, classes, domains, sgd(features, classes, domains))
    source, target = run.prepare(batches(), batches(11, 5, seed=2))
    for _ in script.epochs(source):
        for (x, y), (u, _) in zip(source, target, strict=False):
            ours, theirs = features(x), features(u)
            run.backward(F.cross_entropy(classes(ours), y) + F.softplus(domains(Reversed.apply(ours))).mean())
            run.backward(F.softplus(-domains(Reversed.apply(theirs))).mean())
            script.update(optimizer)
    return features, classes, domains


@loop
def takes_turns_between_tasks(run, script):
    trunk, heads = net(5, 4), torch.nn.ModuleList([net(4, 3), net(4, 3)])
    *_, optimizer = run.prepare(trunk, heads, sgd(trunk, heads))
    loaders = run.prepare(batches(), batches(7, 3, seed=2))
    script.load()
    streams = [forever(loader) for loader in loaders]
    while run.step < 14:
        task = run.step % 2
        x, y = next(streams[task])
        run.backward(squared(heads[task], trunk(x), y))
        script.update(optimizer)
    return trunk, heads


@loop
def chains_two_loaders(run, script):
    model, optimizer, first = setup(run)
    second = run.prepare(batches(7, 3, seed=2))
    for _ in script.epochs(second):
        for x, y in itertools.chain(first, second):
            run.backward(squared(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
        script.save()
    return model


@loop
def searches_an_architecture_on_held_out_batches(run, script):
    model, optimizer, loader = setup(run)
    mix = torch.nn.Parameter(torch.ones(5))
    mix_optimizer, held_out = run.prepare(torch.optim.Adam([mix], 0.1), batches(11, 5, seed=2))
    for _ in script.epochs(loader):
        for x, y in loader:
            u, v = next(iter(held_out))
            mix_optimizer.zero_grad()
            run.backward(F.cross_entropy(model(u * mix), v))
            mix_optimizer.step()
            optimizer.zero_grad()
            run.backward(F.cross_entropy(model(x * mix), y))
            script.update(optimizer)
    return model, mix


@loop
def learns_to_adapt_to_each_task(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for tasks, labels in loader:
            losses = []
            for x, y in zip(tasks, labels, strict=True):
                weights = dict(model.named_parameters())
                inner = F.cross_entropy(model(x), y)
                gradients = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
                adapted = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), gradients, strict=True)}
                losses.append(F.cross_entropy(torch.func.functional_call(model, adapted, x.flip(0)), y))
            run.backward(torch.stack(losses).mean())
            script.update(optimizer)
    return model
