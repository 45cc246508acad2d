"""A group of workers, and the calls that its members make together."""

import contextlib
import hashlib
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from abreast.comm.calls import Call, DeviceCalls, Message, Op, different_layers
from abreast.comm.channels import Channels, backend_of
from abreast.comm.pickling import decode, encode, portable
from abreast.comm.signals.stop_request import StopRequest
from abreast.comm.status import different_calls
from abreast.comm.store import GroupStore, client_store
from abreast.comm.torch_transport import destroy_retired_groups
from abreast.comm.transport import Transport
from abreast.comm.watch import Watch
from abreast.comm.watchdog import start_watchdog
from abreast.errors import AbreastError, MismatchError, WorkerError

T = TypeVar("T")

_SUMMANDS = 8  # numbers for which `all_sum` has room; in a large group, gloo sends a packet for each
_MIN_START_SECONDS = 20.0  # workers come to their first call from imports, and seldom together


class Shadow(Protocol):
    """Lets a joined worker take part in the others' collective calls, with no data of its own."""

    def shadow(self, call: Call, values: Mapping[int, object]) -> None:
        """On a joined worker, take part in the others' `call`, if it is this object's."""


class Server(Protocol):
    """Carries out collectives that only some workers have asked for."""

    @property
    def is_steady(self) -> bool:
        """Whether the workers launch them without asking. See Note [Laps]."""

    def before_message(self) -> Any:
        """Launch what the others may be waiting for, and return this worker's position."""

    def follow(self, laps: int) -> None:
        """Serve the laps that other workers have begun while this one waits in a message."""

    def align(self, positions: Sequence[Any]) -> bool:
        """Catch up with the workers' positions, and return whether all were level already."""

    def serve(self, requests: Mapping[int, Any]) -> bool:
        """Serve one of the requests, which are by rank, and return whether that has met this worker's own."""

    def after_message(self, call: Call) -> None:
        """Hear that all workers have been in a call that is no request."""


class WorkerGroup:
    """Some workers, with a transport for their tensors and three kinds of control message between hosts.

    - `all_sum` adds up a few numbers. Its size does not grow with the group, so it suits every step.
    - `all_gather_object` carries any value, and is what a sum falls back to. The other calls are built on it.
    - `store` holds values for workers that do not arrive together, as at exit.

    A sum or a gather carries its `Call`, and so proves that all workers are in the same one.

    All members of `process_group` must make it together. With None, it is a group of one. A subgroup
    of a run names its `parent`, whose timeout and failures it shares.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        device: torch.device,
        *,
        share_memory: bool = True,
        timeout: float = 1800,
        parent: "WorkerGroup | None" = None,
    ) -> None:
        if process_group is not None and process_group.size() == 1:
            process_group = None
        self.device = device
        self.rank: int = 0 if process_group is None else process_group.rank()
        self.size: int = 1 if process_group is None else process_group.size()
        self.backend = "none" if process_group is None else backend_of(process_group, device)
        self.share_memory = share_memory
        self.stop = StopRequest()
        self.inside_join = False
        # Called where all workers are known to be at one point of a backward pass. See Note [Ticks].
        self.after_layer_exchange: Callable[[], None] = lambda: None
        self._is_subgroup = parent is not None
        self._device_calls = DeviceCalls()
        self._server: weakref.ref[Server] | None = None

        ranks = [0] if process_group is None else dist.get_process_group_ranks(process_group)
        name = "" if process_group is None else _agree_on_name(process_group, device, ranks, timeout)
        self.watch: Watch = Watch(name, self.rank, ranks, timeout) if parent is None else parent.watch
        self.store = GroupStore(
            None if process_group is None else client_store(), self.watch.name, self.rank, self.size
        )
        self._channels = Channels(process_group, device, name, self.watch)
        # Python may run this on any thread, at any point, so it must not block.
        self._release = weakref.finalize(self, _release, self._channels, None if parent else self.watch)
        if process_group is not None and parent is None:
            start_watchdog().add(self.watch)
        self._control = self._channels.open_control(share_memory)
        self.transport = self._channels.open_transport()
        self.is_stream_ordered = self.transport.is_stream_ordered
        destroy_retired_groups()

    @property
    def failure(self) -> AbreastError | None:
        """The error after which the workers are out of step for good, if there has been one."""
        return self.watch.failure

    def fail(self, error: AbreastError) -> AbreastError:
        """Make every later call raise this error, unless there was an earlier one. Returns the first."""
        return self.watch.fail(error)

    @property
    def bytes_sent(self) -> int:
        return self._channels.bytes_sent

    def open_side_transport(self) -> Transport:
        """Get a transport for collectives whose order among those on `transport` could differ by worker.

        On the host that is a new one. A stream-ordered group has one order for everything, by
        Note [One sequence], and so returns `transport` itself.
        """
        return self.transport if self.is_stream_ordered else self._channels.open_transport()

    def all_gather_object(
        self, call: Call, value: T, *, everyone: bool = False, usually_equal: bool = False
    ) -> dict[int, T]:
        """Get each worker's value, by rank.

        Workers that are out of data inside `join()` are absent; with `everyone`, that is an error. A plain
        value that is `usually_equal` is first compared through a sum, and travels only if it differs.
        """
        if usually_equal and self._prefers_sums and self._sum_if_equal(call, value, ()) is not None:
            return dict.fromkeys(range(self.size), value)
        return _active_values(self._gather(call, value, everyone))

    def all_sum(self, call: Call, numbers: Sequence[float]) -> list[float]:
        """Sum up to eight numbers over all workers. Joined workers take part, by making the same call."""
        if self._prefers_sums and (sums := self._sum_if_equal(call, None, numbers)) is not None:
            return sums
        everyone = self.all_gather_object(call, numbers)
        if len(everyone) < self.size:  # now the joined workers know of the call
            everyone = self.all_gather_object(call, numbers)
        return [sum(column) for column in zip(*everyone.values(), strict=True)]

    def all_to_all_objects(self, call: Call, values: Mapping[int, T]) -> list[T]:
        """Send each value to the worker of its rank, and return those that this worker has been sent."""
        sent = {rank: bytearray(encode(value)) for rank, value in values.items()}
        sizes = self.all_gather_object(call, {rank: len(data) for rank, data in sent.items()}, everyone=True)
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        inputs = [torch.frombuffer(sent[r], dtype=torch.uint8) if r in sent else nothing for r in sizes]
        outputs = [nothing.new_empty(others.get(self.rank, 0)) for others in sizes.values()]
        self._control.all_to_all(outputs, inputs)()
        return [decode(output.numpy().data) for output in outputs if len(output)]

    def record_device_call(self, call: Call) -> None:
        """Enter a call that sends no message. The next message raises if the workers' calls have differed.

        Where workers may have to ask for collectives before they can come to it, it sends one after all.
        """
        if (server := self._live_server()) is not None:
            if not server.is_steady:
                self.barrier(call)
                return
            server.before_message()
            self.watch.count_device_call()
        self.watch.enter(call, counted=False)
        self._device_calls.add(call)

    def barrier(self, call: Call, *, everyone: bool = False) -> None:
        self._gather(call, None, everyone)

    def serve_with(self, server: Server) -> None:
        """From now on, every call serves the others' requests while it waits. All must call this."""
        self._server = weakref.ref(server)

    def request(self, value: object) -> None:
        """Ask the server for a collective, and return once it has been carried out."""
        self._gather(Call(Op.SHARDS), value, False)

    def shadow_next_call(
        self, own: Call, has_missed_calls: bool, shadow: Shadow
    ) -> list[Message[bool]] | None:
        """On a joined worker, shadow the others' next call. Once all have joined, return their messages."""
        messages = self._gather(own, has_missed_calls, False)
        values = _active_values(messages)
        if not values:
            return messages
        shadow.shadow(messages[min(values)].call, values)
        return None

    def check_same(self, call: Call, settings: Mapping[str, object]) -> None:
        """Raise on all workers if any two differ in a setting."""
        everyone = self.all_gather_object(call, settings, everyone=True)
        for rank, other in everyone.items():
            for name, value in everyone[0].items():
                if other[name] != value:
                    raise MismatchError(
                        f"{call}: {name} is {value} on worker 0 but {other[name]} on worker {rank}; "
                        "give every worker the same"
                    )

    @contextlib.contextmanager
    def fail_together(self, call: Call, *, patient: bool = False) -> Iterator[None]:
        """If the block raises on any worker, raise that error on all.

        If `patient`, the others wait beyond the timeout for as long as worker 0 lives.
        """
        self.watch.patient = patient and self.rank != 0
        try:
            try:
                yield
            except Exception as error:
                if self.failure is None:
                    self.all_gather_object(call, portable(error), everyone=True)
                raise
            no_error: Exception | None = None
            for rank, failure in self.all_gather_object(call, no_error, everyone=True).items():
                if failure is not None:
                    failure.add_note(f"(raised on worker {rank})")
                    raise failure
        finally:
            self.watch.patient = False

    @contextlib.contextmanager
    def leaders_first(self, leads: bool) -> Iterator[None]:
        """Run the block on the workers that lead, and then on the others, who wait while worker 0 lives."""
        with self.fail_together(Call(Op.MAIN_FIRST), patient=not leads):
            if leads:
                yield
        if not leads:
            yield

    def close(self) -> None:
        self.stop.close()
        self._release()
        if self.size > 1:
            start_watchdog().forget_closed()
            destroy_retired_groups()

    @property
    def _prefers_sums(self) -> bool:
        """Whether to try a sum before a gather. It pays over a network, but tells joined workers nothing.

        Nor could a server learn from it what the others ask for.
        """
        return self._control.gathers_over_network and not self.inside_join and self._server is None

    def _sum_if_equal(self, call: Call, value: object, numbers: Sequence[float]) -> list[float] | None:
        """Sum the numbers, or return None unless all workers have this call and value.

        A worker that gathers instead is left for the watchdog to find.
        """
        self.watch.enter(call, counted=not self._is_subgroup)
        text = repr((tuple(call), value, self._device_calls.checksum)).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=4).digest(), "little")
        padding = [0.0] * (_SUMMANDS - len(numbers))
        row = torch.tensor([digest, self.stop.heard, *numbers, *padding], dtype=torch.float64, device="cpu")
        self._control.all_reduce(row)()
        digests, stop, *sums = row.tolist()
        self.stop.agreed |= stop > 0
        if digests != digest * self.size:
            return None
        self._device_calls = DeviceCalls()
        return sums[: len(numbers)]

    def _gather(self, call: Call, value: T, everyone: bool) -> list[Message[T]]:
        """Exchange messages, and serve any requests among them, until all workers are in this call."""
        server = self._live_server()
        while True:
            messages = self._gather_once(call, value, everyone, server)
            if server is None:
                break
            if not server.align([message.position for message in messages]):
                continue
            requests = {
                rank: other.value for rank, other in enumerate(messages) if other.call.op is Op.SHARDS
            }
            if not requests:
                server.after_message(call)
                break
            if server.serve(requests):
                return messages
        if any(message.call != call for message in messages):
            self._check_compatible(messages)
        return messages

    def _live_server(self) -> Server | None:
        return None if self._server is None else self._server()  # it lives as long as the models that ask

    def _gather_once(self, call: Call, value: T, everyone: bool, server: Server | None) -> list[Message[T]]:
        position = None if server is None else server.before_message()
        self.watch.enter(call, counted=not self._is_subgroup)
        own = Message(call, value, self.stop.heard, everyone, self._device_calls.checksum, position)
        messages = [own]
        if self.size > 1:
            self.watch.follow = server.follow if server is not None and server.is_steady else None
            try:
                messages = list(map(Message.from_bytes, self._control.all_gather_bytes(own.to_bytes())))
            finally:
                self.watch.follow = None
        if any(message.wants_stop for message in messages):
            self.stop.agreed = True
        if any(message.device_checksum != own.device_checksum for message in messages):
            calls = self._control.all_gather_bytes(encode(self._device_calls.calls))
            raise self.fail(different_layers(list(map(decode, calls))))
        if self._device_calls.calls:
            self._device_calls = DeviceCalls()
        return messages

    def _check_compatible(self, messages: list[Message[T]]) -> None:
        """Raise if the workers are in different calls.

        Workers that are out of data in `join()` do not count.
        """
        active = [message for message in messages if not message.call.is_joined]
        if len({message.call for message in active}) > 1:
            for rank, message in enumerate(messages):
                if isinstance(cause := message.value, Exception):  # on its way out of `fail_together`
                    text = f"worker {rank} failed in {message.call}: {type(cause).__name__}: {cause}"
                    raise self.fail(WorkerError(text))
            own = encode((self.watch.call_state(), self.watch.location()))
            everyone = map(decode, self._control.all_gather_bytes(own))
            raise self.fail(different_calls(dict(enumerate(everyone))))
        if any(message.needs_everyone for message in active):
            joined = next(rank for rank, message in enumerate(messages) if message.call.is_joined)
            raise AbreastError(
                f"{active[0].call} needs every worker, but worker {joined} has run out of data inside "
                'join(); do it after the loop, or use tail="exact"'
            )


def _agree_on_name(
    process_group: dist.ProcessGroup, device: torch.device, ranks: list[int], timeout: float
) -> str:
    """Agree on a name that no other group has, for this one's keys in the job's store."""
    if "cpu:" in dist.get_backend_config(process_group):
        device = torch.device("cpu")
    elif device.type == "cpu":
        device = torch.accelerator.current_accelerator() or device
    token = torch.tensor([secrets.randbits(31) for _ in range(3)], dtype=torch.int32, device=device)
    provisional = f"start-up/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{ranks[0]}-{ranks[-1]}"
    watch = Watch(provisional, process_group.rank(), ranks, max(timeout, _MIN_START_SECONDS))
    start_watchdog().add(watch)
    try:
        work = dist.broadcast(token, group=process_group, group_src=0, async_op=True)
        if token.is_cpu:
            watch.wait_for_call(work.wait)
        else:
            work.wait()
    finally:
        watch.close()
    return "-".join(map(str, token.tolist()))


def _active_values(messages: list[Message[T]]) -> dict[int, T]:
    return {rank: message.value for rank, message in enumerate(messages) if not message.call.is_joined}


def _release(channels: Channels, watch: Watch | None) -> None:
    if watch is not None:
        watch.close()
    channels.close()
