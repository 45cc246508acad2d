"""A run's `DeviceMesh`. On an accelerator it is torch's own, on the device's backend.

On the CPU its collectives go through the run's channels, so that they use shared memory.

Note [Groups outlive runs]: `DTensor` caches by the value of a mesh, and may go on using an earlier run's. So
each axis has one process group for good, which passes its calls to the latest run that is open.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from abreast.comm.calls import Call, Op
from abreast.comm.group import WorkerGroup
from abreast.comm.topology import Axis, Topology
from abreast.errors import AbreastError

_BACKEND = "abreast"
_GROUPS: "weakref.WeakKeyDictionary[object, dict[tuple[str, Axis], _AxisGroup]]" = weakref.WeakKeyDictionary()
_MESHES: "weakref.WeakKeyDictionary[object, dict[str, DeviceMesh]]" = weakref.WeakKeyDictionary()

Tensors = Sequence[torch.Tensor]


def make_mesh(topology: Topology, sizes: Mapping[str, int]) -> DeviceMesh:
    """Make a mesh of all workers, last axis fastest. All workers must call it."""
    if (device := topology.workers.device).type != "cpu":
        known, key = _MESHES.setdefault(dist.group.WORLD, {}), str(sizes)  # each costs communicators for good
        if key not in known:
            known[key] = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return known[key]
    ranks = torch.arange(topology.workers.size, dtype=torch.int, device="cpu").view(*sizes.values())
    groups: list[dist.ProcessGroup] = []
    for name, size, stride in zip(sizes, ranks.shape, ranks.stride(), strict=True):
        groups.append(group := _group_along(topology, name, Axis(size, stride)))
        group.lend_to(topology)
    one_or_all = groups if len(groups) > 1 else groups[0]
    return DeviceMesh.from_group(one_or_all, "cpu", ranks, mesh_dim_names=tuple(sizes))


def _group_along(topology: Topology, name: str, axis: Axis) -> "_AxisGroup":
    known, workers = _GROUPS.setdefault(dist.group.WORLD, {}), topology.workers
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _AxisGroup, devices=["cpu"])
    if (name, axis) not in known:
        group, _ = dist.new_subgroups_by_enumeration(axis.rows(workers.size), backend=_BACKEND)
        group.axis, group.is_in_step = axis, name == "tensor"
        known[name, axis] = group
    return known[name, axis]


class _Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class _AxisGroup(dist.ProcessGroup):
    """The process group of one mesh axis. A collective has ended when it returns."""

    axis: Axis
    is_in_step: bool  # whether its workers run the same code, which the other workers need not

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._runs: list[weakref.ref[Topology]] = []
        self._name = ""

    def lend_to(self, topology: Topology) -> None:
        topology.along(self.axis)  # opening it needs all workers
        self._runs = [*(run for run in self._runs if run() is not None), weakref.ref(topology)]

    def getBackendName(self) -> str:
        return _BACKEND

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def allreduce(self, tensors: Tensors, options: Any = None) -> dist.Work:  # type: ignore[override]
        group, how = self._enter("all_reduce"), dist.ReduceOp.SUM if options is None else options.reduceOp.op
        for tensor in tensors:
            tensor.data.copy_(_reduced(group, tensor.detach(), how))
        return _Done()

    def all_gather_into(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> dist.Work:
        group = self._enter("all_gather")
        for output, own in zip(outputs, inputs, strict=True):
            output.data.copy_(group.transport.all_gather_stacked(own.detach()).view(output.shape))
        return _Done()

    def reduce_scatter_into(self, outputs: Tensors, inputs: Tensors, options: Any) -> dist.Work:
        group = self._enter("reduce_scatter")
        for output, own in zip(outputs, inputs, strict=True):
            rows = _reduced(group, own.detach(), options.reduceOp.op).view(group.size, *output.shape)
            output.data.copy_(rows[group.rank])
        return _Done()

    def broadcast(self, tensors: Tensors, options: Any) -> dist.Work:  # type: ignore[override]
        group = self._enter("broadcast")
        for tensor in tensors:
            group.transport.broadcast(tensor.data, options.rootRank)()
        return _Done()

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> dist.Work:  # type: ignore[override]
        group, nothing = self._enter("scatter"), outputs[0].new_empty(0)
        incoming = [outputs[0].data if rank == options.rootRank else nothing for rank in range(group.size)]
        group.transport.all_to_all(incoming, inputs[0] if inputs else [nothing] * group.size)()
        return _Done()

    allreduce_coalesced = allreduce  # type: ignore[assignment]
    # torch has renamed these two.
    allgather_into_tensor_coalesced = all_gather_single_coalesced = all_gather_into  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = reduce_scatter_into  # type: ignore[assignment]

    def _enter(self, name: str) -> WorkerGroup:
        runs = [run for reference in self._runs if (run := reference()) is not None and not run.is_closed]
        if not runs:
            raise AbreastError(
                "this tensor is sharded over a run that has ended; export it before run.close()"
            )
        group, call = runs[-1].along(self.axis), Call(Op.SHARDED_TENSOR, name)
        if self.is_in_step:
            group.watch.enter(call, counted=False)
        else:
            runs[-1].workers.barrier(call)
        return group


def _reduced(group: WorkerGroup, own: torch.Tensor, how: Any) -> torch.Tensor:
    """Reduce a tensor over a group, which may overwrite `own`."""
    if how in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        total = own.contiguous()
        group.transport.all_reduce(total)()
        return total if how == dist.ReduceOp.SUM else total / group.size
    for kind, reduce in (
        (dist.ReduceOp.MAX, torch.amax),
        (dist.ReduceOp.MIN, torch.amin),
        (dist.ReduceOp.PRODUCT, torch.prod),
    ):
        if how == kind:
            return reduce(group.transport.all_gather_stacked(own), 0)
    raise AbreastError(f"sharded tensors cannot be reduced by {how}; use full_tensor() first")
