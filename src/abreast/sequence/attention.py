"""Attention over sequence shards, in the manner of DeepSpeed-Ulysses (Jacobs et al., 2023)."""

import itertools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from abreast import _torch
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.differentiable import Route, all_to_all
from abreast.errors import ShapeError
from abreast.layout import split_sizes
from abreast.sequence.groups import workers_of
from abreast.sequence.reshard import check_alike, describe


@_torch.eager
def sequence_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> torch.Tensor:
    """`scaled_dot_product_attention` over `[batch, heads, local length, dim]` shards.

    Every worker of `group` (default: all) must call it, with its contiguous part of the sequence.
    `key` and `value` may have fewer heads than `query`. `attn_mask` covers the whole sequence, is
    the same on all workers, and may be combined with `is_causal`.
    """
    workers = workers_of(group, query.device)
    mask_shape = None if attn_mask is None else tuple(attn_mask.shape)
    kind = f"{describe(query, key, value)}, is_causal={bool(is_causal)}, mask {mask_shape}"
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    everyone = list(workers.all_gather_object(Call(Op.SEQUENCE_ATTENTION), (kind, shapes)).values())
    check_alike("sequence_attention", everyone, free_axis=2)
    for _, other in everyone:
        _check_shapes(*other)
    query_lengths, key_lengths = ([other[i][2] for _, other in everyone] for i in (0, 1))
    batch, heads = query.shape[:2]
    full = (batch, heads, sum(query_lengths), sum(key_lengths))
    if mask_shape is not None and not _broadcasts(mask_shape, full):
        raise ShapeError(
            f"attn_mask has shape {mask_shape}, which does not broadcast to {full}; "
            "give the mask of the whole sequence, not of this worker's part"
        )

    # Each worker takes some query heads, and whichever key/value heads those use.
    ratio = heads // key.shape[1]
    counts = split_sizes(heads, workers.size)
    query_heads = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    key_heads = [(low // ratio, -(-high // ratio)) if high > low else (0, 0) for low, high in query_heads]
    wanted = [(query, query_heads), (key, key_heads), (value, key_heads)]
    if query_lengths == key_lengths:
        query, key, value = _to_heads(wanted, query_lengths, workers)
    else:
        (query,) = _to_heads(wanted[:1], query_lengths, workers)
        key, value = _to_heads(wanted[1:], key_lengths, workers)

    low, high = query_heads[workers.rank]
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
        attn_mask = attn_mask if attn_mask.shape[1] == 1 else attn_mask[:, low:high]
        if is_causal:
            causal = torch.ones(full[2:], dtype=torch.bool, device=query.device).tril_()
            attn_mask = (
                attn_mask & causal if attn_mask.dtype == torch.bool else attn_mask.where(causal, -math.inf)
            )
            is_causal = False
    if high == low:  # fewer heads than workers; the empty result keeps this one in the backward all-to-alls
        result = query[..., :1] * key.sum() * value.sum(2, keepdim=True)
    else:
        regular = key.shape[1] == 1 or (low % ratio == 0 and high % ratio == 0)
        # On accelerators, only the kernels for half precision without a mask take grouped heads.
        fused = query.device.type == "cpu" or (attn_mask is None and query.element_size() == 2)
        if ratio > 1 and not (regular and fused):
            index = torch.arange(low, high, device=query.device) // ratio - low // ratio
            key, value = key.index_select(1, index), value.index_select(1, index)
        grouped = key.shape[1] != query.shape[1]
        result = F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, bool(is_causal), scale=scale, enable_gqa=grouped
        )
    if torch.is_autocast_enabled(query.device.type) and result.dtype != torch.float64:
        result = result.to(torch.get_autocast_dtype(query.device.type))  # also where there were no heads
    # As [batch, length, heads, dim], which is how the output projection wants it.
    route = Route(1, query_lengths, 2, counts)
    return all_to_all(result.transpose(1, 2), workers.transport, route).transpose(1, 2)


def _to_heads(
    wanted: list[tuple[torch.Tensor, list[tuple[int, int]]]], lengths: list[int], workers: WorkerGroup
) -> list[torch.Tensor]:
    """From all heads of some tokens to some heads of all tokens, for several tensors in one all-to-all."""
    if workers.size == 1:
        return [tensor for tensor, _ in wanted]
    # [batch, local length, heads · dim] for each receiver and tensor
    parts = [
        [t[:, slice(*spans[r])].transpose(1, 2).flatten(2) for t, spans in wanted]
        for r in range(workers.size)
    ]
    widths = [[part.shape[2] for part in row] for row in parts]
    packed = torch.cat([part for row in parts for part in row], dim=2)
    received = all_to_all(packed, workers.transport, Route(2, [sum(row) for row in widths], 1, lengths))
    return [
        part.unflatten(2, (spans[workers.rank][1] - spans[workers.rank][0], tensor.shape[3])).transpose(1, 2)
        for part, (tensor, spans) in zip(
            received.split_with_sizes(widths[workers.rank], 2), wanted, strict=True
        )
    ]


def _check_shapes(query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]) -> None:
    fits = len(query) == len(key) == len(value) == 4 and key[:3] == value[:3] and key[1] > 0
    if not (fits and query[0] == key[0] and query[3] == key[3] and query[1] % key[1] == 0):
        raise ShapeError(
            f"query, key and value have the shapes {query}, {key} and {value}; each must be "
            "[batch, heads, local length, dim], with the query's heads a multiple of the others'"
        )


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= 4 and all(
        size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False)
    )
