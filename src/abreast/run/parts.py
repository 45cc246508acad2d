"""Where the parts of a run are made, and are given the other parts that they work with."""

from abreast._util.progress import Progress
from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.rescue.rescue import Rescue
from abreast.checkpoint.rescue.run_contents import RunContents, UpdateEnds
from abreast.checkpoint.state.frozen import FrozenParameters
from abreast.checkpoint.state.run_state import RunState
from abreast.checkpoint.state.schedulers import Schedulers
from abreast.comm.topology import Topology
from abreast.data.lengths import attention_span
from abreast.data.plan import Cut
from abreast.data.randomness import LoopGenerators
from abreast.data.run_loaders import RunLoaders
from abreast.data.seeds import Seeds
from abreast.data.sharer import Sharer
from abreast.layers.autocast import DTYPES
from abreast.layers.model_layers import ModelLayers
from abreast.loss.attribution import BatchAttributor
from abreast.loss.results import Results
from abreast.loss.running_loops import RunningLoops
from abreast.loss.watch.loop import LoopWatch
from abreast.metrics.pooling import Metrics
from abreast.parallel.bitwise.strategy import BitwiseSync
from abreast.parallel.fsdp.sharded_models import ShardedModels
from abreast.parallel.fsdp.strategy import ShardedSync
from abreast.parallel.replicated.strategy import ReplicatedSync
from abreast.parallel.sequence.sequence_parallel import SequenceParallel
from abreast.parallel.strategy import BackwardOwner, GradientSync
from abreast.run.integration import Integration
from abreast.run.log import Log
from abreast.run.preparer import Preparer
from abreast.run.registry import Registry
from abreast.run.save_and_load import RunFiles
from abreast.run.settings import Settings
from abreast.run.supervision import Supervisor
from abreast.step.batch_tracker import BatchTracker
from abreast.step.chunks import ChunkLoops
from abreast.step.controller import StepController
from abreast.step.coupled_backward import CoupledBackward
from abreast.step.join import Join
from abreast.step.joinable import RunJoinable
from abreast.step.loop_events import LoopEvents
from abreast.step.loss_scale import LossScale
from abreast.step.not_finite import NotFinite
from abreast.step.pace import Pace
from abreast.step.replica_check import ReplicaCheck
from abreast.step.same_batches import SameBatches
from abreast.step.script_events import ScriptEvents
from abreast.step.shared_draws import SharedDraws
from abreast.step.throughput import Throughput


class RunParts:
    """The objects to which `Run` passes its calls."""

    def __init__(self, topology: Topology, settings: Settings, log: Log, supervisor: Supervisor) -> None:
        self._topology, self._settings, workers = topology, settings, topology.workers
        self.registry = registry = Registry()
        self.progress = progress = Progress()
        narrow = DTYPES.get(settings.precision or "")
        self.sharded = sharded = ShardedModels(
            topology, settings.shard_parameters, registry.parameters, narrow, settings.offload
        )
        self.sequences = SequenceParallel(topology, sharded.requests)
        loss_scale = LossScale() if settings.precision == "fp16" else None
        self.replicas = replicas = ReplicaCheck(workers, registry.parameters)
        self.observers = supervisor.choose_observers(log, workers, registry, progress)
        frozen = FrozenParameters(registry, workers)

        seed = None if settings.seed is None else int(settings.seed)
        seeds = Seeds(seed, workers_per_stream=settings.tensor_parallel)
        generators = LoopGenerators(workers.device)
        self.loaders = loaders = RunLoaders(seeds, generators, progress)
        draws = SharedDraws(generators, seeds, progress)
        throughput = Throughput(topology, progress, loaders.count_seconds)
        log.read_figures = throughput.figures
        not_finite = NotFinite(workers, progress, looks_at_gradients=loss_scale is None)
        schedulers = Schedulers(registry)
        observers = [schedulers, frozen, throughput, not_finite, *self.observers]

        self.sharer = Sharer(topology, seeds, generators, progress)
        self.script = script = ScriptEvents(workers, self.sharer)
        self.watch = watch = LoopWatch(progress, script, self.sharer)
        watch.scene.has_local_norms = not settings.sync_batch_norm
        batches, loops, results = BatchAttributor(watch), RunningLoops(), Results(watch.scene)
        self.tracker = tracker = BatchTracker(
            workers,
            batches,
            loops,
            watch,
            results,
            loaders,
            progress,
            draws,
            SameBatches(topology),
            observers,
        )
        self.metrics = Metrics(
            topology, watch, batches, loops, results, tracker.backward_factor, settings.bitwise
        )
        patches_batch_norm = settings.patches_batch_norm(workers.size)
        layers = ModelLayers(workers, tracker, tracker, settings.precision, patches_batch_norm)
        chunks, pace = ChunkLoops(topology, layers), Pace(workers)

        self.controller = controller = StepController(
            topology,
            registry,
            settings,
            self._make_sync,
            progress=progress,
            tracker=tracker,
            batches=batches,
            loops=loops,
            chunks=chunks,
            pace=pace,
            layers=layers,
            draws=draws,
            metrics=self.metrics,
            replicas=replicas,
            loss_scale=loss_scale,
            not_finite=not_finite,
            observers=observers,
        )
        script.connect(controller, results)
        self.join = Join(workers, RunJoinable(registry, controller, layers, loss_scale))
        is_half = settings.precision is not None
        self.coupled = CoupledBackward(
            workers, controller, tracker, loops, layers, generators, seeds, progress, loss_scale, is_half
        )
        self.events = events = LoopEvents(controller, tracker, loops, chunks, self.join, pace, self._adapt)
        self.preparer = Preparer(
            topology,
            registry,
            settings,
            controller,
            layers,
            self.sequences,
            sharded,
            loaders,
            events,
            progress,
        )
        state = RunState(
            topology,
            registry,
            controller,
            tracker,
            replicas,
            loaders,
            schedulers,
            loss_scale,
            settings.compressor,
        )
        checkpointer = supervisor.choose_checkpoints(Checkpointer(workers))
        contents = RunContents(workers, settings, registry, controller, loaders, state, checkpointer.lineage)
        self.rescue = rescue = Rescue(
            workers, progress, observers, contents, lambda records: UpdateEnds(records, registry, tracker)
        )
        self.files = RunFiles(
            workers, registry, controller, progress, state, sharded, frozen, checkpointer, rescue
        )
        self.integration = Integration(
            topology,
            settings,
            registry,
            progress,
            controller,
            layers,
            sharded,
            replicas,
            loss_scale,
            watch,
            not_finite,
            throughput,
            rescue,
            self.preparer,
            self.metrics,
            tracker,
            state,
            self._adapt,
        )

    def _adapt(self, cut: Cut) -> Cut:
        """Add to a loader's cut what the run's models and options mean for dealing."""
        topology = self._topology
        return cut._replace(
            in_lockstep=self.sharded.is_active or topology.data_size < topology.workers.size,
            in_order=self._settings.bitwise,  # whose tree would hold a gradient for each chunk otherwise
            attention_span=attention_span(self.registry.models),
        )

    def _make_sync(self, owner: BackwardOwner) -> GradientSync:
        """Choose the run's strategy for synchronising gradients."""
        if self.sharded.is_active:
            return ShardedSync(owner, self._topology, self.registry.parameters, self.sharded)
        if self._settings.bitwise:
            return BitwiseSync(owner, self._topology.workers, self.registry.parameters)
        return ReplicatedSync(
            owner, self._topology.workers, self.registry.parameters, self._settings.compressor
        )
