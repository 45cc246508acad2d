"""`save(wait=False)`, in processes that live on. The end of a script is in test_saving_at_exit.py."""

import contextlib
import gc
import io
import mmap
import os
import resource
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import abreast
from abreast.checkpoint.format import tensor_files
from abreast.comm import live_store
from tests.oracles.layouts import whole
from tests.oracles.plain import Plain, assert_close, everyone, mlp, rank, shuffled, snapshot
from tests.support.pool import on
from tests.support.saving import cases, contents, listing, prepared, step, update, writes_held

LAYOUTS = {
    "plain": dict,
    "optimizer": lambda: {"shard_optimizer": True},
    "parameters": lambda: {"shard_parameters": True},
    "powersgd": lambda: {"compression": abreast.PowerSGD(1, start_step=0)},
    "int8": lambda: {"compression": "int8"},
}


def train(run, after_update=lambda: None, resume=None):
    """Every update changes, in place, all that a checkpoint holds. `large` is not kept for each worker."""
    model = mlp(70, seed=int(bool(resume)))
    model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), shuffled(25))
    small = {"count": torch.zeros((), device=run.device), "seen": [], "array": np.zeros(2)}
    large = {"sum": torch.zeros(140_000, device=run.device)}
    if not isinstance(run, Plain):
        run.register(small=small, large=large)
    if resume:
        run.load(resume)
    for _ in range(getattr(loader, "epoch", 0), 2):
        for batch in loader:
            step(run, model, optimizer, batch)
            small["count"] += 1
            small["seen"].append(len(small["seen"]))
            small["array"] += 1
            large["sum"] += 1
            after_update()
    return whole([model, small, large])


@on(3)
@cases("layout", quick=["parameters"], slow=["plain", "optimizer", "powersgd", "int8"])
def test_checkpoint_holds_the_moment_of_the_call_while_training_goes_on(tmp_path, layout):
    paths = []

    def save_twice():
        if run.step == 2:
            paths.append(run.save(tmp_path / "blocking"))
            holding.enter_context(writes_held())
            paths.append(run.save(tmp_path / "background", wait=False))

    with abreast.Run(timeout=60, **LAYOUTS[layout]()) as run, contextlib.ExitStack() as holding:
        unbroken = train(run, save_twice)
        assert run.step == 6 and not any(everyone(paths[1].exists()))
    blocking, background = (contents(path) | {"manifest.json": None} for path in paths)
    assert background == blocking
    with abreast.Run(timeout=60, **LAYOUTS[layout]()) as run:
        rounding = 1e-12 if layout == "powersgd" else 0  # its residuals are saved as their sum
        assert_close(train(run, resume=tmp_path / "background"), unbroken, rounding)
    if "compression" not in LAYOUTS[layout]():
        assert_close(unbroken, train(Plain()))


@pytest.mark.slow
@on(3)
def test_each_save_waits_for_the_one_before_and_prunes(tmp_path):
    run, *objects = prepared(shard_parameters=True)
    growing, saved = {}, []
    with run:
        run.register(growing=growing)
        for length in (1, 200_000, 3):
            update(run, *objects)
            growing["ones"] = torch.ones(length)
            saved.append((run.save(tmp_path, wait=False), whole(objects[:2]), length))
        run.load(tmp_path)
        assert listing(tmp_path) == [path for path, *_ in saved[1:]]
        for path, state, length in saved[1:]:
            run.load(path)
            assert_close([whole(objects[:2]), growing["ones"]], [state, torch.ones(length)], 0)


def test_tensors_of_every_form_are_copied(tmp_path):
    grid = torch.arange(24.0).view(4, 6)
    forms = {
        "grid": grid,
        "same": grid,
        "turned": grid.t(),
        "column": grid[:, 0],
        "repeated": grid[0, :1].expand(3),
        "empty": torch.ones(0, 3),
        "flag": torch.tensor(True),
        "short": torch.ones(3, dtype=torch.bfloat16),
        "complex": torch.tensor([1 + 2j]).conj(),
        **{f"large {number}": torch.arange(300_000.0) + number for number in range(6)},
    }
    originals, expected = dict(forms), {name: tensor.clone() for name, tensor in forms.items()}
    with abreast.Run(device="cpu") as run:
        run.register(forms=forms)
        with torch.inference_mode():  # the memory that this save takes must serve the next, too
            run.save(tmp_path, wait=False)
        run.load(tmp_path)
        assert_close(forms, expected, 0)
        forms.update(originals)
        with writes_held():
            run.save(tmp_path, wait=False)
            for tensor in (grid, *(forms[f"large {number}"] for number in range(6))):
                tensor.zero_()
        run.load(tmp_path)
    assert_close(forms, expected, 0)


class Wrapped(torch.Tensor):
    """It has no memory of its own, like the state of a quantized optimizer."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)  # noqa: SLF001

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        result = function(*(a.inner if isinstance(a, cls) else a for a in arguments), **options or {})
        return cls(result) if function is torch.ops.aten.detach.default else result


def test_tensors_that_wrap_their_data_are_not_taken_for_tied(tmp_path):
    with abreast.Run(device="cpu") as run:
        model = torch.nn.Linear(2, 2)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        optimizer.state[model.bias] = {"a": Wrapped(torch.ones(2)), "b": Wrapped(torch.zeros(2))}
        run.save(tmp_path, wait=False)
        run.load(tmp_path)
    assert [each.tolist() for each in optimizer.state[model.bias].values()] == [[1, 1], [0, 0]]


@contextlib.contextmanager
def full_disk_on(worker):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if rank() == worker else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@on(3)
@cases("layout", quick=["parameters"], slow=["plain", "optimizer", "powersgd", "int8"])
def test_full_disk_on_any_worker_is_raised_on_all_at_the_next_call(tmp_path, layout):
    run, model = abreast.Run(timeout=60, **LAYOUTS[layout]()), mlp(70)
    objects = run.prepare(model, torch.optim.Adam(model.parameters()), shuffled())
    update(run, *objects)
    for number, next_call in enumerate([run.save, run.load, lambda _: run.close()]):
        path = run.save(tmp_path, keep=1)
        before = contents(path)
        writers = sorted({0, *(int(file.stem[-5:]) for file in path.glob("part-*"))})
        assert len(writers) > 1 or layout == "plain"
        update(run, *objects)
        with full_disk_on(writers[number % len(writers)]), contextlib.redirect_stderr(io.StringIO()) as said:
            run.save(tmp_path, keep=1, wait=False)
            update(run, *objects)
            with pytest.raises(OSError, match=r"earlier ones are untouched\. Free some space"):
                next_call(tmp_path)
        assert said.getvalue().count("a save in the background has failed") == 1
        assert listing(tmp_path) == [path] and contents(path) == before


@on(3)
def test_workers_that_disagree_on_waiting_are_an_error(tmp_path):
    with prepared()[0] as run, pytest.raises(abreast.AbreastError, match="wait is True on worker 0"):
        run.save(tmp_path, wait=rank() == 0)


@pytest.mark.slow
@on(3)
def test_changing_the_working_directory_does_not_move_the_write(tmp_path):
    run, *objects = prepared(shard_optimizer=True)
    (tmp_path / "elsewhere").mkdir(exist_ok=True)
    with contextlib.chdir(tmp_path), run:
        update(run, *objects)
        run.save("relative", keep=1)
        with writes_held():
            path = run.save("relative", keep=1, wait=False)
            os.chdir("elsewhere")
        assert run.load(tmp_path / "relative")
    assert listing(tmp_path / "relative") == [tmp_path / path] and not listing(tmp_path / "elsewhere")


@pytest.mark.slow
@on(3)
def test_loader_workers_that_are_forked_during_a_write_disturb_nothing(tmp_path):
    """They are forked with files half written and the folder locked, and outlive the write."""
    run, model, optimizer, loader = prepared(shard_optimizer=True)
    inside, gate, chunks = threading.Event(), threading.Event(), tensor_files._chunks_of  # noqa: SLF001

    def halting(tensor):
        for chunk in chunks(tensor):
            yield chunk
            inside.set()
            gate.wait()

    with run:
        update(run, model, optimizer, loader)
        weights = snapshot(model)
        forking = [
            run.prepare(shuffled(25, num_workers=1, persistent_workers=stay)) for stay in (False, True)
        ]
        with mock.patch.object(tensor_files, "_chunks_of", halting), contextlib.ExitStack() as stack:
            stack.callback(gate.set)
            first = run.save(tmp_path, wait=False)
            assert inside.wait(60)
            for batch in (batch for each in forking for batch in each):
                step(run, model, optimizer, batch)
        assert run.save(tmp_path).exists() and run.step == 7
        run.load(first)
    assert_close(snapshot(model), weights, 0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it needs Linux")
@on(1)
def test_forked_process_that_drops_the_run_keeps_its_own_memory(tmp_path):
    """If the copies' addresses were free in the child, it would use them, and then unmap them."""
    run = abreast.Run(device="cpu")
    run.prepare(nn.Linear(1000, 1000))
    run.save(tmp_path, wait=False)
    run.load(tmp_path)
    if not (child := os.fork()):
        try:
            own = [mmap.mmap(-1, 1 << 20) for _ in range(500)]
            del run
            gc.collect()
            os._exit(sum(memory[0] for memory in own))
        finally:
            os._exit(1)
    run.close()
    assert os.waitpid(child, 0)[1] == 0


@on(1)
def test_process_that_is_forked_during_a_write_does_not_wait_for_it_to_die(tmp_path):
    with abreast.Run(device="cpu") as run, writes_held():
        run.save(tmp_path, wait=False)
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


@on(1)
def test_interrupted_wait_is_taken_up_again(tmp_path):
    """A handler of the script's own raises while `load` waits for the write."""
    run, model, *_ = prepared()

    def leave(*_):
        raise SystemExit

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, leave))
        with writes_held():
            path = run.save(tmp_path, wait=False)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(SystemExit):
                run.load(tmp_path)
    run.close()
    assert_close(safetensors.torch.load_file(path / "model.safetensors"), snapshot(model), 0)


@pytest.mark.slow
@on(3)
def test_signals_are_left_as_they_were(tmp_path):
    for reads_should_stop in ("before", "after", "never"):
        with prepared()[0] as run:
            assert reads_should_stop != "before" or not run.should_stop
            run.save(tmp_path / reads_should_stop, wait=False)
            assert reads_should_stop != "after" or not run.should_stop
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, reads_should_stop


@pytest.mark.slow
@on(3)
def test_slow_disk_is_no_failure(tmp_path):
    run, *objects = prepared(shard_parameters=True, timeout=2)
    with mock.patch.object(live_store, "_SILENT_SECONDS", 2), run, contextlib.ExitStack() as holding:
        update(run, *objects)
        if rank() == 1:
            holding.enter_context(writes_held())
            threading.Timer(5, holding.pop_all().close).start()
        path = run.save(tmp_path, wait=False)
        assert run.save(tmp_path).exists() and path.exists()
