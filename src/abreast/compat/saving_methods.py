"""The methods of `Accelerator` that save and load."""

import collections
import os
from typing import Any

import safetensors.torch
import torch
from torch.utils.hooks import RemovableHandle

from abreast._torch.compiler import uncompiled
from abreast._util.stateful import Stateful
from abreast.checkpoint.storage import find_folder
from abreast.compat import model_files
from abreast.compat.forwarded import Forwarded
from abreast.compat.hook_files import SaveHook
from abreast.compat.options import ProjectConfiguration, unsupported
from abreast.compat.prepared_model import unwrapped
from abreast.compat.prepared_objects import PreparedObjects
from abreast.compat.saved_state import LoadHook
from abreast.compat.state import ProcessMethods
from abreast.compat.state_saver import StateSaver
from abreast.errors import check_choice


class SavingMethods(ProcessMethods):
    _prepared: PreparedObjects
    project_dir = Forwarded[str | None]("project_configuration")
    logging_dir = Forwarded[str | None]("project_configuration")

    def __init__(self, project: ProjectConfiguration) -> None:
        if project.save_on_each_node:
            raise unsupported("save_on_each_node", "save into a folder that all machines share")
        self.project_configuration = project
        self._save_hooks: collections.OrderedDict[int, SaveHook] = collections.OrderedDict()
        self._load_hooks: collections.OrderedDict[int, LoadHook] = collections.OrderedDict()

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    def register_for_checkpointing(self, *objects: Stateful) -> None:
        for item in objects:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise ValueError(
                    f"cannot register a {type(item).__name__}; give it state_dict and load_state_dict"
                )
        self._prepared.registered += objects

    def register_save_state_pre_hook(self, hook: SaveHook) -> RemovableHandle:
        """Have `save_state` call `hook(models, weights, folder)`, which pops the weights that it writes."""
        return _register(self._save_hooks, hook)

    def register_load_state_pre_hook(self, hook: LoadHook) -> RemovableHandle:
        """Have `load_state` call `hook(models, folder)`, which pops the models that it loads."""
        return _register(self._load_hooks, hook)

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, safe_serialization: bool = True
    ) -> str:
        """Save the state atomically. It does not communicate, so the main process may call it alone."""
        if not safe_serialization:
            raise unsupported("safe_serialization=False", "checkpoints are always safetensors")
        return self._saver().save(output_dir)

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        *,
        strict: bool = True,
        map_location: str | None = None,
        **others: Any,
    ) -> None:
        """Load a state on every process. Tensors go straight to their objects, whatever `map_location` is."""
        check_choice("map_location", map_location, (None, "cpu", "on_device"))
        if given := [name for name, value in others.items() if value is not None]:
            raise unsupported(f"load_state({given[0]}=...)", "leave it out; no pickle is read")
        self._saver().load(input_dir, strict)

    def save_model(
        self,
        model: torch.nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write a model's weights on the main process. It does not communicate."""
        state = uncompiled(unwrapped(model)).state_dict()
        max_bytes = model_files.parse_size(max_shard_size)
        model_files.check_can_save(state, save_directory)
        if self.is_main_process:
            model_files.save(state, find_folder(save_directory), max_bytes, safe_serialization)

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        return (unwrapped(model) if unwrap else model).state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Write an object on the main process. A path gets the whole file, or keeps the one that it had."""

        def write(file: Any) -> None:
            if safe_serialization:
                safetensors.torch.save_file(obj, file, {"format": "pt"})
            else:
                torch.save(obj, file)

        if self.is_main_process and isinstance(f, (str, os.PathLike)):
            model_files.replace_file(find_folder(f), write)
        elif self.is_main_process:
            write(f)

    def _saver(self) -> StateSaver:
        hooks = list(self._save_hooks.values()), list(self._load_hooks.values())
        return StateSaver(self.workers, self._prepared, self.project_configuration, *hooks)


def _register(hooks: collections.OrderedDict[int, Any], hook: object) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"the hook is a {type(hook).__name__}; give a function")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
