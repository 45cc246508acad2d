"""Waiting that explains itself: who waits for whom, in which call, on which line.

Every wait of a transport goes through `Watchdog.wait`. While waits are short, a thread only looks
at one counter in the group's store, four times a second. A worker that has waited longer raises
that counter, every worker's thread answers with its status, and the waiting worker reads them.
"""

import datetime
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from abreast.errors import AbreastError, MismatchError, StallError, WorkerError

POLL_SECONDS = 0.1
_TICK_SECONDS = 0.25
_MIN_TIMEOUT_SECONDS = 1.5  # time for one round of statuses
_SILENT_SECONDS = 15.0  # a worker that has not answered for this long is frozen or cut off
_GRACE_SECONDS = 30.0  # a stalled worker that nobody has ended by then ends itself
_GAVE_UP = 1 << 40  # added to the counter by a worker whose time is up
_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
_PLUMBING = ("contextlib.py", "runpy.py", "runpy>", os.path.join("tqdm", "std.py"))

RESTING, LEAVING = "join (out of data)", "the end of join"  # calls that go with any other

log = logging.getLogger("abreast")


@dataclass
class Status:
    beat: int = 0
    num_calls: int = 0
    call: str = ""
    counted: bool = True
    line: str = ""
    waiting: bool = False
    stack: str = ""
    error: str = ""  # what its data set raised since its last call


class Watchdog:
    def __init__(self, rank: int, size: int, timeout: float, store: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.timeout = max(timeout, _MIN_TIMEOUT_SECONDS)
        self.failure: AbreastError | None = None
        self.wait_seconds = 0.0
        self.patient = False  # worker 0 is doing something long: wait for as long as it lives
        self._call = (0, "start-up", True)
        self._error = (-1, "")
        self._waiting_since: float | None = None
        self._caller = threading.get_ident()
        self._statuses = [Status() for _ in range(size)]
        self._heard_at = [float("-inf")] * size
        self._closed = threading.Event()
        self._thread = None
        if store is not None:
            store.set(f"status/{rank}", "{}")
            self._thread = threading.Thread(target=self._watch, args=(store,), name="abreast", daemon=True)
            self._thread.start()

    @property
    def backend_timeout(self) -> datetime.timedelta:
        """For a device's collectives. It lies after ours, whose message is the more useful."""
        return datetime.timedelta(seconds=min(self.timeout + 60, 10**6))

    def enter(self, call: str, counted: bool = True) -> None:
        """Note the start of a call. Those that all workers make are counted, and must line up."""
        self.check()
        self._call = (self._call[0] + counted, call, counted)

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def wait(self, poll: Callable[[Any], bool], argument: Any) -> None:
        """Call `poll`, which blocks for `POLL_SECONDS` at most, until it returns true."""
        self._waiting_since = start = time.monotonic()
        warn_after = min(60, self.timeout / 2)
        try:
            while not poll(argument):
                self.check()
                now = time.monotonic()
                waited = now - (max(start, self._heard_at[0]) if self.patient else start)
                if waited > self.timeout:
                    raise self.fail(self._stall(waited, final=True))
                if waited > max(warn_after, _MIN_TIMEOUT_SECONDS):
                    warn_after = 2 * waited
                    if self.rank <= min(self._waiters(), default=self.rank):
                        log.warning("abreast: %s", self._stall(waited, final=False))
        finally:
            self._waiting_since = None
            self.wait_seconds += time.monotonic() - start

    def fail(self, error: AbreastError) -> AbreastError:
        """The workers are out of step for good: every later call raises this too."""
        self.failure = self.failure or error
        return self.failure

    def lost(self, who: str) -> AbreastError:
        status = self.status()
        return self.fail(
            WorkerError(
                f"{who} ended, or its connection broke, while worker {self.rank} waited for it in "
                f"{status.call} at {status.line}; its own output has the cause. If it simply finished, "
                "it made fewer calls than this one: for uneven data see `join()`"
            )
        )

    def report(self, error: BaseException) -> None:
        """Let workers that wait for this one know that its data raised, even if it lives on."""
        self._error = (self._call[0], "".join(traceback.format_exception_only(error)).strip())

    def status(self) -> Status:
        # `waiting` is read last, so that it cannot belong to an earlier call.
        (num_calls, call, counted), (failed_after, error) = self._call, self._error
        frame = sys._current_frames().get(self._caller)
        frames = traceback.extract_stack(frame) if frame else []
        own = [f for f in frames if not (f.filename.startswith(_LIBRARIES) or f.filename.endswith(_PLUMBING))]
        return Status(
            beat=time.monotonic_ns(),
            num_calls=num_calls,
            call=call,
            counted=counted,
            line=f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown line",
            stack="".join(traceback.format_list(frames[frames.index(own[0]) :][-30:] if own else frames)),
            error=error if failed_after == num_calls else "",
            waiting=self._waiting_since is not None and self._call[0] == num_calls,
        )

    def close(self) -> None:
        self._closed.set()
        self.fail(AbreastError("this run has been closed; make a new one"))
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1)  # longer only if the store is out of reach

    def _watch(self, store: Any) -> None:
        answered, asked_at, keys = 0, 0.0, [f"status/{rank}" for rank in range(self.size)]
        announced = False
        try:
            while not self._closed.wait(_TICK_SECONDS):
                if isinstance(self.failure, StallError) and not announced:
                    announced = True
                    store.set("verdict", json.dumps([str(self.failure), self.failure.stalled]))
                    store.add("asked", _GAVE_UP)
                now, since = time.monotonic(), self._waiting_since
                waited = 0 if since is None else now - since
                ask = waited > _TICK_SECONDS and now - asked_at > min(waited / 8, self.timeout / 8, 5)
                asked = store.add("asked", int(ask))
                # After a mismatch the last status stays, so that the others find it too.
                if asked != answered and not isinstance(self.failure, MismatchError):
                    answered = asked
                    store.set(keys[self.rank], json.dumps(asdict(self.status())))
                if ask and store.check(keys):
                    asked_at = now
                    self._read([Status(**json.loads(text)) for text in store.multi_get(keys)])
                if asked >= _GAVE_UP and self.failure is None:
                    self._obey(StallError(*json.loads(store.get("verdict"))))
        except RuntimeError as error:
            # The store's host has ended. Waits still time out, though with less to say.
            log.debug("the watchdog lost its store: %s", error)

    def _read(self, statuses: list[Status]) -> None:
        for rank, status in enumerate(statuses):
            if status.beat != self._statuses[rank].beat:
                self._statuses[rank], self._heard_at[rank] = status, time.monotonic()
        own = statuses[self.rank]
        if not own.waiting:
            return
        level = {r: s for r, s in enumerate(statuses) if s.waiting and s.num_calls == own.num_calls}
        if len({status.call for status in level.values() if status.counted} - {RESTING, LEAVING}) > 1:
            self.fail(different_calls(level))
        for rank, status in enumerate(statuses):
            # If this worker's data raised at the same point, both are carrying on by choice.
            if status.error and self._error[0] != status.num_calls <= own.num_calls:
                self.fail(WorkerError(f"the data of worker {rank} raised {status.error}"))

    def _obey(self, verdict: StallError) -> None:
        self.fail(verdict)
        if self.rank in verdict.stalled and not self._closed.wait(_GRACE_SECONDS):
            print(f"abreast: {verdict}", file=sys.stderr, flush=True)
            os._exit(1)

    def _answers(self, rank: int) -> bool:
        return time.monotonic() - self._heard_at[rank] < min(_SILENT_SECONDS, self.timeout * 0.75)

    def _waiters(self) -> list[int]:
        return [r for r, status in enumerate(self._statuses) if status.waiting and self._answers(r)]

    def _stall(self, waited: float, final: bool) -> StallError:
        own, waiters = self.status(), self._waiters()
        others = [rank for rank in range(self.size) if rank != self.rank]
        stalled = [rank for rank in others if rank not in waiters]
        names = ", ".join(f"worker {rank}" for rank in (stalled or others)[:8])
        lines = [f"waited {waited:.0f} s for {names} (worker {self.rank} is in {own.call} at {own.line})"]
        for rank in (stalled or others)[:8]:
            status = self._statuses[rank]
            if not self._answers(rank):
                lines.append(f"worker {rank} does not answer: it is frozen, or the link to it is down")
            elif status.waiting:
                lines.append(f"worker {rank} waits too, in {status.call} at {status.line}: check the link")
            else:
                lines.append(f"worker {rank} is stalled at {status.line}" + f":\n{status.stack}" * final)
        if final:
            lines.append("If it only needs more time, raise Run(timeout=...) or use run.main_first().")
        return StallError("\n".join(line.rstrip() for line in lines), stalled)


def different_calls(statuses: dict[int, Status]) -> MismatchError:
    first: dict[tuple[str, str], int] = {}
    for rank, status in statuses.items():
        first.setdefault((status.call, status.line), rank)
    places = "; ".join(f"worker {rank} is in {call} at {line}" for (call, line), rank in first.items())
    places += "".join(f"; the data of worker {r} raised {s.error}" for r, s in statuses.items() if s.error)
    return MismatchError(
        f"the workers are in different calls: {places}. Every worker must make the same calls in the "
        "same order; for uneven data see `join()`"
    )
