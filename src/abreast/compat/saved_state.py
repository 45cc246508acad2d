"""What `save_state` puts into a checkpoint, and how `load_state` checks and restores it."""

from collections.abc import Callable, Sequence

import torch

from abreast._torch.compiler import uncompiled
from abreast._util import rng
from abreast.checkpoint.format.lazy_tensors import copied, fill_model
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.state import compressors
from abreast.checkpoint.state.checks import check_equal, check_tensors, explained
from abreast.checkpoint.state.optimizers import match_memory_format
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import WorkerGroup
from abreast.compat import hook_files
from abreast.compat.prepared_objects import PreparedObjects
from abreast.errors import CheckpointError

LoadHook = Callable[[list[torch.nn.Module], str], object]


class ProcessState:
    """The state that each process saves for itself: its random generators and its compressors' residuals."""

    def __init__(self, prepared: PreparedObjects) -> None:
        self.alone = WorkerGroup(None, prepared.workers.device)
        self._prepared = prepared
        self._compressors = prepared.compressors()
        self._step = prepared.loop.step

    def collect(self) -> tuple[list[State], State]:
        states = [compressors.collect(compressor, self.alone) for compressor in self._compressors]
        return [], {"step": self._step, "compressors": states, "random": rng.get_state(self.alone.device)}

    def trained_weights(self) -> list[torch.Tensor]:
        return self._prepared.trained_weights()

    def check(self, saved: State) -> None:
        with explained():
            check_equal("the number of models", len(saved["compressors"]), len(self._compressors))

    def restore(self, saved: State) -> None:
        self.restore_compressors(saved)
        rng.set_state(copied(saved["random"]), self.alone.device)

    def restore_compressors(self, saved: State) -> None:
        for compressor, state in zip(self._compressors, saved["compressors"], strict=True):
            compressors.restore(compressor, state, self.alone)


class MainState(ProcessState):
    """What the main process saves: its own state, the `weights` that no hook took, and all other objects."""

    def __init__(
        self, prepared: PreparedObjects, weights: list[State], hooks: hook_files.HookListing | None
    ) -> None:
        super().__init__(prepared)
        self._weights, self._listing = weights, hooks

    def collect(self) -> tuple[list[State], State]:
        _, state = super().collect()
        objects = self._prepared.by_kind()
        state["accelerator"] = {kind: [item.state_dict() for item in objects[kind]] for kind in objects}
        if self._listing is not None:
            state["hook files"] = self._listing
        return self._weights, state


class StateLoader:
    """Restores the main process's checkpoint on every process, and its random generators on the main one."""

    def __init__(
        self, prepared: PreparedObjects, root: AnyPath, hooks: Sequence[LoadHook], strict: bool
    ) -> None:
        self._prepared, self._hooks, self._strict = prepared, hooks, strict
        self._root, self._workers = root, prepared.workers
        self._models_left = prepared.given_models()  # hooks pop those that they load

    def check(self, saved: State) -> None:
        """Raise unless the checkpoint fits. With hooks, the models are checked only after those have run."""
        objects = self._prepared.by_kind()
        with explained():
            check_equal("the writer", "Accelerator" if "accelerator" in saved else "Run", "Accelerator")
        models = self._prepared.given_models()
        if not self._hooks and "hook files" in saved and len(saved["models"]) < len(models):
            raise CheckpointError(
                f"a hook of save_state has saved models in {self._root} in its own way; give "
                "register_load_state_pre_hook one that loads them, and pops them from its list"
            )
        with explained():
            if not self._hooks:
                check_equal("the number of models", len(saved["models"]), len(models))
                self._check_weights(models, saved["models"])
            counts = {kind: len(states) for kind, states in saved["accelerator"].items()}
            registered = "registered objects"
            check_equal(f"the number of {registered}", counts[registered], len(objects[registered]))
            # These may be left out, as when a checkpoint is only evaluated.
            for kind in ("optimizers", "schedulers", "loss scalers"):
                if len(objects[kind]) > counts[kind]:
                    check_equal(f"the number of {kind}", counts[kind], len(objects[kind]))
        for loader, state in zip(self._prepared.loaders, saved["accelerator"]["loaders"], strict=False):
            loader.check_state(copied(state))
        if "hook files" in saved and self._workers.rank == 0:
            hook_files.commit_waiting(self._root, saved["hook files"])
            if self._hooks:
                hook_files.verify(self._root, saved["hook files"])

    def run_hooks(self) -> None:
        for hook in self._hooks:
            hook(self._models_left, str(self._root))

    def restore(self, saved: State) -> None:
        prepared, models = self._prepared, self._models_left
        if self._hooks:
            self._check_what_hooks_left(models, saved["models"])
        for model, state in zip(models, saved["models"], strict=False):
            plain = uncompiled(model)
            own_keys = plain.state_dict().keys()
            fill_model(plain, {key: value for key, value in state.items() if key in own_keys})
        for kind, objects in prepared.by_kind().items():
            for item, state in zip(objects, saved["accelerator"][kind], strict=False):
                item.load_state_dict(copied(state))
        for optimizer in prepared.optimizers:
            match_memory_format(optimizer.optimizer)
        prepared.loop.step = saved["step"]
        if self._workers.rank == 0:
            ProcessState(prepared).restore(saved)
        else:
            ProcessState(prepared).restore_compressors(saved)

    def _check_what_hooks_left(self, models: list[torch.nn.Module], weights: list[State]) -> None:
        try:
            if len(models) > len(weights):
                check_equal("the number of models", len(weights), len(models))
            self._check_weights(models, weights)
        except CheckpointError as error:
            raise CheckpointError(
                f"after the hooks of load_state, the checkpoint does not fit: {error}. Have them pop the "
                "models whose weights the hooks of save_state popped, or pass strict=False if those "
                "dropped keys"
            ) from None

    def _check_weights(self, models: list[torch.nn.Module], weights: list[State]) -> None:
        for model, old in zip(models, weights, strict=False):
            own = uncompiled(model).state_dict()
            if not self._strict:
                own = {key: value for key, value in own.items() if key in old}
                old = {key: old[key] for key in own}
            check_tensors(own, old)
