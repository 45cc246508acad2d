"""Every loop of tests/loops gives the plain result or says why not, also when it is killed and resumed."""

import random
import re
import warnings

import numpy as np
import pytest
import torch

import abreast
from tests.loops import (  # noqa: F401
    awkward,
    generative,
    language,
    losses,
    reinforcement,
    resuming,
    semi_supervised,
    vision,
)
from tests.loops.script import LOOPS, Killed, PlainRun, Script
from tests.oracles.plain import assert_close, assert_replicas_equal, size, snapshot
from tests.support.pool import on

slow = pytest.mark.slow


def seed():
    torch.manual_seed(7)
    random.seed(7)
    np.random.seed(7)


def attempt(name, folder=None, stop=None):
    """The loop's result, or None if it was killed or raised; and all that was said."""
    seed()
    result, said = None, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # of torch 2.11
        try:
            with abreast.Run(timeout=30) as run:
                result = snapshot(LOOPS[name].function(run, Script(run, folder, stop)))
        except Killed:
            pass
        except abreast.AbreastError as error:
            result, said = None, [str(error)]
    return result, said + [str(w.message) for w in caught if w.category is UserWarning]


def plain(name):
    seed()
    run = PlainRun()
    return snapshot(LOOPS[name].function(run, Script(run)))


def check_unbroken(name):
    loop = LOOPS[name]
    result, said = attempt(name)
    if loop.loud and (size() == 3 or (size() == 2 and said)):  # two workers' shares may be in proportion
        assert any(re.search(loop.loud, message) for message in said), said
        return
    assert not said, said
    assert_replicas_equal(result)
    if not loop.draws:
        assert_close(result, plain(name))


def check_resumed(name, folder, stops):
    loop = LOOPS[name]
    expected, always_said = attempt(name)
    said = []
    for stop in (*stops, None):
        result, more = attempt(name, folder, stop)
        said += [message for message in more if message not in always_said]
    if expected is None:
        assert result is None, always_said
    elif said:
        assert loop.loud_resume and all(re.search(loop.loud_resume, message) for message in said), said
    else:
        assert_close(result, expected, 0)


def quick_only_in(*modules):
    names = [module.__name__ for module in modules]
    return [
        pytest.param(name, marks=() if loop.function.__module__ in names else slow)
        for name, loop in LOOPS.items()
    ]


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("name", quick_only_in(awkward, losses))
def test_exact_or_loud(name):
    check_unbroken(name)


@pytest.mark.slow
@on(1, 2)
@pytest.mark.parametrize("name", LOOPS)
def test_exact_or_loud_on_fewer_workers(name):
    check_unbroken(name)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (n % 10 > 0)) for n, name in enumerate(LOOPS)]
)
def test_killed_and_resumed(name, tmp_path):
    check_resumed(name, tmp_path, (2, 3, 7))


@slow
@on(1)
@pytest.mark.parametrize("stop", [3, 4, 5, 6])
@pytest.mark.parametrize("name", LOOPS)
def test_killed_once(name, stop, tmp_path):
    check_resumed(name, tmp_path, [stop])


# It resumes with another shuffle than the unbroken run, with no more than a warning.
STILL_WRONG_WHEN_RESUMED = ("gathers_after_a_validation_inside_the_loop",)


def expecting_failures(names, wrong):
    failure = pytest.mark.xfail(reason="a warning is no excuse for wrong weights", strict=True)
    return [pytest.param(name, marks=failure if name in wrong else ()) for name in names]


@slow
@on(3)
@pytest.mark.parametrize("name", [name for name, loop in LOOPS.items() if loop.loud])
def test_a_loop_that_is_not_refused_is_exact(name):
    result, _ = attempt(name)
    if result is not None:
        assert_close(result, plain(name))


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize(
    "name", expecting_failures([n for n, loop in LOOPS.items() if loop.loud_resume], STILL_WRONG_WHEN_RESUMED)
)
def test_a_resume_that_is_not_refused_is_exact(name, tmp_path):
    results = [attempt(name, tmp_path, stop)[0] for stop in (2, 3, 7, None)]
    if results[-1] is not None:
        assert_close(results[-1], attempt(name)[0], 0)
