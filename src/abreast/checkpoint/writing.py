"""Writing files in a hidden folder first, so that a failure leaves what was there before."""

import contextlib
import errno
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from abreast.checkpoint import folder
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError

_LOCK = ".abreast-lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SaveError(CheckpointError, OSError):
    pass


@contextlib.contextmanager
def hidden_folder(root: Path) -> Iterator[Path]:
    """A new folder in `root`, which is removed at the end unless renamed. Other jobs are kept out."""
    root.mkdir(parents=True, exist_ok=True)
    with _locked(root):
        for path in root.iterdir():
            if folder.is_hidden(path.name) and not path.is_symlink():  # left by a job that was killed
                shutil.rmtree(path)
        partial = folder.hidden_name(root)
        partial.mkdir()
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)  # the next save removes what is left


@contextlib.contextmanager
def partial_folder(workers: WorkerGroup, root: Path, what: str) -> Iterator[Path]:
    """A `hidden_folder` of worker 0's, on all workers."""
    with contextlib.ExitStack() as stack:
        with workers.fail_together(Call(Op.SAVE, "making a folder"), patient=True), writing(root, what):
            name = stack.enter_context(hidden_folder(root)).name if workers.rank == 0 else ""
        partial = root / workers.all_gather_object(Call(Op.SAVE, "folder made"), name)[0]
        with workers.fail_together(Call(Op.SAVE, "cleaning up")), stack:
            yield partial


def check_can_rename(partial: Path) -> None:
    """Mounts of object stores often cannot, and would show it only once everything has been written."""
    other = folder.hidden_name(partial.parent)
    try:
        partial.rename(other)
    except OSError as error:
        if error.errno in _NO_SPACE:
            raise
        raise SaveError(
            f"cannot rename a folder in {partial.parent} ({error.strerror}), which is how a checkpoint "
            "appears whole or not at all. Nothing was written; save on another file system, and copy"
        ) from error
    other.rename(partial)


@contextlib.contextmanager
def writing(root: Path, what: str) -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        cure = "Free some space" if error.errno in _NO_SPACE else "Check the folder and its permissions"
        raise SaveError(
            f"cannot write {what} in {root} ({error.strerror or error}); earlier ones are untouched. "
            f"{cure}, or choose another folder"
        ) from error


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    """The system frees the lock of a job that is killed. Its file is removed, since a fork would hold it."""
    with open(root / _LOCK, "wb") as file:
        if not _lock(file.fileno()):
            raise SaveError(
                f"another job is writing in {root} at this moment. Nothing was written; end that job, or "
                "give each its own folder"
            )
        try:
            yield
        finally:
            (root / _LOCK).unlink(missing_ok=True)


def _lock(descriptor: int) -> bool:
    """False if another job has it. A file system with no locks is used without."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True
