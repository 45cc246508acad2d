"""The protocol for accelerators, under NCCL's rules. `make test-strict` runs other files under them too."""

import contextlib
import copy
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from abreast.data import turn
from abreast.errors import MismatchError
from abreast.parallel.replicated import bucket_list
from tests.oracles.plain import (
    Branching,
    assert_close,
    cli,
    gradients,
    mlp,
    mse,
    rank,
    same_as_plain,
    samples,
    size,
)
from tests.support import strict
from tests.support.pool import Pool, on


@contextlib.contextmanager
def small_buckets():
    """One for each parameter, and a host that blocks at every launch, or at none, or at some."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bucket_list, "_DEVICE_CAP_MB", 1e-5)
        patch.setattr(strict.device, "blocking", [1, 0.3, 0][rank()])
        yield


def train_branching(run, norm):
    model = Branching(norm)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(38), 6))  # it ends with 2
    for _ in range(2):
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.sampled
@on(3, backend="strict")
@pytest.mark.parametrize(
    ("norm", "shard"),
    [
        (False, False),
        (True, True),
        *(pytest.param(norm, not norm, marks=pytest.mark.slow) for norm in (False, True)),
    ],
)
def test_fillers_and_layers_that_some_workers_skip(norm, shard):
    with small_buckets():
        same_as_plain(lambda run: train_branching(run, norm), shard_optimizer=shard)


@on(3, backend="strict")
@pytest.mark.parametrize("compression", [None, "int8"])
def test_the_first_step_after_a_resume_has_a_filler(compression, tmp_path):
    def train(resume):
        with abreast.Run(compression=compression) as run:
            model = mlp()
            model, loader = run.prepare(model, DataLoader(samples(14), 6))
            if resume:
                run.load(tmp_path)
            for batch in loader:
                model.zero_grad()
                run.backward(mse(model, batch))
                if not resume and loader.num_real == 2:
                    run.save(tmp_path)
            return gradients(model)

    with small_buckets():
        assert_close(train(resume=False), train(resume=True), 0)


@on(2, backend="strict")
def test_buckets_leave_during_backward_and_unused_ones_stay():
    def launches(model):
        start, during = len(strict.device.descriptions), []
        x = torch.ones(2, 5, requires_grad=True)
        x.register_hook(lambda _: during.append(len(strict.device.descriptions) - start))
        run.backward(model(x).sum())
        return during[0], len(strict.device.descriptions) - start

    with small_buckets(), abreast.Run() as run:
        first, second = run.prepare(mlp(), mlp())
        early, total = [launches(first) for _ in range(3)][-1]
        assert early >= 4 and total == 7  # the last is for the loss's value
        assert [launches(model)[1] for model in [second, first] * 4][2:] == [7] * 6


@on(2, backend="strict")
def test_two_models_with_ddps_semantics_keep_one_order():
    """They begin to share passes when each has a schedule already, and the first to open ends last."""

    def backward(first, second, x, shared):
        if not shared:
            first(x).mean().backward()
            return second(x).mean().backward()
        other = second(x)
        (checkpoint(first, x.clone().requires_grad_() * 1, use_reentrant=True) * other).mean().backward()

    with small_buckets():
        plain = [Branching(), Branching()]
        wrapped = [abreast.DataParallel(copy.deepcopy(model)) for model in plain]
        for step in range(5):
            rows = torch.zeros(2, 1, 5)
            rows[step % 2, 0, 0] = 2
            backward(*plain, rows.flatten(0, 1), shared=step > 1)
            backward(*wrapped, rows[rank()], shared=step > 1)
        assert_close([gradients(model.module) for model in wrapped], list(map(gradients, plain)))


def batch_norms_that_differ(train):
    with abreast.Run() as run:
        model = run.prepare(nn.ModuleDict({name: nn.BatchNorm1d(5) for name in ("left", "right")}))
        with pytest.raises(MismatchError) as caught, torch.set_grad_enabled(train):
            run.backward(model["left" if run.is_main else "right"](torch.randn(4, 5)).sum())
        assert all(parameter.grad is None for parameter in model.parameters())
    return str(caught.value)


@on(2, backend="strict")
@pytest.mark.parametrize("train", [True, False])
def test_different_batch_norm_layers_are_loud(train):
    message = batch_norms_that_differ(train)
    assert "BatchNorm (left)" in message and "BatchNorm (right)" in message


@on(2, backend="strict")
def test_a_sharded_optimizer_moves_only_its_share(tmp_path):
    def start(run):
        model = mlp(64)
        return run.prepare(model, torch.optim.Adam(model.parameters()))

    with abreast.Run(shard_optimizer=True) as run, pytest.MonkeyPatch.context() as patch:
        patch.setattr(abreast.optim.sharded_step, "_FLAT_BYTES", 20_000)
        model, optimizer = start(run)
        run.backward(model(torch.ones(1, 5)).sum())
        optimizer.step()
        run.save(tmp_path)
    with abreast.Run(shard_optimizer=True) as run:
        model, optimizer = start(run)
        loaded = []  # what torch is about to move to the device
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: loaded.extend(saved["state"].values()))
        run.load(tmp_path)
        whole = sum(parameter.numel() for parameter in model.parameters())
        assert 0 < sum(state["exp_avg"].numel() for state in loaded) < 0.55 * whole


@on(2, backend="strict")
def test_batches_are_copied_ahead_of_their_turn():
    started = []

    class Recorded(turn.DeviceCopy):
        def __init__(self, data, device):
            super().__init__(data, device)
            started.append(int(data[0]))

    with abreast.Run() as run, pytest.MonkeyPatch.context() as patch:
        patch.setattr(turn, "DeviceCopy", Recorded)
        loader = run.prepare(DataLoader(range(12), 4, num_workers=1))
        seen = [(int(batch), list(started)) for step in loader.steps(1) for batch in step]
    own = [2 * rank() + offset for offset in (0, 1, 4, 5, 8, 9)]
    assert [batch for batch, _ in seen] == own == sorted(started)
    assert all(following in copied for following, (_, copied) in zip(own[1:], seen, strict=False))


def break_a_rule(rule):
    groups, tensor = [dist.new_group() for _ in range(2)], torch.ones(2)
    strict.device.blocking = 0
    if rule == "order":
        groups[rank()].allreduce([tensor]).wait()
    work = groups[0].allreduce([tensor])
    assert tensor.isnan().all()
    if rule == "wait":
        groups[1].allreduce([tensor])
    work.wait()
    return tensor.tolist() == [size()] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "message"), [("order", "where worker . launched"), ("wait", "before a wait")]
)
def test_the_backend_holds_workers_to_its_rules(rule, message):
    pool = Pool(2, "strict")
    try:
        assert pool.call(break_a_rule, (None,)) == [True, True]
        with pytest.raises(pytest.fail.Exception, match=message):
            pool.call(break_a_rule, (rule,))
    finally:
        pool.close()


JOB = """
import sys, time
import torch, abreast
from tests.support import strict

strict.install()
fault = sys.argv[1]
with abreast.Run(timeout=4 if fault == "stall" else 600, sequence_parallel=1 + (fault == "exit")) as run:
    strict.device.blocking = 1
    model = run.prepare(torch.nn.Linear(2, 2))
    for step in range(5):
        if (step, run.rank) == (3, 1):
            print("FAULT", time.time(), flush=True)
            if fault == "stall":
                time.sleep(100)  # the line that stalls
            if fault == "exit":
                sys.exit(1)
            if fault == "raise":
                raise KeyError("planted")
            if fault == "call":
                run.barrier()
        run.backward(model(torch.ones(1, 2)).sum(), weight=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers", "expected"),
    [
        ("stall", 3, r"for worker 1 \(worker 0 is in backward[^\0]*the line that stalls"),
        ("call", 3, r"worker 0 is in backward at \S+; worker 1 is in barrier at \S+job.py"),
        ("exit", 2, "worker 1"),
        ("raise", 2, "planted"),
        ("none", 2, ""),
    ],
)
def test_a_job_whose_hosts_are_blocked_on_their_devices_ends_and_says_why(fault, workers, expected, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    result = cli("launch", "-n", workers, tmp_path / "job.py", fault)
    assert (result.returncode == 0) == (fault == "none") and re.search(expected, result.stderr), result.stderr
    assert not re.search("worker [02] is stalled", result.stderr)
    assert time.time() - float(re.search(r"FAULT (\S+)", result.stdout)[1]) < 40
