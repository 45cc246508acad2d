"""Copies of lists, dicts, sets and deques that tell a journal what is done with them. See Note [Journal]."""

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

Path = tuple[Any, ...]  # the name of an attribute, and the keys that lead into it

_DICTS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
CONTAINERS = (*_DICTS, list, set, collections.deque)
_WRITES = ("add", "append", "appendleft", "clear", "discard", "extend", "update", "__iadd__")
_READS = ("count", "index", "keys", "__add__", "__eq__", "__iter__", "__len__", "__reversed__")
_BOTH = ("insert", "pop", "popitem", "popleft", "remove", "sort", "__delitem__")


class Listener(Protocol):
    def record(self, path: Path, action: str, /, *args: Any, **options: Any) -> None: ...

    def hand_out(self, path: Path, value: Any) -> Any: ...


class Reporting:
    """The base of such a copy, in front of the container's own class, which is `plain`."""

    plain: Any
    listener: Listener
    path: Path

    def __new__(cls, *args: Any, **options: Any) -> Any:
        return cls.plain(*args, **options)  # for code that makes another container of the same type

    def __getitem__(self, key: Any) -> Any:
        value = self.plain.__getitem__(self, key)
        if isinstance(key, slice) or (isinstance(key, int) and key < 0 and not isinstance(self, dict)):
            self.listener.record(self.path, "read")
            return value
        value = self.listener.hand_out((*self.path, key), value)
        if isinstance(value, Reporting):
            self.plain.__setitem__(self, key, value)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, slice):
            self.listener.record(self.path, "__setitem__", key, value)
        else:
            self.listener.record((*self.path, key), "set", value)
        self.plain.__setitem__(self, key, value)

    def __contains__(self, item: Any) -> bool:
        self.listener.record(self.path, "read")
        return bool(self.plain.__contains__(self, item))

    def copy(self) -> Any:
        self.listener.record(self.path, "read")
        return plain_copy(self)

    __copy__ = copy

    def __reduce_ex__(self, protocol: object) -> Any:
        return copy.copy, (self.copy(),)


class _ReportingDict(Reporting):
    def __contains__(self, key: Any) -> bool:
        if not (is_there := self.plain.__contains__(self, key)):
            self.listener.record((*self.path, key), "read blank")
        return bool(is_there)

    def __missing__(self, key: Any) -> Any:
        """Make a `defaultdict`'s entry with no record, since the replay makes it too."""
        if (factory := getattr(self, "default_factory", None)) is not None:
            return self.plain.setdefault(self, key, factory())
        self.listener.record((*self.path, key), "read blank")
        return self.plain()[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self.listener.record((*self.path, key), "setdefault", default)
        if not self.plain.__contains__(self, key):
            self.plain.__setitem__(self, key, default)
        return self[key]

    def update(self, *args: Any, **options: Any) -> None:
        is_counter = self.plain is collections.Counter
        for key, value in (collections.Counter if is_counter else dict)(*args, **options).items():
            self[key] = self[key] + value if is_counter else value

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in self]  # type: ignore[attr-defined]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]


def reporting_copy(container: Any, listener: Listener, path: Path) -> Any:
    plain: Any = type(container)
    result = _fill(plain.__new__(_reporting_class(plain)), plain, container)
    result.listener, result.path = listener, path
    return result


def plain_copy(value: Any) -> Any:
    """Copy nested containers as plain ones, and share their other items."""
    plain = value.plain if isinstance(value, Reporting) else type(value)
    if plain is tuple:
        return tuple(map(plain_copy, value))
    if plain not in CONTAINERS:
        return value
    result = _fill(plain(), plain, value)
    if plain is not set:
        for key in list(result) if plain in _DICTS else range(len(result)):
            result[key] = plain_copy(result[key])
    return result


def _fill(empty: Any, plain: Any, source: Any) -> Any:
    """Give a new container the items and settings of another, without reporting on either."""
    if plain in _DICTS:
        if plain is collections.defaultdict:
            empty.default_factory = source.default_factory
        for key in list(plain.__iter__(source)):
            plain.__setitem__(empty, key, dict.__getitem__(source, key))
    else:
        limit = (source.maxlen,) if plain is collections.deque else ()
        plain.__init__(empty, plain.__iter__(source), *limit)
    return empty


@functools.cache
def _reporting_class(plain: type) -> Any:
    def reporting(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **options: Any) -> Any:
            if name in ("extend", "update", "__iadd__"):  # it may be given a generator
                args = tuple(map(list, args))
            if name not in _WRITES:
                is_of_keys = plain in _DICTS and name in ("keys", "__iter__", "__len__")
                self.listener.record(self.path, "read keys" if is_of_keys else "read")
            if name not in _READS:
                self.listener.record(self.path, name, *args, **options)
            return getattr(plain, name)(self, *args, **options)

        return method

    base = _ReportingDict if plain in _DICTS else Reporting
    names = [name for name in (*_READS, *_WRITES, *_BOTH) if hasattr(plain, name) and name not in vars(base)]
    return type(plain.__name__, (base, plain), {"plain": plain} | {name: reporting(name) for name in names})
