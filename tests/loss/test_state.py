"""State that follows one worker's share is refused, and a module that changes its ways stays watched."""

import random
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.loss.formulas import (
    check_exact,
    data,
    errors,
)
from tests.oracles.plain import assert_close, mlp, size, snapshot
from tests.recipes.script import PlainRun
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Centred(nn.Module):
    """Subtracts a running mean, which it keeps in a buffer or in a plain attribute."""

    def __init__(self, total, in_buffer):
        super().__init__()
        self.inner, self.total = mlp(), total
        self.register_buffer("centre", torch.zeros(2), persistent=in_buffer)

    def forward(self, x):
        out = self.inner(x)
        centred = out - self.centre
        self.centre = 0.5 * self.centre + 0.5 * self.total(out.detach().sum(0)) / self.total(len(x))
        return centred


def train_centred(run, total, in_buffer):
    model = Centred(total, in_buffer)
    model, optimizer, loader = run.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data(16), 7)
    )
    for x, y, _ in loader:
        run.backward(F.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model)


@on(3)
@pytest.mark.parametrize("in_buffer", [True, False])
def test_state_that_follows_the_share_is_refused_and_cured_by_sums(in_buffer):
    with pytest.raises(abreast.AbreastError, match=r"test_state\.py:\d+.*run\.sum"), abreast.Run() as run:
        train_centred(run, lambda own: own, in_buffer)
    assert run.step == (0 if in_buffer else 1)
    with abreast.Run() as run:
        assert_close(
            train_centred(run, run.sum, in_buffer), train_centred(PlainRun(), lambda own: own, in_buffer)
        )


@on(3)
@pytest.mark.parametrize("count", [len, lambda x: x.size(0), lambda x: (x[:, 0] > -9).sum()])
@pytest.mark.parametrize("samples", [17, 21])
def test_a_counter_that_the_script_adds_up_is_left_alone(count, samples, tmp_path):
    model = mlp()
    model.register_buffer("seen", torch.zeros((), dtype=torch.long))
    with abreast.Run() as run:
        model, optimizer, loader = run.prepare(
            model,
            torch.optim.SGD(model.parameters(), 0.1),
            DataLoader(data(samples), 7 if samples == 17 else 6),
        )
        for x, y, _ in loader:
            model.seen += count(x)
            run.backward(F.mse_loss(model(x), y))
            optimizer.step()
        with pytest.raises(abreast.AbreastError, match="the buffer seen follows"):
            run.save(tmp_path)
        dist.all_reduce(model.seen)
        run.save(tmp_path)
    assert model.seen == samples


@on(2)
@pytest.mark.parametrize("what", ["BatchNorm", "the mean"])
def test_padding_that_differs_by_share_is_refused_where_it_counts(what):
    rows = [torch.ones(2 + number, 3) * number for number in range(8)]
    loader = DataLoader(rows, 8, collate_fn=lambda own: nn.utils.rnn.pad_sequence(own, True).transpose(1, 2))
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3) if what == "BatchNorm" else nn.Identity())
    with (
        abreast.Run() as run,
        pytest.raises(abreast.AbreastError, match=f"^{what} .*padded to different lengths"),
    ):
        model, loader = run.prepare(model, loader)
        for x in loader:
            out = model(x).square()
            run.backward(out[..., 0].mean() if what == "BatchNorm" else out.mean())


@on(1, 2)
def test_batch_norm_on_micro_batches_is_refused():
    with abreast.Run() as run, pytest.raises(abreast.AbreastError, match="BatchNorm on a part of the batch"):
        model, loader = run.prepare(nn.Sequential(mlp(), nn.BatchNorm1d(2)), DataLoader(data(8), 8))
        for step in loader.steps(4 // size()):
            for x, y, _ in step:
                run.backward(F.mse_loss(model(x), y))


class MixesLater(nn.Module):
    def __init__(self, decides):
        super().__init__()
        self.inner, self.decides, self.calls = mlp(), decides, 0

    def forward(self, x):
        return self.inner(x + x.flip(0) if self.decides(self) else x)


def counting(module):
    module.calls += 1
    return module.calls > 2


@on(3)
@pytest.mark.parametrize(
    "decides", [counting, lambda _: random.random() < 0.5, lambda _: torch.rand(()) < 0.4]
)
def test_a_module_that_mixes_samples_only_now_and_then_is_refused(decides):
    with pytest.raises(abreast.AbreastError, match="another place in the batch"), abreast.Run() as run:
        model, loader = run.prepare(MixesLater(decides), DataLoader(data(36), 6))
        random.seed(0)  # the first draws of both are too large
        torch.manual_seed(0)
        for x, y, _ in loader:
            run.backward(F.mse_loss(model(x), y))


class MixesOnRequest(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.config = mlp(), types.SimpleNamespace(mixes=False)
        self._share, self.phase = 0.0, "first"
        self.register_buffer("is_on", torch.tensor(False))

    def forward(self, x, mixes=False):
        mixes = mixes or self._share or self.phase == "second" or self.config.mixes or self.is_on
        return self.inner(x + x.flip(0) if mixes or hasattr(self, "late") else x)


SWITCHES = {
    "argument": lambda _: True,
    "number": lambda model: setattr(model, "_share", 0.5),
    "text": lambda model: setattr(model, "phase", "second"),
    "configuration": lambda model: setattr(model.config, "mixes", True),
    "buffer": lambda model: model.is_on.fill_(True) is None,
    "new attribute": lambda model: setattr(model, "late", True),
}


@on(3)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_module_that_is_told_to_mix_samples_later_is_refused(switch):
    with abreast.Run() as run:
        model, loader = run.prepare(MixesOnRequest(), DataLoader(data(36), 6))
        with pytest.raises(abreast.AbreastError, match="another place in the batch"):
            for turn, (x, y, _) in enumerate(loader):
                run.backward(F.mse_loss(model(x, turn == 3 and bool(SWITCHES[switch](model))), y))
        assert turn == 3


@on(3)
@pytest.mark.parametrize("way", ["hook", "attribute"])
def test_what_leaves_a_module_past_its_outputs_is_known(way):
    class Regularised(nn.Sequential):
        def forward(self, x):
            self.extras = {"penalty": self[0].weight.square().sum()}
            return super().forward(x)

    def gradient(run):
        model, kept = mlp() if way == "hook" else Regularised(*mlp()), {}
        if way == "hook":
            model[1].register_forward_hook(lambda *args: kept.update(rows=args[2].view(-1, 2)))
        model, loader = run.prepare(model, DataLoader(data(30), 7))
        for turn, (x, y, _) in enumerate(loader):
            loss = F.mse_loss(model(x), y)
            if turn > 1:
                loss = loss + (kept["rows"].abs().sum() if way == "hook" else model.extras["penalty"])
            run.backward(loss)
        return model[0].weight.grad

    with abreast.Run() as run:
        assert_close(gradient(run), gradient(PlainRun()))


@on(3)
def test_instance_norm_on_shares_of_one_row():
    def loss_of(out, y, *_):
        return errors(F.instance_norm(torch.stack([out, out.square(), y], 2))[..., 0], y).mean()

    check_exact(loss_of, "one_row")
