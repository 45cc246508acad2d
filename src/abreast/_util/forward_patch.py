"""Changing how one module runs, while its class, attributes and `state_dict` stay as they are."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch


class ForwardPatch(abc.ABC):
    """Stands in for one module's `forward`, or another method. A copy or a pickle of the module is plain."""

    def __init__(self, module: torch.nn.Module, name: str = "forward") -> None:
        self.module = module
        self._name = name
        self.replaced = vars(module).get(name)  # None where the class's own was in use
        if type(self.replaced) is type(self):  # of an earlier run
            self.replaced = self.replaced.replaced
        self.__wrapped__: Callable[..., Any] = self.replaced or getattr(type(module), name).__get__(module)
        setattr(module, name, self)

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild the module's method as it is without the patch."""
        if self.replaced is None:
            return functools.partial, (getattr(type(self.module), self._name), self.module)
        return functools.partial, (self.replaced,)

    def remove(self) -> None:
        if vars(self.module).get(self._name) is self:
            delattr(self.module, self._name)
            if self.replaced is not None:
                setattr(self.module, self._name, self.replaced)
