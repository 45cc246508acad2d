"""Workers that stay alive from test to test, and the decorator that runs a test on them."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import random
import tempfile
import threading
import time
import traceback
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests import simdev
from tests.simdev import faults, library
from tests.support import strict

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "abreast", "pytest", "transformers.trainer"]
)
_pools = {}
TIME_LIMIT = 120
default_backend = None  # that of the device, unless pytest got --backend


every_transport = pytest.mark.parametrize("transport", ["auto", "torch"])


def on(*sizes, backend=None):
    """Run the test's body on every worker of a pool of each of these sizes, in float64."""

    def decorate(body):
        @pytest.mark.parametrize("num_workers", sizes)
        @functools.wraps(body)
        def test(num_workers, **arguments):
            call(num_workers, _run_body, body.__module__, body.__name__, arguments, backend=backend)

        extra = inspect.Parameter("num_workers", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([extra, *inspect.signature(body).parameters.values()])
        return test

    return decorate


def call(size, function, *args, backend=None):
    """The results of `function(*args)` on a pool, by rank."""
    key = (size, backend or default_backend)
    if key not in _pools:
        _pools[key] = Pool(*key)
    try:
        return _pools[key].call(function, args)
    except BaseException:
        _pools.pop(key).close()
        raise


def call_once(size, function, *args, backend=None):
    """Do as `Pool.outcomes` does, on new workers."""
    with contextlib.closing(Pool(size, backend or default_backend)) as pool:
        return pool.outcomes(function, *args)


def close_all():
    while _pools:
        _pools.popitem()[1].close()


class Pool:
    def __init__(self, size, backend=None):
        from abreast.launcher.agent import LoopbackRendezvous

        if backend in simdev.BACKENDS:
            if torch.accelerator.is_available():
                pytest.skip("the test device does not go beside a real one")
            if library.COMPILER is None:
                pytest.skip("the test device needs a C++ compiler")
            library.build()
        self._store = LoopbackRendezvous(0).next_rendezvous().store
        self._pipes, self._processes = [], []
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(size):
            ours, theirs = _context.Pipe()
            args = (Path(self._folder.name, str(rank)), rank, size, self._store.port, theirs, backend)
            process = _context.Process(target=_serve_and_record, args=args)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(self, function, args):
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        results, deadline = {}, time.monotonic() + TIME_LIMIT
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"only the workers {sorted(results)} finished in time"
            rank = self._pipes.index(ready[0])
            try:
                failure, results[rank] = cloudpickle.loads(ready[0].recv_bytes())
            except EOFError:
                failure = self._last_words(rank)
            if failure:
                pytest.fail(f"on worker {rank}:\n{failure}", pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def outcomes(self, function, *args):
        """Call a function in which workers may die, and return how each has failed, if it has."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        found = []
        for rank, pipe in enumerate(self._pipes):
            assert pipe.poll(TIME_LIMIT), f"worker {rank} has not finished in time"
            try:
                found.append(cloudpickle.loads(pipe.recv_bytes())[0])
            except EOFError:
                found.append("it died")
        return found

    def _last_words(self, rank):
        self._processes[rank].join(10)
        words = Path(self._folder.name, str(rank)).read_text()
        return f"the process ended with code {self._processes[rank].exitcode}\n{words}"

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve_and_record(path, *args):
    """A worker's output goes to whichever test started the fork server, so its end is written down."""
    with open(path, "w") as last_words:
        faulthandler.enable(last_words)
        try:
            _serve(*args)
        except BaseException:
            traceback.print_exc(file=last_words)
            raise


def _serve(rank, size, port, pipe, backend):
    from abreast.launcher.world import join_world

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if backend in simdev.BACKENDS:
        os.environ.pop("ABREAST_DEVICE", None)
        simdev.install(backend)
    if torch.accelerator.device_count() < size and "ABREAST_DEVICE" not in os.environ:
        os.environ.update(_too_few_devices(rank))
    if backend == "strict":
        os.environ["ABREAST_DEVICE"] = "cpu"
        strict.install(seed=int(os.environ.get("STRICT_SEED", 0)))
    torch.set_num_threads(1)
    # Loader workers that are our own children start at once, and notice when we are killed.
    multiprocessing.set_start_method("fork", force=True)
    join_world(None, TIME_LIMIT)
    gc.freeze()  # the imported modules would slow every collection down
    thread_failures = []
    threading.excepthook = lambda failure: thread_failures.append(failure.exc_value)
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        random.seed(1)
        np.random.seed(1)
        try:
            with faults.checked() if backend in simdev.BACKENDS else contextlib.nullcontext():
                reply = cloudpickle.dumps((None, _on_the_host(function(*args))))
            if strict.device is not None:
                strict.device.check_idle()
            if thread_failures:
                raise AssertionError("another thread has died") from thread_failures[0]
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _on_the_host(result):
    return (
        tree_map_only(torch.Tensor, torch.Tensor.cpu, result) if torch.accelerator.is_available() else result
    )


def _too_few_devices(rank):
    """Workers share CUDA devices, which NCCL allows if it takes them for different hosts, or use the CPU."""
    if not torch.cuda.is_available():
        return {"ABREAST_DEVICE": "cpu"}
    device = f"cuda:{rank % torch.cuda.device_count()}"
    return {"ABREAST_DEVICE": device, "NCCL_HOSTID": f"worker{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
