"""What must be known about the data sets of Hugging Face's `datasets`, which keeps it private."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

_COUNTING_STAGES = {"SkipExamplesIterable": "skip", "TakeExamplesIterable": "take"}
_READ_ALL_ONCE = "all_exhausted_without_replacement"


def is_split_by_node(dataset: object) -> bool:
    return getattr(dataset, "_distributed", None) is not None


def first_indices(dataset: Any, count: int) -> list[int] | None:
    """Return the first indices of a data set that was shuffled or split, or None for any other."""
    if not hasattr(getattr(dataset, "_indices", None), "column"):
        return None
    return list(dataset._indices.column(0)[:count].to_pylist())


def first_rows(dataset: Any) -> object:
    """Return a data set's first rows as they are stored, by which the shards of one can be told apart."""
    table = getattr(dataset, "_data", None)
    return table.slice(0, 4).to_pylist() if type(table).__module__ == "datasets.table" else None  # type: ignore[union-attr]


def has_shuffle_buffer(dataset: object) -> bool:
    """Say whether a stream shuffles through a buffer, whose content its `state_dict` leaves out."""
    return any("BufferShuffled" in type(stage).__name__ for stage in _stages(dataset))


def step_across_shards(dataset: object) -> str | None:
    """Name a step of a stream that would give other samples if it were applied to each shard alone."""
    for stage in _stages(dataset):
        if name := _COUNTING_STAGES.get(type(stage).__name__):
            return name
        if getattr(stage, "with_indices", False):
            return "with_indices=True"
        if getattr(stage, "stopping_strategy", _READ_ALL_ONCE) != _READ_ALL_ONCE:
            return f'interleave_datasets without stopping_strategy="{_READ_ALL_ONCE}"'
    return None


def repeats_for_ever(dataset: object) -> bool:
    return any(getattr(stage, "num_times", 1) is None for stage in _stages(dataset))


def shard_settings(dataset: object) -> list[object]:
    """List what decides on the content of a stream's shards: its stages' arguments and seeds."""
    settings: list[object] = []
    for stage in _stages(dataset):
        settings += getattr(stage, "kwargs", {}).values()
        if isinstance(generator := getattr(stage, "generator", None), np.random.Generator):
            settings.append([copy.deepcopy(generator).integers(1 << 62).item()])
    return settings


def _stages(dataset: object) -> Iterator[Any]:
    stages: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while stages:
        yield (stage := stages.pop())
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
        stages += getattr(stage, "ex_iterables", [])
