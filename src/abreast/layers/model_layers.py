"""The changes that a run makes to its models."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch

from abreast import _torch
from abreast._util.forward_patch import ForwardPatch
from abreast.comm import Call, WorkerGroup
from abreast.comm.device_gather import gather_nodes
from abreast.layers.autocast import DTYPES, AutocastForward, entry_points
from abreast.layers.batch_norm.exchange import BackwardFacts, BatchFacts, StatisticsExchange
from abreast.layers.batch_norm.patch import SyncedForward
from abreast.layers.buffers import Buffers
from abreast.layers.call_watcher import CallWatcher, WatchedCall
from abreast.layers.chunk_buffers import ChunkBuffers


class ForwardTracker(BatchFacts, CallWatcher, Protocol):
    """Follows the loop's forwards, and knows their batches."""


class ModelLayers:
    """Patches a run's models for autocast and BatchNorm, and aligns their buffers, until `release`."""

    def __init__(
        self,
        group: WorkerGroup,
        forwards: ForwardTracker,
        backward: BackwardFacts,
        precision: str | None,
        sync_batch_norm: bool,
    ) -> None:
        self.all_buffers = Buffers(group)
        self._group = group
        self._forwards = forwards
        self._autocast_dtype = DTYPES.get(precision or "")
        self._sync_batch_norm = sync_batch_norm
        self.unsynced_buffers = Buffers(group)  # those that a worker may compute from its own data
        self._local_norms = Buffers(group)
        self._statistics = StatisticsExchange(group, forwards, backward)
        self._batch_norms: dict[int, torch.nn.Module] = {}  # by id, since modules may compare equal
        self._autocast_models: set[int] = set()
        self._watched: set[int] = set()
        self._patches: list[ForwardPatch | WatchedCall] = []

    @property
    def relays_gradients(self) -> bool:
        """Whether other workers' gradients may pass through this one's graph."""
        is_training = any(module.training for module in self._batch_norms.values())
        return (is_training and not self._statistics.is_local) or bool(gather_nodes)

    def add(self, model: torch.nn.Module) -> None:
        """Patch a model's layers. Adding it again takes in the layers that it has gained."""
        for name, module in model.named_modules():
            self.all_buffers.add(module)
            if self._sync_batch_norm and isinstance(module, _torch.BatchNorm):
                self._add_batch_norm(module, name or type(module).__name__)
            elif isinstance(module, _torch.BatchNorm):
                self._local_norms.add(module)
            else:
                self.unsynced_buffers.add(module)
        if self._autocast_dtype is not None and id(model) not in self._autocast_models:
            self._autocast_models.add(id(model))
            for name in entry_points(model):
                self._patches.append(AutocastForward(model, name, self._group.device, self._autocast_dtype))

    def watch(self, model: torch.nn.Module) -> None:
        """Report a model's calls.

        Give the object that the loop calls, which may be `torch.compile`'s wrapper.
        """
        if id(model) not in self._watched and not isinstance(model, torch.jit.ScriptModule):
            self._watched.add(id(model))
            self._patches.append(WatchedCall(model, self._forwards))

    def align_buffers(self, source: int | torch.Tensor, includes_others: bool) -> None:
        """Give all workers one worker's local BatchNorm statistics, and perhaps its other buffers."""
        if not self._statistics.is_local:  # chunks align theirs when their loop is over
            self._local_norms.broadcast(source)
            if includes_others:
                self.unsynced_buffers.broadcast(source)

    def begin_chunks(self) -> ChunkBuffers:
        self._statistics.is_local = True
        return ChunkBuffers(self._group, self.all_buffers.modules)

    def end_chunks(self) -> None:
        self._statistics.is_local = False

    @contextlib.contextmanager
    def on_the_global_batch(self) -> Iterator[None]:
        """Keep BatchNorm local, for code that every worker runs on all workers' rows."""
        was_local, self._statistics.is_local = self._statistics.is_local, True
        try:
            yield
        finally:
            self._statistics.is_local = was_local

    def shadow(self, call: Call, values: Mapping[int, object]) -> None:
        self._statistics.shadow(call, values)

    def release(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def _add_batch_norm(self, module: torch.nn.Module, name: str) -> None:
        if id(module) not in self._batch_norms:
            self._batch_norms[id(module)] = module
            self._patches.append(SyncedForward(module, name, self._statistics))
