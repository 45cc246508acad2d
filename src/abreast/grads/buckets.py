"""All buckets of a reducer: making them, sending them in one order, and waiting for them."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

import torch

from abreast import layout
from abreast.comm import Handle, Team
from abreast.compression import BLOCK, Compressor
from abreast.grads.bucket import Bucket
from abreast.grads.window import Window

_MB = 1 << 20
_CAP_MB = {"shared memory": 2, "gloo": 10}
_DEVICE_CAP_MB = 25
_FIRST_CAP_MB = 2
_COMPRESSED_CAP_MB = 4  # the same on every transport, since compressed results depend on it


class Buckets:
    """Invariant: the buckets and their order change only on facts that all workers have agreed on."""

    def __init__(self, team: Team, compressor: Compressor | None, cap_mb: float | None, padded: bool) -> None:
        self.all: list[Bucket] = []
        self.of: dict[int, Bucket] = {}  # by parameter index
        self.views: dict[int, torch.Tensor] = {}
        self.order: list[Bucket] = []
        self.compressor = compressor
        self.hooked = False  # a DDP-style hook averages, and sees every bucket in a fixed order
        self.rider: Bucket | None = None  # goes last, and can carry the header
        self.payload_bytes = 0.0  # what plain all-reduces would have sent in a compressor's place
        self.sent_bytes = 0.0
        self._team = team
        self.alignment = BLOCK if compressor else 16 if padded else 1  # in elements
        default = _COMPRESSED_CAP_MB if compressor else _CAP_MB.get(team.data.name, _DEVICE_CAP_MB)
        self._cap = int((cap_mb or default) * _MB)
        self._first_cap = self._cap if cap_mb or compressor else _FIRST_CAP_MB * _MB
        self._flying: deque[tuple[Handle, Iterator[Handle] | None]] = deque()
        self._next = 0

    @property
    def needed(self) -> bool:
        return self._team.size > 1 or self.compressor is not None

    @property
    def in_flight(self) -> bool:
        return bool(self._flying)

    def add(self, indices: Iterable[int], parameters: list[torch.Tensor], names: list[str]) -> None:
        """Find room for parameters. Backward meets them roughly in reverse, so that is their order."""
        new = sorted(set(indices) - self.of.keys(), reverse=True)
        entries = [(index, parameters[index].nbytes, parameters[index].dtype) for index in new]
        for members in layout.group(entries, self._cap, self._first_cap):
            self.add_group(members, parameters, names)

    def add_group(self, members: list[int], parameters: list[torch.Tensor], names: list[str]) -> None:
        bucket = Bucket(
            len(self.all), {i: parameters[i] for i in members}, names, self._team.data, self.alignment
        )
        self.all.append(bucket)
        self.order.append(bucket)
        self.of.update(dict.fromkeys(members, bucket))
        self.views.update(bucket.views)
        widest = max((b.flat.dtype for b in self.all), key=lambda dtype: dtype.to_real().itemsize).to_real()
        fits = [b for b in self.all if b.flat.dtype == widest and widest.itemsize >= 4]
        self.rider = fits[-1] if fits else None

    def reset(self) -> None:
        self._next = 0
        for bucket in self.all:
            bucket.reset()

    def launch_ready(self, window: Window, carry: dict[int, torch.Tensor], keep: Bucket | None) -> None:
        while self._next < len(self.order):
            bucket = self.order[self._next]
            if bucket.missing > 0 or not bucket.claimed or bucket is keep:
                return
            self._launch(bucket, window, carry)
            self._next += 1

    def launch_rest(
        self, window: Window, carry: dict[int, torch.Tensor], used: frozenset[int] | None
    ) -> None:
        """Send what has not left yet, except buckets in which nothing is `used`.

        No worker can have launched such a bucket, nor therefore any bucket after it.
        """
        for bucket in self.order[self._next :]:
            if not bucket.launched and (used is None or not used.isdisjoint(bucket.views)):
                self._launch(bucket, window, carry)

    def wait(self) -> None:
        """Finish what was launched. Later rounds of a compressor start here, in a fixed order."""
        while self._flying:
            handle, rounds = self._flying.popleft()
            handle()
            if rounds is not None:
                self._advance(rounds)

    def finish(self, used: Collection[int], names: list[str]) -> None:
        self.wait()
        if self.compressor is not None and any(bucket.launched for bucket in self.all):
            before = self._team.data.bytes_sent
            with self._full_precision():
                self.compressor.finish({names[index] for index in used})
            self.sent_bytes += self._team.data.bytes_sent - before

    def reorder(self, ready: tuple[int, ...], last: Bucket | None) -> None:
        """Next time, go in the order in which buckets filled, so that none holds up another."""
        place = {number: position for position, number in enumerate(ready)}
        self.order = sorted(
            self.all, key=lambda bucket: (bucket is last, place.get(bucket.number, len(place)))
        )

    def _launch(self, bucket: Bucket, window: Window, carry: dict[int, torch.Tensor]) -> None:
        bucket.claim(carry)
        if window.loose:
            waiting = [i for i in bucket.views if i in window.loose and not window.loose[i].is_sparse]
            bucket.pack({index: window.loose.pop(index) for index in waiting}, 1, window.filled)
        bucket.zero_unfilled(window.filled)
        bucket.launched = True
        if self.compressor is None:
            handle = self._team.data.all_reduce(bucket.whole if bucket is self.rider else bucket.flat)
            self._flying.append((handle, None))
        else:
            self.payload_bytes += 2 * bucket.flat.nbytes * (self._team.size - 1) / self._team.size
            bucket.zero_gaps()
            self._advance(iter(self.compressor.reduce(bucket.gradients, self._team.data)))

    def _full_precision(self) -> torch.autocast:
        """The loop may call backward under autocast, which must not reach a compressor."""
        return torch.autocast(self._team.device.type, enabled=False)

    def _advance(self, rounds: Iterator[Handle]) -> None:
        before = self._team.data.bytes_sent
        with self._full_precision():
            handle = next(rounds, None)
        self.sent_bytes += self._team.data.bytes_sent - before
        if handle is not None:
            self._flying.append((handle, rounds))
