"""A run's `save`, `load`, `load_weights` and `export`."""

import torch

from abreast._util.progress import Progress
from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.rescue.rescue import Rescue
from abreast.checkpoint.state.frozen import FrozenParameters
from abreast.checkpoint.state.models import ModelsOnly
from abreast.checkpoint.state.run_state import RunState, WithoutFrozen
from abreast.checkpoint.storage import AnyPath, Location, find_folder
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import check_choice
from abreast.parallel.fsdp.sharded_models import ShardedModels
from abreast.run.registry import Registry
from abreast.step.controller import StepController
from abreast.weights import export_model, load


class RunFiles:
    """Carries out a run's calls that touch files, each after any save in the background has finished."""

    def __init__(
        self,
        workers: WorkerGroup,
        registry: Registry,
        controller: StepController,
        progress: Progress,
        state: RunState,
        sharded: ShardedModels,
        frozen_parameters: FrozenParameters,
        checkpointer: Checkpointer,
        rescue: Rescue,
    ) -> None:
        self._workers = workers
        self._registry = registry
        self._controller = controller
        self._sharded = sharded
        self._frozen = frozen_parameters
        self._state = state
        self._progress = progress
        self._checkpointer = checkpointer
        self._rescue = rescue

    def save(self, folder: Location, keep: int | None, wait: bool, frozen: bool) -> AnyPath:
        check_choice("wait", wait, (True, False))
        check_choice("frozen", frozen, (True, False))
        self._workers.check_same(Call(Op.SAVE), {"wait": wait, "frozen": frozen})
        self._checkpointer.finish_writing()
        if self._workers.is_stream_ordered:
            with self._workers.fail_together(Call(Op.SAVE, "checking weights")):
                self._controller.check_weights_now()
        contents = self._state if frozen else WithoutFrozen(self._state, self._frozen)
        return self._checkpointer.save(contents, folder, keep, wait)

    def load(self, folder: Location, missing_ok: bool, only: str | None) -> bool:
        check_choice("only", only, (None, "models"))
        self._workers.check_same(Call(Op.LOAD), {"only": only})
        self._checkpointer.finish_writing()
        self._rescue.forget()
        self._sharded.before_change(Call(Op.LOAD))
        if only is None:
            self._frozen.checksum_new_models()
            was_found = self._checkpointer.load(self._state, folder, missing_ok, resumes=True)
            self._checkpointer.lineage.share(self._workers)
            return was_found
        was_found = self._checkpointer.load(ModelsOnly(self._workers, self._registry), folder, missing_ok)
        self._adopt_new_weights()
        return was_found

    def load_weights(self, model: torch.nn.Module, source: Location, revision: str | None) -> None:
        self._checkpointer.finish_writing()
        self._rescue.forget()
        self._sharded.before_change(Call(Op.LOAD, "weights"))
        load.load_weights(self._workers, model, source, revision)
        self._adopt_new_weights()

    def export(self, model: torch.nn.Module, folder: Location, merge: bool) -> None:
        check_choice("merge", merge, (False, True))
        self._checkpointer.finish_writing()
        export_model.export(self._workers, model, find_folder(folder), merge)

    def save_on_failure(self, folder: Location) -> None:
        self._checkpointer.lineage.share(self._workers)
        self._rescue.arm(folder)

    def close(self) -> None:
        self._checkpointer.close()

    def _adopt_new_weights(self) -> None:
        """Take weights that were loaded before the first step for those that training starts from."""
        if not self._progress.steps:
            self._frozen.reset()
