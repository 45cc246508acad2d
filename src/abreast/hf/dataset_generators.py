"""Seeding the random generators that a collator or a data set holds, for each batch.

Left alone, they would follow each worker's own batches.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data
from transformers import DataCollatorForLanguageModeling
from transformers.trainer_utils import RemoveColumnsCollator

from abreast._util import rng
from abreast._util.overrides import replaced

T = TypeVar("T")


def load_with_seed(load: Callable[[], T], seed: int, collator: object, dataset: object) -> T:
    """Load a batch while all generators follow this seed, and the seeds that the script has given them.

    One that is made on first use has by then drawn for this worker's first batch. So it gets a state that is
    the same on all workers, and the batch is loaded again.
    """
    holders = [*_holders(collator), *_holders(dataset)]
    known = _generators(holders).keys()
    with _seeded(seed, holders):
        batch = load()
    new = {place: generator for place, generator in _generators(holders).items() if place not in known}
    if not new:
        return batch
    for place, generator in new.items():
        _seed(generator, rng.derive(place))
    with _seeded(seed, holders):
        return load()


@contextlib.contextmanager
def _seeded(seed: int, holders: list[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for holder in holders:
            if isinstance(holder, DataCollatorForLanguageModeling) and holder.seed is not None:
                seed = rng.derive(seed, holder.seed)  # it would make a generator in each process
                stack.enter_context(replaced(holder, seed=None, generator=None))
        distinct = {id(generator): generator for generator in _generators(holders).values()}
        for number, generator in enumerate(distinct.values()):
            stack.callback(rng.set_state_of, generator, rng.state_of(generator))
            _seed(generator, rng.derive(seed, number, _draw(generator)))
        with rng.Generators(seed):
            yield


def _holders(outer: object) -> list[object]:
    if isinstance(outer, RemoveColumnsCollator):
        return _holders(outer.data_collator)
    if isinstance(outer, data.Subset):
        return _holders(outer.dataset)
    if isinstance(outer, data.ConcatDataset):
        return [holder for part in outer.datasets for holder in _holders(part)]
    return [outer]


def _generators(holders: list[object]) -> dict[tuple[int, str], rng.AnyGenerator]:
    """Find the generators in these objects, by the number of their holder and their name in it."""
    return {
        (number, name): value
        for number, holder in enumerate(holders)
        for name, value in getattr(holder, "__dict__", {}).items()
        if rng.is_own_generator(value)
    }


def _draw(generator: rng.AnyGenerator) -> float:
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, device=generator.device).item()
    return generator.random()


def _seed(generator: rng.AnyGenerator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        kind: Any = type(generator.bit_generator)
        generator.bit_generator.state = kind(seed).state
    else:
        generator.seed(seed >> 31)
