"""Paths of files that this machine cannot open itself: those in a bucket, or on worker 0's disk."""

import abc
import fnmatch
import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from abreast.errors import CheckpointError

Write = Callable[[Any], object]
"""Appends bytes, or any other buffer, to a file."""


class StoreError(CheckpointError):
    """A store has not answered, or has refused. It is no `OSError`, since it says nothing about the files."""


class Store(abc.ABC):
    """Keeps files under keys. A folder exists as long as there is a file below it."""

    max_read: int  # bytes

    @abc.abstractmethod
    def describe(self, key: PurePosixPath) -> str:
        """Name a file for the user."""

    @abc.abstractmethod
    def size(self, key: PurePosixPath) -> int | None:
        """Give a file's size, or None for a folder. Raises `FileNotFoundError` if there is neither."""

    @abc.abstractmethod
    def names_in(self, key: PurePosixPath) -> list[str]:
        """List the files and folders in a folder. Anything else has none."""

    @abc.abstractmethod
    def versions_under(self, key: PurePosixPath) -> dict[str, str]:
        """Find all files below a folder by their relative names, each with a text that changes with it."""

    @abc.abstractmethod
    def read(self, key: PurePosixPath, start: int, stop: int) -> bytes: ...

    @abc.abstractmethod
    def creating(self, key: PurePosixPath, size: int) -> AbstractContextManager[Write]:
        """Return a context that writes a file of about this size."""


@dataclass(frozen=True)
class RemotePath:
    """A file or folder in a `Store`, with those methods of `Path` that only read."""

    store: Store
    key: PurePosixPath

    def __str__(self) -> str:
        return self.store.describe(self.key)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=PurePosixPath(os.path.normpath(self.key / name)))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.parent)

    def resolve(self) -> "RemotePath":
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "folder"

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.store.names_in(self.key))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Find what matches a name, or the files that match a pattern with folders. It takes one listing."""
        depth = pattern.count("/")
        for name in self.versions() if depth else self.store.names_in(self.key):
            if name.count("/") == depth and fnmatch.fnmatchcase(name, pattern):
                yield self / name

    def versions(self) -> dict[str, str]:
        """Do as `Store.versions_under` does."""
        return self.store.versions_under(self.key)

    def open(self, mode: str) -> io.RawIOBase:
        """Open a file for reading. Each read asks the store for just its own bytes, which must exist."""
        assert mode == "rb"
        return _Reader(self)

    def _kind(self) -> str | None:
        try:
            return "folder" if self.store.size(self.key) is None else "file"
        except FileNotFoundError:
            return None


AnyPath = Path | RemotePath


class _Reader(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        store, room, filled = self._path.store, memoryview(buffer).cast("B"), 0
        while wanted := min(len(room) - filled, store.max_read):
            data = store.read(self._path.key, self._position, self._position + wanted)
            room[filled : filled + len(data)] = data
            filled, self._position = filled + len(data), self._position + len(data)
            if len(data) < wanted:
                break
        return filled
