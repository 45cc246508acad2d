"""Sharded parameters and tensor parallelism, against the plain loop."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import abreast
from tests.oracles.layouts import (
    SHARDED,
    SPLIT,
    Block,
    Net,
    causal_model,
    layouts,
    same_as_plain,
    slow,
    texts,
    whole,
)
from tests.oracles.plain import Plain, Stream, assert_close, device, mse, rank, samples, size
from tests.support.pool import call, on


def every_layout(*marks):
    """The `marks` go on the two layouts of four workers that are otherwise quick."""
    return layouts(
        (1, SHARDED),
        (2, SHARDED, slow),
        (3, SHARDED),
        (3, SHARDED | {"transport": "torch"}, slow),
        (4, SHARDED, slow),
        (4, {"shard_parameters": 2}, *marks),
        (2, SPLIT, slow),
        (4, SPLIT, slow),
        (4, SPLIT | SHARDED, *marks),
        (4, SPLIT | SHARDED | {"transport": "torch"}, slow),
    )


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True),
    "foreach": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, foreach=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.01, initial_accumulator_value=0.1),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.01),
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 0.01),
    "subclass": lambda parameters: type("Mine", (torch.optim.RMSprop,), {})(parameters, 0.01, foreach=False),
}


def loop(run, *, optimizer="AdamW", cut=None, norm=2.0, stream=False, bare=False, make=Net):
    """Batches of 11, 11 and 1, so that there are fillers."""
    model = make()
    parameters = list(model.parameters())  # as scripts keep them, from before `prepare`
    optimizer = OPTIMIZERS[optimizer](parameters)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    loader = DataLoader(Stream(samples(23)) if stream else samples(23), 11)
    model, optimizer, scheduler, loader = run.prepare(model, optimizer, scheduler, loader)
    seen = []
    steps = ([batch] for batch in loader) if cut is None or isinstance(run, Plain) else loader.steps(**cut)
    for step in steps:
        model.zero_grad()
        for batch in step:
            mse(model, batch).backward() if bare else run.backward(mse(model, batch))
        seen.append(whole([p.grad for p in model.parameters()]))
        seen.append(run.clip_grad_norm_(parameters, 0.3, norm))
        optimizer.step()
        scheduler.step()
    return model, optimizer, seen


def check(workers, train, options, tolerance=1e-9):
    call(workers, same_as_plain, train, options, tolerance)


@pytest.mark.sampled
@every_layout()
def test_plain_modules(workers, options):
    check(workers, functools.partial(loop, cut={"micro_batch_size": 2}, norm=torch.inf), options)


@pytest.mark.sampled
@every_layout(slow)
@pytest.mark.parametrize("variant", [{}, {"cut": {"chunk_size": 3}, "stream": True}, {"bare": True}], ids=str)
def test_plain_modules_in_other_loops(workers, options, variant):
    check(workers, functools.partial(loop, **variant), options)


@pytest.mark.sampled
@layouts((3, SHARDED), (4, SPLIT | SHARDED, slow))
@pytest.mark.parametrize(
    "name",
    [
        "fused",
        "Adagrad",
        "Muon",
        "subclass",
        *(pytest.param(name, marks=slow) for name in ("foreach", "Adafactor")),
    ],
)
def test_optimizers(workers, options, name):
    check(workers, functools.partial(loop, optimizer=name), options)


def compiled_blocks():
    model = Net()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model


def changed_in_place():
    torch.manual_seed(0)
    layers = [nn.Linear(1, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.ReLU(inplace=True)]
    return nn.Sequential(nn.Unflatten(1, (5, 1)), *layers, nn.Flatten(), nn.Linear(15, 2))


def with_batch_norm():
    return nn.Sequential(Net(), nn.BatchNorm1d(2), nn.Unflatten(1, (1, 2)), nn.Flatten())


@pytest.mark.sampled
@layouts((3, SHARDED))
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Net, recompute="reentrant"),
        functools.partial(Net, recompute="plain"),
        changed_in_place,
        pytest.param(compiled_blocks, marks=slow),
    ],
)
def test_kinds_of_model(workers, options, make):
    check(workers, functools.partial(loop, make=make), options)


def causal_loop(run, family, splits):
    model = causal_model(family)
    model.gradient_checkpointing_enable() if family == "qwen3" else None
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, loader = run.prepare(model.train(), optimizer, DataLoader(texts(), 4))
    for batch in loader:
        if splits and not isinstance(run, Plain):
            part, num_targets = run.split_sequence(batch)
            run.backward(model(**part).loss, num_targets)
        else:
            run.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.sampled
@layouts(
    (3, SHARDED),
    (4, {"shard_parameters": 2}, slow),
    (2, SPLIT, slow),
    (4, SPLIT | SHARDED),
    (4, SHARDED | {"sequence_parallel": 2}, slow),
)
@pytest.mark.parametrize("family", [pytest.param("llama", marks=slow), "qwen3"])
def test_transformers(workers, options, family):
    check(
        workers,
        functools.partial(causal_loop, family=family, splits="sequence_parallel" in options),
        options,
        1e-5,
    )


@pytest.mark.sampled
@layouts((3, SHARDED))
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_gpt2_and_a_mixture_of_experts(workers, options, family):
    check(workers, functools.partial(causal_loop, family=family, splits=False), options, 1e-5)


def attend_over_split_sequences(run):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(22, 10), Net(), nn.Linear(4, 22)])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(texts(), 4))
    for batch in loader:
        if isinstance(run, Plain):
            ids, targets = batch["input_ids"], F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
            attend, count = F.scaled_dot_product_attention, None
        else:
            part, count = run.split_sequence(batch)
            ids, targets = part["input_ids"], part["shift_labels"]
            attend = functools.partial(abreast.sequence_attention, group=run.sequence_group)
        heads = model[0](ids).unflatten(2, (2, 5)).transpose(1, 2)
        mixed = attend(heads, heads, heads, is_causal=True).transpose(1, 2)
        logits = model[2](model[1](mixed.reshape(-1, 5)).reshape(-1, 4))
        run.backward(F.cross_entropy(logits, targets.flatten()), count)
        optimizer.step()
        optimizer.zero_grad()
    return model


@layouts((4, SHARDED | {"sequence_parallel": 2}, slow))
def test_plain_modules_with_a_sequence_split(workers, options):
    check(workers, attend_over_split_sequences, options)


def generate_unevenly(options):
    plain, model = causal_model("llama").eval().to(device()), causal_model("llama").eval()
    with abreast.Run(timeout=30, **options) as run:
        model = run.prepare(model)
        prompt = torch.tensor([[3 + run.data_rank, 5]], device=run.device)
        settings = {
            "min_new_tokens": 1 + 2 * run.data_rank,
            "max_new_tokens": 1 + 2 * run.data_rank,
            "pad_token_id": 0,
        }
        with torch.inference_mode():
            assert model.generate(prompt, **settings).tolist() == plain.generate(prompt, **settings).tolist()
        run.backward(model(prompt, labels=prompt).loss)
        if run.data_rank == 0:  # the others serve this from `close`
            assert_close(model.model(prompt)[0], plain.model(prompt)[0], 1e-5)
            assert model.generate(prompt, **settings).tolist() == plain.generate(prompt, **settings).tolist()


@layouts((3, SHARDED), (3, SHARDED | {"transport": "torch"}, slow), (4, SPLIT | SHARDED, slow))
def test_workers_may_generate_for_different_lengths(workers, options):
    call(workers, generate_unevenly, options)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(base.in_features, 1), nn.Linear(1, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def adapters_and_a_reference(run):
    """Half-way, the head is thawed."""
    reference = Net().requires_grad_(False)
    model = copy.deepcopy(reference)
    for block in model.blocks:
        block.up = Adapted(block.up)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, reference, optimizer, loader = run.prepare(model, reference, optimizer, DataLoader(samples(23), 7))
    for number, (x, y) in enumerate(loader):
        model.head.requires_grad_(number > 1)
        run.backward(F.mse_loss(model(x) - reference(x), y))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        with torch.no_grad():
            reference.head.weight.lerp_(model.head.weight, 0.5)
    return model, reference


def two_losses_in_micro_batches(run):
    both = nn.ModuleDict({"first": Net(), "second": Net(1)})
    optimizer = torch.optim.SGD(both.parameters(), 0.1)
    both, optimizer, loader = run.prepare(both, optimizer, DataLoader(samples(23), 11))
    for step in ([batch] for batch in loader) if isinstance(run, Plain) else loader.steps(2):
        for x, y in step:
            run.backward(F.mse_loss(both["first"](x), y))
            run.backward(
                F.mse_loss(both["second"](x), both["first"](-x), reduction="sum") * 0.01, **sums(run)
            )
        torch.nn.utils.clip_grad_norm_(both["first"].blocks.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return both


def sums(run):
    return {} if isinstance(run, Plain) else {"reduction": "sum"}


def dropped_window(run):
    model, loader = run.prepare(Net(), DataLoader(samples(11), 11))
    for batch in loader:
        if not isinstance(run, Plain):
            with run.no_sync():
                run.backward(mse(model, batch) * 5)
            model.zero_grad()
        run.backward(mse(model, batch))
    return [p.grad for p in model.parameters()]


def sparse_and_batch_norm(run):
    torch.manual_seed(0)
    model = nn.ModuleList(
        [nn.Embedding(9, 5, sparse=True), nn.Sequential(nn.BatchNorm1d(5), Block(), Block())]
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(torch.arange(13) % 9, 11))
    for ids in loader:
        run.backward(model[1](model[0](ids)).sin().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model


def contrastive(run):
    model, loader = run.prepare(Net(), DataLoader(samples(11), 11))

    def loss_fn(rows):
        return (model.blocks[3](F.pad(rows, (0, 3))) @ F.pad(rows, (0, 3)).T).logsumexp(1).mean()

    for step in loader if isinstance(run, Plain) else loader.steps(2):
        if isinstance(run, Plain):
            loss_fn(model(step[0])).backward()
        else:
            run.backward_coupled(step, lambda batch: model(batch[0]), loss_fn)
    return [p.grad for p in model.parameters()]


@pytest.mark.sampled
@layouts((3, SHARDED), (4, {"shard_parameters": 2}, slow))
@pytest.mark.parametrize(
    "train",
    [
        adapters_and_a_reference,
        two_losses_in_micro_batches,
        dropped_window,
        sparse_and_batch_norm,
        contrastive,
    ],
)
def test_loops(workers, options, train):
    check(workers, train, options)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_that_of_a_replicated_run(precision):
    def train(**options):
        with abreast.Run(precision=precision, **options) as run:
            model = Net().float()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(77), 11))
            for x, y in loader:
                run.backward(F.mse_loss(model(x.float()), y.float()))
                optimizer.step()
                optimizer.zero_grad()
            return whole(model), run.step

    assert_close(train(**SHARDED), train(), 2e-3)


@pytest.mark.sampled
@on(1, 3, 4)
def test_a_model_that_the_user_has_sharded():
    def make():
        model = Net()
        if not is_plain.pop():
            shape, names = ((2, 2), ("copies", "parts")) if size() == 4 else ((size(),), None)
            mesh = init_device_mesh(device().type, shape, mesh_dim_names=names)
            fully_shard(model.blocks[1], mesh=mesh)
            fully_shard(model, mesh=mesh, ignored_params={model.scale})
        return model

    is_plain = [False, True]
    same_as_plain(functools.partial(loop, make=make, cut={"micro_batch_size": 2}), {})


def hold_parts(options):
    with abreast.Run(**options) as run:
        model = run.prepare(Net())
        weight = model.blocks[1].up.weight
        assert isinstance(weight, DTensor) and weight.to_local().numel() <= 2 * 5
        assert run.transport == "shared memory" or device().type != "cpu" or run.transport == "strict"
        x = samples(4)[:][0].to(run.device)
        with run.gathered(model):
            assert all(type(p) is nn.Parameter for p in model.parameters())
            assert model.blocks[2].norm.weight is model.blocks[0].norm.weight
            nn.init.normal_(
                model.blocks[1].up.weight, generator=torch.Generator(run.device).manual_seed(rank())
            )
            twin = copy.deepcopy(model)
            expected = twin(x) if run.is_main else None
            with pytest.raises(abreast.AbreastError, match="would be lost"):
                model(x).sum().backward()
        result = model(x)
        assert isinstance(model.head.weight, DTensor)
        if run.is_main:
            assert_close(result, expected)
        with run.gathered(model):
            first = torch.empty(6, 5, device=run.device).normal_(
                generator=torch.Generator(run.device).manual_seed(0)
            )
            assert_close(model.blocks[1].up.weight.detach(), first)


@pytest.mark.sampled
@layouts((3, SHARDED), (4, SPLIT | SHARDED))
def test_workers_hold_parts_and_see_the_whole_when_gathered(workers, options):
    call(workers, hold_parts, options)


@on(3)
def test_a_norm_read_by_hand_is_the_whole_gradient_s():
    def train(run):
        model, loader = run.prepare(Net(), DataLoader(samples(11), 11))
        for batch in loader:
            run.backward(mse(model, batch))
        return torch.tensor([model.head.weight.grad.norm().item(), float(model.head.weight.sum())])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        same_as_plain(train, SHARDED)
