"""The way of one snapshot to the disk. It is the same in the loop's thread and in the background."""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abreast.checkpoint import folder, locations
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.shards import Written
from abreast.checkpoint.snapshot import Snapshot
from abreast.checkpoint.writing import SaveError, check_can_rename, hidden_folder, writing
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.peers import Peers

_WHAT = "a checkpoint"


class Names(NamedTuple):
    """What worker 0 chooses for a new checkpoint."""

    partial: str
    final: str
    identity: str
    owner: str
    foreign: str  # the newest checkpoint of another run in the same folder, if there is one


class Saving:
    """Making it is a call of all workers, in which worker 0 takes the folder. `write` gives it back."""

    def __init__(self, group: WorkerGroup, root: Path, snapshot: Snapshot, lineage: Lineage) -> None:
        self._rank, self._timeout = group.rank, group.watch.timeout
        self._root = root.absolute()  # the script may change its working directory meanwhile
        self._snapshot = snapshot
        self._own_checkpoints: list[Path] = []  # newest first
        with contextlib.ExitStack() as stack:
            with group.fail_together(Call(Op.SAVE, "making a folder"), patient=True), writing(root, _WHAT):
                own = self._begin(stack, lineage) if group.rank == 0 else None
            names = group.all_gather_object(Call(Op.SAVE, "folder made"), own)[0]
            assert names is not None
            if names.foreign:
                lineage.warn_of(root / names.foreign)
            self.names = names
            self._holding_folder = stack.pop_all()

    def write(self, peers: Peers, choose_pruned: Callable[[list[Path]], list[Path]]) -> None:
        """`choose_pruned` gets this run's checkpoints, from the new one on."""
        with self._holding_folder:
            try:
                everyone = peers.stage("writing", self._write_own_files)
                peers.stage("publishing", lambda: self._publish(everyone))
                peers.stage("checking", self._check_is_visible)
                peers.stage("pruning", lambda: self._prune(choose_pruned))
            except Exception:
                peers.stage("cleaning up", self.abandon)
                raise

    def abandon(self) -> None:
        """Remove what is unfinished, and let other jobs write."""
        self._holding_folder.close()

    def _begin(self, stack: contextlib.ExitStack, lineage: Lineage) -> Names:
        partial = stack.enter_context(hidden_folder(self._root))
        check_can_rename(partial)
        manifests = folder.manifests_in(self._root)
        self._own_checkpoints = [path for path, manifest in manifests.items() if lineage.owns(manifest)]
        final, foreign = folder.next_name(self._root, self._snapshot.step), lineage.foreign(manifests)
        owner = lineage.choose_owner(manifests)
        return Names(partial.name, final, secrets.token_hex(8), owner, foreign.name if foreign else "")

    def _write_own_files(self) -> Written:
        partial = self._root / self.names.partial
        if self._snapshot.has_files and not locations.comes_into_view(partial, self._timeout):
            raise locations.not_shared(self._rank, f"does not see {partial}, which worker 0 has")
        with writing(self._root, _WHAT):
            return self._snapshot.write(partial)

    def _publish(self, everyone: list[Written]) -> None:
        if self._rank == 0:
            names, content = self.names, self._snapshot.describe(everyone)
            with writing(self._root, _WHAT):
                identity = {"id": names.identity, "owner": names.owner}
                folder.publish(self._root / names.partial, names.final, identity | content)

    def _check_is_visible(self) -> None:
        """A worker that has written into the folder has seen it already."""
        if not self._snapshot.has_files:
            path = self._root / self.names.final
            locations.await_manifest(path, self.names.identity, self._rank, self._timeout)

    def _prune(self, choose_pruned: Callable[[list[Path]], list[Path]]) -> None:
        if self._rank:
            return
        final = self._root / self.names.final
        for path in choose_pruned([final, *self._own_checkpoints]):
            try:
                folder.delete(path)
            except OSError as error:
                raise SaveError(
                    f"{final} is whole, but {path} cannot be pruned ({error.strerror}); remove it by hand, "
                    "or save with keep=None"
                ) from error
        self.abandon()
