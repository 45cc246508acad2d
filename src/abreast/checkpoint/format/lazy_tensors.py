"""Tensors that stay in their files until a worker reads its shard of them.

They are read, and not mapped: the pages of a map would stay in the worker's resident memory.
"""

import collections
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from abreast._torch.loading import has_own_loading
from abreast._util import shards
from abreast._util.nested import map_leaves
from abreast._util.shards import Box
from abreast.checkpoint.format.tensor_files import DTYPES
from abreast.checkpoint.storage import files
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.comm.transport import as_bytes
from abreast.errors import CheckpointError

_BYTES_AT_ONCE = 1 << 20
_MAX_HEADER = 10**8  # bytes, as in safetensors


class FileBlock(NamedTuple):
    """A block of a tensor, whose elements lie in order in a file from `offset` on."""

    file: AnyPath
    offset: int
    box: Box


class LazyTensor:
    """A tensor whose data is still in files, as `blocks` that cover it and do not overlap."""

    def __init__(
        self, dtype: torch.dtype, shape: Sequence[int], blocks: list[FileBlock], *, was_sharded: bool = False
    ) -> None:
        self.dtype = dtype
        self.shape = torch.Size(shape)
        self.blocks = blocks
        self.was_sharded = was_sharded

    def read(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(whole, shards.own_box(whole))
        return whole

    def read_into(self, out: torch.Tensor, box: Box) -> None:
        """Copy the block `box` into `out`, which may have any dtype and device."""
        for block in self.blocks:
            if box:
                self._copy_overlap(block, out, box)
            else:  # a tensor with no axes is read as one row
                self._copy_overlap(block._replace(box=(slice(0, 1),)), out[None], (slice(0, 1),))

    def _copy_overlap(self, block: FileBlock, out: torch.Tensor, box: Box) -> None:
        rows, *columns = (
            slice(max(first.start, second.start), min(first.stop, second.stop))
            for first, second in zip(block.box, box, strict=True)
        )
        if any(extent.start >= extent.stop for extent in (rows, *columns)):
            return
        row_shape = shards.shape_of(block.box[1:])
        row_bytes = row_shape.numel() * self.dtype.itemsize
        wanted = (slice(None), *_inside(block.box[1:], columns))
        target = out[_inside(box, (rows, *columns))]
        is_like_the_file = target.dtype == self.dtype and target.shape[1:] == row_shape
        if is_like_the_file and target.is_cpu and target.is_contiguous():
            buffer = target  # copying a tensor onto itself costs nothing
        else:
            at_once = block.file.store.max_read if isinstance(block.file, RemotePath) else _BYTES_AT_ONCE
            num_rows = min(len(target), max(1, at_once // row_bytes))
            buffer = torch.empty(num_rows, *row_shape, dtype=self.dtype, device="cpu")
        with block.file.open("rb") as file:
            file.seek(block.offset + (rows.start - block.box[0].start) * row_bytes)
            for some_rows in target.split(len(buffer)):
                chunk = buffer[: len(some_rows)]
                if file.readinto(as_bytes(chunk).numpy().data) != chunk.nbytes:
                    raise CheckpointError(f"{block.file} ends too early; restore it, and load again")
                some_rows.copy_(chunk[wanted])


class ComputedTensor(LazyTensor):
    """A lazy tensor that is computed from others, so that reading any block of it computes the whole."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], compute: Callable[[], torch.Tensor]) -> None:
        super().__init__(dtype, shape, [])
        self._compute = compute

    def read(self) -> torch.Tensor:
        return self._compute()

    def read_into(self, out: torch.Tensor, box: Box) -> None:
        out.copy_(self._compute()[box])


def fill(tensor: torch.Tensor, saved: torch.Tensor | LazyTensor) -> None:
    """Overwrite this worker's shard of `tensor` with the same block of `saved`."""
    shard, box = shards.local(tensor).detach(), shards.own_box(tensor)
    if isinstance(saved, LazyTensor):
        saved.read_into(shard, box)
    else:
        shard.copy_(saved[box])


def fill_model(model: torch.nn.Module, state: dict[str, Any]) -> None:
    """Load a state dict into a model, reading lazy tensors straight into the model's own."""
    # Without the versions that `state_dict` attaches, some modules take the state for an old layout.
    versioned = model.state_dict()
    filled = []
    for key, value in state.items():
        if isinstance(value, LazyTensor) or shards.is_sharded(versioned.get(key)):
            fill(versioned[key], value)
            filled.append(key)
        else:
            versioned[key] = value if isinstance(value, torch.Tensor) else copied(value)
    if any(map(has_own_loading, model.modules())):
        model.load_state_dict(versioned)  # what was filled in place is copied onto itself
        return
    # torch searches all keys for each child of a module, so it gets only those that are left to do.
    own = {
        shards.local(tensor).data_ptr()
        for tensor in (*model.parameters(), *model.buffers())
        if not tensor.is_sparse
    }
    for key in filled:
        if shards.local(versioned[key]).data_ptr() in own:
            tensor = versioned.pop(key)
            tensor.copy_(tensor)  # which counts as a change of a sharded one
    model.load_state_dict(versioned, strict=False)


def read_like(tensor: torch.Tensor, saved: torch.Tensor | LazyTensor) -> torch.Tensor:
    """Return a copy of `saved` that is sharded as `tensor` is, and lies on its device."""
    result = shards.like(tensor, torch.empty_like(shards.local(tensor), dtype=saved.dtype))
    fill(result, saved)
    return result


def copied(state: Any) -> Any:
    """Copy loaded state, so that it shares no tensor with other users and needs its files no more."""

    def copy(leaf: object) -> object:
        if isinstance(leaf, collections.deque):
            return collections.deque(map(copied, leaf), leaf.maxlen)
        if isinstance(leaf, LazyTensor):
            return leaf.read()
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(copy, state)


def on_meta(tensor: torch.Tensor | LazyTensor) -> torch.Tensor:
    """Make a tensor of the same shape and dtype on the meta device."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def tensors_of(file: AnyPath) -> dict[str, LazyTensor]:
    """List the tensors of a safetensors file, reading only its header."""
    with _with_header_of(file) as local, safetensors.safe_open(local, "numpy"), local.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise CheckpointError(f"{name} in {file} has the type {entry['dtype']}; use unquantized weights")
        box = tuple(slice(0, size) for size in entry["shape"])
        block = FileBlock(file, 8 + length + entry["data_offsets"][0], box)
        tensors[name] = LazyTensor(DTYPES[entry["dtype"]], entry["shape"], [block])
    return tensors


@contextlib.contextmanager
def _with_header_of(file: AnyPath) -> Iterator[Path]:
    """Yield a local file in which safetensors can check the header. Of a remote file, the rest is a hole."""
    size = files.size_of(file)  # opening a pipe would wait for ever
    if not isinstance(file, RemotePath):
        yield file
        return
    with file.open("rb") as remote, tempfile.NamedTemporaryFile() as local:
        start = remote.read(min(8, size))
        local.write(start + remote.read(min(int.from_bytes(start, "little"), size - len(start), _MAX_HEADER)))
        local.truncate(size)
        local.flush()
        yield Path(local.name)


def concatenate(tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join tensors of one dtype as `torch.cat` does, without reading them."""
    blocks, shape = [], list(tensors[0].shape)
    shape[axis] = 0
    for tensor in tensors:
        for block in tensor.blocks:
            box = list(block.box)
            box[axis] = slice(shape[axis] + box[axis].start, shape[axis] + box[axis].stop)
            blocks.append(block._replace(box=tuple(box)))
        shape[axis] += tensor.shape[axis]
    return LazyTensor(tensors[0].dtype, shape, blocks)


def stack(tensors: Sequence[LazyTensor]) -> LazyTensor:
    """Stack tensors of one dtype on a new first axis, without reading them."""
    blocks = [
        block._replace(box=(slice(number, number + 1), *block.box))
        for number, tensor in enumerate(tensors)
        for block in tensor.blocks
    ]
    return LazyTensor(tensors[0].dtype, (len(tensors), *tensors[0].shape), blocks)


def row_of(tensor: LazyTensor, index: int) -> LazyTensor:
    """Return `tensor[index]`, without reading it."""
    blocks = []
    for block in tensor.blocks:
        rows, box = block.box[0], block.box[1:]
        if rows.start <= index < rows.stop:
            row_bytes = shards.shape_of(box).numel() * tensor.dtype.itemsize
            blocks.append(FileBlock(block.file, block.offset + (index - rows.start) * row_bytes, box))
    return LazyTensor(tensor.dtype, tensor.shape[1:], blocks)


def _inside(outer: Box, inner: Sequence[slice]) -> Box:
    """Return the position of a block relative to another that contains it."""
    return tuple(
        slice(extent.start - origin.start, extent.stop - origin.start)
        for origin, extent in zip(outer, inner, strict=True)
    )
