"""Putting the workers' results back together, as one process would have had them."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.topology import Topology
from abreast.data.passes import Pass
from abreast.data.ticket import Ticket
from abreast.errors import AbreastError, MismatchError
from abreast.nested import children, leaves, map_tensors, rebuild

_ARRAYS = (torch.Tensor, np.ndarray)


class _Part(NamedTuple):
    """One worker's value, and what it was computed from."""

    value: Any
    rows: int | None  # handed to that worker; None outside a loop
    num_real: int  # these come first
    after_loop: bool = False  # then the counts are of the whole pass
    handed: list[list[int]] | None = None  # and these are its runs of [rows, real rows, turns]

    def child(self, key: Any) -> "_Part":
        return self._replace(
            value=self.value[key] if hasattr(self.value, "__getitem__") else getattr(self.value, key)
        )


def gather(value: object, topology: Topology, ticket: Ticket | None, finished: Pass | None) -> Any:
    """The value comes from the batch of `ticket`, or else from all batches of a `finished` pass."""
    group = topology.workers
    if ticket is not None:
        own = _Part(value, ticket.length, ticket.num_real)
    elif finished is not None:
        own = _Part(value, finished.handouts.rows, finished.handouts.num_real, True, finished.handouts.runs)
    else:
        own = _Part(value, None, 0)
    # Of the workers that share sequences, the first speaks for all.
    replies = group.all_gather_object(Call(Op.GATHER), own if topology.sequence.rank == 0 else None)
    result = _merge([part for part in replies.values() if part is not None])
    return result if group.device.type == "cpu" else map_tensors(lambda t: t.to(group.device), result)


def mean(value: Any, weight: float, group: WorkerGroup) -> torch.Tensor:
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
    replies = group.all_gather_object(Call(Op.MEAN), (tensor.tolist(), weight))
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    parts = [(torch.tensor(v, dtype=wide, device="cpu"), w) for v, w in replies.values() if w]
    if len({part.shape for part, _ in parts}) > 1:
        raise MismatchError(f"mean got the shapes {[tuple(p.shape) for p, _ in parts]}; they must be equal")
    total = sum(w for _, w in parts)
    result = sum((part * w for part, w in parts), torch.zeros((), dtype=wide, device="cpu")) / total
    dtype = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.float64
    if not isinstance(value, torch.Tensor) or dtype != tensor.dtype:
        return result  # of numbers and counts: in float64, which not every device has
    return result.to(group.device, dtype)


def _merge(parts: list[_Part]) -> Any:
    values = [part.value for part in parts]
    first = values[0]
    if all(isinstance(value, _ARRAYS) for value in values):
        return _merge_arrays(parts)
    if all(value is None for value in values):
        return None
    if all(isinstance(value, (list, tuple)) for value in values) and _holds_samples(parts):
        return type(first)(item for rows in _real_rows(parts) for item in rows)
    keys = [None if (items := children(value)) is None else items.keys() for value in values]
    if all(own is None for own in keys) and not any(isinstance(value, _ARRAYS) for value in values):
        return [part.value for part in parts if _counts(part)]
    if keys[0] is None or any(own != keys[0] for own in keys):
        found = [
            type(v).__name__ + (f" of {list(k)}" if k else "") for v, k in zip(values, keys, strict=True)
        ]
        raise MismatchError(f"gather got differently built values, {found}; build them alike on all workers")
    return rebuild(first, {key: _merge([part.child(key) for part in parts]) for key in keys[0]})


def _merge_arrays(parts: list[_Part]) -> Any:
    if all(part.value.ndim for part in parts):
        arrays = _real_rows(parts)
    else:
        arrays = [_real(p) if p.value.ndim else p.value[None][: int(_counts(p))] for p in parts]
    # An empty part may well have lost its dtype or its other axes, as `torch.tensor([])` has.
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len({tuple(array.shape[1:]) for array in arrays}) > 1:
        raise MismatchError(
            f"gather got the shapes {[tuple(a.shape) for a in arrays]}, which differ beyond the first axis; "
            "pad them to one width, or gather a list with one tensor per sample"
        )
    return torch.cat(arrays) if isinstance(arrays[0], torch.Tensor) else np.concatenate(arrays)


def _counts(part: _Part) -> bool:
    """For a single value, which stands for the worker's whole batch."""
    return part.rows is None or part.after_loop or part.num_real > 0


def _real_rows(parts: list[_Part]) -> list[Any]:
    """In the data's order. Results that were kept from a whole pass are put back turn by turn."""
    for column in (0, 1):  # a row for each that was handed out, or for each real one
        if all(p.handed and len(p.value) == (p.rows, p.num_real)[column] for p in parts):
            pieces = []
            for part in parts:
                turns = [run for run in part.handed or () for _ in range(run[2])]
                starts = itertools.accumulate((turn[column] for turn in turns), initial=0)
                pieces.append(
                    [part.value[start : start + turn[1]] for start, turn in zip(starts, turns, strict=False)]
                )
            return [piece for turn in itertools.zip_longest(*pieces) for piece in turn if piece is not None]
    return [_real(part) for part in parts]


def _real(part: _Part) -> Any:
    value, rows, num_real, after_loop, _ = part
    if rows is None or rows == num_real or (len(value) == num_real and (after_loop or num_real)):
        return value
    if after_loop:
        raise AbreastError(
            "gather was called after a loop in which a worker got a filler or padding, whose rows cannot "
            "be told from real ones any more; gather inside the loop, batch by batch"
        )
    if num_real and len(value) % rows:
        raise AbreastError(
            f"gather got {len(value)} rows for a batch of {rows} of which {num_real} are real, so it "
            "cannot tell which to drop; give one row per sample, or only the real samples' rows"
        )
    return value[: len(value) // rows * num_real]


def _holds_samples(parts: list[_Part]) -> bool:
    """Whether lists hold one item per sample, or are records of fields, such as `[inputs, labels]`."""
    first = parts[0].value
    if hasattr(first, "_fields"):
        return False
    if any(len(part.value) != len(first) for part in parts):
        return True
    has_arrays = any(isinstance(leaf, _ARRAYS) and leaf.ndim for leaf in leaves(first))
    if all(len(part.value) == part.rows for part in parts):
        could_be_fields = has_arrays or isinstance(first, tuple)
        return not (could_be_fields and all(_is_field(item, p.rows) for p in parts for item in p.value))
    return isinstance(first, list) and not has_arrays


def _is_field(item: Any, rows: int | None) -> bool:
    if isinstance(item, _ARRAYS):
        return item.ndim > 0 and rows in (None, len(item))
    if isinstance(item, (list, tuple)) and rows in (None, len(item)):
        return True
    items = children(item)
    return bool(items) and all(_is_field(child, rows) for child in (items or {}).values())
