"""Writing files in a hidden folder first, so that a failure leaves what was there before."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from abreast.checkpoint import folder
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError


class SaveError(CheckpointError, OSError):
    pass


@contextlib.contextmanager
def partial_folder(workers: WorkerGroup, root: Path, what: str) -> Iterator[Path]:
    """Worker 0 makes it in `root`, and afterwards removes it if it is still there."""
    with workers.fail_together(Call(Op.SAVE, "making a folder"), patient=True), writing(root, what):
        name = folder.begin(root).name if workers.rank == 0 else ""
    partial = root / workers.all_gather_object(Call(Op.SAVE, "folder made"), name)[0]
    with workers.fail_together(Call(Op.SAVE, "cleaning up")):
        try:
            yield partial
        finally:
            if workers.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # the next save removes what is left


@contextlib.contextmanager
def writing(root: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(
            f"cannot write {what} in {root} ({error.strerror or error}); earlier ones are untouched. "
            "Free some space, or choose another folder"
        ) from error
