"""The transport for CPU tensors on one host: collectives as plain reads and writes of shared memory.

Memory comes from `memfd_create`. It has no name and no size limit of its own (Docker's small
`/dev/shm` does not matter), and the kernel frees it when the last worker ends, however it ends.
"""

import hashlib
import itertools
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from abreast._util.flat_buffers import split_sizes
from abreast.comm import ranges
from abreast.comm.shm import forks
from abreast.comm.shm.links import Links
from abreast.comm.transport import Handle, Transport, as_bytes, done
from abreast.errors import AbreastError, MismatchError

_CHUNK = 1 << 20  # bytes summed at a time, so that the sum is still in the cache when it is copied
_STAGE = 1 << 23  # bytes of an unshared tensor that pass through shared memory at a time
_KEYS = 1 << 24  # for each operation, which numbers its rounds from the first
_KEPT, _HANDED_ON = b"k", b"h"  # who sums a worker's slice: itself, or the next in rank
_OUTBOX = -1  # the name of the region in which a worker puts what it sends


@dataclass
class _Operation:
    """A collective that has been started, and waits in the queue."""

    run: Callable[[], None]
    arrival: int | None = None  # once all have posted under this key, `run` does not block


@dataclass
class _SharedCollective:
    """A collective in place, on a tensor that every worker has at the same offset of the same region."""

    summing: bool  # or else gathering
    name: int
    dtype: torch.dtype
    bounds: list[int]  # of the workers' slices
    tag: bytes  # equal on all workers, or they are in different collectives
    # By slice: each of its chunks, as the owner's copy followed by the others'.
    chunks: dict[int, list[tuple[torch.Tensor, ...]]] = field(default_factory=dict)


class SharedTransport(Transport):
    """Runs collectives in shared memory. They queue up when started, and run in order in the caller's thread.

    On a tensor from `empty`, each worker does its slice of the work directly in everyone's memory.
    One that lags behind the next in rank hands its slice of a sum on to it; the result is the same.
    Other tensors pass through an outbox.
    """

    name = "shared memory"

    def __init__(self, rank: int, size: int, links: Links) -> None:
        super().__init__(rank, size)
        self._links = links
        self._regions: dict[tuple[int, int], torch.Tensor] = {}  # (owner, name) -> bytes
        self._names: dict[int, int] = {}  # address of an own region -> its name
        self._collectives: dict[tuple[object, ...], _SharedCollective] = {}
        self._queue: deque[_Operation] = deque()
        self._keys = itertools.count(0, _KEYS)

    def empty(
        self, numel: int, dtype: torch.dtype, device: torch.device, *, private_in_forks: bool = False
    ) -> torch.Tensor:
        name = len(self._names)
        region = self._create(name, numel * dtype.itemsize, private_in_forks)
        self._names[region.data_ptr()] = name
        self.all_gather_bytes(b"")  # Linux limits the descriptors under way, so let these arrive
        return region.view(dtype)[:numel]

    @ranges.collective
    def all_reduce(self, tensor: torch.Tensor) -> Handle:
        self._count_all_reduce(tensor)
        return self._in_place(tensor, None)

    @ranges.collective
    def all_gather(self, flat: torch.Tensor, sizes: Sequence[int]) -> Handle:
        return self.all_gather_later(flat, sizes)

    @ranges.collective
    def all_gather_later(self, flat: torch.Tensor, sizes: Sequence[int]) -> Handle:
        self.bytes_sent += sizes[self.rank] * flat.element_size() * (self.size - 1)
        return self._in_place(flat, tuple(sizes))

    @ranges.collective
    def reduce_scatter(self, output: torch.Tensor, rows: torch.Tensor) -> Handle:
        name = self._names.get(rows.untyped_storage().data_ptr())
        if name is None:
            return super().reduce_scatter(output, rows)
        key, tag = next(self._keys), repr(("scatter", name, rows.dtype, rows.shape)).encode()
        start = int(rows[self.rank].storage_offset())
        self.bytes_sent += output.nbytes * (self.size - 1)
        self._links.post(key, tag)

        def read_rows() -> None:
            if any(message != tag for message in self._collect(key).values()):
                raise _mismatch()
            regions = (self._regions[rank, name].view(rows.dtype) for rank in range(self.size))
            first, second, *others = (region[start : start + len(output)] for region in regions)
            torch.add(first, second, out=output)
            for other in others:
                output.add_(other)
            self._links.post(key + 1, b"")

        return self._enqueue(_Operation(read_rows), key + 1)

    @ranges.collective
    def broadcast(self, tensor: torch.Tensor, source: int) -> Handle:
        """Broadcast through the outbox, since the tensor may lie in shared memory on one worker alone."""
        sizes = [tensor.nbytes if rank == source else 0 for rank in range(self.size)]
        self.bytes_sent += sizes[self.rank] * (self.size - 1)
        key = next(self._keys)
        return self._enqueue(_Operation(lambda: self._staged_gather(key, as_bytes(tensor), sizes)))

    @ranges.collective
    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Handle:
        self.bytes_sent += sum(tensor.nbytes for tensor in inputs) - inputs[self.rank].nbytes
        key = next(self._keys)
        return self._enqueue(_Operation(lambda: self._all_to_all(key, outputs, inputs)))

    @ranges.collective
    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        key = next(self._keys)
        self.bytes_sent += len(message) * (self.size - 1)
        self._links.post(key, message)
        messages = self._collect(key)
        return [messages.get(rank, message) for rank in range(self.size)]

    def close(self) -> None:
        self._links.close()
        for held in (self._regions, self._names, self._collectives, self._queue):
            held.clear()

    def _collect(self, key: int) -> dict[int, bytes]:
        """Wait for the peers' messages under a key, and map the memory that they have shared before."""
        messages = self._links.collect(key)
        while self._links.shared_files:
            self._map(*self._links.shared_files.popleft())
        return messages

    def _create(self, name: int, nbytes: int, private_in_forks: bool = False) -> torch.Tensor:
        nbytes = _aligned(max(nbytes, 1))
        descriptor = os.memfd_create("abreast")
        try:
            os.fchmod(descriptor, 0o600)
            os.posix_fallocate(descriptor, 0, nbytes)  # a lack of memory shows here, not as SIGBUS later
        except OSError as error:
            os.close(descriptor)
            raise AbreastError(
                f"cannot get {nbytes:,} bytes of shared memory ({error.strerror}); "
                'free some memory, or use transport="torch"'
            ) from error
        message = struct.pack("<qq", name, nbytes)
        self._links.share(descriptor, message)
        self._map(self.rank, message, os.dup(descriptor) if private_in_forks else descriptor)
        if private_in_forks:
            forks.keep_private(self._regions[self.rank, name], descriptor)
        return self._regions[self.rank, name]

    def _map(self, owner: int, message: bytes, descriptor: int) -> None:
        name, nbytes = struct.unpack("<qq", message)
        with torch.inference_mode(False):
            path = f"/proc/self/fd/{descriptor}"
            self._regions[owner, name] = torch.from_file(
                path, shared=True, size=nbytes, dtype=torch.int8, device="cpu"
            )
        os.close(descriptor)

    def _enqueue(self, operation: _Operation, completion: int | None = None) -> Handle:
        self._queue.append(operation)

        def finish() -> None:
            while self._queue:
                self._queue.popleft().run()
            if completion is not None:
                self._collect(completion)

        return finish

    def _in_place(self, tensor: torch.Tensor, sizes: tuple[int, ...] | None) -> Handle:
        """Start to gather pieces of these sizes, or to sum if there are none."""
        place = (tensor.data_ptr(), tensor.numel(), tensor.dtype, sizes)
        if not place[1]:
            return done
        key = next(self._keys)
        collective = self._collectives.get(place) or self._lay_out(tensor, sizes)
        if collective is None and sizes is None:
            return self._enqueue(_Operation(lambda: self._staged_sum(key, tensor.view(-1))))
        if collective is None:
            return self._enqueue(_Operation(lambda: self._staged_gather(key, tensor, sizes or ())))
        self._collectives[place] = collective
        handed_on = collective.summing and self._links.has_posted((self.rank + 1) % self.size, key + _KEYS)
        self._links.post(key, collective.tag + (_HANDED_ON if handed_on else _KEPT))
        arrival = key if collective.summing else None
        handle = self._enqueue(_Operation(lambda: self._run(collective, key, handed_on), arrival), key + 1)
        # Sums that are ready are done now, while their data is still in the cache.
        while self._queue and (head := self._queue[0].arrival) is not None and self._links.arrived(head):
            self._queue.popleft().run()
        return handle

    def _lay_out(self, tensor: torch.Tensor, sizes: tuple[int, ...] | None) -> _SharedCollective | None:
        name = self._names.get(tensor.untyped_storage().data_ptr())
        if name is None:
            return None
        parts = sizes or split_sizes(tensor.numel(), self.size)
        bounds = list(itertools.accumulate(parts, initial=int(tensor.storage_offset())))
        fields = (sizes is None, name, tensor.dtype, bounds)
        return _SharedCollective(*fields, hashlib.blake2b(repr(fields).encode()).digest())

    def _run(self, collective: _SharedCollective, key: int, handed_on: bool) -> None:
        owners = [] if handed_on else [self.rank]
        for peer, message in self._collect(key).items():
            if not message.startswith(collective.tag):
                raise _mismatch()
            if message.endswith(_HANDED_ON) and (peer + 1) % self.size == self.rank:
                owners.append(peer)
        for owner in owners:
            for total, *others in collective.chunks.get(owner) or self._cut(collective, owner):
                for other in others if collective.summing else ():
                    total.add_(other)
                for other in others:
                    other.copy_(total)
        self._links.post(key + 1, b"")

    @torch.inference_mode(False)  # the views are kept
    def _cut(self, collective: _SharedCollective, owner: int) -> list[tuple[torch.Tensor, ...]]:
        """Cut one worker's slice of everyone's copy into chunks. The peers' regions must have arrived."""
        ranks = sorted(range(self.size), key=lambda rank: rank != owner)
        start, end = collective.bounds[owner : owner + 2]
        step = _CHUNK // collective.dtype.itemsize if collective.summing else collective.bounds[-1]
        copies = [self._regions[rank, collective.name].view(collective.dtype)[start:end] for rank in ranks]
        collective.chunks[owner] = list(zip(*(copy.split(step) for copy in copies), strict=True))
        return collective.chunks[owner]

    def _staged_sum(self, key: int, flat: torch.Tensor) -> None:
        for index, chunk in enumerate(flat.split(_STAGE // flat.element_size())):
            pieces = chunk.tensor_split(self.size)
            own = pieces[self.rank]
            rows = own.new_empty(self.size, len(own))
            self._all_to_all(key + 4 * index, rows.unbind(), pieces)
            torch.sum(rows, 0, out=own)
            self._all_to_all(key + 4 * index + 2, pieces, [own] * self.size)

    def _staged_gather(self, key: int, flat: torch.Tensor, sizes: Sequence[int]) -> None:
        pieces = [as_bytes(piece) for piece in flat.split(list(sizes))]
        for index, start in enumerate(range(0, max(map(len, pieces)), _STAGE)):
            chunks = [piece[start : start + _STAGE] for piece in pieces]
            self._all_to_all(key + 2 * index, chunks, [chunks[self.rank]] * self.size)

    def _all_to_all(self, key: int, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        """Exchange tensors in two copies, into the sender's outbox and out of it. It uses two keys."""
        remote = {id(tensor): tensor for rank, tensor in enumerate(inputs) if rank != self.rank}
        *starts, total = itertools.accumulate((_aligned(t.nbytes) for t in remote.values()), initial=0)
        offsets = dict(zip(remote, starts, strict=True))
        if len(self._regions.get((self.rank, _OUTBOX), ())) < total:
            self._create(_OUTBOX, total)
        for name, tensor in remote.items():
            if tensor.numel():
                self._view(self.rank, offsets[name], tensor).copy_(tensor)
        table = b"".join(struct.pack("<qq", offsets.get(id(t), 0), t.nbytes) for t in inputs)
        self._links.post(key, b"swap" + table)
        if outputs[self.rank] is not inputs[self.rank]:
            outputs[self.rank].copy_(inputs[self.rank])
        for peer, message in self._collect(key).items():
            if not message.startswith(b"swap"):
                raise _mismatch()
            offset, nbytes = struct.unpack_from("<qq", message, 4 + 16 * self.rank)
            if nbytes != outputs[peer].nbytes:
                raise _mismatch()
            if nbytes:
                outputs[peer].copy_(self._view(peer, offset, outputs[peer]))
        self._links.post(key + 1, b"")
        self._collect(key + 1)

    def _view(self, owner: int, offset: int, like: torch.Tensor) -> torch.Tensor:
        return self._regions[owner, _OUTBOX][offset : offset + like.nbytes].view(like.dtype).view(like.shape)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


def _mismatch() -> MismatchError:
    return MismatchError(
        "the workers started different collectives, or with tensors of different sizes; "
        "every worker must make the same calls in the same order"
    )
