"""Keeping the number of workers out of the code that computes a loss.

A loss that is written for DDP multiplies by the number of processes, since DDP averages gradients. Ours are
summed, and the loss must be the one that one process has. So inside a step that number counts as 1, and
collectives, whose results would depend on it, are refused.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import accelerate.utils
import torch.distributed as dist
from accelerate import Accelerator, PartialState

from abreast._util.overrides import environment, replaced
from abreast.errors import AbreastError


class CollectiveInLossError(AbreastError, AttributeError):
    """The default process group was used for more than its size and rank."""


def _comparing(compare: Callable[[int, Any], bool]) -> Callable[["_FactorOfOne", object], bool]:
    return lambda self, other: compare(self.real_size, other)


class _FactorOfOne(int):
    """A number of processes that is 1 in arithmetic, and compares as the real one.

    So `if world_size > 1: all_reduce(total)` is refused, where a plain 1 would silently skip it.
    """

    real_size: int

    def __new__(cls, real_size: int) -> Self:
        factor = super().__new__(cls, 1)
        factor.real_size = real_size
        return factor

    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)
    __hash__ = int.__hash__


class _GroupOfOne:
    """Stands in for the default process group, and is equal to it in torch's tables."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`ProcessGroup`, so that collectives of objects pass their `isinstance` and reach our error."""
        return dist.ProcessGroup

    def size(self) -> int:
        return _FactorOfOne(self._group.size())

    def rank(self) -> int:
        """Return the real rank, from which torch works out the ranks in a sharded model's groups."""
        return self._group.rank()

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._group

    def __hash__(self) -> int:
        return hash(self._group)

    def __getattr__(self, name: str) -> Any:
        raise CollectiveInLossError(
            "a collective of torch.distributed or accelerate.utils inside the Trainer's step would join the "
            "micro-batches that the workers have at that moment, and so depend on their number. Leave it "
            "out: divide a loss by num_items_in_batch, collect values with self.accelerator.gather or "
            "gather_for_metrics, and generate without synced_gpus"
        )


@contextlib.contextmanager
def as_one_process(accelerator: Accelerator) -> Iterator[None]:
    """Make the number of processes count as 1 in torch, Accelerate, the arguments and `WORLD_SIZE`."""
    group = dist.group.WORLD
    if group is None or int(group.size()) == 1:
        yield
        return
    with contextlib.ExitStack() as stack:
        for state in (accelerator.state, PartialState()):  # the training arguments read the second
            stack.enter_context(replaced(state, num_processes=_FactorOfOne(group.size())))
        for module in _modules_that_reduce(len(sys.modules)):
            stack.enter_context(replaced(module, reduce=lambda tensor, *_, **__: tensor))
        stack.enter_context(environment(WORLD_SIZE="1"))
        stack.callback(setattr, dist.group, "WORLD", group)
        dist.group.WORLD = _GroupOfOne(group)  # type: ignore[assignment]
        yield


@functools.lru_cache(1)
def _modules_that_reduce(num_modules: int) -> list[ModuleType]:
    """Find transformers' losses for detection and segmentation, which average a count over the processes.

    One process would get its own count back, and a user could not take the call out. `num_modules` is the
    key of the cache.
    """
    own = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.")]
    return [
        module for module in own if getattr(module, "__dict__", {}).get("reduce") is accelerate.utils.reduce
    ]
