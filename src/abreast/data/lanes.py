"""Reading a stream's shards in lanes, in this process or in loader workers.

A *lane* is a run of neighbouring shards, which are read one after the other. Each sample is read under a seed
of its own, so what a lane gives does not depend on who reads it, or on where a resumed run takes it up.
"""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data

from abreast import _torch
from abreast._util import rng
from abreast.comm import pickling
from abreast.data.iterable_style import resumes_exactly
from abreast.data.loader_workers import inner_loader, start_pass
from abreast.data.source import set_dataset_epoch

_END: Any = object()


class LanePlace(NamedTuple):
    """Where a lane stands. Checkpoints keep it."""

    shard: int
    taken: int = 0  # of that shard's samples
    state: Any = None  # of that shard; without one, its samples so far are read again


@dataclass(frozen=True)
class Lanes:
    """The lanes of one pass over a stream."""

    stream: Any
    num_shards: int
    count: int
    epoch: int
    seed: int

    def shards_of(self, lane: int) -> range:
        return range(lane * self.num_shards // self.count, (lane + 1) * self.num_shards // self.count)


class _Lane:
    def __init__(self, lanes: Lanes, number: int, place: LanePlace) -> None:
        self._lanes = lanes
        self._end = lanes.shards_of(number).stop
        self._number, self._taken, self._state = place
        self._shard: Any = None
        self._samples: Iterator[Any] | None = None

    def place(self, with_state: bool) -> LanePlace:
        if with_state and self._samples is not None and resumes_exactly(self._shard):
            return LanePlace(self._number, self._taken, self._shard.state_dict())
        return LanePlace(self._number, self._taken, self._state if with_state else None)

    def take(self, count: int) -> list[Any]:
        """Read so many samples, or fewer if the lane ends. It reseeds the global generators."""
        samples: list[Any] = []
        while len(samples) < count and self._number < self._end:
            self._samples = self._samples or self._open()
            if (sample := self._read(self._samples, self._taken)) is _END:
                self._number, self._taken, self._shard, self._samples = self._number + 1, 0, None, None
            else:
                samples.append(sample)
                self._taken += 1
        return samples

    def _open(self) -> Iterator[Any]:
        lanes, state, self._state = self._lanes, self._state, None
        rng.seed_all(rng.derive(lanes.seed, self._number))
        self._shard = lanes.stream.shard(lanes.num_shards, self._number)
        set_dataset_epoch(self._shard, lanes.epoch)
        if state is not None:
            self._shard.load_state_dict(copy.deepcopy(state))
        samples: Iterator[Any] = iter(self._shard)
        for index in range(self._taken if state is None else 0):
            self._read(samples, index)
        return samples

    def _read(self, samples: Iterator[Any], index: int) -> Any:
        rng.seed_all(rng.mix(self._lanes.seed, self._number, index))
        return next(samples, _END)


class LaneReader:
    """Reads some lanes in this process, and nothing before it is asked for."""

    def __init__(self, lanes: Lanes, places: Mapping[int, LanePlace]) -> None:
        self._lanes = {number: _Lane(lanes, number, place) for number, place in places.items()}

    def take(self, lane: int, count: int) -> list[Any]:
        return self._lanes[lane].take(count)

    def places(self, with_states: bool) -> dict[int, LanePlace]:
        return {number: lane.place(with_states) for number, lane in self._lanes.items()}


class PrefetchingLaneReader:
    """Has loader workers read some lanes ahead. Each sample comes with its lane's place after it."""

    def __init__(self, lanes: Lanes, places: Mapping[int, LanePlace], user: data.DataLoader[Any]) -> None:
        self._places = dict(places)
        self._arrived: dict[int, deque[tuple[list[Any], LanePlace]]] = {lane: deque() for lane in places}
        reading = _Reading(lanes, dict(places), rounds=-(-(user.batch_size or 1) // lanes.count))
        self._messages = start_pass(inner_loader(user, reading, batch_size=None, generator=torch.Generator()))

    def take(self, lane: int, count: int) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count:
            while not self._arrived[lane]:
                for number, *entry in map(pickling.decode, next(self._messages)):
                    self._arrived[number].append(tuple(entry))
            one, self._places[lane] = self._arrived[lane].popleft()
            if not one:
                break
            samples += one
        return samples

    def places(self, with_states: bool) -> dict[int, LanePlace]:
        return {n: place if with_states else place._replace(state=None) for n, place in self._places.items()}


@dataclass
class _Reading(data.IterableDataset[list[bytes]]):
    """A loader worker's side of a `PrefetchingLaneReader`."""

    lanes: Lanes
    places: dict[int, LanePlace]
    rounds: int  # the samples of each lane in one message, which is about a batch's worth

    def __iter__(self) -> Iterator[list[bytes]]:
        worker = data.get_worker_info()
        assert worker is not None
        numbers = list(self.places)[worker.id :: worker.num_workers]
        _torch.hide_loader_worker()
        live = {number: _Lane(self.lanes, number, self.places[number]) for number in numbers}
        while live:
            message = []
            for _ in range(self.rounds):
                for number, lane in list(live.items()):
                    message.append(pickling.encode((number, one := lane.take(1), lane.place(True))))
                    if not one:
                        del live[number]
            yield message
