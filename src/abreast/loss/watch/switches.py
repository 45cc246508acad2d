"""What a module's forward may branch on, other than the values of its tensors."""

import random
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from abreast import _torch
from abreast._util.nested import tensors_in
from abreast.loss.watch.marks import follows_share
from abreast.loss.watch.scene import Scene

_NUMBERS = frozenset({bool, int, float, type(None)})
_LIBRARIES = ("torch", "abreast", "transformers", "accelerate", "peft")  # whose hooks keep nothing for a loss


class Switches:
    """The settings of a module and of those inside it, which a script may change later, as after a warm-up.

    They are the flags, numbers and texts among the attributes of a module and of its configuration, and the
    buffers that hold one flag. The layers of `torch.nn` have none that make samples meet.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        modules = list(module.modules())
        own = [inner for inner in modules if not type(inner).__module__.startswith("torch.nn.")]
        settings = {id(value): value for inner in own for value in vars(inner).values() if _is_config(value)}
        self._modules = [(weakref.ref(inner), _names_in(vars(inner))) for inner in own]
        self._configs = [(vars(config), _names_in(vars(config))) for config in settings.values()]
        self._flags = [flag for inner in own for flag in inner.buffers(recurse=False) if _is_flag(flag)]
        self._hooks = [weakref.ref(_torch.forward_hooks(inner)) for inner in modules]

    def read(self, arguments: Iterable[object]) -> Hashable:
        """Return what changes when a text does, or when a switch or an argument is turned on or off."""
        values: list[Any] = [type(value) not in _NUMBERS or bool(value) for value in arguments]
        modules = (
            (vars(inner), names) for reference, names in self._modules if (inner := reference()) is not None
        )
        for attributes, names in (*modules, *self._configs):
            values.append(str(len(attributes)))
            values += map(attributes.get, names)
        states = [
            value if type(value) is str else type(value) not in _NUMBERS or bool(value) for value in values
        ]
        num_hooks = sum(len(table() or ()) for table in self._hooks)
        return hash((*states, *map(_torch.version, self._flags), num_hooks))


def has_hooks_of_the_script(module: torch.nn.Module) -> bool:
    """Say whether a hook may take tensors out of a module's forward, past its outputs."""
    hooks = (hook for inner in module.modules() for hook in _torch.forward_hooks(inner).values())
    owners = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(owner.partition(".")[0] not in _LIBRARIES for owner in owners)


def state_of(scene: Scene, module: torch.nn.Module) -> object:
    """Describe what a call may leave behind: Python's generators, counters, rows, and terms for the loss."""
    attributes = [value for inner in module.modules() for value in vars(inner).values()]
    numbers = [value for value in attributes if type(value) is int]
    stored = (value for value in attributes if isinstance(value, (torch.Tensor, list, tuple, dict)))
    kept = [
        id(tensor)
        for tensor in tensors_in(list(stored))
        if follows_share(scene.marks.get(tensor)) or (tensor.grad_fn is not None and tensor.numel() == 1)
    ]
    _, key, position, *_ = np.random.get_state()
    return numbers, kept, random.getstate(), np.asarray(key).tobytes(), position


def _names_in(attributes: dict[str, Any]) -> list[str]:
    return [name for name, value in attributes.items() if type(value) in _NUMBERS or type(value) is str]


def _is_config(value: object) -> bool:
    is_plain_object = hasattr(value, "__dict__") and not (
        callable(value) or isinstance(value, (torch.Tensor, dict))
    )
    return is_plain_object and not type(value).__module__.startswith(("torch.", "abreast."))


def _is_flag(buffer: torch.Tensor) -> bool:
    return buffer.numel() == 1 and buffer.dtype in (torch.bool, torch.uint8)
