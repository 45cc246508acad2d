"""Saving and loading as a group. Worker 0 writes, all read, and an error on one is raised on all."""

import os
import time
import warnings
from pathlib import Path
from typing import Protocol

from abreast.checkpoint import folder, format1
from abreast.checkpoint.snapshot import Snapshot, State
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError, check_count

_VISIBLE_SECONDS = 10.0  # a network file system may show a new folder late


class Checkpoints(Protocol):
    def save(self, root: str | os.PathLike[str], keep: int | None) -> Path: ...
    def load(self, root: str | os.PathLike[str], missing_ok: bool) -> bool: ...


class Contents(Protocol):
    def collect(self) -> tuple[list[State], State]:
        """The models' state dicts, and the rest, which has a "step". Every worker calls it."""

    def check(self, saved: State) -> None:
        """Raise if `restore` would fail. `saved` is the rest, with the state dicts under "models"."""

    def restore(self, saved: State) -> None: ...


class Store:
    def __init__(self, group: WorkerGroup, contents: Contents) -> None:
        self._group = group
        self._contents = contents
        self._damaged: set[str] = set()  # these do not count towards `keep`

    def save(self, root: str | os.PathLike[str], keep: int | None) -> Path:
        group, root = self._group, Path(root).expanduser()
        if keep is not None:
            check_count("keep", keep)
        models, rest = self._contents.collect()
        with group.fail_together(Call(Op.SAVE)):
            snapshot = Snapshot(models, rest)
        written = ("", "")
        with group.fail_together(Call(Op.SAVE, "writing"), patient=True):
            if group.rank == 0:
                path = snapshot.write(root)
                written = (path.name, folder.read_manifest(path)["id"])
            else:
                snapshot.serve()
        name, identity = group.all_gather_object(Call(Op.SAVE, "written"), written)[0]
        with group.fail_together(Call(Op.SAVE, "checking")):
            self._await(root / name, identity)
        if keep is not None:
            with group.fail_together(Call(Op.SAVE, "pruning"), patient=True):
                if group.rank == 0:
                    folder.prune(root, keep, self._damaged)
        return root / name

    def load(self, root: str | os.PathLike[str], missing_ok: bool) -> bool:
        group, root = self._group, Path(root).expanduser()
        group.barrier(Call(Op.LOAD), everyone=True)
        with group.fail_together(Call(Op.LOAD, "choosing"), patient=True):
            choice = self._choose(root) if group.rank == 0 else (None, "", [])
        name, identity, problems = group.all_gather_object(Call(Op.LOAD, "chosen"), choice)[0]
        for problem in problems:
            warnings.warn(f"skipping a damaged checkpoint: {problem}", stacklevel=3)
        if name is None:
            if problems:
                raise CheckpointError(
                    f"no checkpoint in {root} is whole: {problems[0]}; restore one, or move it away"
                )
            with group.fail_together(Call(Op.LOAD, "checking")):
                self._check_empty(root)
            if not missing_ok:
                raise NoCheckpointError(
                    f"there is no checkpoint in {root}; pass missing_ok=True to start afresh"
                )
            return False
        with group.fail_together(Call(Op.LOAD, "checking")):
            self._await(root / name, identity)
            state = format1.read(root / name)
            self._contents.check(state)
        with group.fail_together(Call(Op.LOAD, "restoring")):
            self._contents.restore(state)
        return True

    def _choose(self, root: Path) -> tuple[str | None, str, list[str]]:
        """The name and id of the newest whole checkpoint, and what is wrong with newer ones."""
        if root.exists() and not root.is_dir():
            raise CheckpointError(f"{root} is a file; give the folder that run.save wrote to")
        candidates = folder.newest_first(root) if root.exists() else []
        if not candidates and (root / folder.MANIFEST).exists():
            candidates = [root]  # one checkpoint, named directly
        problems: list[str] = []
        for path in candidates:
            try:
                return str(path.relative_to(root)), folder.verify(path)["id"], problems
            except folder.Damaged as damage:
                problems.append(str(damage))
                self._damaged.add(path.name)
        return None, "", problems

    def _await(self, path: Path, identity: str) -> None:
        deadline = time.monotonic() + min(_VISIBLE_SECONDS, self._group.watch.timeout / 2)
        while not (path / folder.MANIFEST).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        if not (path / folder.MANIFEST).exists() or folder.read_manifest(path)["id"] != identity:
            raise self._not_shared(f"does not see {path}, which worker 0 has")

    def _check_empty(self, root: Path) -> None:
        if root.is_dir() and folder.newest_first(root):
            raise self._not_shared(f"sees checkpoints in {root}, but worker 0 does not")

    def _not_shared(self, what: str) -> CheckpointError:
        return CheckpointError(f"worker {self._group.rank} {what}; use a folder that all machines share")


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass
