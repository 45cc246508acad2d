"""Clipping gradients by their norm. Only sharded gradients need communication for that."""

import functools
import math
from collections.abc import Iterable

import torch

from abreast import _torch
from abreast._util import shards
from abreast.comm import Call, Op, WorkerGroup


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float,
    workers: WorkerGroup | None = None,
) -> torch.Tensor:
    """Clip as torch's function does, but also take sparse gradients, and a mix of sharded and plain ones.

    Sharded gradients need the `workers` that hold them.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm!r} is not valid; use 0 or more")
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
    if workers is not None and any(map(shards.is_sharded, gradients)):
        norm = _norm_of_shards(workers, gradients, norm_type)
    elif any(gradient.is_sparse for gradient in gradients):
        norm = torch.nn.utils.get_total_norm(list(map(_values, gradients)), norm_type)
    else:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    own = list(map(shards.local, gradients))
    for device in {gradient.device for gradient in own}:
        _torch.foreach_mul_([gradient for gradient in own if gradient.device == device], factor.to(device))
    return norm


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else shards.local(gradient)


def _norm_of_shards(workers: WorkerGroup, gradients: list[torch.Tensor], norm_type: float) -> torch.Tensor:
    """Compute the total norm from the workers' norms, counting each shard on the first worker that has it."""
    own = [_values(gradient) for gradient in gradients if shards.is_holder(gradient, workers.rank)]
    own = [shard for shard in own if shard.numel()]
    dtype = functools.reduce(torch.promote_types, (gradient.dtype.to_real() for gradient in gradients))
    if own:
        norm = torch.nn.utils.get_total_norm(own, norm_type).to(workers.device, dtype)
    else:
        norm = torch.full((), math.inf if float(norm_type) < 0 else 0, dtype=dtype, device=workers.device)
    workers.record_device_call(Call(Op.CLIP))
    return torch.linalg.vector_norm(workers.transport.all_gather_stacked(norm), float(norm_type))
