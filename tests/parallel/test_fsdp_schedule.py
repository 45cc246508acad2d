"""Sharded parameters on a device, where a steady loop goes by a schedule and must survive leaving it."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.comm import WorkerGroup
from tests.oracles.layouts import SHARDED, Block, same_as_plain, slow, whole
from tests.oracles.plain import Plain, assert_close, device, rank, samples
from tests.simdev import trace
from tests.support.pool import call, on

BATCH, UPDATES = 7, 10
DEVICE = None if torch.cuda.is_available() else "sim"
backends = pytest.mark.parametrize("backend", [DEVICE, pytest.param("strict", marks=slow)])


class Routed(nn.Module):
    """Each sample goes through the blocks that its row of `routes` chooses, which lies on the host."""

    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(5, 5), nn.ModuleList(Block() for _ in range(4))
        self.norm, self.head = nn.BatchNorm1d(5) if norm else nn.Identity(), nn.Linear(5, 2)

    def forward(self, x, routes):
        x = self.first(x)
        for number, block in enumerate(self.blocks):
            if routes[:, number].any():
                x = torch.where(routes[:, number, None].to(x.device, non_blocking=True), block(x), x)
            x = self.norm(x) if number == 1 else x
        return self.head(x)


def all_routes():
    return torch.ones(UPDATES, BATCH, 4, dtype=torch.bool)


def some_workers_skip():
    routes = all_routes()
    routes[:, 2:, 1] = routes[:, :5, 3] = False
    return routes


def a_block_comes_and_goes():
    routes = all_routes()
    routes[:, :, 2] = False
    routes[4, 0, 2] = routes[9, 6, 2] = True
    return routes


def a_block_is_given_up():
    routes = all_routes()
    routes[3:, :, 1] = False
    return routes


def train(run, routes=all_routes, micro=None, after_backward=None, after_step=None, norm=False):
    """The last batch has two samples, so that there are fillers."""
    count = BATCH * (UPDATES - 1) + 2
    chosen, model = routes().flatten(0, 1), Routed(norm)
    rows = TensorDataset(*samples(count).tensors, torch.arange(count))
    loader = DataLoader(rows, BATCH, collate_fn=lambda rows: collate(rows, chosen))
    model, optimizer, loader = run.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
    steps = ([batch] for batch in loader) if micro is None or isinstance(run, Plain) else loader.steps(micro)
    for number, step in enumerate(steps):
        for x, y, own_routes in step:
            run.backward(F.mse_loss(model(x, torch.tensor(own_routes, device="cpu")), y))
        if after_backward is not None and not isinstance(run, Plain):
            after_backward(run, model, number)
        run.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
        if after_step is not None and not isinstance(run, Plain):
            after_step(run, model, number)
    return model


def collate(rows, routes):
    x, y, indices = (torch.stack(column) for column in zip(*rows, strict=True))
    return x, y, routes[indices].tolist()


def evaluate(model, has_grad=False):
    with torch.set_grad_enabled(has_grad):
        return model(samples(2).tensors[0].to(device()), torch.ones(2, 4, dtype=torch.bool))


def worker_0_evaluates(run, model, number, waits=False, has_grad=False):
    if number == 4 and run.is_main:
        assert_close(evaluate(model, has_grad), evaluate(model))
    if number == 4 and waits:
        run.barrier()


def decay_after_a_lone_evaluation(run, model, number):
    worker_0_evaluates(run, model, number)
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def all_evaluate(run, model, number):
    if number in (4, 5):
        run.mean(evaluate(model, has_grad=number == 5).mean())


def check(backend, workers=3, options=SHARDED, **variant):
    call(workers, same_as_plain, functools.partial(train, **variant), options, backend=backend)


@pytest.mark.sampled
@backends
@pytest.mark.parametrize(
    "routes", [some_workers_skip, a_block_comes_and_goes, pytest.param(a_block_is_given_up, marks=slow)]
)
@pytest.mark.parametrize("micro", [pytest.param(None, marks=slow), 2])
def test_blocks_that_are_skipped(backend, routes, micro):
    check(backend, routes=routes, micro=micro)


@slow
@backends
def test_replicas_of_shards(backend):
    check(backend, 4, {"shard_parameters": 2}, routes=a_block_comes_and_goes, micro=1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [DEVICE, pytest.param("strict", marks=slow)])
def test_batch_norm_beside_a_skipped_block(backend):
    check(backend, routes=some_workers_skip, norm=True)


@pytest.mark.slow
@backends
@pytest.mark.parametrize(
    "variant",
    [
        {"after_step": worker_0_evaluates},
        {"after_step": functools.partial(worker_0_evaluates, waits=True, has_grad=True)},
        {"after_backward": functools.partial(worker_0_evaluates, waits=True)},
        {"after_step": all_evaluate},
    ],
    ids=["the others go on", "the others wait", "before the step", "all"],
)
def test_an_evaluation_in_a_steady_loop(backend, variant):
    check(backend, **variant)


@slow
def test_weights_that_change_during_a_lone_evaluation_are_noticed():
    with pytest.raises(
        pytest.fail.Exception, match=r"changed a different number of times; call run\.barrier"
    ):
        check("sim", after_step=decay_after_a_lone_evaluation)


@slow
def test_a_lone_evaluation_before_the_step_is_refused():
    with pytest.raises(pytest.fail.Exception, match=r"all must then call run\.barrier"):
        check("strict", after_backward=worker_0_evaluates)


@pytest.mark.sampled
@on(3, backend="sim")
@pytest.mark.parametrize(("routes", "micro"), [(some_workers_skip, None), (all_routes, 1)])
def test_a_steady_update_has_one_message_and_each_collective_once(routes, micro):
    def mark(run, model, number):
        if number == 4:
            run.barrier()  # as for a log; it must not cost the next update anything
        trace.mark("step")

    def gather_once(*args):
        trace.mark("message")
        return original(*args)

    original = WorkerGroup._gather_once  # noqa: SLF001
    with abreast.Run(**SHARDED) as run, trace.tracing() as entries:
        with mock.patch.object(WorkerGroup, "_gather_once", gather_once):
            train(run, routes, micro, after_step=mark)
    marks = [position for position, entry in enumerate(entries) if entry.name == "step"]
    update, passes = entries[marks[4] : marks[5]], 1 if micro is None else 3
    names = [entry.name.split()[1] for entry in update if entry.is_collective]
    assert (names.count("all_gather"), names.count("reduce_scatter")) == (9 * passes + 1, 5 * passes)
    assert [entry.name for entry in update].count("message") == 1
    assert not trace.syncs(update), trace.syncs(update)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return (x @ weight).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0], None


class Mixed(nn.Module):
    """Uses its matrices under autocast, with autocast off, and without their layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 6, 0.0) for _ in range(2))
        self.router, self.centres, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, ids):
        x = self.embedding(ids)
        self.seen = [x, F.normalize(self.centres.weight) + self.head.weight.T.sum()]
        with torch.autocast(x.device.type, enabled=False):
            self.seen.append(self.router(x))
            self.seen.append(self.embedding.weight[:4] @ self.centres.weight)
            self.seen.append(F.linear(input=x, weight=self.router.weight))
        self.seen.append(torch.arange(997, 1000, device=x.device).to(self.head.weight.dtype))
        with torch.autocast(x.device.type, torch.float16):
            self.seen.append(self.centres(x))
        x = _Product.apply(self.seen[2] @ self.seen[1], self.router.weight)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.mark.sampled
@pytest.mark.parametrize("backend", [None, "sim"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_bf16_rounds_only_what_autocast_would(backend, compiled):
    def results(**options):
        with abreast.Run(precision="bf16", **options) as run:
            model, ids = Mixed().float(), torch.tensor([[rank(), 4, 5]], device=run.device)
            for block in model.blocks if compiled else ():
                block.compile(backend="aot_eager")
            output = run.prepare(model)(ids)
            exact = whole([*model.seen, output, model.head(model.seen[0].detach())])
            run.backward(output.square().mean())
            return exact, whole([p.grad for p in model.parameters() if p.grad is not None])

    def compare():
        (values, gradients), (expected_values, expected_gradients) = results(**SHARDED), results()
        assert_close(values, expected_values, 0)
        torch.testing.assert_close(gradients, expected_gradients, rtol=0.01, atol=0.003)

    call(3, compare, backend=backend)


@on(3, backend="sim")
def test_bf16_keeps_no_copy_of_the_whole_model():
    with abreast.Run(precision="bf16", **SHARDED) as run:
        model = run.prepare(nn.Sequential(*(nn.Linear(128, 128) for _ in range(20))).float())
        with trace.tracing() as entries:
            output = model(torch.ones(1, 128, dtype=torch.float32, device=run.device))
        alive = sum({"alloc": 1, "free": -1}.get(entry.kind, 0) * entry.nbytes for entry in entries)
        assert alive < 2 * 128 * 128
        run.backward(output.mean())


@on(2, backend="sim")
def test_an_optimizer_that_transposes_and_a_group_that_is_bound_to_its_device():
    def symmetric(run):
        model = run.prepare(nn.Sequential(Routed().first, nn.Tanh()))
        run.backward(model(samples(4).tensors[0].to(run.device)).mean())
        return (gradient := model[0].weight.grad) + gradient.T

    torch.distributed.group.WORLD.bound_device_id = device()
    same_as_plain(symmetric, SHARDED)
    torch.distributed.group.WORLD.bound_device_id = None


def patched_names():
    owners = [torch.autograd, torch.distributed.tensor.DTensor, torch.Tensor, nn.Module]
    handlers = torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers  # noqa: SLF001
    return [dict(handlers), *(dict(vars(owner)) for owner in owners)]


@on(2)
def test_torch_is_left_as_it_is():
    before = patched_names()
    with abreast.Run(**SHARDED) as run:
        train(run)
        assert patched_names() == before
