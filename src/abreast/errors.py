"""The library's own errors. Bad arguments raise plain `ValueError` or `TypeError`."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

_LIBRARIES = ("abreast", "torch", "contextlib", "tqdm")


class AbreastError(RuntimeError):
    """Something cannot be done right. The message names the cause and the cure."""


class MismatchError(AbreastError):
    """The workers disagree: they are in different calls, or hold different models or data."""


class ShapeError(MismatchError, ValueError):
    """Tensors whose shapes do not fit together."""


class StallError(AbreastError):
    """A worker kept the others waiting for longer than the timeout."""

    def __init__(self, message: str, stalled: Collection[int] = ()) -> None:
        super().__init__(message)
        self.stalled = list(stalled)


class WorkerError(AbreastError):
    """Another worker failed or left."""


class CheckpointError(AbreastError):
    """A checkpoint cannot be written, or does not fit this run."""


class VersionError(AbreastError, ImportError):
    """The installed release of another library cannot work."""


def warn(message: str) -> None:
    """A `UserWarning` that points to the user's line, however deep in the library it arises."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    inside = [frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES for frame in frames]
    warnings.warn(message, stacklevel=1 + inside.index(False) if False in inside else 2)


def say(message: str) -> None:
    """Tell the user of something that costs time, and leaves the result right."""
    print(f"abreast: {message}", file=sys.stderr, flush=True)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not known; use one of {', '.join(map(repr, choices))}")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} is not valid; use a whole number of at least {minimum}")


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{name}={value!r} is not valid; use a number above 0")
