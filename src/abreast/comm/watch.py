"""Waiting that explains itself: who waits for whom, in which call, on which line."""

import concurrent.futures
import datetime
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

from abreast.comm.calls import Call, Op
from abreast.comm.status import CallState, Location, Status, different_calls, location_of
from abreast.errors import AbreastError, MismatchError, StallError, WorkerError

T = TypeVar("T")

POLL_SECONDS = 0.1
_VERDICT_SECONDS = 0.75  # three ticks of a watchdog
_MIN_TIMEOUT_SECONDS = 1.5  # time for one round of statuses
_SILENT_SECONDS = 15.0  # a worker that has not answered for this long is frozen or cut off
_MAX_NAMED = 8  # workers in one message

log = logging.getLogger("abreast")


class Watch:
    """The calls and waits of one group of workers. Every wait of a transport goes through `wait`.

    It has no thread and no connection. The process's `Watchdog` brings it the others' statuses.
    """

    def __init__(self, name: str, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        self.name = name  # the same on all of the group's workers
        self.global_ranks = global_ranks
        self.rank = rank
        self.timeout = max(timeout, _MIN_TIMEOUT_SECONDS)
        self.thread = threading.get_ident()
        self.failure: AbreastError | None = None
        self.closed = False
        self.wait_seconds = 0.0
        self.waiting_since: float | None = None
        self.patient = False  # worker 0 is doing something long: wait for as long as it lives
        self._latest = (0, Call(Op.START_UP), True)  # one tuple, so that the watchdog reads it whole
        self._data_error = (-1, "")  # the number of calls before it, and its text
        self._statuses = [Status()] * len(global_ranks)
        self._heard_at = [-math.inf] * len(global_ranks)

    @property
    def backend_timeout(self) -> datetime.timedelta:
        """For a device's collectives. It lies after ours, whose message is the more useful."""
        return datetime.timedelta(seconds=min(self.timeout + 60, 10**6))

    def enter(self, call: Call, counted: bool = True) -> None:
        """Note the start of a call. Those that all workers make are counted, and must line up."""
        self.check()
        self._latest = (self._latest[0] + counted, call, counted)

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def wait(self, poll: Callable[[T], bool], argument: T) -> None:
        """Call `poll`, which blocks for `POLL_SECONDS` at most, until it returns true."""
        self.waiting_since = start = time.monotonic()
        warn_after = max(min(60, self.timeout / 2), _MIN_TIMEOUT_SECONDS)
        try:
            while not poll(argument):
                self.check()
                since = max(start, self._heard_at[0]) if self.patient else start
                waited = time.monotonic() - since
                if waited > self.timeout:
                    raise self.fail(self._describe_stall(waited, final=True))
                if waited > warn_after:
                    warn_after = 2 * waited
                    if self.rank <= min(self._waiting_ranks(), default=self.rank):  # one speaks for all
                        log.warning("abreast: %s", self._describe_stall(waited, final=False))
        finally:
            self.waiting_since = None
            self.wait_seconds += time.monotonic() - start

    def wait_for_call(self, function: Callable[[], T]) -> T:
        """For a call that blocks until the others make it too, and that cannot be polled."""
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
        """The workers are out of step for good: every later call raises this too."""
        self.failure = self.failure or error
        return self.failure

    def lost(self, who: str) -> AbreastError:
        """A worker that has closed its run after an error may yet send the cause through the watchdogs."""
        deadline = time.monotonic() + _VERDICT_SECONDS
        while self.failure is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.fail(
            WorkerError(
                f"{who} ended, or its connection broke, while worker {self.rank} waited for it in "
                f"{self._latest[1]} at {self.location().line}; its own output has the cause. If it simply "
                "finished, it made fewer calls than this one: for uneven data see `join()`"
            )
        )

    def report_data_error(self, error: BaseException) -> None:
        """Let workers that wait for this one know that its data raised, even if it lives on."""
        self._data_error = (self._latest[0], "".join(traceback.format_exception_only(error)).strip())

    def close(self) -> None:
        """It only sets attributes, so a finalizer may call it."""
        self.closed = True
        self.fail(AbreastError("this run has been closed; make a new one"))

    def location(self) -> Location:
        return location_of(self.thread)

    def call_state(self) -> CallState:
        num_calls, call, counted = self._latest
        failed_after, error = self._data_error
        # This is read last, so that it cannot belong to an earlier call.
        waiting = self.waiting_since is not None and self._latest[0] == num_calls
        return CallState(num_calls, call, counted, waiting, error if failed_after == num_calls else "")

    def examine(self, statuses: list[Status]) -> None:
        """On the watchdog's thread: take in everyone's status, and fail if waiting is hopeless."""
        for rank, status in enumerate(statuses):
            if status.beat != self._statuses[rank].beat:
                self._statuses[rank], self._heard_at[rank] = status, time.monotonic()
        everyone = [self._state_of(rank) for rank in range(len(statuses))]
        own = everyone[self.rank]
        if not own.waiting:
            return
        if mismatch := self._find_mismatch(everyone, own.num_calls):
            self.fail(mismatch)
        for rank, other in enumerate(everyone):
            # If this worker's data raised at the same point, both are carrying on by choice.
            both_raised = self._data_error[0] == other.num_calls
            if other.data_error and other.num_calls <= own.num_calls and not both_raised:
                self.fail(WorkerError(f"the data of worker {rank} raised {other.data_error}"))

    def _find_mismatch(self, everyone: list[CallState], num_calls: int) -> MismatchError | None:
        level = {
            rank: (other, self._statuses[rank].location)
            for rank, other in enumerate(everyone)
            if other.waiting and other.num_calls == num_calls
        }
        calls = {other.call for other, _ in level.values() if other.counted and not other.call.is_joined}
        return different_calls(level) if len(calls) > 1 else None

    def _state_of(self, rank: int) -> CallState:
        return self._statuses[rank].call_state.get(self.name, CallState())

    def _answers(self, rank: int) -> bool:
        return time.monotonic() - self._heard_at[rank] < min(_SILENT_SECONDS, self.timeout * 0.75)

    def _waiting_ranks(self) -> list[int]:
        ranks = range(len(self._statuses))
        return [rank for rank in ranks if self._state_of(rank).waiting and self._answers(rank)]

    def _describe_stall(self, waited: float, final: bool) -> StallError:
        waiting = self._waiting_ranks()
        others = [rank for rank in range(len(self._statuses)) if rank != self.rank]
        stalled = [rank for rank in others if rank not in waiting]
        named = (stalled or others)[:_MAX_NAMED]
        names = ", ".join(f"worker {rank}" for rank in named)
        own = f"worker {self.rank} is in {self._latest[1]} at {self.location().line}"
        lines = [f"waited {waited:.0f} s for {names} ({own})"]
        for rank in named:
            call_state, location = self._state_of(rank), self._statuses[rank].location
            if not self._answers(rank) and self._latest[1].op is Op.START_UP:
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
