"""Dealing the Trainer's micro-batches by their work, before they are loaded."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch.utils import data

from abreast.data import balance
from abreast.data.dealing import Deal, deal, deal_chunks
from abreast.data.plan import Cut
from abreast.data.source import Source
from abreast.data.turn import Batch


class Dealer:
    """Deals the batches of each update. It measures samples only where that needs none of the user's code.

    That is so for a stream, a list, a data set of `datasets`, and a sampler that has the lengths.
    """

    def __init__(self, source: Source, cut: Cut) -> None:
        self._dataset, collator = source.dataset, source.loader.collate_fn
        collator = getattr(collator, "data_collator", collator)  # inside one that removes columns
        self._pads = not (getattr(collator, "padding_free", False) or "Flattening" in type(collator).__name__)
        self._is_whole = source.whole
        self._cut = cut
        self._rank, self._speeds = source.plan.rank, [1.0] * source.plan.size
        self._known = next((own.lengths for own in source.samplers if hasattr(own, "lengths")), None)
        self._columns: Any = None
        self._is_transformed = False  # then a sample may be shorter than it is stored
        if type(self._dataset).__module__ == "datasets.arrow_dataset":
            self._is_transformed = self._dataset.format["type"] == "custom"
            names = _token_fields(self._dataset.column_names)
            self._columns = self._dataset.with_format("numpy", columns=names) if names else None

    def deal(self, batches: list[Any]) -> tuple[list[Batch], Deal]:
        """Return this worker's chunks of some batches of indices or samples, and how all were dealt."""
        if self._cut.max_tokens is None:
            works = self._works_of(batches) if len(batches) > len(self._speeds) > 1 else None
            dealt = deal_chunks([[number] for number in range(len(batches))], works, self._cut, self._speeds)
            pieces = dealt.share(batches, self._rank, 0).pieces or []
            return [Batch(own.items[0], 1, own.num_real, own.filler, own.chunk) for own in pieces], dealt
        items = [] if self._is_whole else [item for batch in batches for item in batch]
        if not any(lengths := self._lengths(items)):
            raise ValueError(
                "max_tokens needs the samples' lengths; give the Trainer a data set of `datasets`, a list "
                "or a stream whose samples have input_ids, or leave max_tokens out"
            )
        if self._is_transformed:
            lengths = [min(length, self._cut.max_tokens) for length in lengths]
        dealt = deal(len(items), lengths, self._cut, self._speeds)
        pieces = dealt.share(items, self._rank, 0).pieces or []
        return [Batch(own.items, 1, int(not own.filler), own.filler, own.chunk) for own in pieces], dealt

    def _works_of(self, batches: list[Any]) -> list[float] | None:
        """Estimate the work of each batch, or return None if they are alike or unknown."""
        works = []
        for batch in () if self._is_whole else batches:
            each = [balance.work_of(length, self._cut.attention_span) for length in self._lengths(batch)]
            works.append(len(each) * max(each, default=0) if self._pads else sum(each))
        return works if len(set(works)) > 1 else None

    def _lengths(self, items: list[Any]) -> list[int]:
        if isinstance(self._dataset, data.IterableDataset):
            return list(map(_length_of, items))
        if isinstance(self._known, list) and len(self._known) == len(self._dataset):
            return [self._known[index] for index in items]
        if self._columns is not None:
            return list(map(_total_length, zip(*self._columns[items].values(), strict=True)))
        if type(self._dataset) in (list, tuple):
            return [_length_of(self._dataset[index]) for index in items]
        return []


def _token_fields(names: Iterable[object]) -> list[str]:
    """Choose the fields that hold tokens, such as `input_ids`, or a preference's `chosen_ids` and others."""
    found = [name for name in names if isinstance(name, str) and name.endswith("_ids")]
    return [name for name in found if name.endswith("input_ids")] or found


def _length_of(sample: object) -> int:
    return _total_length(sample[name] for name in _token_fields(sample)) if isinstance(sample, Mapping) else 0


def _total_length(fields: Iterable[object]) -> int:
    rows = [field for field in fields if isinstance(field, Sized) and getattr(field, "ndim", 1) > 0]
    return sum(map(len, rows))
