"""Writing safetensors files one tensor at a time, where the library needs all tensors in memory at once."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoint.storage import files
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm.transport import as_bytes
from abreast.errors import CheckpointError

_CHUNK = 1 << 23
_WEIGHTS = re.compile(r"(model|pytorch_model)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(?:\.index\.json)?")
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class TensorFile:
    """A safetensors file with these tensors. Making it raises for a dtype that the format lacks.

    Wide dtypes come first, which keeps every tensor aligned, unless the caller asks to `keep_order`.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], *, keep_order: bool = False) -> None:
        self.tensors = dict(tensors)
        if not keep_order:
            self.tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
        self.header = _header_of(self.tensors)

    def write(
        self, path: AnyPath, values: Iterable[torch.Tensor] | None = None, *, one_thread: bool = False
    ) -> files.FileEntry:
        """Write the file. For tensors on the meta device, `values` gives their elements, in their order."""
        values = self.tensors.values() if values is None else values
        chunks = itertools.chain([self.header], itertools.chain.from_iterable(map(_chunks_of, values)))
        size = sum(tensor.numel() * tensor.dtype.itemsize for tensor in self.tensors.values())
        return files.write(path, chunks, size=size, one_thread=one_thread)


def replaced_weights(folder: AnyPath, draft: Path) -> list[AnyPath]:
    """List the weights in `folder` that a reader might prefer to the new ones in `draft`.

    Those are the files of the same kind, whether whole, in shards, or an index.
    """
    kinds = {found.groups() for path in draft.iterdir() if (found := _WEIGHTS.fullmatch(path.name))}
    earlier = {path: _WEIGHTS.fullmatch(path.name) for path in folder.glob("*")}
    return [path for path, found in earlier.items() if found and found.groups() in kinds]


def dtype_name(tensor_name: str, dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise CheckpointError(f"cannot save {tensor_name}: safetensors has no {dtype}; convert it")
    return DTYPE_NAMES[dtype]


def _header_of(tensors: Mapping[str, torch.Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        end = offset + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": dtype_name(name, tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _chunks_of(tensor: torch.Tensor) -> Iterator[Any]:
    for chunk in as_bytes(tensor.detach().contiguous()).split(_CHUNK):
        yield chunk.cpu().numpy().data
    yield b""  # which makes the writer let go of this tensor before the next one is put together
