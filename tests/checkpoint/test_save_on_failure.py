"""After a failure, the workers that are left save the last whole update, and a restart continues it."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import random
import re
import signal
import threading
import time
from unittest import mock

import pytest
from torch.utils.data import DataLoader

import abreast
from abreast.checkpoint.storage import files
from tests.checkpoint import failing_loops as loops
from tests.oracles.plain import ROOT, assert_close, cli, mlp, rank, samples
from tests.support import s3
from tests.support.pool import call, call_once, on
from tests.support.saving import own_disk, prepared, update

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:the global batch has")
KINDS = [
    loops.usual,
    loops.averaging,
    loops.validating,
    loops.adversarial,
    loops.pretraining,
    loops.sharing,
    loops.accumulating,
]
JOB = ROOT / "tests/scripts/losing_workers.py"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def throw():
    raise ZeroDivisionError("the first failure")


def whole(loop, folder, **options):
    with abreast.Run(timeout=60, **options) as run:
        return loop(run, folder, lambda: None)


def failing(loop, folder, victims, update, ticks, fault=die, **options):
    """The victims fail at a given tick, counted from the moment that so many updates have been made."""

    def tick():
        if rank() in victims and run.step >= update and next(count) == ticks:
            (folder / f"failed-at-{run.step}").touch()
            fault()

    count = itertools.count()
    with abreast.Run(**{"timeout": 60} | options) as run:
        loop(run, folder, tick)


def steps_in(folder, pattern="checkpoint-*"):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob(pattern))]


def check_goes_on(loop, folder, workers=2):
    assert max(steps_in(folder, "failed-*")) - steps_in(folder)[-1] <= 1
    assert_close(call(workers, whole, loop, folder)[0], call(1, whole, loop, folder / "unbroken")[0])


def failure_points(loop):
    quick = {loops.usual: (0, 2), loops.averaging: (0,), loops.adversarial: (2,), loops.pretraining: (1,)}
    quick[loops.validating] = (2,)
    for ticks in range(10 if loop is loops.usual else 6):
        marks = () if ticks in quick.get(loop, ()) else slow
        yield pytest.param(loop, ticks, marks=marks, id=f"{loop.__name__}-{ticks}")


@pytest.mark.sampled
@pytest.mark.parametrize(("loop", "ticks"), [point for loop in KINDS for point in failure_points(loop)])
def test_a_worker_dies_anywhere(loop, ticks, tmp_path):
    outcomes = call_once(3, failing, loop, tmp_path, [ticks % 3], 5, ticks)
    assert outcomes[ticks % 3] == "it died" and len(steps_in(tmp_path)) == 1, outcomes
    check_goes_on(loop, tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize(("workers", "victims"), [(1, [0]), (2, [1]), pytest.param(3, [0, 1, 2], marks=slow)])
def test_workers_raise(workers, victims, tmp_path):
    outcomes = call_once(workers, failing, loops.usual, tmp_path, victims, 4, 1, throw)
    assert "ZeroDivisionError" in outcomes[victims[0]] and steps_in(tmp_path) == [4]
    check_goes_on(loops.usual, tmp_path)


def test_an_update_that_was_cut_short_is_not_saved(tmp_path):
    call_once(1, failing, loops.usual, tmp_path, [0], 4, 0, throw)  # before its scheduler's step
    assert not steps_in(tmp_path)


@slow
@pytest.mark.parametrize(
    "fault",
    [lambda: time.sleep(8), lambda: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(5)],
    ids=["stall", "SIGTERM"],
)
def test_a_worker_stalls_or_is_told_to_end(fault, tmp_path):
    call_once(2, functools.partial(failing, timeout=3), loops.usual, tmp_path, [0], 4, 3, fault)
    check_goes_on(loops.usual, tmp_path)


@slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("update", [4, 5])
def test_a_worker_dies_inside_a_save(victim, update, tmp_path):
    def fault():
        patch = mock.patch.object(files, "write", lambda *_, **__: die())
        patch.start() if victim == 0 else threading.Timer(0.002, die).start()

    saving = functools.partial(loops.usual, saves=True)
    call_once(3, failing, saving, tmp_path, [victim], update, 1, fault)
    check_goes_on(loops.usual, tmp_path)


@slow
def test_the_worker_that_saves_is_lost_too(tmp_path):
    def attempt():
        def write(*arguments, **options):
            try:
                (tmp_path / "second loss").touch(exist_ok=False)
            except FileExistsError:
                return stock(*arguments, **options)
            return die()

        stock = files.write
        with mock.patch.object(files, "write", write):
            failing(loops.usual, tmp_path, [1], 4, 3)

    assert call_once(3, attempt).count("it died") == 2
    check_goes_on(loops.usual, tmp_path)


@slow
@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize("loop", [loops.sharing, loops.adversarial])
def test_a_whole_group_of_shards_saves(victim, loop, tmp_path):
    call_once(4, functools.partial(failing, shard_parameters=2), loop, tmp_path, [victim], 4, 1)
    assert len(list(tmp_path.glob("checkpoint-*/part-*"))) == 2
    check_goes_on(loop, tmp_path)


@slow
def test_it_saves_to_a_bucket(endpoint, bucket, tmp_path):
    def in_bucket(run, _, tick):
        return loops.usual(run, bucket, tick)

    def attempt(function, *arguments):
        with s3.client(endpoint):
            return function(in_bucket, tmp_path, *arguments)

    call_once(3, attempt, failing, [0], 4, 1)
    with s3.client(endpoint) as system:
        assert [path.rpartition("-")[2] for path in system.ls(bucket)] == ["4"]
    assert_close(call(2, attempt, whole)[0], call(1, whole, loops.usual, tmp_path / "unbroken")[0])


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", [None, "strict", "sim"])
def test_50_kills_at_random_moments(backend, tmp_path):
    def attempt(victim, delay):
        def tick():
            if rank() == victim:
                (tmp_path / f"failed-at-{run.step}").touch()
                if next(count) == 12:
                    threading.Timer(delay, die).start()

        count = itertools.count()
        with (
            contextlib.suppress(RuntimeError),
            abreast.Run(timeout=60) as run,
        ):  # or races go unseen
            loops.usual(run, tmp_path, tick, epochs=10**6)

    dice = random.Random(0)
    for _ in range(50):
        outcomes = call_once(3, attempt, dice.randrange(3), dice.uniform(0, 0.1), backend=backend)
        assert max(steps_in(tmp_path, "failed-*")) - steps_in(tmp_path)[-1] <= 1, outcomes
        assert backend == "strict" or set(outcomes) == {None, "it died"}, outcomes  # its device is not idle
    assert len(steps_in(tmp_path)) == 2
    long = functools.partial(loops.usual, epochs=steps_in(tmp_path)[-1] // 3 + 2)
    resumed, unbroken = (
        call(1, whole, long, tmp_path / name, backend=backend)[0] for name in (".", "unbroken")
    )
    assert_close(resumed, unbroken, 1e-7)


@slow
@pytest.mark.timeout(900)
def test_the_launcher_restarts_from_it(tmp_path):
    kills = int(os.environ.get("KILLS", 4))
    result = cli("launch", "-n", 3, f"--max-restarts={kills}", JOB, tmp_path, "--kills", kills, timeout=880)
    assert result.returncode == 0 and result.stderr.count("has saved update") == kills, result.stderr
    assert "was killed by SIGKILL" in result.stderr
    report = json.loads(re.search(r"report: (.*)", result.stdout)[1])
    print(report)
    assert report["most updates lost"] <= 1 and report["difference"] < 1e-7


@on(2)
@pytest.mark.parametrize(
    ("options", "loader", "lost"),
    [
        ({"shard_parameters": True}, {}, "its shards of the weights"),
        ({"shard_optimizer": True}, {}, "its shard of the optimizer's state"),
        ({"compression": "int8"}, {}, "the residuals"),
        ({}, {"split": "none"}, "its place in its own data"),
    ],
)
def test_a_part_that_would_die_with_its_worker_is_refused(options, loader, lost, tmp_path):
    with abreast.Run(**options) as run, pytest.raises(ValueError, match=f"is lost takes {lost}"):
        run.save_on_failure(tmp_path)
        run.prepare_loader(DataLoader(samples(), 4), **loader)
        run.prepare(mlp())


@on(2)
def test_a_folder_that_is_not_shared_is_refused(tmp_path):
    with (
        own_disk(tmp_path),
        abreast.Run() as run,
        pytest.raises(abreast.AbreastError, match="all machines share"),
    ):
        run.save_on_failure("run")


@on(2)
def test_state_that_cannot_be_saved_raises_in_the_first_updates(tmp_path):
    run, *objects = prepared()
    run.register(settings={"arguments": argparse.Namespace()})
    run.save_on_failure(tmp_path)
    with run, pytest.raises(Exception, match="it is a Namespace"):
        update(run, *objects)
        update(run, *objects)


@on(1, 2)
def test_a_run_that_ends_well_saves_nothing(tmp_path):
    run, *objects = prepared()
    with run:
        run.save_on_failure(tmp_path)
        update(run, *objects)
        update(run, *objects)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not list(tmp_path.iterdir())
