"""Switching `save_on_failure` on and off."""

import os
from collections.abc import Callable

from abreast._util.progress import Progress
from abreast.checkpoint.rescue.guard import Guard, Rescuable
from abreast.checkpoint.rescue.records import Records
from abreast.checkpoint.storage import Location, find_folder, try_folder
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError, warn
from abreast.step.observers import Observer

_NCCL_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Rescue:
    """Does nothing until `arm`, which adds to the run's `observers` those that it needs.

    A library with a loop of its own replaces `contents`, clears `follow_loop`, and calls `end_update` itself.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        progress: Progress,
        observers: list[Observer],
        contents: Rescuable,
        follow_loop: Callable[[Records], Observer] | None,
    ) -> None:
        self.contents = contents
        self.follow_loop = follow_loop
        self._workers, self._progress, self._observers = workers, progress, observers
        self._num_others = len(observers)
        self._records: Records | None = None
        self._guard: Guard | None = None

    def arm(self, folder: Location) -> None:
        """From now on, save in this folder after a failure. Every worker calls it."""
        workers = self._workers
        with workers.fail_together(Call(Op.SAVE, "on failure")):
            root = find_folder(folder).absolute()
            self.contents.count_team()
        if apart := try_folder(workers, root):
            raise CheckpointError(
                f"save_on_failure needs a folder that all machines share, since any may be lost, and worker "
                f"{apart[0]} does not see worker 0's {root}; use a bucket or a shared file system"
            )
        if workers.transport.name == "nccl" and os.environ.get(_NCCL_HANDLING) != "0":
            warn(
                "torch may end all workers after NCCL has lost one, before they have saved; start the job "
                f"with {_NCCL_HANDLING}=0"
            )
        if self._guard is not None:
            self._guard.root = root
            return
        self._records = records = Records(workers, self.contents, lambda: self._progress.updates)
        self._observers += [records, *([self.follow_loop(records)] if self.follow_loop else [])]
        self._guard = Guard(workers, self.contents, records, root)

    @property
    def is_armed(self) -> bool:
        return self._guard is not None

    def check_again(self) -> None:
        """Raise if what the script has just prepared does not go with saving after a failure."""
        if self._guard is not None:
            self._guard.check_again()

    def end_update(self, needs_copy: bool) -> None:
        if self._records is not None:
            self._records.end_update(needs_copy)

    def forget(self) -> None:
        if self._records is not None:
            self._records.forget()

    def finish(self, error: BaseException | None) -> None:
        """Switch off as the run closes. After a failure, wait for the save."""
        guard, self._guard = self._guard, None
        if guard is not None:
            guard.finish(error)
            self.forget()
            self._records = None
            del self._observers[self._num_others :]
