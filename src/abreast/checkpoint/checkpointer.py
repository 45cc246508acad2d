"""Saving and loading checkpoints with all workers together. An error on one worker is raised on all."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import torch

from abreast._util.paths import check_is_utf8
from abreast.checkpoint.background import BackgroundWrite
from abreast.checkpoint.format import catalog, decode
from abreast.checkpoint.format.snapshot import Snapshot, State
from abreast.checkpoint.format.staging import StagingBuffer
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.storage import Location, files, find_folder, hidden_folders, try_folder, use_newest
from abreast.checkpoint.storage.buckets import check_bucket_exists
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath
from abreast.checkpoint.writer import CheckpointWriter
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.stages import GroupStages, StoreStages
from abreast.errors import AbreastError, CheckpointError, check_count

_LEVELS_SEARCHED = 3


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass


class Saveable(Protocol):
    """Something that can be written as a checkpoint."""

    def collect(self) -> tuple[list[State], State]:
        """Return the models' state dicts, and all other state, with a key "step". Every worker calls it."""

    def trained_weights(self) -> Iterable[torch.Tensor]:
        """List the weights that must be finite for the checkpoint to be worth resuming."""


class Loadable(Protocol):
    """Something that can be restored from a checkpoint. `saved` has the state dicts under "models"."""

    def check(self, saved: State) -> None:
        """Raise if `restore` would fail, before anything has changed."""

    def restore(self, saved: State) -> None: ...


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, whose passes over the whole heap would slow a save down.

    It sets the threshold and does not call `gc.disable`, which the watchdog's thread switches for itself.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Checkpointer:
    """Saves and loads the checkpoints of one run.

    After a save with `wait=False`, call `finish_writing` before anything else.
    """

    def __init__(self, workers: WorkerGroup, lineage: Lineage | None = None) -> None:
        self.workers = workers
        self.lineage = lineage or Lineage()
        self._skipped: set[AnyPath] = set()  # newer checkpoints that a load has passed over
        self._staging = StagingBuffer()
        self._writing: BackgroundWrite | None = None

    @_without_garbage_collection()
    def save(self, contents: Saveable, root: Location, keep: int | None, wait: bool = True) -> AnyPath:
        """Write a new checkpoint in `root`, prune to `keep`, and return the new one's path."""
        workers = self.workers
        with workers.fail_together(Call(Op.SAVE, "checking the folder")):
            root = find_folder(root)
            check_is_utf8(root)
            if keep is not None:
                check_count("keep", keep)
        models, rest = contents.collect()
        rest["lineage"] = self.lineage.ids
        with workers.fail_together(Call(Op.SAVE), patient=True):
            snapshot = Snapshot(models, rest, contents.trained_weights(), workers.rank, workers.size)
            if not wait:
                snapshot.detach(self._staging)
        writer = CheckpointWriter(workers, root, snapshot, self.lineage, keep, self._skipped)
        writer.begin(GroupStages(workers, Op.SAVE))
        if wait:
            writer.write(GroupStages(workers, Op.SAVE))
        else:
            peers = StoreStages(workers, f"saving/{writer.target.id}", range(workers.size))

            def write() -> None:
                with contextlib.closing(peers):
                    writer.write(peers)

            self._writing = BackgroundWrite(write)
        return root / writer.target.name

    def finish_writing(self) -> None:
        """Wait for the save in the background, if any, and raise its error. This is no collective."""
        if self._writing is not None:
            error, self._writing = self._writing.finish(), None
            if error is not None:
                raise error

    def close(self) -> None:
        try:
            self.finish_writing()
        finally:
            self._staging.release()

    def load(self, contents: Loadable, root: Location, missing_ok: bool, *, resumes: bool = False) -> bool:
        """Restore the best checkpoint in `root`, and return whether there was one.

        A run that `resumes` from it may later prune the checkpoints of the run that wrote it.
        """
        workers = self.workers
        with workers.fail_together(Call(Op.LOAD)):
            root = find_folder(root)

        def use(path: AnyPath, manifest: Manifest) -> None:
            state = restore(workers, contents, path, manifest)
            with workers.fail_together(Call(Op.LOAD, "continuing")):
                if resumes and workers.rank == 0:
                    self.lineage.continue_from(path, manifest, state.get("lineage"))

        if taken := use_newest(workers, root, catalog.candidates, catalog.read_manifest, use):
            with workers.fail_together(Call(Op.LOAD, "listing what was skipped")):
                candidates = catalog.candidates(root) if workers.rank == 0 else []
            self._skipped.update(path.resolve() for path in itertools.takewhile(taken.__ne__, candidates))
            return True
        with workers.fail_together(Call(Op.LOAD, "checking"), patient=True):
            if workers.rank == 0:
                _check_nothing_is_misplaced(root)
            elif catalog.newest_first(root):
                raise CheckpointError(
                    f"worker {workers.rank} sees checkpoints in {root}, but worker 0, whose folder counts, "
                    "does not; make that machine the first, or copy them there, or move them away"
                )
        if not missing_ok:
            raise NoCheckpointError(f"there is no checkpoint in {root}; pass missing_ok=True to start afresh")
        if resumes:  # the script will save there, and should not find out hours later that it cannot
            try_folder(workers, root)
        return False


def restore(
    workers: WorkerGroup,
    contents: Loadable,
    path: AnyPath,
    manifest: Manifest,
    hooks: Callable[[], None] | None = None,
) -> State:
    """Read a verified checkpoint, check that it fits `contents`, restore those, and return what was read.

    The user's `hooks` run between the check and the restoring, and their errors are passed on as they are.
    """
    with workers.fail_together(Call(Op.LOAD, "reading")):
        check_is_utf8(path)
        state = decode.read(path, manifest)
    with workers.fail_together(Call(Op.LOAD, "checking")), _blaming(path, "Nothing was changed"):
        contents.check(state)
    if hooks is not None:
        with workers.fail_together(Call(Op.LOAD, "running hooks")):
            hooks()
    with workers.fail_together(Call(Op.LOAD, "restoring")), _blaming(path, "Some of it has been loaded"):
        contents.restore(state)
    return state


@contextlib.contextmanager
def _blaming(path: AnyPath, effect: str) -> Iterator[None]:
    """Name the checkpoint when an object, such as an optimizer or a generator, refuses its saved state."""
    try:
        yield
    except (AbreastError, torch.OutOfMemoryError):
        raise
    except decode.MALFORMED as error:
        raise CheckpointError(
            f"{path} holds state that cannot be taken up ({error!r}). {effect}; start again from another "
            "checkpoint, or with the objects that the saving run had"
        ) from error


def _check_nothing_is_misplaced(root: AnyPath) -> None:
    """Raise if a folder that seems to have no checkpoint hides one, behind a dead link or in a subfolder."""
    check_bucket_exists(root)
    for path in (root, *root.parents) if isinstance(root, Path) else ():
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which does not exist; mount that, or remove the link"
            )
    for level in range(1, _LEVELS_SEARCHED + 1):
        found: Iterable[AnyPath] = root.glob("*/" * level + catalog.MANIFEST)
        for manifest in sorted(found, key=str, reverse=True):
            is_unfinished = any(map(hidden_folders.origin_of, files.name_within(root, manifest).split("/")))
            if not is_unfinished and (manifest.parent / catalog.TENSORS).exists():
                raise CheckpointError(
                    f"{root} has no checkpoint where run.save puts them, but {manifest.parent} is one; "
                    f"load that path, or move it out of {root} to start afresh"
                )
