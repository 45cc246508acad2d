"""Saving and loading as a group. Worker 0 writes what is not sharded; an error on one is raised on all."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from abreast.checkpoint import folder, format1, format2
from abreast.checkpoint.shards import Written
from abreast.checkpoint.snapshot import Snapshot, State
from abreast.checkpoint.writing import partial_folder, writing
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


@runtime_checkable
class MayBeSharded(Protocol):
    def is_sharded(self) -> bool:
        """If so, `check` and `restore` get large tensors as `Stored` from any format, not as maps."""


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
            snapshot = Snapshot(models, rest, group.rank)
        written = ("", "")
        with partial_folder(group, root, "a checkpoint") as partial:
            everyone = self._write_shards(snapshot, partial)
            with group.fail_together(Call(Op.SAVE, "writing"), patient=True), writing(root, "a checkpoint"):
                if group.rank == 0:
                    path = snapshot.publish(partial, everyone)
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
        problems: list[str] = []
        found = self._newest_whole(root, problems)
        for problem in problems:
            warnings.warn(f"skipping a damaged checkpoint: {problem}", stacklevel=3)
        if found is None:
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
            path, manifest = found
            is_sharded = isinstance(self._contents, MayBeSharded) and self._contents.is_sharded()
            is_plain = manifest["version"] == 1 and not is_sharded
            state = format1.read(path) if is_plain else format2.read(path, manifest)
            self._contents.check(state)
        with group.fail_together(Call(Op.LOAD, "restoring")):
            self._contents.restore(state)
        return True

    def _write_shards(self, snapshot: Snapshot, partial: Path) -> list[Written]:
        if snapshot.shards is None:
            return []
        group = self._group
        with group.fail_together(Call(Op.SAVE, "writing parts"), patient=True):
            if not self._comes_true(partial.exists):
                raise self._not_shared(f"does not see {partial}, which worker 0 has")
            with writing(partial.parent, "a checkpoint"):
                own = snapshot.shards.write(partial)
        return list(group.all_gather_object(Call(Op.SAVE, "parts written"), own).values())

    def _newest_whole(self, root: Path, problems: list[str]) -> tuple[Path, dict[str, Any]] | None:
        """Its path and manifest. What is wrong with newer ones is added to `problems`."""
        group = self._group
        with group.fail_together(Call(Op.LOAD, "choosing"), patient=True):
            own = self._candidates(root) if group.rank == 0 else []
        for name in group.all_gather_object(Call(Op.LOAD, "chosen"), own)[0]:
            path = root / name
            with group.fail_together(Call(Op.LOAD, "reading the manifest")):
                seen = _identify(path) if group.rank == 0 else ("", "")
            identity, problem = group.all_gather_object(Call(Op.LOAD, "manifest read"), seen)[0]
            if not problem:
                with group.fail_together(Call(Op.LOAD, "verifying"), patient=True):
                    manifest = self._await(path, identity)
                    problem = self._verify_share(path, manifest)
                everyone = group.all_gather_object(Call(Op.LOAD, "verified"), problem)
                if not (problem := next(filter(None, everyone.values()), "")):
                    return path, manifest
            problems.append(problem)
            self._damaged.add(path.name)
        return None

    def _candidates(self, root: Path) -> list[str]:
        if root.exists() and not root.is_dir():
            raise CheckpointError(f"{root} is a file; give the folder that run.save wrote to")
        paths = folder.newest_first(root) if root.exists() else []
        if not paths and (root / folder.MANIFEST).exists():
            paths = [root]  # one checkpoint, named directly
        return [str(path.relative_to(root)) for path in paths]

    def _verify_share(self, path: Path, manifest: dict[str, Any]) -> str:
        """What is wrong with this worker's files, if anything. Worker 0 has those that are no parts, too."""
        part_files = folder.part_files(manifest)
        names = (
            [name for name in manifest["files"] if name not in part_files] if self._group.rank == 0 else []
        )
        try:
            folder.verify(path, manifest, names + part_files[self._group.rank :: self._group.size])
        except folder.Damaged as damage:
            return str(damage)
        return ""

    def _await(self, path: Path, identity: str) -> dict[str, Any]:
        """The manifest, once this worker sees it."""
        is_visible = self._comes_true((path / folder.MANIFEST).exists)
        if not is_visible or (manifest := folder.read_manifest(path))["id"] != identity:
            raise self._not_shared(f"does not see {path}, which worker 0 has")
        return manifest

    def _comes_true(self, is_visible: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + min(_VISIBLE_SECONDS, self._group.watch.timeout / 2)
        while not is_visible() and time.monotonic() < deadline:
            time.sleep(0.1)
        return is_visible()

    def _check_empty(self, root: Path) -> None:
        if root.is_dir() and folder.newest_first(root):
            raise self._not_shared(f"sees checkpoints in {root}, but worker 0 does not")

    def _not_shared(self, what: str) -> CheckpointError:
        return CheckpointError(f"worker {self._group.rank} {what}; use a folder that all machines share")


def _identify(path: Path) -> tuple[str, str]:
    """Either the checkpoint's id, or what is wrong with its manifest."""
    try:
        return folder.read_manifest(path)["id"], ""
    except folder.Damaged as damage:
        return "", str(damage)


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass
