"""A local folder that stands in for a Trainer's `output_dir` if that is a URL.

transformers, its callbacks and subclasses write logs, model cards and metrics with Python's own `open`.
"""

import contextlib
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from abreast._util.overrides import replaced
from abreast._util.paths import as_url
from abreast.checkpoint.storage import (
    AnyPath,
    Location,
    RemotePath,
    draft_in,
    files,
    find_folder,
    hidden_folders,
)
from abreast.hf.checkpoint_folders import TENSOR_SUFFIXES

_NOT_FETCHED = ("checkpoint-", ".abreast-")


class OutputMirror:
    """Replaces the URL while a method of the Trainer runs, and uploads what has been written meanwhile."""

    def __init__(self) -> None:
        self._folders: dict[RemotePath, Path] = {}
        self._uploaded: dict[RemotePath, dict[str, str]] = {}  # the files' versions
        self._scratch = contextlib.ExitStack()
        weakref.finalize(self, _close_in, os.getpid(), self._scratch)

    @contextlib.contextmanager
    def installed(self, args: Any) -> Iterator[None]:
        if args is None or as_url(args.output_dir) is None:
            yield
            return
        root = find_folder(args.output_dir)
        if isinstance(root, RemotePath) and root not in self._folders:
            self._folders[root] = self._scratch.enter_context(hidden_folders.scratch()) / root.name
            self._download(root)
        with replaced(args, output_dir=str(self.local(root))):
            yield
        self.upload(args.process_index)

    def _download(self, root: RemotePath) -> None:
        """Fetch what earlier jobs have left, apart from weights, since a script may append to it."""
        (folder := self._folders[root]).mkdir()
        for name in root.versions():
            if not (name.startswith(_NOT_FETCHED) or name.endswith(TENSOR_SUFFIXES)):
                files.copy(root / name, files.inside(folder, name))
        self._uploaded[root] = files.versions_under(folder)

    def real(self, given: Location) -> AnyPath:
        """Return the place that a path stands for, which is another only inside a mirror."""
        path = find_folder(given)
        for root, folder in self._folders.items():
            if isinstance(path, Path) and path.is_relative_to(folder):
                return root / str(path.relative_to(folder))
        return path

    def as_given(self, folder: str) -> str:
        return str(real) if isinstance(real := self.real(folder), RemotePath) else folder

    def local(self, path: AnyPath) -> AnyPath:
        """Return the place that stands for a path, which is another only if that has a mirror."""
        for root, folder in self._folders.items():
            if (
                isinstance(path, RemotePath)
                and path.store == root.store
                and path.key.is_relative_to(root.key)
            ):
                return folder / path.key.relative_to(root.key)
        return path

    @contextlib.contextmanager
    def showing(self, remote: AnyPath, copy: Path) -> Iterator[None]:
        """Move the local copy of an uploaded folder into the mirror for a while, where it may be changed."""
        if not isinstance(place := self.local(remote), Path) or place == remote:
            yield
            return
        self.upload(0)
        shutil.rmtree(place, ignore_errors=True)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(copy, place)
        self._uploaded = {root: files.versions_under(folder) for root, folder in self._folders.items()}
        try:
            yield
            self.upload(0)
        finally:
            shutil.rmtree(place, ignore_errors=True)
            for root, folder in self._folders.items():
                self._uploaded[root] = {
                    n: v for n, v in self._uploaded[root].items() if not (folder / n).is_relative_to(place)
                }

    def upload(self, rank: int) -> None:
        """Upload the files that have changed since the last call, and delete those that are gone."""
        for root, folder in self._folders.items():
            before, now = self._uploaded.get(root, {}), files.versions_under(folder)
            if now == before:
                continue
            with draft_in(root, f"the output of worker {rank}") as draft:
                for name in (name for name, version in now.items() if before.get(name) != version):
                    files.copy(folder / name, draft.path / name)
                draft.commit(obsolete=[root / name for name in before.keys() - now.keys()])
            self._uploaded[root] = now


def mirrored(name: str) -> Callable[..., Any]:
    """Make a method of `TrainerMixin` that runs the Trainer's method of this name with the mirror."""

    def method(trainer: Any, *args: Any, **options: Any) -> Any:
        with trainer._mirror.installed(trainer.args):  # noqa: SLF001
            return getattr(trainer._stock, name)(*args, **options)  # noqa: SLF001

    method.__name__ = name
    return method


def _close_in(process: int, scratch: contextlib.ExitStack) -> None:
    if os.getpid() == process:  # and not in a fork, such as a loader worker
        scratch.close()
