"""Doing the last work of a script while all of Python still works."""

import concurrent.futures.thread  # noqa: F401 (its own hook must come first, and so run last)
import os
import threading
from collections.abc import Callable

_waiting: dict[Callable[[], object], int] = {}  # with the process that is to call each


def call_at_end(function: Callable[[], object]) -> None:
    """Call a function as the script ends. `atexit` comes after thread pools, which a bucket needs, close."""
    _waiting[function] = os.getpid()


def cancel(function: Callable[[], object]) -> None:
    _waiting.pop(function, None)


def _call_all() -> None:
    for function, process in list(_waiting.items()):
        if process == os.getpid():
            function()


threading._register_atexit(_call_all)  # type: ignore[attr-defined]  # noqa: SLF001
