"""A record of what a step reads and writes in an object's plain data, and its replay. See Note [Journal]."""

import functools
import operator
from collections.abc import Container
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast import _torch
from abreast._util.nested import leaves, map_tensors
from abreast.errors import AbreastError
from abreast.hf.reporting_containers import CONTAINERS, Path, Reporting, plain_copy, reporting_copy

_ARRAYS = (np.ndarray, torch.Tensor)
_DATA = (Number, str, np.generic, type(None), *_ARRAYS)
_MAX_NUMEL = 4096  # an attribute with a larger array stays with its worker
_ABSENT = object()


class Entry(NamedTuple):
    """One thing that a step has done.

    The action is "read", "read keys", "read blank" for what was None, False or missing, "set", "keep" for
    a value that stays with its worker, with whether it replaces another, or else a container's method.
    """

    path: Path
    action: str
    args: tuple[Any, ...]
    options: dict[str, Any]


class Journal:
    """What one micro-batch has done. After `close`, it can be sent to the other workers."""

    def __init__(self, target: object, exempt: Container[str]) -> None:
        self.exempt = exempt
        self.entries: list[Entry] = []
        self.objections: list[str] = []
        self._target: Any = target
        self._seen: dict[
            str, tuple[object, Any]
        ] = {}  # by name: the real value, and the one that the step sees
        self._arrays: dict[Path, tuple[Any, object]] = {}  # that it has read, and their fingerprints

    def record(self, path: Path, action: str, /, *args: Any, **options: Any) -> None:
        self.entries.append(Entry(path, action, args, options))

    def get_attribute(self, name: str) -> Any:
        real, value = self._look_up(name)
        if value is _ABSENT:
            self.record((name,), "read blank")
            return object.__getattribute__(self._target, name)  # which raises as usual
        if isinstance(value, (*_DATA, tuple, *CONTAINERS)):
            value = self.hand_out((name,), value)
            self._seen[name] = real, value
        return value

    def set_attribute(self, name: str, value: object) -> None:
        real, before = self._look_up(name)
        if name in self._seen and value is before:  # as after `+=` on a list
            return
        found = leaves(plain_copy(value))
        is_data = all(isinstance(own, (*_DATA, *CONTAINERS)) for own in found)
        is_data &= not any(isinstance(own, torch.nn.Parameter) for own in found)
        if is_data and all(np.prod(getattr(own, "shape", 1)) <= _MAX_NUMEL for own in found):
            self._seen[name] = real, value
            self.record((name,), "set", value)
            return
        is_moved = (name,) in self._arrays and _are_equal(before, value)
        is_first = before is None or before is _ABSENT
        self.record((name,), "keep", is_data and not (is_first or is_moved))
        vars(self._target)[name] = value  # such as a module that each worker makes on first use

    def hand_out(self, path: Path, value: Any) -> Any:
        """Return a container as a copy that reports here, and record the read of anything else."""
        if type(value) in CONTAINERS:
            return reporting_copy(value, self, path)
        if not isinstance(value, Reporting):
            self.record(path, "read blank" if value is None or value is False else "read")
        if isinstance(value, _ARRAYS) and path not in self._arrays and not self._has_set(path):
            self._arrays[path] = value, _fingerprint(value)
        return value

    def close(self, applies_at_once: bool) -> None:
        """Let go of the target and of graphs. With `applies_at_once`, nothing is left to replay."""
        self.entries = [
            entry._replace(args=map_tensors(torch.Tensor.detach, plain_copy(entry.args)))
            for entry in self.entries
        ]
        if applies_at_once:
            for entry in self.entries:
                _apply(self._target, entry)
            self.entries = []
        else:
            changed = (path for path, (own, before) in self._arrays.items() if _fingerprint(own) != before)
            self.objections += map(_builds_on_earlier, changed)
        self._target, self._seen, self._arrays = None, {}, {}

    def _has_set(self, path: Path) -> bool:
        return any(entry.action in ("set", "keep") and entry.path == path for entry in self.entries)

    def _look_up(self, name: str) -> tuple[object, Any]:
        real = vars(self._target).get(name, getattr(type(self._target), name, _ABSENT))
        known, value = self._seen.get(name, (real, real))
        return real, value if known is real else real


class Replay:
    """Applies journals that were all written from the same state, as if each had followed the one before."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._changed: set[Path] = set()
        self._new: dict[Path, tuple[Any, ...]] = {}  # what was blank, and the arguments that it was set with

    def apply(self, journal: Journal) -> None:
        if journal.objections:
            raise AbreastError(journal.objections[0])
        unseen, repeated = set(self._changed), self._repeated_beginnings(journal)
        for entry in journal.entries:
            path, action = entry.path, entry.action
            if path in repeated and action in ("read blank", "set"):
                if not isinstance(_value_at(self._target, path), CONTAINERS):  # which may have grown since
                    unseen.discard(path)
            elif action.startswith("read"):
                if any(self._affects(other, entry) for other in unseen):
                    raise AbreastError(_builds_on_earlier(path))
            else:
                if action in ("set", "keep"):
                    unseen = {other for other in unseen if other[: len(path)] != path}
                self._write(entry)

    def _write(self, entry: Entry) -> None:
        before = _value_at(self._target, entry.path)
        is_blank = before is None or before is False
        if is_blank and entry.action in ("set", "setdefault"):
            self._new.setdefault(entry.path, entry.args)
        if entry.action == "set":
            is_change = not _are_equal(before, entry.args[0])  # a move to the device is none
        elif entry.action == "keep":
            (is_change,) = entry.args
        else:
            is_change = is_blank or entry.action != "setdefault"
        if is_change:
            self._changed.add(entry.path)
        _apply(self._target, entry)

    def _affects(self, changed: Path, read: Entry) -> bool:
        if read.action == "read keys" and len(changed) > len(read.path):
            return changed[:-1] == read.path and changed in self._new
        return changed[: len(read.path)] == read.path[: len(changed)]

    def _repeated_beginnings(self, journal: Journal) -> set[Path]:
        """Find what a step has made on first use, just as an earlier micro-batch has already."""
        blanks = {entry.path for entry in journal.entries if entry.action == "read blank"} & self._new.keys()
        made = [entry for entry in journal.entries if entry.action == "set" and entry.path in blanks]
        others = {entry.path for entry in made if not _are_equal(entry.args, self._new[entry.path])}
        return {entry.path for entry in made} - others


def _apply(target: object, entry: Entry) -> None:
    if entry.action.startswith("read") or entry.action == "keep":
        return
    args, path, method = plain_copy(entry.args), entry.path, entry.action
    if method == "set" and len(path) == 1:
        setattr(target, path[0], *args)
        return
    if method in ("set", "setdefault"):
        args, path, method = (path[-1], *args), path[:-1], "__setitem__" if method == "set" else method
    holder = functools.reduce(operator.getitem, path[1:], getattr(target, path[0]))
    getattr(holder, method)(*args, **entry.options)


def _value_at(target: object, path: Path) -> object:
    value: Any = getattr(target, path[0], None)
    for key in path[1:]:
        value = value.get(key) if isinstance(value, dict) else value and value[key]
    return value


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.to(second), second)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)


def _fingerprint(array: Any) -> object:
    return _torch.version(array) if isinstance(array, torch.Tensor) else array.tobytes()


def _builds_on_earlier(path: Path) -> str:
    return (
        f"the step builds on self.{path[0]} as an earlier micro-batch has left it, which another worker may "
        "have had. Let the step only assign, append or call self.log, and read the results in log or in a "
        "callback; for a count, use self.state.global_step or self.accelerator.gather"
    )
