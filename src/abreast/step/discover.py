"""Finding the optimizers and schedulers that nobody told `join()` about.

A worker that is out of data falls behind on them, and would drift from then on. Nothing links a parameter
to its optimizer, or that to its schedulers, so this looks through the collector's objects.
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
    for item in _live(torch.optim.Optimizer):
        own = [id(p) for group in vars(item).get("param_groups", ()) for p in group["params"]]
        if indices := [index_of[key] for key in own if key in index_of]:
            found.append(((indices, type(item).__name__), item))
    return _in_order(found)


def find_schedulers(optimizers: Sequence[object]) -> list[torch.optim.lr_scheduler.LRScheduler]:
    numbers = {id(optimizer): number for number, optimizer in enumerate(optimizers)}
    live = [s for s in _live(torch.optim.lr_scheduler.LRScheduler) if id(vars(s).get("optimizer")) in numbers]
    inner = {id(part) for scheduler in live for part in vars(scheduler).get("_schedulers", ())}
    return _in_order([((numbers[id(s.optimizer)], type(s).__name__), s) for s in live if id(s) not in inner])


def _live(kind: type[T]) -> list[T]:
    gc.collect()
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
