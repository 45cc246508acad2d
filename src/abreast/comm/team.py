"""A group of workers: its transports, its watchdog, and the named calls that its members make."""

import contextlib
import copy
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from abreast import _torch
from abreast.comm import mesh
from abreast.comm.base import Transport
from abreast.comm.communicators import BorrowedTransport
from abreast.comm.distributed import TorchTransport
from abreast.comm.messages import decode, encode
from abreast.comm.shared import SharedTransport
from abreast.comm.watchdog import LEAVING, RESTING, Watchdog, different_calls
from abreast.errors import AbreastError
from abreast.preemption import StopRequest

T = TypeVar("T")
Replies = dict[int, Any]
"""What each worker sent, by rank. Workers that ran dry inside `join()` are absent."""

_PACK_BYTES = 1 << 24


class _Frame(NamedTuple):
    call: str
    value: Any
    stop: bool
    everyone: bool


class Team:
    """Two channels serve a team. `exchange` carries small named messages between the hosts, and
    proves that all are in the same call; `data` carries tensors on the device.

    All members of `group` must make it together. With no group, it is a team of one.
    """

    def __init__(
        self,
        group: Any,
        device: torch.device,
        *,
        share_memory: bool = True,
        timeout: float = 1800,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.device = device
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.stop = StopRequest()
        self._joining = [False]  # in a list, so that forks share it
        self._label = ""
        self._origin: Team | None = None
        self.backend = "none" if self.size == 1 else _backend(group, device)
        self._store = None if self.size == 1 else _fresh_store(group, device)
        self._nested = watchdog is not None  # a part of a larger team, whose watchdog it shares
        self.watchdog = watchdog or Watchdog(
            self.rank, self.size, timeout, self._store and self._store.clone()
        )
        self._transports: list[Transport] = []
        self._closer = weakref.finalize(self, _close, self._transports, None if watchdog else self.watchdog)
        self._control = Transport()
        if self.size > 1:
            self._control = self._gloo()
            self._control = (share_memory and self._shared()) or self._control
        # A communicator of its own, so that other collectives in backward cannot get among the
        # buckets. Only all workers together can make one.
        self.data = self.open_channel(None if group is dist.group.WORLD else group)

    @property
    def bytes_sent(self) -> int:
        return round(sum(transport.bytes_sent for transport in self._transports))

    @property
    def joining(self) -> bool:
        return self._joining[0]

    @joining.setter
    def joining(self, value: bool) -> None:
        self._joining[0] = value

    def fork(self, label: str) -> "Team":
        """The same team, with a data channel of its own and `label` on its calls."""
        fork = copy.copy(self)
        fork.data, fork._label = self.open_channel(), f" of {label}"
        fork._origin = self  # which closes the transports when it is dropped
        return fork

    def named(self, call: str) -> str:
        return call + self._label

    def open_channel(self, subgroup: Any = None) -> Transport:
        """Another ordered channel for tensors. A team of only some workers must name its group."""
        if self.size == 1:
            return Transport()
        on_cpu = self.device.type == "cpu"
        if on_cpu and isinstance(self._control, SharedTransport) and (shared := self._shared()):
            return shared
        if self.backend == "gloo":
            return self._gloo()
        if subgroup is None:
            self._transports.append(BorrowedTransport(self.backend, self.watchdog, self._control.exchange))
        else:
            self._transports.append(TorchTransport(subgroup, self.backend, self.watchdog))
        return self._transports[-1]

    def exchange(self, call: str, value: Any = None, *, everyone: bool = False) -> Replies:
        """Send a value to all workers. With `everyone`, the call cannot do without the dry ones."""
        return _replies(self._round(call + self._label, value, everyone))

    def summon(self, call: str, value: Any = None) -> Replies:
        """Like `exchange`, but dry workers answer too, by making this same call when they serve it."""
        replies = self.exchange(call, value)
        return replies if len(replies) == self.size else self.exchange(call, value)

    def rest(
        self, serve: Callable[[str, Replies], None], align: Callable[[int], None], leaving: bool
    ) -> None:
        """Stand by inside `join()`, passing the others' calls to `serve`, until all stand by.

        If anyone had to stand in, all then call `align` with a worker that missed nothing.
        """
        served = False
        while True:
            frames = self._round(LEAVING if leaving else RESTING, served, False)
            if replies := _replies(frames):
                serve(frames[min(replies)].call, replies)
                served = True
                continue
            if any(frame.value for frame in frames):
                align([frame.value for frame in frames].index(False))
                served = False
            if not leaving or all(frame.call == LEAVING for frame in frames):
                return

    def agree(self, call: str, action: Callable[[], T], *, patient: bool = False) -> T:
        """Run a local action. If it raises on any worker, raise that error on all.

        If `patient`, the others wait beyond the timeout for as long as worker 0 lives.
        """
        self.watchdog.patient = patient and self.rank != 0
        try:
            with self.agreeing(call):
                return action()
        finally:
            self.watchdog.patient = False

    @contextlib.contextmanager
    def agreeing(self, call: str) -> Iterator[None]:
        """`agree`, for a block."""
        try:
            yield
        except Exception as error:
            if self.watchdog.failure is None:
                self.exchange(call, _portable(error), everyone=True)
            raise
        for rank, failure in self.exchange(call, everyone=True).items():
            if failure is not None:
                failure.add_note(f"(raised on worker {rank})")
                raise failure

    @contextlib.contextmanager
    def first(self, leads: bool) -> Iterator[None]:
        """Workers that lead run the block first; the others wait for as long as worker 0 lives."""
        if leads:
            with self.agreeing("main_first"):
                yield
        else:
            self.agree("main_first", lambda: None, patient=True)
            yield

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> None:
        """Overwrite tensors of any layout and device with those of `source`, small ones together."""
        if self.size == 1:
            return
        pack: list[torch.Tensor] = []
        nbytes = 0
        for tensor in tensors:
            if pack and nbytes + tensor.nbytes > _PACK_BYTES:
                self._broadcast_pack(pack, source)
                pack, nbytes = [], 0
            pack.append(tensor.data)  # a graph that is still alive may have saved the tensor
            nbytes += tensor.nbytes
        if pack:
            self._broadcast_pack(pack, source)

    def close(self) -> None:
        self.stop.close()
        self._closer()

    def _broadcast_pack(self, tensors: list[torch.Tensor], source: int) -> None:
        if len(tensors) == 1 and tensors[0].is_contiguous() and tensors[0].device == self.device:
            self.data.broadcast(tensors[0], source)()
            return
        tensors.sort(key=lambda tensor: -tensor.element_size())  # keeps every part aligned
        flat = torch.empty(sum(t.nbytes for t in tensors), dtype=torch.int8, device=self.device)
        parts = flat.split([tensor.nbytes for tensor in tensors])
        views = [part.view(t.dtype).view(t.shape) for part, t in zip(parts, tensors, strict=True)]
        if self.rank == source:
            _torch.foreach_copy_(views, tensors)
        self.data.broadcast(flat, source)()
        if self.rank != source:
            _torch.foreach_copy_(tensors, views)

    def _round(self, call: str, value: Any, everyone: bool) -> list[_Frame]:
        self.watchdog.enter(call, counted=not self._nested)
        own = (call, value, self.stop.heard, everyone)
        if self.size == 1:
            frames = [_Frame(*own)]
        else:
            frames = [_Frame(*decode(message)) for message in self._control.exchange(encode(own))]
        if any(frame.stop for frame in frames):
            self.stop.agreed = True
        if all(frame.call == call for frame in frames):
            return frames
        active = {frames[rank].call: frames[rank].everyone for rank in _replies(frames)}
        if len(active) > 1:
            statuses = map(decode, self._control.exchange(encode(self.watchdog.status())))
            raise self.watchdog.fail(different_calls(dict(enumerate(statuses))))
        if any(active.values()):
            dry = next(rank for rank, frame in enumerate(frames) if frame.call not in active)
            raise AbreastError(
                f"{next(iter(active))} needs every worker, but worker {dry} has run out of data inside "
                'join(); do it after the loop, or use tail="exact"'
            )
        return frames

    def _gloo(self) -> Transport:
        assert self._store is not None
        store = dist.PrefixStore(f"gloo{len(self._transports)}", self._store)
        group = _torch.private_gloo(store, self.rank, self.size)
        self._transports.append(TorchTransport(group, "gloo", self.watchdog))
        return self._transports[-1]

    def _shared(self) -> Transport | None:
        links = mesh.connect(self.rank, self._control.exchange, self.watchdog)
        if links is None:
            return None
        self._transports.append(SharedTransport(self.rank, self.size, links))
        return self._transports[-1]


def _backend(group: Any, device: torch.device) -> str:
    """The name of the backend with which a group serves a device."""
    served = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return str(served.get(device.type, "gloo"))


def _fresh_store(group: Any, device: torch.device) -> Any:
    """A corner of the job's store that belongs to this team alone."""
    if "cpu:" in dist.get_backend_config(group):
        device = torch.device("cpu")
    elif device.type == "cpu":
        device = torch.accelerator.current_accelerator() or device
    token = torch.tensor([secrets.randbits(31) for _ in range(3)], dtype=torch.int32, device=device)
    dist.broadcast(token, group=group, group_src=0)
    return dist.PrefixStore(f"abreast/{token.tolist()}", _torch.default_store())


def _portable(error: Exception) -> Exception:
    try:
        return decode(encode(error))
    except Exception:  # not every exception survives pickling; its text does
        return AbreastError(f"{type(error).__name__}: {error}")


def _replies(frames: list[_Frame]) -> Replies:
    return {rank: frame.value for rank, frame in enumerate(frames) if frame.call not in (RESTING, LEAVING)}


def _close(transports: list[Transport], watchdog: Watchdog | None) -> None:
    if watchdog is not None:
        watchdog.close()
    for transport in transports:
        transport.close()
