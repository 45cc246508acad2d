"""Recording what the device is asked to do."""

import contextlib
import ctypes
import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import abreast
from tests.simdev.library import TORCH, native

_OWN_FILES = ("autocast.py", "collectives.py", "kernels.py")
_WATCH = Path(abreast.__file__).parent / "loss" / "watch"  # two of its files pass the script's calls on
_NOT_THE_CALLER = (
    str(_WATCH / "calls.py"),
    str(_WATCH / "operators.py"),
    str(TORCH),
    *(str(Path(__file__).with_name(name)) for name in _OWN_FILES),
)
_lines = {"autograd": 0}  # numbered for the C++ part
_open = []  # the lists of the blocks that are recording, which may be nested


class Access(NamedTuple):
    """A kernel's use of the bytes from `start` to `end` in a block of memory."""

    block: int
    start: int
    end: int
    is_written: bool
    itemsize: int
    shape: list

    @property
    def nbytes(self):
        return min(self.end - self.start, self.itemsize * math.prod(self.shape))


class Entry(NamedTuple):
    """A kernel, a mark, an "alloc", "free", "record", "wait" or "record_stream", or a wait of the host."""

    kind: str
    stream: str  # such as "1/0", the default stream of device 1
    id: int = 0  # of a block or an event
    nbytes: int = 0
    name: str = ""  # of a kernel or a mark
    accesses: tuple = ()
    line: str = ""  # that has launched a kernel, or waits

    @property
    def is_sync(self):
        return self.kind.startswith("sync_")

    @property
    def is_collective(self):
        return self.name.startswith("collective ")


@contextlib.contextmanager
def tracing():
    """Yield a list, which has the block's entries once it has ended."""
    _collect()
    _open.append(entries := [])
    native().set_line_finder(_find_line)
    try:
        yield entries
    finally:
        if len(_open) == 1:
            native().set_line_finder(None)
        _collect()
        _open.pop()


def mark(name):
    """Put a mark in the trace: "step" between steps, or "message" where the hosts wait for each other."""
    torch.ops.simdev.trace_kernel(f"mark {name}", [], [])


def syncs(entries):
    """List the lines at which the host has waited for the device."""
    return [entry.line for entry in entries if entry.is_sync]


def _collect():
    lines = list(_lines)
    new = [_entry(lines, *fields) for fields in json.loads(f"[{torch.ops.simdev.take_trace()[:-1]}]")]
    for entries in _open:
        entries += new


def _entry(lines, kind, stream, *fields):
    if kind.startswith("sync_"):
        return Entry(kind, stream, fields[0], line=lines[fields[1]])
    if kind != "kernel":
        return Entry(kind, stream, *fields)
    name, accesses, line = fields
    if name.startswith("mark "):
        return Entry("mark", stream, name=name.removeprefix("mark "), line=lines[line])
    return Entry(kind, stream, name=name, accesses=[Access(*each) for each in accesses], line=lines[line])


@ctypes.CFUNCTYPE(ctypes.c_int)
def _find_line():
    frame = sys._getframe().f_back
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return _lines.setdefault(f"{frame.f_code.co_filename}:{frame.f_lineno}", len(_lines)) if frame else 0
