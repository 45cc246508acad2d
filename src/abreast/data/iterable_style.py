"""Iterable data. Where it is to be split, every worker reads all of it and collates its own part."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import graph_settings

from abreast._util import rng
from abreast.comm import pickling
from abreast.data import huggingface
from abreast.data import plan as planning
from abreast.data.plan import Cut, Share
from abreast.data.seeds import draw_seed
from abreast.data.source import Request, Source, Trace, is_torchdata_loader, sampler_chain, set_dataset_epoch
from abreast.data.speeds import Speeds
from abreast.data.turn import Turn, mark_of
from abreast.data.turn_maker import TurnMaker
from abreast.errors import CheckpointError

_MARKED_TURNS = 4  # in which workers compare the content of their streams


class IterableOfBatches(data.IterableDataset[Any]):
    """Any iterable of batches, as a data set."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        set_dataset_epoch(self.batches, epoch)
        if isinstance(self.batches, data.DataLoader):
            for holder in (*sampler_chain(self.batches), self.batches.dataset):
                set_dataset_epoch(holder, epoch)

    def state_dict(self) -> Any:
        return self.batches.state_dict()  # type: ignore[attr-defined]

    def load_state_dict(self, state: Any) -> None:
        self.batches.load_state_dict(state)  # type: ignore[attr-defined]


class IterableSource(Source):
    """The source for an `IterableDataset`, or for any other iterable of batches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        loader, plan = self.loader, self.plan
        self.samplers = []
        if isinstance(self.dataset, IterableOfBatches):
            self.is_data_loader = False  # if it is one all the same, it draws for itself
        self.find_generators([self.dataset, getattr(self.dataset, "batches", None)])
        self._reader = _Reader(loader, self.maker)
        self._stateful = not loader.num_workers and plan.tail != "pad" and resumes_exactly(self.dataset)
        self._may_be_spent = False
        self._is_pipe = isinstance(self.dataset, data.IterDataPipe)
        self._seeds_pipe = True  # as a DataLoader does; a checkpoint says how its run has shuffled

    def must_agree(self, micro: int | None) -> bool:
        return True

    def open_speeds(self) -> Speeds:
        if not self.loader.num_workers:
            return super().open_speeds()
        if not self.loader.persistent_workers:  # an earlier pass may still be running
            self._reader.speeds = super().open_speeds().share_memory()
        self._reader.speeds.change((1.0,) * self.plan.size, 0)
        return self._reader.speeds

    def state_dict(self, trace: Trace | None, behind: int) -> dict[str, Any]:
        state = super().state_dict(trace, behind)
        state["seeds_pipe"] = self._seeds_pipe
        if trace:
            direct = self._stateful and not behind
            state["trace"].update(direct=direct, dice=trace["dice"].state if direct else None)
            if not direct:
                return state | {"stream": trace["stream"]}
        return state | {"stream": self.dataset.state_dict() if self._stateful else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seeds_pipe = state["seeds_pipe"]
        if self._stateful and state["stream"] is not None:
            self.dataset.load_state_dict(state["stream"])
            self._may_be_spent = True

    def order_is_random(self) -> bool:
        return True

    def turns(self, request: Request) -> Iterator[Turn]:
        epoch, skip, _, draws, trace, resumed, _ = request
        direct = bool(resumed and resumed["direct"] and self._stateful)
        if resumed and not direct:
            self.set_generator_states(resumed["start"])
        state = resumed["dice"] if resumed and direct else None
        generators = draws.order_generators(self.order_seed(epoch, draws), state)
        trace.update(
            start=self.generator_states(), ended=False, dice=generators, first=resumed and resumed["first"]
        )
        trace["stream"] = copy.deepcopy(self.dataset.state_dict()) if self._stateful else None
        if resumed and direct:
            trace.update(start=resumed["start"], stream=resumed["stream"], ended=resumed["ended"])
        if self.loader.num_workers:
            yield from self._turns_through_workers(request, generators)
            return
        if not direct:
            with generators:
                if self._is_pipe and self._seeds_pipe:
                    _seed_pipe(self.dataset, draw_seed(self.own_generator or torch.default_generator))
                self.draw_base_seed(epoch, draws)
        batches = self._read(generators, request, direct)
        # A stream that knows its own place needs no replay, but the count goes on from `skip`.
        offset = skip if direct else 0
        for share in planning.shares(batches, self.plan, skip - offset):
            if offset:
                share = share._replace(position=share.position + offset)
            yield self._collate(share, request)

    def _read(self, generators: rng.Generators, request: Request, direct: bool) -> Iterator[list[Any]]:
        """Yield the stream's batches.

        It draws from `generators`, and so shuffles alike wherever it is read.
        """
        trace = request.trace
        if trace["ended"]:
            self._may_be_spent = True
            return
        retry, self._may_be_spent = self._may_be_spent and not direct, False
        batches = self._reader.batches(trace)
        with generators:
            batch = next(batches, None)
            if batch is None and retry:  # the state that it was given stood at the end of an epoch
                trace["ended"] = False
                batches = self._reader.batches(trace)
                batch = next(batches, None)
        if not direct:
            request.draws.mark_first_batch()
            expected, trace["first"] = trace["first"], mark_of(batch)
            if expected not in (None, trace["first"]):
                raise CheckpointError(
                    "the stream begins otherwise than in the saved run, so its place cannot be found by a "
                    "replay; make its order depend on set_epoch alone, or give it a state_dict"
                )
        while batch is not None:
            yield batch
            with generators:
                batch = next(batches, None)

    def _collate(self, share: Share, request: Request) -> Turn:
        seed = self.load_seed(request, share.position)
        with self.loading(request, share.position):
            turn = self._reader.make_turn(share, request.cut, seed, request.speeds)
        return self.pinned(turn)

    def _turns_through_workers(self, request: Request, generators: rng.Generators) -> Iterator[Turn]:
        epoch, draws = request.epoch, request.draws
        order_seed = self.order_seed(epoch, draws)
        seeds = (self.own_generator if self.shared else None) or torch.Generator().manual_seed(order_seed)
        if draws.start is not None and draws.takes_base_seed:  # the loader workers get plain PyTorch's seeds
            seeds.set_state(draws.start["torch"])
            with generators:
                if self._is_pipe:
                    draw_seed(torch.default_generator)
                    draw_seed(torch.default_generator)  # loader workers bring a second, unused one
                self.draw_base_seed(epoch, draws)
            draws.mark_first_batch()
        self._reader.settings.numpy()[:] = (
            epoch,
            order_seed,
            self.load_seed(request),
            draw_seed(seeds) if self._is_pipe else 0,
            *(number or 0 for number in request.cut),
        )
        items = self.through_workers(self._reader, None, seeds)
        if self._is_pipe:
            draw_seed(seeds)
        if not self._reader.collates:
            for share in planning.shares(map(pickling.decode, items), self.plan, request.skip):
                yield self._collate(share, request)
            return
        items = itertools.islice(items, request.skip, None)
        for position, turn in enumerate(items, request.skip + 1):
            turn.position = position
            yield turn


class _Reader(data.IterableDataset[Any]):
    """Batches a stream as a plain DataLoader does, in this process or in each loader worker."""

    def __init__(self, loader: data.DataLoader[Any], maker: TurnMaker) -> None:
        self._dataset: Any = loader.dataset
        self._maker = maker
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._plan = plan = maker.plan
        self._persistent = loader.persistent_workers
        # Dealing and padding need the order in which the loader workers' batches interleave, so
        # there they hand over raw samples.
        self.collates = plan.split != "batches" and plan.tail != "pad"
        self._is_sharded = False
        # The numbers that `__iter__` unpacks. Persistent workers see changes.
        self.settings = torch.zeros(4 + len(Cut()), dtype=torch.int64, device="cpu")
        self.speeds = Speeds(plan.size)
        if loader.num_workers:
            self.settings.share_memory_()
            self.speeds.share_memory()

    def batches(self, trace: Trace) -> Iterator[list[Any]]:
        samples, size = iter(self._dataset), self._batch_size or 1
        while not trace["ended"]:
            batch = list(itertools.islice(samples, size))
            trace["ended"] = len(batch) < size
            if len(batch) == size or (batch and not self._drop_last):
                yield batch

    def make_turn(self, share: Share, cut: Cut, seed: int, speeds: Speeds) -> Turn:
        plan = self._plan
        is_marked = plan.split != "none" and plan.size > 1 and share.position <= _MARKED_TURNS * plan.size
        mark = mark_of(share.spare) if is_marked else 0  # before a collate function can change the samples
        turn = self._maker.make(share, list, cut, seed, speeds.at(share.position))
        turn.mark ^= mark
        return turn

    def __iter__(self) -> Iterator[Any]:
        """Read one pass, in a loader worker."""
        epoch, order_seed, load_seed, pipe_seed, size, in_chunks, max_tokens, *rest = self.settings.tolist()
        cut, speeds = Cut(size or None, bool(in_chunks), max_tokens or None, *rest), self.speeds
        worker = data.get_worker_info()
        assert worker is not None
        set_dataset_epoch(self._dataset, epoch)
        if isinstance(self._dataset, data.IterDataPipe):  # torch does this only for a loader's own data set
            if not self._is_sharded:
                graph_settings.apply_sharding(self._dataset, worker.num_workers, worker.id)
                self._is_sharded = True
            _seed_pipe(self._dataset, pipe_seed)
        if self._persistent:  # torch seeds it only once, so a resumed run would shuffle otherwise
            rng.seed_all(rng.derive(order_seed, worker.id))
        batches = self.batches({"ended": False})
        if not self.collates:
            yield from map(pickling.encode, batches)
            return
        # Collation differs by worker, and must not disturb the stream's shuffling.
        generators = rng.Generators()
        for share in planning.shares(batches, self._plan):
            seed = rng.derive(load_seed, worker.id, share.position)
            with generators.reseeded(seed):
                turn = self.make_turn(share, cut, seed, speeds)
            yield turn


def _seed_pipe(pipe: data.IterDataPipe[Any], seed: int) -> None:
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(seed))


def resumes_exactly(dataset: Any) -> bool:
    if isinstance(dataset, IterableOfBatches):
        loader: Any = dataset.batches
        return is_torchdata_loader(loader) and not huggingface.has_shuffle_buffer(loader.dataset)
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return has_state and not huggingface.has_shuffle_buffer(dataset)
