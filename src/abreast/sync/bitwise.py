"""The strategy of `Run(bitwise=True)`: the same means as `ReplicatedSync`, summed as `tree.py` says.

No collective adds anything. Each worker receives its slice of every subtree's sum, and adds those itself.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from abreast import _torch, layout
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import AbreastError, MismatchError
from abreast.parameters import ParameterTable
from abreast.sync import tree
from abreast.sync.header import out_of_step
from abreast.sync.hooked import HookedSync
from abreast.sync.strategy import BackwardOwner, BackwardPlan, Reduction
from abreast.sync.tree import Span
from abreast.sync.window import RunningBackward, add_gradients

Gradients = dict[int, torch.Tensor]  # by parameter index

_BUCKET_BYTES = 1 << 22  # of gradients that travel together; small enough to stay in the cache
_ALIGNMENT = 16  # elements


@dataclass
class _Window:
    sums: dict[Span, Gradients] = field(default_factory=dict)  # of weight · ∇loss
    weight: Fraction = Fraction(0)
    summed: bool = False
    claims: frozenset[Hashable] = frozenset()
    dropped: set[int] = field(default_factory=set)  # dense gradients that had no weight


class _Outline(NamedTuple):
    """What a worker tells the others of its window."""

    turn: int | None
    steps: int
    threads: int
    weight: Fraction
    summed: bool
    claims: frozenset[Hashable]
    spans: list[Span]  # those with dense gradients
    dense: set[int]
    dropped: set[int]
    sparse: dict[Span, Gradients]


class BitwiseSync(HookedSync):
    """While a window is open, `.grad` holds a placeholder, by which `zero_grad` is noticed."""

    def __init__(self, owner: BackwardOwner, group: WorkerGroup, parameters: ParameterTable) -> None:
        super().__init__(owner, group, parameters)
        self._windows: dict[int, _Window] = {}
        self._placeholders: Gradients = {}
        self._shown: dict[int, tuple[torch.Tensor, int]] = {}  # `.grad` and its version, in open windows

    @property
    def open_windows(self) -> Collection[int]:
        return self._windows.keys()

    def discard_windows(self) -> None:
        for index in filter(self._is_local, self._placeholders):
            self._tensors[index].grad = None
        self._windows, self._placeholders, self._shown = {}, {}, {}

    def shadow(self, call: Call, values: Mapping[int, object]) -> None:
        raise AbreastError("join() does not go with bitwise=True, under which no worker runs out of data")

    def state_dict(self) -> dict[str, Any]:
        """Nothing here affects rounding. This is what a run without `bitwise` would begin with."""
        return {"expected_total": float(self._group.size), "buckets": []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It needs none."""

    def _is_local(self, index: int) -> bool:
        return index in self._placeholders and self._tensors[index].grad is self._placeholders[index]

    def _open(self) -> RunningBackward:
        self._running = backward = RunningBackward()
        self._forget_zeroed()
        for index, parameter in enumerate(self._tensors):
            if parameter.grad is not None and not self._is_local(index):
                backward.set_aside[index] = parameter.grad
            parameter.grad = None
        return backward

    def _forget_zeroed(self) -> None:
        zeroed = set()
        for index, (shown, version) in self._shown.items():
            gradient = self._tensors[index].grad
            if gradient is not shown or (_torch.version(shown) != version and not shown.to_dense().any()):
                zeroed.add(index)
        if zeroed and zeroed == self._shown.keys():
            self._windows = {}
        for window in self._windows.values() if zeroed else ():
            for gradients in window.sums.values():
                for index in zeroed & gradients.keys():
                    del gradients[index]

    def _start(self, backward: RunningBackward, plan: BackwardPlan) -> None:
        """A chunk's sum is complete, and can be added to its neighbour's, once another chunk has begun."""
        backward.plan = plan
        window = self._windows.get(plan.window)
        if window is not None and plan.leaf is not None and _span_of(plan) not in window.sums:
            with torch.no_grad():
                tree.join_siblings(window.sums, _add)

    def _abort(self, backward: RunningBackward) -> None:
        if self._running is backward:
            self._running = None
            self._show(backward.set_aside)
            if backward.plan is not None:
                self._owner.end_backward(None, raised=True)

    def _complete(self, backward: RunningBackward, plan: BackwardPlan) -> Reduction | None:
        self._running = None
        window = self._windows.setdefault(plan.window, _Window())
        try:
            self._collect(window, plan)
            if not plan.communicates:
                return None
            return self._reduce(self._windows.pop(plan.window), plan, backward.set_aside)
        finally:
            self._show(backward.set_aside)

    def _collect(self, window: _Window, plan: BackwardPlan) -> None:
        """Move this pass's gradients into the window. Half types would lose too much in a sum."""
        window.weight += Fraction(float(plan.weight))
        window.summed |= plan.summed and bool(plan.weight)
        window.claims |= plan.claims
        found = {index: gradient for index, p in enumerate(self._tensors) if (gradient := p.grad) is not None}
        if not plan.weight:
            window.dropped.update(index for index, gradient in found.items() if not gradient.is_sparse)
            return
        weighted = {}
        for index, gradient in found.items():
            self._tensors[index].grad = None
            wide = gradient.to(_wide(gradient.dtype))
            weighted[index] = wide.coalesce() * plan.factor if wide.is_sparse else wide.mul_(plan.factor)
        span = _span_of(plan)
        window.sums[span] = _add(window.sums.get(span, {}), weighted)

    def _show(self, reduced: Gradients) -> None:
        sums = [gradients for window in self._windows.values() for gradients in window.sums.values()]
        waiting = {index for gradients in sums for index in gradients}
        self._placeholders = {
            index: self._tensors[index].new_zeros(()).expand_as(self._tensors[index])
            for index in waiting - reduced.keys()
        }
        shown = self._placeholders | reduced
        for index, parameter in enumerate(self._tensors):
            parameter.grad = shown.get(index)
        self._shown = {index: (shown[index], _torch.version(shown[index])) for index in waiting}

    def _reduce(self, window: _Window, plan: BackwardPlan, reduced: Gradients) -> Reduction:
        """Adds the means to `reduced`."""
        tree.join_siblings(window.sums, _add)
        everyone = self._agree(window, plan)
        dense = set().union(*(other.dense for other in everyone))
        weight = sum(other.weight for other in everyone)
        scale = 1.0 if any(other.summed for other in everyone) or not weight else float(1 / weight)

        means: Gradients = {}
        entries = [
            (index, self._tensors[index].nbytes, self._tensors[index].dtype) for index in sorted(dense)
        ]
        for members in layout.group(entries, _BUCKET_BYTES, _BUCKET_BYTES):
            means |= self._reduce_bucket(members, window, [other.spans for other in everyone], scale)
        sparse = {span: gradients for other in everyone for span, gradients in other.sparse.items()}
        for index, total in (tree.total(sparse, _add) if sparse else {}).items():
            if index not in dense:
                means[index] = (total * scale).to(self._group.device, self._tensors[index].dtype)
        if not weight:  # plain PyTorch gives zeros for a batch with no targets
            dropped = set().union(*(other.dropped for other in everyone))
            means = {index: torch.zeros_like(self._tensors[index]) for index in dropped}
        for index, mean in means.items():
            reduced[index] = add_gradients(mean, reduced[index]) if index in reduced else mean
        source = next((rank for rank, other in enumerate(everyone) if other.weight), 0)
        only_sparse = frozenset(index for index, mean in means.items() if mean.is_sparse)
        return Reduction(source, frozenset(means.keys() - only_sparse), only_sparse)

    def _agree(self, window: _Window, plan: BackwardPlan) -> list[_Outline]:
        sums = window.sums
        sparse = {span: {i: g for i, g in own.items() if g.is_sparse} for span, own in sums.items()}
        own_outline = _Outline(
            plan.turn,
            plan.steps,
            torch.get_num_threads(),
            window.weight,
            window.summed,
            window.claims,
            spans=list(sums),
            dense={index for span, own in sums.items() for index in own.keys() - sparse[span].keys()},
            dropped=set() if window.weight else window.dropped,
            sparse={span: own for span, own in sparse.items() if own},
        )
        everyone = list(self._group.all_gather_object(Call(Op.HEADER), own_outline).values())
        if len({(other.turn, other.steps) for other in everyone}) > 1:
            raise self._group.watch.fail(out_of_step(len({other.turn for other in everyone}) == 1))
        if len(threads := {other.threads for other in everyone}) > 1:
            raise MismatchError(
                f"bitwise=True needs the same number of threads on all workers, not {sorted(threads)}; "
                "give torch.set_num_threads a fixed number, or leave it at the 1 that Run has set"
            )
        if claims := frozenset().union(*(other.claims for other in everyone)):
            self._owner.check_claims(claims)
        return everyone

    def _reduce_bucket(
        self, members: list[int], window: _Window, spans: list[list[Span]], scale: float
    ) -> Gradients:
        """`spans` is by rank. The window's gradients are freed as they leave."""
        transport, parameters = self._group.transport, [self._tensors[index] for index in members]
        *starts, length = layout.offsets([parameter.numel() for parameter in parameters], _ALIGNMENT)
        sizes = layout.split_sizes(length, transport.size)
        like = parameters[0].new_empty(0, dtype=_wide(parameters[0].dtype))

        rows = like.new_empty(len(window.sums), length)
        for row, gradients in zip(rows, window.sums.values(), strict=True):
            for index, parameter, start in zip(members, parameters, starts, strict=True):
                place = _torch.alias(row, start, parameter)
                if index in gradients:
                    place.copy_(gradients.pop(index).to_dense())
                else:
                    place.fill_(-0.0)  # adding this leaves every number as it is, and +0.0 would not
        received = [like.new_empty(len(others), sizes[transport.rank]) for others in spans]
        transport.all_to_all(received, rows.split(sizes, 1))()
        parts = {
            span: part
            for others, block in zip(spans, received, strict=True)
            for span, part in zip(others, block, strict=True)
        }
        flat = parameters[0].new_empty(length)
        torch.mul(tree.total(parts, torch.Tensor.add_), scale, out=flat.split(sizes)[transport.rank])
        transport.all_gather(flat, sizes)()
        places = zip(members, starts, parameters, strict=True)
        return {index: _torch.alias(flat, start, parameter) for index, start, parameter in places}


def _span_of(plan: BackwardPlan) -> Span:
    assert plan.leaf is not None  # the owner refuses a backward pass outside chunks
    return Span(plan.leaf.loop, 0, plan.leaf.chunk)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _add(first: Gradients, second: Gradients) -> Gradients:
    """It uses both up."""
    for index, gradient in second.items():
        total = add_gradients(first.get(index), gradient)
        first[index] = total.coalesce() if total.is_sparse else total
    return first
