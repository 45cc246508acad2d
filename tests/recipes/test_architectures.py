"""A transformers model's own loss trains and prints as in one process, or is refused."""

from functools import partial
from importlib.util import find_spec

import pytest

from tests.oracles.plain import size
from tests.recipes.architectures import ARCHITECTURES, objects, train
from tests.recipes.checks import assert_exact, refusal
from tests.support.pool import on

# The number of samples, and the batch's size. Each pair makes two updates.
SHARES = {"equal": (12, 6), "unequal": (12, 7), "last_of_one": (7, 6)}
QUICK = ("llama", "vit_mae", "mixtral", "clip")


def marks(name):
    if ARCHITECTURES[name].inputs is objects and not find_spec("scipy"):
        return pytest.mark.skip(reason="matching boxes needs scipy")
    return () if name in QUICK else pytest.mark.slow


every_share = pytest.mark.parametrize("shares", SHARES)
every_architecture = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks(name)) for name in ARCHITECTURES]
)


def check(name, shares):
    count, batch_size = SHARES[shares]
    script = partial(train, name, count=count, batch_size=batch_size)
    if ARCHITECTURES[name].refused and size() > 1:
        refusal(script)
    else:
        assert_exact(script, atol=1e-6, rtol=2e-7)  # transformers computes some losses in float32


@pytest.mark.sampled
@on(3)
@every_share
@every_architecture
def test_exact_or_refused(name, shares):
    check(name, shares)


@pytest.mark.slow
@on(1, 2)
@every_share
@every_architecture
def test_exact_or_refused_on_fewer_workers(name, shares):
    check(name, shares)
