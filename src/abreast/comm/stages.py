"""Long tasks, such as a save, that several workers go through in stages."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from abreast.comm.calls import Call, Op
from abreast.comm.group import WorkerGroup
from abreast.comm.live_store import LiveStore
from abreast.comm.pickling import decode, encode, portable
from abreast.errors import WorkerError

T = TypeVar("T")

_PARTING_SECONDS = 3.0

log = logging.getLogger("abreast")


class Stages(Protocol):
    """Lets workers go through a task together, one stage at a time. The first of them leads."""

    def stage(self, name: str, action: Callable[[], T]) -> list[T]:
        """Run every worker's `action`, and raise an error of one on all.

        The leader gets all results in order, and the others at least the leader's.
        """


class GroupStages:
    """Stages for the loop's thread, in which workers meet through the group's own calls."""

    def __init__(self, group: WorkerGroup, op: Op) -> None:
        self._group = group
        self._op = op

    def stage(self, name: str, action: Callable[[], T]) -> list[T]:
        with self._group.fail_together(Call(self._op, name), patient=True):
            own = action()
        return list(self._group.all_gather_object(Call(self._op, f"after {name}"), own).values())


class StoreStages:
    """Stages for any thread, in which the workers of these `ranks` meet through the job's store.

    They all make it with a `topic` that they agree on and use only once. Each stage ends at the leader, which
    hears from all and then tells all.
    """

    def __init__(self, group: WorkerGroup, topic: str, ranks: Sequence[int]) -> None:
        self._rank, self._ranks = group.rank, ranks
        self._store = LiveStore(group, topic) if len(ranks) > 1 else None
        self._names: list[str] = []

    def stage(self, name: str, action: Callable[[], T]) -> list[T]:
        if (store := self._store) is None:
            return [action()]
        own: T | Exception
        try:
            own = action()
        except Exception as error:
            own = error
        self._names.append(name)
        with store.noticing_loss():
            results, failure = (self._lead if self._rank == self._ranks[0] else self._follow)(
                store, name, own
            )
        if isinstance(own, Exception):
            raise own
        if failure is not None:
            raise failure
        return results

    def close(self) -> None:
        """Stop the heartbeat. The leader may host the store, and so waits for the others to close."""
        if self._store is None:
            return
        self._store.close()
        keys, deadline = self._store.keys, time.monotonic() + _PARTING_SECONDS
        try:
            keys.add("ended", 1)
            while self._rank == self._ranks[0] and time.monotonic() < deadline:
                if keys.add("ended", 0) == len(self._ranks):
                    used = [f"{name}/{rank}" for name in (*self._names, "beat") for rank in self._ranks]
                    for key in (*used, "ended"):
                        keys.delete_key(key)
                    return
                time.sleep(0.005)
        except dist.DistError as error:
            log.debug("the job's store is gone, and no worker needs it any more: %s", error)

    def _lead(self, store: LiveStore, name: str, own: Any) -> tuple[list[Any], Exception | None]:
        try:
            results = [own, *(decode(store.read(rank, f"{name}/{rank}")) for rank in self._ranks[1:])]
        except WorkerError as lost:
            store.keys.set(f"{name}/{self._rank}", encode((None, lost)))
            raise
        failure = None
        for rank, result in zip(self._ranks, results, strict=True):
            if failure is None and isinstance(result, Exception):
                failure = portable(result)
                failure.add_note(f"(raised on worker {rank})")
        store.keys.set(f"{name}/{self._rank}", encode((None if failure else own, failure)))
        return results, failure

    def _follow(self, store: LiveStore, name: str, own: object) -> tuple[list[Any], Exception | None]:
        store.keys.set(f"{name}/{self._rank}", encode(portable(own) if isinstance(own, Exception) else own))
        leaders, failure = decode(store.read(self._ranks[0], f"{name}/{self._ranks[0]}"))
        if isinstance(failure, WorkerError):
            raise failure
        return [leaders], failure
