"""The names of checkpoints and their files, listing those in a folder, and their manifests."""

import re
from pathlib import Path

from abreast.checkpoint.storage import Damaged, documents, manifests
from abreast.checkpoint.storage.buckets import check_bucket_exists
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 2
MANIFEST, WEIGHTS, TENSORS, STATE = "manifest.json", "model.safetensors", "state.safetensors", "state.json"
_SHARD_FILE = re.compile(r"part-\d{5,}\.safetensors")
_NAME = re.compile(r"checkpoint-(\d{6,})-step-(\d+)")
_MAX_SUMMARIES = 4096

# A cache, since every save reads all manifests of its folder, and those of sharded runs are large.
_summaries: dict[tuple[object, ...], Manifest] = {}


def shard_file(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


def shard_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest["files"] if _SHARD_FILE.fullmatch(name)]


def is_checkpoint_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def newest_first(root: AnyPath) -> list[AnyPath]:
    """List a folder's checkpoints by the order of saving, which after a rollback is not that of steps."""
    return list(_in_store(root)) if isinstance(root, RemotePath) else _numbered(root)


def _numbered(root: AnyPath) -> list[AnyPath]:
    """List all that have a checkpoint's name, newest first."""
    try:
        return sorted(filter(_number_of, root.iterdir()), key=_order, reverse=True)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _in_store(root: RemotePath) -> dict[AnyPath, dict[str, str]]:
    """Find the checkpoints that have a manifest, newest first, with their files' versions, in one listing."""
    folders: dict[AnyPath, dict[str, str]] = {}
    for name, version in root.versions().items():
        folder, _, file = name.partition("/")
        folders.setdefault(root / folder, {})[file] = version
    whole = (path for path, content in folders.items() if MANIFEST in content and _number_of(path))
    return {path: folders[path] for path in sorted(whole, key=_order, reverse=True)}


def _number_of(path: AnyPath) -> str | None:
    found = _NAME.fullmatch(path.name)
    return found and found[1]


def _order(path: AnyPath) -> tuple[int, str]:
    return int(_number_of(path) or 0), path.name


def candidates(root: AnyPath) -> list[AnyPath]:
    """List the checkpoints in a folder, newest first, or the one that `root` names directly."""
    if root.exists() and not root.is_dir():
        raise CheckpointError(f"{root} is a file; give the folder that run.save wrote to")
    return newest_first(root) or ([root] if (root / MANIFEST).exists() else [])


def checkpoints_at(root: AnyPath) -> list[AnyPath]:
    """Return the `candidates` in a folder, or a damaged checkpoint that is named directly, or raise."""
    if not root.exists():
        check_bucket_exists(root)
        raise CheckpointError(f"there is no folder {root}; give the folder that run.save wrote to")
    if paths := candidates(root):
        return paths
    if is_checkpoint_name(root.name):
        return [root]
    raise CheckpointError(f"there is no checkpoint in {root}; give the folder that run.save wrote to")


def is_checkpoint(path: AnyPath) -> bool:
    """Say whether a path has a checkpoint's name or, as a renamed one does, its manifest."""
    if is_checkpoint_name(path.name):
        return True
    try:
        read_manifest(path)
    except Damaged:
        return False
    except CheckpointError:  # its format is a newer one
        return True
    return True


def next_name(root: AnyPath, step: int, skipped: int = 0) -> str:
    """Name a new checkpoint. Numbers may be `skipped` for saves that others are still writing."""
    last = max((_order(path)[0] for path in _numbered(root)), default=0)
    return f"checkpoint-{last + skipped + 1:06d}-step-{step}"


def manifests_in(root: AnyPath) -> dict[AnyPath, Manifest]:
    """Read the manifests of a folder's checkpoints, newest first. One with a foreign file is left out."""
    found, listed = {}, _in_store(root) if isinstance(root, RemotePath) else dict.fromkeys(_numbered(root))
    for path, versions in listed.items():
        try:
            key = _cache_key(Path(str(path))) if versions is None else (path, versions[MANIFEST])
            manifest = _summaries.get(key) or _summarise(key, read_manifest(path))
            names = {file.name for file in path.iterdir()} if versions is None else set(versions)
        except (OSError, CheckpointError):  # it is not known to be ours, and so is left alone
            continue
        if not path.is_symlink() and names <= {MANIFEST, *manifest["files"]}:
            found[path] = manifest
    return found


def write_manifest(path: Path, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    try:
        manifests.write(path / MANIFEST, manifest)
    except documents.OverLimit as error:
        raise CheckpointError(
            f"cannot save, since {error}; cut the tensors into fewer parts, with shard_parameters=NUMBER"
        ) from None
    _summarise(_cache_key(path), manifest)


def read_manifest(path: AnyPath) -> Manifest:
    """Read a checkpoint's manifest, and raise `Damaged` unless it lists the files of the format."""
    file = path / MANIFEST
    manifest = manifests.read(file, FORMAT, VERSION)
    optional = [WEIGHTS, *shard_files(manifest)] if "sharded" in manifest else []
    needed = {TENSORS, STATE, WEIGHTS}.difference(optional)
    if manifest["files"].keys() - optional != needed:
        raise Damaged(f"{file} must list {', '.join(sorted(needed))}, and only files inside its own folder")
    if type(manifest.get("step")) is not int or not isinstance(manifest.get("sharded", {}), dict):
        raise Damaged(f"{file} has been altered")
    try:
        documents.check_size(str(path / STATE), manifest["files"][STATE]["bytes"])
    except documents.OverLimit as error:
        raise Damaged(str(error)) from None
    return manifest


def _cache_key(path: Path) -> tuple[object, ...]:
    """Identify a checkpoint's manifest by what changes with its content, but not with its folder's name."""
    status = (path / MANIFEST).stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size, path.name


def _summarise(key: tuple[object, ...], manifest: Manifest) -> Manifest:
    """Cache a manifest, without its large table of shards."""
    if len(_summaries) >= _MAX_SUMMARIES:
        _summaries.clear()
    summary = {key: value for key, value in manifest.items() if key != "sharded"}
    _summaries[key] = summary
    return summary
