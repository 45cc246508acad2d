"""A run's state without its weights, packed into tensors, for a library with a checkpoint file of its own."""

import contextlib
from pathlib import Path

import torch

from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.state.run_state import RunState
from abreast.checkpoint.storage import files, hidden_folders
from abreast.comm import Call, Op, WorkerGroup

PackedFiles = dict[str, torch.Tensor]  # the bytes of a checkpoint's files, by their names


class ProgressOnly:
    """The loaders' places, the generators and the counts, and the optimizers if `with_optimizers`."""

    def __init__(self, workers: WorkerGroup, state: RunState, with_optimizers: bool) -> None:
        self._workers, self._state, self._with_optimizers = workers, state, with_optimizers

    def dump(self) -> PackedFiles:
        """Return the files on worker 0, and none on the others. Every worker calls it."""
        with contextlib.ExitStack() as stack:
            folder = self._scratch_folder(stack)
            Checkpointer(self._workers).save(self, folder, None)
            found = files.files_under(folder) if self._workers.rank == 0 else {}
            return {name: _read(path) for name, path in found.items() if not name.startswith(".")}

    def load(self, packed: PackedFiles) -> None:
        """Restore what `dump` has returned on worker 0. Every worker calls it."""
        with contextlib.ExitStack() as stack:
            folder = self._scratch_folder(stack)
            with self._workers.fail_together(Call(Op.LOAD, "unpacking"), patient=True):
                for name, content in packed.items() if self._workers.rank == 0 else ():
                    (path := Path(str(files.inside(folder, name)))).parent.mkdir(exist_ok=True)
                    content.cpu().numpy().tofile(path)
            Checkpointer(self._workers).load(self, folder, missing_ok=False)

    def collect(self) -> tuple[list[State], State]:
        _, rest = self._state.collect()
        left_out: State = {"parameters": {}, "gradients": {}, "used_gradients": []}
        left_out |= {"schedulers": [], "unprepared_schedulers": []}
        return [], rest | left_out | ({} if self._with_optimizers else {"optimizers": []})

    def trained_weights(self) -> list[torch.Tensor]:
        return []

    def check(self, saved: State) -> None:
        self._state.check_progress(saved)

    def restore(self, saved: State) -> None:
        self._state.restore_registered(saved)
        self._state.restore_progress(saved)

    def _scratch_folder(self, stack: contextlib.ExitStack) -> Path:
        with self._workers.fail_together(Call(Op.SAVE, "making a temporary folder")):
            own = stack.enter_context(hidden_folders.scratch()) if self._workers.rank == 0 else None
        return Path(self._workers.all_gather_object(Call(Op.SAVE, "the temporary folder"), str(own))[0])


def _read(path: Path) -> torch.Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
