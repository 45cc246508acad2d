"""Giving dicts and random generators the `state_dict` and `load_state_dict` that checkpoints ask for."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, Protocol

import torch

from abreast import rng


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Registrable = Stateful | MutableMapping[Any, Any] | rng.AnyGenerator


class DictState:
    def __init__(self, content: MutableMapping[Any, Any]) -> None:
        self._content = content

    def state_dict(self) -> dict[Any, Any]:
        return dict(self._content)

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        _restored(self._content, state, set())


class GeneratorState:
    def __init__(self, generator: rng.AnyGenerator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, object]:
        return {"generator": rng.state_of(self.generator)}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        rng.set_state_of(self.generator, state["generator"])

    def can_load(self, state: Any) -> bool:
        """A generator takes only the state of one of its own kind, on its kind of device."""
        try:
            GeneratorState(copy.deepcopy(self.generator)).load_state_dict(state)
        except (TypeError, ValueError, LookupError, RuntimeError):
            return False
        return True


def as_stateful(name: str, item: Any) -> Stateful:
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return item  # type: ignore[no-any-return]
    if isinstance(item, MutableMapping):
        return DictState(item)
    if isinstance(item, rng.AnyGenerator):
        return GeneratorState(item)
    raise TypeError(
        f"cannot register {name}, a {type(item).__name__}; put it in a dict, or give it state_dict and "
        "load_state_dict"
    )


def _restored(present: object, saved: object, filled: set[int]) -> object:
    """Dicts and lists are filled in place, each once, since the script may hold them under other names."""
    if isinstance(present, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.to(present.device)
    if id(present) in filled:
        return saved
    if isinstance(present, MutableMapping) and isinstance(saved, Mapping):
        filled.add(id(present))
        content = {key: _restored(present.get(key), value, filled) for key, value in saved.items()}
        present.clear()
        for key, value in content.items():
            present[key] = value
        return present
    if isinstance(present, list) and isinstance(saved, list):
        filled.add(id(present))
        known = [_restored(own, value, filled) for own, value in zip(present, saved, strict=False)]
        present[:] = known + saved[len(known) :]
        return present
    return saved
