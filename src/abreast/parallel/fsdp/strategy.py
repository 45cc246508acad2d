"""The strategy for sharded parameters and tensor parallelism.

Each gradient is taken as autograd makes it, so FSDP finds none to reduce. When a unit's backward is over, its
gradients are scattered, and each worker adds its shards to the window. That happens in every backward pass,
since whole gradients would not fit. At the window's end, the parameters outside units are summed, and all
sums are divided by the total weight.
"""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from abreast import _torch
from abreast._util import flat_buffers, shards
from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Scalar, Unread, is_known_to_be
from abreast.comm import Call, Op
from abreast.comm.topology import Axis, Topology
from abreast.errors import AbreastError
from abreast.parallel import gradient_hooks, totals
from abreast.parallel.fsdp.gradient_routes import GradientRoute
from abreast.parallel.fsdp.scatter import Scatterer
from abreast.parallel.fsdp.schedule import Request, Stage
from abreast.parallel.fsdp.sharded_models import ShardedModels
from abreast.parallel.strategy import (
    HALF_ADDED,
    RAISED_TOO_LATE,
    BackwardOwner,
    BackwardPlan,
    GradientSync,
    Objection,
    Reduction,
    RunningBackward,
)
from abreast.parallel.tensor import gradient_check
from abreast.parallel.window import GradientsByIndex, Window, add_gradients, summing_dtype

if TYPE_CHECKING:
    from abreast._torch.fsdp import UnitParameter
    from abreast.parallel.fsdp.units import Unit

_BUCKET_BYTES = 1 << 25
_HOST_BYTES = 1 << 22  # on the host, so many bytes of gradients do not wait for the rest of their unit
_DROPPED_TOO_EARLY = (
    "accumulated gradients were dropped, by zero_grad or a break, in an update in which some workers used a "
    "sharded model in a new way; call run.barrier() before dropping them"
)


class _WindowContents(NamedTuple):
    """What a worker tells the others of its window, when that is reduced."""

    dense: int  # a bit for each parameter to which it has given a gradient
    sparse: GradientsByIndex
    has_dropped: bool  # whether it has dropped sums since the last reduction


class ShardedSync(GradientSync):
    def __init__(
        self, owner: BackwardOwner, topology: Topology, parameters: ParameterTable, models: ShardedModels
    ) -> None:
        super().__init__(owner, topology.workers, parameters)
        self._topology = topology
        self._models = models
        self._requests = models.requests
        self._service = models.requests.add(self)
        self._scatterer = Scatterer(topology.workers.device, models.workspace)
        self._routes: dict[int, GradientRoute] = {}
        self._units: dict[int, Unit] = {}  # by number
        self._members: dict[int, dict[int, UnitParameter]] = collections.defaultdict(dict)  # then by index
        self._taken: dict[int, GradientsByIndex] = {}  # by unit: in the running pass, and not yet scattered
        self._early: dict[int, GradientsByIndex] = {}  # by window: sums from before this worker opened it
        self._plan: BackwardPlan | None = None  # of the latest pass
        self._scale: torch.Tensor | None = None  # its factor, unless that is 0
        self._weight_dtype = torch.float32
        self._reached: set[int] = set()  # by the running pass
        self._has_scattered = False  # in the running pass
        self._has_dropped = False
        self._compared: set[int] = set()

    def track(self, indices: Iterable[int]) -> None:
        self.check_usable()
        routes = {index: self._models.route_of(self._tensors[index]) for index in indices}
        self._routes |= routes
        self._take_over({index: route.source for index, route in routes.items()})
        for index, route in routes.items():
            for axis in (route.replica_axis, *route.copy_axes):
                self._topology.along(axis)  # opening it needs all workers
            if (unit := route.unit) is not None:
                self._units[unit.number] = unit
                self._members[unit.number][index] = next(
                    m for m in unit.members if m.gathered is route.source
                )
                unit.after_backward = functools.partial(self._scatter_taken, unit.number)
                self._hooks += gradient_hooks.attach(self, index, self._tensors[index])  # it should get none
        self._weight_dtype = totals.weight_dtype(self._tensors)
        if self._group.is_stream_ordered:
            self.unread_weights = Unread(self._group.device, self._weight_dtype)

    def discard_windows(self) -> None:
        self._has_dropped |= bool(self.open_windows)
        self._early = {}
        super().discard_windows()

    def before_step(self, optimizer: int) -> None:
        self._models.before_step(Call(Op.OPTIMIZER_STEP, "sharded parameters", optimizer))

    def holds_everywhere(self, fact: bool) -> bool:
        return all(self._group.all_gather_object(Call(Op.AFTER_HEADER, "overflow"), fact).values())

    # Backward passes

    def after_accumulate(self, index: int, parameter: torch.Tensor) -> None:
        with _torch.without_subclasses():
            if parameter.grad is None:
                return
            super().after_accumulate(index, parameter)
            gradient, parameter.grad = parameter.grad, None
            if self._running is not None and self._tensors[index].requires_grad:
                assert self._running.plan is not None
                self._take(index, parameter, gradient, self._running.plan)

    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor, plan: BackwardPlan) -> None:
        route, window = self._routes[index], self._windows.open(plan.window)
        if parameter is not route.source:
            window.claims |= {_used_outside(self.parameters.names[index])}
            return
        if shards.is_sharded(gradient) and shards.is_sharded(parameter):
            gradient = shards.local(gradient.redistribute(placements=parameter.placements)).contiguous()
        # A sparse gradient travels through the hosts, so reading the device costs nothing more.
        if self._scale is None or (gradient.is_sparse and plan.weight == 0):
            window.dropped.update(() if gradient.is_sparse else (index,))
            return
        if plan.drops is not None and not gradient.is_sparse:
            gradient.masked_fill_(plan.drops, 0)
        self._reached.add(index)
        if route.unit is None:
            weighted = gradient.to(summing_dtype(parameter.dtype)) * self._scale[0]
            window.sums[index] = add_gradients(window.sums.get(index), weighted)
            return
        taken = self._taken.setdefault(route.unit.number, {})
        taken[index] = add_gradients(taken.get(index), gradient.to_dense())
        if not self._group.is_stream_ordered and sum(own.nbytes for own in taken.values()) >= _HOST_BYTES:
            self._scatter_taken(route.unit.number)

    def _scatter_taken(self, number: int) -> None:
        if self._plan is None or number not in self._taken:
            return
        indices = tuple(self._taken[number])
        if self._group.is_stream_ordered:  # a schedule needs the same request whatever a worker has used
            with _torch.without_subclasses():
                indices = tuple(i for i, own in self._members[number].items() if own.sharded.requires_grad)
        argument = (number, self._plan.window, indices)
        self._requests.ask(Request(Stage.BACKWARD, -2 * number, self._service, argument))
        self._has_scattered = True
        self._scatter(*argument, self._taken.pop(number))

    def serve(self, argument: tuple[int, int, tuple[int, ...]], asked: Mapping[int, object]) -> None:
        if self._group.rank not in asked:
            self._scatter(*argument, {})

    def _scatter(self, unit: int, window: int, indices: tuple[int, ...], gradients: GradientsByIndex) -> None:
        members = {index: self._members[unit][index] for index in indices}
        groups = self._units[unit].group, self._topology.along(self._routes[indices[0]].replica_axis)
        is_open = window in self.open_windows
        sums = self._windows.open(window).sums if is_open else self._early.setdefault(window, {})
        with torch.inference_mode(False), _torch.without_subclasses():
            self.before_sum(gradients.values())
            self._scatterer.scatter(members, gradients, self._scale, groups, sums)

    def _open(self) -> RunningBackward:
        before = sum(len(window.sums) for window in self._windows.by_number.values())
        with _torch.without_subclasses():
            backward = super()._open()
        self._has_dropped |= before > sum(len(window.sums) for window in self._windows.by_number.values())
        return backward

    def _start(self, backward: RunningBackward, plan: BackwardPlan) -> None:
        backward.plan = self._plan = plan
        self._taken, self._reached, self._scale, self._has_scattered = {}, set(), None, False
        self._windows.open(plan.window).sums.update(self._early.pop(plan.window, {}))
        if not is_known_to_be(plan.factor, 0):
            # With an axis, it makes the product as wide as itself, whatever the gradient's type.
            self._scale = torch.ones(1, dtype=self._weight_dtype, device=self._group.device).mul_(plan.factor)

    def _abandon(self, plan: BackwardPlan) -> None:
        self._taken, window = {}, self._windows.open(plan.window)
        self._models.reshard()
        if self._has_scattered:
            self._watch.fail(AbreastError(RAISED_TOO_LATE))
        whole = [index for index in self._reached if self._routes[index].unit is None]
        if window.weights and whole:
            window.claims |= {HALF_ADDED}
        elif not window.weights:  # it may still hold the other workers' gradients
            self._early[plan.window] = {i: total for i, total in window.sums.items() if i not in whole}
            self._windows.close(plan.window)

    def _collect(self, window: Window, plan: BackwardPlan) -> None:
        for number in sorted(self._taken, reverse=True):
            self._scatter_taken(number)
        window.in_buckets |= {index for index in self._reached if self._routes[index].unit is not None}
        window.reached_by_pass.append((plan.weight, self._reached))
        with _torch.without_subclasses():
            for members in self._members.values():
                hooked = [i for i, member in members.items() if _torch.has_foreign_hooks(member.sharded)]
                window.claims |= {_hooked(self.parameters.names[index]) for index in hooked}
        self._requests.end_backward(plan.communicates)

    # The end of a window

    def _reduce(self, window: Window, plan: BackwardPlan, set_aside: GradientsByIndex) -> Reduction:
        whole = {index: total for index, total in window.sums.items() if self._routes[index].unit is None}
        self.before_sum(whole.values())
        sparse = {index: total.coalesce() for index, total in whole.items() if total.is_sparse}
        bits = sum(1 << index for index in window.in_buckets | whole.keys() - sparse.keys())
        own, self._has_dropped = _WindowContents(bits, sparse, self._has_dropped), False
        agreed, contents = totals.gather_totals(self._group, self._owner, window, plan, tuple(own))
        everyone = list(map(_WindowContents._make, contents))
        self._scatterer.wait()
        if any(other.has_dropped for other in everyone):
            self._requests.schedule.drop()
            if self._requests.has_left_schedule:
                raise AbreastError(_DROPPED_TOO_EARLY)

        all_bits = {other.dense for other in everyone} - {0}
        dense = {index for index in self._routes if any(bits >> index & 1 for bits in all_bits)}
        weight: Scalar = float(agreed.weight)
        source: int | torch.Tensor = agreed.source
        if agreed.is_on_device:
            weight, source = totals.sum_on_device(self._group, window.weight, self._weight_dtype)
            if (agreed.has_uneven_passes or len(all_bits) > 1) and weight > 0:
                dense &= totals.reached_with_weight(self._group, window, None)
        dense |= agreed.dropped
        if self._models.offloads:  # the sums are still on their way to the host
            torch.accelerator.synchronize(self._group.device)
        self._compare_repeats(dense, window.sums)
        sums = self._sum_copies(sorted(dense), window.sums)
        for other in everyone:
            for index in other.sparse.keys() - dense:
                sums[index] = add_gradients(sums.get(index), other.sparse[index].to(self._group.device))
        scale = 1.0 if agreed.summed else totals.ratio(self._topology.tensor_axis.size, weight)
        if plan.divisor is not None:
            scale = totals.ratio(1.0, plan.divisor)
        self._write_means(sums, scale, set_aside)
        return Reduction(source, frozenset(dense), frozenset(sums.keys() - dense), agreed.loss)

    def _write_means(self, sums: GradientsByIndex, scale: Scalar, set_aside: GradientsByIndex) -> None:
        by_repeats = collections.defaultdict(list)
        for index, total in sums.items():
            by_repeats[self._routes[index].num_repeats, total.device].append(total)
        scale = float(scale) if self._models.offloads else scale
        for (num_repeats, _), alike in by_repeats.items():
            _torch.foreach_mul_(alike, scale if num_repeats == 1 else scale / num_repeats)
        with _torch.without_subclasses():
            for index, mean in sums.items():
                parameter = self._tensors[index]
                mean = mean.to(parameter.dtype)
                if index in set_aside:
                    mean = add_gradients(mean, shards.local(set_aside.pop(index)))
                parameter.grad = shards.like(parameter, mean)

    def _sum_copies(self, indices: list[int], sums: GradientsByIndex) -> GradientsByIndex:
        """Add up the sums of the workers that hold the same shard, as far as no scatter has."""
        result: GradientsByIndex = {}
        for index in indices:
            own = shards.local(self._tensors[index])
            if index in sums:
                result[index] = sums[index].to_dense()
            else:
                result[index] = torch.zeros_like(own, dtype=summing_dtype(own.dtype))
        # Shards differ in size between workers, and all must cut the same buckets.
        entries = [
            (index, self._tensors[index].numel() * total.itemsize, (total.dtype, axes))
            for index, total in result.items()
            if (axes := self._routes[index].unsummed_axes)
        ]
        for members in flat_buffers.group(entries, _BUCKET_BYTES, _BUCKET_BYTES):
            self._all_reduce([result[index] for index in members], self._routes[members[0]].unsummed_axes)
        return result

    def _all_reduce(self, tensors: list[torch.Tensor], axes: tuple[Axis, ...]) -> None:
        flat = torch.cat([tensor.reshape(-1).to(self._group.device) for tensor in tensors])
        for axis in axes:
            self._topology.along(axis).transport.all_reduce(flat)()
        pieces = flat.split([tensor.numel() for tensor in tensors])
        _torch.foreach_copy_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)])

    def _compare_repeats(self, dense: set[int], sums: GradientsByIndex) -> None:
        """Check, once for each, that the workers which split the layers have the same gradient for it."""
        if new := [index for index in dense - self._compared if self._routes[index].num_repeats > 1]:
            own = {index: gradient_check.sample(sums[index]) for index in new if index in sums}
            everyone = list(self._group.all_gather_object(Call(Op.AFTER_HEADER, "repeats"), own).values())
            self._compared |= gradient_check.compare(
                everyone, self._topology.tensor_axis, self.parameters.names
            )


def _hooked(name: str) -> Objection:
    return Objection(
        f"the sharded parameter {name} has a gradient hook, which would never be called; change .grad "
        "after backward"
    )


def _used_outside(name: str) -> Objection:
    return Objection(
        f"the loss uses the sharded parameter {name} outside its model's forward, where each worker has only "
        "a part of it; compute that term in the forward of the module that owns it, or use weight_decay"
    )
