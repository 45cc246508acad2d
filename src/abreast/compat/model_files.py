"""The files of `Accelerator.save_model` and `Accelerator.save`, which Accelerate and transformers read."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from abreast.checkpoint.format.tensor_files import TensorFile, replaced_weights
from abreast.checkpoint.storage import draft_in, draft_of, files, writing
from abreast.checkpoint.storage.remote import AnyPath
from abreast.errors import CheckpointError

Weights = dict[str, torch.Tensor]

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def parse_size(size: int | str) -> int:
    found = (
        re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]B)", size.strip().upper()) if isinstance(size, str) else None
    )
    number = int(float(found[1]) * _UNITS[found[2]]) if found else size
    if not isinstance(number, int) or number < 1:
        raise ValueError(f"max_shard_size={size!r} is no size; use a number of bytes, or text such as '5GB'")
    return number


def check_can_save(state: Mapping[str, object], folder: str | os.PathLike[str]) -> None:
    if os.path.isfile(folder):
        raise CheckpointError(f"{folder} is a file; give save_model a folder")
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_meta or value.is_sparse:
            raise CheckpointError(
                f"save_model cannot write {name}, which is no dense tensor with values; load the model's "
                "weights first, or use accelerator.save(model.state_dict(), file)"
            )


def save(state: Weights, folder: AnyPath, max_bytes: int, safe: bool) -> None:
    """Write the weights in files of at most `max_bytes`, which replace those of an earlier call together."""
    stem, suffix = ("model", ".safetensors") if safe else ("pytorch_model", ".bin")
    shards = _cut(state, max_bytes, keep_tied=not safe)
    names = [f"{stem}-{n:05d}-of-{len(shards):05d}{suffix}" for n in range(1, len(shards) + 1)]
    names = names if len(shards) > 1 else [stem + suffix]
    with (
        writing(folder, "a model"),
        draft_of(folder, "a model") as draft,
        writing(folder, "a model", draft.path),
    ):
        for name, shard in zip(names, shards, strict=True):
            if safe:
                TensorFile(shard).write(draft.path / name)
            else:
                torch.save(shard, draft.path / name)
                files.sync(draft.path / name)
        if len(shards) > 1:
            places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
            total = sum({_identity(state[key]): state[key].nbytes for key in places}.values())
            index = {"metadata": {"total_size": total}, "weight_map": places}
            text = json.dumps(index, indent=2, sort_keys=True)
            files.write(draft.path / f"{stem}{suffix}.index.json", [text.encode()])
        draft.commit(obsolete=replaced_weights(folder, draft.path))


def replace_file(path: AnyPath, write: Callable[[Path], None]) -> None:
    """Have `write` make a file, and commit it as `path`.

    A path that cannot be replaced, such as a device or a file in a read-only folder, is written in place.
    """
    folder, name = path.resolve().parent, path.resolve().name
    if isinstance(path, Path) and path.exists() and not (path.is_file() and os.access(str(folder), os.W_OK)):
        write(path)
        return
    with (
        writing(folder, name),
        draft_in(folder, f"writing {name}") as draft,
        writing(folder, name, draft.path),
    ):
        write(draft.path / name)
        files.sync(draft.path / name)
        if isinstance(path, Path) and path.exists():
            shutil.copymode(path, draft.path / name)
        draft.commit()


def _cut(state: Weights, max_bytes: int, keep_tied: bool) -> list[Weights]:
    """Divide the weights among files, in order. A large tensor gets its own, and tied ones share one."""
    shards: list[Weights] = []
    current: Weights = {}
    used = 0
    homes: dict[object, Weights] = {}
    for name, tensor in state.items():
        if (home := homes.get(_identity(tensor))) is not None:
            if keep_tied:
                home[name] = tensor
            continue
        if tensor.nbytes > max_bytes:
            shards.append(home := {})
        else:
            if used + tensor.nbytes > max_bytes:
                shards.append(current)
                current, used = {}, 0
            home, used = current, used + tensor.nbytes
        home[name] = tensor
        homes[_identity(tensor)] = home
    return [*shards, current] if current or not shards else shards


def _identity(tensor: torch.Tensor) -> object:
    """Return a key that tied tensors share."""
    if not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
