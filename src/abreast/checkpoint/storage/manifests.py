"""A manifest lists the files of a checkpoint with their checksums, and is written after them."""

import json
import zlib
from typing import Any

from abreast.checkpoint.storage import documents, files
from abreast.checkpoint.storage.remote import AnyPath
from abreast.checkpoint.storage.write_errors import Damaged
from abreast.errors import CheckpointError

Manifest = dict[str, Any]
"""A manifest has the keys `format`, `version`, `id` and `files`, and whatever its format adds."""


def write(file: AnyPath, manifest: Manifest) -> None:
    """Write a manifest, with a checksum of its own. Raises `documents.OverLimit` if it is too large."""
    indent = None if "sharded" in manifest else 1
    signed = manifest | {"crc32": _checksum(manifest)}
    text = json.dumps(signed, indent=indent, check_circular=False).encode() + b"\n"
    documents.check(file.name, text)
    files.write(file, [text], one_thread=True)


def read(file: AnyPath, format_name: str, newest_version: int) -> Manifest:
    """Read and check a manifest. One of a newer version is not `Damaged`, so no reader falls back from it."""
    try:
        manifest = documents.read(file)
    except (OSError, ValueError) as error:
        raise Damaged(f"{file} cannot be read: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != format_name:
        raise Damaged(f"{file} is not the manifest of an Abreast checkpoint")
    version, entries = manifest.get("version"), manifest.get("files")
    if type(version) is int and version > newest_version:
        raise CheckpointError(
            f"{file.parent} has format version {version}, newer than the {newest_version} that this Abreast "
            "reads; upgrade"
        )
    if not isinstance(entries, dict) or not all(map(files.is_relative_name, entries)):
        raise Damaged(f"{file} must list its files, and only files inside its own folder")
    is_well_formed = (
        type(version) is int
        and version > 0
        and isinstance(manifest.get("id"), str)
        and all(map(_is_entry, entries.values()))
    )
    if not is_well_formed or manifest.pop("crc32", None) != _checksum(manifest):
        raise Damaged(f"{file} has been altered")
    return manifest


def is_finite(manifest: Manifest) -> bool:
    """Say whether a checkpoint's trained weights are free of NaN and infinity, as far as it is known."""
    return manifest.get("finite") is not False


def _is_entry(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    return entry.keys() == {"bytes", "crc32"} and all(type(number) is int for number in entry.values())


def _checksum(manifest: Manifest) -> int:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"), check_circular=False)
    return zlib.crc32(text.encode())
