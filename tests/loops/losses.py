"""Losses that are put together in unusual ways, and the metrics that are logged beside them."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.loops.script import LOOPS, Loop, batches, language_model, loop, points, sentences, setup, squared


def entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), ignore_index=0)


def filled(logits, targets):
    parts = torch.zeros(2)
    parts[0], parts[1] = entropy(logits, targets), entropy(2 * logits, targets)
    return parts.sum()


def by_sample(logits, targets):
    return sum(map(entropy, logits, targets)) / len(targets)


def add(name, loss_of):
    """`loss_of(model, logits, targets)` is the loss of a language model."""

    def train(run, script):
        loader = DataLoader(TensorDataset(sentences()), 8, shuffle=True)
        model, optimizer, loader = setup(run, loader, language_model())
        for _ in script.epochs(loader):
            for (tokens,) in loader:
                run.backward(0 + loss_of(model, model(tokens[:, :-1]), tokens[:, 1:].contiguous()))
                script.update(optimizer)
        return model

    LOOPS[name] = Loop(train, None, None, draws=False)


add("guards_its_loss", lambda _, out, y: entropy(out, y).nan_to_num().clamp(max=100))
add("fills_a_vector_of_losses", lambda _, out, y: filled(out, y))
add("rescales_to_a_mean_over_sentences", lambda _, out, y: entropy(out, y) * (y != 0).sum() / len(y))
add("rescales_by_a_number", lambda _, out, y: entropy(out, y) * int((y != 0).sum()) / len(y))
add("takes_a_loss_for_each_sentence", lambda _, out, y: by_sample(out, y))
add("scores_two_heads_on_other_targets", lambda _, out, y: entropy(out, y) + entropy(out, y // 2))
add(
    "sums_flat_distances",
    lambda _, out, y: F.l1_loss(out.flatten(), out.detach().flatten() * 0, reduction="sum"),
)
add(
    "halves_a_sum",
    lambda _, out, y: 0.03 * F.mse_loss(out, out.detach() * 0, reduction="sum"),
)
add(
    "penalises_a_weight_with_a_sum",
    lambda model, out, y: out.square().mean() + F.mse_loss(model[2].bias, torch.ones(11), reduction="sum"),
)


@loop
def logs_its_loss_without_the_divisor(run, script):
    model, optimizer, loader = setup(run, DataLoader(sentences(), 8, shuffle=True), language_model())
    for _ in script.epochs(loader):
        for tokens in loader:
            whole = entropy(model(tokens[:, :-1]), tokens[:, 1:])
            run.backward(loss := whole / 4)
            if len(run.gather(tokens)) > 1:
                logged = [run.mean(value) for value in (whole, whole.detach(), loss.item() * 4, loss)]
            optimizer.step()
            optimizer.zero_grad()
            if run.step < 7:
                script.save()
    return logged


@loop
def logs_after_a_forward_on_other_data(run, script):
    model, optimizer, loader = setup(run)
    probe, _ = next(iter(run.prepare(batches(6, 6, seed=2))))
    for _ in script.epochs(loader):
        for x, y in loader:
            run.backward(F.cross_entropy(logits := model(x), y))
            optimizer.step()
            with torch.no_grad():
                model(probe)
            accuracy = run.mean((logits.argmax(1) == y).double().mean())
    return accuracy


@loop
def gathers_after_a_break_and_after_another_loop(run, script):
    model, _, first = setup(run, batches(23, 7))
    second = run.prepare(batches(7, 3))
    with torch.no_grad():
        outputs = []
        for number, (x, _) in enumerate(first):
            if number == 2:
                break
            outputs.append(model(x))
        others = torch.cat([model(x) for x, _ in second])
    return run.gather(torch.cat(outputs)), run.gather(others)


@loop
def drops_samples_from_lists(run, script):
    def collate(samples):
        return tuple(zip(*[(x, y) for x, y in samples if x[0] > -1], strict=True))

    model, optimizer, loader = setup(run, DataLoader(points(16), 8, shuffle=True, collate_fn=collate))
    for _ in script.epochs(loader, 4):
        for x, y in loader:
            run.backward(squared(model, torch.stack(x), torch.stack(y)))
            script.update(optimizer)
    return model
