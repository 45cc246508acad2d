"""Collectives that one worker needs, and that the others may not be expecting.

Note [Ask and serve]: workers may call different blocks, or a model different numbers of times. So a worker
that needs a collective first asks for it, in a control message. All workers then carry out the most urgent
request together, also those that are waiting in some other call, and everybody else asks or waits again.
Without that, one worker's block would be gathered into another's.
"""

import enum
from collections.abc import Mapping
from typing import Any, Protocol

from abreast.comm import WorkerGroup


class Stage(enum.IntEnum):
    """Earlier ones are more urgent, so that a worker which lags catches up and shares the next collective."""

    INPUTS = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    GRADIENTS = enum.auto()
    END_OF_BACKWARD = enum.auto()


class Service(Protocol):
    def serve(self, asked: Mapping[int, Any]) -> None:
        """Every worker calls it. `asked` has the details of those who have asked, by rank."""


class Requests:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._services: list[Service] = []

    def add(self, service: Service) -> int:
        """Returns the number by which to ask for it. All workers add the same ones, in the same order."""
        self._workers.serve_with(self)
        self._services.append(service)
        return len(self._services) - 1

    def ask(self, service: int, stage: Stage, place: int = 0, details: object = None) -> None:
        """Returns once it has been served. Within a stage, lower places come first."""
        self._workers.request(((int(stage), place, service), details))

    def serve(self, requests: Mapping[int, Any]) -> bool:
        first = min(key for key, _ in requests.values())
        asked = {rank: details for rank, (key, details) in requests.items() if key == first}
        self._services[first[-1]].serve(asked)
        return self._workers.rank in asked
