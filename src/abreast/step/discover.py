"""Finding the optimizers and schedulers that nobody has prepared.

A worker inside `join()` would fall behind on them, and a checkpoint would lack them. Nothing links a
parameter to its optimizer, or that to its schedulers, so this looks through the collector's objects.
"""

import gc
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from abreast.errors import AbreastError

T = TypeVar("T")


def find_optimizers(index_of: Mapping[int, int]) -> list[torch.optim.Optimizer]:
    """The optimizers of the parameters with these ids, in an order common to all workers."""
    found = []
    gc.collect()
    for item in _instances(torch.optim.Optimizer):
        own = [id(p) for group in vars(item).get("param_groups", ()) for p in group["params"]]
        if indices := [index_of[key] for key in own if key in index_of]:
            found.append(((indices, type(item).__name__), item))
    return _in_order(found)


def find_schedulers(optimizers: Sequence[object]) -> list[torch.optim.lr_scheduler.LRScheduler]:
    numbers = {id(optimizer): number for number, optimizer in enumerate(optimizers)}
    gc.collect()
    return _in_order([((numbers[id(s.optimizer)], type(s).__name__), s) for s in schedulers_of(optimizers)])


def find_optimized(parameters: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.optim.Optimizer] | None:
    """One of the parameters that an optimizer trains, with that optimizer."""
    wanted = {id(parameter): parameter for parameter in parameters}
    for optimizer in _instances(torch.optim.Optimizer) if wanted else ():
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                if id(parameter) in wanted:
                    return parameter, optimizer
    return None


def schedulers_of(optimizers: Sequence[object]) -> list[torch.optim.lr_scheduler.LRScheduler]:
    """In any order, and without those that are parts of another."""
    ids = set(map(id, optimizers))
    found = [
        s for s in _instances(torch.optim.lr_scheduler.LRScheduler) if id(vars(s).get("optimizer")) in ids
    ]
    inner = {id(part) for scheduler in found for part in vars(scheduler).get("_schedulers", ())}
    return [scheduler for scheduler in found if id(scheduler) not in inner]


def _instances(kind: type[T]) -> list[T]:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def _in_order(found: list[tuple[Any, T]]) -> list[T]:
    found.sort(key=lambda entry: entry[0])
    for (first, item), (second, _) in itertools.pairwise(found):
        if first == second:
            raise AbreastError(
                f"join() cannot tell two {type(item).__name__} objects apart; "
                "prepare them, or with DataParallel name them: join(optimizer, scheduler)"
            )
    return [item for _, item in found]
