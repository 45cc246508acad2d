"""The files that the hooks of `save_state` write, and how they change together with the checkpoint.

Scripts read those files straight from the folder of the state, so they cannot stay inside a checkpoint.
Hooks write into a hidden *draft* instead. The checkpoint that is published next names the draft, and lists
its files with their checksums. Only then do they move to their places. So a save that dies before the
checkpoint is published has changed nothing, and for one that dies after, `load_state` finishes the move.
"""

import contextlib
import functools
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypedDict

from abreast.checkpoint import files, folder
from abreast.checkpoint.writing import hidden_folder, writing
from abreast.errors import CheckpointError

_DRAFT = ".abreast-draft-"


class Listing(TypedDict):
    """What a checkpoint keeps of a draft."""

    draft: str  # relative to the folder of the state
    checksums: dict[str, int]


class Draft:
    """It has the name of `destination`, since hooks read the step from that, or name other files by it."""

    def __init__(self, root: Path, destination: Path) -> None:
        self._root, self._destination = root, destination
        self.path = root / f"{_DRAFT}{secrets.token_hex(8)}" / (destination.name or "state")
        with writing(destination, "a checkpoint"):
            self.path.mkdir(parents=True)

    def seal(self) -> Listing:
        """The hooks are done. What they have put beside the folder moves out now."""
        with writing(self._destination, "a checkpoint"):
            paths = sorted(self.path.parent.rglob("*"))
            for path in (*paths, self.path.parent, self._root):
                if not path.is_symlink():
                    files.sync(path)
            for neighbour in set(self.path.parent.iterdir()) - {self.path}:
                move(neighbour, self._destination.parent / neighbour.name)
            own = [p for p in paths if p.is_relative_to(self.path) and p.is_file() and not p.is_symlink()]
            checksums = {path.relative_to(self.path).as_posix(): files.checksum_of(path) for path in own}
        return {"draft": self.path.relative_to(self._root).as_posix(), "checksums": checksums}

    def discard(self) -> None:
        shutil.rmtree(self.path.parent)


def put_in_place(root: Path, listing: Listing) -> None:
    """It does nothing if that has been done."""
    name, _, inner = listing["draft"].partition("/")
    draft = root / name / inner
    if not name.startswith(_DRAFT) or draft.resolve().parent.parent != root.resolve():
        raise CheckpointError(f"the checkpoint in {root} names files outside that folder; use another one")
    if draft.is_dir():
        with writing(root, "the files of the hooks"):
            move(draft, root)
            shutil.rmtree(draft.parent)


def remove_drafts(root: Path) -> None:
    """Those of saves that were killed. Until a newer checkpoint is published, one may still be needed."""
    for path in root.glob(f"{_DRAFT}*"):
        shutil.rmtree(path)


def verify(root: Path, listing: Listing) -> None:
    for name, checksum in listing["checksums"].items():
        path = root / name
        if not path.is_file() or files.checksum_of(path) != checksum:
            fault = "has changed" if path.exists() else "is missing"
            raise CheckpointError(
                f"{path}, which a hook of save_state wrote, {fault}, so the weights might not belong to the "
                "rest of the state; restore it, or load another folder"
            )


@contextlib.contextmanager
def appearing_whole(destination: Path) -> Iterator[Path]:
    """The folder to write in. A new one is made out of sight: scripts resume from the last that they see."""
    if destination.exists() or destination.is_symlink():
        yield destination
        return
    outer = destination.with_name(
        f".abreast-new-{zlib.crc32(bytes(destination.name, 'utf-8', 'replace')):08x}"
    )
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, outer)
        with writing(destination, "a checkpoint"):
            partial = stack.enter_context(hidden_folder(outer))
        yield partial
        with writing(destination, "a checkpoint"):
            move(partial, destination)


def move(source: Path, target: Path) -> None:
    """By renaming. A folder is merged into one that exists, with its checkpoints last."""
    if not (source.is_dir() and not source.is_symlink() and target.is_dir()):
        try:
            source.replace(target)
        except OSError:
            if not (source.is_dir() and target.is_dir()):  # or else another process has just made it
                raise
        else:
            files.sync(target.parent)
            return
    for path in sorted(source.iterdir(), key=lambda path: folder.is_checkpoint_name(path.name)):
        move(path, target / path.name)
    source.rmdir()


def add(source: Path, target: Path, left_out: Collection[str], replaces: bool) -> None:
    """Give `target` the files of `source`, which is of no use afterwards."""
    folders = [target]
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source).as_posix()
        if path.is_dir() and not path.is_symlink():
            folders.append(target / name)
            make_folder(folders[-1])
        elif name not in left_out:
            _twice(functools.partial(os.replace if replaces else _add_if_absent, path, target / name))
    for path in folders:
        files.sync(path)


def make_folder(path: Path) -> None:
    """Inside a folder that the main process may be moving into place."""
    _twice(functools.partial(path.mkdir, parents=True, exist_ok=True))


def _twice(make_entry: Callable[[], object]) -> None:
    """A rename replaces a folder that is still empty, and an entry that is being made in it then fails."""
    try:
        make_entry()
    except FileNotFoundError:
        make_entry()


def _add_if_absent(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):  # it is there, or the file system has no hard links
        if not os.path.lexists(target):
            source.replace(target)


def _remove_if_empty(path: Path) -> None:
    if path.is_dir() and not any(path.iterdir()):
        path.rmdir()
