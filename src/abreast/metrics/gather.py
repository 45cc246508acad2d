"""Putting the workers' results back together, as one process would have had them."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast._util.nested import children, leaves, map_tensors, rebuild
from abreast.comm import Call, Op
from abreast.comm.device_gather import BackwardChannel, all_gather_values
from abreast.comm.topology import Topology
from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.turn import UNKNOWN
from abreast.errors import AbreastError, MismatchError
from abreast.metrics import ordering

_ARRAYS = (torch.Tensor, np.ndarray)
_UNKNOWN_BATCH = (
    "gather got a value that may come from several batches, whose shares differ, so the result would depend "
    "on which; pass batch=, with the batch as the loader yielded it"
)


class Rows(NamedTuple):
    """The rows that one worker was handed, in one batch or in all batches of a pass."""

    length: int
    num_real: int  # in a batch, these come first
    runs: list[list[int]] | None = None  # of a pass: [rows, real rows, turns]
    is_pass: bool = False
    places: Sequence[int] | None = None  # of each row, if shares are not in their batches' order

    @classmethod
    def of_batch(cls, info: BatchInfo) -> "Rows":
        return cls(info.length, info.num_real, places=info.places)

    @classmethod
    def of_pass(cls, finished: Pass, turns: int) -> "Rows":
        """Count the rows of a finished pass's first `turns`, which are all of them or all but the last."""
        row_counts = finished.row_counts
        rows, num_real, runs = row_counts.rows, row_counts.num_real, row_counts.runs
        if turns < finished.num_turns and runs:
            last_rows, last_real, repeats = runs[-1]
            rows, num_real = rows - last_rows, num_real - last_real
            runs = [*runs[:-1], [last_rows, last_real, repeats - 1]]
        if row_counts.is_reordered:
            places = [UNKNOWN] if row_counts.places is None else memoryview(row_counts.places)[:rows]
            return cls(rows, num_real, None, turns > 1, places)
        return cls(rows, num_real) if turns == 1 else cls(rows, num_real, runs, is_pass=True)

    @classmethod
    def of_last_turns(cls, running: Pass, value: object) -> "Rows | None":
        """Count the rows of as many of a running pass's latest turns as a value has rows for, if any."""
        row_counts, length = running.row_counts, max(_lengths(value), default=0)
        runs: list[list[int]] = []
        missing = length
        for rows, num_real, turns in reversed(row_counts.runs or []):
            taken = min(turns, missing // max(rows, 1))
            runs.insert(0, [rows, num_real, taken])
            missing -= rows * taken
            if taken < turns:
                break
        if missing or not length:
            return None
        real = sum(num_real * turns for _, num_real, turns in runs)
        if not row_counts.is_reordered:
            return cls(length, real, runs, is_pass=True)
        return cls(length, real, None, True, row_counts.places[-length:] if row_counts.places else [UNKNOWN])

    def outline(self, name: Hashable) -> "Rows":
        """Return what travels of it at first. Places may be many, so its name stands for them."""
        return self if self.places is None else self._replace(places=[hash(name)])


Readings = list[dict[Hashable, Rows]]
"""What a value may have been computed from, by names that all workers share; the likeliest come first."""


class Samples(list[Any]):
    """A list that is known to have an item for each sample, whatever the items' own lengths."""


class _Part(NamedTuple):
    """One worker's value, and what it was computed from."""

    value: Any
    rows: int | None  # handed to that worker; None for data that came from no loader
    num_real: int = 0  # these come first
    handed: list[list[int]] | None = None
    after_loop: bool = False  # then the counts are of the whole pass
    places: np.ndarray | None = None

    def child(self, key: Any) -> "_Part":
        return self._replace(
            value=self.value[key] if hasattr(self.value, "__getitem__") else getattr(self.value, key)
        )


def gather(
    value: object,
    topology: Topology,
    readings: Readings,
    objection: str | None,
    way_back: BackwardChannel | None,
    pad_value: float | None,
) -> Any:
    """Join all workers' values. If any worker has an `objection`, all raise it."""
    group, call = topology.workers, Call(Op.GATHER, "" if way_back is None else "grad=True")
    outlines = [{name: rows.outline(name) for name, rows in tier.items()} for tier in readings]
    own = (value, outlines, objection) if topology.speaks_for_share else None
    everyone = [other for other in all_gather_values(group, call, own, way_back) if other is not None]
    values, all_readings, objections = map(list, zip(*everyone, strict=True))
    if objection := next(filter(None, objections), None):
        raise AbreastError(objection)
    parts = [_Part(other, None) for other in values]
    if (name := _choose_reading(values, all_readings)) is not None:
        rows = [_rows_named(name, other) for other in all_readings]
        parts = [_Part(other, *own_rows[:4]) for other, own_rows in zip(values, rows, strict=True)]
        if rows[0].places is not None:
            places = np.array(_rows_named(name, readings).places) if topology.speaks_for_share else None
            heard = group.all_gather_object(Call(Op.GATHER, "the order"), places).values()
            spoken = (other for other in heard if other is not None)
            parts = [part._replace(places=other) for part, other in zip(parts, spoken, strict=True)]
    result = _merge(parts, pad_value)
    return result if group.device.type == "cpu" else map_tensors(lambda t: t.to(group.device), result)


def has_rows(value: object) -> bool:
    return bool(_lengths(value))


def _rows_named(name: Hashable, readings: Readings) -> Rows:
    return next(tier[name] for tier in reversed(readings) if name in tier)


def _choose_reading(values: list[object], readings: list[Readings]) -> Hashable:
    """Name the likeliest reading that all workers think possible and that fits the values' lengths."""
    possible = [{name: rows for tier in own for name, rows in tier.items()} for own in readings]
    rank_of = {name: number for number, tier in reversed(list(enumerate(readings[0]))) for name in tier}
    common = {
        name: [own[name] for own in possible] for name in rank_of if all(name in own for own in possible)
    }
    if not common:
        if all(any(own[0]) for own in readings):
            raise AbreastError(_UNKNOWN_BATCH)
        return None
    lengths = [_lengths(value) for value in values]
    fits = {name: _fit(lengths, rows) for name, rows in common.items()}
    for name, rows in common.items():
        if fits[name] == 1 and rank_of[name] and not rows[0].is_pass:
            fits[name] = 0  # any length is a multiple of some small batch's
    scores = {name: (-fits[name], rank_of[name]) for name in common}
    if not max(fits.values()) and min(rank_of[name] for name in common) > 0 and not any(readings[0][0]):
        return None
    best = [name for name in common if scores[name] == min(scores.values())]
    if not max(fits.values()) and all(common[name][0].is_pass for name in best):
        best = best[-1:]  # whichever it is, its rows cannot be told apart
    if len({_effect(common[name]) for name in best}) > 1:
        raise AbreastError(_UNKNOWN_BATCH)
    return best[-1]


def _lengths(value: object) -> set[int]:
    """Return the lengths in a value that may count samples: those of its arrays, or else of its lists."""
    arrays = {len(leaf) for leaf in leaves(value) if isinstance(leaf, _ARRAYS) and leaf.ndim}
    if isinstance(value, list):
        return arrays | {len(value)}
    return arrays.union(*map(_lengths, (children(value) or {}).values()))


def _fit(lengths: list[set[int]], rows: list[Rows]) -> int:
    """Score how lengths fit rows: 2 for one row for each sample, 1 for equally many for each, or else 0."""
    for column in ([own.length for own in rows], [own.num_real for own in rows]):
        if all(count in own for count, own in zip(column, lengths, strict=True)):
            return 2
    factors = [
        {n // own.length for n in found if own.length and n % own.length == 0}
        for found, own in zip(lengths, rows, strict=True)
    ]
    return int(bool(set.intersection(*factors) - {0}))


def _effect(rows: list[Rows]) -> Hashable:
    """Return a key that is equal for readings which would give the same result."""
    if all(own.length == own.num_real and not own.is_pass and own.places is None for own in rows):
        return None
    return repr(rows)


def to_plain(value: Any) -> object:
    """Turn a value into Python numbers, which travel in fewer bytes than a tensor."""
    return as_tensor(value).tolist()


def weighted_mean(like: Any, parts: list[tuple[Any, float]], device: torch.device) -> torch.Tensor:
    """Average the workers' `to_plain` values by their weights. The result has the type of `like`."""
    tensor = as_tensor(like)
    is_complex = tensor.is_complex() or any(isinstance(leaf, complex) for leaf in leaves(parts))
    wide = torch.complex128 if is_complex else torch.float64
    counted = [(torch.tensor(value, dtype=wide, device="cpu"), weight) for value, weight in parts if weight]
    check_same_shape([tuple(value.shape) for value, _ in counted])
    total = sum((value * weight for value, weight in counted), torch.zeros((), dtype=wide, device="cpu"))
    result = total / sum(weight for _, weight in counted)
    if isinstance(like, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex()):
        return result.to(tensor.dtype).to(device, non_blocking=True)
    return result  # of numbers and counts: in float64, which not every device has


def check_same_shape(shapes: list[tuple[int, ...]], call: str = "mean") -> None:
    if len(set(shapes)) > 1:
        raise MismatchError(f"{call} got the shapes {shapes}; they must be equal")


def as_tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()


def _merge(parts: list[_Part], pad_value: float | None) -> Any:
    values = [part.value for part in parts]
    first = values[0]
    if all(isinstance(value, _ARRAYS) for value in values):
        return _merge_arrays(parts, pad_value)
    if all(value is None for value in values):
        return None
    if all(isinstance(value, (list, tuple)) for value in values) and _holds_samples(parts):
        stretches, order = _in_order(parts)
        joined = [item for rows in stretches for item in rows]
        kind = list if isinstance(first, Samples) else type(first)
        return kind(joined if order is None else map(joined.__getitem__, order))
    keys = [None if (items := children(value)) is None else items.keys() for value in values]
    if all(own is None for own in keys) and not any(isinstance(value, _ARRAYS) for value in values):
        return [part.value for part in parts if _counts(part)]
    if keys[0] is None or any(own != keys[0] for own in keys):
        found = [
            type(v).__name__ + (f" of {list(k)}" if k else "") for v, k in zip(values, keys, strict=True)
        ]
        raise MismatchError(f"gather got differently built values, {found}; build them alike on all workers")
    return rebuild(first, {key: _merge([part.child(key) for part in parts], pad_value) for key in keys[0]})


def _merge_arrays(parts: list[_Part], pad_value: float | None) -> Any:
    order = None
    if all(part.value.ndim for part in parts):
        arrays, order = _in_order(parts)
    else:
        arrays = [_real(p) if p.value.ndim else p.value[None][: int(_counts(p))] for p in parts]
    # An empty part may well have lost its dtype or its other axes, as `torch.tensor([])` has.
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if pad_value is not None and len({array.ndim for array in arrays}) == 1:
        widths = [max(sizes) for sizes in zip(*(array.shape[1:] for array in arrays), strict=True)]
        arrays = [_padded(array, widths, pad_value) for array in arrays]
    if len({tuple(array.shape[1:]) for array in arrays}) > 1:
        raise MismatchError(
            f"gather got the shapes {[tuple(a.shape) for a in arrays]}, which differ beyond the first axis; "
            "give pad_value=, or gather a list with one tensor per sample"
        )
    joined = torch.cat(arrays) if isinstance(arrays[0], torch.Tensor) else np.concatenate(arrays)
    return joined if order is None else joined[order]


def _padded(array: Any, widths: list[int], pad_value: float) -> Any:
    """Fill an array up to `widths`, at the end of each axis but the first."""
    shape = (len(array), *widths)
    is_tensor = isinstance(array, torch.Tensor)
    result = array.new_full(shape, pad_value) if is_tensor else np.full_like(array, pad_value, shape=shape)
    result[tuple(map(slice, array.shape))] = array
    return result


def _counts(part: _Part) -> bool:
    """Say whether a single value, which stands for a worker's whole batch, comes from any real sample."""
    return part.rows is None or part.after_loop or part.num_real > 0


def _in_order(parts: list[_Part]) -> tuple[list[Any], list[int] | None]:
    """Return stretches of rows to join, and which rows of the result to take, unless that is all in turn."""
    places = [part.places for part in parts if part.places is not None]
    has_inner_fillers = any(part.after_loop and part.rows != part.num_real for part in parts)
    if not places or (ordering.is_in_order(places) and not has_inner_fillers):
        return _real_rows(parts), None
    values = [part.value for part in parts]
    return values, ordering.order_of(places, list(map(len, values)), "gather")


def _real_rows(parts: list[_Part]) -> list[Any]:
    """Drop the rows of fillers and padding, and return the rest in the data's order.

    Where each worker has joined its results of a whole pass, they are interleaved again turn by turn.
    """
    for column in (0, 1):  # rows for each sample that was handed out, or for each real one
        counts = [(part.rows or 0, part.num_real)[column] for part in parts]
        each = sum(len(part.value) for part in parts) // max(sum(counts), 1)
        fits = all(len(part.value) == each * count for part, count in zip(parts, counts, strict=True))
        if each and fits and all(part.handed for part in parts):
            by_worker = [_turn_by_turn(part, column, each) for part in parts]
            return [
                piece for turn in itertools.zip_longest(*by_worker) for piece in turn if piece is not None
            ]
    return [_real(part) for part in parts]


def _turn_by_turn(part: _Part, column: int, rows_per_sample: int) -> list[Any]:
    pieces, start = [], 0
    for run in part.handed or ():
        _, num_real, turns = run
        for _ in range(turns):
            pieces.append(part.value[start : start + num_real * rows_per_sample])
            start += run[column] * rows_per_sample
    return pieces


def _real(part: _Part) -> Any:
    value, rows, num_real, _, after_loop, _ = part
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
    """Say whether lists hold one item per sample, and are no records of fields such as `[inputs, labels]`."""
    first = parts[0].value
    if hasattr(first, "_fields"):
        return False
    if any(len(part.value) != len(first) for part in parts) or isinstance(first, Samples):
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
