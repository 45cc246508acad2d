"""Choosing the checkpoint to load, with all workers: the newest that is whole and has finite weights."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from abreast.checkpoint.storage import files, manifests, pruning
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.relay import as_worker_0_sees
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.checkpoint.storage.write_errors import Damaged
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError, warn

_MAX_SEARCHES = 200


class _Pruned(Exception):
    """Another job has deleted or replaced the checkpoint that was being read."""


def use_newest(
    workers: WorkerGroup,
    root: AnyPath,
    find: Callable[[AnyPath], list[AnyPath]],
    read_manifest: Callable[[AnyPath], Manifest],
    use: Callable[[AnyPath, Manifest], object],
    warn: Callable[[str], None] = warn,
) -> AnyPath | None:
    """Call `use` with the best checkpoint, and return its path, or None if `root` has no checkpoint.

    Every worker calls it. `find(root)` lists the candidates on worker 0, newest first. Those that are skipped
    get a warning. `use` may raise `Damaged` on all workers, before it has changed anything, to skip one more.
    If a checkpoint is pruned while it is read, the search begins again. A worker that does not see the
    checkpoint gets a path through worker 0, which works only inside `use`.
    """
    for search in range(_MAX_SEARCHES):
        with workers.fail_together(Call(Op.LOAD, "choosing"), patient=True):
            found = find(root) if workers.rank == 0 else []
            changed_at = {path.parent: _changed_at(path.parent) for path in found}
        own = [files.name_within(root, path) for path in found]
        names = workers.all_gather_object(Call(Op.LOAD, "chosen"), own)[0]
        if not names and search:
            raise CheckpointError(f"{root} was deleted while it was being read; load a newer checkpoint")
        if not names:
            return None
        with contextlib.suppress(_Pruned):
            return _Search(workers, read_manifest, use, warn, changed_at).use_best(root, names)
    raise CheckpointError(
        f"another job prunes the checkpoints in {root} faster than they can be read; have it keep more"
    )


def _changed_at(folder: AnyPath) -> int | None:
    try:
        return None if isinstance(folder, RemotePath) else folder.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@dataclass
class _Search:
    """One attempt of `use_newest`, over the checkpoints that worker 0 has listed."""

    workers: WorkerGroup
    read_manifest: Callable[[AnyPath], Manifest]
    use: Callable[[AnyPath, Manifest], object]
    warn: Callable[[str], None]
    changed_at: dict[AnyPath, int | None]  # on worker 0, of the folders that hold the checkpoints

    def use_best(self, root: AnyPath, names: list[str]) -> AnyPath:
        """Use the first checkpoint that is whole and finite, or else the first that is whole."""
        problems: list[str] = []
        not_finite: list[AnyPath] = []
        for needs_finite, candidates in ((True, [root / name for name in names]), (False, not_finite)):
            for path in candidates:
                try:
                    if not self._try(path, needs_finite):
                        not_finite.append(path)
                        continue
                except Exception as error:
                    self._raise_unless_damaged(path, error)
                    problems.append(str(error))
                    self.warn(f"skipping a damaged checkpoint: {error}")
                    continue
                if not_finite:
                    self._warn_of_not_finite(not_finite[0], path, needs_finite)
                return path
        raise CheckpointError(
            f"no checkpoint in {root} is whole: {problems[0]}; restore one, or move it away"
        )

    def _warn_of_not_finite(self, newest: AnyPath, taken: AnyPath, is_finite: bool) -> None:
        if is_finite:
            self.warn(
                f"{newest} has weights that are not finite (NaN or infinity), so {taken} is used, the last "
                "checkpoint without. Find out why training diverged, or it may do so again"
            )
        else:
            self.warn(
                f"{taken} has weights that are not finite (NaN or infinity), and no better one was found"
            )

    def _raise_unless_damaged(self, path: AnyPath, error: Exception) -> None:
        """Return if all workers have found the checkpoint damaged, and otherwise raise on all.

        Every worker has an error here, though not always the same one.
        """
        if self.workers.failure is not None:
            raise error
        is_damaged = isinstance(error, Damaged)
        # A commit beside the checkpoint may have replaced files that belong to it, as those of hooks do.
        is_overtaken = is_damaged and self.changed_at.get(path.parent) != _changed_at(path.parent)
        with self.workers.fail_together(Call(Op.LOAD, "looking again")):
            own = (self.workers.rank == 0 and (is_overtaken or pruning.is_gone(path)), is_damaged)
        everyone = self.workers.all_gather_object(Call(Op.LOAD, "failed"), own)
        if everyone[0][0]:
            raise _Pruned from error
        if not all(damaged for _, damaged in everyone.values()):
            raise error

    def _try(self, path: AnyPath, needs_finite: bool) -> bool:
        """Verify and use a checkpoint, or return False if its weights are not finite though they must be."""
        workers = self.workers
        with workers.fail_together(Call(Op.LOAD, "reading the manifest"), patient=True):
            own = self.read_manifest(path) if workers.rank == 0 else self._manifest_if_seen(path)
        identity = own and own["id"]
        with as_worker_0_sees(workers, Call(Op.LOAD, "manifest read"), path, identity) as view:
            with workers.fail_together(Call(Op.LOAD, "reading worker 0's manifest")):
                manifest = own if own is not None and view is path else self.read_manifest(view)
            if needs_finite and not manifests.is_finite(manifest):
                return False
            self._verify(view, manifest)
            self.use(view, manifest)
        return True

    def _manifest_if_seen(self, path: AnyPath) -> Manifest | None:
        """Read the manifest of a checkpoint that this machine may lack, or have only remains of."""
        try:
            return self.read_manifest(path) if path.exists() else None
        except Damaged:
            return None

    def _verify(self, path: AnyPath, manifest: Manifest) -> None:
        """Check all checksums, with the files shared out among the workers by size."""
        entries = sorted(manifest["files"].items(), key=lambda item: (-item[1]["bytes"], item[0]))
        with self.workers.fail_together(Call(Op.LOAD, "verifying"), patient=True):
            for name, entry in entries[self.workers.rank :: self.workers.size]:
                files.verify(path, name, entry)
