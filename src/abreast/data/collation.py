"""Collating a share, with a collate function that may drop samples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from abreast._util import rng
from abreast._util.nested import leaves
from abreast.data.plan import Piece, Share
from abreast.data.turn import UNKNOWN, Batch

Collate = Callable[[Any], Any]
_ARRAYS = (torch.Tensor, np.ndarray)


def load_piece(
    read: Callable[[list[Any]], Any], collate: Collate, piece: Piece, share: Share, seed: int
) -> Batch:
    """Read a piece's items and collate them. A chunk reseeds the global generators from its turn's `seed`."""
    if piece.chunk is not None:
        rng.seed_all(rng.derive(seed, piece.chunk.number))
    neighbours = (read([item])[0] for batch in share.neighbours for item in batch)
    batch = _collate_piece(collate, piece, read(piece.items), neighbours)
    batch.chunk, batch.work = piece.chunk, piece.work
    if piece.places is not None:
        batch.places = piece.places if batch.num_real == len(piece.places) else [UNKNOWN] * batch.num_real
    return batch


def _collate_piece(collate: Collate, piece: Piece, samples: Any, neighbours: Iterable[Any]) -> Batch:
    """Collate samples, and count those that the collate function has kept.

    If it drops all, a filler is made of one of the `neighbours`, which are the samples of the global batch.
    """
    size = len(piece.items)
    if collate is default_collate or not isinstance(samples, list) or len(samples) != size:
        return Batch(collate(samples), size, piece.num_real, piece.filler)
    try:
        data = collate(samples)
    except Exception:  # most collate functions raise when nothing is left
        filler = _find_filler(collate, neighbours, beside=samples)
        if filler is None:
            raise
        return filler
    kept = count_kept(samples, data)
    if not kept and (filler := _find_filler(collate, neighbours, beside=[])):
        return filler
    return Batch(data, kept, min(piece.num_real, kept), piece.filler)


def _find_filler(collate: Collate, neighbours: Iterable[Any], beside: list[Any]) -> Batch | None:
    """Make a filler of the first neighbour that is not dropped.

    Return None if the samples `beside` it still raise or count, and so were not dropped.
    """
    for neighbour in neighbours:
        samples = [*beside, neighbour]
        try:
            data = collate(samples)
        except Exception:  # this one is dropped too, or the caller's error is a true one and is raised there
            continue
        if (kept := count_kept(samples, data)) > 1:
            return None
        if kept:
            return Batch(data, 1, 0, filler=True)
    return None


def count_kept(samples: Sequence[Any], batch: object) -> int:
    """Count the samples that a collate function has kept: all, unless the batch shows otherwise.

    Many layouts, such as a time-major or a packed one, are short along their first axis too.
    """
    count = len(samples)
    fields = leaves(batch)
    if batch is None or not fields:
        return 0
    arrays = [field for field in fields if isinstance(field, _ARRAYS) and field.ndim]
    present = [sample for sample in samples if sample is not None]
    if present and (kept := _count_transposed(batch, present[0])) is not None and kept < len(present):
        return kept
    if arrays and len(arrays[0]) < len(present) and _is_stack_of_samples(arrays, present):
        return len(arrays[0])
    refilled = bool(arrays) and len(arrays[0]) == count and _is_stack_of_samples(arrays, present)
    return count if refilled else len(present)


def _count_transposed(batch: object, sample: object) -> int | None:
    """Count the samples in `zip(*samples)`, or return None if the batch is built otherwise."""
    if not (isinstance(batch, (tuple, list)) and isinstance(sample, (tuple, list))):
        return None
    fields = [field for field in batch if isinstance(field, (tuple, list))]
    if not len(fields) == len(batch) == len(sample) or len({len(field) for field in fields}) > 1:
        return None
    # A list of as many samples as there are fields looks much the same, but its items do not line up.
    pairs = zip(fields, sample, strict=True)
    lines_up = all(_form(item) == _form(part) for field, part in pairs for item in field)
    return len(fields[0]) if lines_up and len(set(map(_form, sample))) > 1 else None


def _form(value: object) -> tuple[type, object]:
    return type(value), getattr(value, "ndim", None)


def _is_stack_of_samples(arrays: list[Any], samples: Sequence[Any]) -> bool:
    first = arrays[0]
    if not len(first):
        return True
    if len(first) != len(samples) and any(len(array) == len(samples) for array in arrays):
        return False
    parts = [leaf for sample in samples for leaf in leaves(sample) if isinstance(leaf, _ARRAYS)]
    shapes = {tuple(part.shape) for part in parts}
    if first.ndim > 1 and tuple(first.shape) in shapes:
        return False  # it is one sample's own, in a list of samples
    if any(array.ndim == 1 for array in arrays) and all(len(array) == len(first) for array in arrays):
        return True  # there is a label for each row
    if tuple(first.shape[1:]) in shapes:
        return True
    is_time_major = first.ndim > 1 and first.shape[1] == len(samples)
    is_packed = len(first) == 1
    return not (is_time_major or is_packed) and (not shapes or first.ndim - 1 in map(len, shapes))
