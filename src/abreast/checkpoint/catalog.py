"""Finding and verifying checkpoints in one process, with no run and no workers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast.checkpoint import folder
from abreast.errors import CheckpointError


def checkpoints_at(root: Path) -> list[Path]:
    """Those in a folder, newest first, or the one that is named directly. There is at least one."""
    if not root.exists():
        raise CheckpointError(f"there is no folder {root}; give the folder that run.save wrote to")
    if not root.is_dir():
        raise CheckpointError(f"{root} is a file; give the folder that run.save wrote to")
    if paths := folder.newest_first(root):
        return paths
    if (root / folder.MANIFEST).exists() or folder.is_checkpoint_name(root.name):
        return [root]
    raise CheckpointError(f"there is no checkpoint in {root}; give the folder that run.save wrote to")


def newest_whole(root: Path, warn: Callable[[str], None]) -> tuple[Path, dict[str, Any]]:
    """The path and manifest of the checkpoint that `load` would take."""
    problems = []
    for path in checkpoints_at(root):
        try:
            manifest = folder.read_manifest(path)
            folder.verify(path, manifest, manifest["files"])
        except folder.Damaged as damage:
            problems.append(str(damage))
        else:
            for problem in problems:
                warn(f"skipping a damaged checkpoint: {problem}")
            return path, manifest
    raise CheckpointError(
        f"no checkpoint in {root} is whole: {problems[0]}; restore one, and check it with abreast inspect"
    )


def faults_of(path: Path, manifest: dict[str, Any]) -> list[str]:
    """What is wrong with each file that does not match the manifest."""
    faults = []
    for name in manifest["files"]:
        try:
            folder.verify(path, manifest, [name])
        except folder.Damaged as damage:
            faults.append(str(damage))
    return faults


def is_checkpoint(path: Path) -> bool:
    """A damaged one is known by its name, and a renamed one by its manifest. It need not exist."""
    if folder.is_checkpoint_name(path.name):
        return True
    try:
        folder.read_manifest(path)
    except folder.Damaged:
        return False
    except CheckpointError:  # its format is a newer one
        return True
    return True
