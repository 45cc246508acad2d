"""The thread that waits for a failure, and then has the last record saved.

It is a thread because the loop may be stuck: in a collective of torch's, or on a device that waits for ever.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import torch

from abreast._util import exits
from abreast.checkpoint.rescue import election
from abreast.checkpoint.rescue.records import Record, Recorded, Records
from abreast.checkpoint.storage import AnyPath
from abreast.comm import WorkerGroup
from abreast.comm.signals import stop_request
from abreast.comm.stages import Stages
from abreast.errors import MismatchError, WorkerError, say
from abreast.launcher import running_saves

_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 1.0  # for the members of a team to finish a step that all of them can
_PATIENCE_SECONDS = 10.0  # for the loop to end an update
_HEAD_START_SECONDS = 2.0  # of the others, before a worker whose own update was cut short

_NOT_REPEATED = (
    ". The failure came behind that update's step, and what the loop does there only now and then, such as "
    "an evaluation, is not made up for"
)


class Rescuable(Recorded, Protocol):
    """What `save_on_failure` saves."""

    def count_team(self) -> int:
        """Return how many neighbouring workers hold the whole state. Raise if no worker can be spared."""

    def write(self, record: Record, root: AnyPath, peers: Stages) -> AnyPath | None:
        """Save a record with the rest of the team, and return its path, or None if it had been saved."""


class Guard:
    """Saves in `root` when the job fails, or when a signal would end this process."""

    def __init__(self, workers: WorkerGroup, contents: Rescuable, records: Records, root: AnyPath) -> None:
        self.root = root
        self._workers, self._contents, self._records = workers, contents, records
        self._team_size = contents.count_team()
        self._signal: int | None = None
        self._is_leaving = self._is_needed = False
        self._not_before = 0.0
        self._woken, self._done = threading.Event(), threading.Event()
        threading.Thread(target=self._run, name="abreast guard", daemon=True).start()
        stop_request.delay_death_for(self._done, on_signal=self._hear_signal)
        exits.call_at_end(self._end_with_script)

    def check_again(self) -> None:
        """Count the team anew, since the script has prepared more."""
        self._team_size = self._contents.count_team()

    def finish(self, error: BaseException | None) -> None:
        """End the guard, on the loop's thread. After this error or another worker's, wait for the save."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if self._workers.failure is None and isinstance(error, MismatchError):  # the workers' states differ
            error = None
        if error is not None and not self._done.is_set():
            if self._records.record_unfinished() and self._workers.size > 1:
                self._not_before = time.monotonic() + _HEAD_START_SECONDS
            self._is_needed = True
            if self._workers.size > 1:
                self._fail(f"worker {self._workers.rank} has raised {type(error).__name__}")
        self._is_leaving = True
        self._woken.set()
        self._done.wait()
        stop_request.stop_delaying_for(self._done)
        exits.cancel(self._end_with_script)

    def _end_with_script(self) -> None:
        self.finish(getattr(sys, "last_value", None))

    def _hear_signal(self, number: int) -> None:
        self._signal = number

    def _has_failed(self) -> bool:
        has_failed = self._workers.failure is not None or running_saves.has_a_worker_failed()
        return has_failed or self._is_needed or self._signal is not None

    def _fail(self, reason: str) -> None:
        """End the run on all workers, so that each stands still and offers its record."""
        watch = self._workers.watch
        if watch.failure is None:
            watch.verdict = watch.fail(WorkerError(f"{reason}; its own output has the cause"))

    def _run(self) -> None:
        try:
            while not (self._has_failed() or self._is_leaving):
                self._woken.wait(_POLL_SECONDS)
            if self._has_failed():
                with running_saves.announced():
                    self._save()
        except Exception as error:  # nobody is left to raise it to
            say(f"worker {self._workers.rank} could not save the last update: {error}")
        finally:
            self._done.set()
            if self._signal is not None and not self._is_leaving:
                os.kill(os.getpid(), self._signal)

    def _save(self) -> None:
        time.sleep(_SETTLE_SECONDS if self._team_size > 1 else 0)
        if not self._is_needed:  # or else the loop is waiting already
            self._fail("a worker has been lost, or has been told to end")
        if (record := self._await_record()) is None:
            return
        time.sleep(max(self._not_before - time.monotonic(), 0))

        def write(peers: Stages) -> None:
            with _beside_the_loop(self._workers.device, record):
                path = self._contents.write(record, self.root, peers)
            if path is not None and self._workers.rank % self._team_size == 0:
                caveat = _NOT_REPEATED if record.is_early else ""
                say(f"worker {self._workers.rank} has saved update {record.step} as {path}{caveat}")

        election.write_if_chosen(self._workers, self._team_size, record.step, write)

    def _await_record(self) -> Record | None:
        """Take the record, once the loop has one. There is none before the first update."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            is_last_look = self._is_leaving or time.monotonic() > deadline
            is_inside_update = self._records.is_inside_update
            if (record := self._records.take()) is not None or not is_inside_update:
                return record
            if is_last_look:
                say(f"worker {self._workers.rank} was in the middle of an update, and has none to save")
                return None
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _beside_the_loop(device: torch.device, record: Record) -> Iterator[None]:
    """Read a record on a stream of its own, since the loop's may wait for ever for a collective."""
    if record.is_made is None:
        yield
        return
    with torch.accelerator.device_index(device.index), torch.Stream(device) as stream:
        stream.wait_event(record.is_made)
        yield
