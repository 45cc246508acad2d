"""The strategy of `Run(bitwise=True)`: the usual means, added up in the order that `sum_tree.py` fixes.

No collective adds anything. Each worker receives its slice of every subtree's sum, and adds those itself.
"""

from typing import NamedTuple

import torch

from abreast import _torch
from abreast._util import flat_buffers
from abreast.errors import MismatchError
from abreast.parallel.bitwise import sum_tree
from abreast.parallel.bitwise.sum_tree import Span
from abreast.parallel.strategy import BackwardPlan, GradientSync, Reduction, RunningBackward
from abreast.parallel.totals import gather_totals
from abreast.parallel.window import GradientsByIndex, Window, add_gradients, summing_dtype

_BUCKET_BYTES = 1 << 22  # of gradients that travel together; small enough to stay in the cache
_ALIGNMENT = 16  # elements


class _Subtrees(NamedTuple):
    """What a worker tells the others of the subtrees in its window."""

    threads: int
    spans: list[Span]
    dense: set[int]
    sparse: dict[Span, GradientsByIndex]


class BitwiseSync(GradientSync):
    def _start(self, backward: RunningBackward, plan: BackwardPlan) -> None:
        """Add up the sums of finished chunks with their neighbours. A chunk ends when another begins."""
        backward.plan = plan
        window = self._windows.by_number.get(plan.window)
        if window is not None and plan.chunk is not None and _span_of(plan) not in window.subtrees:
            with torch.no_grad():
                sum_tree.join_siblings(window.subtrees, _add)

    def _collect(self, window: Window, plan: BackwardPlan) -> None:
        found = {index: gradient for index, p in enumerate(self._tensors) if (gradient := p.grad) is not None}
        for index in found:
            self._tensors[index].grad = None
        if not plan.weight:
            window.dropped.update(index for index, gradient in found.items() if not gradient.is_sparse)
            return
        self.before_sum(found.values())
        weighted = {}
        for index, gradient in found.items():
            full = gradient.to(summing_dtype(gradient.dtype))
            weighted[index] = full.coalesce() * plan.factor if full.is_sparse else full.mul_(plan.factor)
        span = _span_of(plan)
        window.subtrees[span] = _add(window.subtrees.get(span, {}), weighted)

    def _reduce(self, window: Window, plan: BackwardPlan, set_aside: GradientsByIndex) -> Reduction:
        sum_tree.join_siblings(window.subtrees, _add)
        totals, everyone = gather_totals(self._group, self._owner, window, plan, _describe(window))
        if len(threads := {other.threads for other in everyone}) > 1:
            raise MismatchError(
                f"bitwise=True needs the same number of threads on all workers, not {sorted(threads)}; "
                "give torch.set_num_threads a fixed number, or leave it at the 1 that Run has set"
            )
        dense = set().union(*(other.dense for other in everyone))
        scale = 1.0 if totals.summed or not totals.weight else float(1 / totals.weight)

        means: GradientsByIndex = {}
        entries = [
            (index, self._tensors[index].nbytes, self._tensors[index].dtype) for index in sorted(dense)
        ]
        for members in flat_buffers.group(entries, _BUCKET_BYTES, _BUCKET_BYTES):
            means |= self._reduce_bucket(members, window, [other.spans for other in everyone], scale)
        sparse = {span: gradients for other in everyone for span, gradients in other.sparse.items()}
        for index, total in (sum_tree.total(sparse, _add) if sparse else {}).items():
            if index not in dense:
                means[index] = (total * scale).to(self._group.device, self._tensors[index].dtype)
        for index in totals.dropped:  # plain PyTorch gives zeros for a batch with no targets
            means[index] = torch.zeros_like(self._tensors[index])
        for index, mean in means.items():
            self._tensors[index].grad = (
                add_gradients(mean, set_aside.pop(index)) if index in set_aside else mean
            )
        only_sparse = frozenset(index for index, mean in means.items() if mean.is_sparse)
        return Reduction(totals.source, frozenset(means.keys() - only_sparse), only_sparse)

    def _reduce_bucket(
        self, members: list[int], window: Window, spans: list[list[Span]], scale: float
    ) -> GradientsByIndex:
        """Average some parameters' gradients, freeing them as they leave. `spans` is by rank."""
        transport, parameters = self._group.transport, [self._tensors[index] for index in members]
        *starts, length = flat_buffers.offsets([parameter.numel() for parameter in parameters], _ALIGNMENT)
        sizes = flat_buffers.split_sizes(length, transport.size)
        like = parameters[0].new_empty(0, dtype=summing_dtype(parameters[0].dtype))

        rows = like.new_empty(len(window.subtrees), length)
        for row, gradients in zip(rows, window.subtrees.values(), strict=True):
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
        torch.mul(sum_tree.total(parts, torch.Tensor.add_), scale, out=flat.split(sizes)[transport.rank])
        transport.all_gather(flat, sizes)()
        places = zip(members, starts, parameters, strict=True)
        return {index: _torch.alias(flat, start, parameter) for index, start, parameter in places}


def _span_of(plan: BackwardPlan) -> Span:
    assert plan.chunk is not None  # the owner refuses a backward pass outside chunks
    return Span(plan.chunk.loop, 0, plan.chunk.chunk)


def _describe(window: Window) -> _Subtrees:
    sums = window.subtrees
    sparse = {span: {i: g for i, g in own.items() if g.is_sparse} for span, own in sums.items()}
    return _Subtrees(
        torch.get_num_threads(),
        spans=list(sums),
        dense={index for span, own in sums.items() for index in own.keys() - sparse[span].keys()},
        sparse={span: own for span, own in sparse.items() if own},
    )


def _add(first: GradientsByIndex, second: GradientsByIndex) -> GradientsByIndex:
    """Add two sets of gradients, using both up."""
    for index, gradient in second.items():
        total = add_gradients(first.get(index), gradient)
        first[index] = total.coalesce() if total.is_sparse else total
    return first
