"""Moving the gradients of one backward pass from `.grad` into the buckets, or else into the window."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from abreast import _torch
from abreast._util.scalars import Scalar, is_known_to_be
from abreast.compression.protocol import Residuals
from abreast.parallel.replicated.bucket import Bucket
from abreast.parallel.window import GradientsByIndex, Window, add_gradients


@dataclass(slots=True, eq=False)
class Packing:
    """How one backward pass fills the buckets, and how far it has come."""

    parameters: list[torch.Tensor]
    set_aside: GradientsByIndex  # the reduced gradients that were in `.grad` before the pass
    before_sum: Callable[[Iterable[torch.Tensor]], None]  # as in `GradientSync`
    window: Window = field(init=False)  # set with the rest once the pass has a plan
    scale: Scalar = 0.0  # turns autograd's gradients into the window's
    drops: torch.Tensor | None = None  # as in `BackwardPlan`; a scale of 0 would keep a NaN
    packs: bool = False  # whether gradients go straight into the buckets
    is_final: bool = False  # whether they are the means already, as those of a lone worker's only pass
    launches: bool = False  # whether a bucket leaves as soon as it is full
    schedule: int | None = None  # see Note [The schedule]
    header_bucket: Bucket | None = None  # waits for the end, to carry the header
    residuals: Residuals | None = None  # a compressor's, to be added while packing
    seen: set[int] = field(default_factory=set)  # parameters whose buckets have counted them
    left_in_grad: set[int] = field(default_factory=set)  # gradients that are collected at the end
    ticks: int = 0  # so far; see Note [Ticks]
    # Each full bucket's number, with `ticks` as it stood then.
    fill_order: list[tuple[int, int]] = field(default_factory=list)

    def pack(self, bucket: Bucket, indices: Iterable[int]) -> None:
        """Move gradients into their bucket, and point `.grad` at their places there."""
        bucket.begin_writing(self.set_aside)
        parameters = self.parameters
        gradients = {index: gradient for index in indices if (gradient := parameters[index].grad) is not None}
        if self.drops is not None:
            for gradient in gradients.values():
                gradient.masked_fill_(self.drops, 0)
        bucket.pack(gradients, self.scale, self.window.in_buckets, self.residuals)
        for index in gradients:
            parameters[index].grad = bucket.views[index]

    def pack_waiting(self, bucket: Bucket) -> None:
        """Pack the small gradients, which wait in `.grad` to be copied together."""
        if bucket.unpacked:
            self.pack(bucket, bucket.unpacked)
            bucket.unpacked = []

    def add_to_earlier(self, index: int, gradient: torch.Tensor) -> bool:
        """On a worker with no buckets, add a gradient at once to an earlier one, and say if there was one.

        Waiting for the end of the pass would hold all gradients twice.
        """
        if is_known_to_be(self.scale, 0):
            return False
        earlier = (self.set_aside if self.is_final else self.window.sums).get(index)
        if earlier is None or earlier.is_sparse or gradient.is_sparse:
            return False
        if _torch.has_foreign_hooks(self.parameters[index]):  # which must still find it in `.grad`
            return False
        if self.drops is not None:
            gradient.masked_fill_(self.drops, 0)
        if isinstance(self.scale, torch.Tensor):
            earlier.addcmul_(gradient, self.scale)
        else:
            earlier.add_(gradient, alpha=self.scale)
        if self.is_final:
            self.window.in_buckets.add(index)
        self.parameters[index].grad = None
        self.seen.add(index)
        return True

    def collect_unpacked(self, bucket_views: GradientsByIndex) -> None:
        """Move the gradients that no bucket could take into the window's `sums`."""
        sums, scale, drops = self.window.sums, self.scale, self.drops
        for index in self.left_in_grad:
            gradient, self.parameters[index].grad = self.parameters[index].grad, None
            # A sparse gradient travels through the hosts, so reading the device costs nothing more.
            if gradient is None or (gradient.is_sparse and drops is not None and drops.item()):
                continue
            if is_known_to_be(scale, 0):
                if not gradient.is_sparse:
                    self.window.dropped.add(index)
                continue
            if gradient is bucket_views.get(index):
                gradient = gradient.clone()
            if drops is not None and not gradient.is_sparse:
                gradient.masked_fill_(drops, 0)
            if not is_known_to_be(scale, 1):
                # Autograd does not copy the values of a sparse gradient, which others may share.
                gradient = gradient * scale if gradient.is_sparse else gradient.mul_(scale)
            sums[index] = add_gradients(sums.get(index), gradient)
