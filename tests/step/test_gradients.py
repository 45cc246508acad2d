import contextlib
import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from tests.oracles.plain import (
    Plain,
    assert_close,
    assert_replicas_equal,
    gradients,
    mlp,
    mse,
    rank,
    same_as_plain,
    samples,
    seeded,
    shuffled,
    size,
    snapshot,
)
from tests.support.pool import every_transport, on


def fit(run, model, loss=mse, bare=False, epochs=2, before=lambda turn: None):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    model, optimizer, loader = run.prepare(model, optimizer, shuffled())
    for turn, batch in enumerate(batch for _ in range(epochs) for batch in loader):
        before(turn)
        loss(model, batch).backward() if bare else run.backward(loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model


@on(2)
def test_mean_is_over_targets_not_workers(transport):
    with abreast.Run(transport=transport) as run:
        model = run.prepare(nn.Linear(1, 1, bias=False))
        nn.init.ones_(model.weight)
        losses = model(torch.tensor([[[4.0]], [[0.0]] * 3][run.rank], device=run.device))
        run.backward(losses.mean(), weight=len(losses))
        assert run.mean(losses.mean(), len(losses)) == 1
        assert model.weight.grad == 1


@on(1, 2, 3)
def test_weight_zero_adds_nothing_even_for_nan(transport):
    with abreast.Run(transport=transport) as run:
        model = run.prepare(nn.Linear(1, 1, bias=False))
        for _ in range(3):
            model.zero_grad()
            run.backward(model.weight.sum() * (2 if run.is_main else torch.nan), weight=3 * run.is_main)
            assert model.weight.grad == 2
        run.backward(model.weight.sum() * torch.nan, weight=0)
        assert model.weight.grad == 2
        model.zero_grad()
        run.backward(torch.tensor(torch.nan), weight=0)
        assert model.weight.grad is None
        run.backward(model.weight.sum() * torch.nan, weight=0)
        assert model.weight.grad == 0


class Experts(nn.Module):
    """Rare experts are used on one worker, in one micro-batch, or in some turns by nobody."""

    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.never = nn.Linear(5, 2)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(5, width), nn.Linear(width, 2)) for _ in range(4)
        )

    def forward(self, x):
        return torch.stack([self.experts[int(row[0].abs().clamp(max=2.3) * 1.4)](row) for row in x])


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize(("shard", "width"), [(False, 4), (True, 4), (False, 70_000)])
def test_parameters_used_here_and_there(transport, shard, width):
    def train(run):
        model = Experts(width)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=0.5)
        model, optimizer, loader = run.prepare(model, optimizer, shuffled(25, 6))
        unused = []
        for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(1):
            for batch in step:
                run.backward(mse(model, batch))
            unused.append([parameter.grad is None for parameter in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        assert model.never.weight.grad is None and len(set(map(tuple, unused))) > 1
        return model, unused

    same_as_plain(train, transport=transport, shard_optimizer=shard)


class Reused(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.tied = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.shared.weight
        self.last = nn.Linear(6, 2)
        self.reentrant = reentrant

    def forward(self, x):
        for layer in (self.shared, self.tied, self.shared, self.last):
            x = self.first(x) if x.shape[1] == 5 else x.tanh()
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tied_and_recomputed(transport, reentrant, bare):
    same_as_plain(lambda run: fit(run, Reused(reentrant), bare=bare), transport=transport)


@pytest.mark.sampled
@on(2)
@every_transport
def test_gradient_that_comes_after_its_bucket_left(transport):
    def train(run):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(5, 2), nn.Linear(2, 300_000), nn.Linear(300_000, 2, bias=False)])

        def loss(model, batch):
            hidden = model[0](batch[0])
            for _ in range(2):
                block = lambda x: model[2](model[1](x).tanh())  # noqa: E731
                hidden = checkpoint(block, hidden, use_reentrant=True) if rank() == 1 else block(hidden)
            return F.mse_loss(hidden, batch[1])

        model, loader = run.prepare(model, shuffled(12, 4))
        seen = []
        for batch in loader:
            run.backward(loss(model, batch))
            seen.append(gradients(model))
            model.zero_grad()
        return seen

    same_as_plain(train, transport=transport)


@on(3)
@pytest.mark.parametrize("shard", [False, True])
def test_freezing_and_direct_submodule_calls(transport, shard):
    def train(run):
        model = mlp()
        model[0].requires_grad_(False)

        def change(turn):
            model[0].requires_grad_(turn >= 3)
            model[4].requires_grad_(turn % 4 != 1)

        return fit(run, model, lambda m, batch: F.mse_loss(m[4](m[:4](batch[0])), batch[1]), before=change)

    same_as_plain(train, transport=transport, shard_optimizer=shard)


@on(2, 3)
@pytest.mark.parametrize("shard", [False, True])
def test_gan_with_gradient_penalty(transport, shard):
    def train(run):
        generator = mlp()
        critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (generator, critic)]
        run.prepare(*optimizers)
        generator, critic, loader = run.prepare(generator, critic, shuffled())
        for noise, real in loader:
            optimizers[1].zero_grad()
            fake = generator(noise)
            (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real, create_graph=True)
            run.backward(F.softplus(-critic(real)).mean() + slope.square().sum(1).mean())
            run.backward(F.softplus(critic(fake.detach())).mean())
            optimizers[1].step()
            optimizers[0].zero_grad()
            run.backward(F.softplus(-critic(fake)).mean())
            optimizers[0].step()
        assert getattr(run, "step", 5) == 5
        return generator, critic

    same_as_plain(train, transport=transport, shard_optimizer=shard)


@on(1, 3)
@pytest.mark.parametrize("micro", [None, 2])
def test_two_forwards_and_two_backwards(transport, micro):
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), shuffled())
        for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(micro):
            for x, y in step:
                first, second = model(x), model(2 * x)
                run.backward(F.mse_loss(first, y), retain_graph=True)
                run.backward(F.l1_loss(first + second, y))
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, transport=transport)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4, sparse=True)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.single = nn.Linear(4, 2).float()
        self.scalar = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.complex = nn.Parameter(torch.tensor([1 + 2j, 3 - 1j]))
        self.counter = nn.Parameter(torch.tensor(3), requires_grad=False)

    def forward(self, x):
        rows = self.table((x[:, 0].abs() * 4).long() % 9)
        image = self.conv(torch.cat([rows, x[:, :4]], 1).view(-1, 2, 2, 2)).flatten(1)[:, :2]
        return (image + self.single(rows.float())) * self.scalar * self.complex.abs() + self.empty.sum()


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("shard", [False, True])
@every_transport
def test_odd_parameters(transport, shard):
    def train(run):
        model = Odd()
        optimizer = torch.optim.SGD(model.parameters(), 0.003, momentum=0.5)
        model, optimizer, loader = run.prepare(model, optimizer, shuffled())
        for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(3):
            for batch in step:
                run.backward(mse(model, batch))
            assert model.table.weight.grad.is_sparse and model.empty.grad is not None
            assert model.conv.weight.grad.is_contiguous(memory_format=torch.channels_last)
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, tolerance=1e-6, transport=transport, shard_optimizer=shard)


@on(3)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_rows_that_all_workers_share_keep_replicas_equal(momentum):
    def train(run):
        torch.manual_seed(0)
        table = nn.Embedding(50, 64, sparse=True)
        rows = torch.utils.data.DataLoader(torch.arange(3000) * 7 % 50, 200)
        table, optimizer, rows = run.prepare(table, torch.optim.SGD(table.parameters(), 9, momentum), rows)
        for batch in rows:
            run.backward(table(batch).sin().mean())
            assert isinstance(run, Plain) or table.weight.grad._nnz() == 50  # noqa: SLF001
            optimizer.step()
            optimizer.zero_grad()
        assert not torch.are_deterministic_algorithms_enabled()
        return table

    same_as_plain(train)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("when", ["top", "bottom", "every other turn"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_anywhere(transport, when, set_to_none):
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), shuffled())
        for turn, step in enumerate(([b] for b in loader) if isinstance(run, Plain) else loader.steps(3)):
            if when == "top" or (when != "bottom" and turn % 2):
                optimizer.zero_grad(set_to_none)
            for batch in step:
                run.backward(mse(model, batch))
            torch.autograd.grad(mse(model, batch), list(model.parameters()))  # must leave .grad alone
            optimizer.step()
            if when == "bottom":
                optimizer.zero_grad(set_to_none)
        return model, gradients(model)

    same_as_plain(train, transport=transport)


@on(1, 3)
def test_window_by_hand_communicates_once(transport):
    x, y = samples(4 * size()).tensors
    plain = mlp()
    mse(plain, (x, y)).backward()
    with abreast.Run(transport=transport) as run:
        model = run.prepare(mlp())
        own = [t.tensor_split(size())[rank()].to(run.device) for t in (x, y)]
        for _ in range(3):
            with run.no_sync():
                run.backward(mse(model, own) * 100, weight=7)
                model.zero_grad()  # drops the window so far
                sent = run.stats()["bytes_sent"]
                run.backward(mse(model, [t[:1] for t in own]), weight=1)
                assert run.stats()["bytes_sent"] == sent
                with pytest.raises(abreast.AbreastError, match="after the last micro-batch"):
                    run.clip_grad_norm_(model.parameters(), 1)
            run.backward(mse(model, [t[1:] for t in own]), weight=3)
            assert_close(gradients(model), gradients(plain))
            model.zero_grad()


@on(3)
def test_skipping_filler_micro_batches(transport):
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), shuffled(28, 7)
        )
        for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(2):
            for batch in step:
                if getattr(loader, "num_real", 1):
                    run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, transport=transport)


@on(2)
@every_transport
def test_skipping_a_backward_is_an_error(transport):
    with abreast.Run(transport=transport) as run:
        model, loader = run.prepare(mlp(), shuffled())
        with pytest.raises(abreast.AbreastError, match="weight=0"):
            for turn, batch in enumerate(loader):
                if (turn, run.rank) != (2, 1):
                    run.backward(mse(model, batch))


@on(3)
def test_prepare_keeps_the_object_and_takes_worker_0s_weights(transport):
    model = mlp(seed=rank())
    model.register_buffer("note", torch.tensor([rank() == 0]))
    state = torch.get_rng_state()
    with abreast.Run(transport=transport) as run:
        assert run.prepare(model) is model and type(model) is nn.Sequential
        run.prepare(DataLoader(samples(), 4, shuffle=True))
        assert torch.equal(state, torch.get_rng_state())
    assert_close(snapshot(model), snapshot(mlp()) | {"note": torch.tensor([True])}, 0)


@on(3)
def test_different_shapes_are_named_on_all(transport):
    message = r"0\.weight is \(8, 5\) float64 on worker 0 but \(9, 5\) float64 on worker 2"
    with abreast.Run(transport=transport) as run, pytest.raises(abreast.AbreastError, match=message):
        run.prepare(mlp(9 if run.rank == 2 else 8))


@on(2)
def test_evaluation_on_one_worker_does_not_communicate(transport):
    with abreast.Run(transport=transport) as run:
        model = run.prepare(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))).eval()
        sent = run.stats()["bytes_sent"]
        if run.is_main:
            with torch.no_grad():
                model(torch.ones(2, 5, device=run.device))
        assert run.stats()["bytes_sent"] == sent
        run.barrier()


@on(1, 3)
def test_warm_up_ends_at_update_100():
    with abreast.Run() as run:
        model = mlp()
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 1e-3))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
        for batch in run.prepare(DataLoader(samples(505), 5)):
            assert optimizer.param_groups[0]["lr"] == 1e-3 * (run.step / 100)
            run.backward(mse(model, batch))
            optimizer.step()
            run.prepare(scheduler).step()
        assert run.step == 101


@on(3)
def test_buffers_stay_aligned(transport):
    with abreast.Run(transport=transport, sync_batch_norm=False) as run:
        model, loader = run.prepare(nn.Sequential(nn.BatchNorm1d(5), mlp()), shuffled(48))
        for batch in loader:
            run.backward(mse(model, batch))
            assert_replicas_equal(model)


@on(2)
def test_parameter_outside_any_model_and_one_added_later():
    def train(run):
        model, temperature = mlp(), nn.Parameter(torch.tensor(2.0))
        optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.01)
        model, optimizer, loader = run.prepare(model, optimizer, shuffled())
        for turn, batch in enumerate(loader):
            if turn == 2:
                torch.manual_seed(5)
                model.append(nn.Linear(2, 2).to(run.device))
                optimizer.add_param_group({"params": model[-1].parameters()})
                if not isinstance(run, Plain):
                    model[-1].bias.grad = torch.ones_like(model[-1].bias)
                    with pytest.raises(abreast.AbreastError, match=r"call run\.prepare"):
                        optimizer.step()
                    optimizer.zero_grad()
                run.prepare(model, optimizer)
            run.backward(mse(model, batch) * temperature.square())
            optimizer.step()
            optimizer.zero_grad()
        return model, temperature.detach()

    same_as_plain(train, shard_optimizer=True)


@on(2)
def test_runs_side_by_side_and_one_after_another(transport):
    expected = snapshot(fit(Plain(), fit(Plain(), mlp())))
    first, second = abreast.Run(transport=transport), abreast.Run(transport=transport)
    models = [fit(first, mlp()), fit(second, mlp())]
    assert_close(snapshot(fit(second, models[0])), expected)
    with pytest.raises(abreast.AbreastError, match="taken this model over"):
        first.backward(models[0][0].bias.sum())
    first.close()
    second.close()


@on(2)
def test_a_dropped_run_frees_its_thread_and_model(transport):
    gc.collect()
    threads = threading.active_count()
    model = weakref.ref(fit(abreast.Run(transport=transport, shard_optimizer=True), mlp()))
    gc.collect()
    assert model() is None and threading.active_count() == threads


@on(2)
def test_copies_of_a_prepared_model_are_plain():
    with abreast.Run(precision="bf16", shard_optimizer=True) as run:
        model = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2)).float()
        run.prepare(model)
        torch.save(model, file := io.BytesIO())
        sent = run.stats()["bytes_sent"]
        for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            twin(torch.randn(3, 5, generator=seeded(0)).float().to(run.device)).sum().backward()
            assert twin[0].bias.grad is not None and twin[1].num_batches_tracked == 1
        assert run.stats()["bytes_sent"] == sent and model[1].num_batches_tracked == 0


@on(2)
@pytest.mark.parametrize("bare", [False, True])
def test_training_goes_on_after_a_backward_that_raised(bare):
    def train(run):
        def loss(model, batch):
            with contextlib.suppress(ZeroDivisionError):
                hidden = model[:2](batch[0])
                hidden.register_hook(lambda _: 1 / 0)
                doomed = model[2:](hidden).sum()
                doomed.backward() if bare else run.backward(doomed)
            model.zero_grad()
            return mse(model, batch)

        return fit(run, mlp(), loss, bare)

    same_as_plain(train)


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "fp8"},
        {"transport": "mpi"},
        {"timeout": 0},
        {"seed": -1},
        {"sequence_parallel": 0},
        {"sequence_parallel": 2},
        {"compression": "zip"},
        {"compression": 4},
        {"device": "abacus"},
        {"shard_optimizer": "yes"},
    ],
    ids=str,
)
def test_bad_option_gets_one_line_with_cause_and_cure(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}=[^\n]*; [^\n]*$"):
        abreast.Run(**option)


@on(2)
def test_bad_calls():
    with abreast.Run() as run:
        with pytest.raises(TypeError, match=r"cannot prepare a dict; give a model"):
            run.prepare({} if run.rank else mlp())
        with pytest.raises(ValueError, match="run one forward"):
            run.prepare(nn.LazyLinear(3))
        loss = run.prepare(mlp())[0].bias
        for weight in (-1, torch.nan, "3", torch.ones(2)):
            with pytest.raises(ValueError, match="weight"):
                run.backward(loss.sum(), weight)
        with pytest.raises(ValueError, match=r"shape \(8,\)"):
            run.backward(loss)
        with pytest.raises(abreast.AbreastError, match=r"run\.backward"):
            loss.square().sum().backward(create_graph=True)
    with pytest.raises(abreast.AbreastError, match="closed"):
        run.barrier()
    with pytest.raises(abreast.AbreastError, match="seed is 0 on worker 0 but 1 on worker 1"):
        abreast.Run(seed=rank())


@on(2)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_rebinding_a_gradients_data(transport, set_to_none):
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), shuffled())
        for batch in loader:
            run.backward(mse(model, batch))
            for parameter in model.parameters():
                parameter.grad.data = parameter.grad.data.clamp(-0.1, 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return model

    same_as_plain(train, transport=transport)


@on(2)
def test_stored_micro_batches_are_refused():
    with abreast.Run() as run:
        model, loader = run.prepare(mlp(), shuffled())
        with pytest.raises(abreast.AbreastError, match="for batch in step"):
            for step in loader.steps(2):
                for batch in list(step):
                    run.backward(mse(model, batch))


@on(2)
def test_zeros_that_one_worker_has_left_in_a_window_reach_all():
    with abreast.Run() as run:
        model, x = run.prepare(nn.ModuleList([mlp(), mlp()])), torch.ones(1, 5, device=run.device)
        with run.no_sync():
            run.backward(model[rank()](x).sum())
        model.zero_grad(set_to_none=False)
        run.backward(model[0](x).sum())
        assert not any(parameter.grad.any() for parameter in model[1].parameters())
