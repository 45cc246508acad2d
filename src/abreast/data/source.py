"""What map-style data and streams have in common: settings, generators and loader workers."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast import _torch, rng
from abreast.comm import Team
from abreast.data.plan import Plan
from abreast.data.turn import Turn
from abreast.preemption import shield_loader_worker

Trace = dict[str, Any]
"""What a source notes during a pass, so that the pass can be continued from a checkpoint."""


class Source:
    def __init__(self, loader: DataLoader[Any], plan: Plan, team: Team, seed: int) -> None:
        self.loader = loader
        self.dataset: Any = loader.dataset
        self.plan = plan
        self.team = team
        self.seed = seed
        self.whole = loader.batch_sampler is None
        self.shared = plan.split != "none"  # whether all workers go through the same batches
        self.samplers = sampler_chain(loader)
        self.own_generator = None if loader.generator is torch.default_generator else loader.generator
        self.generators: list[Any] = []
        self._loading = rng.Stream()
        self._inner: DataLoader[Any] | None = None

    def turns(
        self, epoch: int, skip: int, micro: int | None, trace: Trace, resumed: Trace | None
    ) -> Iterator[Turn]:
        raise NotImplementedError

    def must_agree(self, micro: int | None) -> bool:
        """Whether the workers have to tell each other, in every turn, what they have."""
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        """What must be equal on all workers that go through the same batches."""
        return {}

    def state_dict(self, trace: Trace | None, up_to_date: bool) -> dict[str, Any]:
        """`up_to_date`: the pass will go on after the last turn that was read, not before it."""
        return {"generators": self.generator_states(), "trace": trace and dict(trace)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_generator_states(state["generators"])

    def set_epoch(self, epoch: int) -> None:
        for holder in self.samplers:
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        set_dataset_epoch(self.dataset, epoch)

    def find_generators(self, holders: list[Any]) -> None:
        """The user's own random generators, on which the order may depend."""
        kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
        values = [self.loader.generator, *(v for h in holders for v in getattr(h, "__dict__", {}).values())]
        found = {id(v): v for v in values if isinstance(v, kinds) and not isinstance(v, random.SystemRandom)}
        self.generators = [value for value in found.values() if value is not torch.default_generator]

    def generator_states(self) -> list[Any]:
        return [
            g.bit_generator.state
            if isinstance(g, np.random.Generator)
            else (g.getstate() if isinstance(g, random.Random) else g.get_state())
            for g in self.generators
        ]

    def set_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)

    def draw_base_seed(self, epoch: int) -> None:
        """Take from the user's generator what a plain DataLoader takes at the start of a pass."""
        generator = self.own_generator
        if generator is not None and not (self.loader.persistent_workers and epoch):
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)

    def order_seed(self, epoch: int) -> int:
        return rng.derive("order", self.seed, epoch, None if self.shared else self.plan.rank)

    def load_seed(self, epoch: int, position: int = 0) -> int:
        """By batch and not by loader worker, so that a resumed pass augments as the unbroken one."""
        return rng.derive("load", self.seed, epoch, self.plan.rank, position)

    def loading(self, epoch: int, position: int) -> contextlib.AbstractContextManager[None]:
        """Around loading in this process. Workers that share sequences must augment alike."""
        if self.plan.size == self.team.size:
            return contextlib.nullcontext()
        return self._loading.reseeded(self.load_seed(epoch, position))

    def through_workers(self, dataset: Any, sampler: Any, seeds: torch.Generator) -> Iterator[Any]:
        """The items of `dataset`, fetched by as many processes as the user's loader asks for."""
        user = self.loader
        if self._inner is None or not user.persistent_workers:
            self._inner = DataLoader(
                dataset,
                batch_size=None,
                sampler=sampler,
                collate_fn=unchanged,
                generator=seeds,
                worker_init_fn=functools.partial(_start_worker, self.dataset, user.worker_init_fn),
                num_workers=user.num_workers,
                pin_memory=user.pin_memory,
                timeout=user.timeout,
                multiprocessing_context=user.multiprocessing_context,
                prefetch_factor=user.prefetch_factor,
                persistent_workers=user.persistent_workers,
            )
        return iter(self._inner)

    def pinned(self, data: Any) -> Any:
        """For batches that are made in this process."""
        return _torch.pin_memory(data) if self.loader.pin_memory and self.team.device.type != "cpu" else data


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, torch.utils.data.Subset):
        set_dataset_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, (torch.utils.data.ConcatDataset, torch.utils.data.ChainDataset)):
        for part in dataset.datasets:
            set_dataset_epoch(part, epoch)


def sampler_chain(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that a loader draws from, and those inside it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    found: list[Any] = []
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return found


def unchanged(item: Any) -> Any:
    return item


def _start_worker(dataset: Any, user_function: Callable[[int], None] | None, number: int) -> None:
    shield_loader_worker()
    _torch.show_dataset_to_loader_worker(dataset)
    if user_function is not None:
        user_function(number)
