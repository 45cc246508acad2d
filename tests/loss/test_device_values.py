"""Weights, counts and meters that stay on the device, under NCCL's rules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.errors import MismatchError
from tests.loss.formulas import LOSSES as FORMULAS
from tests.loss.formulas import check_exact
from tests.oracles.plain import (
    Branching,
    Plain,
    assert_close,
    gradients,
    mlp,
    rank,
    same_as_plain,
    samples,
    seeded,
    snapshot,
)
from tests.support import strict
from tests.support.pool import on


def labelled(count=45):
    labels = torch.randint(2, (count,), generator=seeded(3))
    labels[torch.rand(count, generator=seeded(4)) < 0.3] = -100
    labels[:2] = labels[12:18] = -100  # a worker's whole share, and a whole batch
    return DataLoader(TensorDataset(samples(count).tensors[0], labels), 6)


def masked_mean(logits, labels):
    count = (labels >= 0).sum()
    return (logits.square().sum(1) * (labels >= 0)).sum() / count, count


LOSSES = {
    "own count": lambda logits, labels: (F.cross_entropy(logits, labels), None),
    "scaled": lambda logits, labels: (F.cross_entropy(logits, labels, label_smoothing=0.1) / 3, None),
    "two heads": lambda logits, labels: (
        F.cross_entropy(logits, labels) + F.cross_entropy(-logits, labels),
        None,
    ),
    "classes": lambda logits, labels: (F.cross_entropy(logits, labels, logits.new_tensor([0, 2.5])), None),
    "given": masked_mean,
}


@pytest.mark.sampled
@on(3, backend="strict")
@pytest.mark.parametrize("loss_name", LOSSES)
@pytest.mark.parametrize(
    ("micro", "norm"),
    [
        (None, False),
        pytest.param(1, False, marks=pytest.mark.slow),
        pytest.param(None, True, marks=pytest.mark.slow),
    ],
)
def test_weights_on_the_device_are_exact(loss_name, micro, norm):
    def train(run):
        model = Branching(norm)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), labelled())
        for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(micro):
            for x, labels in step:
                loss, weight = LOSSES[loss_name](model(x), labels)
                if not (isinstance(run, Plain) and loss.isnan()):
                    run.backward(loss, weight)
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train)


@pytest.mark.sampled
@on(2, backend="strict")
@pytest.mark.parametrize("loss_name", [*LOSSES, "beside another term"])
@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.slow), {"precision": "bf16", "shard_optimizer": True}],
    ids=str,
)
def test_a_steady_step_never_reads_the_device(loss_name, options):
    loss_of = LOSSES.get(loss_name, lambda y, labels: (F.cross_entropy(y, labels.clamp(0)) + y.mean(), None))
    has_norm = loss_name not in ("given", "classes")
    with abreast.Run(**options) as run, pytest.MonkeyPatch.context() as patch:
        patch.setattr(abreast.step.replica_check, "_PERIOD", 6)
        model = nn.Sequential(mlp(), nn.BatchNorm1d(2) if has_norm else nn.Identity()).float()
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        batches = [(x.float(), labels) for x, labels in run.prepare(labelled(48))]
        meter, reads = run.meter(), strict.HostReads()
        for number, batch in enumerate(batches + batches[:5]):
            if number == 2:
                reads.found.clear()
            with reads:
                logits = model(batch[0])
                loss, weight = loss_of(logits.float(), batch[1])
                run.backward(loss / 2, weight, batch=())
                run.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                meter.add(loss.detach(), weight, batch=())
        assert not reads.found, set(reads.found)
        with reads:
            assert meter.compute() is not None
        assert reads.found


@on(3, backend="strict")
def test_a_meter_weighs_on_the_device():
    model, (x, labels) = mlp(), labelled().dataset.tensors
    expected = [F.cross_entropy(model(x), labels), masked_mean(model(x), labels)[0]]
    with abreast.Run() as run:
        model, loader = run.prepare(model, labelled())
        meters = [run.meter(), run.meter()]
        for x, labels in loader:
            loss = F.cross_entropy(model(x), labels)
            run.backward(loss / 4)
            meters[0].add(loss.detach())
            meters[1].add(*masked_mean(model(x), labels))
        assert_close([meter.compute() for meter in meters], expected)
        meters[1].add(torch.ones(()), torch.tensor(-rank()))
        with pytest.raises(ValueError, match="not valid"):
            meters[1].compute()


@on(2, backend="strict")
def test_checks_of_device_values_come_late_but_come():
    with abreast.Run() as run:
        model, x = run.prepare(mlp()), torch.ones(4, 5)
        with pytest.raises(abreast.AbreastError, match=r"weight=-3\.0 is not valid"):
            for step in range(8):
                run.backward(model(x).mean(), torch.tensor(-3 if (step, rank()) == (1, 1) else 4))
                assert all(gradient.isfinite().all() for gradient in gradients(model).values())
    with pytest.raises(MismatchError, match="differs between workers"), abreast.Run() as run:
        model = run.prepare(mlp())
        for step in range(70):
            run.backward(model(x).mean())
            model[0].bias.data += rank() * (step == 3)
        pytest.fail("the weights were not compared during the run")


@pytest.mark.parametrize("micro", [None, 4])
def test_one_worker_keeps_weights_on_the_device_too(micro, monkeypatch):
    monkeypatch.setattr(abreast.comm.channels, "is_stream_ordered", lambda *_: True)
    plain, model, reads = mlp(), mlp(), strict.HostReads()
    with abreast.Run(device="cpu") as run:
        model, loader = run.prepare(model, labelled())
        for step, (x, labels) in zip(loader.steps(micro), labelled(), strict=True):
            for batch in step:
                with reads:
                    run.backward(*masked_mean(model(batch[0]), batch[1]))
            if labels.max() >= 0:
                masked_mean(plain(x), labels)[0].backward()
    assert not reads.found
    assert_close(gradients(model), gradients(plain), 1e-5)


@on(1, 3, backend="strict")
def test_a_zero_on_the_device_counts_as_the_number_does():
    """Its worker's buffers are not the ones that all get, and what only it has reached gets no gradient."""

    def train(as_weight):
        with abreast.Run(sync_batch_norm=False) as run:
            heads = nn.ModuleList(nn.Sequential(mlp(), nn.BatchNorm1d(2)) for _ in range(4))
            heads, optimizer = run.prepare(heads, torch.optim.AdamW(heads.parameters(), 0.1))
            for step in range(3):
                x = torch.randn(4, 5, generator=seeded(rank() + step))
                with run.no_sync():
                    run.backward(heads[3](x).square().mean(), as_weight(2 * (step == 0)))
                run.backward(heads[rank()](x).square().mean(), as_weight(4 * (rank() > 0 or step != 1)))
                optimizer.step()
                optimizer.zero_grad()
            return snapshot(heads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abreast.comm.channels, "is_stream_ordered", lambda *_: True)
        assert_close(train(torch.tensor), train(int), 1e-7)


@on(2, backend="strict")
def test_a_bad_weight_on_the_device_is_neither_forgotten_nor_saved(tmp_path):
    with abreast.Run() as run:
        model, x = run.prepare(mlp()), torch.ones(4, 5)
        run.backward(model(x).mean(), torch.tensor(-rank()))
        with pytest.raises(ValueError, match="not valid"):
            run.save(tmp_path)
        run.backward(model(x).mean(), torch.tensor(-rank()))
        with pytest.raises(abreast.AbreastError, match="not valid"):
            for _ in range(6):
                with run.no_sync():
                    run.backward(model(x).mean())
                model.zero_grad()
                run.backward(model(x).mean())
    assert not list(tmp_path.iterdir())


@pytest.mark.sampled
@on(3, backend="sim")
@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize("name", ["masked", "ignoring", "two_means", "over_len", "regularised"])
def test_a_formula_on_the_device(name, micro):
    check_exact(FORMULAS[name], "unequal", micro)
