"""What a `Run` saves after a failure, and where its updates end."""

from collections.abc import Iterable

import torch

from abreast._util import shards
from abreast._util.nested import tensors_in
from abreast.checkpoint.format import catalog
from abreast.checkpoint.format.snapshot import Snapshot, WrittenFiles
from abreast.checkpoint.lineage import Lineage
from abreast.checkpoint.rescue.records import Record, Records, Signs, sign_of
from abreast.checkpoint.state.run_state import RunState
from abreast.checkpoint.storage import AnyPath, Draft, draft_in
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.writer import CheckpointWriter, prune_own
from abreast.comm import WorkerGroup
from abreast.comm.stages import Stages
from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.run_loaders import RunLoaders
from abreast.errors import CheckpointError
from abreast.loss.weights import Weighing
from abreast.run.registry import Registry
from abreast.run.settings import Settings
from abreast.step.batch_tracker import BatchTracker
from abreast.step.controller import StepController
from abreast.step.observers import Observer

KEPT = 2  # of the checkpoints that failures have left; others are not touched
PURPOSE = "after a failure"  # of its draft, which takes no lock, since a stalled worker may hold that


def count_team(workers: WorkerGroup, settings: Settings, parameters: Iterable[torch.Tensor]) -> int:
    """Return how many neighbouring workers hold the whole state, or raise if a part lives on only one."""
    given = settings.shard_parameters
    sizes = [workers.size if given is True else (given or 1) * settings.tensor_parallel]
    sizes += [max(shards.holders(own)) + 1 for own in parameters if shards.is_sharded(own)]
    lost, cure = "", ""
    if max(sizes) >= workers.size:
        lost, cure = "its shards of the weights", "shard within groups, with shard_parameters=NUMBER"
    elif settings.shard_optimizer:
        lost, cure = "its shard of the optimizer's state", "use shard_parameters=NUMBER for shard_optimizer"
    elif settings.compressor is not None and "residuals" in settings.compressor.state_dict():
        lost, cure = "the residuals of its compression", 'use compression="bf16"'
    if lost and workers.size > 1:
        raise _would_be_lost(lost, cure)
    return min(max(sizes), workers.size)


def check_is_intact(record: Record) -> None:
    if not record.is_intact():
        raise CheckpointError("the loop has changed weights or large state since that update")


def _would_be_lost(what: str, cure: str) -> ValueError:
    return ValueError(
        f"save_on_failure cannot work here, since a worker that is lost takes {what} with it; {cure}, or "
        "save at intervals instead"
    )


class RunContents:
    """The `Rescuable` of a run. Its checkpoint is that of one worker, which any number can continue."""

    def __init__(
        self,
        workers: WorkerGroup,
        settings: Settings,
        registry: Registry,
        controller: StepController,
        loaders: RunLoaders,
        state: RunState,
        lineage: Lineage,
    ) -> None:
        self._workers, self._settings, self._registry = workers, settings, registry
        self._controller, self._loaders, self._state, self._lineage = controller, loaders, state, lineage
        self._team_size = 1
        self._was_tried = False

    @property
    def is_between_steps(self) -> bool:
        return self._controller.is_between_steps

    def count_team(self) -> int:
        for plan in (position.source.plan for position in self._loaders.positions if self._workers.size > 1):
            if plan.split == "none":
                raise _would_be_lost(
                    "its place in its own data", 'use split="samples" and no DistributedSampler'
                )
            if plan.tail == "ragged":
                raise _would_be_lost("updates that joined workers lack", 'use tail="exact"')
        self._team_size = count_team(self._workers, self._settings, self._registry.parameters.tensors)
        return self._team_size

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [prepared.optimizer for prepared in self._registry.optimizers]

    def collect_alone(self) -> object:
        models, rest = self._state.collect_alone()
        if not self._was_tried:  # what cannot be saved raises now, and not at the failure
            self._state.as_one_worker(rest)
            self._was_tried = True
        return (models, rest), self._state.trained_weights()

    def signs(self) -> Signs:
        registry = self._registry
        signs = {
            f"the registered {name}": sign_of(own.state_dict()) for name, own in registry.registered.items()
        }
        for number, scheduler in enumerate([*registry.schedulers, *self._state.schedulers.unprepared()]):
            signs[f"scheduler {number}"] = getattr(scheduler, "last_epoch", None)
        for number, optimizer in enumerate(self.optimizers()):
            signs[f"the rate of optimizer {number}"] = sign_of(
                [own.get("lr") for own in optimizer.param_groups]
            )
        return signs

    def write(self, record: Record, root: AnyPath, peers: Stages) -> AnyPath | None:
        def is_saved() -> bool:
            newest = list(catalog.manifests_in(root).items())[:1]
            return any(own["step"] == record.step for own in self._lineage.select_own(dict(newest)).values())

        def take_snapshot() -> None:
            (models, rest), trained = record.state
            rest = self._state.as_one_worker(rest) | {"lineage": self._lineage.ids}
            rank = self._workers.rank % self._team_size
            snapshots.append(Snapshot(models, rest, tensors_in(trained), rank, self._team_size))

        if peers.stage("looking for the update", is_saved)[0]:
            return None
        snapshots: list[Snapshot] = []
        peers.stage("laying it out", take_snapshot)
        writer = _Writer(self._workers, root, snapshots[0], self._lineage, record)
        writer.begin(peers)
        writer.write(peers)
        return root / writer.target.name


class _Writer(CheckpointWriter):
    """Writes beside any save that the failure has cut short, and prunes only what failures have left."""

    def __init__(
        self, workers: WorkerGroup, root: AnyPath, snapshot: Snapshot, lineage: Lineage, record: Record
    ) -> None:
        super().__init__(workers, root, snapshot, lineage, KEPT)
        self._record = record

    def _make_draft(self) -> Draft:
        return draft_in(self._root, PURPOSE)

    def _choose_name(self) -> str:
        return catalog.next_name(self._root, self._snapshot.step, skipped=1)

    def _write_own_files(self) -> WrittenFiles:
        written = super()._write_own_files()
        check_is_intact(self._record)
        return written

    def _make_manifest(self, everyone: list[WrittenFiles]) -> Manifest:
        return super()._make_manifest(everyone) | {"after_failure": True}

    def _prune(self) -> None:
        prune_own(
            {path: own for path, own in self._own_checkpoints.items() if own.get("after_failure")}, KEPT
        )


class UpdateEnds(Observer):
    """Tells the records where an update of the script's own loop ends.

    That is where the loop asks its loader for the next turn. One that reads ahead, or has no loader, shows it
    by training again after all its optimizers have stepped.
    """

    def __init__(self, records: Records, registry: Registry, tracker: BatchTracker) -> None:
        self._records, self._registry, self._tracker = records, registry, tracker
        self._stepped: set[int] = set()

    def on_next_turn(self, running: Pass) -> None:
        if self._turns_tell and running in self._tracker.trained_last:
            self._end()

    def on_forward(self, inputs: object) -> None:
        if torch.is_grad_enabled():
            self._end_if_all_have_stepped()

    def on_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        self._end_if_all_have_stepped()

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepped.add(id(optimizer))

    @property
    def _turns_tell(self) -> bool:
        return any(own.active and not own.was_read_ahead for own in self._tracker.trained_last)

    def _end_if_all_have_stepped(self) -> None:
        if not self._turns_tell and len(self._stepped) >= len(self._registry.optimizers):
            self._end()

    def _end(self) -> None:
        self._stepped.clear()
        self._records.end_update()
