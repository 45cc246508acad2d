"""Putting a sharded tensor together."""

import torch

from abreast._util import shards
from abreast.comm.group import WorkerGroup


def assemble(workers: WorkerGroup, tensor: torch.Tensor, receiver: int | None = None) -> torch.Tensor:
    """Put a sharded tensor together on all workers, or only on `receiver`, leaving the others an empty one.

    It sends no message, so all workers must have agreed to call it. A plain tensor is returned as it is.
    """
    if not shards.is_sharded(tensor):
        return tensor
    own, boxes, ranks = (
        shards.local(tensor).detach().to(workers.device),
        shards.holders(tensor),
        range(workers.size),
    )
    nothing = own.new_empty(0)
    receives = receiver in (None, workers.rank)
    whole = own.new_empty(tensor.shape) if receives else nothing
    incoming = [whole[boxes[rank]] if receives and rank in boxes else nothing for rank in ranks]
    outgoing = [own if workers.rank in boxes and receiver in (None, rank) else nothing for rank in ranks]
    workers.transport.all_to_all(_empty_as(nothing, incoming), _empty_as(nothing, outgoing))()
    return whole


def _empty_as(nothing: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Replace empty tensors with `nothing`, since copying between their different shapes would fail."""
    return [tensor if tensor.numel() else nothing for tensor in tensors]
