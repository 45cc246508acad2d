"""Runs that are closed leave nothing behind, and runs that are dropped do no harm."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast.comm import WorkerGroup
from abreast.compat import Accelerator
from tests.oracles.plain import assert_close, mlp, mse, rank, shuffled, snapshot
from tests.support.pool import on


def drop_many(count):
    """Worker 1 lags, so that the watchdogs read stacks, while the collector runs all the time."""
    threads, descriptors, thresholds = (
        threading.active_count(),
        psutil.Process().num_fds(),
        gc.get_threshold(),
    )
    busy = subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"])
    gc.set_threshold(50, 2, 2)
    try:
        for number in range(count):
            if number % 2:
                owner = abreast.Run(transport="torch" if number % 4 == 1 else "auto", timeout=60)
            else:
                owner = Accelerator()
            model = owner.prepare(mlp())
            if rank() == 1 and number % 10 == 0:
                time.sleep(0.8)
            owner.backward(model(torch.ones(1, 5, device=owner.device)).sum())
            assert threading.active_count() == threads
    finally:
        gc.set_threshold(*thresholds)
        busy.kill()
        busy.wait()
    del owner, model
    gc.collect()
    abreast.Run().close()
    assert psutil.Process().num_fds() < descriptors + 20


@pytest.mark.slow
@on(3)
@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_dropped_runs_neither_hang_nor_add_threads(count):
    drop_many(count)


@on(2)
def test_the_collector_never_frees_a_process_group():
    def native_threads():
        return psutil.Process().num_threads()

    gc.collect()
    abreast.Run().close()
    before = native_threads()
    run = abreast.Run(transport="torch")
    run.barrier()
    during = native_threads()
    del run
    gc.collect()
    assert native_threads() == during > before
    abreast.Run().close()
    assert native_threads() == before


@on(2)
@pytest.mark.parametrize("scheduler_comes", ["never", "before", "after"])
def test_close_undoes_every_patch(scheduler_comes):
    def attributes():
        found = [set(vars(module)) for module in model.modules()]
        kinds = ("_backward_hooks", "_post_accumulate_grad_hooks")
        hooks = [getattr(parameter, kind) or None for parameter in model.parameters() for kind in kinds]
        return found, hooks, signal.getsignal(signal.SIGTERM)

    model = nn.Sequential(mlp(), nn.BatchNorm1d(2)).float()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = attributes()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_comes == "before" else None
    with abreast.Run(precision="bf16") as run:
        run.prepare(model, optimizer)
        assert not run.should_stop and attributes() != before
        if scheduler_comes == "after":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert attributes() == before and "zero_grad" not in vars(optimizer)
    assert not hasattr(optimizer.step, "abreast") and ("step" in vars(optimizer)) == (scheduler is not None)

    model(torch.randn(4, 5, device=run.device).float()).square().sum().backward()
    expected = model[0][0].bias - 0.1 * model[0][0].bias.grad
    with warnings.catch_warnings(action="error"):
        optimizer.step()
        if scheduler:
            scheduler.step()
    assert_close(model[0][0].bias, expected, 1e-6)


@on(2)
def test_a_sharded_optimizer_refuses_to_go_on_with_half_its_state():
    with abreast.Run(shard_optimizer=True) as run:
        model = mlp()
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), shuffled())
        run.backward(mse(model, next(iter(loader))))
        optimizer.step()
    weights = snapshot(model)
    with pytest.raises(abreast.AbreastError, match="only a part of its state"):
        optimizer.step()
    assert_close(snapshot(model), weights, 0)
    optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    optimizer.step()
    assert len(optimizer.state_dict()["state"]) == 6


@on(2)
def test_a_transformers_model_gets_its_attention_back_from_the_last_run():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=9, attn_implementation="eager", **sizes))
    first, second = abreast.Run(sequence_parallel=2), abreast.Run(sequence_parallel=2)
    for run in (first, second):
        run.prepare(model)
    for run, expected in [(first, "abreast"), (second, "eager")]:
        run.close()
        assert model.config._attn_implementation == expected  # noqa: SLF001
    assert not any(module._forward_pre_hooks for module in model.modules())  # noqa: SLF001


@on(2)
def test_a_dropped_data_parallel_is_freed_without_the_collector():
    # With no group open, the watchdog would close its connection at some moment between the two counts.
    _kept = abreast.DataParallel(mlp())
    gc.collect()
    descriptors = psutil.Process().num_fds()
    gc.disable()
    try:
        for _ in range(3):
            abreast.DataParallel(mlp())(torch.ones(1, 5)).sum().backward()
        assert psutil.Process().num_fds() <= descriptors
    finally:
        gc.enable()


@on(2)
def test_a_forked_child_leaves_retired_groups_alone():
    abreast.DataParallel(mlp(), transport="torch")
    gc.collect()
    child = multiprocessing.Process(target=lambda: WorkerGroup(None, torch.device("cpu")).close())
    child.start()
    child.join(20)
    assert child.exitcode == 0


def without_a_launcher(script, timeout):
    """The exit codes of two workers, of which the first hosts the store, as under srun."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    common = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    workers = [subprocess.Popen([sys.executable, "-c", script], env=common | {"RANK": rank}) for rank in "01"]
    try:
        return [worker.wait(timeout) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_the_process_group_can_be_made_again_after_a_model_was_dropped():
    script = """
import time, torch, torch.distributed as dist, abreast
for transport in ("torch", "auto", "torch"):
    dist.init_process_group("gloo")
    abreast.DataParallel(torch.nn.Linear(1, 1), transport=transport)(torch.ones(1)).backward()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(1)
"""
    assert without_a_launcher(script, 60) == [0, 0]


@pytest.mark.slow
def test_a_stalled_worker_ends_itself_after_the_stores_host_has():
    script = """
import time, abreast
run = abreast.Run(device="cpu", timeout=2)
try:
    time.sleep(600 * run.rank)
    run.barrier()
finally:
    time.sleep(1)
"""
    assert without_a_launcher(script, 70) == [1, 1]
