"""Which checkpoints of a folder a run may prune.

Every run has a random id, and inherits the ids of the checkpoint that it continues. A checkpoint's *owner* is
the id of the run that first saved into its folder, of those in its line. So all continuations of that
run may prune there, and a run that only shares an ancestor with it may not.
"""

import secrets

from abreast.checkpoint.format import catalog
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import warn


class Lineage:
    """The ids of a run and of those that it continues. Worker 0's count, and `share` tells the others."""

    def __init__(self, own_id: str | None = None) -> None:
        self._own_id = own_id or secrets.token_hex(8)
        self.ids = [self._own_id]
        self._warned_of: set[AnyPath] = set()

    def continue_from(self, path: AnyPath, loaded: Manifest, inherited: list[str] | None) -> None:
        """Inherit the ids of a loaded checkpoint.

        If it lists none, as in format 1, inherit all the checkpoints in its folder that have no owner.
        """
        if inherited is None:
            beside = [loaded, *catalog.manifests_in(path.parent).values()]
            inherited = [manifest["id"] for manifest in beside if "owner" not in manifest]
        if not set(inherited) <= set(self.ids):  # a run that goes back to its own past keeps all its ids
            self.ids = list(dict.fromkeys([*inherited, self._own_id]))

    def share(self, workers: WorkerGroup) -> None:
        self._own_id, self.ids = workers.all_gather_object(
            Call(Op.LOAD, "lineage"), (self._own_id, self.ids)
        )[0]

    def select_own(self, manifests: dict[AnyPath, Manifest]) -> dict[AnyPath, Manifest]:
        """Pick the checkpoints that this run may prune."""
        return {path: found for path, found in manifests.items() if self._owner_of(found) in self.ids}

    def choose_owner(self, own: dict[AnyPath, Manifest]) -> str:
        """Return the owner for a new checkpoint, given this run's others in its folder, newest first."""
        return next(map(self._owner_of, own.values()), self._own_id)

    def warn_of_foreign(self, foreign: AnyPath) -> None:
        """Warn, once for each folder, that it holds a checkpoint of another run."""
        if foreign.parent not in self._warned_of:
            self._warned_of.add(foreign.parent)
            warn(
                f"{foreign.parent} has checkpoints of a run that this one does not continue. They are never "
                "pruned, but run.load takes the newest, which will be this run's. To continue the other "
                f"run, load {foreign}; otherwise save into a folder of this run's own"
            )

    def _owner_of(self, manifest: Manifest) -> str:
        return str(manifest.get("owner", manifest["id"]))
