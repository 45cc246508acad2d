"""Copying the models of a checkpoint into whole safetensors files, a block at a time, in one process."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from abreast.checkpoint.format import catalog, tensor_files
from abreast.checkpoint.format.lazy_tensors import LazyTensor, on_meta, row_of
from abreast.checkpoint.storage import draft_of, writing
from abreast.checkpoint.storage.remote import AnyPath
from abreast.errors import CheckpointError

_BLOCK_BYTES = 1 << 22

Weights = dict[str, torch.Tensor | LazyTensor]


def file_name(number: int) -> str:
    return f"model_{number}.safetensors" if number else "model.safetensors"


def select_exportable(state: Mapping[str, object]) -> tuple[Weights, dict[str, str]]:
    """Split a state dict into the entries that safetensors can hold, and why each other is unfit."""
    weights: Weights = {}
    unfit = {}
    for key, value in state.items():
        if not isinstance(value, (torch.Tensor, LazyTensor)):
            unfit[key] = f"of type {type(value).__name__}"
        elif isinstance(value, torch.Tensor) and value.is_sparse:
            unfit[key] = "sparse"
        elif value.dtype not in tensor_files.DTYPE_NAMES:
            unfit[key] = f"of dtype {value.dtype}"
        elif key == "__metadata__":
            unfit[key] = "a name that safetensors reserves"
        else:
            weights[key] = value
    return weights, unfit


def check_outside_checkpoints(file: AnyPath) -> None:
    """Refuse to write a file inside a checkpoint, or over a link to one, such as `save_state` leaves."""
    around: list[AnyPath] = [file.parent]
    if isinstance(file, Path):
        twins = [
            file.parent / path.name / file.name
            for path in catalog.newest_first(file.parent)
            if file.is_file()
        ]
        linked = [twin.parent for twin in twins if twin.is_file() and twin.samefile(file)]
        around = [*file.parent.resolve().joinpath(file.name).parents, *file.resolve().parents, *linked]
    for parent in around:
        if catalog.is_checkpoint(parent):
            raise CheckpointError(
                f"{file} leads into the checkpoint {parent}, which must not change; export to another place"
            )


def write(root: AnyPath, content: Mapping[str, Weights]) -> None:
    """Write a safetensors file for each name in `content`. They appear in `root` together."""
    for name in content:
        check_outside_checkpoints(root / name)
    # A draft with a purpose takes no lock, so a job can go on saving in `root`.
    with writing(root, "an export"), draft_of(root, "abreast export") as draft:
        for name, weights in content.items():
            _write_file(draft.for_large_files() / name, weights)
        draft.commit()


def _write_file(path: AnyPath, weights: Weights) -> None:
    file = tensor_files.TensorFile({key: on_meta(value) for key, value in weights.items()})
    values = itertools.chain.from_iterable(_read_in_chunks(weights[key]) for key in file.tensors)
    file.write(path, values)


def _read_in_chunks(tensor: torch.Tensor | LazyTensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's values in order, a few megabytes at a time. A computed one is read whole."""
    if isinstance(tensor, torch.Tensor):
        yield tensor
    elif not tensor.blocks or tensor.shape.numel() * tensor.dtype.itemsize <= _BLOCK_BYTES:
        yield tensor.read()
    elif num_rows := _BLOCK_BYTES // (tensor.shape[1:].numel() * tensor.dtype.itemsize):
        length, *row_shape = tensor.shape
        for start in range(0, length, num_rows):
            stop = min(start + num_rows, length)
            chunk = torch.empty(stop - start, *row_shape, dtype=tensor.dtype)
            tensor.read_into(chunk, (slice(start, stop), *(slice(0, size) for size in row_shape)))
            yield chunk
    else:  # `read_into` takes in whole rows, and one of these is too long
        for index in range(tensor.shape[0]):
            yield from _read_in_chunks(row_of(tensor, index))
