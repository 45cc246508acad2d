"""Choosing, among the workers that are left, those that write the checkpoint.

A *team* is a run of neighbouring workers that together hold the whole state; without sharding, each is one.
The first team whose members all have a record of the same update is chosen.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from abreast.comm import WorkerGroup
from abreast.comm.live_store import LiveStore
from abreast.comm.stages import Stages, StoreStages
from abreast.errors import CheckpointError, WorkerError

T = TypeVar("T")

_ATTEMPTS = 3
_ANSWER_SECONDS = 5.0  # for the store, whose machine may be the one that was lost
_TEAM_SECONDS = 15.0  # for the other members to come
_SAVED, _FAILED = b"saved", b"failed"


def write_if_chosen(workers: WorkerGroup, team_size: int, step: int, write: Callable[[Stages], None]) -> None:
    """Call `write` if this worker's team is chosen. Otherwise wait for that one, and stand in if it fails.

    The others wait because their launchers would end without them, and one of those hosts the store.
    """
    topic, first = f"rescue/{workers.watch.name}", workers.rank - workers.rank % team_size
    team = range(first, first + team_size)
    store = _in_time(lambda: LiveStore(workers, topic)) if workers.size > 1 else None
    if store is None:
        _write_without_store(workers, team, write)
        return
    with contextlib.closing(store):
        for attempt in range(_ATTEMPTS):
            try:
                leader, chosen_step = _choose(store, attempt, team, step)
                if (leader, chosen_step) != (first, step):
                    if store.read(leader, f"{attempt}/outcome") == _SAVED:
                        return
                    continue
            except WorkerError:  # the chosen team has been lost too
                continue
            except dist.DistError:
                _write_without_store(workers, team, write)
                return
            outcome = _FAILED
            try:
                with contextlib.closing(StoreStages(workers, f"{topic}/{attempt}", team)) as peers:
                    write(peers)
                outcome = _SAVED
            finally:
                with contextlib.suppress(dist.DistError):  # then nobody waits for the outcome
                    store.keys.set(f"{attempt}/outcome", outcome)
            return
    raise CheckpointError(f"{_ATTEMPTS} other workers have tried to, and failed")


def _choose(store: LiveStore, attempt: int, team: range, step: int) -> tuple[int, int]:
    """Offer this worker's team, and return the first worker and the step of the one that is chosen."""
    keys, offer, deadline = store.keys, f"{team[0]} {step}", time.monotonic() + _TEAM_SECONDS
    if keys.add(f"{attempt}/ready/{offer}", 1) == len(team):
        keys.compare_set(f"{attempt}/chosen", "", offer)
    while not keys.check([f"{attempt}/chosen"]):
        if time.monotonic() > deadline:
            raise CheckpointError("no group of workers that holds all parts is left at one update")
        time.sleep(0.05)
    leader, chosen_step = map(int, keys.get(f"{attempt}/chosen").split())
    return leader, chosen_step


def _write_without_store(workers: WorkerGroup, team: range, write: Callable[[Stages], None]) -> None:
    """Have the last worker write, which is the furthest from the machine that has hosted the store."""
    if len(team) > 1:
        raise CheckpointError("the job's store is lost, through which the holders of the parts would meet")
    if workers.rank == workers.size - 1:
        write(StoreStages(workers, "", team))


def _in_time(connect: Callable[[], T]) -> T | None:
    """Return a new connection, or None if the store refuses it or does not answer."""
    connection: concurrent.futures.Future[T | None] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            connection.set_result(connect())
        except (dist.DistError, ValueError):  # the latter if the script has destroyed its process group
            connection.set_result(None)

    threading.Thread(target=attempt, name="abreast connecting", daemon=True).start()
    concurrent.futures.wait([connection], _ANSWER_SECONDS)
    return connection.result() if connection.done() else None
