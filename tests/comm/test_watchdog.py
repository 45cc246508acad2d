import gc
import linecache
import logging
import os
import re
import signal
import threading
import time
import traceback
import types
import weakref

import pytest
import torch

import abreast
from abreast.comm import Call, Op, WorkerGroup, watchdog
from abreast.comm.status import location_of
from abreast.comm.watch import Watch
from abreast.errors import MismatchError, StallError
from tests.oracles.plain import everyone, mlp, mse, shuffled
from tests.support.pool import every_transport, on


def dawdle(until):
    while not until.exists():
        time.sleep(0.05)


@on(3)
def test_the_stalled_worker_is_named_with_its_stack(transport, tmp_path):
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("abreast").addHandler(handler)
    gc.collect()  # ending an earlier test's loader workers would be a stall too
    with abreast.Run(transport=transport, timeout=6) as run:
        model, loader = run.prepare(mlp(), shuffled())
        with pytest.raises(StallError) as caught:
            for turn, batch in enumerate(loader):
                if (turn, run.rank) == (2, 1):
                    dawdle(until=tmp_path / "2")
                run.backward(mse(model, batch))
        (tmp_path / str(run.rank)).touch()
        everyone(None)
    logging.getLogger("abreast").removeHandler(handler)
    assert caught.value.stalled == [1] and "in dawdle" in str(caught.value), caught.value
    if run.is_main:
        assert re.search(r"for worker 1 \(worker 0 is in backward at .*test_watchdog.py:\d+\)", warnings[0])


@on(3)
@pytest.mark.parametrize("collective", ["barrier", "all_reduce"])
def test_a_call_on_one_worker_while_the_others_wait_in_torch_is_named_soon(tmp_path, collective):
    arguments = [torch.ones(1)] * (collective == "all_reduce")
    group = torch.distributed.new_group([0, 1, 2]) if arguments else None
    with abreast.Run(device="cpu") as run:
        if run.is_main:
            with pytest.raises(
                MismatchError, match=f"torch.distributed.{collective} .*All workers must call save"
            ):
                run.save(tmp_path)
        getattr(torch.distributed, collective)(*arguments, group=group)


@on(3)
def test_worker_that_waits_in_recv_for_a_slow_one_is_waited_for():
    with abreast.Run(device="cpu") as run:
        time.sleep(2 * (run.rank == 2))
        received = [torch.distributed.recv(torch.zeros(1), other) for other in (1, 2) if run.is_main]
        if not run.is_main:
            torch.distributed.send(torch.ones(1), 0)
        run.barrier()
    assert received == ([1, 2] if run.is_main else [])


@on(3)
def test_workers_in_a_collective_of_their_own_group_are_waited_for(tmp_path):
    pair = torch.distributed.new_group([1, 2])
    with abreast.Run(device="cpu") as run:
        if run.rank == 2:
            time.sleep(2)
        if run.rank:
            torch.distributed.barrier(pair)
        assert run.save(tmp_path).exists()


@on(2)
def test_an_error_that_makes_a_worker_leave_out_a_call_is_given_as_the_cause():
    workers = WorkerGroup(torch.distributed.group.WORLD, torch.device("cpu"))
    with pytest.raises(abreast.AbreastError, match=r"worker 0 failed in save: OSError: no room"):
        with workers.fail_together(Call(Op.SAVE)):
            if workers.rank == 0:
                raise OSError("no room")
            workers.barrier(Call(Op.BARRIER))
    everyone(None)
    workers.close()


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize("other", ["backward", "mean", "step"])
@every_transport
def test_different_calls_are_named_with_their_lines(transport, other):
    with abreast.Run(transport=transport, timeout=20, shard_optimizer=True) as run:
        model = mlp()
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        x = torch.ones(1, 5, device=run.device)
        for _ in range(2):
            run.backward(model(x).sum())
        with pytest.raises(MismatchError) as caught:
            if run.is_main:
                run.gather(x)
            else:
                {"backward": lambda: run.backward(model(x).sum()), "mean": lambda: run.mean(x)}.get(
                    other, optimizer.step
                )()
        everyone(None)
    place = r" at \S*test_watchdog.py:(\d+)"
    lines = re.search(rf"worker 0 is in gather{place}; worker 1 is in \S*{other}.*{place}", str(caught.value))
    assert int(lines[1]) < int(lines[2])


@on(2)
def test_main_first_outlasts_the_timeout(transport, tmp_path):
    with abreast.Run(transport=transport, timeout=1.5) as run:
        with run.main_first():
            if run.is_main:
                time.sleep(3)
                (tmp_path / "data").write_text("ready")
            assert (tmp_path / "data").read_text() == "ready"
        with pytest.raises(KeyError, match="no data"), run.main_first():
            assert run.is_main
            raise KeyError("no data")


@on(1, 3)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@every_transport
def test_should_stop_turns_true_at_one_update(transport, number):
    with abreast.Run(transport=transport) as run:
        model, loader = run.prepare(mlp(), shuffled())
        seen = []
        for turn, batch in enumerate(loader):
            seen.append(run.should_stop)
            if (turn, run.rank) == (2, run.world_size - 1):
                os.kill(os.getpid(), number)
            run.backward(mse(model, batch))
    assert seen == [False, False, False, True, True] and signal.getsignal(number) == signal.SIG_DFL


def test_reading_a_stack_keeps_no_variable_alive(monkeypatch):
    reading, done = threading.Event(), threading.Event()
    reader = threading.Thread(target=location_of, args=(threading.get_ident(),))

    def read_slowly(*_):
        reading.set()
        done.wait(10)
        return ""

    def be_watched():
        variable = set()
        reader.start()
        reading.wait(10)
        return weakref.ref(variable)

    monkeypatch.setattr(linecache, "getline", read_slowly)
    survivor = be_watched()()
    done.set()
    reader.join()
    assert survivor is None


def test_no_destructor_runs_while_another_threads_frames_are_walked(monkeypatch):
    """One that let that thread run on would crash Python 3.11."""
    walk, collecting = traceback.walk_stack, []

    def watched(frame):
        for step in walk(frame):
            collecting.append(gc.isenabled())
            yield step

    monkeypatch.setattr(traceback, "walk_stack", watched)
    assert __file__ in location_of(threading.get_ident()).line
    assert set(collecting) == {False}
    assert gc.isenabled()


class CountingStore:
    def __init__(self, store):
        self.store, self.statuses_read = store, 0

    def multi_get(self, keys):
        self.statuses_read += len(keys)
        return self.store.multi_get(keys)

    def __getattr__(self, name):
        return getattr(self.store, name)


def watchdogs_in_one_process(size, stalled, store, monkeypatch):
    """Their connections. All workers but the stalled ones have waited for a second."""
    connections = []
    monkeypatch.setattr(watchdog._torch, "connect_to_store", lambda _: store)  # noqa: SLF001
    for rank in range(size):
        monkeypatch.setattr(watchdog, "dist", types.SimpleNamespace(group=types.SimpleNamespace(WORLD=store)))
        watchdog.dist.get_rank = lambda: rank  # noqa: B023
        connections.append(watchdog._Connection())  # noqa: SLF001
        connections[-1].watches.append(watch := Watch("job", rank, range(size), 600))
        watch._host_waits_since = None if rank in stalled else time.monotonic() - 1  # noqa: SLF001
    return connections


def test_a_worker_that_has_given_up_is_not_blamed_before_its_verdict_arrives(monkeypatch):
    first, stalled, last = watchdogs_in_one_process(3, {1}, torch.distributed.HashStore(), monkeypatch)
    first.watches[0].fail(StallError("waited for worker 1", [1]))
    first.watches[0]._host_waits_since = None  # noqa: SLF001
    for connection in (first, stalled):
        connection._answer(connection.watches)  # noqa: SLF001
    last.tick()
    assert last.watches[0].defers
    assert last.watches[0]._describe_stall(600, final=True).stalled == [1]  # noqa: SLF001


def test_a_worker_that_ends_at_once_still_leaves_its_verdict(monkeypatch):
    first, _, last = watchdogs_in_one_process(3, {1}, torch.distributed.HashStore(), monkeypatch)
    ending = watchdog.Watchdog()
    ending._connection = first  # noqa: SLF001
    first.watches[0].fail(StallError("waited for worker 1", [1]))
    ending._stop()  # noqa: SLF001
    last.tick()
    with pytest.raises(StallError, match="waited for worker 1"):
        last.watches[0].check()


def test_a_failed_run_of_another_thread_does_not_hide_the_stack(monkeypatch):
    first, stalled = watchdogs_in_one_process(2, {1}, torch.distributed.HashStore(), monkeypatch)
    failed = Watch("earlier job", 1, range(2), 600)
    failed.thread = 0
    failed.fail(StallError("waited for worker 0", [0]))
    stalled._answer([failed, *stalled.watches])  # noqa: SLF001
    first.tick()
    error = first.watches[0]._describe_stall(600, final=True)  # noqa: SLF001
    assert f"worker 1 is stalled at {__file__}" in str(error)


@pytest.mark.parametrize("stalled", [{0}, {63}, set(range(0, 64, 2)), set(range(63))], ids=len)
def test_the_watchdogs_read_statuses_in_proportion_to_the_workers(stalled, monkeypatch):
    store = CountingStore(torch.distributed.HashStore())
    connections = watchdogs_in_one_process(64, stalled, store, monkeypatch)
    for _ in range(2):
        store.statuses_read = 0
        for connection in connections:
            connection._asked_at = 0  # noqa: SLF001
            connection.tick()
    assert 64 <= store.statuses_read <= 2 * 64
    speakers = [
        rank for rank, own in enumerate(connections) if not (rank in stalled or own.watches[0].defers)
    ]
    assert speakers == [min(set(range(64)) - stalled)]
