"""Refusing buffers that follow one worker's share."""

import torch

from abreast._util import shards
from abreast._util.checksums import checksums
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import AbreastError
from abreast.layers.model_layers import ModelLayers
from abreast.loss import claims
from abreast.loss.watch.loop import LoopWatch
from abreast.loss.watch.marks import Common, Mixed, follows_share
from abreast.loss.watch.terms import Term
from abreast.run.registry import Registry
from abreast.step.replica_check import ReplicaCheck

_FIRST_STEPS = 2  # in which buffers that follow a worker's own data are compared


class BufferCheck:
    """Checks the buffers of prepared models, other than those of BatchNorm.

    A running total may differ for a while, since the script may yet add it up over the workers.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        registry: Registry,
        layers: ModelLayers,
        watch: LoopWatch,
        replicas: ReplicaCheck,
    ) -> None:
        self._workers = workers
        self._registry = registry
        self._layers = layers
        self._watch = watch
        self._replicas = replicas

    def before_step(self, steps: int) -> None:
        watch, uncertain = self._watch, []
        for buffer in [] if watch.has_run_per_worker else self._buffers():
            mark = watch.scene.marks.get(buffer)
            if (
                mark is None
                or isinstance(mark, Common)
                or not follows_share(mark)
                or getattr(mark, "is_additive", False)
            ):
                continue
            if mark.origin.is_piece:
                raise self._refusal(buffer)
            if all(batch.info.chunk is None for batch in mark.origin.batches):
                uncertain.append(buffer)  # all workers may have the same data
        if uncertain and steps < _FIRST_STEPS and not self._workers.inside_join:
            self._compare(Call(Op.OPTIMIZER_STEP, "comparing buffers"), uncertain)

    def before_save(self) -> None:
        if not self._watch.has_run_per_worker and self._watch.is_enabled:
            self._compare(Call(Op.SAVE, "comparing buffers"), self._buffers())

    def forget_marks(self) -> None:
        """Take note that all workers have been given the same buffers."""
        for buffer in self._buffers():
            self._watch.scene.marks.remove(buffer)

    def _buffers(self) -> list[torch.Tensor]:
        return self._layers.unsynced_buffers.state_dict()["buffers"]

    def _compare(self, call: Call, buffers: list[torch.Tensor]) -> None:
        buffers = [buffer for buffer in buffers if not shards.is_sharded(buffer)]
        if not buffers or self._workers.size == 1:
            return
        floats = {str(n): buffer for n, buffer in enumerate(buffers) if buffer.is_floating_point()}
        if difference := self._replicas.compare(call, floats):
            raise self._refusal(buffers[int(difference[0])])
        others = [buffer for buffer in buffers if not buffer.is_floating_point()]
        totals = [n for n, buffer in enumerate(buffers) if self._is_total_of_share(buffer)]
        message = (checksums(others).tolist(), totals)
        everyone = self._workers.all_gather_object(call, message, usually_equal=True).values()
        for buffer, *sums in zip(others, *(own for own, _ in everyone), strict=False):
            if len(set(sums)) > 1:
                raise self._refusal(buffer)
        if totals := [number for _, own in everyone for number in own]:
            raise self._refusal(buffers[totals[0]])

    def _is_total_of_share(self, buffer: torch.Tensor) -> bool:
        """Say whether a buffer is a total that the script has yet to add up, even if all workers' agree."""
        mark = self._watch.scene.marks.get(buffer)
        if not isinstance(mark, (Term, Mixed)) or not follows_share(mark):
            return False
        return any(batch.origin.source.plan.size > 1 for batch in mark.origin.batches)

    def _refusal(self, buffer: torch.Tensor) -> AbreastError:
        names = (
            name for model in self._registry.models for name, own in model.named_buffers() if own is buffer
        )
        mark, site = self._watch.scene.marks.get(buffer), self._watch.scene.marks.written_at(buffer)
        reason = f", since {site} computes it from the batch" if site else ""
        if isinstance(mark, Mixed):
            reason = f", since {mark.cause}"
        return AbreastError(
            f"the buffer {next(names, 'of a model')} follows one worker's share{reason}, so it would depend "
            f"on the number of workers. {claims.CURES}"
        )
