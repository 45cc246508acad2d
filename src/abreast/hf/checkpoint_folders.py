"""The Trainer's folders `checkpoint-STEP`: their manifests, choosing one to resume, and pruning them."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import (
    OPTIMIZER_NAME,
    SCALER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from abreast.checkpoint import storage
from abreast.checkpoint.format import catalog
from abreast.checkpoint.format.tensor_files import replaced_weights
from abreast.checkpoint.storage import Damaged, documents, files, manifests, uploads
from abreast.checkpoint.storage.local_copies import local_copy
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.comm import WorkerGroup
from abreast.errors import CheckpointError, warn
from abreast.weights import find_files

PLACE, RANDOM, OUTSIDE = "abreast_state.json", "rng_state.pth", "abreast_parameters.pt"
OPTIMIZER = "abreast"  # a folder with one checkpoint in our own format
MANIFEST = "abreast_manifest.json"

_FORMAT, _VERSION = "abreast-trainer-checkpoint", 1
_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
_INDICES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_DOCUMENTS = (TRAINER_STATE_NAME, PLACE, *_INDICES)
REFERENCE = "abreast_reference"
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_RESUMED_FROM = (OPTIMIZER_NAME, SCHEDULER_NAME, SCALER_NAME, OUTSIDE, OPTIMIZER, "rng_state*.pth")


def seal(checkpoint: Path, is_finite: bool, after_failure: bool = False) -> None:
    """Flush a checkpoint's files, and write the manifest of those that the result of a resume depends on."""
    names = list(filter(_needs_checksum, files.files_under(checkpoint)))
    manifest = {"format": _FORMAT, "version": _VERSION, "id": secrets.token_hex(8), "finite": is_finite}
    manifest |= {"time": time.time(), **({"after_failure": True} if after_failure else {})}
    manifests.write(checkpoint / MANIFEST, manifest | {"files": files.sync_and_sum(checkpoint, names)})


def accept_changes(checkpoint: Path) -> None:
    """Update a folder's manifest, if it has one, after the script itself has rewritten or deleted files."""
    if (manifest := _read_manifest(checkpoint)) is None:
        return
    sealed_at, entries = (checkpoint / MANIFEST).stat().st_mtime_ns, {}
    for name, entry in manifest["files"].items():
        if (path := files.inside(checkpoint, name)).is_file():
            entries[name] = entry if path.stat().st_mtime_ns < sealed_at else files.entry_of(path)
    if entries != manifest["files"]:
        with storage.draft_in(checkpoint, "a manifest") as draft:
            files.sync_all(checkpoint)
            manifests.write(draft.path / MANIFEST, manifest | {"files": entries})
            draft.commit()


def replaced_files(checkpoint: AnyPath, draft: Path) -> list[AnyPath]:
    """List what a resume might read of an earlier checkpoint of the same name. Other files stay."""
    earlier = [path for pattern in _RESUMED_FROM for path in checkpoint.glob(pattern)]
    return [*earlier, *(checkpoint / OPTIMIZER).glob("*"), *replaced_weights(checkpoint, draft)]


class Opened(NamedTuple):
    """A verified checkpoint, and a folder on this machine with its files."""

    path: AnyPath
    local: Path


def last_in(root: AnyPath) -> AnyPath | None:
    storage.finish_commits(root)
    return next(iter(_by_step(root)), None)


def choose(
    workers: WorkerGroup, root: AnyPath, wanted: AnyPath | None, until: contextlib.ExitStack
) -> Opened | None:
    """Open the checkpoint to resume: `wanted`, or the last in `root`, or an older one if that is unusable."""

    def find(root: AnyPath) -> list[AnyPath]:
        storage.finish_commits(root)
        numbered = _by_step(root)
        if wanted is None:
            return numbered
        _check_exists(wanted)
        return numbered[numbered.index(wanted) :] if wanted in numbered else [wanted]

    def is_needed(name: str) -> bool:
        return not name.startswith(f"{OPTIMIZER}/") or name.endswith(catalog.MANIFEST)

    return _open(workers, root, find, _describe, is_needed, until)


def open_weights(workers: WorkerGroup, checkpoint: AnyPath, until: contextlib.ExitStack) -> Path:
    """Return a local folder with a checkpoint's weights, or raise on all workers unless those are whole."""

    def find(root: AnyPath) -> list[AnyPath]:
        _check_exists(checkpoint)
        return [checkpoint]

    def describe(path: AnyPath) -> Manifest:
        manifest = _read_manifest(path) or {"id": "stock", "files": {}}
        entries = manifest["files"].items()
        return manifest | {"files": {name: entry for name, entry in entries if "model" in name}}

    def is_needed(name: str) -> bool:
        return name.partition("/")[0] not in _RESUMED_FROM

    opened = _open(workers, checkpoint, find, describe, is_needed, until)
    assert opened is not None
    return opened.local


def _open(
    workers: WorkerGroup,
    root: AnyPath,
    find: Callable[[AnyPath], list[AnyPath]],
    describe: Callable[[AnyPath], Manifest],
    is_needed: Callable[[str], bool],
    until: contextlib.ExitStack,
) -> Opened | None:
    copies = []

    def use(path: AnyPath, manifest: Manifest) -> None:
        copies.append(local_copy(workers, path, is_needed, until))

    path = storage.use_newest(workers, root, find, describe, use, _warn)
    return None if path is None else Opened(path, copies[-1])


def own_format_in(checkpoint: Path) -> str | None:
    """Name the checkpoint in our own format that belongs to this one, relative to it, if there is one."""
    return next(iter(_own_format_in(checkpoint, _read_manifest(checkpoint) or {"files": {}})), None)


def _own_format_in(checkpoint: AnyPath, manifest: Manifest) -> list[str]:
    """Go by the manifest, since a bucket may also hold what a killed save has written for the same step."""
    listed = [
        name.removesuffix(f"/{catalog.MANIFEST}")
        for name in manifest["files"]
        if name.startswith(f"{OPTIMIZER}/")
    ]
    return listed or [f"{OPTIMIZER}/{path.name}" for path in catalog.newest_first(checkpoint / OPTIMIZER)]


def prune(saved: AnyPath, limit: int, best: str | None) -> None:
    """Keep the checkpoints that the stock Trainer would: `limit` of them, with the newest and the best."""
    others = [path for path in _by_age(saved.parent) if path != saved]
    spared = [path for path in others if _is_same(path, best)]
    is_best_extra = any(path not in others[: limit - 1] for path in spared)
    storage.prune([saved, *others], max(1, limit - is_best_extra), _is_finite, spared)


def prune_after_failure(root: AnyPath, keep: int, best: str | None) -> None:
    """Keep so many of the checkpoints that failures have left, and all others."""
    left = [path for path in _by_age(root) if _field_of(path, "after_failure")]
    storage.prune(left, keep, _is_finite, [path for path in left if _is_same(path, best)])


def prune_all_but(root: AnyPath, best: str) -> None:
    """Keep only the best checkpoint, as the stock Trainer does at its end if its limit is 1."""
    paths = _by_age(root)
    if spared := [path for path in paths if _is_same(path, best)]:
        storage.prune([*spared, *paths], len(spared), _is_finite, spared)


def _needs_checksum(name: str) -> bool:
    if name.startswith(f"{OPTIMIZER}/"):  # which has checksums of its own
        return name.endswith(f"/{catalog.MANIFEST}")
    return name in _DOCUMENTS or (name.endswith(TENSOR_SUFFIXES) and name != TRAINING_ARGS_NAME)


def _warn(message: str) -> None:
    warn(
        f"{message}. (To use a checkpoint as it is, such as one that you have edited, delete its {MANIFEST}.)"
    )


def _check_exists(checkpoint: AnyPath) -> None:
    if not checkpoint.is_dir():
        raise CheckpointError(
            f"worker 0 finds no {TRAINER_STATE_NAME} in {checkpoint}; give the path of a folder "
            "checkpoint-STEP"
        )


def _describe(checkpoint: AnyPath) -> Manifest:
    """List all files that have checksums. A checkpoint with no manifest need only be complete."""
    _check_is_safe_to_open(checkpoint)
    manifest = _read_manifest(checkpoint)
    if manifest is None:
        _check_is_complete(checkpoint)
        manifest = {"id": "stock", "files": {}}
    for inner in (checkpoint / name for name in _own_format_in(checkpoint, manifest)):
        for name, entry in catalog.read_manifest(inner)["files"].items():
            manifest["files"][f"{OPTIMIZER}/{inner.name}/{name}"] = entry
    return manifest


def _check_is_safe_to_open(checkpoint: AnyPath) -> None:
    """Refuse what would make transformers wait for ever, fail to parse, or read outside the folder."""
    for path in checkpoint.iterdir():
        if path.name == OPTIMIZER and path.is_symlink():
            raise files.linked_folder(path)
        if path.exists() and not (path.is_dir() or path.is_file()):
            raise Damaged(f"{path} is no ordinary file")
        if path.name in (TRAINER_STATE_NAME, PLACE, "config.json"):
            try:
                documents.read(path)
            except (OSError, ValueError) as error:
                raise Damaged(f"{path} cannot be read: {error}") from error
        for name in set(find_files.read_index(path).values()) if path.name in _INDICES else ():
            if not files.inside(checkpoint, name).is_file():
                raise Damaged(f"{checkpoint / name} is missing, or is no ordinary file")


def _read_manifest(checkpoint: AnyPath) -> Manifest | None:
    file = checkpoint / MANIFEST
    return manifests.read(file, _FORMAT, _VERSION) if files.is_there(file) else None


def _check_is_complete(checkpoint: AnyPath) -> None:
    def has(*names: str) -> bool:
        return any((checkpoint / name).exists() for name in names)

    if not has(TRAINER_STATE_NAME):
        raise Damaged(f"there is no {TRAINER_STATE_NAME} in {checkpoint}, as a folder checkpoint-STEP has")
    needed = [SCHEDULER_NAME] if has(OPTIMIZER_NAME, OPTIMIZER) else []
    if has(PLACE) and has(SCHEDULER_NAME):  # other writers keep these in other ways
        needed += [RANDOM] if has(OPTIMIZER) else [RANDOM, OPTIMIZER_NAME]
    for name in needed:
        if not has(name):
            raise Damaged(f"{checkpoint / name} is missing")


def _is_finite(checkpoint: AnyPath) -> bool:
    """Say whether a checkpoint is whole and has finite weights, and so is worth sparing."""
    try:
        return manifests.is_finite(_describe(checkpoint))
    except (OSError, CheckpointError):
        return False


def _by_step(root: AnyPath) -> list[AnyPath]:
    """List a folder's checkpoints, with the highest step first."""
    unfinished = uploads.unfinished_in(root) if isinstance(root, RemotePath) else ()
    found = [
        path
        for path in root.glob("*")
        if _NAME.fullmatch(path.name) and path not in unfinished and path.is_dir()
    ]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)


def _by_age(root: AnyPath) -> list[AnyPath]:
    """List a folder's checkpoints, newest first. Times that are all alike say nothing, as after a copy."""
    times = {path: _time_of(path) for path in _by_step(root)}
    if max(times.values(), default=0) - min(times.values(), default=0) < 1:
        return list(times)
    return sorted(times, key=times.__getitem__, reverse=True)


def _time_of(checkpoint: AnyPath) -> float:
    return checkpoint.stat().st_mtime if isinstance(checkpoint, Path) else _field_of(checkpoint, "time") or 0


def _field_of(checkpoint: AnyPath, name: str) -> Any:
    """Read a field of a checkpoint's manifest, or return None if either is missing or damaged."""
    with contextlib.suppress(Damaged):
        return (_read_manifest(checkpoint) or {}).get(name)
    return None


def _is_same(path: AnyPath, other: str | None) -> bool:
    return other is not None and path.resolve() == storage.find_folder(other).resolve()
