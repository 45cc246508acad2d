"""A draft holds files while they are written, before anybody can see them."""

import abc
import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from abreast.checkpoint.storage.remote import AnyPath


class Draft(abc.ABC):
    """Files that are being written for the folder `home`. Write them under `path`, and then call `commit`.

    It is a context manager, which removes what was not committed. Making one first tidies up after killed
    jobs. Two jobs cannot both commit drafts without a *purpose* in one home. Drafts with different purposes
    may be written side by side.
    """

    home: AnyPath
    path: Path
    token: str  # the name of something new in the home; whoever sees it shares the home
    _stack: contextlib.ExitStack

    @abc.abstractmethod
    def for_large_files(self, manifest: str | None = None) -> AnyPath:
        """Return a folder that stands for the home as `path` does, and whose files need no uploading.

        In a bucket they are visible at once. So those of a checkpoint go into the folder of its `manifest`,
        which this reserves.
        """

    @abc.abstractmethod
    def check_moves_folders(self) -> None:
        """Refuse a home in which a folder cannot appear whole or not at all."""

    @abc.abstractmethod
    def commit(self, obsolete: Iterable[AnyPath] = ()) -> None:
        """Publish the files, which must be flushed, and take the `obsolete` ones away in the same step."""

    def close(self) -> None:
        """Remove what was not committed, and let other jobs save."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
