"""The reader of format 1. Checkpoints that users keep depend on it, so its behaviour never changes.

It also reads a checkpoint of format 2 that has nothing sharded, whose files are laid out alike.
"""

import base64
import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch

from abreast.checkpoint import documents
from abreast.errors import CheckpointError

_MAPPINGS = {"dict": dict, "Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_READERS: dict[str, Callable[[Any], object]] = {
    "array": lambda content: content.numpy().copy(),
    "scalar": lambda content: content.numpy()[()],
    "sparse": lambda content: torch.sparse_coo_tensor(*content, check_invariants=True),
    "complex": lambda pairs: torch.view_as_complex(pairs.clone()),  # the file aligns only halves
    "float": float,
    "deque": lambda content: collections.deque(*content),
    "bytes": base64.b64decode,
    "range": lambda content: range(*content),
    "dtype": _DTYPES.__getitem__,
    "path": Path,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


def read(path: Path) -> dict[str, Any]:
    """Nothing here can run code. Tensors are maps of the files: they take no memory until they are used."""
    try:
        document = documents.read(path / "state.json")
        with (
            safetensors.safe_open(path / "model.safetensors", "pt") as weights,
            safetensors.safe_open(path / "state.safetensors", "pt") as others,
        ):

            def read_entry(key: str, node: object) -> object:
                return (
                    weights.get_tensor(key) if node == {"$weight": key} else _decode(node, others.get_tensor)
                )

            models = [
                {key: read_entry(key, node) for key, node in model.items()}
                for model in document.pop("models")
            ]
            return {"models": models, **_decode(document, others.get_tensor)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error!r}); move it away to use the one before"
        ) from error


def _decode(node: object, get_tensor: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, get_tensor) for item in node]
    if not isinstance(node, dict):
        return node
    tag = next(iter(node), "")
    if not tag.startswith("$"):
        return {key: _decode(item, get_tensor) for key, item in node.items()}
    kind, content = tag[1:], _decode(node[tag], get_tensor)
    if kind == "tensor":
        return get_tensor(content)
    return _MAPPINGS[kind](dict(content)) if kind in _MAPPINGS else _READERS[kind](content)
