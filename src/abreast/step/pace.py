"""Measuring how fast each worker goes through its chunks, so that a slow one gets fewer."""

import math
import time
import weakref
from collections import deque
from typing import Any

import torch

from abreast.comm import Call, Op, WorkerGroup
from abreast.data.passes import Pass
from abreast.errors import say

_FIRST_PERIOD, _LONGEST_PERIOD = 4, 32  # turns between comparisons; they grow while nothing changes
_SLOW = 0.8  # a speed above this counts as 1
_CHANGE = 1.15  # the least factor by which a speed must have changed
_LOSS_SECONDS = 0.005  # the least that a slow worker must cost in each turn
_STEPS = 16  # to which speeds are rounded, since dealing takes longer the more there are


class Stopwatch:
    """Adds up the time that a worker computes in one turn. On a device it records events, and never waits."""

    def __init__(self, group: WorkerGroup) -> None:
        self.work = 0.0
        self._device, self._watch = group.device, group.watch
        self._stamps: list[Any] = []  # starts and stops in turn

    def start(self) -> None:
        if len(self._stamps) % 2 == 0:
            self._stamps.append(self._now())

    def stop(self) -> None:
        if len(self._stamps) % 2:
            self._stamps.append(self._now())

    @property
    def is_readable(self) -> bool:
        return self._device.type == "cpu" or not self._stamps or bool(self._stamps[-1].query())

    @property
    def seconds(self) -> float:
        pairs = zip(self._stamps[::2], self._stamps[1::2], strict=False)
        if self._device.type == "cpu":
            return float(sum(stop - start for start, stop in pairs))
        return float(sum(start.elapsed_time(stop) for start, stop in pairs)) / 1000

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter() - self._watch.wait_seconds
        event = torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return event


class Pace:
    """Times the turns that train on chunks, and now and then has the workers compare their times.

    A worker is judged by its best turn since the last comparison, so that a hiccup changes nothing.
    """

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._speeds: tuple[float, ...] | None = None  # once any worker has been slow
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._stopwatches: deque[Stopwatch] = deque()  # of the turns since the last comparison
        self._running: Stopwatch | None = None  # that of the current turn, while its loop is in a chunk
        self._turns_left = self._period = _FIRST_PERIOD

    def begin_pass(self, running: Pass) -> None:
        cut = running.cut
        # Another dealing adds the gradients up in another order, unless `bitwise` fixes that.
        may_round_otherwise = cut.in_order or not torch.are_deterministic_algorithms_enabled()
        if cut.in_chunks and not cut.in_lockstep and self._workers.size > 1 and may_round_otherwise:
            self._passes.add(running)
            if self._speeds is not None:
                running.speeds.change(self._speeds, 0)

    def begin_turn(self, running: Pass) -> None:
        """Begin to time a turn, after comparing the earlier ones if that is due. Every worker calls it."""
        if running not in self._passes or not torch.is_grad_enabled():
            return
        if not self._turns_left:
            self._compare()
            self._turns_left = self._period
        self._turns_left -= 1
        self._stopwatches.append(Stopwatch(self._workers))

    def begin_chunk(self, running: Pass, work: float) -> None:
        if running in self._passes and self._stopwatches and torch.is_grad_enabled():
            self._running = self._stopwatches[-1]
            self._running.work += work
            self._running.start()

    def pause(self) -> None:
        """Stop the time for the end of a backward pass, whose reduction does not grow with the work."""
        if self._running is not None:
            self._running.stop()

    def resume(self) -> None:
        if self._running is not None:
            self._running.start()

    def leave_chunks(self) -> None:
        self.pause()
        self._running = None

    def _compare(self) -> None:
        timed = []
        while self._stopwatches and self._stopwatches[0].is_readable:
            timed.append(self._stopwatches.popleft())
        rate, work = min(((own.seconds / own.work, own.work) for own in timed if own.work), default=(0, 0))
        passes = [running for running in self._passes if running.active]
        lead = max(running.source.lead for running in passes)
        needs_fillers = any(running.fillers.are_needed for running in passes)
        everyone = self._workers.all_gather_object(
            Call(Op.LOADER, "the workers' speeds"), (rate, work, lead, needs_fillers)
        )
        rates, works, leads, needs = zip(*everyone.values(), strict=True)
        before = self._speeds or (1.0,) * len(rates)
        if any(needs):  # then all workers run equally many chunks anyway
            speeds = (1.0,) * len(rates)
        else:
            speeds = _speeds_from(rates, max(works), before) if all(rates) else before
        self._period = _FIRST_PERIOD if speeds != before else min(2 * self._period, _LONGEST_PERIOD)
        if speeds != before:
            if self._speeds is None and self._workers.rank == 0:
                say(_name_the_slow(speeds))
            self._speeds = speeds
        for running in passes:
            if running.speeds.latest != speeds and running.dealt_at > running.speeds.start + 1:
                running.speeds.change(speeds, running.dealt_at + max(leads))


def _speeds_from(rates: tuple[float, ...], work: float, before: tuple[float, ...]) -> tuple[float, ...]:
    """Turn the workers' seconds for a unit of work into speeds, or keep those `before` if they still fit."""
    best = min(rates)
    measured = [best / rate for rate in rates]
    if all(abs(math.log(new / old)) < math.log(_CHANGE) for new, old in zip(measured, before, strict=True)):
        return before
    return tuple(
        max(round(speed * _STEPS), 1) / _STEPS
        if speed < _SLOW and (rate - best) * work > _LOSS_SECONDS
        else 1.0
        for speed, rate in zip(measured, rates, strict=True)
    )


def _name_the_slow(speeds: tuple[float, ...]) -> str:
    slow = [f"worker {rank} is slow, at {own:.0%}" for rank, own in enumerate(speeds) if own < 1]
    others = f", and so are {len(slow) - 4} more" if len(slow) > 4 else ""
    return f"{' and '.join(slow[:4])} of the fastest one's speed{others}; a slow one gets fewer chunks"
