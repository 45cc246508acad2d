"""Checking the user's loader and options, and making a `Source` of them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils import data

from abreast.comm.topology import Topology
from abreast.data import huggingface
from abreast.data.iterable_style import IterableOfBatches, IterableSource
from abreast.data.lengths import GivenLengths, Lengths
from abreast.data.loader_workers import unchanged
from abreast.data.map_style import MapStyleSource
from abreast.data.plan import Plan
from abreast.data.seeds import Seeds
from abreast.data.sharded_stream import ShardedStreamSource
from abreast.data.source import Source, is_torchdata_loader, sampler_chain
from abreast.errors import check_choice


def open_source(
    loader: Any,
    split: str,
    tail: str,
    topology: Topology,
    seeds: Seeds,
    number: int,
    lengths: GivenLengths | None = None,
) -> Source:
    rank, size = topology.data_rank, topology.data_size
    check_choice("split", split, ("samples", "shards", "batches", "none"))
    check_choice("tail", tail, ("exact", "pad", "ragged"))
    is_dataset = isinstance(loader, data.Dataset) and not isinstance(loader, data.IterableDataset)
    if is_dataset or not isinstance(loader, Iterable) or isinstance(loader, (str, Mapping, torch.Tensor)):
        raise TypeError(f"cannot prepare a {type(loader).__name__} as a loader; put the data in a DataLoader")
    if is_in_shards := split == "shards":
        _check_goes_with_shards(loader, tail)
        split = "samples"  # as the batches are dealt, once they have been read
    elif _already_split(loader, size):
        split = "none"
    if not _iterates_as_torch(loader, split):
        what = f"a {type(loader).__name__}"
        loader = data.DataLoader(IterableOfBatches(loader), batch_size=None, collate_fn=unchanged)
    else:
        what = "a loader with batch_size=None"
    if loader.batch_sampler is None and split == "samples":
        raise ValueError(
            f"{what} makes its own batches, which cannot be cut into samples; use "
            'run.prepare_loader(loader, split="batches"), or split="none" if it is already split'
        )
    if not getattr(loader, "in_order", True):
        raise ValueError("in_order=False gives another order in every run; leave it out")
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    plan = Plan(split, tail, rank, size, batch_size if isinstance(batch_size, int) else None)
    kind: type[Source] = (
        IterableSource if isinstance(loader.dataset, data.IterableDataset) else MapStyleSource
    )
    kind = ShardedStreamSource if is_in_shards else kind
    measure = None if lengths is None else Lengths(lengths, loader.dataset)
    source = kind(loader, plan, topology.workers, seeds, number, measure)
    if measure is not None:
        source.check_is_exact("lengths")
    return source


def _check_goes_with_shards(loader: object, tail: str) -> None:
    if tail != "exact":
        raise ValueError(f'split="shards" does not go with tail="{tail}"; leave tail out')
    if huggingface.is_split_by_node(getattr(loader, "dataset", None)):
        raise ValueError('split="shards" does not go with split_dataset_by_node; leave that out')


def _iterates_as_torch(loader: object, split: str) -> bool:
    """Say whether the loader's parts can be used in its place.

    torchdata's loader is itself run wherever its batches stay whole.
    """
    if is_torchdata_loader(loader):
        return split == "samples"
    return isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__


def _already_split(loader: Any, size: int) -> bool:
    if not isinstance(loader, data.DataLoader):
        return False
    if huggingface.is_split_by_node(loader.dataset):
        return True
    for sampler in sampler_chain(loader):
        if isinstance(sampler, data.DistributedSampler) and (sampler.num_replicas > 1 or size == 1):
            if sampler.num_replicas != size:
                raise ValueError(
                    f"the DistributedSampler has num_replicas={sampler.num_replicas}, but {size} workers "
                    "get different samples; remove it, and the loader is split for you"
                )
            if (extra := sampler.total_size - len(sampler.dataset)) > 0:  # type: ignore[arg-type]
                warnings.warn(
                    f"the DistributedSampler pads each epoch by repeating {extra} sample(s), which are "
                    "trained on and scored twice; remove it, and the loader is split exactly",
                    stacklevel=6,
                )
            return True
    return False
