"""Changing how one module runs, while its class, attributes and `state_dict` stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class ForwardPatch:
    """Stands in for one module's `forward`. A copy or a pickle of the module is plain again."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._shadowed = vars(module).get("forward")
        if type(self._shadowed) is type(self):  # of an earlier run
            self._shadowed = self._shadowed._shadowed
        self.__wrapped__: Callable[..., Any] = self._shadowed or type(module).forward.__get__(module)
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is None:
            return functools.partial, (type(self.module).forward, self.module)
        return functools.partial, (self._shadowed,)

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self._shadowed is not None:
                self.module.forward = self._shadowed
