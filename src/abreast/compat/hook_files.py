"""The files that the hooks of `save_state` write, which scripts read straight from the folder of the state.

Hooks write into the draft of that folder, so their files are committed together with the checkpoint, which
lists their checksums.
"""

import os
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import torch

from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.storage import Damaged, Draft, draft_in, files
from abreast.checkpoint.storage.remote import AnyPath, RemotePath

SaveHook = Callable[[list[torch.nn.Module], list[State], str], object]

_HOOKS = ".abreast-hooks"


class HookListing(TypedDict):
    """The checksums of the hooks' files, as a checkpoint stores them."""

    checksums: dict[str, int]
    draft: NotRequired[str]  # older checkpoints name a folder in which the files may still wait


def write(
    hooks: Sequence[SaveHook],
    models: list[torch.nn.Module],
    weights: list[State],
    draft: Path,
    state: AnyPath,
) -> None:
    """Run the hooks, which pop the `weights` that they save, and leave their files in the draft of `state`.

    Their folder has the name of `state`, since they read the step from that, or name other files by it. What
    they put beside it is committed at once.
    """
    own = draft / _HOOKS / (state.name or "state")
    own.mkdir(parents=True)
    for hook in hooks:
        hook(models, weights, str(own))
    files.sync_all(own.parent)
    _move_content(own, draft)
    if any(own.parent.iterdir()):
        with draft_in(state.parent, f"beside {draft}") as beside:
            _move_content(own.parent, beside.path)
            beside.commit()
    else:
        own.parent.rmdir()


def listing_of(draft: Path) -> HookListing:
    return {"checksums": {n: files.entry_of(path)["crc32"] for n, path in files.files_under(draft).items()}}


def drop_conflicts(draft: Draft, mains: Collection[str], replaces: bool) -> None:
    """Take out of another process's draft the files that must not replace the main process's.

    The main process's files, `mains`, must stay, since its checkpoint has their checksums. Unless `replaces`,
    they are not known yet, so files are only added where there are none, at once.
    """
    for name, path in files.files_under(draft.path).items():
        if name in mains or (not replaces and _add_if_absent(path, files.inside(draft.home, name))):
            path.unlink()


def verify(state: AnyPath, listing: HookListing) -> None:
    """Raise `Damaged` unless the hooks' files are those that belong to the checkpoint."""
    for name, checksum in listing["checksums"].items():
        path = files.inside(state, name)
        if not path.is_file() or files.entry_of(path)["crc32"] != checksum:
            fault = "has changed" if path.exists() else "is missing"
            raise Damaged(
                f"{path}, which a hook of save_state wrote, {fault}, so the weights might not belong to the "
                "rest of the state"
            )


def commit_waiting(state: AnyPath, listing: HookListing) -> None:
    """Commit the files that a killed save has left in the folder which its checkpoint names, if any."""
    if (
        "draft" in listing
        and isinstance(state, Path)
        and files.is_folder(waiting := files.inside(state, listing["draft"]))
    ):
        with draft_in(state) as draft:
            shutil.copytree(waiting, draft.path, symlinks=True, dirs_exist_ok=True)
            files.sync_all(draft.path)
            draft.commit(obsolete=[waiting.parent])


def _move_content(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        shutil.move(path, target / path.name)
    source.rmdir()


def _add_if_absent(source: Path, target: AnyPath) -> bool:
    """Give a file a second name, unless that is taken. Returns whether there is a file at `target` now."""
    if isinstance(target, RemotePath):
        return target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # it is there, or the file system has no hard links
        return os.path.lexists(target)
    return True
