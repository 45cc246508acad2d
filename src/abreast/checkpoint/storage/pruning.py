"""Deleting old checkpoints, so that none is ever seen in part."""

from collections.abc import Callable, Collection, Sequence

from abreast.checkpoint.storage import files, hidden_folders, uploads
from abreast.checkpoint.storage.remote import AnyPath, RemotePath, StoreError


def prune(
    checkpoints: Sequence[AnyPath],
    keep: int,
    is_finite: Callable[[AnyPath], bool],
    spared: Collection[AnyPath] = (),
) -> None:
    """Delete all but the first `keep` of these folders, which are given newest first.

    The newest one whose weights are finite stays in any case, and so do the `spared` ones. A folder that
    cannot be deleted gets a warning, and no error.
    """
    if len(checkpoints) <= keep:
        return
    last_finite = next(filter(is_finite, checkpoints), None)
    for path in reversed(checkpoints[keep:]):
        if path == last_finite or path in spared:
            continue
        try:
            _remove(path)
        except (OSError, StoreError) as error:
            if isinstance(error, StoreError) or files.is_there(path):  # the script may have moved it away
                hidden_folders.warn_of_undeletable(path, error)


def is_gone(checkpoint: AnyPath) -> bool:
    """Say whether a checkpoint has been pruned, or is being so."""
    if isinstance(checkpoint, RemotePath) and checkpoint in uploads.unfinished_in(checkpoint.parent):
        return True
    return not files.is_there(checkpoint)


def _remove(path: AnyPath) -> None:
    if isinstance(path, RemotePath):
        uploads.remove(path)
    else:
        hidden_folders.remove(path.rename(path.with_name(hidden_folders.new_name(hidden_folders.PRUNING))))
