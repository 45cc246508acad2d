"""What a Trainer saves after a failure: a folder `checkpoint-STEP` like any other, written by one worker."""

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from abreast._torch.compiler import uncompiled
from abreast._util.nested import map_tensors
from abreast._util.overrides import replaced
from abreast._util.parameters import are_finite
from abreast.checkpoint.rescue.records import Record, Signs
from abreast.checkpoint.rescue.run_contents import KEPT, PURPOSE, check_is_intact
from abreast.checkpoint.storage import AnyPath, draft_in, writing
from abreast.comm.stages import Stages
from abreast.errors import CheckpointError
from abreast.hf import checkpoint_folders
from abreast.hf.checkpoint_folders import OUTSIDE, PLACE, RANDOM


class TrainerContents:
    """The `Rescuable` of a Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._integration = trainer.run.integration

    @property
    def is_between_steps(self) -> bool:
        return bool(self._integration.is_between_steps)

    def count_team(self) -> int:
        self._integration.check_each_worker_is_whole()
        if self._trainer._moving_reference is not None:
            raise ValueError("save_on_failure does not go with sync_ref_model; save at intervals instead")
        return 1

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._trainer.optimizer]

    def signs(self) -> Signs:
        trainer = self._trainer
        return {
            "the step": trainer.state.global_step,
            "the scheduler": getattr(trainer.lr_scheduler, "last_epoch", 0),
        }

    def collect_alone(self) -> dict[str, Any]:
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.stateful_callbacks = _states_of_callbacks(trainer)
        state.total_flos += trainer.current_flos
        tensor_files = {
            OPTIMIZER_NAME: trainer.optimizer.state_dict(),
            SCHEDULER_NAME: trainer.lr_scheduler.state_dict(),
            SCALER_NAME: trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
            OUTSIDE: trainer._parameters_outside_model() or None,
            RANDOM: trainer._random_state(),
        }
        return {
            "weights": uncompiled(trainer.model).state_dict(keep_vars=True),
            "files": {name: content for name, content in tensor_files.items() if content is not None},
            "place": trainer._place(),
            "state": _Unwalked(state, len(state.log_history)),
        }

    def write(self, record: Record, root: AnyPath, peers: Stages) -> AnyPath | None:
        kept, trainer = record.state, self._trainer
        state = kept["state"].value
        state.log_history = state.log_history[: kept["state"].num_logs]
        final = root / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if final == trainer._saved_last:
            return None
        with writing(root, "a checkpoint"), draft_in(root, PURPOSE) as draft:
            self._write_model(folder := draft.path / final.name, kept["weights"])
            for name, content in kept["files"].items():
                torch.save(map_tensors(_without_neighbours, content), folder / name)
            state.save_to_json(folder / TRAINER_STATE_NAME)
            (folder / PLACE).write_text(json.dumps(kept["place"]))
            trained = [
                own for own in kept["weights"].values() if torch.is_tensor(own) and own.is_floating_point()
            ]
            checkpoint_folders.seal(folder, are_finite(trained), after_failure=True)
            check_is_intact(record)
            draft.commit(obsolete=checkpoint_folders.replaced_files(final, folder))
        checkpoint_folders.prune_after_failure(root, KEPT, state.best_model_checkpoint)
        return final

    def _write_model(self, folder: Path, weights: dict[str, Any]) -> None:
        """Have the stock method write the model, on a copy of the Trainer that takes itself for the first."""
        twin = copy.copy(self._trainer)
        twin.args = copy.copy(twin.args)
        twin.args.distributed_state = copy.copy(twin.args.distributed_state)
        if twin.args.distributed_state is not None:
            twin.args.distributed_state.process_index = 0
        with contextlib.ExitStack() as stack:
            for module in twin.model.modules():  # transformers asks torch for the rank as well
                if hasattr(module, "should_save_on_this_rank"):
                    stack.enter_context(replaced(module, should_save_on_this_rank=lambda _: True))
            twin._stock._save(str(folder), map_tensors(torch.Tensor.detach, weights))
        if not any(file.suffix in (".safetensors", ".bin") for file in folder.rglob("*model*")):
            raise CheckpointError(f"{type(twin).__name__} writes no weights on any worker but the first")


class _Unwalked:
    """Holds a shallow copy of the Trainer's state, whose history a record need not go through."""

    def __init__(self, value: Any, num_logs: int) -> None:
        self.value, self.num_logs = value, num_logs


def _states_of_callbacks(trainer: Any) -> dict[str, Any]:
    by_class: dict[str, list[Any]] = {}
    for own in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(own, ExportableState):
            by_class.setdefault(type(own).__name__, []).append(own.state())
    return {name: states if len(states) > 1 else states[0] for name, states in by_class.items()}


def _without_neighbours(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor out of any larger storage, all of which `torch.save` would write."""
    is_whole = tensor.is_sparse or tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor.detach() if is_whole else tensor.detach().to("cpu", copy=True)
