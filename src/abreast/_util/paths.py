"""Checking the folders that users give for checkpoints, weights and logs."""

import os
import re
from pathlib import Path

from abreast.errors import CheckpointError

_URL = re.compile(r"((?:\w+::)*[a-zA-Z][\w+.-]+):/(/?)")


class UrlError(CheckpointError, ValueError):
    """A URL cannot be used."""


def as_url(given: object) -> str | None:
    """Return the URL that a text or a path stands for, or None. A `Path` has lost its second slash."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not (found := _URL.match(f"{text}/")) or Path(f"{found[1]}:").is_dir():
        return None
    return f"{found[1]}://{text[found.end() :]}"


def local_folder(given: str | os.PathLike[str]) -> Path:
    """Expand `~`, and refuse a URL, which would otherwise become a local folder with a name like `s3:`."""
    if url := as_url(given):
        raise UrlError(
            f"the folder for logs or traces is a URL ({url.partition('://')[0]}://), but those are appended "
            "to as the run goes on; use a local folder, or a tracker that has a server"
        )
    return Path(given).expanduser()


def real_location(path: Path) -> Path:
    """Make a path absolute, and follow the links on the way to it, but not one that it ends with.

    `os.path.abspath` would take `link/..` for the folder that holds the link.
    """
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def check_is_utf8(path: object) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise CheckpointError(
            f"the path {os.fsencode(str(path))!r} is not UTF-8, so safetensors cannot open files in it; "
            "rename it"
        ) from None
