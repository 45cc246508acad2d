"""The figures that each log gets: speed, memory, and where the time goes.

`run.log` is no collective, and a step must send nothing more. So each worker now and then leaves its running
totals in the job's store, and worker 0 reads them when it logs. All times are the hosts'.
"""

import logging
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from abreast._util.nested import tensors_in
from abreast._util.progress import Progress
from abreast.comm.pickling import decode, encode
from abreast.comm.topology import Topology
from abreast.data.batch_info import BatchInfo
from abreast.data.turn import count_tokens
from abreast.loss.weights import Weighing
from abreast.step.observers import Observer

PREFIX = "run/"
_FIRST_UPDATES = 16  # after each of which the totals are left
_SECONDS, _SECONDS_PER_WORKER = 0.25, 0.004  # from one time to the next: the longer of the two

log = logging.getLogger("abreast")


class Totals(NamedTuple):
    """What one worker has counted since it began to train."""

    updates: int = 0
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    wait_seconds: float = 0.0
    peak_bytes: int = 0

    def since(self, earlier: "Totals") -> "Totals":
        differences = [now - then for now, then in zip(self[:-1], earlier, strict=False)]
        return Totals(*differences, self.peak_bytes)  # type: ignore[call-arg, arg-type]


class Throughput(Observer):
    """Counts the samples and tokens that this worker trains on, and works out the figures."""

    def __init__(self, topology: Topology, progress: Progress, data_seconds: Callable[[], float]) -> None:
        self.other_data_seconds = 0.0  # of a library that loads the batches itself
        self.counts_batches = True  # unless such a library calls `add`
        self._topology, self._workers = topology, topology.workers
        self._progress = progress
        self._data_seconds = data_seconds
        self._updates = self._samples = self._tokens = 0
        self._start: Totals | None = None  # the clocks, when training began
        self._inputs: object = None  # of the first forward with a graph since the last backward pass
        self._counted: object = None  # the name of the latest batch
        self._latest_update = -1
        self._left_at = self._read_at = 0.0
        self._earlier: dict[int, Totals] = {}  # by rank, as of the latest figures
        self._intervals: dict[int, Totals] = {}  # each worker's latest

    def add(self, samples: int, tokens: int) -> None:
        """Count a batch that is being trained on. Of workers that have the same one, only the first does."""
        self._start = self._start or self._read_clocks()
        if self._topology.speaks_for_share:
            self._samples, self._tokens = self._samples + samples, self._tokens + tokens

    def on_forward(self, inputs: object) -> None:
        if torch.is_grad_enabled():
            self._start = self._start or self._read_clocks()
            self._inputs = self._inputs or (inputs if self.counts_batches else None)

    def on_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        inputs, self._inputs = self._inputs, None
        if not self.counts_batches or (info is not None and (info.name == self._counted or info.is_filler)):
            return
        if info is None:
            self.add(next((len(own) for own in tensors_in(inputs) if own.ndim), 0), count_tokens(inputs))
        else:
            self.add(info.num_real, info.tokens or count_tokens(inputs))
            self._counted = info.name

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._latest_update = self._progress.updates

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._progress.updates == self._latest_update:
            return
        self._updates += 1
        if self._workers.rank and self._is_due(self._left_at):
            self._left_at, store = time.monotonic(), self._workers.store
            try:
                store.client.set(f"{store.name}/totals/{store.rank}", encode(tuple(self._totals())))
            except dist.DistError as error:
                log.debug("the job's store is gone, as the next collective will find: %s", error)

    def figures(self) -> dict[str, float]:
        """Return the figures since the last call, on worker 0. There are none if no update lies between."""
        if (
            self._workers.rank
            or self._start is None
            or self._updates == self._earlier.get(0, Totals()).updates
        ):
            return {}
        for rank, totals in {0: self._totals(), **self._read_others()}.items():
            if totals.updates > (earlier := self._earlier.get(rank, Totals())).updates:
                self._intervals[rank], self._earlier[rank] = totals.since(earlier), totals
        everyone, own = self._intervals.values(), self._intervals[0]
        speakers = sum(1 for other in everyone if other.samples)
        unheard = self._topology.data_size / max(speakers, 1) if len(everyone) < self._workers.size else 1
        updates_per_second = own.updates / own.seconds * unheard
        data = sum(other.data_seconds / other.seconds for other in everyone) / len(everyone)
        waits = {rank: other.wait_seconds / other.seconds for rank, other in self._intervals.items()}
        wait = sum(waits.values()) / len(waits)
        figures = {
            "samples_per_second": sum(other.samples / other.updates for other in everyone)
            * updates_per_second,
            "tokens_per_second": sum(other.tokens / other.updates for other in everyone) * updates_per_second,
            "peak_memory_bytes": max(other.peak_bytes for other in everyone),
            "data_share": data,
            "compute_share": 1 - data - wait,
            "wait_share": wait,
            "slowest_worker": min(waits, key=waits.__getitem__),
        }
        if not figures["tokens_per_second"]:
            del figures["tokens_per_second"]
        return {PREFIX + name: value for name, value in figures.items()}

    def _is_due(self, last_time: float) -> bool:
        interval = max(_SECONDS, _SECONDS_PER_WORKER * self._workers.size)
        return self._updates <= _FIRST_UPDATES or time.monotonic() - last_time > interval

    def _read_others(self) -> dict[int, Totals]:
        store = self._workers.store
        if store.client is None or not self._is_due(self._read_at):
            return {}
        self._read_at, keys = (
            time.monotonic(),
            {rank: f"{store.name}/totals/{rank}" for rank in range(1, store.size)},
        )
        try:
            if not store.client.check(list(keys.values())):
                return {}
            values = store.client.multi_get(list(keys.values()))
        except dist.DistError as error:
            log.debug("the job's store is gone, as the next collective will find: %s", error)
            return {}
        return {rank: Totals(*decode(value)) for rank, value in zip(keys, values, strict=True)}

    def _totals(self) -> Totals:
        times = self._read_clocks().since(self._start or Totals())
        peak = _peak_bytes(self._workers.device)
        return times._replace(
            updates=self._updates, samples=self._samples, tokens=self._tokens, peak_bytes=peak
        )

    def _read_clocks(self) -> Totals:
        data = self._data_seconds() + self.other_data_seconds
        return Totals(0, 0, 0, time.perf_counter(), data, self._workers.watch.wait_seconds)


def _peak_bytes(device: torch.device) -> int:
    """Return the most that tensors have taken on a device that counts them, or else that of the process."""
    if hasattr(module := torch.get_device_module(device), "max_memory_allocated"):
        return int(module.max_memory_allocated(device))
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
