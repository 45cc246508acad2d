"""Reading a checkpoint of format 1 or 2. Large tensors stay in their files, as `LazyTensor`.

The files may come from anybody. Nothing in them can run code, and they describe no more data than they hold.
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

from abreast.checkpoint.format import catalog, schema
from abreast.checkpoint.format.lazy_tensors import ComputedTensor, FileBlock, LazyTensor, tensors_of
from abreast.checkpoint.format.tensor_files import DTYPES
from abreast.checkpoint.format.upgrade import upgrade
from abreast.checkpoint.storage import Damaged, documents
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath, StoreError

MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What Python and torch raise when they are given data of the wrong form."""

_LAZY_KEYS = {
    "models",
    "parameters",
    "optimizers",
    "registered",
    "gradients",
    "compressor",
    "compressors",
    "accelerator",
}
_MAX_TIES = 1024
_MAPPINGS = {"$dict": dict, "$Counter": collections.Counter, "$OrderedDict": collections.OrderedDict}
_TORCH_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
_VALUES: dict[str, tuple[schema.Form, Callable[[Any], object]]] = {
    # By tag: the form of the content, and what makes the value from it.
    "$array": (torch.Tensor, torch.Tensor.numpy),
    "$scalar": (torch.Tensor, lambda content: content.numpy()[()]),
    "$complex": (torch.Tensor, torch.view_as_complex),
    "$sparse": (
        (torch.Tensor, torch.Tensor, [int]),
        lambda content: torch.sparse_coo_tensor(*content, check_invariants=True),
    ),
    "$float": (str, float),
    "$bytes": (str, base64.b64decode),
    "$dtype": (str, _TORCH_DTYPES.__getitem__),
    "$path": (str, Path),
    "$range": ((int, int, int), lambda content: range(*content)),
    "$set": (list, set),
    "$frozenset": (list, frozenset),
    "$tuple": (list, tuple),
    "$deque": ((list, int | None), lambda content: collections.deque(*content)),
}
_MAY_HOLD_LAZY = {"$tuple", "$deque"}


def read(path: AnyPath, manifest: Manifest) -> dict[str, Any]:
    """Read the state of a checkpoint whose checksums have been verified, or raise `Damaged`."""
    try:
        tensors = {"$tensor": tensors_of(path / catalog.TENSORS) | _sharded_tensors(path, manifest)}
        if catalog.WEIGHTS in manifest["files"]:
            tensors["$weight"] = tensors_of(path / catalog.WEIGHTS)
        decoder, document = _Decoder(tensors), documents.read(path / catalog.STATE)
        schema.check(document, dict, catalog.STATE)
        state = {key: decoder.decode(node, lazily=key in _LAZY_KEYS) for key, node in document.items()}
        decoder.check_uses(state.get("models"))
        schema.check_state(state)
        upgrade(state)
    except StoreError:
        raise
    except (OSError, safetensors.SafetensorError, *MALFORMED) as error:
        reason = error if isinstance(error, schema.WrongForm) else repr(error)
        raise Damaged(f"{path} cannot be read ({reason})") from error
    return state


def is_covered(entry: Mapping[str, Any]) -> bool:
    """Say whether the shards in a manifest's entry are the cells of one grid over the tensor, each once."""
    boxes = [tuple(zip(start, stop, strict=True)) for _, _, start, stop in entry["parts"]]
    if not boxes or any(len(box) != len(entry["shape"]) for box in boxes):
        return not boxes and 0 in entry["shape"]
    axes = [sorted(set(extents)) for extents in zip(*boxes, strict=True)]
    return len(set(boxes)) == len(boxes) == math.prod(map(len, axes)) and all(
        before[1] == after[0] <= after[1]
        for extents, length in zip(axes, entry["shape"], strict=True)
        for before, after in itertools.pairwise([(0, 0), *extents, (length, length)])
    )


def _sharded_tensors(path: AnyPath, manifest: Manifest) -> dict[str, LazyTensor]:
    paths = {name: path / name for name in catalog.shard_files(manifest)}
    unclaimed = {name: manifest["files"][name]["bytes"] for name in paths}
    tensors = {}
    for name, entry in manifest.get("sharded", {}).items():
        schema.check(entry, {"dtype": str, "shape": [int], "parts": list}, name)
        if not is_covered(entry):
            raise schema.WrongForm(f"the parts of {name} do not cover it")
        dtype, blocks = DTYPES[entry["dtype"]], []
        for file, offset, start, stop in entry["parts"]:
            if any(type(number) is not int for number in (offset, *start, *stop)):
                raise schema.WrongForm(f"a part of {name} is not given by whole numbers")
            size = math.prod(end - begin for begin, end in zip(start, stop, strict=True)) * dtype.itemsize
            unclaimed[file] -= size
            if unclaimed[file] < 0 or not 0 <= offset <= manifest["files"][file]["bytes"] - size:
                raise schema.WrongForm(f"a part of {name} does not lie inside {file}")
            blocks.append(FileBlock(paths[file], offset, tuple(map(slice, start, stop))))
        tensors[name] = LazyTensor(dtype, entry["shape"], blocks, was_sharded=True)
    return tensors


class _Decoder:
    """Turns the nodes of `state.json` into values. `tensors` has those of the files, by tag and name."""

    def __init__(self, tensors: Mapping[str, Mapping[str, LazyTensor]]) -> None:
        self._tensors = tensors
        self._uses: collections.Counter[LazyTensor] = collections.Counter()

    def decode(self, node: object, lazily: bool) -> Any:
        """Decode a node. If `lazily`, tensors stay in their files, except inside values that need them."""
        if isinstance(node, list):
            return [self.decode(item, lazily) if isinstance(item, (list, dict)) else item for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return {key: self.decode(item, lazily) for key, item in node.items()}
        if tag in self._tensors:
            return self._tensor(self._tensors[tag][node[tag]], node[tag], lazily)
        if tag == "$flat":
            flat = self._unflatten(self.decode(node[tag], lazily=True))
            return flat if lazily else flat.read()
        if tag in _MAPPINGS:
            schema.check(node[tag], [(object, object)], tag)
            return _MAPPINGS[tag]({self.decode(k, False): self.decode(v, lazily) for k, v in node[tag]})
        form, make = _VALUES[tag]
        content = self.decode(node[tag], lazily and tag in _MAY_HOLD_LAZY)
        schema.check(content, form, tag)
        return make(content)

    def check_uses(self, models: object) -> None:
        """Refuse a tensor that is named several times, unless it is a model's tied weight."""
        schema.check(models, [dict], "models")
        assert isinstance(models, list)
        values = (value for model in models for value in model.values())
        ties = collections.Counter(value for value in values if isinstance(value, LazyTensor))
        if any(count > max(1, min(ties[stored], _MAX_TIES)) for stored, count in self._uses.items()):
            raise schema.WrongForm("it uses one stored tensor in too many places")

    def _tensor(self, stored: LazyTensor, name: str, lazily: bool) -> LazyTensor | torch.Tensor:
        self._uses[stored] += 1
        if not lazily and self._uses[stored] > 1:
            raise schema.WrongForm(f"it uses {name} in several places")
        return stored if lazily else stored.read()

    def _unflatten(self, content: Any) -> LazyTensor:
        """Decode a `$flat`, whose strides must put each element in exactly one place."""
        schema.check(content, (LazyTensor, [int], [int]), "$flat")
        elements, shape, strides = content
        expected = 1
        for stride, length in sorted(zip(strides, shape, strict=True)):
            if length < 1 or stride < 0 or (length > 1 and stride != expected):
                raise schema.WrongForm(f"the strides {strides} do not fit the shape {shape}")
            expected *= length
        if tuple(elements.shape) != (expected,):
            raise schema.WrongForm(f"{tuple(elements.shape)} elements do not make up the shape {shape}")
        return ComputedTensor(elements.dtype, shape, lambda: elements.read().as_strided(shape, strides))
