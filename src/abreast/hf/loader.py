"""The Trainer's loaders. The batches that one process would have are dealt to the workers as chunks.

Every worker goes through the whole order, or the whole stream, exactly as Accelerate's loader would in one
process. `dealer.py` then deals each update's batches by their work, and a worker collates its own.
"""

import contextlib
import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import data

from abreast._util import rng
from abreast._util.nested import copy_contents, to_device
from abreast.comm import Call, Op
from abreast.data.loader_workers import Jobs, inner_loader, start_pass
from abreast.data.plan import Cut
from abreast.data.seeds import Draws, draw_seed
from abreast.data.turn import Batch, mark_of
from abreast.data.turn_agreement import check_same_data
from abreast.errors import MismatchError, warn
from abreast.hf.dataset_generators import load_with_seed
from abreast.hf.dealer import Dealer
from abreast.hf.sample_check import check_same_contents
from abreast.run.run import Run

_MARKED_TURNS = 4  # in which the workers compare what they have read


class OwnChunks(NamedTuple):
    """This worker's chunks of the batches that are dealt together."""

    chunks: list[Batch]  # fillers come last; until they are loaded, their data is indices or samples
    seeds: dict[int, int]  # by the number of a chunk
    most: int  # the largest number of chunks that any worker has
    num_dealt: int  # to all workers
    mark: int | None  # a checksum of the first batch of all, early in a pass
    is_last: bool

    def seed_of(self, chunk: Batch) -> int:
        assert chunk.chunk is not None
        return self.seeds[chunk.chunk.number]

    @property
    def real(self) -> list[Batch]:
        return [chunk for chunk in self.chunks if not chunk.filler]


class OrderStart(NamedTuple):
    """The states of the generators on which the order of a pass depends."""

    global_ones: rng.State
    own: list[Any]


class DealtLoader:
    """A loader that yields every N-th batch, and a filler if they do not go round."""

    def __init__(
        self,
        original: Iterable[Any],
        run: Run,
        seed: int,
        on_batch: Callable[[bool | None], None],
        checked_datasets: set[int],
    ) -> None:
        """Wrap a loader. `on_batch` hears whether each yielded batch is a filler, and None after the last."""
        self.original = original
        self.epoch = 0
        self.max_tokens: int | None = None  # by which the batches that are dealt together are cut anew
        self.has_begun = False  # whether it has had a pass, also before a resume
        self.drawn_at_end: rng.State = {}  # what the end of the order has left in the global generators
        self.was_pooled = False  # whether the loop over it has shared anything with the other workers
        self._run, self._seed, self._on_batch = run, seed, on_batch
        self._checked_datasets = checked_datasets
        self._source = source = run.integration.open_source(original)
        if not source.shared and run.data_size > 1:
            raise ValueError(
                "the Trainer's data is already split by worker, and so depends on their number; leave out "
                "the DistributedSampler or split_dataset_by_node, and it is dealt for you"
            )
        self._is_stream = isinstance(source.dataset, data.IterableDataset)
        self._load = _ChunkLoader(source.loader, self._is_stream)
        self._jobs = Jobs[OwnChunks]()
        self._inner = self._make_inner()
        self._was_opened = False  # in this process
        self._was_checked = False

    def __getattr__(self, name: str) -> Any:
        if name == "original":  # as in a copy that is still being made
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return -(-self.num_batches() // self._run.data_size)

    def __iter__(self) -> Iterator[Any]:
        self.was_pooled = False
        try:
            for own in self.read(self._run.data_size, self.own_start()):
                self._on_batch(own.chunks[0].filler)
                yield own.chunks[0].data
            if self._run.data_size > 1 and not self.was_pooled:
                warn(
                    "a loop over one of the Trainer's loaders has seen only this worker's batches; pass "
                    "what comes of each to trainer.accelerator.gather_for_metrics, or loop over "
                    "loader.whole()"
                )
        finally:
            self._on_batch(None)

    def num_batches(self) -> int:
        """Count the batches of all workers. It raises `TypeError` for a stream with no length."""
        return len(self.original)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def agree_on_start(self) -> OrderStart:
        """Return worker 0's generators, after checking that all have the same data. Every worker calls it."""
        if not self._was_checked:
            check_same_data(self._source)
            check_same_contents(self._run, self._source.dataset, self._checked_datasets)
            self._was_checked = True
        return self._run.integration.workers.all_gather_object(
            Call(Op.TRAINER, "a new pass"), self.own_start()
        )[0]

    def read(
        self, size: int, start: OrderStart, skip: int = 0, limit: int | None = None, trains: bool = False
    ) -> Iterator[OwnChunks]:
        """Read a pass of at most `limit` batches, `size` at a time, without the first `skip` such groups.

        The order draws from generators of its own, and moves the global ones as a DataLoader would. A batch
        for training has a seed that a resume repeats.
        """
        epoch, draws, self.drawn_at_end = self.epoch, Draws(0, start.global_ones), {}
        self._source.set_generator_states(start.own)
        generators = draws.order_generators(0)
        with generators:
            self._tell_epoch(times=2 if trains else 1)
        variant = ("epoch", epoch) if trains else zlib.crc32(start.global_ones["torch"].numpy().data)
        seed = rng.derive(self._seed, variant)
        groups = itertools.islice(self._read(size, draws, generators, limit), skip, None)
        for own in self._load_all(self._deal(groups, seed, skip * size), seed, skip):
            if own.is_last:  # only now, since loader workers read the order ahead
                self.drawn_at_end = draws.drawn_since_first_batch()
                rng.set_state(rng.get_state() | self.drawn_at_end)
            for chunk in own.chunks:
                chunk.data = to_device(chunk.data, self._run.device)
            yield own
        self.epoch = epoch + 1

    def whole(self) -> Iterator[Any]:
        """Yield the batches of all workers. One worker may read them without the others."""
        return (to_device(batch, self._run.device) for batch in self.original)

    def own_start(self) -> OrderStart:
        return OrderStart(rng.get_state(), self._source.generator_states())

    def _tell_epoch(self, times: int) -> None:
        """Call `set_epoch`, as Accelerate's loader does and the Trainer's loop does again.

        Each call may draw.
        """
        for holder in [*self._source.samplers, self._source.dataset] * times:
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epoch)

    def _read(
        self, size: int, draws: Draws, generators: rng.Generators, limit: int | None
    ) -> Iterator[tuple[list[Any], bool]]:
        """Yield the indices or samples of `size` batches at a time, and whether they are the last."""
        with generators:
            remaining = _at_most(limit, self._open())
            group = list(itertools.islice(remaining, size))
        draws.mark_first_batch()
        assert draws.after_first_batch is not None
        rng.set_state(draws.after_first_batch)
        while group:
            with generators:
                following = list(itertools.islice(remaining, size))
            yield group, not following
            group = following

    def _open(self) -> Iterator[Any]:
        loader = self._source.loader
        restarts_workers = loader.persistent_workers and self.has_begun and not self._was_opened
        takes_base_seed = self._source.takes_base_seed(self.has_begun)
        self.has_begun = self._was_opened = True
        if restarts_workers:
            _warn_of_lost_state(loader.dataset)
        if self._is_stream:
            assert self._inner is not None
            # The unbroken run would draw no seed for its loader workers now.
            with rng.Generators(self._seed) if restarts_workers else contextlib.nullcontext():
                batches = start_pass(self._inner)
            return map(pickle.loads, batches) if loader.num_workers else batches
        order = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        if takes_base_seed:
            draw_seed(loader.generator or torch.default_generator)
        return order

    def _load_all(self, jobs: Iterator[OwnChunks], seed: int, skip: int) -> Iterator[OwnChunks]:
        """Load the chunks. After a resume, each job goes to the loader worker that would have had it."""
        inner = self._inner
        if self._is_stream or inner is None:
            return map(self._load.__getitem__, jobs)
        assert inner.generator is not None
        inner.generator.manual_seed(self._seed if inner.persistent_workers else seed)
        num_empty = skip % max(inner.num_workers, 1)
        self._jobs.current = itertools.chain([OwnChunks([], {}, 0, 0, 0, False)] * num_empty, jobs)
        return itertools.islice(start_pass(inner), num_empty, None)

    def _deal(self, groups: Iterable[tuple[list[Any], bool]], seed: int, first: int) -> Iterator[OwnChunks]:
        """Yield this worker's chunks of each group of batches, still to be loaded. `first` numbers those."""
        dealer = Dealer(self._source, self._run.integration.adapt(Cut(None, True, self.max_tokens)))
        for count, (group, is_last) in enumerate(groups):
            chunks, dealt = dealer.deal(group)
            # Under a token budget, an update may have more chunks than batches.
            places = [(first, n) if self.max_tokens else (first + n,) for n in range(len(dealt.groups))]
            seeds = {
                own.chunk.number: rng.derive(seed, *places[own.chunk.number]) for own in chunks if own.chunk
            }
            mark = mark_of((group[0], dealt.works)) if count < _MARKED_TURNS else None
            yield OwnChunks(chunks, seeds, dealt.most, len(group), mark, is_last)
            first += len(group)

    def _make_inner(self) -> data.DataLoader[Any] | None:
        """Make the DataLoader that reads a stream's samples, or that loads chunks in other processes."""
        loader = self._source.loader
        if self._is_stream:
            options = {name: getattr(loader, name) for name in ("batch_size", "drop_last", "generator")}
            # A stream may write its next sample into the last one, which we hold while we read on.
            collate = _as_one_message if loader.num_workers else copy_contents
            return inner_loader(loader, loader.dataset, collate_fn=collate, **options)
        pins = loader.pin_memory and self._run.device.type != "cpu"
        if not (loader.num_workers or pins):
            return None
        return inner_loader(
            loader,
            self._load,
            batch_size=None,
            sampler=self._jobs,
            pin_memory=pins,
            generator=torch.Generator(),
        )


class WholeLoader:
    """A loader as the Trainer's loop and its callbacks see it, with the batches that one process has."""

    def __init__(self, loader: DealtLoader) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return self.loader.num_batches()

    def __iter__(self) -> Iterator[Any]:
        """Yield all batches, for a callback that asks. Nothing is read for the Trainer's own loop."""
        yield from self.loader.whole()


def _at_most(limit: int | None, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield `limit` batches, since the Trainer's epoch ends at the loader's length even if that is wrong."""
    yield from itertools.islice(batches, limit)
    next(batches, None)  # Accelerate looks ahead, and so lets a sampler come to its end


def _as_one_message(samples: Any) -> bytes:
    """Pickle samples in a loader worker, or each tensor would hold a file descriptor."""
    return pickle.dumps(copy_contents(samples))


def _warn_of_lost_state(dataset: object) -> None:
    """Warn if restarted loader workers may have had state. The streams of `datasets` follow their epoch."""
    has_state = isinstance(dataset, data.IterableDataset) or hasattr(dataset, "set_epoch")
    if has_state and not type(dataset).__module__.startswith("datasets."):
        warn(
            "persistent loader workers start afresh after a resume, so if the data draws random numbers or "
            "keeps a state in them, it goes on otherwise than in the unbroken run; set "
            "dataloader_persistent_workers=False"
        )


def check_same_batches(everyone: Sequence[object]) -> None:
    """Raise unless all workers have described the dealt batches alike."""
    for rank, other in enumerate(everyone):
        if other != everyone[0]:
            raise MismatchError(
                f"workers 0 and {rank} read different batches. Every worker must go through the same data in "
                "the same order, so seed it alike on all, and do not split it by worker"
            )


class _ChunkLoader(data.Dataset[OwnChunks]):
    """Fetches and collates each chunk with that chunk's own random numbers."""

    def __init__(self, loader: data.DataLoader[Any], is_stream: bool) -> None:
        self._dataset: Any = None if is_stream else loader.dataset
        self._collate = loader.collate_fn
        self._makes_batches = loader.batch_sampler is not None

    def __getitem__(self, own: OwnChunks) -> OwnChunks:
        for chunk in own.chunks:
            if self._dataset is not None and not chunk.filler:
                chunk.indices = tuple(chunk.data) if self._makes_batches else (chunk.data,)
            load, seed = functools.partial(self._load, chunk.data), own.seed_of(chunk)
            chunk.data = load_with_seed(load, rng.derive(seed, "loading"), self._collate, self._dataset)
        return own

    def _load(self, items: Any) -> Any:
        return self._collate(self._fetch(items))

    def _fetch(self, items: Any) -> Any:
        if self._dataset is None:
            return copy_contents(items)  # a collator may change them, and may be called twice
        if not self._makes_batches:
            return self._dataset[items]
        many = getattr(self._dataset, "__getitems__", None)
        return many(items) if many else [self._dataset[index] for index in items]
