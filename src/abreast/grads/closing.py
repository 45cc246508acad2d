"""The end of a window: agreeing with the others, summing what is left, and putting means in `.grad`.

Three ways out. A dense gradient goes through its bucket. One that comes after its bucket has left
(reentrant checkpointing) gets an all-reduce of its own. Sparse ones are gathered.
"""

import torch

from abreast import _torch
from abreast.comm import Team
from abreast.grads.bucket import Bucket
from abreast.grads.buckets import Buckets
from abreast.grads.header import Agreement, Header, Report
from abreast.grads.window import BackwardPass, Intent, Window, add


class Closer:
    """`parameters` and `names` are the reducer's own lists, which grow."""

    def __init__(
        self, team: Team, buckets: Buckets, parameters: list[torch.Tensor], names: list[str]
    ) -> None:
        self._team = team
        self._buckets = buckets
        self._parameters = parameters
        self._names = names
        self._header = Header(team)
        self._all_used = False
        self._ordered_for: tuple[Report, Bucket | None] | None = None

    @property
    def rider(self) -> Bucket | None:
        """The bucket that carries the next header, if any. On an accelerator, reading it would sync."""
        buckets = self._buckets
        rides = self._all_used and not (self._team.joining or buckets.compressor)
        return buckets.rider if rides and self._team.device.type == "cpu" else None

    def close(self, current: BackwardPass, intent: Intent) -> Agreement:
        window, buckets, own = current.window, self._buckets, self._report(current, intent)
        if current.rider is None:
            if buckets.hooked and not self._team.joining:  # others may be waiting inside their hooks
                buckets.launch_rest(window, current.carry, None)
            agreed = self._header.send(window.weight, intent.turn, own)
        else:
            self._header.write(current.rider.tail, window.weight, intent.turn or 0, own)
            buckets.launch_rest(window, current.carry, None)
            buckets.wait()
            agreed = self._header.read(current.rider.tail, own)
        union = agreed.report
        late = {index: window.loose.pop(index) for index in own.late} if own.late else {}
        if union.homeless:
            buckets.add(union.homeless - (union.sparse - union.dense), self._parameters, self._names)
        if current.rider is None or union.homeless:
            buckets.launch_rest(window, current.carry, None if buckets.hooked else union.dense)
            buckets.finish(union.dense, self._names)
        self._deliver(current, agreed, late)
        self._plan_next(union)
        return agreed

    def _report(self, current: BackwardPass, intent: Intent) -> Report:
        window, homes = current.window, self._buckets.of
        has_weight = window.weight > 0 and intent.turn is not None
        if not (window.loose or window.dropped):
            return Report(has_weight, tuple(current.ready), frozenset(window.filled))
        sparse = frozenset(index for index, tensor in window.loose.items() if tensor.is_sparse)
        loose = window.loose.keys() - sparse
        homeless: set[int] = set()
        if self._buckets.needed and not loose <= homes.keys():
            homeless = loose | {index for index, p in enumerate(self._parameters) if p.requires_grad}
        return Report(
            has_weight=has_weight,
            ready=tuple(current.ready),
            dense=frozenset(window.filled | loose),
            sparse=sparse,
            dropped=frozenset(() if window.weight else window.dropped),
            late=frozenset(index for index in loose if index in homes and homes[index].launched),
            homeless=frozenset(homeless - homes.keys() - sparse),
        )

    def _deliver(self, current: BackwardPass, agreed: Agreement, late: dict[int, torch.Tensor]) -> None:
        """Turn the sums into means, and put them in `.grad` on top of what was there."""
        window, buckets, parameters, union = current.window, self._buckets, self._parameters, agreed.report
        correction = window.unit / agreed.total if agreed.total else 0.0
        in_buckets = correction * (self._team.size if buckets.hooked else 1)
        if in_buckets != 1 and (flats := [bucket.flat for bucket in buckets.all if bucket.launched]):
            _torch.foreach_mul_(flats, in_buckets)
        extras = self._sum_outside_buckets(window, union, late) if union.late or union.sparse else {}
        if not agreed.total:
            # Plain PyTorch gives zeros for a batch with no targets, and optimizers do step on them.
            for index in union.dense | union.dropped:
                parameters[index].grad = torch.zeros_like(parameters[index])
            return
        for index in union.dense if buckets.views else ():
            if parameters[index].grad is None:
                parameters[index].grad = buckets.views[index]
        for index, extra in (extras if buckets.needed else window.loose).items():
            extra = extra if correction == 1 else extra * correction
            parameters[index].grad = add(parameters[index].grad, extra)
        for index in current.carry.keys() & (union.dense | union.sparse) if current.carry else ():
            parameters[index].grad = add(parameters[index].grad, current.carry.pop(index))

    def _sum_outside_buckets(
        self, window: Window, union: Report, late: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        sums: dict[int, torch.Tensor] = {}
        for index in sorted(union.late):
            self._buckets.of[index].held = True
            like = self._parameters[index]
            sums[index] = late[index].contiguous() if index in late else like.new_zeros(like.shape)
            self._team.data.all_reduce(sums[index])()
        if union.sparse and self._buckets.needed:
            gathered: dict[int, torch.Tensor] = {}
            for parts in self._team.exchange("backward (sparse)", window.loose).values():
                for index, part in parts.items():
                    gathered[index] = add(gathered.get(index), part)
            for index, total in gathered.items():
                # An accelerator adds repeated rows in any order, which would round replicas differently.
                sums[index] = add(sums.get(index), total.coalesce().to(self._team.device))
        return sums

    def _plan_next(self, union: Report) -> None:
        """Expect the next reduction to be like this one."""
        buckets = self._buckets
        if not buckets.hooked and (union.homeless or self._ordered_for != (union, self.rider)):
            self._all_used = all(not union.dense.isdisjoint(bucket.views) for bucket in buckets.all)
            self._ordered_for = (union, self.rider)
            buckets.reorder(union.ready, self.rider)
