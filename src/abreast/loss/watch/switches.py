"""What a module's forward may branch on, other than its tensors."""

import random
import weakref
from collections.abc import Iterable

import numpy as np
import torch

from abreast.loss.watch.marks import follows_share
from abreast.loss.watch.scene import Scene

_PLAIN = frozenset({bool, int, float, type(None)})


class Switches:
    """The flags and numbers among the public attributes of a module, and of those inside it.

    A script may set one later, as after a warm-up. torch's own layers have none that make samples meet.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._names = [
            (weakref.ref(inner), [name for name, value in vars(inner).items() if _is_switch(name, value)])
            for inner in module.modules()
            if not type(inner).__module__.startswith("torch.")
        ]

    def read(self, arguments: Iterable[object]) -> bytes:
        """Say of each, and of each of a call's arguments, whether it is on: neither false, 0 nor None."""
        values = list(arguments)
        for reference, names in self._names:
            if (inner := reference()) is not None:
                values += map(vars(inner).get, names)
        return bytes([type(value) not in _PLAIN or bool(value) for value in values])


def _is_switch(name: str, value: object) -> bool:
    return type(value) in _PLAIN and not name.startswith("_")


def state_of(scene: Scene, module: torch.nn.Module) -> object:
    """Describe what a call may leave to the next: Python's generators, counters, and stored rows."""
    attributes = [value for inner in module.modules() for value in vars(inner).values()]
    numbers = [value for value in attributes if type(value) is int]
    kept = [
        id(value) for value in attributes if torch.is_tensor(value) and follows_share(scene.marks.get(value))
    ]
    _, key, position, *_ = np.random.get_state()
    return numbers, kept, random.getstate(), np.asarray(key).tobytes(), position
