"""Reading JSON files of unknown origin, within limits that bound the time and the memory."""

import json
from typing import Any

import numpy as np

from abreast.checkpoint.storage import files
from abreast.checkpoint.storage.remote import AnyPath

MAX_BYTES = 1 << 28
MAX_VALUES = 1 << 24  # each becomes a Python object, of up to 25 times the size of its text
MAX_DEPTH = 200

_BLOCK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class OverLimit(ValueError):
    """A JSON text is too large or too deeply nested."""


def read(file: AnyPath) -> Any:
    """Parse an ordinary file. Raises `OSError` or `ValueError`."""
    check_size(file.name, size := files.size_of(file))
    with file.open("rb") as opened:
        text = opened.read(size)
    check(file.name, text)
    return json.loads(text.decode("utf-8-sig"))  # json would take UTF-16 too, which `check` misreads


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise OverLimit(f"{name} is far too large: it has {size:,} bytes, and the limit is 256 MiB")


def check(name: str, text: bytes) -> None:
    """Raise `OverLimit` if a JSON text is past a limit, without parsing it."""
    check_size(name, len(text))
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise OverLimit(f"{name} is far too large: it has more values than the limit of {MAX_VALUES:,}")
    if _is_too_deep(text):
        raise OverLimit(f"{name} is nested more deeply than the limit of {MAX_DEPTH} levels")


def _is_too_deep(text: bytes) -> bool:
    """Say whether the brackets outside strings nest more deeply than `MAX_DEPTH`."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    quotes = depth = 0
    for start in range(0, len(marks), _BLOCK):
        block = marks[start : start + _BLOCK]
        is_quote = block == ord('"')
        is_bracket = ~is_quote & ((quotes + is_quote.cumsum()) % 2 == 0)
        opens = (block == ord("[")) | (block == ord("{"))
        depths = depth + (np.where(opens, 1, -1) * is_bracket).cumsum()
        if depths.max() > MAX_DEPTH:
            return True
        quotes, depth = quotes + int(is_quote.sum()), int(depths[-1])
    return False
