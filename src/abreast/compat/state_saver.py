"""`save_state` and `load_state`, on the core's checkpoint format and storage.

The folder of a state holds the main process's checkpoint, the files of the hooks, `model.safetensors`, and a
folder `process-RANK` with the checkpoint of each other process.
"""

import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from abreast._torch.compiler import uncompiled
from abreast._util.parameters import are_finite
from abreast._util.paths import check_is_utf8, real_location
from abreast.checkpoint import checkpointer
from abreast.checkpoint.format.catalog import (
    MANIFEST,
    WEIGHTS,
    is_checkpoint_name,
    newest_first,
    read_manifest,
)
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.slot import CheckpointSlot
from abreast.checkpoint.storage import draft_in, draft_of, files, find_folder, locks, use_newest, writing
from abreast.checkpoint.storage.buckets import check_bucket_exists
from abreast.checkpoint.storage.local_copies import local_copy
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.relay import unrelayed
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.comm import Call, Op, WorkerGroup
from abreast.compat import hook_files
from abreast.compat.hook_files import SaveHook
from abreast.compat.numbered_folders import NumberedFolders
from abreast.compat.options import ProjectConfiguration
from abreast.compat.prepared_objects import PreparedObjects
from abreast.compat.saved_state import LoadHook, MainState, ProcessState, StateLoader
from abreast.compat.state import PartialState
from abreast.errors import CheckpointError, warn

_WHAT = "a checkpoint"
_NOT_FINITE = "not-finite"  # inside a finite state, the folder of a later one that is not


@dataclass
class StateSaver:
    """Carries out one `save_state` or `load_state`."""

    workers: WorkerGroup
    prepared: PreparedObjects
    project: ProjectConfiguration
    save_hooks: Sequence[SaveHook]
    load_hooks: Sequence[LoadHook]

    def save(self, output_dir: str | os.PathLike[str] | None) -> str:
        project, rank, numbered = self.project, self.workers.rank, NumberedFolders(self.project)
        if project.automatic_checkpoint_naming:
            output_dir = str(numbered.choose_next(rank))
        elif output_dir is None:
            raise ValueError(
                "save_state needs output_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
            )
        given = find_folder(output_dir)
        destination = real_location(given) if isinstance(given, Path) else given
        try:
            check_is_utf8(destination)
            (self._save_other if rank else self._save_main)(self._choose_folder(destination), destination)
        finally:  # hooks see the number of their own save, and a failure leaves all processes at the same one
            project.iteration += 1
        if project.automatic_checkpoint_naming and rank == 0:
            numbered.prune(given)
        return str(output_dir)

    def load(self, input_dir: str | os.PathLike[str] | None, strict: bool) -> None:
        """Load the state in a folder or, with none given, the newest numbered one that is whole."""
        workers, numbered = self.workers, NumberedFolders(self.project)
        workers.barrier(Call(Op.LOAD_STATE), everyone=True)  # the main process may still have been saving
        if input_dir is None and not self.project.automatic_checkpoint_naming:
            raise ValueError(
                "load_state needs input_dir, or a ProjectConfiguration with automatic_checkpoint_naming"
            )

        def find(root: AnyPath) -> list[AnyPath]:
            paths = []
            for state in numbered.newest_first() if input_dir is None else [root]:
                if files.is_folder(state / _NOT_FINITE):
                    paths += CheckpointSlot(state / _NOT_FINITE).candidates()
                paths += CheckpointSlot(state).candidates()
            return paths or _explain_absence(root)

        def use(path: AnyPath, manifest: Manifest) -> None:
            state, own = path.parent, ProcessState(self.prepared)
            with workers.fail_together(Call(Op.LOAD_STATE, "verifying each process's own")):
                # There is none if the main process saved alone.
                own_checkpoint = self._own_slot(unrelayed(state)).verify_newest() if workers.rank else None
            with contextlib.ExitStack() as copies:
                for_hooks = local_copy(workers, state, _is_of_hooks, copies) if self.load_hooks else state
                loader = StateLoader(self.prepared, for_hooks, self.load_hooks, strict)
                checkpointer.restore(workers, loader, path, manifest, loader.run_hooks)
            with workers.fail_together(Call(Op.LOAD_STATE, "restoring each process's own")):
                if own_checkpoint is not None:
                    checkpointer.restore(own.alone, own, *own_checkpoint)

        use_newest(
            workers, numbered.root if input_dir is None else find_folder(input_dir), find, read_manifest, use
        )
        if input_dir is None:
            numbered.continue_after_highest()

    def _choose_folder(self, destination: AnyPath) -> AnyPath:
        """Return `destination`, or its subfolder for NaN weights if those would replace finite ones."""
        slots = [CheckpointSlot(destination), *([self._own_slot(destination)] if self.workers.rank else [])]
        if not any(slot.has_finite_checkpoint() for slot in slots) or are_finite(
            self.prepared.trained_weights()
        ):
            return destination
        return files.inside(destination, f"{_NOT_FINITE}/{MANIFEST}").parent

    def _save_main(self, state: AnyPath, destination: AnyPath) -> None:
        """Commit a checkpoint, the hooks' files and `model.safetensors` together, and then prune."""
        slot = CheckpointSlot(state)
        with writing(state, _WHAT):
            draft = draft_of(state)
        with draft, writing(state, _WHAT, draft.path):
            draft.check_moves_folders()
            weights = self._run_save_hooks(draft.path, destination)
            if weights:  # as in Accelerate, the first model's take that name
                (draft.path / WEIGHTS).unlink(missing_ok=True)
            listing = hook_files.listing_of(draft.path) if self.save_hooks else None
            checkpoint = slot.write_into(draft.path, MainState(self.prepared, weights, listing))
            if weights:
                _link_or_copy(checkpoint / WEIGHTS, draft.path / WEIGHTS)  # where Accelerate has them
            with locks.in_turn(state) if state.exists() else contextlib.nullcontext():
                draft.commit(obsolete=[*_linked_weights(state), state / _NOT_FINITE])
            slot.prune()

    def _save_other(self, state: AnyPath, destination: AnyPath) -> None:
        """Save the files of a process that is not the main one, without waiting for the main one."""
        main, own = CheckpointSlot(state), self._own_slot(state)
        if self.save_hooks:
            with writing(state, _WHAT):
                draft = draft_in(state, f"the hooks of process {self.workers.rank}")
            with draft, writing(state, "the files of the hooks", draft.path):
                calls_before = self._count_collectives()
                self._run_save_hooks(draft.path, destination)
                if files.files_under(draft.path) and self._count_collectives() > calls_before:
                    warn(
                        "a hook of save_state writes files on several processes, and waits for the others. "
                        "Each process's hooks have a folder of their own until they return; if one must read "
                        "what another wrote, do that after save_state"
                    )
                with locks.in_turn(state):
                    replaces = own.path.exists() or main.has_checkpoint()
                    mains = main.peek().get("hook files", {}).get("checksums", ())
                    hook_files.drop_conflicts(draft, mains, replaces)
                    draft.commit()
        own.save(ProcessState(self.prepared), self.workers.device)

    def _own_slot(self, state: AnyPath) -> CheckpointSlot:
        """Return where this process keeps its own checkpoint, if it is not the main one."""
        path = state / f"process-{self.workers.rank}"
        if path.is_symlink():
            raise files.linked_folder(path)
        return CheckpointSlot(path)

    def _run_save_hooks(self, draft: Path, state: AnyPath) -> list[State]:
        """Run the hooks, and return the weights of the models that they have not saved themselves."""
        models = self.prepared.given_models()
        weights = [uncompiled(model).state_dict() for model in models]
        if self.save_hooks:
            hook_files.write(self.save_hooks, models, weights, draft, state)
        return weights

    def _count_collectives(self) -> int:
        return sum(group.watch.call_state().num_calls for group in (self.workers, PartialState().workers))


def _is_of_hooks(name: str) -> bool:
    """Say whether a file in the folder of a state may be one that a hook reads."""
    first = name.partition("/")[0]
    return not (is_checkpoint_name(first) or first.startswith((".abreast-", "process-")))


def _explain_absence(root: AnyPath) -> NoReturn:
    check_bucket_exists(root)
    if any(root.glob("random_states_*.pkl")):
        raise CheckpointError(
            f"{root} was written by Accelerate, as pickles; load its model.safetensors by hand"
        )
    if any(root.glob("process-*")):
        raise CheckpointError(
            f"the main process did not finish saving into {root}; delete that folder, and load an earlier one"
        )
    raise checkpointer.NoCheckpointError(
        f"there is no saved state in {root}; give load_state a folder that save_state wrote, or leave the "
        "call out to start afresh"
    )


def _link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it on a file system with no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        files.sync(target)


def _linked_weights(state: AnyPath) -> list[AnyPath]:
    """List the state's `model.safetensors`, if it is a link that an earlier save has made."""
    shown = state / WEIGHTS
    if isinstance(
        shown, RemotePath
    ):  # it is a copy there, which only a checkpoint beside it tells from a user's
        return [shown] if any((path / WEIGHTS).exists() for path in newest_first(state)[:1]) else []
    return [shown] if shown.is_symlink() or (shown.is_file() and shown.stat().st_nlink > 1) else []
