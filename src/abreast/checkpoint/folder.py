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

from abreast.checkpoint import files
from abreast.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 2  # the newest; a state with no sharded tensor is still written as version 1
MANIFEST, WEIGHTS, TENSORS, STATE = "manifest.json", "model.safetensors", "state.safetensors", "state.json"
_PART = re.compile(r"part-\d{5,}\.safetensors")
_NAME = re.compile(r"checkpoint-(\d{6,})-step-(\d+)")
_HIDDEN = re.compile(r"\.abreast-partial-[0-9a-f]{16}")
_MAX_MANIFEST_BYTES = {1: 1 << 16, 2: 1 << 30}  # by version


class Damaged(Exception):
    """This checkpoint is unusable, but an older one may do."""


def part_file(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


def part_files(manifest: dict[str, Any]) -> list[str]:
    return [name for name in manifest["files"] if _PART.fullmatch(name)]


def newest_first(root: Path) -> list[Path]:
    """By the order of saving, not by step: a run may have been rolled back."""
    found = [(int(m[1]), path) for path in root.iterdir() if (m := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, reverse=True)]


def begin(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for path in root.iterdir():
        if _HIDDEN.fullmatch(path.name) and not path.is_symlink():  # left by a job that was killed
            shutil.rmtree(path)
    partial = _hidden(root)
    partial.mkdir()
    return partial


def publish(partial: Path, step: int, entries: dict[str, Any], sharded: dict[str, Any]) -> Path:
    manifest = {
        "format": FORMAT,
        "version": 2 if sharded else 1,
        "step": step,
        "id": secrets.token_hex(8),
        "files": entries,
    }
    if sharded:
        manifest["sharded"] = sharded
    manifest["crc32"] = _checksum(manifest)
    files.write(partial / MANIFEST, [json.dumps(manifest, indent=None if sharded else 1).encode() + b"\n"])
    files.sync(partial)
    numbers = [int(path.name.split("-")[1]) for path in newest_first(partial.parent)]
    final = partial.rename(partial.with_name(f"checkpoint-{max(numbers, default=0) + 1:06d}-step-{step}"))
    files.sync(final.parent)
    return final


def prune(root: Path, keep: int, damaged: set[str]) -> None:
    """Delete only what has our name, our manifest and nothing but our files."""
    ours = [path for path in newest_first(root) if _is_ours(path)]
    sound = [path for path in ours if path.name not in damaged]
    for path in ours[ours.index(sound[keep - 1]) + 1 :] if len(sound) >= keep else ():
        shutil.rmtree(path.rename(_hidden(root)))


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        if (size := _size(file)) > _MAX_MANIFEST_BYTES[VERSION]:
            raise Damaged(f"{file} is far too large to be a manifest")
        manifest = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(f"{file} cannot be read: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{file} is not the manifest of an Abreast checkpoint")
    version, entries = manifest.get("version"), manifest.get("files")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than the {VERSION} that this Abreast reads; upgrade"
        )
    if version == 1 and size > _MAX_MANIFEST_BYTES[1]:
        raise Damaged(f"{file} is far too large to be a manifest")
    if not isinstance(entries, dict):
        raise Damaged(f"{file} lists no files")
    content = {TENSORS, STATE, *(part_files(manifest) if version == 2 else [WEIGHTS])}
    if entries.keys() != content:
        raise Damaged(f"{file} must list exactly {', '.join(sorted(content))}, inside its own folder")
    well_formed = all(isinstance(e, dict) and e.keys() == {"bytes", "crc32"} for e in entries.values())
    if version not in (1, 2) or not well_formed or manifest.pop("crc32", None) != _checksum(manifest):
        raise Damaged(f"{file} has been altered")
    return manifest


def verify(path: Path, manifest: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        entry = manifest["files"][name]
        try:
            if (size := _size(path / name)) != entry["bytes"]:
                raise Damaged(f"{path / name} has {size} bytes, not {entry['bytes']}")
            if files.checksum_of(path / name) != entry["crc32"]:
                raise Damaged(f"{path / name} has been altered: its checksum is wrong")
        except OSError as error:
            raise Damaged(f"{path / name} cannot be read: {error.strerror}") from error


def _size(file: Path) -> int:
    status = file.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise Damaged(f"{file} is a link or a special file")
    return status.st_size


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def _hidden(root: Path) -> Path:
    return root / f".abreast-partial-{secrets.token_hex(8)}"


def _is_ours(path: Path) -> bool:
    try:
        content = {MANIFEST, *read_manifest(path)["files"]}
    except (Damaged, CheckpointError):
        return False
    return not path.is_symlink() and {file.name for file in path.iterdir()} <= content
