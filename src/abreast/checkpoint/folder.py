"""A folder of checkpoints: naming, publishing, verifying and pruning them.

A checkpoint is written under a hidden name and then renamed, and is renamed back to a hidden name
before it is deleted. So whatever has a checkpoint's name was complete when it got it.
"""

import json
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abreast.checkpoint import documents, files
from abreast.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 2
MANIFEST, WEIGHTS, TENSORS, STATE = "manifest.json", "model.safetensors", "state.safetensors", "state.json"
_PART = re.compile(r"part-\d{5,}\.safetensors")
_NAME = re.compile(r"checkpoint-(\d{6,})-step-(\d+)")
_HIDDEN = re.compile(r"\.abreast-partial-[0-9a-f]{16}")
_MAX_PLAIN_MANIFEST_BYTES = 1 << 16  # of one that has no table of sharded tensors
_MAX_SUMMARIES = 4096

Manifest = dict[str, Any]

# Every save asks for all manifests of its folder, and the tables of sharded runs take long to read.
_summaries: dict[tuple[object, ...], Manifest] = {}


class Damaged(Exception):
    """This checkpoint is unusable, but an older one may do."""


def part_file(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


def part_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest["files"] if _PART.fullmatch(name)]


def newest_first(root: Path) -> list[Path]:
    """By the order of saving, not by step: a run may have been rolled back."""
    found = [(int(m[1]), path) for path in root.iterdir() if (m := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, reverse=True)]


def manifests_in(root: Path) -> dict[Path, Manifest]:
    """Newest first, of what has our name, our manifest and nothing but our files. Tables are left out."""
    found = {}
    for path in newest_first(root):
        try:
            manifest = _summaries.get(_version_of(path)) or _summarise(path, read_manifest(path))
        except (OSError, Damaged, CheckpointError):  # it is not known to be ours, and so is left alone
            continue
        if not path.is_symlink() and {file.name for file in path.iterdir()} <= {MANIFEST, *manifest["files"]}:
            found[path] = manifest
    return found


def next_name(root: Path, step: int) -> str:
    numbers = [int(path.name.split("-")[1]) for path in newest_first(root)]
    return f"checkpoint-{max(numbers, default=0) + 1:06d}-step-{step}"


def hidden_name(root: Path) -> Path:
    return root / f".abreast-partial-{secrets.token_hex(8)}"


def is_checkpoint_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.fullmatch(name))


def publish(partial: Path, name: str, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    manifest["crc32"] = _checksum(manifest)
    text = (
        json.dumps(manifest, indent=None if "sharded" in manifest else 1, check_circular=False).encode()
        + b"\n"
    )
    try:
        documents.check(MANIFEST, text)
    except documents.OverLimit as error:
        raise CheckpointError(
            f"cannot save, since {error}; cut the tensors into fewer parts, with shard_parameters=NUMBER"
        ) from None
    files.write(partial / MANIFEST, [text], one_thread=True)
    files.sync(partial)
    final = partial.rename(partial.with_name(name))
    files.sync(partial.parent)
    _summarise(final, manifest)


def delete(path: Path) -> None:
    if path.exists():  # the script may have moved it away during a background save
        shutil.rmtree(path.rename(hidden_name(path.parent)))


def read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    try:
        size = _size(file)
        manifest = documents.read(file)
    except (OSError, ValueError) as error:
        raise Damaged(f"{file} cannot be read: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{file} is not the manifest of an Abreast checkpoint")
    version, entries = manifest.get("version"), manifest.get("files")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than the {VERSION} that this Abreast reads; upgrade"
        )
    if "sharded" not in manifest and size > _MAX_PLAIN_MANIFEST_BYTES:
        raise Damaged(f"{file} is far too large to be a manifest")
    if not isinstance(entries, dict):
        raise Damaged(f"{file} lists no files")
    optional = [WEIGHTS, *part_files(manifest)] if "sharded" in manifest else []
    needed = {TENSORS, STATE, WEIGHTS}.difference(optional)
    if entries.keys() - optional != needed:
        raise Damaged(f"{file} must list {', '.join(sorted(needed))}, and only files inside its own folder")
    well_formed = all(isinstance(e, dict) and e.keys() == {"bytes", "crc32"} for e in entries.values())
    if version not in (1, 2) or not well_formed or manifest.pop("crc32", None) != _checksum(manifest):
        raise Damaged(f"{file} has been altered")
    return manifest


def verify(path: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        entry = manifest["files"][name]
        try:
            if (size := _size(path / name)) != entry["bytes"]:
                raise Damaged(f"{path / name} has {size} bytes, not {entry['bytes']}")
            if name == STATE:
                documents.check_size(str(path / name), size)
            if files.checksum_of(path / name) != entry["crc32"]:
                raise Damaged(f"{path / name} has been altered: its checksum is wrong")
        except documents.OverLimit as error:
            raise Damaged(str(error)) from None
        except OSError as error:
            raise Damaged(f"{path / name} cannot be read: {error.strerror}") from error


def _version_of(path: Path) -> tuple[object, ...]:
    """It changes when the checkpoint's manifest does."""
    status = (path / MANIFEST).lstat()
    return path.absolute(), status.st_ino, status.st_mtime_ns, status.st_size


def _summarise(path: Path, manifest: Manifest) -> Manifest:
    """It is remembered without its table."""
    if len(_summaries) >= _MAX_SUMMARIES:
        _summaries.clear()
    summary = {key: value for key, value in manifest.items() if key not in ("sharded", "crc32")}
    _summaries[_version_of(path)] = summary
    return summary


def _size(file: Path) -> int:
    status = file.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise Damaged(f"{file} is a link or a special file")
    return status.st_size


def _checksum(manifest: Manifest) -> int:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"), check_circular=False)
    return zlib.crc32(text.encode())
