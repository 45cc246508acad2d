"""What a trainer library needs of a `Run` beyond its public methods, since it has a loop of its own."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from abreast._util.overrides import replaced
from abreast._util.progress import Progress
from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.rescue.rescue import Rescue
from abreast.checkpoint.rescue.run_contents import count_team
from abreast.checkpoint.state.optimizers_only import OptimizersOnly
from abreast.checkpoint.state.progress_only import PackedFiles, ProgressOnly
from abreast.checkpoint.state.run_state import RunState
from abreast.checkpoint.storage import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.device_gather import all_gather_values
from abreast.comm.topology import Topology
from abreast.data.choose_source import open_source
from abreast.data.fillers import FillersOnDemand
from abreast.data.loader import Loader
from abreast.data.plan import Cut
from abreast.data.position import Position
from abreast.data.randomness import LoopGenerators
from abreast.data.seeds import Seeds
from abreast.data.source import Source
from abreast.data.turn import Batch, count_samples
from abreast.layers.chunk_buffers import ChangingBuffers
from abreast.layers.model_layers import ModelLayers
from abreast.loss.watch.loop import LoopWatch
from abreast.metrics.pooling import Extent, Metrics
from abreast.parallel.fsdp.sharded_models import ShardedModels
from abreast.parallel.sequence.whole_outputs import WholeOutputs
from abreast.run.preparer import Preparer
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.batch_tracker import BatchTracker
from abreast.step.controller import StepController
from abreast.step.loss_scale import LossScale
from abreast.step.not_finite import NotFinite
from abreast.step.replica_check import ReplicaCheck
from abreast.step.throughput import Throughput

T = TypeVar("T")


@dataclass
class Integration:
    """The value of `Run.integration`, and the only way from `hf` and `lightning` into a run's parts."""

    _topology: Topology
    _settings: Settings
    _registry: Registry
    _progress: Progress
    _controller: StepController
    _layers: ModelLayers
    _sharded: ShardedModels
    _replicas: ReplicaCheck
    _loss_scale: LossScale | None
    _watch: LoopWatch
    not_finite: NotFinite
    throughput: Throughput
    rescue: Rescue
    _preparer: Preparer
    _metrics: Metrics
    _tracker: BatchTracker
    _state: RunState
    adapt: Callable[[Cut], Cut]  # as in `LoopListener`
    changing_buffers: ChangingBuffers = field(init=False)

    def __post_init__(self) -> None:
        self.changing_buffers = ChangingBuffers(self.workers)
        self._whole_outputs = WholeOutputs(self._preparer.sequences, self._topology.sequence)
        self._fillers = FillersOnDemand(self.workers)

    @property
    def workers(self) -> WorkerGroup:
        return self._topology.workers

    @property
    def shards_models(self) -> bool:
        return self._sharded.is_active

    @property
    def shards_optimizers(self) -> bool:
        return self.shards_models or (self._settings.shard_optimizer and self.workers.size > 1)

    def stop_watching(self) -> None:
        """Leave losses unwatched, for a library that weighs and loads its own micro-batches."""
        self._watch.release()
        self.throughput.counts_batches = False

    @property
    def is_between_steps(self) -> bool:
        return self._controller.is_between_steps

    def check_each_worker_is_whole(self) -> None:
        """Raise unless the stock files, from any one worker, are all that a resume needs."""
        is_split = count_team(self.workers, self._settings, self._registry.parameters.tensors) > 1
        if is_split or self.shards_models or self._loss_scale is not None:
            raise ValueError(
                "the Trainer's save_on_failure does not go with shard_parameters, tensor_parallel or the "
                'run\'s precision="fp16"; leave those out, or save at intervals instead'
            )

    def exchange(self, what: str, value: T) -> list[T]:
        """Return the values of the workers that have different samples, in order. Every worker calls it."""
        everyone = all_gather_values(self.workers, Call(Op.TRAINER, what), value)
        return everyone[:: self.workers.size // self._topology.data_size]

    def exchange_with_all(self, what: str, value: T) -> list[T]:
        with self._watch.paused():
            return list(self.workers.all_gather_object(Call(Op.TRAINER, what), value).values())

    def failing_together(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Return a context whose error is raised on all workers. They wait for it without a limit."""
        return self.workers.fail_together(Call(Op.TRAINER, what), patient=True)

    def on_whole_batch(self, value: Any) -> torch.Tensor:
        """Return what a mean, a sum or a formula of the share is on the global batch. All workers call it."""
        with self._watch.paused():
            return self._metrics.mean(value, None, None, takes_sums=True)

    def extent_of(self, value: object) -> Extent:
        with self._watch.paused():
            return self._metrics.extent_of(value)

    def position_of(self, loader: Loader) -> Position:
        return self._preparer.loaders.positions[self._preparer.prepared_loaders.index(loader)]

    @property
    def generators(self) -> LoopGenerators:
        return self._preparer.loaders.generators

    def is_filler(self, batch: object) -> bool:
        return self._tracker.is_filler_batch(batch)

    def dump_progress(self, loaders: list[Loader]) -> PackedFiles:
        """Pack the run's state without its weights. `restore_progress` must list the loaders alike."""
        with self._watch.paused(), self._only(loaders):
            return ProgressOnly(self.workers, self._state, self.shards_optimizers).dump()

    def restore_progress(self, packed: PackedFiles, loaders: list[Loader]) -> None:
        with self._watch.paused(), self._only(loaders):
            self._tracker.before_load()
            ProgressOnly(self.workers, self._state, self.shards_optimizers).load(packed)
            self._preparer.loaders.order.forget_load()

    def _only(self, loaders: list[Loader]) -> contextlib.AbstractContextManager[None]:
        """Have the run take these for its loaders, in this order, which may not be that of preparing."""
        return replaced(self._preparer.loaders, positions=list(map(self.position_of, loaders)))

    def sum_on_device(self, what: str, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the workers that have different samples, without a message."""
        if self.workers.size == 1:
            return tensor
        self.workers.record_device_call(Call(Op.TRAINER, what))
        rows = self.workers.transport.all_gather_stacked(tensor)  # not every backend can reduce every type
        return rows[:: self.workers.size // self._topology.data_size].sum(0)

    def raise_hand_when(self, has_news: Callable[[], bool]) -> None:
        """Have each backward ask `has_news`, and tell the other workers of a yes within its reduction."""
        self._controller.planner.raises_hand = has_news

    @property
    def saw_a_hand(self) -> bool:
        """Whether any worker had news in the latest reduction. It is the same on all."""
        return self._controller.planner.saw_a_hand

    def open_source(self, loader: Iterable[Any]) -> Source:
        """Take a loader apart, for a library that reads its order itself."""
        return open_source(loader, "batches", "exact", self._topology, Seeds(0), 0)

    def prepare_untrained(self, model: torch.nn.Module, is_frozen: bool) -> None:
        self._preparer.prepare_untrained(model, is_frozen)

    def split_sequences_in(self, model: torch.nn.Module) -> None:
        """Have a prepared model split its sequences itself, inside `sequences_split`."""
        self._whole_outputs.add(model)

    def sequences_split(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose losses are to be divided by `num_sequence_parts`."""
        return self._whole_outputs.switched(True)

    @property
    def num_sequence_parts(self) -> int:
        return self._topology.sequence.size

    def check_replicas(self) -> None:
        self._replicas.check_weights(Call(Op.TRAINER, "comparing weights"))

    def loop_over_chunks(
        self, chunks: list[Batch], most: int, num_chunks: int
    ) -> Generator[Batch, None, None]:
        """Yield this worker's chunks of one update, of which the last alone communicates.

        Buffers that change are combined as after a loop over `loader.steps(chunk_size=...)`. `most` is the
        largest number that any worker has, of the update's `num_chunks`. The first update has fillers up to
        that, and shows whether later ones need them.
        """
        if self._fillers.are_needed is None:
            chunks += [chunks[-1].repeated(filler=True) for _ in range(len(chunks), most)]
        with contextlib.ExitStack() as stack:
            buffers = None
            if self._topology.data_size > 1:
                stack.enter_context(self._layers.on_the_global_batch())  # which keeps BatchNorm local
                buffers = stack.enter_context(self.changing_buffers.update(self._registry.models, num_chunks))
            for index, is_last in self._fillers.go_through(chunks, most):
                self._count(chunks[index])
                with contextlib.nullcontext() if is_last else self._controller.no_sync():
                    yield chunks[index]
                if buffers is not None:
                    buffers.end_chunk(chunks[index].number)

    def _count(self, chunk: Batch) -> None:
        self.not_finite.indices = chunk.indices
        if not chunk.filler:
            self.throughput.add(len(chunk.indices or ()) or count_samples(chunk.data), chunk.tokens)

    def save_optimizers(self, folder: AnyPath) -> AnyPath | None:
        """Save what `optimizer.state_dict()` cannot hold, if any: shards, residuals or a loss scale."""
        if not (self.shards_optimizers or self._settings.compressor is not None or self._loss_scale):
            return None
        checkpointer = Checkpointer(self.workers, Lineage("trainer"))
        return checkpointer.save(self._optimizer_state(self.shards_optimizers), folder, None)

    def load_optimizers(self, folder: AnyPath) -> None:
        Checkpointer(self.workers).load(self._optimizer_state(True), folder, missing_ok=False)

    def _optimizer_state(self, with_optimizers: bool) -> OptimizersOnly:
        step, compressor = self._progress.updates, self._settings.compressor
        return OptimizersOnly(
            self.workers, self._registry, step, compressor, self._loss_scale, with_optimizers
        )
