"""How a tool that runs a user's script, as `abreast verify` does, takes charge of the runs in it."""

from abreast._util.progress import Progress
from abreast.checkpoint.checkpointer import Checkpointer
from abreast.comm import WorkerGroup
from abreast.run.log import Log
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.observers import Observer


class Supervisor:
    """Lets a tool change what the runs in a script do. This base class changes nothing."""

    def choose_settings(self, given: Settings) -> Settings:
        return given

    def choose_observers(
        self, log: Log, workers: WorkerGroup, registry: Registry, progress: Progress
    ) -> list[Observer]:
        return [log] if workers.rank == 0 else []

    def choose_checkpoints(self, given: Checkpointer) -> Checkpointer:
        return given

    def keeps_checkpoints(self) -> bool:
        """Say whether a Trainer may write and read its files, and a run may save after a failure."""
        return True

    def choose_num_workers(self, actual: int) -> int:
        """Return the number of workers by which defaults go, such as the Trainer's global batch."""
        return actual

    def admit_accelerator(self) -> None:
        """Raise to refuse a script that uses `abreast.compat`."""


_installed = [Supervisor()]


def install(supervisor: Supervisor) -> None:
    """Make this the supervisor of all later runs in this process."""
    _installed.append(supervisor)


def current() -> Supervisor:
    return _installed[-1]
