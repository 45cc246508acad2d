"""The draft for a folder on a disk, which is a hidden folder inside that."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from abreast._util.paths import real_location
from abreast.checkpoint.storage import commit, files, hidden_folders, locks
from abreast.checkpoint.storage.draft import Draft
from abreast.checkpoint.storage.hidden_folders import FolderOrigin
from abreast.checkpoint.storage.remote import AnyPath
from abreast.checkpoint.storage.write_errors import NO_SPACE, SaveError


class FolderDraft(Draft):
    """With no `purpose`, it locks the home until it is closed."""

    home: Path

    def __init__(self, home: Path, purpose: str = "") -> None:
        self.home = home = real_location(home)
        with contextlib.ExitStack() as stack:
            if not purpose:
                files.make_folder(home)
                stack.enter_context(locks.exclusive(home))
            hidden_folders.tidy(home, FolderOrigin.here(purpose))
            self._hidden = hidden_folders.make(stack, home, FolderOrigin.here(purpose))
            stack.callback(self._discard)
            self._rename_error = _make_by_renaming(self._hidden / commit.NEW)
            self.path = self._hidden / commit.NEW
            self.token = self._hidden.name
            self._stack = stack.pop_all()

    @classmethod
    def of(cls, folder: Path, purpose: str = "") -> "FolderDraft":
        """Make a draft whose `path` stands for `folder`. A new folder will appear with all its files."""
        folder = real_location(folder)
        for_new_folder = f"making {folder.name}"
        if os.path.lexists(folder):
            hidden_folders.tidy(folder.parent, FolderOrigin.here(for_new_folder))
            return cls(folder, purpose)
        draft = cls(folder.parent, for_new_folder)
        draft.path /= folder.name
        try:
            draft.path.mkdir()
        except BaseException:
            draft.close()
            raise
        return draft

    def for_large_files(self, manifest: str | None = None) -> Path:
        if manifest is not None:
            (self.path / manifest).parent.mkdir(exist_ok=True)
        return self.path

    def check_moves_folders(self) -> None:
        """Refuse a mount that cannot rename folders, as those of object stores often cannot."""
        if self._rename_error is not None:
            raise SaveError(
                f"cannot rename a folder in {self.home} ({self._rename_error.strerror}), which is how a "
                "checkpoint appears whole or not at all. Nothing was written; save on another file system, "
                "and copy"
            ) from self._rename_error

    def commit(self, obsolete: Iterable[AnyPath] = ()) -> None:
        real_home = self.home.resolve()
        gone = [self.home / real_location(Path(str(path))).relative_to(real_home) for path in obsolete]
        commit.commit(self._hidden, gone, moves_folders=self._rename_error is None)

    def _discard(self) -> None:
        """Remove the draft, unless its commit has failed half way and waits for the next reader or writer."""
        if not (self._hidden / commit.JOURNAL).exists():
            hidden_folders.remove(self._hidden)


def _make_by_renaming(folder: Path) -> OSError | None:
    """Make a folder, and return the error if the file system cannot rename one."""
    probe = folder.with_name("probe")
    probe.mkdir()
    try:
        probe.rename(folder)
    except OSError as error:
        if error.errno in NO_SPACE:
            raise
        folder.mkdir()
        return error
    return None
