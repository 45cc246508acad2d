"""Changing how one module runs, while its class, attributes and `state_dict` stay as they are."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch


class ForwardPatch(abc.ABC):
    """Stands in for one module's `forward`. A copy or a pickle of the module is plain again."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.replaced = vars(module).get("forward")  # None where the class's own was in use
        if type(self.replaced) is type(self):  # of an earlier run
            self.replaced = self.replaced.replaced
        self.__wrapped__: Callable[..., Any] = self.replaced or type(module).forward.__get__(module)
        module.forward = self

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild the module's forward as it is without the patch."""
        module = self.module
        return functools.partial, (type(module).forward, module) if self.replaced is None else (
            self.replaced,
        )

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.replaced is not None:
                self.module.forward = self.replaced
