"""Seeing a module's inputs and outputs, without leaving a trace in its copies."""

import weakref
from typing import Any, Protocol

import torch

from abreast import _torch


class CallWatcher(Protocol):
    def call(self, watched: "WatchedCall", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stand in for a module's call, which `watched.run` carries out."""


class WatchedCall:
    """Wraps a module's `__call__`. Unlike a hook, it is not copied, pickled, scripted or traced with it."""

    def __init__(self, module: torch.nn.Module, watcher: CallWatcher) -> None:
        self._module = weakref.ref(module)  # so that dropping the module frees it at once
        self._watcher = watcher
        self.replaced = _torch.replace_call(module, self)
        if isinstance(self.replaced, WatchedCall):  # of an earlier watcher
            self.replaced = self.replaced.replaced

    @property
    def module(self) -> torch.nn.Module:
        return self._module()  # type: ignore[return-value]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.run(args, kwargs)
        return self._watcher.call(self, args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (self.replaced or _torch.plain_call(self.module))(*args, **kwargs)

    def remove(self) -> None:
        if (module := self._module()) is not None:
            _torch.restore_call(module, self, self.replaced)


def is_watched(module: torch.nn.Module) -> bool:
    return isinstance(_torch.replaced_call(module), WatchedCall)
