"""Locks that the system frees when their process ends, however it ends."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.checkpoint.storage.write_errors import SaveError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EBADF)


def exclusive(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Keep other jobs from saving in a folder, or raise if one is, where the file system has locks."""
    return _locked(folder / ".abreast-lock", wait=False)


def in_turn(folder: AnyPath) -> contextlib.AbstractContextManager[None]:
    """Wait until no other process is in such a block for this folder, where the file system has locks."""
    if isinstance(folder, RemotePath):
        return contextlib.nullcontext()
    return _locked(folder / ".abreast-turn", wait=True)


@contextlib.contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    while True:
        if os.path.lexists(path) and (path.is_symlink() or path.is_dir() or path.is_fifo()):
            raise SaveError(f"{path} must be an ordinary file, but is a link or the like; remove it")
        with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
            if _lock(descriptor, wait) is False:
                raise SaveError(
                    f"another job is writing in {path.parent} at this moment. Nothing was written; end that "
                    "job, or give each its own folder"
                )
            if _is_still_at(descriptor, path):  # or else its last holder has removed it meanwhile
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)  # a forked process may keep the file itself locked
                return


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[bool | None]:
    """Mark a folder as in use. Yields False if it is gone or another process has it, and None without locks.

    Only processes on the same machine can be relied on to see the mark.
    """
    if sys.platform == "win32":
        yield None
        return
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_opened(folder, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            held: bool | None = False
        else:
            held = _lock(descriptor, wait=False)
            if not _is_still_at(descriptor, folder):
                held = False
        yield held


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int, wait: bool) -> bool | None:
    """Lock a file. Returns False if another process has it, and None if the file system has no locks."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return None
    return True


def _is_still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False
