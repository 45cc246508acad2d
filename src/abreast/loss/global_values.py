"""Giving a loss and its terms the global batch's values, once its backward pass is over.

An exchange has worked those out already. Without one, the weighted losses are added up with the gradients: on
the host in the reduction's header, and on a device in a small collective of their own.
"""

import array
import itertools
import operator
from collections.abc import Hashable

import torch

from abreast._util.scalars import Scalar, is_known_to_be
from abreast.comm import Call, Op
from abreast.comm.topology import Topology
from abreast.loss.exchange import Exchange
from abreast.loss.losses import Loss, Position, Verdict
from abreast.loss.watch.marks import Mixed
from abreast.loss.watch.program import Node
from abreast.loss.watch.sites import NOWHERE
from abreast.loss.watch.terms import Formula, Leaf, Number, Term

_ON_DEVICE = "has its loss on the device"
_INVERSES = {"mul": operator.truediv, "div": operator.mul, "add": operator.sub, "sub": operator.add}


class GlobalValues:
    """Follows the value of one backward pass's loss at a time."""

    def __init__(self, topology: Topology, exchange: Exchange) -> None:
        self._topology = topology
        self._workers = topology.workers
        self._exchange = exchange
        self._own: tuple[Scalar, Scalar] | None = None  # the weighted loss, and its weight
        self._totals: tuple[Scalar, Scalar] | None = None
        self._is_on_device = False  # on any worker, in the running reduction

    def begin(
        self, loss: Loss, verdict: Verdict, position: Position
    ) -> tuple[tuple[float, float], set[Hashable]]:
        """Return what the header is to add up for a loss, and the claims that go with it."""
        self._own = self._totals = None
        is_shared_out = self._workers.size > self._topology.tensor_axis.size
        if loss.root is None or verdict.pooled is not None or not (is_shared_out and _ends_a_batch(position)):
            return (0.0, 0.0), set()
        weight, unread = verdict.weighing.weight, self._exchange.unread
        if unread is None:
            weight = float(weight)
            weighted = loss.tensor.item() * weight if weight else 0.0
            if loss.tensor.dtype != torch.float64:  # as a bucket's tail would round it
                (weighted,) = array.array("f", [weighted])
            self._own = (weighted, weight)
            return (weighted, weight), set()
        self._own = (0.0, 0.0)
        if not is_known_to_be(weight, 0):
            value = loss.tensor.detach().reshape(()).to(*unread, non_blocking=True) * weight
            self._own = (value.masked_fill_(weight == 0, 0) if torch.is_tensor(weight) else value, weight)
        return (0.0, 0.0), {_ON_DEVICE}

    def hear(self, stated: frozenset[Hashable]) -> None:
        self._is_on_device = _ON_DEVICE in stated

    def after_reduction(self, on_hosts: tuple[float, float]) -> None:
        """Take the header's totals, or else add the losses up on the device. Every worker calls it."""
        self._totals, unread = on_hosts, self._exchange.unread
        if self._is_on_device and unread is not None:
            row = torch.zeros(2, dtype=unread.dtype, device=unread.device)
            for place, value in zip(row, self._own or (0.0, 0.0), strict=True):
                place.add_(value)
            self._workers.record_device_call(Call(Op.AFTER_HEADER, "the loss"))
            self._workers.transport.all_reduce(row)()
            self._totals = (row[0], row[1])
        self._is_on_device = False

    def write(self, loss: Loss, verdict: Verdict, position: Position, retain_graph: bool) -> bool:
        """Overwrite a loss and the terms that it has a gradient from, and return whether that was done."""
        root, part, pooled, own, self._own = loss.root, verdict.part, verdict.pooled, self._own, None
        if root is None or not _ends_a_batch(position):
            return False
        if isinstance(root, Mixed):  # as under a sequence split, where some workers may have a term instead
            root = Leaf.shared(loss.tensor.detach(), NOWHERE)
        if pooled is not None:
            values = [] if part is None else part.program.match(pooled.steps, pooled.values)
            values.append((root, pooled.values[-1]))
        elif own is not None and self._totals is not None:
            total, weight = self._totals
            divisor = self._topology.tensor_axis.size if verdict.weighing.summed else weight
            mean = float("nan") if is_known_to_be(divisor, 0) else total / divisor
            values = _down_the_chain([root] if part is None else part.chain or [root], mean)
        else:
            return False
        for term, value in values:
            if isinstance(term, Term) and (term is root or (term.has_graph and term.origin.batches)):
                term.overwrite(value, loss.tensor if term is root else None)
                term.is_global, term.is_retained = True, retain_graph
        return True


def _ends_a_batch(position: Position) -> bool:
    return position.communicates and not position.is_in_micro_batches


def _down_the_chain(chain: list[Term], value: Scalar) -> list[tuple[Node, Scalar]]:
    """Work out the values of a simple loss's terms, backwards from the loss's own."""
    values: list[tuple[Node, Scalar]] = [(chain[0], value)]
    for term, inner in itertools.pairwise(chain):
        assert isinstance(term, Formula)
        if isinstance(number := term.inputs[-1], Number):
            value = _INVERSES[term.name](value, number.value)
        values.append((inner, value := -value if term.name == "neg" else value))
    return values
