"""The autograd hooks through which a reducer learns of gradients."""

import functools
import weakref
from typing import Any, Protocol

import torch

from abreast import _torch


class Listener(Protocol):
    def incoming(self, index: int, gradient: torch.Tensor | None) -> None: ...
    def accumulated(self, index: int, parameter: torch.Tensor) -> None: ...
    def release(self) -> None: ...


def listeners(parameter: torch.Tensor) -> list[Listener]:
    """The live ones that have hooked this parameter."""
    ours = [h for h in _torch.accumulate_hooks(parameter) if getattr(h, "func", None) is _accumulated]
    return [listener for hook in ours if (listener := hook.args[0]()) is not None]


def attach(listener: Listener, index: int, parameter: torch.Tensor) -> list[Any]:
    """Hook a parameter, frozen or not."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)  # hooks need that, and outlast it
    # The first hook keeps the listener alive for as long as the parameter. The second must not:
    # Python's collector cannot see through it, and nothing would ever be freed.
    before: Any = functools.partial(listener.incoming, index)
    torch.utils.hooks.unserializable_hook(before)
    handles = [
        parameter.register_hook(before),
        parameter.register_post_accumulate_grad_hook(
            functools.partial(_accumulated, weakref.ref(listener), index)
        ),
    ]
    parameter.requires_grad_(trainable)
    return handles


def _accumulated(reference: "weakref.ref[Listener]", index: int, parameter: torch.Tensor) -> None:
    listener = reference()
    if listener is not None:
        listener.accumulated(index, parameter)
