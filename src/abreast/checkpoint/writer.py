"""The stages that take a snapshot to the disk: write a draft, commit it, and prune older checkpoints."""

import contextlib
import secrets
from collections.abc import Collection, Mapping
from typing import NamedTuple

from abreast.checkpoint.format import catalog
from abreast.checkpoint.format.snapshot import Snapshot, WrittenFiles
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.storage import Draft, draft_in, files, manifests, prune, writing
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.relay import relayed
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import WorkerGroup
from abreast.comm.stages import Stages

_WHAT = "a checkpoint"


class NewCheckpoint(NamedTuple):
    """The names that the leading worker chooses for a checkpoint, and tells the others."""

    name: str
    in_draft: str  # where its files are written, relative to the folder of checkpoints
    token: str  # as in `Draft`
    id: str
    owner: str
    foreign: str  # the newest checkpoint of another run in the same folder, or ""


class CheckpointWriter:
    """Writes one snapshot as a new checkpoint in `root`, and prunes the run's checkpoints there to `keep`.

    All workers that have a part call `begin` and then `write`. Between the two, their leader locks `root`.
    The `skipped` checkpoints, given as resolved paths, do not count towards `keep`.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        root: AnyPath,
        snapshot: Snapshot,
        lineage: Lineage,
        keep: int | None,
        skipped: Collection[AnyPath] = (),
    ) -> None:
        self._workers = workers
        self._root = root.absolute()  # the script may change its working directory meanwhile
        self._snapshot, self._lineage, self._keep, self._skipped = snapshot, lineage, keep, skipped
        self._draft: Draft | None = None  # only the leader has one
        self._own_checkpoints: dict[AnyPath, Manifest] = {}  # newest first
        self._open = contextlib.ExitStack()

    def begin(self, peers: Stages) -> None:
        """Open the draft, and a way to it for the workers that do not see it."""
        try:
            target = peers.stage("making a folder", self._open_draft)[0]
            assert target is not None
            self.target = target
            are_apart = peers.stage("looking at the folder", self._is_apart)
            needs_relay = any(are_apart) if self._snapshot.leads else self._was_apart
            self._view = self._open.enter_context(relayed(self._workers, self._root, target.id, needs_relay))
            if target.foreign:
                self._lineage.warn_of_foreign(self._root / target.foreign)
        except BaseException:
            self._open.close()
            raise

    def write(self, peers: Stages) -> None:
        """Write, commit and prune, in the loop's thread or in the background."""
        with self._open:
            try:
                everyone = peers.stage("writing", self._write_own_files)
                peers.stage("publishing", lambda: self._commit(everyone))
                peers.stage("pruning", self._prune)
            except Exception:
                peers.stage("cleaning up", self._open.close)
                raise

    def _open_draft(self) -> NewCheckpoint | None:
        if not self._snapshot.leads:
            return None
        with writing(self._root, _WHAT):
            self._draft = draft = self._open.enter_context(self._make_draft())
            draft.check_moves_folders()
            found = catalog.manifests_in(self._root)
            self._own_checkpoints = own = self._lineage.select_own(found)
            name = self._choose_name()
            folder = draft.for_large_files(f"{name}/{catalog.MANIFEST}") / name
        foreign = next((path.name for path in found if path not in own), "")
        in_draft, owner = files.name_within(draft.home, folder), self._lineage.choose_owner(own)
        return NewCheckpoint(name, in_draft, draft.token, secrets.token_hex(8), owner, foreign)

    def _make_draft(self) -> Draft:
        return draft_in(self._root)

    def _choose_name(self) -> str:
        return catalog.next_name(self._root, self._snapshot.step)

    def _is_apart(self) -> bool:
        """Say whether this worker has files to write, and does not see the leader's folder."""
        snapshot = self._snapshot
        self._was_apart = snapshot.has_files and not (
            snapshot.leads or (self._root / self.target.token).exists()
        )
        return self._was_apart

    def _write_own_files(self) -> WrittenFiles:
        with writing(self._root, _WHAT):
            return self._snapshot.write(self._view / self.target.in_draft)

    def _make_manifest(self, everyone: list[WrittenFiles]) -> Manifest:
        return self._snapshot.make_manifest(self.target.id, self.target.owner, everyone)

    def _commit(self, everyone: list[WrittenFiles]) -> None:
        if self._draft is None:
            return
        manifest, folder = self._make_manifest(everyone), self._draft.path / self.target.name
        with writing(self._root, _WHAT):
            folder.mkdir(exist_ok=True)
            catalog.write_manifest(folder, manifest)
            self._draft.commit()
        self._own_checkpoints = {self._root / self.target.name: manifest} | self._own_checkpoints

    def _prune(self) -> None:
        if self._keep is not None:
            prune_own(self._own_checkpoints, self._keep, self._skipped)
        self._open.close()


def prune_own(checkpoints: Mapping[AnyPath, Manifest], keep: int, skipped: Collection[AnyPath] = ()) -> None:
    """Delete a run's checkpoints, given newest first, that are older than its `keep` newest usable ones."""
    paths = list(checkpoints)
    usable = [path for path in paths if path.resolve() not in skipped]
    if len(usable) >= keep:
        num_kept = paths.index(usable[keep - 1]) + 1
        prune(paths, num_kept, lambda path: path in usable and manifests.is_finite(checkpoints[path]))
