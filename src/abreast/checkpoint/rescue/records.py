"""Keeping the state after the last whole update at hand, without copying the weights.

Note [Records]: an update ends when the loop goes on to the next one, since schedulers and averages follow the
optimizer's step. There, a *record* copies what is small, such as the loaders' places and BatchNorm's
statistics. It only refers to the weights and the optimizers' state, which stay as they are until the next
step. So from that step until its update ends, there is no record.

A worker that waits for another in that gap may never get to its end. It therefore makes a record before its
first collective there, which counts if all has changed by then that changes in every update. Some loops go
on to do more: a GAN's steps again, and others evaluate every so many updates. Once that has been seen, the
record before such an update copies the large tensors too, and so lasts through it.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import numpy as np
import torch

from abreast import _torch
from abreast._util import shards
from abreast._util.nested import children, map_tensors, rebuild
from abreast.checkpoint.format.staging import StagingBuffer
from abreast.comm import WorkerGroup
from abreast.comm.transport import as_bytes
from abreast.errors import say
from abreast.step.observers import Observer

SMALL_BYTES = 1 << 20  # up to this, a tensor that no optimizer steps is copied
_PROBES = 8  # tensors whose first values are copied, since a change through `.data` leaves no other trace
_PLAIN = frozenset((int, float, str, bool, type(None)))

Signs = dict[str, Hashable]
"""For each thing that the loop may change in an update, by its name for the user, what changes with it."""


class Recorded(Protocol):
    """The state of a run or a Trainer, as one worker has it. Nothing here communicates."""

    @property
    def is_between_steps(self) -> bool:
        """Whether no gradients are on their way, so that the state can be collected."""

    def optimizers(self) -> Iterable[torch.optim.Optimizer]: ...

    def collect_alone(self) -> Any:
        """Return the state in nested containers. It may refer to the run's own."""

    def signs(self) -> Signs: ...


class Record:
    """A state at one moment. Without `staging`, its large tensors are still the run's own."""

    def __init__(
        self, source: Recorded, step: int, staging: StagingBuffer | None, device: torch.device
    ) -> None:
        self.step = step
        self.is_copy = staging is not None
        self.is_early = False  # whether the loop had not come to the end of the update
        states = (own for optimizer in source.optimizers() for own in optimizer.state.values())
        values = (value for own in states if isinstance(own, dict) for value in own.values())
        self._stepped = {id(own): own for own in values if torch.is_tensor(own) and not own.is_sparse}
        self._shared: dict[int, torch.Tensor] = {}  # the other large tensors
        self._cloned: list[tuple[torch.Tensor, torch.Tensor]] = []  # on a device, each with its copy
        with torch.no_grad():
            self.state = self._kept(source.collect_alone())
            if staging is not None:
                self._copy_shared(staging)
            self._versions, self._probes = (
                self._read_versions(),
                [(own, own.clone()) for own in self._probed()],
            )
        self.is_made = (
            None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
        )

    def is_intact(self) -> bool:
        """Say whether the run's own tensors are as they were. It waits for the device."""
        is_same = self._versions == self._read_versions()
        return is_same and all(torch.equal(now, then) for now, then in self._probes)

    def is_current(self) -> bool:
        """Say whether its copies are up to date too. A device has no sign of a change through `.data`."""
        starts = ([as_bytes(own.detach())[:64] for own in side] for side in zip(*self._cloned, strict=True))
        return self.is_intact() and (not self._cloned or torch.equal(*map(torch.cat, starts)))

    def _kept(self, value: Any) -> Any:
        if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
            return value
        if isinstance(value, torch.Tensor):
            if id(value) in self._stepped or id(value) in self._shared:
                return value
            is_steady = isinstance(value, torch.nn.Parameter) or shards.is_sharded(value)
            if value.is_sparse or not (is_steady or value.nbytes > SMALL_BYTES):
                clone = value.clone()
                if not (value.is_cpu or value.is_sparse) and value.is_contiguous():
                    self._cloned.append((value, clone))
                return clone
            return self._shared.setdefault(id(value), value)
        if type(value) is dict:
            if all(id(item) in self._stepped for item in value.values()):
                return value.copy()
            return {key: self._kept(item) for key, item in value.items()}
        if (items := children(value)) is not None:
            return rebuild(value, {key: self._kept(item) for key, item in items.items()})
        return value.copy() if hasattr(value, "copy") else value  # as arrays, sets and deques have

    def _copy_shared(self, staging: StagingBuffer) -> None:
        shared, self._shared, self._stepped = self._shared | self._stepped, {}, {}
        copies = staging.copy([shards.local(tensor) for tensor in shared.values()])
        by_id = {key: shards.like(shared[key], copy) for key, copy in zip(shared, copies, strict=True)}
        self.state = map_tensors(lambda tensor: by_id.get(id(tensor), tensor), self.state)

    def _read_versions(self) -> list[int]:
        versions = list(map(_torch.version, (*self._shared.values(), *self._stepped.values())))
        return versions + [shards.local(own).data_ptr() for own in self._shared.values()]

    def _probed(self) -> list[torch.Tensor]:
        watched = list(self._shared.values())
        locals_ = (shards.local(own).data for own in watched[:: len(watched) // _PROBES + 1])
        return [as_bytes(own)[:64] for own in locals_ if type(own) is torch.Tensor and own.is_contiguous()]


class _Rhythm:
    """The updates in which a loop is expected to do something, judging by those in which it has."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._period = 0  # until there has been a second

    @property
    def is_always(self) -> bool:
        return self._period == 1

    def note(self, update: int) -> None:
        self._first = update if self._first is None else self._first
        self._period = math.gcd(self._period, update - self._first)

    def expects(self, update: int) -> bool:
        if self._first is None:
            return False
        if self._period:
            return (update - self._first) % self._period == 0
        return update == self._first + 1 or update % max(self._first, 1) == 0


class Records(Observer):
    """Follows the loop's steps, and keeps the latest record. Another thread may `take` that."""

    def __init__(self, workers: WorkerGroup, source: Recorded, read_step: Callable[[], int]) -> None:
        self.is_inside_update = False  # from a step until the end of its update
        self._workers = workers
        self._source = source
        self._read_step = read_step
        self._lock = threading.Lock()
        self._record: Record | None = None
        self._is_taken = False
        self._staging = StagingBuffer()
        self._rhythm = _Rhythm()  # of the updates that need a copy from before them
        self._update = 0  # the number of the latest that has begun
        self._has_told = False
        self._steps = Counter[str]()
        self._is_stepping = False
        self._early: tuple[Record, Signs] | None = None  # made before this update's first collective
        self._signs: Signs | None = None  # at the end of the latest update
        self._always_changed: set[str] | None = None

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._wait_for_device()
        with self._lock:
            if self._is_taken:
                self._workers.watch.check()
            if self._record is not None and not self._record.is_copy:
                if not (self.is_inside_update or self._record.is_intact()):
                    self._copy_always("the loop changes weights or large state between two updates")
                self._record = None
        self._signs = self._signs or self._read_signs()
        self._update = self._update if self.is_inside_update else self._read_step() + 1
        self.is_inside_update = self._is_stepping = True
        self._workers.watch.before_call = self._before_collective

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_stepping = False
        self._steps[f"the weights of its {type(optimizer).__name__}"] += 1

    def on_forward(self, inputs: object) -> None:
        if self.is_inside_update and not (self._is_stepping or torch.is_grad_enabled()):
            self._copy_before_such("evaluates")

    def end_update(self, needs_copy: bool = False) -> None:
        """Record the state, if there has been a step since the last time. A copy lasts through the next."""
        if not self.is_inside_update or not self._source.is_between_steps:
            return
        has_waited, self._workers.watch.before_call = self._workers.watch.before_call is None, None
        if has_waited:
            self._wait_for_device()  # copies that are queued behind a collective may never be made
        signs = self._read_signs()
        if self._early is not None:
            (early, early_signs), self._early = self._early, None
            if late := _changed(early_signs, signs) or (set() if early.is_current() else {"tensors"}):
                self._copy_before_such(f"changes {min(late)} after a collective")
        changed = _changed(self._signs or {}, signs)
        self._always_changed = changed if self._always_changed is None else changed & self._always_changed
        with self._lock:
            if not self._is_taken:
                self._record = self._make_record(needs_copy or self._rhythm.expects(self._read_step() + 1))
        self._signs, self.is_inside_update = signs, False

    def record_unfinished(self) -> bool:
        """Record an update that an error has cut short, if it seems whole, and return whether it has."""
        if self._record is not None or not (self.is_inside_update and self._seems_whole(self._read_signs())):
            return False
        self._workers.watch.before_call = None
        self._record = self._make_early_record()
        return True

    def forget(self) -> None:
        """Drop the record, since the run is about to load another state."""
        with self._lock:
            self._record = self._early = self._signs = self._workers.watch.before_call = None
            self.is_inside_update = False

    def take(self) -> Record | None:
        """Return the record, if there is one. The run must have failed, and then takes no further step."""
        with self._lock:
            self._is_taken |= self._record is not None
            return self._record

    def _before_collective(self) -> None:
        self._workers.watch.before_call = None
        if self._is_stepping or not self._source.is_between_steps:
            self._copy_always("the loop trains on after a step, within the same update")
        elif not self._rhythm.is_always:
            self._early = record, signs = self._make_early_record(), self._read_signs()
            self._record = self._record or (record if self._seems_whole(signs) else None)

    def _seems_whole(self, signs: Signs) -> bool:
        if self._always_changed is None or self._is_stepping or not self._source.is_between_steps:
            return False
        return self._always_changed <= _changed(self._signs or {}, signs)

    def _make_record(self, is_copy: bool) -> Record:
        return Record(
            self._source, self._read_step(), self._staging if is_copy else None, self._workers.device
        )

    def _make_early_record(self) -> Record:
        record = self._make_record(is_copy=False)
        record.is_early = True
        return record

    def _read_signs(self) -> Signs:
        return self._source.signs() | self._steps

    def _copy_always(self, reason: str) -> None:
        self._rhythm.note(self._update)
        self._rhythm.note(self._update + 1)
        self._tell(f"in each update, since {reason}")

    def _copy_before_such(self, action: str) -> None:
        self._rhythm.note(self._update)
        self._tell(f"before each update in which the loop {action}, behind its step")

    def _tell(self, when: str) -> None:
        if not self._has_told and self._workers.rank == 0:
            say(f"save_on_failure copies the whole state to the host {when}")
        self._has_told = True

    def _wait_for_device(self) -> None:
        """Let queued collectives end. A step behind one that never does would spoil or hide the weights."""
        if (device := self._workers.device).type != "cpu":
            done = torch.accelerator.current_stream(device).record_event()
            while not done.query():
                self._workers.watch.check()
                time.sleep(0)
            done.synchronize()


def sign_of(state: Any) -> Hashable:
    """Return what changes when a state does, without waiting for a device."""
    if isinstance(state, torch.Tensor):
        own = shards.local(state)
        if own.is_sparse:
            return _torch.version(state)
        if own.is_cpu and own.nbytes <= SMALL_BYTES >> 6:  # it may be a new copy each time
            return as_bytes(own.contiguous()).numpy().tobytes()
        return _torch.version(state), own.data_ptr()
    if isinstance(state, np.ndarray):
        return state.ravel()[:: state.size // 4096 + 1].tobytes()
    if (items := children(state)) is None:
        return repr(state)
    return tuple(map(sign_of, items.values()))


def _changed(before: Signs, after: Signs) -> set[str]:
    return {name for name, sign in after.items() if before.get(name) != sign}
