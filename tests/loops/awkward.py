"""Loops that read ahead, zip, store and nest their loaders, and losses with weights of their own."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from tests.loops.script import batches, language_model, loop, net, points, sentences, setup, sgd, squared


def one_ahead(loader):
    iterator = iter(loader)
    current = next(iterator, None)
    while current is not None:
        following = next(iterator, None)
        yield current
        current = following


@loop
def reads_one_batch_ahead(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in one_ahead(loader):
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop
def reads_ahead_and_steps_a_scheduler_after_each_epoch(run, script):
    model, optimizer, loader = setup(run)
    scheduler = run.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    for _ in script.epochs(loader):
        for x, y in one_ahead(loader):
            run.backward(squared(model, x, y))
            script.update(optimizer)
        scheduler.step()
    return model


@loop
def keeps_the_iterator_of_a_look(run, script):
    model, optimizer, loader = setup(run)
    script.load()
    next(_kept := iter(loader))
    for _ in range(getattr(loader, "epoch", 0), 3):
        for x, y in loader:
            run.backward(squared(model, x * 0.9, y))
            script.update(optimizer)
    return model


@loop
def shares_a_generator_with_its_validation(run, script):
    generator = torch.Generator().manual_seed(3)
    model, optimizer, loader = setup(run, batches(generator=generator))
    validation = run.prepare(batches(12, 6, generator=generator))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
        scores = torch.cat([run.gather(model(x).detach()) for x, _ in validation])
    return model, scores


@loop
def fetches_between_forward_and_backward(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        iterator = iter(loader)
        batch = next(iterator, None)
        while batch is not None:
            loss = squared(model, *batch)
            batch = next(iterator, None)
            run.backward(loss)
            script.update(optimizer)
    return model


@loop
def reads_ahead_and_rescales(run, script):
    model, optimizer, loader = setup(run, batches(23))
    for _ in script.epochs(loader):
        for (x,) in one_ahead([x * 0.9] for x, _ in loader):
            run.backward(model(x).square().mean())
            script.update(optimizer)
    return model


@loop
def reads_ahead_and_names_its_batch(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for batch in one_ahead(loader):
            run.backward(model(batch[0] * 0.9).square().mean(), batch=batch)
            script.update(optimizer)
    return model


@loop
def zips_with_a_backward_for_each(run, script):
    model, optimizer, first = setup(run)
    second = run.prepare(batches(5, 2, seed=2))
    for _ in script.epochs(first):
        for a, b in zip(first, second, strict=False):
            run.backward(squared(model, *a))
            run.backward(squared(model, *b))
            script.update(optimizer)
    return model


@loop
def zips_with_one_backward(run, script):
    model, optimizer, first = setup(run)
    second = run.prepare(batches(5, 2, seed=2))
    for _ in script.epochs(first):
        for a, b in zip(first, second, strict=False):
            run.backward(squared(model, *a) + squared(model, *b))
            script.update(optimizer)
    return model


@loop
def zips_in_proportion_and_saves_at_the_end_of_an_epoch(run, script):
    model, optimizer, first = setup(run, batches(18, 6))
    second = run.prepare(batches(60, 12, seed=2))
    for _ in script.epochs(first):
        for a, b in zip(first, second, strict=False):
            run.backward(squared(model, *a) + squared(model, *b))
            optimizer.step()
            optimizer.zero_grad()
        script.save()
    return model


@loop
def zips_and_saves_at_the_top(run, script):
    model, optimizer, longer = setup(run, batches(30, 6))
    shorter = run.prepare(batches(18, 6, seed=2))
    for _ in script.epochs(longer):
        for a, b in zip(longer, shorter, strict=False):
            script.save()
            run.backward((model(a[0]) - model(b[0])).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop
def overfits_one_batch_and_validates(run, script):
    model, optimizer, loader = setup(run, batches(17, 7, shuffle=False))
    validation = run.prepare(batches(4, 3, seed=2, shuffle=False))
    x, y = next(iter(loader))
    script.load()
    while run.step < 9:
        run.backward(squared(model, x, y))
        script.update(optimizer)
        with torch.no_grad():
            scores = torch.cat([run.gather(model(inputs)) for inputs, _ in validation])
    return model, scores


@loop
def stores_its_batches(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(4, 3, seed=2))
    stored = list(loader)
    script.load()
    while run.step < 9:
        run.backward(squared(model, *stored[run.step % 3]))
        script.update(optimizer)
        with torch.no_grad():
            for x, y in validation:
                run.mean(squared(model, x, y))
    return model


def without_unreadable(samples):
    return default_collate([sample for sample in samples if sample is not None])


@loop
def drops_unreadable_samples(run, script):
    rows = [None if index in (0, 1, 2, 9, 14) else row for index, row in enumerate(points(18))]
    model, optimizer, loader = setup(run, DataLoader(rows, 8, collate_fn=without_unreadable))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop
def drops_samples_by_their_label(run, script):
    def collate(samples):
        return default_collate([(x, y) for x, y in samples if y != 0])

    model, optimizer, loader = setup(run, batches(23, 8, collate_fn=collate))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop(loud_resume="save after evaluating")
def gathers_after_a_validation_inside_the_loop(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(13, 6, seed=2, shuffle=False))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
            with torch.no_grad():
                scores = run.gather(torch.cat([model(inputs) for inputs, _ in validation]))
    return model, scores


@loop
def validates_and_saves_at_the_top(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(13, 6, seed=2))
    for _ in script.epochs(loader):
        for x, y in loader:
            with torch.no_grad():
                scores = [run.mean(squared(model, *batch)) for batch in validation]
            script.save()
            run.backward(squared(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
    return model, scores


@loop
def validates_and_saves_at_the_bottom(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(13, 6, seed=2))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                scores = [run.mean(squared(model, *batch)) for batch in validation]
            script.save()
    return model, scores


@loop
def gathers_three_rows_for_each_sample(run, script):
    model, optimizer, loader = setup(run)
    validation = run.prepare(batches(13, 6, seed=2, shuffle=False))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
    with torch.no_grad():
        return run.gather(torch.cat([model(x).flatten() for x, _ in validation]))


@loop
def ignores_padding(run, script):
    model, optimizer, loader = setup(run, DataLoader(sentences(), 8, shuffle=True), language_model())
    for _ in script.epochs(loader):
        for tokens in loader:
            logits = model(tokens[:, :-1]).transpose(1, 2)
            run.backward(F.cross_entropy(logits, tokens[:, 1:], ignore_index=0))
            script.update(optimizer)
    return model


@loop
def weighs_classes(run, script):
    model, optimizer, loader = setup(run)
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0]))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(0.5 * criterion(model(x), y))
            script.update(optimizer)
    return model


@loop
def adds_a_term_to_a_weighted_cross_entropy(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            logits = model(x)
            run.backward(F.cross_entropy(logits, y, torch.tensor([0.2, 1.0, 5.0])) + logits.square().mean())
            script.update(optimizer)
    return model


@loop
def sums_with_a_torch_loss(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.cross_entropy(model(x), y, reduction="sum"))
            script.update(optimizer)
    return model


@loop
def sums_by_hand_and_says_so(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, _ in loader:
            run.backward(0.1 * model(x).sin().sum(), reduction="sum")
            script.update(optimizer)
    return model


@loop(loud_resume="saved in its last turn")
def makes_a_loader_for_each_epoch(run, script):
    model = net()
    model, optimizer = run.prepare(model, sgd(model))
    script.load()
    for _ in range(max(run.step - 1, 0) // 3, 3):
        for x, y in run.prepare(batches()):
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop
def takes_the_first_batch_of_a_new_pass_each_time(run, script):
    model, optimizer, loader = setup(run)
    script.load()
    while run.step < 10:
        run.backward(squared(model, *next(iter(loader))))
        script.update(optimizer)
    return model


@loop(draws=True)
def adds_noise_to_gradients(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            for parameter in model.parameters():
                parameter.grad += 0.1 * torch.randn_like(parameter)
            script.update(optimizer)
    return model


@loop(loud=r"2\.weight differs", draws=True)
def resets_a_layer_inside_the_loop(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            if run.step == 8:
                model[2].reset_parameters()
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop(loud="autograd.grad")
def assigns_gradients_by_hand(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            gradients = torch.autograd.grad(squared(model, x, y), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            script.update(optimizer)
    return model


@loop(loud="hook")
def steps_in_a_backward_hook(run, script):
    model = net()
    optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
    model, loader, *_ = run.prepare(model, batches(), *optimizers.values())

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.save()
    return model


@loop(loud="unprepared SGD")
def trains_a_loss_that_was_not_prepared(run, script):
    model, optimizer, loader = setup(run)
    centres = nn.Embedding(3, 3)
    centre_optimizer = torch.optim.SGD(centres.parameters(), 0.5)
    run.register(centres=centres)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.mse_loss(model(x), centres(y)))
            script.update(centre_optimizer, optimizer)
    return model


@loop(loud="run.prepare has not had")
def copies_a_model_with_batch_norm_as_teacher(run, script):
    return train_with_teacher(run, script, lambda teacher: teacher)


@loop
def prepares_the_copy(run, script):
    return train_with_teacher(run, script, run.prepare)


def train_with_teacher(run, script, prepare):
    model, optimizer, loader = setup(run, batches(23), net(5, 3, nn.BatchNorm1d(6)))
    teacher = prepare(copy.deepcopy(model).requires_grad_(False))
    run.register(teacher=teacher)
    for _ in script.epochs(loader):
        for x, y in loader:
            logits = model(x)
            run.backward(F.cross_entropy(logits, y) + F.mse_loss(logits, teacher(x + 0.1)))
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.3)
            script.update(optimizer)
    return model, teacher


@loop
def scores_on_the_training_loader(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader, 4):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
        with torch.no_grad():
            correct = torch.cat([run.gather(model(x).argmax(1) == y) for x, y in loader])
    return model, correct, run.step


@loop
def takes_statistics_before_training(run, script):
    model, optimizer, loader = setup(run)
    mean = torch.cat([run.gather(x) for x, _ in loader]).mean(0)
    for _ in script.epochs(loader, 4):
        for x, y in loader:
            run.backward(squared(model, x - mean, y))
            script.update(optimizer)
    return model, run.step


@loop
def looks_at_the_first_batch_after_loading(run, script):
    model, optimizer, loader = setup(run)
    script.load()
    assert next(iter(loader))[0].shape[1] == 5
    for _ in range(getattr(loader, "epoch", 0), 3):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
    return model


@loop(loud_resume="the optimizer's LinearLR")
def forgets_to_prepare_its_scheduler(run, script):
    model, optimizer, loader = setup(run)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y))
            script.update(optimizer)
            scheduler.step()
    return model


@loop
def keeps_zeros_for_a_parameter_that_is_no_longer_used(run, script):
    model, optimizer, loader = setup(run)
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(squared(model, x, y) if run.step < 1 else model[0](x).square().mean())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            script.save()
    return model


@loop(loud_resume="stored|itertools.cycle")
def cycles_with_itertools(run, script):
    model, optimizer, loader = setup(run)
    script.load()
    for x, y in itertools.islice(itertools.cycle(loader), 9 - run.step):
        run.backward(squared(model, x, y))
        script.update(optimizer)
    return model
