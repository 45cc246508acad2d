"""Random generators that a collator or a data set holds. Left alone, they would follow a worker's batches."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data
from transformers import DataCollatorForLanguageModeling
from transformers.trainer_utils import RemoveColumnsCollator

from abreast import rng
from abreast.hf.patches import replaced


@contextlib.contextmanager
def seeded_for_batch(seed: int, collator: object, dataset: object) -> Iterator[None]:
    """In here all generators follow this seed, and the seeds that the script has given them."""
    holders = [*_holders(collator), *_holders(dataset)]
    with contextlib.ExitStack() as stack:
        for holder in holders:
            if isinstance(holder, DataCollatorForLanguageModeling) and holder.seed is not None:
                seed = rng.derive(seed, holder.seed)  # it would make a generator in each process
                stack.enter_context(replaced(holder, seed=None, generator=None))
        for number, generator in enumerate(_generators(holders)):
            stack.callback(rng.set_state_of, generator, rng.state_of(generator))
            _reseed(generator, rng.derive(seed, number))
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


def _generators(holders: list[object]) -> list[rng.AnyGenerator]:
    found = {
        id(value): value
        for holder in holders
        for value in getattr(holder, "__dict__", {}).values()
        if isinstance(value, rng.AnyGenerator)
        and value is not torch.default_generator
        and not isinstance(value, random.SystemRandom)
    }
    return list(found.values())


def _reseed(generator: rng.AnyGenerator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        own = torch.rand((), generator=generator, device=generator.device).item()
        generator.manual_seed(rng.derive(seed, own))
        return
    seed = rng.derive(seed, generator.random())
    if isinstance(generator, np.random.Generator):
        kind: Any = type(generator.bit_generator)
        generator.bit_generator.state = kind(seed).state
    else:
        generator.seed(seed >> 31)
