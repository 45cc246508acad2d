"""The transport over a `torch.distributed` group, of any backend."""

import contextlib
import ctypes
import datetime
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from abreast import _torch
from abreast.comm import device_queue, ranges
from abreast.comm.transport import Handle, Transport, as_bytes, done
from abreast.comm.watch import POLL_SECONDS, Watch, log

_CPU = torch.device("cpu")
_POLL = datetime.timedelta(seconds=POLL_SECONDS)
_PAIR_BYTES = 1 << 21  # above this, the ring's pipelining makes up for its round trips
_SMALL_BYTES = 1 << 18  # up to this, a collective costs mostly latency
_FRAME = 640  # messages that fit, with their length, take one collective; longer ones take two

# By process id: a forked child must leave its parent's groups alone, since it lacks their threads.
_retired: dict[int, list[dist.ProcessGroup]] = {}


def retire(*groups: dist.ProcessGroup) -> None:
    """Keep process groups alive until `destroy_retired_groups`.

    Note [No finalizer blocks]: a group's destructor waits for its threads. The collector may run on any
    thread, also inside a lock that those threads need, so it must never be what frees a group.
    """
    _retired.setdefault(os.getpid(), []).extend(groups)


def destroy_retired_groups() -> None:
    """Free the retired groups. That may block for a moment, so no finalizer may call it."""
    groups = _retired.get(os.getpid(), [])
    while groups:
        groups.pop()


def is_stream_ordered(backend: str, device: torch.device) -> bool:
    """Whether a backend's collectives run behind the host. An unknown one counts, since that is safe."""
    return device.type != "cpu" or backend not in ("none", "gloo", "mpi", "ucc", "ccl")


def _has_ended(query: Callable[[], bool], device: torch.device) -> bool:
    """Ask whether a launch has ended, on its own device, or the watchdog's thread would use the first."""
    try:
        with torch.accelerator.device_index(device.index if device.type != "cpu" else None):
            return query()
    except RuntimeError as error:  # the loop gets that from its own next use of the device
        log.debug("the device has failed: %s", error)
        return True


class TorchTransport(Transport):
    """Runs collectives on a process group, each in the form that is fastest on its backend."""

    works_in_background = True
    gathers_over_network = True

    def __init__(
        self, group: dist.ProcessGroup, backend: str, watch: Watch, device: torch.device = _CPU
    ) -> None:
        super().__init__(group.rank(), group.size(), is_stream_ordered=is_stream_ordered(backend, device))
        self._device = device
        self.name = backend
        self._group: Any = group  # None once closed
        self._watch = watch
        self._pending: dict[int, dist.Work] = {}
        self._tags = itertools.cycle(range(1 << 16))
        self._pid = os.getpid()

    @ranges.collective
    def all_reduce(self, tensor: torch.Tensor) -> Handle:
        if tensor.numel() == 0:
            return done
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if self.name == "gloo" and self.size == 2 and tensor.nbytes <= _PAIR_BYTES:
            return self._sum_of_two(tensor)
        if self.name == "hccl" and tensor.dtype == torch.float64:
            return self._gather_and_sum(tensor)
        self._count_all_reduce(tensor)
        return self._start(self._group.allreduce, [tensor])

    @ranges.collective
    def all_gather(self, flat: torch.Tensor, sizes: Sequence[int]) -> Handle:
        pieces = [as_bytes(piece) for piece in flat.split(list(sizes))]
        self.bytes_sent += pieces[self.rank].nbytes * (self.size - 1)
        if self.name != "gloo" and len(set(sizes)) == 1 and sizes[0]:
            return self._start(_torch.all_gather_in_place, self._group, as_bytes(flat), pieces[self.rank])
        # gloo's own all_gather needs equal sizes and a staging copy.
        if self.name == "gloo" and all(sizes) and flat.nbytes <= _SMALL_BYTES:
            own, lengths = pieces[self.rank], [len(piece) for piece in pieces]
            return self._all_to_all(as_bytes(flat), own.repeat(self.size), lengths, [len(own)] * self.size)
        if self.name == "gloo" and all(sizes) and flat.is_cpu:
            return self._send_and_receive(pieces, [pieces[self.rank]] * self.size)
        handles = []
        for source, piece in enumerate(pieces):
            if piece.numel():
                options = dist.BroadcastOptions()
                options.rootRank = source
                handles.append(self._start(self._group.broadcast, [piece], options))

        def finish() -> None:
            for wait in handles:
                wait()

        return finish

    @ranges.collective
    def reduce_scatter(self, output: torch.Tensor, rows: torch.Tensor) -> Handle:
        # gloo's own sums the whole of `rows`, and most Ascend chips cannot reduce float64.
        if self.name == "gloo" or (self.name == "hccl" and rows.dtype == torch.float64):
            return super().reduce_scatter(output, rows)
        self.bytes_sent += output.nbytes * (self.size - 1)
        return self._start(_torch.reduce_scatter, self._group, output, rows.view(-1))

    @ranges.collective
    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Handle:
        sent, sent_sizes, packing = self._stage(inputs)
        received, received_sizes, unpacking = self._stage(outputs)
        for tensor, part in packing:
            part.copy_(tensor)
        self.bytes_sent += sent.nbytes
        if self.name == "gloo" and sent.is_cpu:
            wait = self._send_and_receive(received.split(received_sizes), sent.split(sent_sizes))
        else:
            wait = self._all_to_all(received, sent, received_sizes, sent_sizes)
        outputs[self.rank].copy_(inputs[self.rank])

        def finish() -> None:
            wait()
            for tensor, part in unpacking:
                tensor.copy_(part)

        return finish

    @ranges.collective
    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        frames = self._gather_bytes(len(message).to_bytes(8, "little") + message[: _FRAME - 8], _FRAME)
        lengths = [int.from_bytes(frame[:8], "little") for frame in frames]
        if max(lengths) <= _FRAME - 8:
            return [frame[8 : 8 + length] for frame, length in zip(frames, lengths, strict=True)]
        frames = self._gather_bytes(message, max(lengths))
        return [frame[:length] for frame, length in zip(frames, lengths, strict=True)]

    def mark_used_in_backward(self) -> None:
        if self.is_stream_ordered:
            device_queue.used_in_backward.add(self)

    def close(self) -> None:
        device_queue.used_in_backward.discard(self)
        if self._group is None:
            return
        if os.getpid() != self._pid or not all(work.is_completed() for work in self._pending.values()):
            # Its destructor would wait for ever: for threads that wait for a worker that will not come,
            # or that belong to the process that this one was forked from. So it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, self._pending)))
        else:
            retire(self._group)
        self._group, self._pending = None, {}

    def _stage(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
        """Return one buffer for an all-to-all, its bytes by worker, and each tensor with its place in it.

        The piece that stays here is copied directly, and travels as a piece of size 0.
        """
        sizes = [0 if rank == self.rank else tensor.numel() for rank, tensor in enumerate(tensors)]
        remote = [tensor for tensor, size in zip(tensors, sizes, strict=True) if size]
        nbytes = [size * tensors[0].element_size() for size in sizes]
        if len(remote) == 1 and remote[0].is_contiguous():
            return as_bytes(remote[0]), nbytes, []
        flat = tensors[0].new_empty(sum(sizes))
        parts = flat.split([tensor.numel() for tensor in remote]) if remote else ()
        places = [(tensor, part.view(tensor.shape)) for tensor, part in zip(remote, parts, strict=True)]
        return as_bytes(flat), nbytes, places

    def _gather_bytes(self, data: bytes, width: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.int8)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        self.bytes_sent += width * (self.size - 1)
        self._start(self._group.allgather, [rows], [own])()
        return [row.numpy().tobytes() for row in rows]

    def _sum_of_two(self, tensor: torch.Tensor) -> Handle:
        """Sum over two workers in one round trip. gloo's ring sends the same bytes in several."""
        other = torch.empty_like(tensor)
        self.bytes_sent += tensor.nbytes
        sizes = [tensor.nbytes * (rank != self.rank) for rank in range(2)]
        wait = self._all_to_all(as_bytes(other), as_bytes(tensor), sizes, sizes)

        def finish() -> None:
            wait()
            tensor.add_(other)

        return finish

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor, *sizes: list[int]) -> Handle:
        return self._start(self._group.alltoall_base, received, sent, *sizes, dist.AllToAllOptions())

    def _send_and_receive(self, received: Sequence[torch.Tensor], sent: Sequence[torch.Tensor]) -> Handle:
        """Run an all-to-all on gloo that uses both directions of a link at once, without the own piece.

        gloo sends only once the receiver has said that it is ready. Its own all-to-all says so behind
        the data that it sends, so the two directions take turns. Here all receives are posted first.
        """
        tag, peers = next(self._tags), [(self.rank + step) % self.size for step in range(1, self.size)]
        with self._connected():
            works = [self._group.recv([received[p]], p, tag) for p in peers if received[p].numel()]
            works += [self._group.send([sent[p]], p, tag) for p in peers if sent[p].numel()]
        # Those cannot be polled, since a wait that times out breaks the connection. So poll a byte that
        # follows them on each connection.
        marks = torch.zeros(2, self.size, dtype=torch.int8, device="cpu")
        wait = self._all_to_all(marks[0], marks[1], [], [])
        self._pending.update((id(work), work) for work in works)

        def finish() -> None:
            wait()
            with self._connected():
                for work in works:
                    work.wait()
                    del self._pending[id(work)]

        return finish

    def _gather_and_sum(self, tensor: torch.Tensor) -> Handle:
        """Sum by gathering, since most Ascend chips cannot reduce float64 but can move its bytes."""
        rows = tensor.new_empty(self.size, *tensor.shape)
        rows[self.rank] = tensor
        wait = self.all_gather(rows.view(-1), [tensor.numel()] * self.size)

        def finish() -> None:
            wait()
            tensor.copy_(rows.sum(0))

        return finish

    def _start(self, collective: Callable[..., dist.Work], *arguments: object) -> Handle:
        if self.is_stream_ordered and self.name != "gloo":
            return self._launch(collective, *arguments)
        work = collective(*arguments)
        self._pending[id(work)] = work

        def finish() -> None:
            self._watch.wait(self._poll, work)
            del self._pending[id(work)]

        return finish

    def _launch(self, collective: Callable[..., dist.Work], *arguments: object) -> Handle:
        """Start a collective on the device, and tell the watchdog, since its wait only orders streams."""
        launch = self._watch.begin_launch(self.size)
        try:
            work = collective(*arguments)
        except BaseException:
            launch.has_ended = lambda: True
            raise
        launch.has_ended = functools.partial(_has_ended, work.is_completed, self._device)
        self._pending[id(work)] = work

        def finish() -> None:
            work.wait()
            del self._pending[id(work)]
            if self._device.type != "cpu":  # the work would keep its tensors alive
                event = torch.accelerator.current_stream(self._device).record_event()
                launch.has_ended = functools.partial(_has_ended, event.query, self._device)

        return finish

    def _poll(self, work: dist.Work) -> bool:
        if self.name != "gloo":
            work.wait()  # other backends take a wait that times out for a failure
            return True
        try:
            work.wait(_POLL)
        except RuntimeError:  # time is up, or the collective failed
            if not work.is_completed():
                return False
            with self._connected():
                work.wait()
        return True

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._watch.lost("another worker") from error
