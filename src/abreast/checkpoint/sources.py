"""Finding the safetensors files that `load_weights` is given: a file, a folder, or a name on the hub."""

import os
import re
import socket
from pathlib import Path

import safetensors

from abreast.checkpoint import documents, folder
from abreast.checkpoint.huggingface import INDEX
from abreast.checkpoint.stored import Stored, tensors_of
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.safetensors)")


def locate(workers: WorkerGroup, source: str | os.PathLike[str]) -> Path:
    """A path on this machine. If it takes a download, the machine's first worker does that."""
    path, machine = Path(source).expanduser(), socket.gethostname()
    is_on_hub = isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not path.exists()
    everyone = workers.all_gather_object(Call(Op.LOAD, "weights"), (machine, is_on_hub), everyone=True)
    if len({on_hub for _, on_hub in everyone.values()}) > 1:
        raise CheckpointError(f"only some workers see {source}; use a folder that all machines share")
    if not is_on_hub:
        return path
    first = min(rank for rank, (other, _) in everyone.items() if other == machine)
    with workers.fail_together(Call(Op.LOAD, "downloading"), patient=True):
        downloaded = str(_download(str(source))) if workers.rank == first else ""
    return Path(workers.all_gather_object(Call(Op.LOAD, "downloaded"), downloaded)[first])


def tensors_at(path: Path) -> dict[str, Stored]:
    """As in transformers, a folder's single file goes before its index."""
    if path.is_dir():
        if not (found := [path / name for name in (folder.WEIGHTS, INDEX) if (path / name).exists()]):
            raise CheckpointError(
                f"{path} has neither {folder.WEIGHTS} nor {INDEX}; give a safetensors file or a folder with "
                "one of those, or use run.load for a checkpoint"
            )
        path = found[0]
    if not path.name.endswith(".index.json"):
        return _tensors_in(path)
    file_of = _read_index(path)
    content = {file: _tensors_in(path.parent / file) for file in sorted(set(file_of.values()))}
    for name, file in file_of.items():
        if name not in content[file]:
            raise _unreadable(path.parent / file, f"it lacks {name}, which the index gives it")
    return {name: content[file][name] for name, file in file_of.items()}


def _tensors_in(file: Path) -> dict[str, Stored]:
    try:
        return tensors_of(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(file, str(error)) from error


def _read_index(file: Path) -> dict[str, str]:
    """The file of each tensor."""
    try:
        return {name: os.fspath(each) for name, each in documents.read(file)["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(file, repr(error)) from error


def _unreadable(file: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"cannot read weights from {file} ({reason}). Nothing was changed; check the path, or fetch it again"
    )


def _download(name: str) -> Path:
    """Only the weights. Returns their file or their index, in the hub's cache."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise CheckpointError(
            f"there is no file or folder {name}; if it is a name on the hub, install huggingface_hub"
        ) from error
    try:
        try:
            return Path(hf_hub_download(name, folder.WEIGHTS))
        except EntryNotFoundError:
            index = Path(hf_hub_download(name, INDEX))
        for file in sorted(set(_read_index(index).values())):
            hf_hub_download(name, file, revision=index.parent.name)  # the folder is named after the commit
        return index
    except Exception as error:  # the client's errors have no common base
        raise CheckpointError(
            f"there is no file or folder {name}, and the hub gave no safetensors weights under that name; "
            f"check the name, your login and the connection. The hub's client said: {error}"
        ) from error
