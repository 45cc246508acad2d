"""Fetching remote files for code that can read only local ones, such as the stock Trainer or a hook."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from abreast.checkpoint.storage import files, hidden_folders
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.checkpoint.storage.write_errors import writing
from abreast.comm import Call, Op, WorkerGroup


def local_copy(
    workers: WorkerGroup, folder: AnyPath, is_wanted: Callable[[str], bool], until: contextlib.ExitStack
) -> Path:
    """Return a local folder itself, or a temporary copy of a remote one's wanted files. All workers call it.

    Workers that share a temporary folder share one copy. So close `until` only once all have read it.
    """
    call, own = Call(Op.LOAD, "fetching files"), None
    with workers.fail_together(call):
        if isinstance(folder, RemotePath):
            own = until.enter_context(hidden_folders.scratch()) / folder.name
            own.mkdir()
    offered = [path for path in workers.all_gather_object(call, own).values() if path is not None]
    with workers.fail_together(call):  # all choose before any goes on
        chosen = folder if isinstance(folder, Path) else next(filter(Path.exists, offered))
    with workers.fail_together(call, patient=True), writing(chosen, "a temporary copy"):
        if chosen == own:
            for name in filter(is_wanted, files.versions_under(folder)):
                files.copy(files.inside(folder, name), chosen / name)
    return chosen
