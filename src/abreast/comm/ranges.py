"""Showing collectives and waits as ranges in `torch.profiler`. With no profiler, that costs one test."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from abreast import _torch

P = ParamSpec("P")
T = TypeVar("T")

_NO_RANGE = contextlib.nullcontext()


def named(*words: object) -> contextlib.AbstractContextManager[object]:
    if not _torch.is_profiling():
        return _NO_RANGE
    return torch.profiler.record_function(f"abreast::{' '.join(map(str, words))}")


def collective(method: Callable[P, T]) -> Callable[P, T]:
    """Give a transport's method a range, and another to the handle that it may return."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _torch.is_profiling():
            return method(*args, **kwargs)
        with named(method.__name__):
            result = method(*args, **kwargs)

        def finish() -> None:
            with named("finishing", method.__name__):
                result()  # type: ignore[operator]

        return finish if callable(result) else result  # type: ignore[return-value]

    return call
