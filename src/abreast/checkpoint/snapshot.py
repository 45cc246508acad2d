"""A run's state, laid out as the files of a checkpoint but not yet written."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from abreast import parts
from abreast.checkpoint import files, folder, tree
from abreast.checkpoint.shards import Shards, Written

State = dict[str, Any]


class Snapshot:
    """Making it raises for anything that cannot be saved. Its tensors are still the run's own.

    If it has `shards`, every worker writes those first. Some other tensors are put together only as they
    are written, so one worker must then `publish` while all others `serve`.
    """

    def __init__(self, models: list[State], rest: State, rank: int) -> None:
        weights: tree.Tensors = {}
        others: tree.Tensors = {}
        document = _encode(models, rest, weights, others)
        tensors = {folder.WEIGHTS: weights, folder.TENSORS: others}
        self.shards: Shards | None = None
        if any(map(parts.is_sharded, [*weights.values(), *others.values()])):
            others = {}
            document = _encode(models, rest, None, others)
            sharded = {name: tensor for name, tensor in others.items() if parts.is_sharded(tensor)}
            tensors = {folder.TENSORS: {name: t for name, t in others.items() if name not in sharded}}
            self.shards = Shards(sharded, rank)
        self._step: int = rest["step"]
        self._text = json.dumps(document, allow_nan=False).encode()
        tensors = {name: files.in_file_order(content) for name, content in tensors.items()}
        self._headers = {name: files.safetensors_header(content) for name, content in tensors.items()}
        self._values = {name: files.fetch_all(content) for name, content in tensors.items()}

    def publish(self, partial: Path, everyone: Sequence[Written]) -> Path:
        """Complete the folder `partial`, in which `everyone` has written its shards, and give it its name."""
        try:
            sharded = self.shards.table(everyone) if self.shards else {}
            entries = {folder.STATE: files.write(partial / folder.STATE, [self._text])}
            for name, header in self._headers.items():
                entries[name] = files.write(
                    partial / name, files.safetensors_chunks(header, self._values[name])
                )
            for written in everyone:
                entries |= written.files
            return folder.publish(partial, self._step, entries, sharded)
        finally:
            self.serve()  # the others take part in every fetch, whatever became of the files

    def serve(self) -> None:
        for values in self._values.values():
            collections.deque(values, maxlen=0)


def _encode(models: list[State], rest: State, weights: tree.Tensors | None, others: tree.Tensors) -> State:
    document = {"models": [_encode_model(n, model, weights, others) for n, model in enumerate(models)]}
    return document | {key: tree.encode(value, key, others) for key, value in rest.items()}


def _encode_model(number: int, model: State, weights: tree.Tensors | None, others: tree.Tensors) -> State:
    """In format 1, the first model's tensors go to `weights` under their own keys, for plain safetensors."""
    entries: State = {}
    first_keys: dict[int, str] = {}  # of sharded tensors, by id: tied ones are written once
    for key, value in model.items():
        is_simple = isinstance(value, torch.Tensor) and not (value.is_sparse or value.is_complex())
        if number == 0 and weights is not None and is_simple:
            weights[key] = value
            entries[key] = {"$weight": key}
        elif parts.is_sharded(value) and first_keys.setdefault(id(value), key) != key:
            entries[key] = entries[first_keys[id(value)]]
        else:
            entries[key] = tree.encode(value, f"models/{number}/{key}", others)
    return entries
