"""A record of what a step reads and writes in an object's plain data, and its replay. See Note [Journal]."""

import copy
import functools
import io
import operator
from collections.abc import Container, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from abreast._util.nested import map_tensors
from abreast.errors import AbreastError
from abreast.hf import plain_data
from abreast.hf.reporting_containers import (
    CONTAINERS,
    Path,
    Reporting,
    plain_copy,
    refill,
    reporting,
    unwrapped,
)

_ABSENT = object()


class Entry(NamedTuple):
    """One thing that a step has done.

    The action is "read", "read keys", "read blank" for what was None, a flag or missing, "set", "keep" for
    a value that stays with its worker, or else a container's method.
    """

    path: Path
    action: str
    args: tuple[Any, ...]
    options: dict[str, Any]


class _Kept(NamedTuple):
    """Stands for a value that stays with its worker."""

    is_change: bool
    total: float | None  # of its tensors, if it was made on first use


class Journal:
    """What one micro-batch has done. `close` undoes that, after which it can be sent to the other workers."""

    def __init__(self, target: object, exempt: Container[str]) -> None:
        self.exempt = exempt
        self.entries: list[Entry] = []
        self.objections: list[str] = []
        self._target: Any = target
        # Empty containers, which a hook may fill through a variable before the step comes to them.
        empty = (own for own in vars(target).values() if type(own) in CONTAINERS and not own)
        self._at_start = {id(own): copy.copy(own) for own in empty}
        self._attributes: dict[str, object] = {}  # that it has set, as they were
        self._containers: dict[int, tuple[Path, Any, Any]] = {}  # that it has changed, each with a copy
        self._arrays: dict[Path, tuple[Any, object]] = {}  # and tallies, each with its first fingerprint

    def record(self, path: Path, action: str, /, *args: Any, **options: Any) -> None:
        self.entries.append(Entry(path, action, plain_copy(args), options))

    def before_change(self, path: Path, container: Any) -> None:
        if id(container) not in self._containers:
            before = (
                self._at_start[id(container)] if id(container) in self._at_start else copy.copy(container)
            )
            self._containers[id(container)] = path, container, before

    def get_attribute(self, name: str) -> Any:
        try:
            value = object.__getattribute__(self._target, name)
        except AttributeError:
            self.record((name,), "read blank")
            raise
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.objections.append(_builds_on_earlier((name,)))
        if plain_data.may_keep_tallies(value) and not self._has_set((name,)):
            self._arrays.setdefault((name,), (value, plain_data.fingerprint(value)))
        is_data = isinstance(value, (*plain_data.DATA, tuple, *CONTAINERS))
        return self.hand_out((name,), value) if is_data else value

    def set_attribute(self, name: str, value: object) -> None:
        attributes, is_same = vars(self._target), isinstance(value, Reporting) and value.path == (name,)
        before, attributes[name] = attributes.get(name, _ABSENT), unwrapped(value)
        if is_same:  # as after `+=` on a list
            return
        if plain_data.can_travel(value):
            self._attributes.setdefault(name, before)
            self.record((name,), "set", value)
            return
        is_first = any(entry[:2] == ((name,), "read blank") for entry in self.entries)
        is_moved = (name,) in self._arrays and plain_data.are_equal(before, value)
        is_change = isinstance(value, plain_data.ARRAYS) and not (is_first or is_moved)
        self.record((name,), "keep", _Kept(is_change, plain_data.checksum(value) if is_first else None))

    def hand_out(self, path: Path, value: Any) -> Any:
        """Return a stand-in for a container, and record the read of anything else."""
        if type(value) in CONTAINERS:
            return reporting(value, self, path)
        self.record(path, "read blank" if plain_data.is_blank(value) else "read")
        if isinstance(value, plain_data.ARRAYS) and path not in self._arrays and not self._has_set(path):
            self._arrays[path] = value, plain_data.fingerprint(value)
        return value

    def close(self, stays_in_effect: bool) -> None:
        """Undo the step's changes and let go of its graphs, or else leave nothing to replay."""
        if stays_in_effect:
            self.objections += map(_builds_on_earlier, self._depending_on_workers())
            self.entries = []
        else:
            for path, (value, before) in self._arrays.items():
                if plain_data.fingerprint(value) != before:
                    self.objections.append(_builds_on_earlier(path))
            self._undo()
        detach = functools.partial(map_tensors, torch.Tensor.detach)
        self.entries = [entry._replace(args=detach(entry.args)) for entry in self.entries]
        self._target, self._at_start, self._attributes, self._containers, self._arrays = None, {}, {}, {}, {}

    def _depending_on_workers(self) -> Iterator[Path]:
        """In a step that gathers, find the totals that it also uses, and the lists that it appends to."""
        totals = set()
        for entry in self.entries:
            if entry.action == "append" or (entry.path in totals and entry.action == "read"):
                yield entry.path
            if entry.action == "set" and any(own[:2] == (entry.path, "read") for own in self.entries):
                totals.add(entry.path)

    def _undo(self) -> None:
        attributes = vars(self._target)
        for name in self._attributes:
            self._settle(name)
        unchanged = set()
        for path, container, before in self._containers.values():
            if plain_data.has_same_items(container, before) and not self._has_set(path):
                unchanged.add(path)
            refill(container, type(container), before)
        self.entries = [entry for entry in self.entries if entry.path not in unchanged or _is_read(entry)]
        for name, before in self._attributes.items():
            attributes.pop(name, None)
            if before is not _ABSENT:
                attributes[name] = before

    def _settle(self, name: str) -> None:
        """Record the last value of an attribute that was set, since a variable may have filled it.

        One that was made on first use, and then changed, keeps its history, to which other steps add theirs.
        """
        own = [entry for entry in self.entries if entry.path[0] == name]
        writes = [entry for entry in own if not _is_read(entry)]
        if own[0].action == "read blank" and len(writes) > 1:
            return
        self.entries = [e for e in self.entries if e.path[0] != name] + list(takewhile(_is_read, own))
        if name in vars(self._target) and plain_data.can_travel(final := vars(self._target)[name]):
            self.record((name,), "set", final)

    def _has_set(self, path: Path) -> bool:
        return any(entry.action in ("set", "keep") and entry.path == path for entry in self.entries)


class Replay:
    """Applies journals that were all written from the same state, as if each had followed the one before."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._changed: set[Path] = set()
        # Flags that steps have turned. One that is turned again marks no first use.
        self._turned: set[Path] = vars(target).setdefault("_turned_flags", set())
        self._turned_earlier = frozenset(self._turned)
        self._new: dict[Path, tuple[Any, ...]] = {}  # what was blank, and the arguments that it was set with

    def apply(self, journal: Journal) -> None:
        if journal.objections:
            raise AbreastError(journal.objections[0])
        unseen, repeated = set(self._changed), self._repeated_beginnings(journal)
        for entry in journal.entries:
            path, action = entry.path, entry.action
            if path in repeated and action in ("read blank", "set", "keep"):
                if not isinstance(_value_at(self._target, path), CONTAINERS):  # which may have grown since
                    unseen.discard(path)
            elif _is_read(entry):
                if any(self._affects(other, entry) for other in unseen):
                    raise AbreastError(_builds_on_earlier(path))
            else:
                if action in ("set", "keep", "clear"):
                    unseen = {other for other in unseen if other[: len(path)] != path}
                self._write(entry)

    def _write(self, entry: Entry) -> None:
        before = _value_at(self._target, entry.path)
        is_blank = plain_data.is_blank(before)
        if is_blank and entry.action in ("set", "setdefault"):
            self._new.setdefault(entry.path, entry.args)
        if entry.action == "set":
            is_change = not plain_data.are_equal(before, entry.args[0])  # a move to the device is none
        elif entry.action == "keep":
            is_change, total = entry.args[0]
            if total is not None and self._new.setdefault(entry.path, entry.args) != entry.args:
                raise AbreastError(_builds_on_earlier(entry.path))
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
        made = [e for e in journal.entries if e.action in ("set", "keep") and e.path in blanks]
        others = {entry.path for entry in made if not plain_data.are_equal(entry.args, self._new[entry.path])}
        self._turned.update(entry.path for entry in made if isinstance(entry.args[0], bool))
        return {entry.path for entry in made} - others - self._turned_earlier


def _is_read(entry: Entry) -> bool:
    return entry.action.startswith("read")


def _apply(target: object, entry: Entry) -> None:
    if _is_read(entry) or entry.action == "keep":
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


def _builds_on_earlier(path: Path) -> str:
    return (
        f"the step builds on self.{path[0]} as an earlier micro-batch has left it, which another worker may "
        "have had. Let the step only assign, append or call self.log, and read the results in log or in a "
        "callback. Use self.state.global_step as a count, and make what the step needs before training"
    )
