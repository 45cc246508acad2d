"""The sharded tensors of a snapshot: the file of one worker's parts, and the manifest's table of all."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from abreast import parts
from abreast.checkpoint import files, folder, format2, tree
from abreast.errors import CheckpointError


class Written(NamedTuple):
    """What the manifest says of one worker's parts."""

    files: dict[str, Any]
    parts: dict[str, tuple[str, int, list[int], list[int]]]  # by tensor: file, offset, start and stop


class Shards:
    """Of parts that several workers hold, the first writes its copy. Nobody writes an empty one."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], rank: int) -> None:
        self._tensors = tensors
        self._file = folder.part_file(rank)
        self._boxes = {
            name: box
            for name, tensor in tensors.items()
            if (box := parts.holders(tensor).get(rank)) is not None and parts.shape_of(box).numel()
        }
        self._own: tree.Tensors = files.in_file_order(
            {name: parts.local(tensors[name]) for name in self._boxes}
        )
        self._header = files.safetensors_header(self._own)

    def write(self, partial: Path) -> Written:
        written, offset = Written({}, {}), len(self._header)
        if self._own:
            chunks = files.safetensors_chunks(self._header, files.fetch_all(self._own))
            written.files[self._file] = files.write(partial / self._file, chunks)
        for name, part in self._own.items():
            box = self._boxes[name]
            written.parts[name] = (self._file, offset, [a.start for a in box], [a.stop for a in box])
            offset += parts.shape_of(box).numel() * part.dtype.itemsize
        return written

    def table(self, everyone: Sequence[Written]) -> dict[str, Any]:
        table = {}
        for name, tensor in self._tensors.items():
            table[name] = {
                "dtype": files.DTYPE_NAMES[tensor.dtype],
                "shape": list(tensor.shape),
                "parts": [written.parts[name] for written in everyone if name in written.parts],
            }
            if not format2.is_covered(table[name]):
                raise CheckpointError(
                    f"cannot save {name}: the workers' parts do not make up the tensor; "
                    "every worker must have it, sharded as a parameter is"
                )
        return table
