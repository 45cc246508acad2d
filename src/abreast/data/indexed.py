"""Map-style data: every worker runs the same sampler, and loads only its own indices."""

import copy
import hashlib
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch.utils import data

from abreast import rng
from abreast.comm import Call, Op, WorkerGroup
from abreast.data import huggingface
from abreast.data import plan as planning
from abreast.data.plan import Piece, Plan, Share
from abreast.data.source import Seeds, Source, Trace, set_dataset_epoch
from abreast.data.turn import Turn, make_turn
from abreast.errors import MismatchError

# These draw from the global generators for their first batch only, and have no other state.
_STOCK = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    range,
)
_CHECK_EVERY = 64  # batches between comparisons of a custom sampler's order
_END: Any = object()
Job = tuple[int, int, list[list[Any]]]  # epoch, seed, indices by micro-batch


class Indexed(Source):
    def __init__(
        self, loader: data.DataLoader[Any], plan: Plan, group: WorkerGroup, seeds: Seeds, number: int
    ) -> None:
        super().__init__(loader, plan, group, seeds, number)
        self.find_generators(self.samplers)
        self._stock = all(type(sampler) in _STOCK for sampler in self.samplers)
        self._stateful = [
            s for s in self.samplers if hasattr(s, "state_dict") and hasattr(s, "load_state_dict")
        ]
        self._history: list[int] = []  # batches drawn in each pass, where only a replay restores a sampler
        self._fetcher = _Fetcher(self.dataset, loader.collate_fn, self.whole)
        self._jobs = _Jobs()

    def must_agree(self, micro: int | None) -> bool:
        if self.whole and micro is not None:
            return True
        return not (self.shared or (self._stock and type(self.samplers[-1]) is data.DistributedSampler))

    def fingerprint(self) -> dict[str, Any]:
        facts = _facts(self.dataset, "the data set")
        for sampler in self.samplers:
            if type(sampler) is data.SubsetRandomSampler or type(sampler) in (list, range):
                facts["the sampler's indices"] = _digest(getattr(sampler, "indices", sampler))
            elif type(sampler) is data.WeightedRandomSampler:
                facts["the sampler's weights"] = _digest(sampler.weights)
        if self._stock:
            facts["the number of batches"] = len(self.loader)
        return facts

    def state_dict(self, trace: Trace | None, up_to_date: bool) -> dict[str, Any]:
        history = self._history[: trace["pass"]] if trace else self._history
        samplers = trace["samplers"] if trace else [sampler.state_dict() for sampler in self._stateful]
        return super().state_dict(trace, up_to_date) | {"history": list(history), "samplers": samplers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for epoch in range(len(self._history), len(state["history"])):
            with rng.Generators(self.order_seed(epoch)):
                deque(itertools.islice(self.samplers[0], state["history"][epoch]), maxlen=0)
        self._history = list(state["history"])
        for sampler, saved in zip(self._stateful, state["samplers"], strict=True):
            sampler.load_state_dict(saved)
        super().load_state_dict(state)

    def turns(
        self, epoch: int, skip: int, micro: int | None, trace: Trace, resumed: Trace | None
    ) -> Iterator[Turn]:
        shares = planning.shares(self._order(epoch, trace, resumed), self.plan, skip)
        cut = None if self.whole else micro
        if self.loader.num_workers:
            yield from self._turns_through_workers(epoch, shares, cut, micro)
            return
        load = self._fetcher.load
        for share in shares:
            pieces = planning.pieces(share, cut, self.plan.tail)
            with self.loading(epoch, share.position):
                loaded = [load(piece.items) for piece in pieces]
            yield make_turn(share, pieces, self.pinned(loaded), self.whole, micro)

    def _turns_through_workers(
        self, epoch: int, shares: Iterator[Share], cut: int | None, micro: int | None
    ) -> Iterator[Turn]:
        ahead: deque[tuple[Share, list[Piece]]] = deque()

        def jobs() -> Iterator[Job]:
            for share in shares:
                ahead.append((share, planning.pieces(share, cut, self.plan.tail)))
                yield epoch, self.load_seed(epoch, share.position), [piece.items for piece in ahead[-1][1]]

        self._jobs.current = jobs()
        seeds = torch.Generator().manual_seed(
            rng.derive("loader workers", self.seeds.base, epoch, self.plan.rank)
        )
        for loaded in self.through_workers(self._fetcher, self._jobs, seeds):
            yield make_turn(*ahead.popleft(), loaded, self.whole, micro)

    def _order(self, epoch: int, trace: Trace, resumed: Trace | None) -> Iterator[list[Any]]:
        """The sampler's batches, drawn from generators that are the same on all workers.

        A resumed pass is drawn again from its start, with the generators wound back. Once it has
        caught up they go forward again, since something else may have drawn from them meanwhile.
        """
        now = self.generator_states()
        if resumed:
            self.set_generator_states(resumed["start"])
        trace.update(start=resumed["start"] if resumed else now, drawn=0)
        trace.update(
            {"pass": len(self._history), "samplers": copy.deepcopy([s.state_dict() for s in self._stateful])}
        )
        replayed = not (self._stock or self._stateful or any(hasattr(s, "set_epoch") for s in self.samplers))
        if replayed:
            self._history.append(0)
        generators, checksum = rng.Generators(self.order_seed(epoch)), 0
        with generators:
            batches = iter(self.samplers[0])
            self.draw_base_seed(epoch)
            batch = next(batches, _END)
        for drawn in itertools.count(1):
            trace["drawn"] = drawn
            if replayed:
                self._history[trace["pass"]] = drawn
            if resumed and drawn == resumed["drawn"]:
                self.set_generator_states(now)
            items = [] if batch is _END else [batch] if self.whole else list(batch)
            if not self._stock and self.shared:
                checksum = zlib.crc32(repr([_plain(item) for item in items]).encode(), checksum)
                if batch is _END or drawn % _CHECK_EVERY == 1:
                    self._compare(checksum)
            if batch is _END:
                return
            yield items
            if self._stock:
                batch = next(batches, _END)
            else:
                with generators:
                    batch = next(batches, _END)

    def _compare(self, checksum: int) -> None:
        if len(set(self.group.all_gather_object(Call(Op.LOADER, "its sampler"), checksum).values())) > 1:
            raise MismatchError(
                "the sampler gives another order on each worker; seed whatever it was built from, "
                'or use split="none" if it is meant to yield only this worker\'s data'
            )


class _Fetcher(data.Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any], whole: bool) -> None:
        self._dataset = dataset
        self._collate = collate
        self._whole = whole
        self._many = getattr(dataset, "__getitems__", None)
        self._epoch = -1

    def load(self, indices: list[Any]) -> Any:
        if self._whole:
            return self._collate(self._dataset[indices[0]])
        return self._collate(self._many(indices) if self._many else [self._dataset[i] for i in indices])

    def __getitem__(self, job: Job) -> list[Any]:
        """In a loader worker."""
        epoch, seed, pieces = job
        if epoch != self._epoch:  # a persistent worker has its own copy of the data set
            set_dataset_epoch(self._dataset, epoch)
            self._epoch = epoch
        rng.seed_all(seed)
        return [self.load(indices) for indices in pieces]


class _Jobs:
    """A sampler whose content changes from pass to pass, as persistent workers need."""

    current: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.current


def _plain(index: Any) -> Any:
    """An index in a form whose text is the same in every process."""
    if isinstance(index, (list, tuple)):
        return [_plain(part) for part in index]
    if hasattr(index, "tolist"):
        return index.tolist()
    return type(index).__name__ if type(index).__repr__ is object.__repr__ else index


def _digest(values: object) -> bytes:
    return hashlib.blake2b(repr(_plain(values)).encode(), digest_size=4).digest()


def _facts(dataset: Any, name: str, depth: int = 0) -> dict[str, Any]:
    """Only what can be seen without running the user's code."""
    facts: dict[str, Any] = {f"the length of {name}": len(dataset) if isinstance(dataset, Sized) else None}
    if isinstance(dataset, data.Subset):
        facts[f"the choice of indices in {name}"] = _digest(dataset.indices)
        facts |= _facts(dataset.dataset, f"the whole of {name}")
    elif isinstance(dataset, data.ConcatDataset):
        for number, part in enumerate(dataset.datasets):
            facts |= _facts(part, f"part {number} of {name}")
    elif type(dataset) is data.TensorDataset:
        for number, tensor in enumerate(dataset.tensors):
            if tensor.layout == torch.strided:
                rows = tensor.detach()[:: max(len(tensor) // 16, 1)].flatten()
                facts[f"the content of tensor {number} of {name}"] = rows[:: max(len(rows) // 256, 1)].cpu()
    elif (indices := huggingface.first_indices(dataset, 256)) is not None:
        facts[f"the choice of indices in {name}"] = _digest(indices)
    elif depth < 3:
        for attribute, inner in getattr(dataset, "__dict__", {}).items():
            if isinstance(inner, data.Dataset):
                facts |= _facts(inner, f"{attribute} of {name}", depth + 1)
    return facts
