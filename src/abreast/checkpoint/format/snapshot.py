"""A run's state, laid out as the files of a checkpoint but not yet written."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from abreast._util import shards
from abreast._util.parameters import are_finite
from abreast.checkpoint.format import catalog, decode, encode
from abreast.checkpoint.format.staging import StagingBuffer
from abreast.checkpoint.format.tensor_files import TensorFile, dtype_name
from abreast.checkpoint.storage import documents, files
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath
from abreast.errors import CheckpointError

State = dict[str, Any]
ShardLocation = tuple[str, int, tuple[int, ...], tuple[int, ...]]  # file, offset, start and stop


class WrittenFiles(NamedTuple):
    """What one worker reports of its files, for the manifest."""

    files: dict[str, files.FileEntry]
    shards: dict[str, ShardLocation]  # by the tensor's name
    is_finite: bool  # of the trained weights that it has checked


class Snapshot:
    """One worker's files of a checkpoint: its shards, and on worker 0 everything that is not sharded.

    Making it raises for anything that cannot be saved. Nothing here communicates, and until `detach`, its
    tensors are still the run's own.
    """

    def __init__(
        self, models: list[State], rest: State, trained: Iterable[torch.Tensor], rank: int = 0, size: int = 1
    ) -> None:
        self._is_finite = are_finite(trained, rank, size)
        self.step: int = rest["step"]
        self.leads = rank == 0
        self._is_detached = False
        weights: dict[str, torch.Tensor] | None = {}
        if models and any(map(shards.is_sharded, models[0].values())):
            weights = None
        others: encode.NamedTensors = {}
        document = {"models": [_encode_model(n, model, weights, others) for n, model in enumerate(models)]}
        document |= {key: encode.encode(value, key, others) for key, value in rest.items()}

        sharded = _find_shards(others, rank)
        own, self._locations = _lay_out_shards(sharded, catalog.shard_file(rank))
        self._tensor_files = {catalog.shard_file(rank): own} if own.tensors else {}
        self._table: dict[str, State] = {}  # the manifest's `sharded`, as yet without the shards' locations
        self._text = b""
        if rank == 0:
            for name, shard in sharded.items():
                self._table[name] = {"dtype": dtype_name(name, shard.dtype), "shape": list(shard.shape)}
            self._text = _as_text(document)
            whole = {n: t for n, t in others.items() if isinstance(t, torch.Tensor) and n not in sharded}
            self._tensor_files[catalog.TENSORS] = TensorFile(whole)
            if weights is not None:
                self._tensor_files[catalog.WEIGHTS] = TensorFile(weights)

    @property
    def has_files(self) -> bool:
        return bool(self._tensor_files)

    def detach(self, staging: StagingBuffer) -> None:
        """Replace the tensors with copies, so that training may go on while they are written."""
        contents = [file.tensors for file in self._tensor_files.values()]
        copies = iter(staging.copy([tensor for content in contents for tensor in content.values()]))
        for content in contents:
            content.update({name: next(copies) for name in content})
        self._is_detached = True

    def write(self, folder: AnyPath) -> WrittenFiles:
        """Write this worker's files. In the background it starts no thread, which Python refuses at exit."""
        entries = {}
        if self._text:
            entries[catalog.STATE] = files.write(folder / catalog.STATE, [self._text], one_thread=True)
        for name, file in self._tensor_files.items():
            entries[name] = file.write(folder / name, one_thread=self._is_detached)
        return WrittenFiles(entries, self._locations, self._is_finite)

    def make_manifest(self, checkpoint_id: str, owner: str, everyone: Sequence[WrittenFiles]) -> Manifest:
        """Describe the files that all workers have written. Only worker 0 can."""
        entries = {name: entry for written in everyone for name, entry in written.files.items()}
        manifest: Manifest = {"id": checkpoint_id, "owner": owner, "step": self.step, "files": entries}
        if not all(written.is_finite for written in everyone):
            manifest["finite"] = False
        if self._table:
            manifest["sharded"] = self._locate_shards(everyone)
        return manifest

    def _locate_shards(self, everyone: Sequence[WrittenFiles]) -> dict[str, State]:
        checked = set()  # a model has many tensors, and few ways of cutting them
        for name, entry in self._table.items():
            entry["parts"] = [written.shards[name] for written in everyone if name in written.shards]
            cut = (*entry["shape"], *[location[2:] for location in entry["parts"]])
            if cut not in checked and not decode.is_covered(entry):
                raise CheckpointError(
                    f"cannot save {name}: the workers' parts do not make up the tensor; "
                    "every worker must have it, sharded as a parameter is"
                )
            checked.add(cut)
        return self._table


def _find_shards(tensors: encode.NamedTensors, rank: int) -> dict[str, encode.TensorShard]:
    """Return this worker's shard of each sharded tensor. Of workers with the same shard, the first writes."""
    found = {}
    cuts: dict[object, tuple[shards.Box, bool]] = {}  # a model has many tensors, and few shapes
    for name, tensor in tensors.items():
        if isinstance(tensor, encode.TensorShard):
            found[name] = tensor
        elif shards.is_sharded(tensor):
            layout = (id(tensor.device_mesh), tensor.placements, shape := tensor.shape)
            if (cut := cuts.get(layout)) is None:
                cut = cuts[layout] = shards.own_box(tensor), shards.is_holder(tensor, rank)
            (box, is_holder), local = cut, shards.local(tensor)
            found[name] = encode.TensorShard(local.dtype, shape, box, local if is_holder else None)
    return found


def _lay_out_shards(
    sharded: dict[str, encode.TensorShard], file: str
) -> tuple[TensorFile, dict[str, ShardLocation]]:
    """Return this worker's file of shards, and where each lies in it. Empty shards are left out."""
    content = TensorFile({n: t.local for n, t in sharded.items() if t.local is not None and t.local.numel()})
    locations, offset = {}, len(content.header)
    for name, local in content.tensors.items():
        box = sharded[name].box
        locations[name] = (file, offset, tuple([a.start for a in box]), tuple([a.stop for a in box]))
        offset += local.nbytes
    return content, locations


def _as_text(document: State) -> bytes:
    text = json.dumps(document, allow_nan=False).encode()
    try:
        documents.check(catalog.STATE, text)
    except documents.OverLimit as error:
        raise CheckpointError(
            f"cannot save, since {error}; in registered objects, keep long or nested lists as tensors"
        ) from None
    return text


def _encode_model(
    number: int, model: State, weights: dict[str, torch.Tensor] | None, others: encode.NamedTensors
) -> State:
    """Encode a state dict. The first model's tensors go to `weights`, which plain safetensors can read."""
    entries: State = {}
    first_keys: dict[int, str] = {}  # of sharded tensors, by id: tied ones are written once
    for key, value in model.items():
        is_simple = isinstance(value, torch.Tensor) and not (value.is_sparse or value.is_complex())
        if number == 0 and weights is not None and is_simple:
            weights[key] = value
            entries[key] = {"$weight": key}
        elif shards.is_sharded(value) and first_keys.setdefault(id(value), key) != key:
            entries[key] = entries[first_keys[id(value)]]
        else:
            entries[key] = encode.encode(value, f"models/{number}/{key}", others)
    return entries
