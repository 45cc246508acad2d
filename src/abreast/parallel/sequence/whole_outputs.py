"""Splitting sequences inside a transformers model, for a library whose losses must see them whole.

The model's base gets this worker's part, and its hidden states are joined again. Every worker of the group
then computes the same head and loss, and the caller divides that loss by their number.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from abreast._util import rng
from abreast._util.forward_patch import ForwardPatch
from abreast._util.nested import map_tensors
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.device_gather import all_gather_values
from abreast.errors import AbreastError
from abreast.parallel.sequence import groups
from abreast.parallel.sequence.sequence_parallel import SequenceParallel


class WholeOutputs:
    def __init__(self, sequences: SequenceParallel, workers: WorkerGroup) -> None:
        self._sequences = sequences
        self._workers = workers
        self._bases: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._is_on = False
        self._running: tuple[int, rng.State] | None = None  # the whole length, and the group's generators

    def add(self, model: torch.nn.Module) -> None:
        """Take in a model that `SequenceParallel` has adapted, or do nothing for another."""
        if self._workers.size == 1:
            return
        from abreast.parallel.sequence import huggingface

        for base in set(huggingface.adapted_bases(model)).difference(self._bases):
            self._bases.add(base)
            base.register_forward_pre_hook(self._split, with_kwargs=True, prepend=True)
            base.register_forward_hook(self._join)
        for inner in model.modules():
            if hasattr(type(inner), "_get_logits_processor"):
                _WholeGeneration(inner, self)

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        """Say whether to split the forwards in a block, which all workers of the group must run alike."""
        before, self._is_on = self._is_on, is_on
        try:
            yield
        finally:
            self._is_on = before

    @torch.compiler.disable
    def _split(self, base: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._running = None
        if not self._is_on or options.get("past_key_values") is not None:
            return None
        options = options | dict(zip(["input_ids"], args, strict=False))
        if len(args) > 1 or options.get("input_ids") is None:
            raise AbreastError("with sequence_parallel, give the model input_ids, and the rest as keywords")
        kept = {name: value for name, value in options.items() if "labels" not in name}
        part, _ = self._sequences.split(kept)
        seed, device = int(torch.randint(1 << 62, ())), self._workers.device
        self._running = options["input_ids"].shape[1], rng.get_state(device)
        rng.seed_all(rng.derive(seed, self._workers.rank), device)  # or all parts would share their dropout
        return (), part

    @torch.compiler.disable
    def _join(self, base: torch.nn.Module, args: object, output: Any) -> Any:
        if self._running is None:
            return None
        (length, generators), self._running = self._running, None
        rng.set_state(generators, self._workers.device)
        for name in ("last_hidden_state", "hidden_states"):
            if name in output:
                output[name] = map_tensors(lambda part: self._whole(part)[:, :length], output[name])
        return output

    def _whole(self, part: torch.Tensor) -> torch.Tensor:
        workers = self._workers
        groups.meet(workers)
        parts = all_gather_values(workers, Call(Op.SPLIT_SEQUENCE, "joining"), part.detach())
        parts[workers.rank] = own = part.view_as(part)
        if own.requires_grad:  # each of the others has the same gradient for it
            own.register_hook(lambda gradient: gradient * workers.size)
        return torch.cat(parts, 1)


class _WholeGeneration(ForwardPatch):
    """Keeps a model's `generate` from being split."""

    def __init__(self, model: torch.nn.Module, outputs: WholeOutputs) -> None:
        super().__init__(model, "generate")
        self._outputs = outputs

    def __call__(self, *args: Any, **options: Any) -> Any:
        with self._outputs.switched(False):
            return self.__wrapped__(*args, **options)
