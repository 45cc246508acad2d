"""Committing and deleting files in a bucket, which has neither renames nor locks.

Note [Commits in a bucket]: a checkpoint's files are written under their final names, and its manifest, which
comes last, is the commit. Deleting begins with the manifest. Before either, the writer leaves a *claim* on
the folder, under a hidden prefix of its own. A claimed folder with no manifest is unfinished, and the next
writer with the same purpose deletes it. That one takes the claim away first, and the owner looks for its
claim after the manifest. So if the owner is still alive, one of the two notices the other.

Files that must replace others together are first uploaded to the hidden prefix. A *journal* then lists them,
and whoever finds that copies them into place.
"""

import contextlib
import json
import posixpath
from collections.abc import Iterable
from pathlib import Path

from abreast.checkpoint.storage import documents, files, hidden_folders
from abreast.checkpoint.storage.buckets import bucket_of
from abreast.checkpoint.storage.commit import JOURNAL, NEW
from abreast.checkpoint.storage.draft import Draft
from abreast.checkpoint.storage.hidden_folders import PRUNING, FolderOrigin
from abreast.checkpoint.storage.remote import AnyPath, RemotePath, StoreError
from abreast.checkpoint.storage.write_errors import Damaged, SaveError

_CLAIM = "abreast-claim.json"
_MANIFEST = "manifest.json"  # how the names of all kinds of manifest end
_MAX_COMPARED_BYTES = 1 << 20

Claims = dict[str, str]  # the manifest of each claimed folder, both relative to the home


class Upload(Draft):
    """The draft for a folder in a bucket. Its `path` is a temporary folder, which `commit` uploads."""

    home: RemotePath

    def __init__(self, home: RemotePath, purpose: str = "") -> None:
        self.home = home
        self._claims: Claims = {}
        self._is_committed = False
        origin = FolderOrigin.here(purpose)
        _tidy(home, origin)
        self._hidden = home / hidden_folders.new_name(origin)
        self.token = f"{self._hidden.name}/{_CLAIM}"
        with contextlib.ExitStack() as stack:
            self.path = stack.enter_context(hidden_folders.scratch())
            _write_json(self._hidden / _CLAIM, self._claims)
            stack.callback(self._discard)
            if any((other / _CLAIM).exists() for other in set(_find(home, origin.purpose)) - {self._hidden}):
                raise self._overtaken()
            self._stack = stack.pop_all()

    def for_large_files(self, manifest: str | None = None) -> RemotePath:
        if manifest is not None:
            self._claim([manifest])
        return self.home

    def check_moves_folders(self) -> None:
        """Do nothing, since here the manifest makes a folder appear."""

    def commit(self, obsolete: Iterable[AnyPath] = ()) -> None:
        home, staged = self.home, files.files_under(self.path)
        present = {name for name in staged if (home / name).is_file()}
        names = [name for name in staged if not (name in present and _is_same(staged[name], home / name))]
        names.sort(key=lambda name: (name.endswith(_MANIFEST), -name.count("/")))
        manifests = [name for name in names if name.endswith(_MANIFEST)]
        gone = self._files_of(obsolete)
        waiting = [name for name in names if name in present or name in manifests]
        if len(waiting) + len(gone) < 2 or not (gone or present.intersection(names)):
            waiting = []
        self._claim(name for name in manifests if not (home / name).parent.exists())
        for name in names:
            if name in manifests:
                self._check_claim()
            files.copy(staged[name], (self._hidden / NEW if name in waiting else home) / name)
        if waiting:
            _write_json(self._hidden / JOURNAL, {"copy": waiting, "delete": gone})
            _replay(self._hidden)
        else:
            _delete(home, gone)
        self._check_claim()
        self._is_committed = True

    def _files_of(self, obsolete: Iterable[AnyPath]) -> list[str]:
        """List the files at or below these paths, of which those that the draft has too are left out."""
        found = []
        for name in (files.name_within(self.home, path) for path in obsolete):
            if not (self.path / name).exists():
                path = self.home / name
                found += [name] if path.is_file() else [f"{name}/{inner}" for inner in path.versions()]
        return found

    def _claim(self, manifests: Iterable[str]) -> None:
        if new := {posixpath.dirname(name): name for name in manifests if "/" in name}:
            self._check_claim()
            self._claims = new | self._claims
            _write_json(self._hidden / _CLAIM, self._claims)

    def _check_claim(self) -> None:
        if not (self._hidden / _CLAIM).exists():
            self._claims = {}  # the other job deletes what is unfinished
            raise self._overtaken()

    def _overtaken(self) -> SaveError:
        return SaveError(
            f"another job is writing in {self.home} at this moment. Earlier files are untouched; end that "
            "job, or give each its own folder"
        )

    def _discard(self) -> None:
        try:
            if self._is_committed or not (self._hidden / JOURNAL).exists():
                _end(self._hidden, {} if self._is_committed else self._claims)
        except StoreError as error:
            hidden_folders.warn_of_undeletable(self._hidden, error)


def remove(folder: RemotePath) -> None:
    """Delete a checkpoint, beginning with its manifests."""
    manifests = sorted((name for name in folder.versions() if name.endswith(_MANIFEST)), key=len)
    claims = {folder.name: f"{folder.name}/{manifests[0] if manifests else _MANIFEST}"}
    hidden = folder.parent / hidden_folders.new_name(PRUNING)
    _write_json(hidden / _CLAIM, claims)
    _delete(folder, manifests)
    _end(hidden, claims)


def unfinished_in(home: RemotePath) -> set[RemotePath]:
    """Find the folders that are being written or deleted, or that a killed job has left so."""
    claims = {name: manifest for hidden in _find(home) for name, manifest in _claims_of(hidden).items()}
    return {home / name for name, manifest in claims.items() if not (home / manifest).exists()}


def finish_commits(home: RemotePath) -> None:
    for hidden in _find(home):
        _replay(hidden)


def _find(home: RemotePath, *purposes: str) -> list[RemotePath]:
    """List the hidden prefixes, or those with one of these purposes."""
    origins = {path: hidden_folders.origin_of(path.name) for path in home.iterdir()}
    return [
        path for path, origin in origins.items() if origin and (not purposes or origin.purpose in purposes)
    ]


def _tidy(home: RemotePath, writer: FolderOrigin) -> None:
    finish_commits(home)
    for hidden in _find(home, writer.purpose, PRUNING.purpose):
        claims, taken_over = _claims_of(hidden), home / hidden_folders.new_name(PRUNING)
        try:
            _write_json(taken_over / _CLAIM, claims)
            _end(hidden, {})
            _end(taken_over, claims)
        except StoreError as error:
            hidden_folders.warn_of_undeletable(hidden, error)


def _end(hidden: RemotePath, claims: Claims) -> None:
    """Delete those of the claimed folders that are unfinished, and then the hidden prefix."""
    for name, manifest in claims.items():
        if not (hidden.parent / manifest).exists():
            _delete_all(hidden.parent / name)
    _delete_all(hidden)


def _delete_all(folder: RemotePath) -> None:
    _delete(folder, folder.versions())
    bucket_of(folder).delete_folders(folder.key)


def _replay(hidden: RemotePath) -> None:
    """Carry out a journal, if there is one. Another process may be doing the same."""
    if not (journal := _read_json(hidden / JOURNAL)):
        return
    copied, deleted = (_checked(hidden, journal.get(key)) for key in ("copy", "delete"))
    for name in copied:
        with contextlib.suppress(FileNotFoundError):  # the other has finished
            bucket_of(hidden).copy((hidden / NEW / name).key, (hidden.parent / name).key)
    _delete(hidden.parent, deleted)
    _delete(hidden, [JOURNAL])


def _claims_of(hidden: RemotePath) -> Claims:
    claims = _read_json(hidden / _CLAIM)
    _checked(hidden, [*claims, *claims.values()])
    return claims


def _checked(hidden: RemotePath, names: object) -> list[str]:
    if not (isinstance(names, list) and all(map(files.is_relative_name, names))):
        raise Damaged(f"{hidden} may name only files inside its own folder; delete it")
    return names


def _read_json(file: RemotePath) -> dict[str, str]:
    try:
        return dict(documents.read(file))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise Damaged(f"{file} cannot be read ({error}); delete {file.parent}") from error


def _write_json(file: RemotePath, value: object) -> None:
    files.write(file, [json.dumps(value).encode()])


def _delete(folder: RemotePath, names: Iterable[str]) -> None:
    for name in names:
        bucket_of(folder).delete((folder / name).key)


def _is_same(local: Path, remote: RemotePath) -> bool:
    is_small = files.size_of(local) == files.size_of(remote) <= _MAX_COMPARED_BYTES
    return is_small and files.entry_of(local) == files.entry_of(remote)
