"""The parts of a run, wired together: loaders tell the reducer how a backward pass counts, and
optimizers ask it whether they may step."""

import itertools
import time
from typing import Any

import torch

from abreast import _torch
from abreast.checkpoint.contents import Contents
from abreast.comm import Team
from abreast.comm.replicate import align_tensors
from abreast.compression import Compressor
from abreast.data.cursor import Cursor
from abreast.data.gather import mean
from abreast.errors import AbreastError
from abreast.grads import backward
from abreast.grads.batch_norm import Statistics, SyncedForward
from abreast.grads.buffers import Buffers
from abreast.grads.discover import find_optimizers, find_schedulers
from abreast.grads.header import Agreement
from abreast.grads.join import Join
from abreast.grads.patch import ForwardPatch
from abreast.grads.precision import DTYPES, AutocastForward, LossScale
from abreast.grads.reducer import Reducer
from abreast.grads.window import Intent
from abreast.optim.sharded import parameters_of
from abreast.optim.updates import Updates


class Engine:
    def __init__(
        self,
        team: Team,
        sequence: Team,
        *,
        seed: int,
        precision: str | None,
        compressor: Compressor | None,
        shard_optimizer: bool,
        sync_batch_norm: bool,
    ) -> None:
        self.team = team
        self.autocast_dtype = DTYPES.get(precision or "")
        self.holding = False  # inside no_sync()
        self.sequence_was_split = False  # for the current backward pass
        self._sequence = sequence
        self._sync_batch_norm = sync_batch_norm and team.size > 1
        self._statistics: Statistics | None = None
        self._synced_layers: list[torch.nn.Module] = []
        self._patches: list[ForwardPatch] = []
        self._unsynced_buffers = Buffers(team)
        self._all_buffers = Buffers(team)
        self._loss_scale = LossScale() if precision == "fp16" else None
        self._last_weight = 1.0  # this worker's, in the latest window

        self.reducer = Reducer(
            team, self._bare_intent, self._on_reduced, weighted=True, compressor=compressor
        )
        self.updates = Updates(
            team, shard_optimizer, self.reducer.index_of, self._allow_step, self._pool_loss
        )
        self.join = Join(team, [self.reducer], self._stateful)
        self.join.servers.append(self.updates.serve)
        self.cursor = cursor = Cursor(team.device)
        cursor.busy_seconds = lambda: time.monotonic() - team.watchdog.wait_seconds
        cursor.updates = lambda: self.updates.count
        cursor.has_optimizer = lambda: bool(self.updates.prepared)
        cursor.on_turn = self.updates.new_turn
        cursor.flush = self._flush
        cursor.abandon = self.reducer.abandon
        cursor.rest = self.join.rest
        self.contents = Contents(team, cursor, self.reducer, self.updates, self._loss_scale, seed)

    def add_model(self, model: torch.nn.Module) -> None:
        """Preparing a model again takes in the layers that it has gained."""
        models, inner = self.contents.models, _torch.uncompiled(model)
        known = next((n for n, other in enumerate(models) if _torch.uncompiled(other) is inner), None)
        number = len(models) if known is None else known
        inner.to(self.team.device)
        align_tensors(self.team, itertools.chain(inner.named_parameters(), inner.named_buffers()))
        named = [(f"{number}:{name}" if number else name, p) for name, p in inner.named_parameters()]
        for name, parameter in named:
            if (index := self.reducer.index_of.get(id(parameter))) in self.contents.bare:
                self.contents.bare.remove(index)
                self.reducer.names[index] = name
        self.reducer.add(named)
        for name, module in inner.named_modules():
            self._all_buffers.add(module)
            if self._sync_batch_norm and isinstance(module, _torch.BatchNorm):
                self._sync_layer(module, name or type(module).__name__)
            else:
                self._unsynced_buffers.add(module)
        if known is None:
            models.append(model)
            if self.autocast_dtype is not None:
                self._patches.append(AutocastForward(inner, self.team.device, self.autocast_dtype))

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Parameters that belong to no prepared model, such as a learnt temperature, are reduced too."""
        first = len(self.reducer.parameters)
        new = {id(p): p for p in parameters_of(optimizer) if id(p) not in self.reducer.index_of}
        named = [(f"parameter:{len(self.contents.bare) + n}", p) for n, p in enumerate(new.values())]
        for _, parameter in named:
            parameter.data = parameter.data.to(self.team.device)
        align_tensors(self.team, named)
        self.reducer.add(named)
        self.contents.bare += range(first, len(self.reducer.parameters))
        self.updates.add(optimizer)

    def weight(self, given: Any) -> float:
        """Of the current batch. A filler has none, whatever is given."""
        batch = self.cursor.batch
        if batch is not None and batch.filler:
            return 0.0
        if given is not None:
            return backward.as_weight(given)
        return 1.0 if batch is None else float(batch.size)

    def backward(self, loss: torch.Tensor, given: Any, retain_graph: bool) -> None:
        if given is None:
            self._check_weight_not_needed()
        self._check_batch_known(given)
        self.sequence_was_split = False
        weight = self.weight(given)
        backward.check_loss(loss, weight)
        relays = not weight and not self.cursor.is_filler() and any(m.training for m in self._synced_layers)
        unit = backward.choose_unit(weight, self._sequence, relays)
        loss_scale = 1.0 if self._loss_scale is None else self._loss_scale.value
        scale = loss_scale * weight / unit if unit else 1.0
        intent = self._intent(weight, unit / loss_scale)
        self.reducer.backward(intent, lambda: backward.run_backward(loss, scale, unit, retain_graph))

    def check_window_closed(self, call: str) -> None:
        if self.reducer.window_open:
            raise AbreastError(
                f"{call} was called while gradients were still being accumulated; call it after the last "
                "micro-batch, or after a backward outside no_sync()"
            )

    def release(self) -> None:
        self.cursor.leave_all()
        self.reducer.release()
        self.updates.release()
        for patch in reversed(self._patches):
            patch.remove()

    def _sync_layer(self, module: torch.nn.Module, name: str) -> None:
        if self._statistics is None:
            self._statistics = Statistics(self.team, self.cursor.is_filler, self._backward_factor)
            self.join.servers.append(self._statistics.serve)
        if not any(module is other for other in self._synced_layers):
            self._synced_layers.append(module)
            self._patches.append(SyncedForward(module, name, self._statistics))

    def _backward_factor(self) -> float:
        intent = self.reducer.intent
        return self.weight(None) if intent is None else intent.factor

    def _intent(self, weight: float, factor: float) -> Intent:
        current = self.cursor.current
        if current is not None and current.unrolled is not None:
            current.unrolled += not self.holding
            if current.unrolled > 1:
                raise AbreastError("backward ran on stored micro-batches; call it inside `for batch in step`")
        if not (current and current.lane):
            self._last_weight = weight + self._last_weight * self.reducer.window_open
        self.cursor.note_backward()
        if current is None or not current.active:
            return Intent(weight, factor, not self.holding)
        if current.someone_idle and not self.team.joining and self.team.size > 1:
            raise AbreastError(
                'with tail="ragged" a worker has no batch in this turn; train inside run.join()'
            )
        lane = current.lane
        if current.stepping and not self.holding:
            current.lane += 1
        return Intent(weight, factor, current.closing and not self.holding, lane, current.turn)

    def _bare_intent(self) -> Intent:
        if self._loss_scale is not None:
            raise AbreastError('with precision="fp16" the loss must be scaled; use run.backward(loss)')
        if self._sequence.size > 1:
            raise AbreastError("with sequence parallelism, use run.backward(loss, weight=num_targets)")
        self._check_batch_known(None)
        weight = self.weight(None)
        return self._intent(weight, weight)

    def _check_weight_not_needed(self) -> None:
        if self.sequence_was_split and self._sequence.size > 1:
            raise AbreastError("the parts of a sequence differ in their targets; pass weight=num_targets")

    def _check_batch_known(self, given: Any) -> None:
        """Batches that were stored, as by `list` or `itertools.cycle`, have lost their sizes."""
        cursor, finished = self.cursor, self.cursor.finished
        if (
            cursor.batch is not None
            or finished is None
            or not (finished.uneven if given is None else finished.fillers)
        ):
            return
        finished.backwards_after += 1
        # One more backward after an epoch, or any number after a validation pass, is on other data.
        if not cursor.trained or (finished.trained and finished.backwards_after > 1):
            raise AbreastError(
                "backward ran outside the loop over a loader whose shares differ in size, so its batch is "
                "unknown; call run.backward inside the loop, and use `while True: yield from loader` "
                "rather than list or itertools.cycle, or else pass weight= and use drop_last=True"
            )

    def _flush(self) -> None:
        if not self.holding and self.cursor.current is not None:
            self.reducer.flush(self.cursor.current.turn)

    def _on_reduced(self, agreed: Agreement) -> None:
        self.contents.unapplied = True
        self.updates.has_sparse |= bool(agreed.report.sparse)
        self._unsynced_buffers.broadcast(agreed.source)
        if self._loss_scale is not None:
            used = agreed.report.dense | agreed.report.sparse
            finite = self._loss_scale.inspect([self.reducer.parameters[index] for index in used])
            if not (finite or self.updates.prepared):
                raise AbreastError(
                    "float16 overflowed, and only a prepared optimizer can skip that; prepare it"
                )

    def _allow_step(self, optimizer: torch.optim.Optimizer) -> bool:
        self.reducer.check_usable()
        self.check_window_closed("optimizer.step()")
        parameters, known = parameters_of(optimizer), self.reducer.index_of
        strangers = not all(map(known.__contains__, map(id, parameters)))
        if strangers and any(id(p) not in known and p.grad is not None for p in parameters):
            raise AbreastError(
                "the optimizer has gained a parameter that this run does not know, whose gradient was not "
                "reduced; after adding parameters, call run.prepare(model, optimizer) again"
            )
        self.contents.unapplied = False
        return self._loss_scale is None or self._loss_scale.allows_step(parameters)

    def _pool_loss(self, loss: Any) -> Any:
        return loss if loss is None or self.team.size == 1 else mean(loss, self._last_weight, self.team)

    def _stateful(self) -> list[Any]:
        """What a dry worker must catch up on, besides weights and gradients."""
        prepared, schedulers = self.updates.prepared, self.contents.schedulers
        others = [] if prepared else find_optimizers(self.reducer.index_of)
        optimizers = [entry.optimizer for entry in prepared] + others
        scheduled = {id(getattr(scheduler, "optimizer", None)) for scheduler in schedulers}
        unclaimed = [o for o in optimizers if id(o) not in scheduled and "initial_lr" in o.param_groups[0]]
        return [
            self._all_buffers,
            self.updates,
            *([self._loss_scale] if self._loss_scale else []),
            *(entry.sharded or entry.optimizer for entry in prepared),
            *others,
            *schedulers,
            *(find_schedulers(unclaimed) if unclaimed else []),
            *(item for item in self.contents.registered.values() if isinstance(item, torch.nn.Module)),
        ]
