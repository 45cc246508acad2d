"""The end of a window: agreeing with the others, summing what is left, and putting means in `.grad`.

A dense gradient goes through its bucket. One that comes after its bucket has left
(reentrant checkpointing) gets an all-reduce of its own. Sparse ones are gathered.
"""

import torch

from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Scalar, is_known_to_be
from abreast.comm import Call, Op, WorkerGroup
from abreast.parallel import totals
from abreast.parallel.replicated.bucket import Bucket
from abreast.parallel.replicated.bucket_list import Buckets
from abreast.parallel.replicated.header import Agreement, GradientReport, Header
from abreast.parallel.replicated.packing import Packing
from abreast.parallel.strategy import BackwardOwner, BackwardPlan
from abreast.parallel.window import Window, add_gradients


class Reducer:
    """Completes the reduction of one window, once its last backward pass has ended."""

    def __init__(
        self, group: WorkerGroup, buckets: Buckets, parameters: ParameterTable, model: int | None = None
    ) -> None:
        self.buckets = buckets
        self.call = Call(Op.HEADER, number=model)  # `model` numbers the reducer, where several share a group
        self._header = Header(group, self.call)
        self._group = group
        self._transport = buckets.transport
        self._parameters = parameters.tensors
        self.weight_dtype = torch.float32  # of weights on the device, which may have no wider type
        self._all_buckets_used = False  # in the latest reduction
        self._ordered_for: tuple[GradientReport, Bucket | None] | None = None

    @property
    def header_bucket(self) -> Bucket | None:
        """The bucket that carries the next header, or None if that needs a message of its own.

        Such a bucket leaves before the workers have agreed, and so do all others, used or not. Joined
        workers would not know of it, a compressor would round it, and reading it would stall a device.
        """
        possible = not self.buckets.is_stream_ordered and self.buckets.compressor is None
        if possible and self._all_buckets_used and not self._group.inside_join:
            return self.buckets.last_wide_bucket
        return None

    @property
    def schedule(self) -> int | None:
        """How many buckets every worker launches before the next header; None if each launches what it has.

        Joined workers learn of a reduction only from its header.
        """
        if not self.buckets.is_stream_ordered:
            return None
        return 0 if self._group.inside_join else self.buckets.num_scheduled

    def reduce(self, packing: Packing, plan: BackwardPlan, owner: BackwardOwner) -> Agreement:
        window, buckets, own = packing.window, self.buckets, self._report(packing, plan)
        packing.before_sum(window.sums.values())
        agreement = self._agree(packing, plan, own)
        union = agreement.report
        late = {index: window.sums.pop(index) for index in own.late}
        if union.need_bucket:
            only_sparse = union.sparse - union.dense
            buckets.add(union.need_bucket - only_sparse)
        if packing.header_bucket is None or union.need_bucket:
            self._launch_rest(packing, union)
            buckets.finish(union.dense)
        if union.weight_is_on_device:
            agreement = self._agree_on_device(window, own, agreement)
        if plan.divisor is not None:
            agreement = agreement._replace(total_weight=plan.divisor)
        self._expect_again(union)
        if union.claims:
            owner.check_claims(union.claims)
        self._write_means(packing, agreement, late)
        return agreement

    def _agree(self, packing: Packing, plan: BackwardPlan, own: GradientReport) -> Agreement:
        weight, bucket = packing.window.weight, packing.header_bucket
        if isinstance(weight, torch.Tensor):
            weight = 0.0
        if packing.schedule:
            self.buckets.launch_all(packing, packing.schedule)
        if bucket is None:
            return self._header.send(weight, plan, own)
        self._header.write(bucket.tail, weight, plan, own)
        self.buckets.launch_all(packing)
        self.buckets.wait()
        return self._header.read(bucket.tail, weight, plan, own)

    def _agree_on_device(self, window: Window, own: GradientReport, agreement: Agreement) -> Agreement:
        """Add to an agreement what only the devices know: the total weight, and which weights are 0."""
        group, union = self._group, agreement.report
        total, source = totals.sum_on_device(group, window.weight, self.weight_dtype, own.has_weight)
        # What only passes of weight 0 have reached gets no gradient. Only that is worth a wait.
        if union.is_uneven and total > 0:
            dense = union.dense & totals.reached_with_weight(group, window, self.call.number)
            union = union._replace(dense=dense, dropped=union.dense - dense)
        return Agreement(total, union, source, agreement.loss)

    def _launch_rest(self, packing: Packing, union: GradientReport) -> None:
        self.buckets.launch_used(packing, union.dense)

    def _bucket_correction(self, correction: Scalar) -> Scalar:
        """Return the factor that turns a bucket into the mean, where `correction` does so for a plain sum."""
        return correction

    def _report(self, packing: Packing, plan: BackwardPlan) -> GradientReport:
        window, bucket_of = packing.window, self.buckets.of
        has_weight = not is_known_to_be(window.weight, 0) and plan.turn is not None
        usual = GradientReport(
            has_weight,
            tuple(packing.fill_order),
            frozenset(window.in_buckets),
            summed=window.summed,
            weight_is_on_device=isinstance(window.weight, torch.Tensor),
            is_uneven=window.has_uneven_passes,
            claims=window.claims,
        )
        if not (window.sums or window.dropped):
            return usual
        sparse = frozenset(index for index, tensor in window.sums.items() if tensor.is_sparse)
        unpacked = window.sums.keys() - sparse
        need_bucket: set[int] = set()
        if self.buckets.needed and not unpacked <= bucket_of.keys():
            # Make room for all at once, so that parameters which are used later get no tiny buckets.
            need_bucket = unpacked | {index for index, p in enumerate(self._parameters) if p.requires_grad}
        return usual._replace(
            dense=usual.dense | unpacked,
            sparse=sparse,
            dropped=frozenset(window.dropped if is_known_to_be(window.weight, 0) else ()),
            late=frozenset(index for index in unpacked if index in bucket_of and bucket_of[index].launched),
            need_bucket=frozenset(need_bucket - bucket_of.keys() - sparse),
        )

    def _write_means(self, packing: Packing, agreement: Agreement, late: dict[int, torch.Tensor]) -> None:
        """Turn the sums into means, and put them in `.grad` on top of what was there."""
        window, union = packing.window, agreement.report
        buckets, parameters = self.buckets, self._parameters
        correction = totals.ratio(window.divisor, divisor := agreement.divisor)
        buckets.scale_launched(self._bucket_correction(correction))
        others = self._sum_outside_buckets(window, union, late)
        if is_known_to_be(divisor, 0):
            # Plain PyTorch gives zeros for a batch with no targets, and optimizers do step on them.
            for index in union.dense | union.dropped:
                parameters[index].grad = torch.zeros_like(parameters[index])
            return
        for index in union.dropped & window.in_buckets:
            if index not in union.dense:
                parameters[index].grad = None
        if buckets.needed:
            for index in union.dense:
                if parameters[index].grad is None:
                    parameters[index].grad = buckets.views[index]
        for index, total in others.items():
            if index not in union.dense and not total.is_sparse and index not in union.sparse:
                continue
            mean = total if is_known_to_be(correction, 1) else (total * correction).to(total.dtype)
            parameters[index].grad = add_gradients(parameters[index].grad, mean)
        if packing.set_aside:
            for index in packing.set_aside.keys() & (union.dense | union.sparse):
                parameters[index].grad = add_gradients(parameters[index].grad, packing.set_aside.pop(index))

    def _sum_outside_buckets(
        self, window: Window, union: GradientReport, late: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        if not self.buckets.needed:
            return window.sums
        sums: dict[int, torch.Tensor] = {}
        for index in sorted(union.late):
            self.buckets.of[index].waits_for_end = True
            like = self._parameters[index]
            sums[index] = late[index].contiguous() if index in late else like.new_zeros(like.shape)
            self._transport.all_reduce(sums[index])()
        if union.sparse:
            call = Call(Op.AFTER_HEADER, "sparse", self.call.number)
            gathered: dict[int, torch.Tensor] = {}
            for parts in self._group.all_gather_object(call, window.sums).values():
                for index, part in parts.items():
                    gathered[index] = add_gradients(gathered.get(index), part)
            for index, total in gathered.items():
                # An accelerator adds repeated rows in any order, which would round replicas differently.
                sums[index] = add_gradients(sums.get(index), total.coalesce().to(self._group.device))
        return sums

    def _expect_again(self, union: GradientReport) -> None:
        """Set the schedule and the order of the buckets for a next reduction like this one."""
        buckets = self.buckets
        is_settled = not buckets.is_stream_ordered or buckets.num_scheduled == len(buckets.all)
        if union.need_bucket or self._ordered_for != (union, self.header_bucket) or not is_settled:
            if buckets.is_stream_ordered:
                buckets.update_schedule(union.dense)
            self._all_buckets_used = all(not union.dense.isdisjoint(bucket.views) for bucket in buckets.all)
            self._ordered_for = (union, self.header_bucket)
            buckets.reorder(union.fill_order, last=self.header_bucket)


class CommHookReducer(Reducer):
    """A reducer for DDP's communication hooks, which see every bucket in a fixed order, and return means."""

    @property
    def schedule(self) -> int | None:
        """All buckets are scheduled, since on any transport the others may be blocked inside their hooks."""
        return 0 if self._group.inside_join else len(self.buckets.all)

    def _launch_rest(self, packing: Packing, union: GradientReport) -> None:
        self.buckets.launch_all(packing)

    def _bucket_correction(self, correction: Scalar) -> Scalar:
        return correction * self._group.size

    def _expect_again(self, union: GradientReport) -> None:
        """Keep the order as it is."""
