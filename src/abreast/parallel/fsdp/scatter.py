"""Summing a unit's gradients over the workers, in one reduce-scatter that runs beside the next backward.

FSDP's own packing would not do. It leaves out the parameters that a worker has not used, takes gradients of
one type only, and cannot scale them by the worker's weight.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from abreast import _torch
from abreast._util import shards
from abreast.comm import WorkerGroup
from abreast.parallel.fsdp.host_memory import Workspace
from abreast.parallel.window import GradientsByIndex, summing_dtype

if TYPE_CHECKING:
    from abreast._torch.fsdp import UnitParameter


class _InFlight(NamedTuple):
    """The input of the latest reduce-scatter, which its own stream must not reuse before that has ended."""

    buffer: torch.Tensor
    stream: torch.Stream
    end: torch.Event


class Scatterer:
    """Packs gradients, reduce-scatters them, and adds this worker's shards to a window's sums."""

    def __init__(self, device: torch.device, workspace: Workspace) -> None:
        self._device = device
        self._workspace = workspace
        self._in_flight: _InFlight | None = None
        # Sums across replicas have a stream of their own, since they use the slower link.
        self._streams = [] if device.type == "cpu" else [torch.Stream(device, priority=-1) for _ in range(2)]

    @torch.no_grad()
    def scatter(
        self,
        members: Mapping[int, "UnitParameter"],
        gradients: GradientsByIndex,
        scale: torch.Tensor | None,
        groups: tuple[WorkerGroup, WorkerGroup],
        sums: GradientsByIndex,
    ) -> None:
        """Add Σ scale · gradient to `sums`, over the groups that hold the shards and their replicas.

        A member that has no gradient counts with zeros. `gradients` is used up.
        """
        group, replicas = groups
        dtype = functools.reduce(
            torch.promote_types, (summing_dtype(m.sharded.dtype) for m in members.values())
        )
        sizes = [member.padded_numel for member in members.values()]
        self._free_input()
        rows = self._workspace.lend(group, group.size * sum(sizes), dtype).view(group.size, -1)
        if gradients and scale is not None:
            _pack(rows.split(sizes, 1), members, gradients, scale)
        else:
            rows.zero_()
        with self._on_stream(0) as first:
            total = rows.new_empty(sum(sizes))
            group.transport.reduce_scatter(total, rows)()
            if first is not None:
                self._in_flight = _InFlight(rows, first, self._streams[0].record_event())
            with self._on_stream(1) as second:
                if second is not None:
                    total.record_stream(self._streams[1])
                replicas.transport.all_reduce(total)()
                _accumulate(sums, members, total, sizes)
        self._workspace.after_scatter(total)

    def wait(self) -> None:
        """Have the current stream wait for all sums."""
        self._free_input()
        if self._streams:
            torch.accelerator.current_stream(self._device).wait_stream(self._streams[1])

    def _free_input(self) -> None:
        if self._in_flight is not None:
            self._in_flight.stream.wait_event(self._in_flight.end)
            self._in_flight = None

    @contextlib.contextmanager
    def _on_stream(self, number: int) -> Iterator[torch.Stream | None]:
        """Go on with a side stream, once that has waited for the current one, which is yielded."""
        if not self._streams:
            yield None
            return
        before = torch.accelerator.current_stream(self._device)
        self._streams[number].wait_stream(before)
        with self._streams[number]:
            yield before


def _pack(
    places: Sequence[torch.Tensor],
    members: Mapping[int, "UnitParameter"],
    gradients: GradientsByIndex,
    scale: torch.Tensor,
) -> None:
    """Write each gradient's shards into the rows of its place. The padding after short ones is never read."""
    for place, (index, member) in zip(places, members.items(), strict=True):
        gradient = gradients.pop(index, None)
        if gradient is None:
            place.zero_()
            continue
        if member.axis:  # FSDP has seen to it that it divides
            gradient = gradient.unflatten(member.axis, (len(place), -1)).movedim(member.axis, 0)
        flat, width = gradient.reshape(-1), max(place.shape[1], 1)
        num_full, rest = divmod(len(flat), width)
        torch.mul(flat[: num_full * width].view(num_full, width), scale, out=place[:num_full])
        if rest:
            torch.mul(flat[-rest:], scale, out=place[num_full, :rest])


def _accumulate(
    sums: GradientsByIndex, members: Mapping[int, "UnitParameter"], total: torch.Tensor, sizes: list[int]
) -> None:
    new = {}
    for (index, member), start in zip(members.items(), itertools.accumulate(sizes, initial=0), strict=False):
        shape = shards.local(member.sharded).shape
        new[index] = total[start : start + shape.numel()].view(shape)
    if shards.local(member.sharded).device != total.device:
        _accumulate_on_host(sums, new)
        return
    if again := [index for index in new if index in sums]:
        _torch.foreach_add_([sums[index] for index in again], [new.pop(index) for index in again])
    sums.update(new)


def _accumulate_on_host(sums: GradientsByIndex, new: GradientsByIndex) -> None:
    """Add to sums in pinned memory, by way of the device. The host must not wait for a queued collective."""
    for index, shard in new.items():
        if index in sums:
            shard += sums[index].to(shard.device, non_blocking=True)
        else:
            sums[index] = torch.empty_like(shard, device="cpu", pin_memory=True)
        sums[index].copy_(shard, non_blocking=True)
