"""The default strategy: hooks pack gradients into flat buckets, which are summed during backward."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from abreast import _torch
from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Unread, is_known_to_be
from abreast.comm import Call, Op, WorkerGroup, device_queue
from abreast.compression import Compressor, residuals_due
from abreast.errors import AbreastError
from abreast.parallel import totals
from abreast.parallel.replicated import graph_splits
from abreast.parallel.replicated.bucket_list import Buckets, choose_sizes
from abreast.parallel.replicated.packing import Packing
from abreast.parallel.replicated.reducer import Reducer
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
from abreast.parallel.window import GradientsByIndex, Window, add_gradients

_ALIGNMENT = 16  # elements, as in the sharded optimizer's slices
_LARGE = 1 << 18  # elements: on the CPU such a gradient is packed at once, while still in the cache

_communicating: list["ReplicatedSync"] = []  # this process's strategies that are in a pass which reduces


class ReplicatedSync(GradientSync):
    """Adds each window's Σ weight · ∇loss / Σ weight to `.grad`, whole on every worker.

    Note [Window 0 owns the buckets]: there is one set of buckets, so of several open windows only the
    first accumulates in them. Windows are reduced in order, and a later one moves in when its turn comes.

    Note [Ticks]: buckets fill at different points on different workers, so on a device they cannot leave as
    they fill if layers communicate too. A *tick* is the end of a BatchNorm's exchange in backward, to which
    all workers come in one order. A bucket then leaves at the first tick by which it was full on all workers
    last time. A gradient that comes later still is summed apart.
    """

    def __init__(
        self,
        owner: BackwardOwner,
        group: WorkerGroup,
        parameters: ParameterTable,
        compressor: Compressor | None,
        reducer: Reducer | None = None,
    ) -> None:
        super().__init__(owner, group, parameters)
        if reducer is None:
            sizes = choose_sizes(group.transport, None, compressor is not None, _ALIGNMENT)
            reducer = Reducer(group, Buckets(parameters, group.transport, compressor, sizes), parameters)
        self.compressor = compressor
        self._reducer = reducer
        self._buckets = buckets = reducer.buckets
        self._packing = self._idle = Packing(self._tensors, {}, self.before_sum)  # of the running pass
        self._expected_total = float(group.size)  # see Note [The divisor]
        self._zeroed: set[int] = set()  # partial sums that the loop has turned into zeros, on this worker
        self._has_float16 = False
        self._shares_passes = False  # whether another strategy has communicated during one of its passes
        self._large = math.inf if buckets.is_stream_ordered else _LARGE
        if buckets.sends_in_background:
            graph_splits.start_cutting(self, buckets.cap)

    @property
    def compression_ratio(self) -> float:
        return self._buckets.compression_ratio

    @property
    def _needs_true_size(self) -> bool:
        """Whether gradients must be divided by the true total weight before they are sent.

        float16 would overflow or vanish under a wrong divisor, and a compressor keeps residuals.
        """
        return self._has_float16 or self.compressor is not None

    def track(self, indices: Iterable[int]) -> None:
        super().track(indices)
        self._has_float16 = any(parameter.dtype == torch.float16 for parameter in self._tensors)
        self._reducer.weight_dtype = totals.weight_dtype(self._tensors)
        may_stay = self._buckets.is_stream_ordered and not self._needs_true_size
        self.unread_weights = Unread(self._group.device, self._reducer.weight_dtype) if may_stay else None

    def release(self) -> None:
        super().release()
        graph_splits.stop_cutting(self)

    def shadow(self, call: Call, values: Mapping[int, object]) -> None:
        # A reduction is one call or two. The first starts it here, and the header ends it.
        if call.op not in (Op.TOTAL_WEIGHT, Op.HEADER) or call.number != self._reducer.call.number:
            return
        backward = self._running
        if backward is None:
            self.set_reduced_gradients([None] * len(self._tensors))
            self._start(backward := self._open(), self._plan_shadow())
        if call.op is Op.HEADER:
            self._finish(backward)

    def state_dict(self) -> dict[str, Any]:
        return {"expected_total": self._expected_total, "buckets": self._buckets.layout()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expected_total = state["expected_total"]
        self._buckets.restore_layout(state["buckets"])

    def before_accumulate(self, index: int, gradient: torch.Tensor | None) -> None:
        if self._running is None:
            self._open_bare()
        elif index in self._packing.seen and self._tensors[index].grad is self._buckets.views.get(index):
            self._tensors[index].grad = None  # autograd must not add to a packed gradient

    def after_accumulate(self, index: int, parameter: torch.Tensor) -> None:
        backward, packing, gradient = self._running, self._packing, parameter.grad
        if backward is None or gradient is None:
            return
        if backward.plan is None:
            self._start_bare(backward)
        bucket = self._buckets.of.get(index)
        if bucket is None or not packing.packs or bucket.launched or gradient.is_sparse:
            if self._buckets.needed or not packing.add_to_earlier(index, gradient):
                packing.left_in_grad.add(index)
            return
        if gradient.numel() < self._large:
            bucket.unpacked.append(index)
        else:
            packing.pack(bucket, (index,))
        if index not in packing.seen:
            packing.seen.add(index)
            bucket.missing -= 1
        if bucket.missing <= 0:
            packing.pack_waiting(bucket)
            packing.fill_order.append((bucket.number, packing.ticks))
            if packing.launches:
                self._buckets.launch_full(packing)

    def backward(self, plan: BackwardPlan, run_autograd: Callable[[], None] | None = None) -> None:
        # Only here is a pass known from its start, as it must be for all workers to count the same ticks.
        with_ticks = run_autograd and functools.partial(self._with_ticks, run_autograd)
        super().backward(plan, with_ticks)

    def _with_ticks(self, run_autograd: Callable[[], None]) -> None:
        before, self._group.after_layer_exchange = self._group.after_layer_exchange, self._tick
        try:
            run_autograd()
        finally:
            self._group.after_layer_exchange = before

    def _tick(self) -> None:
        packing = self._packing
        packing.ticks += 1
        if packing.schedule and not (packing.launches or self._shares_passes):
            with torch.set_grad_enabled(False):
                self._buckets.launch_due(packing)

    def finish_schedule(self) -> None:
        """Send the rest of the schedule now, because another strategy is about to communicate in this pass.

        Workers may have launched different parts of it so far. Later passes keep their buckets to the end.
        """
        packing, self._shares_passes = self._packing, True
        if not (packing.launches and packing.schedule):
            return
        packing.launches = False
        with torch.set_grad_enabled(False):
            for bucket in self._buckets.all:
                packing.pack_waiting(bucket)
            for index, view in self._buckets.views.items():
                if index not in packing.seen and self._tensors[index].grad is view:
                    self._tensors[index].grad = view.clone()  # an earlier pass's, which is yet to be added
            self._buckets.launch_all(packing, packing.schedule)
            self._buckets.wait()

    def _open(self) -> RunningBackward:
        self._buckets.reset()
        backward = super()._open()
        for index, zeros in backward.zeroed.items():
            self._zeroed.add(index)
            if index not in backward.set_aside:  # it showed a partial sum, and shares the window's memory
                backward.set_aside[index] = torch.zeros_like(zeros)
        self._packing = Packing(self._tensors, backward.set_aside, self.before_sum)
        for index, parameter in enumerate(self._tensors):
            if not parameter.requires_grad and parameter.grad is None and index in self._buckets.of:
                self._buckets.of[index].missing -= 1
        return backward

    def _start(self, backward: RunningBackward, plan: BackwardPlan) -> None:
        is_alone = plan.communicates and self._group.size == 1
        if is_alone and isinstance(plan.weight, torch.Tensor) and plan.window not in self.open_windows:
            plan = plan._replace(weight=1.0, factor=1.0)  # a pass that pools with no other needs no weight
        backward.plan, packing = plan, self._packing
        is_in_sequence = plan.communicates and self._buckets.is_stream_ordered  # see Note [One sequence]
        if is_in_sequence:
            for other in _communicating:
                other.finish_schedule()
            self._shares_passes |= bool(_communicating)
            _communicating.append(self)
        packing.window = window = self._open_window(plan)
        packing.scale, packing.drops = plan.factor / window.divisor, plan.drops
        packing.packs = not is_known_to_be(packing.scale, 0) and (plan.communicates or plan.window == 0)
        is_accepted = not any(isinstance(claim, Objection) for claim in plan.claims)
        packing.is_final = (
            is_alone and is_accepted and not window.weights and is_known_to_be(packing.scale, 1)
        )
        if plan.communicates:
            packing.launches = True
            packing.header_bucket = self._reducer.header_bucket
            packing.residuals = residuals_due(self.compressor)
            packing.schedule = self._reducer.schedule
        if is_in_sequence and packing.schedule:
            self._watch.enter(self._reducer.call, counted=False)
            # Among other collectives, they wait for a tick or for the end.
            packing.launches = not (self._shares_passes or device_queue.used_in_backward)

    def _open_window(self, plan: BackwardPlan) -> Window:
        """Return the plan's window, with its sums rescaled to the divisor for this pass."""
        window, set_aside = self._windows.open(plan.window), self._packing.set_aside
        while self._zeroed:  # the other workers must get these zeros too
            if (index := self._zeroed.pop()) in set_aside:
                window.sums[index] = add_gradients(window.sums.get(index), torch.zeros_like(set_aside[index]))
        divisor = self._choose_divisor(window, plan)
        if divisor != window.divisor:
            if window.in_buckets:
                views = [self._buckets.views[index] for index in window.in_buckets]
                _torch.foreach_mul_(views, window.divisor / divisor)
            for total in window.sums.values():
                total.mul_(window.divisor / divisor)
            window.divisor = divisor
        return window

    def _choose_divisor(self, window: Window, plan: BackwardPlan) -> float:
        if isinstance(window.weight, torch.Tensor) or isinstance(plan.weight, torch.Tensor):
            return self._expected_total
        weight, summed = window.weight + plan.weight, window.summed or (plan.summed and plan.weight != 0)
        own = 1.0 if summed else weight or 1.0
        if plan.communicates and self._group.size == 1:
            return own
        if plan.divisor is not None and self._needs_true_size:
            return float(plan.divisor) or 1.0
        if plan.communicates and self._needs_true_size:
            total, any_summed = self._group.all_sum(Call(Op.TOTAL_WEIGHT), (weight, summed))
            return 1.0 if any_summed else total or 1.0
        return own if self._has_float16 else self._expected_total

    def _collect(self, window: Window, plan: BackwardPlan) -> None:
        packing = self._packing
        for bucket in self._buckets.all:
            packing.pack_waiting(bucket)
        if self.unread_weights and not is_known_to_be(packing.scale, 0):
            window.reached_by_pass.append((plan.weight, packing.seen | packing.left_in_grad))
        if packing.left_in_grad:
            packing.collect_unpacked(self._buckets.views)

    def _reduce(self, window: Window, plan: BackwardPlan, set_aside: GradientsByIndex) -> Reduction:
        agreement = self._reducer.reduce(self._packing, plan, self._owner)
        if plan.divisor is None and not isinstance(divisor := agreement.divisor, torch.Tensor):
            self._expected_total = divisor or self._expected_total
        return Reduction(agreement.source, agreement.report.dense, agreement.report.sparse, agreement.loss)

    def _abandon(self, plan: BackwardPlan) -> None:
        if self._buckets.any_launched:
            self._watch.fail(AbreastError(RAISED_TOO_LATE))
        window = self._windows.open(plan.window)
        if not window.weights:
            self._windows.close(plan.window)
        elif self._packing.seen or any(bucket.is_written for bucket in self._buckets.all):
            window.claims |= {HALF_ADDED}

    def _close(self, backward: RunningBackward, raised: bool) -> None:
        self._packing = self._idle  # or it would keep gradients alive
        if self in _communicating:
            _communicating.remove(self)
        super()._close(backward, raised)

    def _partial_sums(self, set_aside: GradientsByIndex) -> GradientsByIndex:
        if (window := self._windows.by_number.get(0)) is None:
            return {}
        sums = window.sums | {index: self._buckets.views[index] for index in window.in_buckets}
        return {index: total for index, total in sums.items() if index not in set_aside}

    def _plan_shadow(self) -> BackwardPlan:
        """Plan how a joined worker counts in the others' reduction."""
        return BackwardPlan(weight=0, factor=0, turn=None)
