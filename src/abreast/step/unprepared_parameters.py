"""Refusing parameters that are trained although the run does not know them."""

import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from abreast._torch.graph import leaves_of
from abreast._util.parameters import ParameterTable, parameters_of
from abreast.errors import AbreastError
from abreast.parallel.gradient_hooks import listeners

_FIRST = 4  # backward passes in which the graph is searched; after them, one in `_PERIOD`
_PERIOD = 61  # a prime, so that losses which take turns are all met
_WATCHED = 4 * _PERIOD  # backward passes for which optimizers are watched, since a hook slows their steps


class UnpreparedParameters:
    """Finds unknown leaves in a loss's graph, and raises if an optimizer then steps on one of them."""

    def __init__(self, parameters: ParameterTable) -> None:
        self._parameters = parameters
        self._backwards = self._found_at = 0
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._hook: RemovableHandle | None = None

    def search(self, loss: torch.Tensor) -> None:
        self._backwards += 1
        is_early = self._backwards <= _FIRST
        if not is_early and self._backwards % _PERIOD:
            return
        # Later leaves that are no parameters are inputs, new in each turn.
        found = {
            id(leaf): leaf
            for leaf in leaves_of(loss)
            if leaf not in self._parameters
            and id(leaf) not in self._leaves
            and (is_early or isinstance(leaf, torch.nn.Parameter))
            and not listeners(leaf)
        }
        if found:
            self._leaves.update(found)
            self._found_at = self._backwards
            self._hook = self._hook or register_optimizer_step_pre_hook(self._check_step)
        elif not self._leaves or self._backwards > self._found_at + _WATCHED:
            self.release()

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _check_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in parameters_of(optimizer):
            if id(parameter) in self._leaves and parameter not in self._parameters:
                raise AbreastError(
                    f"the loss depends on a parameter of shape {tuple(parameter.shape)} that an unprepared "
                    f"{type(optimizer).__name__} trains, so each worker would learn its own; pass that "
                    "optimizer, and the module that has the parameter, to run.prepare"
                )
