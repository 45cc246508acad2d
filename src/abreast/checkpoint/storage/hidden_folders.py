"""The hidden folders of drafts and of pruning: making them, and tidying up after killed jobs."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from abreast.checkpoint.storage import commit, files, locks
from abreast.checkpoint.storage.remote import AnyPath
from abreast.errors import warn

_NAME = re.compile(r"\.abreast-partial-[0-9a-f]{16}(?:-([0-9a-f]{8})-([0-9a-f]{8}))?")
_IDLE_SECONDS = 3600

_warned_of: set[AnyPath] = set()


class FolderOrigin(NamedTuple):
    """Why and on which machine a hidden folder was made, as two short hashes in its name."""

    purpose: str
    machine: str

    @classmethod
    def here(cls, purpose: str = "") -> "FolderOrigin":
        """Describe this process. The empty purpose is that of a job which holds the folder's lock."""
        return cls(_hash(purpose), _hash(socket.gethostname()))


PRUNING = FolderOrigin("f" * 8, "f" * 8)  # zeros are the hash of the empty purpose
"""The origin of a folder that is being deleted. Any process may finish deleting it."""


def new_name(origin: FolderOrigin) -> str:
    """Choose a name that was never used, since other machines may remember what an old one stood for."""
    return f".abreast-partial-{secrets.token_hex(8)}-{origin.purpose}-{origin.machine}"


def origin_of(name: str) -> FolderOrigin | None:
    """Read the origin from the name of a hidden folder, or return None for any other name."""
    found = _NAME.fullmatch(name)
    return found and FolderOrigin(found[1] or _hash(""), found[2] or "")


def make(stack: contextlib.ExitStack, home: Path, origin: FolderOrigin) -> Path:
    """Make a hidden folder and lock it. It tries again if another process tidies it away in between."""
    while True:
        path = home / new_name(origin)
        files.make_folder(path)
        if stack.enter_context(locks.holding(path)) is not False:
            return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Make a private temporary folder. If this process is killed, the next one that makes one removes it."""
    home, origin = Path(tempfile.gettempdir()), FolderOrigin.here(f"scratch {secrets.token_hex(8)}")
    tidy(home, origin)
    with contextlib.ExitStack() as stack:
        path = make(stack, home, origin)
        stack.callback(remove, path)
        path.chmod(0o700)
        (path / commit.NEW).mkdir()
        yield path / commit.NEW


def finish_commits(home: Path) -> None:
    """Finish the commits that killed jobs have begun in a folder. A reader calls it, and needs no lock."""
    for path in _find(home):
        if (path / commit.JOURNAL).exists():
            with locks.holding(path) as is_free:
                if is_free is not False:
                    commit.recover(path)
                    remove(path)


def tidy(home: Path, writer: FolderOrigin) -> None:
    """Finish or remove the drafts of killed jobs.

    A draft of another machine may be in use with no sign of it here, so it is left to the next writer with
    the same purpose, or until nothing in it has changed for an hour. The same goes for all drafts on a file
    system with no locks.
    """
    for path, origin in _find(home).items():
        with locks.holding(path) as is_free:
            is_known_dead = is_free and origin.machine == writer.machine
            is_ours_to_end = origin.purpose in (writer.purpose, PRUNING.purpose)
            if is_known_dead or (is_free is not False and (is_ours_to_end or _is_idle(path))):
                commit.recover(path)
                remove(path)


def remove(path: Path) -> None:
    """Delete a hidden folder. What cannot be deleted now is left for the next save, with a warning."""
    shutil.rmtree(path, ignore_errors=True)  # which goes on past a file that is stuck
    try:
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            shutil.rmtree(path)
    except OSError as error:
        if os.path.lexists(path):
            warn_of_undeletable(path, error)


def warn_of_undeletable(path: AnyPath, error: Exception) -> None:
    """Warn once for each folder in which something cannot be deleted."""
    if path.parent not in _warned_of:
        _warned_of.add(path.parent)
        reason = getattr(error, "strerror", None) or error
        warn(
            f"{path} is no longer needed, but cannot be deleted ({reason}). Saving goes on, "
            "and tries again each time; if it stays, close what has its files open, or remove it by hand"
        )


def _is_idle(folder: Path) -> bool:
    try:
        latest = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    except FileNotFoundError:  # somebody is at work in it
        return False
    return time.time() - latest > _IDLE_SECONDS


def _find(home: Path) -> dict[Path, FolderOrigin]:
    origins = {path: origin_of(path.name) for path in sorted(home.glob(".abreast-partial-*"))}
    return {path: origin for path, origin in origins.items() if origin is not None and _is_trusted(path)}


def _is_trusted(path: Path) -> bool:
    """Say whether a hidden folder is ours or its parent's owner's. In /tmp, anybody could plant a journal."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    owners = (path.parent.stat().st_uid, os.getuid() if hasattr(os, "getuid") else None)
    return stat.S_ISDIR(status.st_mode) and status.st_uid in owners and os.access(path, os.R_OK | os.W_OK)


def _hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
