"""How workers tell their launcher that a save is under way, and how it tells them that one may be due.

They hold a shared lock on a folder of the launcher's. That takes no space, and ends with the process.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

FOLDER = "ABREAST_SAVES"
_FAILED = "failed"


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Mark this worker as saving. It does nothing in a process that has no launcher, or has outlived it."""
    folder = os.environ.get(FOLDER)
    if folder is None or not os.path.isdir(folder):
        yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a loader worker may have inherited the descriptor


def tell_of_failure(folder: Path) -> None:
    """Tell the workers that one has failed. A signal would not reach those that are stuck outside Python."""
    with contextlib.suppress(OSError):  # the disk is full; they still get a signal
        (folder / _FAILED).touch()


def has_a_worker_failed() -> bool:
    return FOLDER in os.environ and os.path.exists(os.path.join(os.environ[FOLDER], _FAILED))


def is_any_under_way(folder: Path) -> bool:
    """Whether a worker that was given this folder is saving."""
    import fcntl

    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def _opened(folder: str | Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
