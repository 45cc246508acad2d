"""`Watch`, through which every wait goes, so that a stall can say who waits for whom and on which line."""

import concurrent.futures
import datetime
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

from abreast.comm import device_queue, ranges
from abreast.comm.calls import OF_BACKWARD, SAME_STEPS, Call, Op
from abreast.comm.status import (
    CallState,
    LapState,
    Location,
    Status,
    find_foreign_wait,
    find_hopeless_wait,
    location_of,
)
from abreast.errors import AbreastError, MismatchError, StallError, WorkerError

T = TypeVar("T")

POLL_SECONDS = 0.1
_VERDICT_SECONDS = 0.75  # three ticks of a watchdog
_DEFERRING_SECONDS = 2.5  # beyond the timeout, for the verdict of the worker that speaks for all
_MIN_TIMEOUT_SECONDS = 1.5  # time for one round of statuses
_SILENT_SECONDS = 15.0  # a worker that has not answered for this long is frozen or cut off
_MAX_NAMED = 8  # workers in one message

log = logging.getLogger("abreast")


class Watch:
    """The calls and waits of one group of workers. Every wait of a transport goes through `wait`.

    It has no thread and no connection. The process's `Watchdog` brings it the others' statuses. A worker
    also counts as waiting while its device does, for a collective that it has launched.
    """

    def __init__(self, name: str, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        self.name = name  # the same on all of the group's workers
        self.global_ranks = global_ranks
        self.rank = rank
        self.timeout = max(timeout, _MIN_TIMEOUT_SECONDS)
        self.thread = threading.get_ident()
        self.failure: AbreastError | None = None
        self.verdict: AbreastError | None = None  # a failure that this worker has found for the others too
        self.defers = False  # whether a worker of lower rank waits too, and so judges for this one
        self.is_overdue = False  # whether that one's verdict should have come by now
        self.closed = False
        self.wait_seconds = 0.0
        self.num_script_calls = 0  # the collective calls so far, without those that are part of a backward
        self.patient = False  # worker 0 is doing something long: wait for as long as it lives
        self.lap_state = LapState()
        self.furthest = LapState()  # of any worker, as far as the watchdog has heard
        self.follow: Callable[[int], None] | None = None  # serves laps, during a wait for a message
        self.before_call: Callable[[], None] | None = None  # hears of each call and launch
        self._latest = CallState()  # one tuple, so that the watchdog reads it whole
        self._host_waits_since: float | None = None
        self._device_warning = (0.0, 0.0)  # when the wait began that was last warned of, and its length then
        self._data_error = (-1, "")  # the number of calls before it, and its text
        self._statuses = [Status()] * len(global_ranks)
        self._heard_at = [-math.inf] * len(global_ranks)

    @property
    def backend_timeout(self) -> datetime.timedelta:
        """The timeout for a device's collectives.

        It is longer than ours, whose message is the more useful.
        """
        return datetime.timedelta(seconds=min(self.timeout + 60, 10**6))

    def enter(self, call: Call, counted: bool = True) -> None:
        """Record the start of a call. Those that all workers make are counted, and must line up."""
        if self.before_call is not None:
            self.before_call()
        self.check()
        latest = self._latest
        self.num_script_calls += call.op not in OF_BACKWARD
        self._latest = CallState(latest.num_calls + counted, call, counted, num_launches=latest.num_launches)

    def begin_lap(self, number: int) -> None:
        self.lap_state = self.lap_state._replace(laps=number)

    def count_device_call(self) -> None:
        self.lap_state = self.lap_state._replace(device_calls=self.lap_state.device_calls + 1)

    def begin_launch(self, num_workers: int) -> device_queue.Launch:
        """Record a collective of so many workers, which is about to go to the device."""
        if self.before_call is not None:
            self.before_call()
        self.check()
        # With laps, a worker may rightly be behind in its launches. `_follow_laps` judges that.
        if num_workers == len(self.global_ranks) and not self.lap_state.laps:
            self._latest = self._latest._replace(num_launches=self._latest.num_launches + 1)
        return device_queue.begin(self.name)

    @property
    def waiting_since(self) -> float | None:
        launch = device_queue.oldest_unfinished(POLL_SECONDS)
        times = (self._host_waits_since, None if launch is None else launch.since)
        return min((since for since in times if since is not None), default=None)

    @property
    def device_is_stuck(self) -> bool:
        """Whether a collective of this group is overdue on the device. The host may be blocked on it."""
        launch = device_queue.oldest_unfinished(_VERDICT_SECONDS)
        return launch is not None and launch.group == self.name

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def wait(self, poll: Callable[[T], bool], argument: T) -> None:
        """Call `poll`, which blocks for `POLL_SECONDS` at most, until it returns true."""
        self._host_waits_since = start = time.monotonic()
        warned_at = 0.0
        try:
            with ranges.named("waiting in", self._latest.call):
                while not poll(argument):
                    since = max(start, self._heard_at[0]) if self.patient else start
                    warned_at = self._judge_wait(time.monotonic() - since, warned_at)
                    self._follow_laps()
                    self.check()
        finally:
            self._host_waits_since, self.is_overdue = None, False
            self.wait_seconds += time.monotonic() - start

    def examine_device(self) -> None:
        """On the watchdog's thread, warn or fail if the device has waited for too long."""
        launch = device_queue.oldest_unfinished(POLL_SECONDS)
        if launch is None or launch.group != self.name or self._host_waits_since is not None or self.failure:
            return
        since, warned_at = self._device_warning
        warned_at = self._judge_wait(
            time.monotonic() - launch.since, warned_at if since == launch.since else 0
        )
        self._device_warning = (launch.since, warned_at)

    def wait_for_call(self, function: Callable[[], T]) -> T:
        """Run a function that blocks until the others run it too, in a thread so that it can be watched."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def call() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        def has_ended(thread: threading.Thread) -> bool:
            thread.join(POLL_SECONDS)
            return not thread.is_alive()

        # An executor's thread would keep a process that has given up from ending.
        thread = threading.Thread(target=call, name="abreast connecting", daemon=True)
        thread.start()
        self.wait(has_ended, thread)
        return outcome.result()

    def fail(self, error: AbreastError) -> AbreastError:
        """Make every later call raise this error, unless there was an earlier one. Returns the first."""
        self.failure = self.failure or error
        return self.failure

    def lost(self, who: str) -> AbreastError:
        """Fail because a connection has broken. First wait a moment for the watchdogs to bring the cause."""
        deadline = time.monotonic() + _VERDICT_SECONDS
        while self.failure is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.fail(
            WorkerError(
                f"{who} ended, or its connection broke, while worker {self.rank} waited for it in "
                f"{self._latest.call} at {self.location().line}; its own output has the cause. If it simply "
                "finished, it made fewer calls than this one: for uneven data see `join()`"
            )
        )

    def report_data_error(self, error: BaseException) -> None:
        """Let workers that wait for this one know that its data raised, even if it lives on."""
        self._data_error = (self._latest.num_calls, "".join(traceback.format_exception_only(error)).strip())

    def close(self) -> None:
        """Make later calls raise. It only sets attributes, so a finalizer may call it."""
        self.closed = True
        self.fail(AbreastError("this run has been closed; make a new one"))

    def location(self) -> Location:
        return location_of(self.thread)

    def call_state(self) -> CallState:
        latest = self._latest
        failed_after, error = self._data_error
        # This is read last, so that it cannot belong to an earlier call.
        waiting = self.waiting_since is not None and self._latest.num_calls == latest.num_calls
        # One that has given up on others is not stalled itself, and its verdict may still be on its way.
        waiting |= isinstance(self.failure, StallError) and self.rank not in self.failure.stalled
        error = error if failed_after == latest.num_calls else ""
        return latest._replace(waiting=waiting, data_error=error, data_failed_after=failed_after)

    def hear(self, rank: int, status: Status) -> None:
        if status.beat != self._statuses[rank].beat:
            self._statuses[rank], self._heard_at[rank] = status, time.monotonic()

    def is_waiting(self, rank: int) -> bool:
        return self._state_of(rank).waiting and self._answers(rank)

    def examine(self) -> None:
        """On the watchdog's thread, once it has everyone's status, fail if a wait can never end."""
        everyone = [(self._state_of(rank), status.location) for rank, status in enumerate(self._statuses)]
        if (own := self._state_of(self.rank)).waiting:
            error = find_hopeless_wait(everyone) or find_foreign_wait(
                own, self.rank, self._statuses, self.name
            )
            if error is not None:
                self.verdict = self.fail(error)

    def _follow_laps(self) -> None:
        """While waiting for a message, serve the workers that have gone on without one, or else fail."""
        follow, furthest = self.follow, self.furthest
        if follow is not None and furthest.device_calls > self.lap_state.device_calls:
            place = f"worker {self.rank} is in {self._latest.call} at {self.location().line}"
            self.fail(MismatchError(f"{place}, while others have gone on to their step. {SAME_STEPS}"))
        elif follow is not None and furthest.laps > self.lap_state.laps:
            self.follow = None  # serving may wait too
            follow(furthest.laps)
            self.follow = follow

    def _judge_wait(self, waited: float, warned_at: float) -> float:
        """Fail or warn if a wait has lasted too long. Returns its length at its latest warning."""
        self.is_overdue = waited > self.timeout + _VERDICT_SECONDS
        if waited > self.timeout + self.defers * _DEFERRING_SECONDS:
            self.fail(self._describe_stall(waited, final=True))
        elif waited > max(2 * warned_at, min(60, self.timeout / 2), _MIN_TIMEOUT_SECONDS):
            if not self.defers:
                log.warning("abreast: %s", self._describe_stall(waited, final=False))
            return waited
        return warned_at

    def _state_of(self, rank: int) -> CallState:
        return self._statuses[rank].call_state.get(self.name, CallState())

    def _answers(self, rank: int) -> bool:
        return time.monotonic() - self._heard_at[rank] < min(_SILENT_SECONDS, self.timeout * 0.75)

    def _describe_stall(self, waited: float, final: bool) -> StallError:
        others = [rank for rank in range(len(self._statuses)) if rank != self.rank]
        stalled = [rank for rank in others if not self.is_waiting(rank)]
        named = (stalled or others)[:_MAX_NAMED]
        names = ", ".join(f"worker {rank}" for rank in named)
        own = f"worker {self.rank} is in {self._latest.call} at {self.location().line}"
        lines = [f"waited {waited:.0f} s for {names} ({own})"]
        for rank in named:
            call_state, location = self._state_of(rank), self._statuses[rank].location
            if not self._answers(rank) and self._latest.call.op is Op.START_UP:
                lines.append(f"worker {rank} has not come to start this run, or the link to it is down")
            elif not self._answers(rank):
                lines.append(f"worker {rank} does not answer: it is frozen, or the link to it is down")
            elif call_state.waiting:
                lines.append(
                    f"worker {rank} waits too, in {call_state.call} at {location.line}: check the link"
                )
            elif final:
                lines.append(f"worker {rank} is stalled at {location.line}:\n{location.stack.rstrip()}")
            else:
                lines.append(f"worker {rank} is stalled at {location.line}")
        if final:
            lines.append("If it only needs more time, raise Run(timeout=...) or use run.main_first().")
        return StallError("\n".join(lines), stalled)
