"""Following the loops over chunks, in which nothing may depend on the worker that has a chunk.

Note [A chunk's draws]: the global generators are seeded anew for the turn, for each chunk, and for what
follows the loop over the chunks. No seed has a rank in it, so outside chunks all workers draw alike.
"""

import math
from collections.abc import Iterable

from abreast.comm.topology import Topology
from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.turn import Turn
from abreast.errors import warn
from abreast.layers.chunk_buffers import ChunkBuffers
from abreast.layers.model_layers import ModelLayers
from abreast.loss.batches import YieldedBatch
from abreast.parallel.strategy import ChunkId, Objection

_OTHER_CHUNK = Objection(
    "backward ran on a chunk other than the current one, which has its own random numbers; compute each "
    "chunk's loss and call backward inside `for batch in step`, without reading ahead, or use "
    "run.backward_coupled for a loss over all chunks"
)
_UNPAIRED = Objection(
    "two loops over chunks stand at different chunks, so which ones meet would depend on the number of "
    "workers; zip steps that have equally many chunks, or run one loop after the other"
)


class ChunkLoops:
    """Gives each chunk its own random numbers and buffers.

    Loops over several loaders' chunks may be zipped. The one that began first then leads.
    """

    def __init__(self, topology: Topology, layers: ModelLayers) -> None:
        self._topology = topology
        self._layers = layers
        self._current: dict[Pass, BatchInfo] = {}  # of the running loops, the leading one first
        self._buffers: ChunkBuffers | None = None  # until the workers have put them together
        self._num_loops = 0
        self._has_warned = False

    @property
    def current_chunk(self) -> ChunkId | None:
        """The place of the chunk that the loop is working on, if there is one."""
        info = next(iter(self._current.values()), None)
        return None if info is None or info.chunk is None else ChunkId(self._num_loops, info.chunk.number)

    def begin_turn(self, running: Pass, turn: Turn) -> None:
        if running.cut.in_chunks:
            running.seed_chunks("turn")
            self._warn_of_idle_workers(running, turn)

    def begin_chunk(self, running: Pass, info: BatchInfo, repeat: int) -> None:
        """Seed the generators for a chunk. `repeat` counts the earlier loops over this turn's chunks."""
        if info.chunk is None:
            return
        if not info.micro_batch:
            self.leave_loop(running, repeat - 1)
        if not self._current:
            self.finish()
            self._buffers = self._layers.begin_chunks()
            self._num_loops += 1
        elif self._leads(running) and self._buffers is not None:
            self._buffers.end_chunk(_number_of(self._current[running]))
        self._current[running] = info
        for zipped in self._current if len(self._current) > 1 else ():
            zipped.fillers.are_needed = True
        # Workers that share a sequence must not drop out their parts of it alike.
        running.seed_chunks("chunk", repeat, info.chunk.number, self._topology.sequence.rank)

    def leave_loop(self, running: Pass, repeat: int | None = None) -> None:
        """End a loop over chunks. It does not communicate, so a finalizer may call it."""
        if running not in self._current:
            return
        leads, last = self._leads(running), self._current.pop(running)
        if leads and self._buffers is not None:
            self._buffers.end_chunk(_number_of(last))
            self._layers.end_chunks()
            self._current.clear()
        running.seed_chunks("after", repeat)

    def leave_all(self) -> None:
        for running in list(self._current):
            self.leave_loop(running)

    def finish(self) -> None:
        """Combine the workers' buffers after a loop over chunks. Every worker calls it."""
        if self._buffers is not None and not self._current:
            buffers, self._buffers = self._buffers, None
            buffers.finish()

    def abandon(self) -> None:
        self.leave_all()
        self._buffers = None

    def objections(self, known: Iterable[YieldedBatch]) -> list[Objection]:
        """Return the reasons to refuse a backward pass whose loss is known to come from these batches."""
        current = self._current.values()
        if len({info.chunk for info in current}) > 1:
            return [_UNPAIRED]
        used = {yielded.info.name for yielded in known if yielded.info.chunk is not None}
        return [_OTHER_CHUNK] if used - {info.name for info in current} else []

    def _leads(self, running: Pass) -> bool:
        return next(iter(self._current)) is running

    def _warn_of_idle_workers(self, running: Pass, turn: Turn) -> None:
        """Warn once if a full global batch has fewer chunks than there are workers.

        A short last batch does not count, and under `max_tokens` only an epoch's first does.
        """
        plan, chunk, size = running.source.plan, turn.batches[0].chunk, running.cut.size
        assert chunk is not None
        usual = chunk.total
        if running.turn > 1 and size is None:
            return
        if running.turn > 1 and size and plan.batch_size:
            usual = math.ceil(plan.batch_size / size)
        if usual < plan.size and self._topology.workers.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                f"the global batch has {usual} chunk(s) for {plan.size} workers, so {plan.size - usual} of "
                f"them are idle; use a smaller {'chunk_size' if size else 'max_tokens'}, or fewer workers"
            )


def _number_of(info: BatchInfo) -> int | None:
    return None if info.is_filler or info.chunk is None else info.chunk.number
