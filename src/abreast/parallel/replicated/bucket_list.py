"""All buckets of a strategy: making them, sending them in one order, and waiting for them."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from abreast import _torch
from abreast._util import flat_buffers
from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Scalar
from abreast.comm import Handle, Transport
from abreast.compression import BLOCK, Compressor
from abreast.parallel.replicated.bucket import Bucket
from abreast.parallel.replicated.packing import Packing

_MB = 1 << 20
_CAP_MB = {"shared memory": 2, "gloo": 10}
_DEVICE_CAP_MB = 25
_FIRST_CAP_MB = 2
_USES_TO_SCHEDULE = 3  # uses in a row after a miss; models that take turns must not send zeros each time
_COMPRESSED_CAP_MB = 4  # the same on every transport, since compressed results depend on it


class BucketSizes(NamedTuple):
    cap: int  # bytes at which a bucket is full
    first_cap: int
    alignment: int  # elements to which each gradient's start is rounded up


def choose_sizes(
    transport: Transport, cap_mb: float | None, compressed: bool, alignment: int = 1
) -> BucketSizes:
    if compressed:
        cap = int((cap_mb or _COMPRESSED_CAP_MB) * _MB)
        return BucketSizes(cap, cap, BLOCK)
    cap = int((cap_mb or _CAP_MB.get(transport.name, _DEVICE_CAP_MB)) * _MB)
    return BucketSizes(cap, cap if cap_mb else _FIRST_CAP_MB * _MB, alignment)


class Buckets:
    """All buckets of one strategy, and the order in which they are sent.

    Note [One order]: the buckets and their order change only on facts that all workers have agreed
    on, and no bucket overtakes another. Transports match collectives by order, so anything else would
    sum one layer's gradients with another's.

    Note [The schedule]: by Note [One sequence], a stream-ordered transport cannot let a bucket leave before
    the header on some workers only. So the buckets that recent reductions have used form a schedule, which
    comes first in the order. Every worker launches all of them before the header, if need be with zeros,
    and any other bucket only after it.
    """

    def __init__(
        self,
        parameters: ParameterTable,
        transport: Transport,
        compressor: Compressor | None,
        sizes: BucketSizes,
    ) -> None:
        self.all: list[Bucket] = []
        self.of: dict[int, Bucket] = {}  # by parameter index
        self.views: dict[int, torch.Tensor] = {}  # likewise
        self.transport = transport
        self.compressor = compressor
        self.is_stream_ordered = transport.is_stream_ordered
        self.sends_in_background = transport.works_in_background
        self.cap = sizes.cap
        self.needed = transport.size > 1 or compressor is not None
        self.last_wide_bucket: Bucket | None = None  # one whose type holds a header's numbers exactly
        self._parameters = parameters
        self._sizes = sizes
        self._order: list[Bucket] = []
        self._ticks_when_full: dict[int, int] = {}  # by a bucket's number; see Note [Ticks]
        self._next = 0  # the place in that order of the next bucket to leave
        self._in_flight: deque[tuple[Handle, Iterator[Handle] | None]] = deque()
        self._plain_bytes = 0.0  # what plain all-reduces would have sent in the compressor's place
        self._compressed_bytes = 0.0

    @property
    def any_launched(self) -> bool:
        return any(bucket.launched for bucket in self.all)

    @property
    def num_scheduled(self) -> int:
        return sum(not bucket.uses_to_schedule for bucket in self.all)

    @property
    def compression_ratio(self) -> float:
        return self._plain_bytes / self._compressed_bytes if self._compressed_bytes else 1.0

    def add(self, indices: Iterable[int]) -> None:
        """Make buckets for these parameters, in reverse order, which is roughly how backward meets them."""
        tensors = self._parameters.tensors
        new = sorted(set(indices) - self.of.keys(), reverse=True)
        entries = [(index, tensors[index].nbytes, tensors[index].dtype) for index in new]
        for members in flat_buffers.group(entries, self._sizes.cap, self._sizes.first_cap):
            self._add_bucket(members)

    def layout(self) -> list[list[str]]:
        """List the names of each bucket's parameters."""
        return [bucket.gradients.names for bucket in self.all]

    def restore_layout(self, layout: list[list[str]]) -> None:
        """Make the buckets that `layout` listed, so that sums round alike, unless there are some already."""
        if self.all or not self.needed:
            return
        tensors = self._parameters.tensors
        index_of = {name: index for index, name in enumerate(self._parameters.names)}
        for names in layout:
            members = [index_of[name] for name in names if name in index_of]
            if len({tensors[index].dtype for index in members}) == 1:
                self._add_bucket(members)

    def _add_bucket(self, members: list[int]) -> None:
        parameters = {index: self._parameters.tensors[index] for index in members}
        bucket = Bucket(
            len(self.all), parameters, self._parameters.names, self.transport, self._sizes.alignment
        )
        self.all.append(bucket)
        self._order.append(bucket)
        self.of.update(dict.fromkeys(members, bucket))
        self.views.update(bucket.views)
        widest = max((other.flat.dtype.to_real() for other in self.all), key=lambda dtype: dtype.itemsize)
        wide = [other for other in self.all if other.flat.dtype == widest and widest.itemsize >= 4]
        self.last_wide_bucket = wide[-1] if wide else None

    def reset(self) -> None:
        self._next = 0
        for bucket in self.all:
            bucket.reset()

    def launch_full(self, packing: Packing) -> None:
        """Send the buckets that are next in order, as far as they are full."""
        while self._next < (len(self._order) if packing.schedule is None else packing.schedule):
            bucket = self._order[self._next]
            if bucket.missing > 0 or not bucket.is_written or bucket is packing.header_bucket:
                return
            self._launch(bucket, packing)
            self._next += 1

    def launch_due(self, packing: Packing) -> None:
        """Send the scheduled buckets that are next in order, as far as they should be full by this tick."""
        for bucket in self._order[self._next : packing.schedule]:
            if self._ticks_when_full.get(bucket.number, math.inf) >= packing.ticks:
                return
            packing.pack_waiting(bucket)
            self._launch(bucket, packing)
            self._next += 1

    def launch_all(self, packing: Packing, limit: int | None = None) -> None:
        """Send the buckets that have not left yet, full or not, up to place `limit` in the order."""
        for bucket in self._order[self._next : limit]:
            if not bucket.launched:
                self._launch(bucket, packing)

    def launch_used(self, packing: Packing, used: frozenset[int]) -> None:
        """Send what has not left yet, except buckets in which no worker has a gradient.

        Outside the schedule, no worker can have launched such a bucket, nor therefore any bucket after it.
        """
        for bucket in self._order[self._next :]:
            if not bucket.launched and not used.isdisjoint(bucket.views):
                self._launch(bucket, packing)

    def wait(self) -> None:
        """Wait for the buckets that have left. A compressor's later rounds start here, in a fixed order."""
        while self._in_flight:
            handle, rounds = self._in_flight.popleft()
            handle()
            if rounds is not None:
                self._start_next_round(rounds)

    def finish(self, used: Collection[int]) -> None:
        self.wait()
        if self.compressor is not None and self.any_launched:
            before = self.transport.bytes_sent
            with self._full_precision():
                self.compressor.finish({self._parameters.names[index] for index in used})
            self._compressed_bytes += self.transport.bytes_sent - before

    def scale_launched(self, factor: Scalar) -> None:
        if isinstance(factor, torch.Tensor):
            for bucket in self.all:
                if bucket.launched:
                    bucket.flat.mul_(factor)
        elif factor != 1 and (flats := [bucket.flat for bucket in self.all if bucket.launched]):
            _torch.foreach_mul_(flats, factor)

    def update_schedule(self, used: frozenset[int]) -> None:
        for bucket in self.all:
            is_unused = used.isdisjoint(bucket.views)
            bucket.uses_to_schedule = _USES_TO_SCHEDULE if is_unused else max(bucket.uses_to_schedule - 1, 0)

    def reorder(self, fill_order: tuple[tuple[int, int], ...], last: Bucket | None) -> None:
        """From now on, send buckets in the order in which they filled, so that none holds up another."""
        self._ticks_when_full = dict(fill_order)
        place = {number: position for position, number in enumerate(self._ticks_when_full)}

        def position(bucket: Bucket) -> tuple[bool, bool, int]:
            return bucket is last, bucket.uses_to_schedule > 0, place.get(bucket.number, len(place))

        self._order = sorted(self.all, key=position)

    def _launch(self, bucket: Bucket, packing: Packing) -> None:
        window = packing.window
        outside = window.sums
        bucket.begin_writing(packing.set_aside)
        if outside:
            waiting = [index for index in bucket.views if index in outside and not outside[index].is_sparse]
            bucket.pack({index: outside.pop(index) for index in waiting}, 1, window.in_buckets)
        bucket.zero_unfilled(window.in_buckets)
        bucket.launched = True
        packing.before_sum([bucket.flat])
        if self.compressor is None:
            handle = self.transport.all_reduce(
                bucket.whole if bucket is self.last_wide_bucket else bucket.flat
            )
            self._in_flight.append((handle, None))
        else:
            self._plain_bytes += 2 * bucket.flat.nbytes * (self.transport.size - 1) / self.transport.size
            bucket.zero_gaps()
            self._start_next_round(iter(self.compressor.reduce(bucket.gradients, self.transport)))

    def _full_precision(self) -> torch.autocast:
        """Turn autocast off for a compressor, since the loop may call backward under it."""
        return torch.autocast(self.all[0].flat.device.type, enabled=False)

    def _start_next_round(self, rounds: Iterator[Handle]) -> None:
        before = self.transport.bytes_sent
        with self._full_precision():
            handle = next(rounds, None)
        self._compressed_bytes += self.transport.bytes_sent - before
        if handle is not None:
            self._in_flight.append((handle, rounds))
