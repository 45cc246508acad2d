"""Noticing a run in which all workers compute the same batches, so that more of them gain nothing."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch

from abreast._util.checksums import checksums
from abreast._util.nested import tensors_inside
from abreast._util.shards import is_sharded
from abreast.comm.topology import Topology
from abreast.errors import say
from abreast.loss.batches import Origin

_REDUCTIONS = 2  # the first ones, in which inputs are compared
_MESSAGE = (
    "all workers compute the same batches, so together they are no faster than one. Give each global batch "
    "to run.share, which returns this worker's share of it, or take the batches from a prepared loader"
)


class _Inputs(NamedTuple):
    """A claim: a checksum of what a worker's models have been given since the last reduction."""

    checksum: int


class SameBatches:
    """Compares the inputs of the first updates, where no loader has split them."""

    def __init__(self, topology: Topology) -> None:
        self._speaks = topology.workers.rank == 0
        self._reductions_left = _REDUCTIONS if topology.data_size > 1 else 0
        self._sums: list[int] = []

    def note_forward(self, inputs: object, origin: Origin) -> None:
        if self._reductions_left and torch.is_grad_enabled() and _is_unsplit(origin):
            tensors = (own for own in tensors_inside(inputs) if own.layout is torch.strided)
            self._sums += checksums(own for own in tensors if not (is_sharded(own) or own.is_nested)).tolist()

    def claims(self, origin: Origin) -> list[Hashable]:
        """Return the claims of a backward pass that is about to communicate."""
        sums, self._sums = self._sums, []
        return [_Inputs(hash(tuple(sums)))] if sums and _is_unsplit(origin) else []

    def hear(self, stated: Collection[Hashable]) -> None:
        if not self._reductions_left:
            return
        are_same = sum(isinstance(claim, _Inputs) for claim in stated) == 1
        self._reductions_left = self._reductions_left - 1 if are_same else 0
        if are_same and not self._reductions_left and self._speaks:
            say(_MESSAGE)


def _is_unsplit(origin: Origin) -> bool:
    return not any(batch.origin.source.shared for batch in origin.batches)
