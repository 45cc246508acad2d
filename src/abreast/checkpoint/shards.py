"""Tensors of which the workers hold parts: the file of one worker's, and the manifest's table of all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from abreast.checkpoint import files, format2, tree
from abreast.errors import CheckpointError

Place = tuple[str, int, list[int], list[int]]  # file, offset, start and stop


class Written(NamedTuple):
    """What the manifest says of one worker's files."""

    files: dict[str, Any]
    parts: dict[str, Place]  # by tensor


def own_parts(
    scattered: Mapping[str, tree.Scattered], file: str
) -> tuple[files.TensorFile, dict[str, Place]]:
    """This worker's file, and where each part lies in it. Nobody writes an empty part."""
    own = {name: t.part for name, t in scattered.items() if t.part is not None and t.part.numel()}
    content = files.TensorFile(own)
    places, offset = {}, len(content.header)
    for name, part in content.tensors.items():
        box = scattered[name].box
        places[name] = (file, offset, [axis.start for axis in box], [axis.stop for axis in box])
        offset += math.prod(part.shape) * part.dtype.itemsize
    return content, places


def outline(scattered: Mapping[str, tree.Scattered]) -> dict[str, Any]:
    """The manifest's table, with no parts yet. It refers to no tensor."""
    return {
        name: {"dtype": files.dtype_name(name, tensor.dtype), "shape": list(tensor.shape), "parts": []}
        for name, tensor in scattered.items()
    }


def fill_in(table: dict[str, Any], everyone: Sequence[Written]) -> dict[str, Any]:
    for name, entry in table.items():
        entry["parts"] = [written.parts[name] for written in everyone if name in written.parts]
        if not format2.is_covered(entry):
            raise CheckpointError(
                f"cannot save {name}: the workers' parts do not make up the tensor; "
                "every worker must have it, sharded as a parameter is"
            )
    return table
