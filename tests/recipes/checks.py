"""Runs a script both plainly and on the workers, and compares the two."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map

import abreast
from tests.oracles.plain import assert_replicas_equal, snapshot
from tests.recipes.script import PlainRun


def outcome(script, run):
    """What `script(run)` returns, as float64 tensors, and the warnings that it gave."""
    torch.manual_seed(7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with run as entered:
            result = snapshot(script(entered))
    said = {str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)}
    return tree_map(lambda value: torch.as_tensor(value).cpu().double(), result), said


def plain_outcome(script):
    return outcome(script, contextlib.nullcontext(PlainRun()))


def assert_exact(script, atol=1e-9, rtol=0):
    expected, said_anyway = plain_outcome(script)
    actual, said = outcome(script, abreast.Run(timeout=30))
    assert not said - said_anyway, said - said_anyway
    assert_replicas_equal(actual)
    # A failure names item [0] for the models, [1] for the printed losses, and [2] for the evaluation.
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def refusal(script):
    """The message of the error that this worker must get."""
    with pytest.raises(abreast.AbreastError) as caught:
        outcome(script, abreast.Run(timeout=30))
    return str(caught.value)
