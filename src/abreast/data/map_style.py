"""Map-style data: every worker runs the same sampler, and loads only its own indices."""

import copy
import hashlib
import itertools
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from abreast._util import rng
from abreast._util.nested import map_leaves
from abreast.comm import Call, Op
from abreast.comm.transport import as_bytes
from abreast.data import huggingface
from abreast.data import plan as planning
from abreast.data.device_copy import one_ahead
from abreast.data.loader_workers import Jobs
from abreast.data.plan import Cut, Share
from abreast.data.seeds import Draws
from abreast.data.source import Request, Source, Trace, set_dataset_epoch
from abreast.data.turn import Turn, mark_of
from abreast.data.turn_maker import TurnMaker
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


class _Job(NamedTuple):
    """One turn's work for a loader worker."""

    epoch: int
    seed: int
    share: Share
    cut: Cut
    speeds: tuple[float, ...]


@dataclass
class _EarlierPass:
    epoch: int
    draws: Draws
    num_batches: int = 0


class MapStyleSource(Source):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.find_generators(self.samplers)
        self.has_stock_order = all(type(sampler) in _STOCK for sampler in self.samplers)
        self._stateful = [
            s for s in self.samplers if hasattr(s, "state_dict") and hasattr(s, "load_state_dict")
        ]
        self._history: list[_EarlierPass] = []  # only for a sampler that nothing but a replay restores
        self._fetcher = _Fetcher(self.dataset, self.maker)
        self._jobs = Jobs[_Job]()

    def must_agree(self, micro: int | None) -> bool:
        if (self.whole and micro is not None) or (self.lengths is not None and self.lengths.needs_samples):
            return True
        return not (
            self.shared or (self.has_stock_order and type(self.samplers[-1]) is data.DistributedSampler)
        )

    def fingerprint(self) -> dict[str, Any]:
        facts = _facts(self.dataset, "the data set")
        facts["the content of lengths"] = self.lengths and self.lengths.checksum.to_bytes(4)
        for sampler in self.samplers:
            if type(sampler) is data.SubsetRandomSampler or type(sampler) in (list, range):
                facts["the sampler's indices"] = _digest(getattr(sampler, "indices", sampler))
            elif type(sampler) is data.WeightedRandomSampler:
                facts["the sampler's weights"] = _digest(sampler.weights)
        if self.has_stock_order:
            facts["the number of batches"] = len(self.loader)
        return facts

    def order_is_random(self) -> bool:
        if not self.has_stock_order:
            return True
        return any(
            getattr(sampler, "generator", 0) in (None, torch.default_generator) for sampler in self.samplers
        )

    def state_dict(self, trace: Trace | None, behind: int) -> dict[str, Any]:
        history = self._history[: trace["pass"]] if trace else self._history
        return super().state_dict(trace, behind) | {
            "history": [earlier.num_batches for earlier in history],
            "history_draws": [[earlier.epoch, earlier.draws.state_dict()] for earlier in history],
            "samplers": trace["samplers"] if trace else [sampler.state_dict() for sampler in self._stateful],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = [
            _EarlierPass(epoch, Draws(**draws), count)
            for count, (epoch, draws) in zip(state["history"], state["history_draws"], strict=True)
        ]
        for earlier in history[len(self._history) :]:
            with earlier.draws.order_generators(self.order_seed(earlier.epoch, earlier.draws)):
                batches = iter(self.samplers[0])
                self.draw_base_seed(earlier.epoch, earlier.draws)
                deque(itertools.islice(batches, earlier.num_batches), maxlen=0)
        self._history = history
        for sampler, saved in zip(self._stateful, state["samplers"], strict=True):
            sampler.load_state_dict(saved)
        super().load_state_dict(state)

    def turns(self, request: Request) -> Iterator[Turn]:
        shares = planning.shares(self._order(request), self.plan, request.skip)
        jobs = (self._job_for(share, request) for share in shares)
        if self.loader.num_workers:
            yield from self._turns_through_workers(request, jobs)
            return
        for job in jobs:
            with self.loading(request, job.share.position):
                turn = self._fetcher.load(job)
            yield self.pinned(turn)

    def _job_for(self, share: Share, request: Request) -> _Job:
        seed, speeds = self.load_seed(request, share.position), request.speeds.at(share.position)
        return _Job(request.epoch, seed, share, request.cut, speeds)

    def _turns_through_workers(self, request: Request, jobs: Iterator[_Job]) -> Iterator[Turn]:
        self._jobs.current = jobs
        seed = request.draws.derive("loader workers", request.epoch, self.plan.rank)
        turns = self.through_workers(self._fetcher, self._jobs, torch.Generator().manual_seed(seed))
        # A sampler of the user's own may follow the training, and must be read no earlier than in torch.
        if self.has_stock_order and self.group.is_stream_ordered:
            return one_ahead(turns, self._start_copy)
        return turns

    def _start_copy(self, turn: Turn) -> None:
        if turn.batches:
            turn.batches[0].start_copy(self.group.device)

    def _order(self, request: Request) -> Iterator[list[Any]]:
        """Yield the sampler's batches, drawn from generators that are the same on all workers.

        A resumed pass is drawn again from its start, with the user's generators wound back. Once it has
        caught up they go forward again, since something else may have drawn from them meanwhile.
        """
        epoch, draws, trace, resumed = request.epoch, request.draws, request.trace, request.resumed
        now = self.generator_states()
        if resumed:
            self.set_generator_states(resumed["start"])
        trace.update(start=resumed["start"] if resumed else now, drawn=0)
        trace["pass"] = len(self._history)
        trace["samplers"] = copy.deepcopy([sampler.state_dict() for sampler in self._stateful])
        record = _EarlierPass(epoch, Draws(**draws.state_dict()))
        if not (
            self.has_stock_order or self._stateful or any(hasattr(s, "set_epoch") for s in self.samplers)
        ):
            self._history.append(record)
        generators, checksum = draws.order_generators(self.order_seed(epoch, draws)), 0
        with generators:
            batches = iter(self.samplers[0])
            self.draw_base_seed(epoch, draws)
            batch = next(batches, _END)
        draws.mark_first_batch()
        for drawn in itertools.count(1):
            trace["drawn"] = record.num_batches = drawn
            if resumed and drawn == resumed["drawn"]:
                self.set_generator_states(now)
            items = [] if batch is _END else [batch] if self.whole else list(batch)
            if not self.has_stock_order and self.shared:
                checksum = zlib.crc32(repr([_plain(item) for item in items]).encode(), checksum)
                if batch is _END or drawn % _CHECK_EVERY == 1:
                    self._compare(checksum)
            if batch is _END:
                return
            yield items
            if self.has_stock_order:
                batch = next(batches, _END)
            else:
                with generators:
                    batch = next(batches, _END)

    def _compare(self, checksum: int) -> None:
        everyone = self.group.all_gather_object(Call(Op.LOADER, "its sampler"), checksum, usually_equal=True)
        if len(set(everyone.values())) > 1:
            raise MismatchError(
                "the sampler gives another order on each worker; seed whatever it was built from, "
                'or use split="none" if it is meant to yield only this worker\'s data'
            )


class _Fetcher(data.Dataset[Any]):
    """Loads and collates this worker's share, in this process or in a loader worker."""

    def __init__(self, dataset: Any, maker: TurnMaker) -> None:
        self._dataset = dataset
        self._maker = maker
        self._many = None if maker.is_whole else getattr(dataset, "__getitems__", None)
        self._epoch = -1

    def load(self, job: _Job) -> Turn:
        return self._maker.make(job.share, self._samples, job.cut, job.seed, job.speeds)

    def __getitem__(self, job: _Job) -> Turn:
        """Load one turn, in a loader worker."""
        if job.epoch != self._epoch:  # a persistent worker has its own copy of the data set
            set_dataset_epoch(self._dataset, job.epoch)
            self._epoch = job.epoch
        rng.seed_all(job.seed)
        return self.load(job)

    def _samples(self, indices: list[Any]) -> Any:
        return self._many(indices) if self._many else [self._dataset[index] for index in indices]


def _plain(index: Any) -> Any:
    """Turn an index into a form whose text is the same in every process."""
    if isinstance(index, (list, tuple)):
        return [_plain(part) for part in index]
    if hasattr(index, "tolist"):
        return index.tolist()
    return type(index).__name__ if type(index).__repr__ is object.__repr__ else index


def _digest(values: Any) -> bytes:
    """Hash indices or weights, of which there may be many millions."""
    digest = hashlib.blake2b(digest_size=4)
    if isinstance(values, torch.Tensor):
        digest.update(as_bytes(values.detach().cpu().contiguous()).numpy().data)
    elif isinstance(values, np.ndarray) and not values.dtype.hasobject:
        digest.update(np.ascontiguousarray(values).data)
    elif isinstance(values, range) or not isinstance(values, Iterable):
        digest.update(repr(_plain(values)).encode())
    else:
        items = iter(values)
        while chunk := list(itertools.islice(items, 1 << 14)):
            digest.update(repr([item if type(item) is int else _plain(item) for item in chunk]).encode())
    return digest.digest()


def _without_paths(rows: Any) -> Any:
    """Cut paths down to their last name, since machines may keep the same files in different folders."""
    return map_leaves(lambda leaf: os.path.basename(leaf) if isinstance(leaf, str) else leaf, rows)


def _facts(dataset: Any, name: str, depth: int = 0) -> dict[str, Any]:
    """Collect what can be seen of a data set without running the user's code."""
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
    elif (rows_stored := huggingface.first_rows(dataset)) is not None:
        facts[f"the start of {name}"] = _digest([mark_of(_without_paths(rows_stored))])
    elif depth < 3:
        for attribute, inner in getattr(dataset, "__dict__", {}).items():
            if isinstance(inner, data.Dataset):
                facts |= _facts(inner, f"{attribute} of {name}", depth + 1)
    return facts
