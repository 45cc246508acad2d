"""The errors of storage, and explaining a write that has failed."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from abreast.errors import AbreastError, CheckpointError

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_DRAFT = re.compile(r"/\.abreast-partial-[^/]+/new")
_PROBE_BYTES = 1 << 16


class SaveError(CheckpointError, OSError):
    """Files cannot be written."""


class Damaged(CheckpointError):
    """A checkpoint is unusable, but an older one may do."""


@contextlib.contextmanager
def writing(folder: object, what: str, draft: Path | None = None) -> Iterator[None]:
    """Turn a failure of the file system into a `SaveError` that names its cause.

    Give the `draft` if other code writes into it. `torch.save` does not say why it has failed, and the
    errors of a user's hook about other files are passed on as they are.
    """
    try:
        yield
    except AbreastError:
        raise
    except Exception as error:
        cause = _system_error_behind(error) or (draft and _error_on_writing_more(draft))
        if not cause or (draft and _concerns_another_file(cause)):
            raise
        reason, cure = cause.strerror or str(cause), "Check the folder and its permissions"
        if cause.errno in NO_SPACE:
            reason, cure = f"the disk is full: {reason}", "Free some space"
        raise SaveError(
            f"cannot write {what} in {_DRAFT.sub('', str(folder))} ({reason}); earlier ones are untouched. "
            f"{cure}, or choose another folder"
        ) from error


def _system_error_behind(error: Exception) -> OSError | None:
    """Find the `OSError` behind an error. safetensors and tokenizers give its number only as text."""
    if isinstance(error, OSError):
        return error
    if found := _RUST_ERROR.search(str(error)):
        return OSError(int(found[1]), os.strerror(int(found[1])))
    earlier = error.__context__
    return earlier if isinstance(earlier, OSError) and earlier.errno in NO_SPACE else None


def _concerns_another_file(error: OSError) -> bool:
    return (
        error.filename is not None and ".abreast-" not in str(error.filename) and error.errno not in NO_SPACE
    )


def _error_on_writing_more(draft: Path) -> OSError | None:
    """Find out whether space has run out, by adding to the files of a draft that is lost anyway."""
    try:
        for path in draft.rglob("*"):
            if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
                with open(path, "ab") as file:
                    file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error if error.errno in NO_SPACE else None
    return None
