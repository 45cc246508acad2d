"""`split="shards"`: a stream of which each worker reads only its own shards.

A global batch takes equally many samples from each lane that has not ended; see `lanes.py`. That does not
depend on the workers. Each of them reads neighbouring lanes, and so has most of its share already. The
other samples are sent to the worker that is dealt them.
"""

import bisect
import copy
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from abreast._util import rng
from abreast._util.flat_buffers import split_sizes
from abreast._util.nested import leaves
from abreast.comm import Call, Op
from abreast.data import dealing, huggingface
from abreast.data.lanes import LanePlace, LaneReader, Lanes, PrefetchingLaneReader
from abreast.data.source import Request, Source, Trace
from abreast.data.turn import Turn, mark_of
from abreast.errors import check_count

_KEPT_TURNS = 66  # whose places are remembered, for a checkpoint of a loop that reads ahead

Reader = LaneReader | PrefetchingLaneReader


class ShardedStreamSource(Source):
    def __post_init__(self) -> None:
        super().__post_init__()
        plan = self.plan
        self.samplers, self.is_data_loader = [], False
        self._num_shards = _count_shards(self.dataset, plan.size)
        self._batch_size = plan.batch_size or 1
        self._num_lanes = min(self._num_shards, self._batch_size)
        self._first_lanes = list(itertools.accumulate(split_sizes(self._num_lanes, plan.size), initial=0))
        self._generators = rng.Generators()
        if self._num_lanes < self._num_shards and huggingface.repeats_for_ever(self.dataset):
            raise ValueError(
                'with split="shards", repeat(None) would repeat some shards for ever and never come to the '
                "others; leave it out, and loop over the loader again"
            )

    def fingerprint(self) -> dict[str, Any]:
        """Take a checksum of the stream's lists and seeds. Each machine may keep the files elsewhere."""
        settings = [*vars(self.dataset).values(), *huggingface.shard_settings(self.dataset)]
        items = leaves([own for own in settings if isinstance(own, (list, tuple))])
        paths = [os.fspath(own) for own in items if isinstance(own, (str, os.PathLike))]
        names = [own for own in items if not isinstance(own, (str, os.PathLike))] + _without_folder(paths)
        return {"the order of the shards, or the seed of their shuffle,": mark_of(names).to_bytes(4)}

    def must_agree(self, micro: int | None) -> bool:
        return False  # they do as they put each batch together

    def order_is_random(self) -> bool:
        return True

    def sizes(self) -> dict[str, object]:
        return super().sizes() | {"the number of shards": self._num_shards}

    def signature(self) -> dict[str, object]:
        return super().signature() | {"split": "shards"}

    def state_dict(self, trace: Trace | None, behind: int) -> dict[str, Any]:
        places = {}
        if trace and behind < len(trace["places"]):
            is_reading = not behind and "reader" in trace
            places = trace["reader"].places(True) if is_reading else trace["places"][-1 - behind]
        lanes = {lane: copy.deepcopy(list(place)) for lane, place in places.items()}
        return {"generators": [], "trace": {"lanes": lanes} if trace else None}

    def turns(self, request: Request) -> Iterator[Turn]:
        seed = self.order_seed(request.epoch, request.draws)
        lanes = Lanes(self.dataset, self._num_shards, self._num_lanes, request.epoch, seed)
        saved = (request.resumed or {}).get("lanes", {})
        position, places = request.skip, {lane: LanePlace(*place) for lane, place in saved.items()}
        if len(places) < lanes.count:  # a new pass, or else one that must be read again up to its place
            position, places = (
                0,
                {lane: LanePlace(lanes.shards_of(lane).start) for lane in range(lanes.count)},
            )
        live = [lane for lane in range(lanes.count) if places[lane].shard in lanes.shards_of(lane)]
        own = {lane: places[lane] for lane in range(lanes.count) if self._reader_of(lane) == self.plan.rank}
        is_prefetched = bool(self.loader.num_workers and own)
        reader = PrefetchingLaneReader(lanes, own, self.loader) if is_prefetched else LaneReader(lanes, own)
        history = deque([own], _KEPT_TURNS)
        request.trace.update(reader=reader, places=history)
        try:
            while True:
                samples, lengths = self._read_batch(reader, live, position)
                count, position = sum(map(len, lengths.values())), position + 1
                if not count or (self.loader.drop_last and count < self._batch_size):
                    return
                history.append(reader.places(with_states=False))
                if position > request.skip:
                    yield self._make_turn(samples, lengths, position, request)
        finally:  # which lets files and loader workers go
            history[-1] = request.trace.pop("reader").places(with_states=True)

    def _reader_of(self, lane: int) -> int:
        return bisect.bisect_right(self._first_lanes, lane) - 1

    def _read_batch(
        self, reader: Reader, live: list[int], position: int
    ) -> tuple[dict[int, list[Any]], dict[int, list[float]]]:
        """Read this worker's part of a global batch. Lanes that end are taken out of `live`.

        It returns this worker's samples and all samples' lengths, which are 0 if unknown, both by lane.
        """
        samples: dict[int, list[Any]] = {lane: [] for lane in live if self._reader_of(lane) == self.plan.rank}
        lengths: dict[int, list[float]] = {lane: [] for lane in live}
        missing = self._batch_size
        while missing and live:
            (each, extra), first = divmod(missing, len(live)), position * self._batch_size
            wanted = {lane: each + ((n - first) % len(live) < extra) for n, lane in enumerate(live)}
            own = {}
            with self._generators:
                for lane in (lane for lane in live if lane in samples):
                    samples[lane] += (new := reader.take(lane, wanted[lane]))
                    own[lane] = self.lengths.of(new) if self.lengths else [0.0] * len(new)
            everyone = self.group.all_gather_object(Call(Op.LOADER, "its next turn"), own, everyone=True)
            for lane, found in {
                lane: new for other in everyone.values() for lane, new in other.items()
            }.items():
                lengths[lane] += found
                missing -= len(found)
                if len(found) < wanted[lane]:
                    live.remove(lane)
        return samples, lengths

    def _make_turn(
        self, samples: dict[int, list[Any]], lengths: dict[int, list[float]], position: int, request: Request
    ) -> Turn:
        batch = [sample for lane, own in lengths.items() for sample in samples.get(lane, [None] * len(own))]
        readers = [self._reader_of(lane) for lane, own in lengths.items() for _ in own]
        known = [length for own in lengths.values() for length in own] if self.lengths else None
        deal = dealing.deal(len(batch), known, request.cut, request.speeds.at(position))
        self._send_samples(batch, readers, [deal.needed_by(rank) for rank in range(self.plan.size)])
        seed = self.load_seed(request, position)
        with self._generators.reseeded(rng.derive(seed, self.plan.rank)):
            turn = self.maker.collated(deal.share(batch, self.plan.rank, position), list, request.cut, seed)
        return self.pinned(turn)

    def _send_samples(self, batch: list[Any], readers: list[int], needed: Sequence[list[int]]) -> None:
        """Fill in the samples of `batch` that this worker needs and others have read. All call it."""
        if all(readers[place] == rank for rank, places in enumerate(needed) for place in places):
            return
        own, per_share = self.plan.rank, self.group.size // self.plan.size
        parcels = {}
        for rank, places in enumerate(needed):
            if rank != own and (parcel := {place: batch[place] for place in places if readers[place] == own}):
                parcels[rank * per_share + self.group.rank % per_share] = parcel
        for parcel in self.group.all_to_all_objects(Call(Op.LOADER, "its samples"), parcels):
            for place, sample in parcel.items():
                batch[place] = sample


def merged_lanes(state: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Add to one worker's saved place the lanes of the others that stood at the same place."""
    if state["source"]["trace"] is None:
        return state
    alike = [
        own for own in everyone if (own["epoch"], own["position"]) == (state["epoch"], state["position"])
    ]
    lanes = {
        n: place for own in alike for n, place in (own["source"]["trace"] or {"lanes": {}})["lanes"].items()
    }
    return state | {"source": state["source"] | {"trace": {"lanes": lanes}}}


def _without_folder(texts: list[str]) -> list[str]:
    """Take from those texts that are paths the folder which they all lie in."""
    paths = [text for text in texts if "/" in text]
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return [text.split("/", common)[-1] for text in texts]


def _count_shards(stream: Any, num_readers: int) -> int:
    if not (
        isinstance(stream, data.IterableDataset)
        and hasattr(stream, "num_shards")
        and hasattr(stream, "shard")
    ):
        raise ValueError(
            'split="shards" needs an IterableDataset with num_shards and shard(num_shards, index), as '
            f"Hugging Face's streams have, and got a {type(stream).__name__}; leave split out"
        )
    if step := huggingface.step_across_shards(stream):
        raise ValueError(
            f'split="shards" reads each shard alone, and {step} would then give other samples than it does '
            "on the whole stream; store the samples that you want in files of their own, or leave split out"
        )
    check_count("num_shards", count := stream.num_shards)
    if count < num_readers:
        raise ValueError(
            f'split="shards" needs a shard for each worker, and the stream has {count} shard(s) for '
            f"{num_readers} workers; store it in more files, use fewer workers, or leave split out, so that "
            "each worker reads all of it"
        )
    return int(count)
