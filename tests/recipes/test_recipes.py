"""With the README's lines alone, a recipe trains, prints and scores as in one process, or is refused."""

import inspect
from functools import partial
from pathlib import Path

import pytest

from tests.oracles.plain import size
from tests.recipes import (  # noqa: F401
    classification,
    dense,
    generative,
    language,
    reinforcement,
    self_supervised,
    structured,
)
from tests.recipes.checks import assert_exact, refusal
from tests.recipes.script import RECIPES
from tests.support.pool import on

# The number of samples, and the batch's size.
SHARES = {"equal": (24, 12), "unequal": (17, 7), "last_of_one": (25, 12), "last_of_two": (20, 9)}
REFUSED = [name for name, recipe in RECIPES.items() if recipe.refused]

every_share = pytest.mark.parametrize(
    "shares", [pytest.param(key, marks=() if key == "unequal" else pytest.mark.slow) for key in SHARES]
)


def script(name, shares, **options):
    count, batch_size = SHARES[shares]
    return partial(RECIPES[name].function, count=count, batch_size=batch_size, **options)


def check(name, shares):
    if RECIPES[name].refused and size() > 1:
        message = refusal(script(name, shares))
        assert Path(inspect.getfile(RECIPES[name].function)).name in message, message
    else:
        assert_exact(script(name, shares))


@pytest.mark.sampled
@on(3)
@every_share
@pytest.mark.parametrize("name", RECIPES)
def test_exact_or_refused(name, shares):
    check(name, shares)


@pytest.mark.slow
@on(1, 2)
@every_share
@pytest.mark.parametrize("name", RECIPES)
def test_exact_or_refused_on_fewer_workers(name, shares):
    check(name, shares)


@pytest.mark.sampled
@on(3)
@every_share
@pytest.mark.parametrize("name", REFUSED)
def test_cured(name, shares):
    assert_exact(script(name, shares, cured=True))


@pytest.mark.slow
@on(1, 2)
@every_share
@pytest.mark.parametrize("name", REFUSED)
def test_cured_on_fewer_workers(name, shares):
    assert_exact(script(name, shares, cured=True))
