import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from abreast.parallel.replicated import bucket_list
from tests.oracles.plain import Plain, assert_close, gradients, same_as_plain, seeded, snapshot
from tests.simdev import trace
from tests.support.pool import call, on


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        ).tanh()


def network():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3, momentum=None),
        nn.Tanh(),
        nn.Conv2d(3, 3, 1),
        Activated(3),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(12, affine=False), nn.Linear(12, 1))


def images(count):
    return torch.randn(count, 2, 3, 3, generator=seeded(1)) + 2


@on(3)
@pytest.mark.parametrize("bare", [False, True])
def test_shares_of_3_1_and_0(transport, bare):
    plain, x = network(), images(4)
    expected = plain(x)
    expected.cos().mean().backward()
    with abreast.Run(transport=transport) as run:
        model = run.prepare(network())
        for batch in run.prepare_loader(DataLoader(x.split([3, 1, 0])[run.rank], 3), split="none"):
            output = model(batch)
            output.cos().mean().backward() if bare else run.backward(output.cos().mean())
            assert_close(run.gather(output), expected)
    assert_close(gradients(model), gradients(plain))
    assert_close(snapshot(model), snapshot(plain))


@on(3)
def test_worker_with_no_weight_still_passes_gradients_through():
    plain, x = network(), images(6)
    plain(x)[:4].cos().mean().backward()
    with abreast.Run() as run:
        model = run.prepare(network())
        for batch in run.prepare(DataLoader(x, 6)):
            count = 2 * (run.rank < 2)
            run.backward((model(batch).cos() * (count > 0)).sum() / count, weight=count)
    assert_close(gradients(model), gradients(plain))


@on(3)
@pytest.mark.parametrize("feature", ["penalty", "checkpoint"])
def test_training(feature):
    def train(run):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(images(16), 7))
        for x in loader:
            x.requires_grad_()
            if feature == "penalty":
                (slope,) = torch.autograd.grad(model(x).cos().sum(), x, create_graph=True)
                loss = slope.square().mean()
            else:
                loss = checkpoint(model, x, use_reentrant=False).cos().mean()
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return model

    same_as_plain(train, tolerance=1e-8)


@on(2)
def test_a_global_batch_of_one_fails_as_in_plain_torch():
    for run in (Plain(), abreast.Run(device="cpu")):
        model, loader = run.prepare(nn.BatchNorm1d(2), DataLoader(torch.ones(1, 2), 4))
        with pytest.raises(ValueError, match="more than 1 value"):
            model(next(iter(loader)))


def train_with_a_filler_first(run, compiles=None, count=16):
    """Worker 0 has no values in the last batch, which CUDA's kernel would make a NaN of."""
    model = network()
    model[1] = nn.BatchNorm2d(3)  # without a momentum, torch's own layer cannot be compiled whole
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    is_plain = isinstance(run, Plain)
    shares = [[x, x[:0], x[:0]] if is_plain else x.split([len(x) - 4, 1, 3]) for x in images(count).split(6)]
    model, optimizer = run.prepare(model, optimizer)
    if compiles is not None and not is_plain:
        model = torch.compile(model, backend=compiles, fullgraph=True, dynamic=True)
    for share in shares:
        x = share[0 if is_plain else run.rank].to(run.device)
        run.backward(model(x).cos().sum() / max(len(x), 1), weight=len(x))
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


@pytest.mark.sampled
@pytest.mark.parametrize("backend", [None, "sim"])
@pytest.mark.parametrize("compiles", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_first_worker_with_no_values(backend, compiles):
    call(3, same_as_plain, lambda run: train_with_a_filler_first(run, compiles), backend=backend)


@pytest.mark.slow
@on(3)
def test_inductor():
    """No share is empty here, since Inductor would run the layers of an empty one in another order."""
    same_as_plain(lambda run: train_with_a_filler_first(run, "inductor", count=17))


@pytest.mark.slow
@on(2)
def test_a_compiled_model_is_one_graph():
    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    with abreast.Run() as run:
        model = run.prepare(nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()) for _ in range(10))))
        x = torch.randn(4, 2, device=run.device, requires_grad=True) * 1
        for _ in range(2):
            run.backward(torch.compile(model, backend=keep, fullgraph=True)(x).mean(), retain_graph=True)
    assert len(graphs) == 1


@on(3, backend="sim")
def test_buckets_leave_between_the_exchanges_of_backward():
    def train(run):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(4))
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rows = torch.randn(32, 5, generator=seeded(1))
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(rows, 6))
        for x in loader:
            with trace.tracing() as entries:
                run.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        reductions[:] = [entry.accesses[0].shape[0] for entry in entries if "all_reduce" in entry.name]
        return model

    reductions = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bucket_list, "_DEVICE_CAP_MB", 3e-4)
        same_as_plain(train)
    exchanges = [place for place, length in enumerate(reductions) if length == 10]
    assert len(exchanges) == 4 and exchanges[-1] >= 5, reductions
