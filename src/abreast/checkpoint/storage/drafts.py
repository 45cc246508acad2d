"""Opening a draft for any kind of folder, alone or with all workers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from abreast.checkpoint.storage import files, hidden_folders, uploads
from abreast.checkpoint.storage.draft import Draft
from abreast.checkpoint.storage.folder_draft import FolderDraft
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.checkpoint.storage.uploads import Upload
from abreast.checkpoint.storage.write_errors import writing
from abreast.comm import Call, Op, WorkerGroup


def draft_in(home: AnyPath, purpose: str = "") -> Draft:
    """Make a draft of files that are to appear in `home`."""
    return Upload(home, purpose) if isinstance(home, RemotePath) else FolderDraft(home, purpose)


def draft_of(folder: AnyPath, purpose: str = "") -> Draft:
    """Make a draft as `draft_in` does. On a disk, a folder that is new appears only with all its files."""
    return Upload(folder, purpose) if isinstance(folder, RemotePath) else FolderDraft.of(folder, purpose)


def finish_commits(home: AnyPath) -> None:
    """Finish the commits that killed jobs have begun in a folder. A reader calls it, and needs no lock."""
    if isinstance(home, RemotePath):
        uploads.finish_commits(home)
    else:
        hidden_folders.finish_commits(home)


@contextlib.contextmanager
def shared_draft(
    workers: WorkerGroup, folder: AnyPath, what: str, *, of_folder: bool = False, purpose: str = ""
) -> Iterator[tuple[Draft | None, Path]]:
    """Make a draft in or of a folder on worker 0, and give all workers its path, which some may not see."""
    with contextlib.ExitStack() as stack:
        draft = None
        with workers.fail_together(Call(Op.SAVE, "making a folder"), patient=True), writing(folder, what):
            if workers.rank == 0:
                draft = stack.enter_context((draft_of if of_folder else draft_in)(folder, purpose))
        base = folder.resolve() if isinstance(folder, Path) else Path(os.sep)
        own = os.path.relpath(draft.path.resolve(), base) if draft else ""
        name = workers.all_gather_object(Call(Op.SAVE, "folder made"), own)[0]
        with workers.fail_together(Call(Op.SAVE, "cleaning up"), patient=True), stack:
            yield draft, Path(os.path.normpath(base / name))


def try_folder(workers: WorkerGroup, root: AnyPath) -> list[int]:
    """Raise on all workers unless checkpoints can be saved in `root`, and list those that do not see it.

    It leaves nothing behind, not even `root`.
    """
    levels_up = 0
    with workers.fail_together(Call(Op.SAVE, "ending the trial")), contextlib.ExitStack() as stack:
        with workers.fail_together(Call(Op.SAVE, "trying the folder"), patient=True), writing(root, "a file"):
            token = ""
            if workers.rank == 0:
                while isinstance(root, Path) and not _above(root, levels_up).exists():
                    levels_up += 1
                draft = stack.enter_context(draft_in(_above(root, levels_up), "a trial"))
                draft.check_moves_folders()
                token = draft.token
        levels_up, token = workers.all_gather_object(Call(Op.SAVE, "folder tried"), (levels_up, token))[0]
        with workers.fail_together(Call(Op.SAVE, "looking at the folder")):
            sees = (_above(root, levels_up) / token).exists()
            if isinstance(root, RemotePath) and sees:  # each machine may have other credentials
                files.write((root / token).parent / f"worker-{workers.rank}", [])
        everyone = workers.all_gather_object(Call(Op.SAVE, "folder seen"), sees)
    return [rank for rank, other in everyone.items() if not other]


def _above(path: AnyPath, levels: int) -> AnyPath:
    return _above(path.absolute().parent, levels - 1) if levels else path
