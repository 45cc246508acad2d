"""Losses, means and gathers belong to their own batches, and have the right weights."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.loops.script import batches, net, points, setup, sgd, squared
from tests.oracles.plain import assert_close, gradients, mlp, mse, same_as_plain, samples, seeded, size
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def zipped(run):
    model = nn.Linear(1, 1, bias=False)
    loaders = DataLoader(torch.tensor([[1.0], [2], [3], [4]]), 4), DataLoader(torch.zeros(1, 1), 4)
    model, first, second = run.prepare(model, *loaders)
    return model, zip(first, second, strict=True)


@on(1, 2, 3)
def test_a_filler_in_one_loader_leaves_the_other_alone():
    with abreast.Run() as run:
        model, pairs = zipped(run)
        for a, b in pairs:
            run.backward(model(a).mean())
            run.backward(model(b).mean())
        assert model.weight.grad.item() == pytest.approx(2.5)


@on(2, 3)
def test_one_loss_over_a_filler_and_real_samples():
    with abreast.Run() as run:
        model, pairs = zipped(run)
        for a, b in pairs:
            with pytest.raises(abreast.AbreastError, match="batch="):
                run.backward(model(torch.cat([a, b])).mean())
            assert model.weight.grad is None
            run.backward(model(a).mean() + model(b).mean())
        assert model.weight.grad.item() == pytest.approx(2.5)


@on(1)
def test_a_batch_from_no_loader_is_refused():
    with abreast.Run() as run, pytest.raises(ValueError, match="no prepared loader has yielded"):
        run.backward(run.prepare(net())(torch.ones(2, 5)).mean(), batch=torch.ones(2, 5))


@on(2, 3)
def test_a_mean_of_other_data_in_a_turn_with_a_filler():
    with abreast.Run() as run:
        model, _, loader = setup(run, batches(1))
        for x, y in loader:
            run.backward(squared(model, x, y))
            with pytest.raises(abreast.AbreastError, match=r"batch=\(\)"):
                run.mean(float(run.rank), weight=7)
            assert run.mean(float(run.rank), weight=7, batch=()) == (size() - 1) / 2


def validate(run, model, how, count):
    """Each worker's loss on its own `count` validation samples, and the loss on those of all."""
    x, y = (tensor.to(run.device) for tensor in samples(3 * count, seed=7).tensors)
    with torch.no_grad():
        expected = F.mse_loss(nn.Sequential(*model)(x), y)
    own = slice(run.rank * count, (run.rank + 1) * count)
    with torch.set_grad_enabled(how == "with a graph"):
        return F.mse_loss(model(x[own]), y[own]), expected


@on(3)
@pytest.mark.parametrize("when", ["before the backward", "after the step"])
@pytest.mark.parametrize(
    ("how", "count", "weigh"),
    [
        ("no_grad", 4, int),
        ("no_grad", 1, int),
        ("no_grad", 4, lambda count: None),
        ("with a graph", 4, int),
    ],
)
def test_validation_in_a_training_turn_with_a_filler(when, how, count, weigh):
    def check(model):
        (value, expected), meter = validate(run, model, how, count), run.meter()
        for _ in range(2):
            with pytest.raises(abreast.AbreastError, match=r"mean cannot tell.*batch=\(\)"):
                run.mean(value, weigh(count))
        if (how, when) != ("with a graph", "before the backward"):  # which looks like the training forward
            meter.add(value, weigh(count))
            with pytest.raises(abreast.AbreastError, match=r"meter.add cannot tell.*batch=\(\)"):
                meter.compute()
        assert_close(run.mean(value, weigh(count), batch=()), expected)
        assert_close(run.mean(expected), expected)  # all workers have it, so any may be left out

    with abreast.Run(timeout=20) as run:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(8), 6))
        for number, batch in enumerate(loader):
            if number and when == "before the backward":
                check(model)
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if number and when == "after the step":
                check(model)


@on(3)
def test_teacher_and_a_subsets_weight_raise_no_doubt_about_a_filler():
    source, plain = DataLoader(samples(8), 6), mlp()
    errors = [(plain(x / 2) - y).detach().abs()[y > -1] for x, y in source]
    with abreast.Run(timeout=20) as run:
        model, teacher, loader = run.prepare(mlp(), mlp(seed=1), source)
        for (x, y), expected in zip(loader, errors, strict=True):
            output, meter = model(x / 2), run.meter()
            with torch.no_grad():
                target = teacher(x / 2)
            run.backward(F.mse_loss(output, target))
            error = (output.detach() - y).abs()[y > -1].mean()
            meter.add(error, int((y > -1).sum()))
            assert_close([run.mean(error, (y > -1).sum()), meter.compute()], [expected.mean()] * 2)


@on(3)
def test_metrics_of_the_batch_leave_a_filler_out_with_no_help():
    source = DataLoader(samples(8), 6)
    plain = mlp()
    expected = [(plain(x / 2) - y).abs().mean().detach() for x, y in source]
    with abreast.Run(timeout=20) as run:
        model, loader = run.prepare(mlp(), source)
        for (x, y), error in zip(loader, expected, strict=True):
            run.backward(F.mse_loss(output := model(x / 2), y))
            for weight in (None, len(y), torch.tensor(y.numel())):
                assert_close(run.mean((output.detach() - y).abs().mean(), weight), error)
        with torch.no_grad():
            for (x, y), error in zip(loader, expected, strict=True):
                assert_close(run.mean((model(x / 2) - y).abs().mean(), 7 * len(y)), error)


class RunsOutOfMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


@on(1, 2, 3)
def test_a_micro_batch_that_raises_is_the_only_one_left_out():
    model, (x, y) = net(), points(18).tensors
    kept = torch.arange(18) != 1
    squared(model, x[kept], y[kept]).backward()
    expected = gradients(model)
    model.zero_grad()
    with abreast.Run() as run:
        model, _, loader = setup(run, batches(18, 18, shuffle=False), model)
        for step in loader.steps(1):
            for number, batch in enumerate(step):
                loss = squared(model, *batch)
                if (run.rank, number) == (0, 1):
                    with pytest.raises(torch.OutOfMemoryError):
                        run.backward(RunsOutOfMemory.apply(loss))
                else:
                    run.backward(loss)
        assert_close(gradients(model), expected)


@on(3)
def test_a_meter_weighs_resets_and_does_not_communicate():
    with abreast.Run() as run:
        meter = run.meter()
        assert meter.compute().isnan()
        for _ in range(run.rank):
            meter.add(torch.tensor([1.0, run.rank]), weight=2)
        assert_close(meter.compute(), torch.tensor([1, 5 / 3]))
        meter.reset()
        meter.add(run.rank)
        assert meter.compute() == 1


@on(3)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_mean_of_a_cross_entropy_with_a_given_count(mode):
    model, (x, y) = net(), points().tensors
    with abreast.Run() as run:
        meter = run.meter()
        for inputs, labels in run.prepare(batches()):
            with mode():
                meter.add(F.cross_entropy(model(inputs), labels, ignore_index=0), (labels != 0).sum())
        assert_close(meter.compute(), F.cross_entropy(model(x), y, ignore_index=0).detach())


@on(3)
def test_a_causal_language_model_with_padded_labels():
    import transformers

    def train(run):
        torch.manual_seed(1)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
        tokens = torch.randint(20, (17, 6), generator=seeded(1))
        masks = torch.arange(6) < torch.randint(2, 7, (17, 1), generator=seeded(2))
        rows = [
            {"input_ids": row, "attention_mask": mask, "labels": row.masked_fill(~mask, -100)}
            for row, mask in zip(tokens, masks, strict=True)
        ]
        model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(rows, 8, shuffle=True))
        for _ in range(3):
            for batch in loader:
                run.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return model

    same_as_plain(train, 1e-6)  # transformers computes its loss and its norms in float32


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize("way", ["compiled", "compiled in place", "traced", "pickled"])
def test_a_watched_model_can_be_turned_into_another(way):
    convert = {
        "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        "compiled in place": compiled_in_place,
        "traced": lambda model: torch.jit.trace(model, torch.ones(2, 5)),
        "pickled": lambda model: pickled(model) and model,
    }[way]

    def train(run):
        torch.manual_seed(0)
        model, optimizer, loader = setup(run)
        converted = convert(model)
        for x, y in loader:
            run.backward(F.cross_entropy(converted(x), y, torch.tensor([1.0, 2, 5])))
            optimizer.step()
        return model

    same_as_plain(train)
