"""The reader of format 2. Checkpoints that users keep depend on it, so its behaviour never changes.

Format 2 only adds to format 1, so this reads both. It leaves large tensors in their files, as `Stored`.
"""

import base64
import collections
import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from abreast.checkpoint import documents
from abreast.checkpoint.files import DTYPES
from abreast.checkpoint.stored import Piece, Stored, Strided, tensors_of
from abreast.errors import CheckpointError

_LARGE = {"models", "parameters", "optimizers", "registered", "gradients", "compressor", "accelerator"}
_MAPPINGS = {"$dict": dict, "$Counter": collections.Counter, "$OrderedDict": collections.OrderedDict}
_SEQUENCES: dict[str, Callable[[Any], object]] = {
    "$tuple": tuple,
    "$deque": lambda content: collections.deque(*content),
}
_TORCH_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_VALUES: dict[str, Callable[[Any], object]] = {
    "$array": lambda content: content.numpy(),
    "$scalar": lambda content: content.numpy()[()],
    "$sparse": lambda content: torch.sparse_coo_tensor(*content, check_invariants=True),
    "$complex": torch.view_as_complex,
    "$float": float,
    "$bytes": base64.b64decode,
    "$range": lambda content: range(*content),
    "$dtype": _TORCH_DTYPES.__getitem__,
    "$path": Path,
    "$set": set,
    "$frozenset": frozenset,
}


def read(path: Path, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing here can run code."""
    try:
        tensors = {"$tensor": tensors_of(path / "state.safetensors")}
        if "model.safetensors" in manifest["files"]:
            tensors["$weight"] = tensors_of(path / "model.safetensors")
        if "sharded" in manifest:
            tensors["$tensor"] |= _sharded_tensors(path, manifest)
        document = documents.read(path / "state.json")
        return {key: _decode(node, tensors, key in _LARGE) for key, node in document.items()}
    except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error!r}); move it away to use the one before"
        ) from error


def is_covered(entry: Mapping[str, Any]) -> bool:
    """Whether the parts of a tensor in the manifest are all the cells of one grid over it, each once."""
    boxes = [tuple(zip(start, stop, strict=True)) for _, _, start, stop in entry["parts"]]
    if not boxes or any(len(box) != len(entry["shape"]) for box in boxes):
        return not boxes and 0 in entry["shape"]
    axes = [sorted(set(extents)) for extents in zip(*boxes, strict=True)]
    return len(set(boxes)) == len(boxes) == math.prod(map(len, axes)) and all(
        before[1] == after[0] <= after[1]
        for extents, length in zip(axes, entry["shape"], strict=True)
        for before, after in itertools.pairwise([(0, 0), *extents, (length, length)])
    )


def _sharded_tensors(path: Path, manifest: Mapping[str, Any]) -> dict[str, Stored]:
    files = {name: path / name for name in manifest["files"]}
    tensors = {}
    for name, entry in manifest["sharded"].items():
        if not is_covered(entry):
            raise ValueError(f"the parts of {name} do not cover it")
        pieces = [
            Piece(files[file], offset, tuple(map(slice, start, stop)))
            for file, offset, start, stop in entry["parts"]
        ]
        tensors[name] = Stored(DTYPES[entry["dtype"]], entry["shape"], pieces, was_sharded=True)
    return tensors


def _decode(node: object, tensors: Mapping[str, Mapping[str, Stored]], lazily: bool) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors, lazily) for item in node]
    if not isinstance(node, dict):
        return node
    tag = next(iter(node), "")
    if not tag.startswith("$"):
        return {key: _decode(item, tensors, lazily) for key, item in node.items()}
    if tag in tensors:
        stored = tensors[tag][node[tag]]
        return stored if lazily else stored.read()
    if tag == "$flat":
        elements, shape, strides = _decode(node[tag], tensors, lazily)
        is_stored = isinstance(elements, Stored)
        return Strided(elements, shape, strides) if is_stored else elements.as_strided(shape, strides)
    if tag in _MAPPINGS:
        items = {_decode(key, tensors, False): _decode(item, tensors, lazily) for key, item in node[tag]}
        return _MAPPINGS[tag](items)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode(node[tag], tensors, lazily))
    return _VALUES[tag](_decode(node[tag], tensors, False))
