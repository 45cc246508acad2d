"""A folder for the checkpoint of one process, which each save replaces, as `Accelerator.save_state` does."""

import contextlib
import secrets
from pathlib import Path

import torch

from abreast.checkpoint.checkpointer import Checkpointer, Saveable
from abreast.checkpoint.format import catalog, decode
from abreast.checkpoint.format.snapshot import Snapshot, State
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.storage import files, finish_commits, manifests
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath
from abreast.checkpoint.writer import prune_own
from abreast.comm import WorkerGroup
from abreast.errors import CheckpointError

_OWNER = "accelerator"


class _SharedLineage(Lineage):
    """The one lineage of all accelerators, which also takes over checkpoints that have no owner."""

    def __init__(self) -> None:
        super().__init__(_OWNER)

    def _owner_of(self, manifest: Manifest) -> str:
        return str(manifest.get("owner", _OWNER))


class CheckpointSlot:
    """Keeps one checkpoint in the folder `path`, and spares those of a `Run`. Nothing here communicates."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path

    def save(self, contents: Saveable, device: torch.device) -> None:
        Checkpointer(WorkerGroup(None, device), _SharedLineage()).save(contents, self.path, keep=1)

    def write_into(self, draft: Path, contents: Saveable) -> Path:
        """Write the next checkpoint into a draft of the folder. Commit that, and then call `prune`."""
        snapshot = Snapshot(*contents.collect(), contents.trained_weights())
        checkpoint = draft / catalog.next_name(self.path, snapshot.step)
        checkpoint.mkdir()
        written = snapshot.write(checkpoint)
        catalog.write_manifest(checkpoint, snapshot.make_manifest(secrets.token_hex(8), _OWNER, [written]))
        return checkpoint

    def prune(self) -> None:
        prune_own(self._own_checkpoints(), keep=1)

    def has_checkpoint(self) -> bool:
        return bool(catalog.newest_first(self.path))

    def has_finite_checkpoint(self) -> bool:
        return any(map(manifests.is_finite, self._own_checkpoints().values()))

    def candidates(self) -> list[AnyPath]:
        """List the checkpoints to try, newest first, after finishing the commit of a killed save."""
        finish_commits(self.path)
        paths = catalog.candidates(self.path)
        for path in paths:
            if path != self.path and path.is_symlink():
                raise files.linked_folder(path)
        return paths

    def verify_newest(self) -> tuple[AnyPath, Manifest] | None:
        """Return the newest checkpoint, or None if there is none. Raises `Damaged` if it is not whole."""
        for path in self.candidates()[:1]:
            manifest = catalog.read_manifest(path)
            for name, entry in manifest["files"].items():
                files.verify(path, name, entry)
            return path, manifest
        return None

    def peek(self) -> State:
        """Decode the newest checkpoint without verifying it. The result is empty if none can be read."""
        tried: list[AnyPath] = []
        while (newest := catalog.newest_first(self.path)[:1]) not in ([], tried):
            with contextlib.suppress(CheckpointError):  # it is damaged, or another process has replaced it
                return decode.read(newest[0], catalog.read_manifest(newest[0]))
            tried = newest
        return {}

    def _own_checkpoints(self) -> dict[AnyPath, Manifest]:
        return _SharedLineage().select_own(catalog.manifests_in(self.path))
