"""Finding the safetensors files that `load_weights` is given: a file, a folder, or a name on the hub."""

import contextlib
import re
import socket
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors

from abreast.checkpoint.format import catalog
from abreast.checkpoint.format.lazy_tensors import LazyTensor, tensors_of
from abreast.checkpoint.storage import Damaged, Location, documents, files, find_folder
from abreast.checkpoint.storage.buckets import check_bucket_exists
from abreast.checkpoint.storage.relay import as_worker_0_sees
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError
from abreast.weights.transformers_files import INDEX

_SAMPLED_BYTES = 4096
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.safetensors)")


@contextlib.contextmanager
def located(workers: WorkerGroup, source: Location, revision: str | None) -> Iterator[AnyPath]:
    """Yield the path of the weights. A worker that lacks a local path reads worker 0's."""
    with workers.fail_together(Call(Op.LOAD, "checking the source")):
        path = find_folder(source)
        if not (exists := path.exists()):
            check_bucket_exists(path)
    own = (exists, isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)))
    everyone = workers.all_gather_object(Call(Op.LOAD, "weights"), own, everyone=True)
    if not everyone[0][0] and any(other for other, _ in everyone.values()):
        raise CheckpointError(
            f"only some workers see {source}, and worker 0 does not; put it on that machine"
        )
    workers.check_same(Call(Op.LOAD, "revision"), {"revision": revision})
    if everyone[0] == (False, True):
        yield _fetch(workers, str(source), revision)
        return
    if revision is not None:
        raise ValueError(f"revision={revision!r} is for a name on the hub, and {source} is a path; drop it")
    with as_worker_0_sees(workers, Call(Op.LOAD, "finding weights"), path, _has_weights(path)) as view:
        yield view


def _has_weights(path: AnyPath) -> bool:
    return path.is_file() or any((path / name).exists() for name in (catalog.WEIGHTS, INDEX))


def _fetch(workers: WorkerGroup, source: str, revision: str | None) -> Path:
    """Have each machine's first worker download weights from the hub.

    Worker 0 chooses the commit, since the machines' caches may each remember another.
    """
    machines = workers.all_gather_object(Call(Op.LOAD, "machines"), socket.gethostname())
    with workers.fail_together(Call(Op.LOAD, "choosing a commit"), patient=True):
        own = _download(source, revision, with_shards=False).parent.name if workers.rank == 0 else ""
    commit = workers.all_gather_object(Call(Op.LOAD, "commit chosen"), own)[0]
    first = min(rank for rank, other in machines.items() if other == machines[workers.rank])
    with workers.fail_together(Call(Op.LOAD, "downloading"), patient=True):
        downloaded = str(_download(source, commit, with_shards=True)) if workers.rank == first else ""
    return Path(workers.all_gather_object(Call(Op.LOAD, "downloaded"), downloaded)[first])


def checksum_starts(tensors: Mapping[str, LazyTensor]) -> int:
    """Compute a checksum of the first bytes of each tensor, which tells two versions of a model apart."""
    checksum = 0
    for name in sorted(tensors):
        (block,) = tensors[name].blocks
        with block.file.open("rb") as file:
            file.seek(block.offset)
            size = tensors[name].shape.numel() * tensors[name].dtype.itemsize
            checksum = zlib.crc32(file.read(min(size, _SAMPLED_BYTES)), checksum)
    return checksum


def tensors_at(path: AnyPath) -> dict[str, LazyTensor]:
    """List the tensors of a file, an index or a folder. As in transformers, a single file beats an index."""
    if path.is_dir():
        if not (found := [path / name for name in (catalog.WEIGHTS, INDEX) if (path / name).exists()]):
            raise CheckpointError(
                f"{path} has neither {catalog.WEIGHTS} nor {INDEX}; give a safetensors file or a "
                "folder with one of those, or use run.load for a checkpoint"
            )
        path = found[0]
    if not path.name.endswith(".index.json"):
        return _tensors_in(path)
    file_of = read_index(path)
    content = {file: _tensors_in(files.inside(path.parent, file)) for file in sorted(set(file_of.values()))}
    for name, file in file_of.items():
        if name not in content[file]:
            raise _unreadable(path.parent / file, f"it lacks {name}, which the index gives it")
    return {name: content[file][name] for name, file in file_of.items()}


def _tensors_in(file: AnyPath) -> dict[str, LazyTensor]:
    try:
        return tensors_of(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(file, str(error)) from error


def read_index(file: AnyPath) -> dict[str, str]:
    """Read the name of each tensor's file from an index."""
    try:
        file_of = dict(documents.read(file)["weight_map"].items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unreadable(file, repr(error)) from error
    for name in file_of.values():
        if not files.is_relative_name(name):
            raise _unreadable(file, f"it names {name!r}, but may name only files inside its own folder")
    return file_of


def _unreadable(file: AnyPath, reason: str) -> Damaged:
    return Damaged(
        f"cannot read weights from {file} ({reason}). Nothing was changed; check the path, or fetch it again"
    )


def _download(name: str, revision: str | None, *, with_shards: bool) -> AnyPath:
    """Fetch the weights' file or their index. In the hub's cache, its folder is named after the commit."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise CheckpointError(
            f"there is no file or folder {name}; if it is a name on the hub, install huggingface_hub"
        ) from error
    try:
        try:
            return Path(hf_hub_download(name, catalog.WEIGHTS, revision=revision))
        except EntryNotFoundError:
            index = Path(hf_hub_download(name, INDEX, revision=revision))
        if with_shards:
            for file in sorted(set(read_index(index).values())):
                hf_hub_download(name, file, revision=revision)
        return index
    except CheckpointError:
        raise
    except Exception as error:  # the client's errors have no common base
        raise CheckpointError(
            f"there is no file or folder {name}, and the hub gave no safetensors weights under that name"
            f"{f' at the revision {revision}' if revision else ''}; "
            f"check the name, your login and the connection. The hub's client said: {error}"
        ) from error
