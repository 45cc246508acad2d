"""What map-style data and streams have in common: settings, generators and loader workers."""

import abc
import contextlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from abreast._util import rng
from abreast._util.rng import AnyGenerator
from abreast.comm import WorkerGroup
from abreast.data.lengths import Lengths
from abreast.data.loader_workers import inner_loader, start_pass
from abreast.data.plan import Cut, Plan
from abreast.data.seeds import Draws, Seeds, draw_seed
from abreast.data.speeds import Speeds
from abreast.data.turn import Turn
from abreast.data.turn_maker import TurnMaker

Trace = dict[str, Any]
"""What a source notes during a pass, so that the pass can be continued from a checkpoint."""

_OWN_EPOCH = "abreast_leaves_its_epoch"


class Place(NamedTuple):
    """Where a loader's next pass starts."""

    epoch: int
    position: int = 0  # in the source's batches
    turn: int = 0
    source: dict[str, Any] | None = None  # its `state_dict`
    draws: dict[str, Any] | None = None  # of a pass that has begun
    is_look: bool = False  # whether it passes over a loaded place, because it is not expected to train


class Request(NamedTuple):
    """What a source needs for one pass."""

    epoch: int
    skip: int  # batches
    cut: Cut
    draws: Draws
    trace: Trace  # the source fills it
    resumed: Trace | None  # that of a saved pass
    speeds: Speeds


@dataclass(eq=False, repr=False)
class Source(abc.ABC):
    """Reads this worker's turns from the parts of the user's loader: its data set, sampler and collator."""

    loader: DataLoader[Any]
    plan: Plan
    group: WorkerGroup
    seeds: Seeds
    number: int  # among the loaders of its run
    lengths: Lengths | None

    def __post_init__(self) -> None:
        loader, plan = self.loader, self.plan
        self.dataset: Any = loader.dataset
        self.seconds = 0.0  # spent on loading, without waits for other workers
        self.is_data_loader = True  # and not another iterable, which we have put into one
        self.is_per_worker = False  # whether the script means to keep each worker's results apart
        self.is_given = False  # whether the script makes the batches, and gives them to `run.share`
        self.has_stock_order = False  # whether torch's own samplers make it
        self.whole = loader.batch_sampler is None
        has_indices = not isinstance(self.dataset, IterableDataset)
        self.maker = TurnMaker(plan, loader.collate_fn, self.whole, self.lengths, has_indices)
        self.lead = (loader.prefetch_factor or 0) * loader.num_workers + 2  # more turns than it deals ahead
        self.shared = plan.split != "none"  # whether all workers go through the same batches
        self.samplers = sampler_chain(loader)
        self.own_generator = None if loader.generator is torch.default_generator else loader.generator
        self.generators: list[AnyGenerator] = []
        self._loading = rng.Generators()
        is_plain = type(self.dataset) in (TensorDataset, list, tuple, range, torch.Tensor)
        self._loading_never_draws = is_plain and loader.collate_fn is default_collate
        self._inner: DataLoader[Any] | None = None

    @abc.abstractmethod
    def turns(self, request: Request) -> Iterator[Turn]: ...

    @abc.abstractmethod
    def order_is_random(self) -> bool:
        """Say whether the order may draw from the global generators."""

    @abc.abstractmethod
    def must_agree(self, micro: int | None) -> bool:
        """Say whether the workers have to tell each other, in every turn, what they have."""

    def open_speeds(self) -> Speeds:
        """Return the speeds of a new pass, which are all 1."""
        return Speeds(self.plan.size)

    def sizes(self) -> dict[str, object]:
        sized = isinstance(self.dataset, Sized) and bool(self.samplers)
        return {
            "the length of the data set": len(self.dataset) if sized else None,
            "the batch size": self.plan.batch_size,
            "drop_last": getattr(self.loader.batch_sampler, "drop_last", None),
        }

    def signature(self) -> dict[str, object]:
        """Return the facts by which a loader is matched with one in a checkpoint."""
        return {"split": self.plan.split, "the number of its generators": len(self.generators)} | self.sizes()

    def fingerprint(self) -> dict[str, Any]:
        """Return the facts that must be equal on all workers that go through the same batches."""
        return {}

    def state_dict(self, trace: Trace | None, behind: int) -> dict[str, Any]:
        """Return the state for a checkpoint, which lies `behind` what was read by so many batches."""
        return {"generators": self.generator_states(), "trace": trace and dict(trace)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_generator_states(state["generators"])

    def check_is_exact(self, option: str) -> None:
        """Refuse an option that deals the global batch, if there is none that is the same on any workers."""
        for name, value, needed in (("split", self.plan.split, "samples"), ("tail", self.plan.tail, "exact")):
            if value != needed:
                other = "" if option == "lengths" else ", or micro_batch_size"
                raise ValueError(
                    f'{option} does not go with {name}="{value}", under which the batches depend on the '
                    f'number of workers; use {name}="{needed}" and no DistributedSampler{other}'
                )

    def check_budget(self, max_tokens: int) -> None:
        """Refuse `max_tokens` now, if it is known that a sample will not fit."""
        if self.lengths is None:
            raise ValueError("max_tokens needs each sample's length; give run.prepare_loader its lengths=")
        if self.has_stock_order and type(self.samplers[-1]) in (RandomSampler, SequentialSampler):
            self.lengths.check_all_fit(max_tokens)

    def set_epoch(self, epoch: int) -> None:
        for holder in self.samplers:
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        set_dataset_epoch(self.dataset, epoch)

    def find_generators(self, holders: list[Any]) -> None:
        """Find the user's own random generators, on which the order may depend."""
        values = [self.loader.generator]
        for holder in holders:
            values += getattr(holder, "__dict__", {}).values()
        found = {id(value): value for value in values if rng.is_own_generator(value)}
        self.generators = list(found.values())

    def generator_states(self) -> list[Any]:
        return [rng.state_of(generator) for generator in self.generators]

    def set_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            rng.set_state_of(generator, state)

    def takes_base_seed(self, epoch: int) -> bool:
        """Say whether a plain DataLoader draws a seed for its workers at the start of this pass."""
        return self.is_data_loader and not (self.loader.persistent_workers and epoch)

    def draw_base_seed(self, epoch: int, draws: Draws) -> None:
        """Make the draw of a plain DataLoader's `iter`. The order's generators must be installed."""
        if self.own_generator is not None and self.takes_base_seed(epoch):
            draw_seed(self.own_generator)
        elif draws.takes_base_seed:
            draw_seed(torch.default_generator)

    def order_seed(self, epoch: int, draws: Draws) -> int:
        return draws.derive("order", epoch, None if self.shared else self.plan.rank)

    def load_seed(self, request: Request, position: int = 0) -> int:
        """Return the seed for loading one batch. It does not depend on the loader worker that does so."""
        rank = None if self._loads_alike(request.cut) else self.plan.rank
        return request.draws.derive("load", request.epoch, rank, position)

    def _loads_alike(self, cut: Cut) -> bool:
        """Say whether a sample must be loaded with the same draws on any worker."""
        return cut.in_chunks or (self.lengths is not None and self.lengths.needs_samples)

    def loading(self, request: Request, position: int) -> contextlib.AbstractContextManager[None]:
        """Seed the generators for loading one batch in this process.

        So a batch is augmented alike whenever it is loaded, and on all workers that share its sequences.
        """
        if self._loading_never_draws and not self._loads_alike(request.cut):
            return contextlib.nullcontext()
        return self._loading.reseeded(self.load_seed(request, position))

    def through_workers(self, dataset: Any, sampler: Any, seeds: torch.Generator) -> Iterator[Any]:
        """Iterate over `dataset` with as many processes as the user's loader asks for."""
        user = self.loader
        if self._inner is None or not user.persistent_workers:
            self._inner = inner_loader(
                user, dataset, batch_size=None, sampler=sampler, generator=seeds, pin_memory=user.pin_memory
            )
        return start_pass(self._inner)

    def release(self) -> None:
        """End persistent loader workers now, and not whenever the collector comes."""
        self._inner = None

    def pinned(self, turn: Turn) -> Turn:
        """Pin a turn that was made in this process, if the user's loader asks for that."""
        return turn.pin_memory() if self.loader.pin_memory and self.group.device.type != "cpu" else turn


def leave_epoch_to_script(dataset: object) -> None:
    """Mark a data set whose `set_epoch` no loader is to call. The mark goes with it to loader workers."""
    getattr(dataset, "__dict__", {})[_OWN_EPOCH] = True


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    if _OWN_EPOCH in getattr(dataset, "__dict__", ()):
        return
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, torch.utils.data.Subset):
        set_dataset_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, (torch.utils.data.ConcatDataset, torch.utils.data.ChainDataset)):
        for part in dataset.datasets:
            set_dataset_epoch(part, epoch)


def sampler_chain(loader: DataLoader[Any]) -> list[Any]:
    """List the sampler that a loader draws from, and those inside it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    found: list[Any] = []
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return found


def is_torchdata_loader(loader: object) -> bool:
    """Say whether it is torchdata's `StatefulDataLoader`, which iterates as torch's and has a state."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith("torchdata.")
