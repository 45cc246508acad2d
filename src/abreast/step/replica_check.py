"""Noticing workers whose weights or gradients have parted."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from abreast._util import shards
from abreast._util.checksums import checksums, flat_values, stacked
from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Readback
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.replicate import broadcast_tensors
from abreast.comm.store import GroupStore
from abreast.errors import MismatchError, StallError, WorkerError
from abreast.loss.late_checks import LAG
from abreast.step.at_exit import unclosed

_PERIOD = 64  # reductions from one comparison of the weights to the next
_CHUNK = 1 << 22  # elements that are widened at a time
_ROUNDINGS = 64  # how many a difference may amount to, since different processors round differently
_CLOSE_SECONDS = 5.0

Sizes = dict[str, tuple[float, float, float]]  # by name: a tensor's sum, its norm, and what rounding explains

_WEIGHTS_CURE = (
    "Change weights alike on all workers: leave no such line to worker 0 alone, step only after backward "
    "and not in its hooks, and draw random values for weights outside the loop over a loader or from a "
    "seeded generator of your own"
)


class ReplicaCheck:
    """Compares the workers' weights and gradients, and raises if they differ by more than rounding."""

    def __init__(self, group: WorkerGroup, parameters: ParameterTable) -> None:
        self._group = group
        self._parameters = parameters
        self._reductions = 0
        self._earlier: Readback | None = None  # checksums of the weights, on their way from the device
        self._process: int | None = None  # in which the last comparison is still due

    def after_reduction(self, has_joined: bool) -> None:
        """Compare the weights at the first reduction, and from time to time after it."""
        self._reductions += 1
        if self._reductions == 1 and self._group.size > 1:
            self._process = os.getpid()
            unclosed.add(self)
        call, phase = Call(Op.AFTER_HEADER, "comparing weights"), self._reductions % _PERIOD
        if has_joined or self._group.size == 1:
            self._earlier = None
        elif phase == 1 and (self._reductions == 1 or not self._group.is_stream_ordered):
            self.check_weights(call)
        elif phase == 1:
            self._earlier = Readback(checksums(_whole_ones(self._parameters.by_name()).values()))
        elif phase == 1 + LAG and self._reductions > _PERIOD and self._group.is_stream_ordered:
            earlier, self._earlier = self._earlier, None
            if not self._are_alike(call, [] if earlier is None else earlier.tolist()):
                self.check_weights(call)

    def check_weights(self, call: Call) -> None:
        weights = self._parameters.by_name()
        if difference := self.compare(call, _whole_ones(weights)) or self._compare_parts(call, weights):
            raise MismatchError(_weights_differ(*difference))

    def check_gradients(self, parameters: Sequence[torch.Tensor], optimizer: int) -> None:
        table = self._parameters
        gradients = {table.name_of(p): p.grad for p in parameters if p.grad is not None and p in table}
        if difference := self.compare(Call(Op.GRADIENT_CHECK, number=optimizer), _whole_ones(gradients)):
            name, first, second = difference
            raise MismatchError(
                f"the gradient of {name} differs between workers {first} and {second}, so this step would "
                "part them; compute gradients with run.backward and not with autograd.grad, and change "
                "them alike on all workers"
            )

    def check_at_close(self) -> None:
        """Compare the weights a last time, with those workers that close within a few seconds of this one."""
        if comparison := self._last_comparison():
            comparison()

    def release(self) -> None:
        self._process = None

    def __del__(self) -> None:
        """Leave the figures of a run that is dropped unclosed for the script's end, and free its weights."""
        if comparison := self._last_comparison():
            unclosed.postpone(comparison)

    def _last_comparison(self) -> Callable[[], None] | None:
        """Take the figures for the comparison, unless it has been made, or the workers are out of step."""
        is_due, self._process = self._process == os.getpid(), None
        if not is_due or isinstance(self._group.failure, (MismatchError, StallError, WorkerError)):
            return None
        weights = self._parameters.by_name()
        own = _sizes_by_part(_whole_ones(weights) | self._copied_ones(weights))
        return functools.partial(_compare_notes, self._group.store, own)

    def _are_alike(self, call: Call, sums: Iterable[int]) -> bool:
        everyone = self._group.all_gather_object(call, hash(tuple(sums)), usually_equal=True)
        return len(set(everyone.values())) == 1

    def compare(self, call: Call, tensors: Mapping[str, torch.Tensor]) -> tuple[str, int, int] | None:
        """Return a tensor's name and two workers on which it differs, if any does.

        Tensors that differ only by rounding are made equal.
        """
        group = self._group
        if group.size == 1:
            return None
        sums = dict(zip(tensors, checksums(tensors.values()).tolist(), strict=True))
        if self._are_alike(call, sums.values()):
            return None
        everyone = group.all_gather_object(call, sums)
        names = {name: None for other in everyone.values() for name in other}
        differing = [name for name in names if len({other.get(name) for other in everyone.values()}) > 1]
        own = {name: tensors[name] for name in differing if name in tensors}
        sizes = group.all_gather_object(call, _sizes(own))
        difference = _first_difference(sizes)
        if difference is None and len(sizes) == group.size:
            broadcast_tensors(group, [tensor for tensor in own.values() if not tensor.is_sparse], 0)
        return difference

    def _compare_parts(self, call: Call, tensors: Mapping[str, torch.Tensor]) -> tuple[str, int, int] | None:
        """Compare sharded tensors, among the workers that hold the same shard."""
        if not (copied := self._copied_ones(tensors)):
            return None
        return _first_difference_by_part(self._group.all_gather_object(call, _sizes_by_part(copied)))

    def _copied_ones(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Choose the sharded tensors of which several workers hold each shard."""
        return {
            name: tensor
            for name, tensor in tensors.items()
            if shards.is_sharded(tensor) and not shards.is_holder(tensor, self._group.size - 1)
        }


def _compare_notes(notes: GroupStore, own: dict[str, Sizes]) -> None:
    if difference := _first_difference_by_part(notes.exchange("weights", own, _CLOSE_SECONDS)):
        raise MismatchError(_weights_differ(*difference))


def _whole_ones(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not shards.is_sharded(tensor)}


def _weights_differ(name: str, first: int, second: int) -> str:
    cause = f"{name} differs between workers {first} and {second}, which no longer train one model"
    return f"{cause}. {_WEIGHTS_CURE}"


def _sizes(tensors: Mapping[str, torch.Tensor]) -> Sizes:
    """Measure tensors on their device, and wait for it once."""
    moments = stacked([_moments(flat_values(tensor)) for tensor in tensors.values()]).tolist()
    sizes = {}
    for (name, tensor), (total, squares) in zip(tensors.items(), moments, strict=True):
        dtype, norm = tensor.dtype.to_real(), math.sqrt(squares)
        roundings = _ROUNDINGS if dtype.itemsize > 2 else 1
        sizes[name] = (total, norm, roundings * torch.finfo(dtype).eps * norm)
    return sizes


def _moments(values: torch.Tensor) -> torch.Tensor:
    """Return the sum of flat values, and the sum of their squares."""
    chunks = map(torch.Tensor.double, values.split(_CHUNK))
    return functools.reduce(torch.add, (torch.stack([wide.sum(), wide.square().sum()]) for wide in chunks))


def _sizes_by_part(tensors: Mapping[str, torch.Tensor]) -> dict[str, Sizes]:
    """Group the sizes by which part of its tensor this worker holds. Whole ones are under the empty text."""
    groups: dict[str, Sizes] = {}
    sizes = _sizes({name: shards.local(tensor) for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        part = f"{name} {shards.own_box(tensor)}" if shards.is_sharded(tensor) else ""
        groups.setdefault(part, {})[name] = sizes[name]
    return groups


def _first_difference_by_part(everyone: Mapping[int, dict[str, Sizes]]) -> tuple[str, int, int] | None:
    holders: dict[str, dict[int, Sizes]] = {}
    for rank, groups in sorted(everyone.items()):
        for part, sizes in groups.items():
            holders.setdefault(part, {})[rank] = sizes
    return next(filter(None, map(_first_difference, holders.values())), None)


def _first_difference(everyone: Mapping[int, Sizes]) -> tuple[str, int, int] | None:
    first = min(everyone)
    for rank, other in everyone.items():
        for name in {**everyone[first], **other}:
            ours, theirs = everyone[first].get(name), other.get(name)
            if ours is None or theirs is None or not all(_close(ours[n], theirs[n], ours[2]) for n in (0, 1)):
                return name, first, rank
    return None


def _close(first: float, second: float, tolerance: float) -> bool:
    return first == second or abs(first - second) <= tolerance or (math.isnan(first) and math.isnan(second))
