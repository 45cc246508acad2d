"""Waiting for other workers through the job's store, which needs no collective and works on any thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from abreast import _torch
from abreast.comm.group import WorkerGroup
from abreast.errors import WorkerError

_BEAT_SECONDS = 0.5
_SILENT_SECONDS = 30.0  # a loop may keep Python's other threads from running for a long time
_SILENT_SECONDS_AFTER_FAILURE = 3.0

log = logging.getLogger("abreast")


class LiveStore:
    """A connection to the keys of one topic, which shows this worker's heartbeat until it is closed.

    A wait lasts as long as the other worker's heart beats, so a slow disk is no failure and a kill is.
    """

    def __init__(self, group: WorkerGroup, topic: str) -> None:
        self.keys = _torch.connect_to_store(f"abreast/{topic}")
        self.keys.add(f"beat/{group.rank}", 1)
        self._group = group
        self._lost: WorkerError | None = None
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="abreast heartbeat", daemon=True)
        self._heart.start()

    def wait_for(self, rank: int, has_happened: Callable[[], bool]) -> None:
        """Wait for something that the worker of this rank does."""
        start = time.monotonic()
        beat, heard_at = None, start
        while not has_happened():
            now = time.monotonic()
            if (latest := self.keys.add(f"beat/{rank}", 0)) != beat:
                beat, heard_at = latest, now
            has_failed = self._group.failure is not None
            if now - heard_at > (_SILENT_SECONDS_AFTER_FAILURE if has_failed else _SILENT_SECONDS):
                raise WorkerError(f"worker {rank} has ended, or has not answered for {now - heard_at:.0f} s")
            time.sleep(min(0.0005 + (now - start) / 20, _BEAT_SECONDS))

    def read(self, rank: int, key: str) -> bytes:
        """Wait until the worker of this rank has set a key, and return its value."""
        self.wait_for(rank, lambda: self.keys.check([key]))
        return self.keys.get(key)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def noticing_loss(self) -> Iterator[None]:
        """Remember that a worker or the store is lost, so that later blocks do not wait for it again."""
        if self._lost is not None:
            raise self._lost
        try:
            yield
        except WorkerError as error:
            self._lost = error
            raise
        except dist.DistError as error:
            self._lost = WorkerError(f"the process that hosts the job's store has ended ({error})")
            raise self._lost from error

    def close(self) -> None:
        self._ended.set()
        self._heart.join()

    def _beat(self) -> None:
        key = f"beat/{self._group.rank}"
        try:
            while not self._ended.wait(_BEAT_SECONDS):
                self.keys.add(key, 1)
            self.keys.delete_key(key)
        except dist.DistError as error:
            log.debug("the heartbeat has lost its store, as the next wait will: %s", error)
