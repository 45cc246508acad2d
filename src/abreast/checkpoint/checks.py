"""Comparing saved state with live objects, and handing it over to them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from abreast.errors import CheckpointError
from abreast.nested import map_tensors


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(
            f"the checkpoint does not fit this run: {error}. Nothing was changed; "
            "prepare and register what the saving run did before loading, or use another folder"
        ) from None


def check_equal(what: str, old: Any, new: Any) -> None:
    if old != new:
        raise CheckpointError(f"{what} is {old} in it, and {new} here")


def check_tensors(own: dict[str, Any], old: dict[str, Any]) -> None:
    def describe(state: dict[str, Any], key: str) -> str:
        if key not in state:
            return "missing"
        return f"of shape {tuple(state[key].shape)}" if isinstance(state[key], torch.Tensor) else "present"

    for key in {**own, **old}:
        check_equal(key, describe(old, key), describe(own, key))


def load_weights(model: torch.nn.Module, state: dict[str, Any]) -> None:
    # Without the versions that `state_dict` attaches, some modules take the state for an old layout.
    versioned = model.state_dict()
    versioned.update(state)
    model.load_state_dict(versioned)


def copied(state: Any) -> Any:
    """Loaded tensors are maps of a file that may be pruned, so nobody should keep them."""
    return map_tensors(torch.Tensor.clone, state)
