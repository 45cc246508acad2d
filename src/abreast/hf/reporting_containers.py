"""Stand-ins for lists, dicts, sets and deques that report what is done with them. See Note [Journal]."""

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from abreast import _torch
from abreast._util.nested import tensors_in

Path = tuple[Any, ...]  # the name of an attribute, and the keys that lead into it

_DICTS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
CONTAINERS = (*_DICTS, list, set, collections.deque)
_WRITES = ("add", "append", "appendleft", "clear", "discard", "extend", "update", "__iadd__")
_READS = ("count", "index", "keys", "__add__", "__eq__", "__iter__", "__len__", "__reversed__")
_BOTH = ("insert", "pop", "popitem", "popleft", "remove", "sort", "__delitem__")


class Listener(Protocol):
    def record(self, path: Path, action: str, /, *args: Any, **options: Any) -> None: ...

    def hand_out(self, path: Path, value: Any) -> Any: ...

    def before_change(self, path: Path, container: Any) -> None: ...


class Reporting:
    """Passes each call on to the `original`. It is of that class too, with the same items, for code in C."""

    plain: Any  # that class
    original: Any
    listener: Listener
    path: Path

    def __new__(cls, *args: Any, **options: Any) -> Any:
        return cls.plain(*args, **options)  # for code that makes another container of the same type

    def change(self, path: Path, action: str, make: Callable[[], Any], *args: Any, **options: Any) -> Any:
        self.listener.before_change(self.path, self.original)
        self.listener.record(path, action, *args, **options)
        result = make()
        self.mirror()
        return self if result is self.original else result

    def mirror(self) -> None:
        refill(self, self.plain, self.original)
        last = self.original[-1] if self.plain is list and self.original else None
        if type(last) is torch.Tensor:  # `torch.cat` reads a list through none of its methods
            witness: Any = last.as_subclass(_Witness)
            witness.report = functools.partial(self.listener.record, self.path, "read")
            self.plain.__setitem__(self, -1, witness)

    def __getitem__(self, key: Any) -> Any:
        if self.plain in _DICTS or (isinstance(key, int) and key >= 0):
            return self.listener.hand_out((*self.path, key), self.original[key])
        self.listener.record(self.path, "read")
        return self.original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        assign = functools.partial(self.original.__setitem__, key, value := unwrapped(value))
        if isinstance(key, slice):
            self.change(self.path, "__setitem__", assign, key, value)
        else:
            self.change((*self.path, key), "set", assign, value)

    def __contains__(self, item: Any) -> bool:
        self.listener.record(self.path, "read")
        return item in self.original

    def copy(self) -> Any:
        self.listener.record(self.path, "read")
        return copy.copy(self.original)

    __copy__ = copy

    def __reduce_ex__(self, protocol: object) -> Any:
        return copy.copy, (self.copy(),)


class _ReportingDict(Reporting):
    def __contains__(self, key: Any) -> bool:
        if key not in self.original:
            self.listener.record((*self.path, key), "read blank")
        return key in self.original

    def __getitem__(self, key: Any) -> Any:
        if self.plain is collections.defaultdict and key not in self.original:
            self.listener.before_change(self.path, self.original)  # the replay makes the entry too
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self.change((*self.path, key), "setdefault", lambda: self.original.setdefault(key, default), default)
        return self[key]

    def update(self, *args: Any, **options: Any) -> None:
        is_counter = self.plain is collections.Counter
        for key, value in (collections.Counter if is_counter else dict)(*args, **options).items():
            self[key] = self[key] + value if is_counter else value

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in self]  # type: ignore[attr-defined]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]


class _Witness(torch.Tensor):
    """An item that reports when torch uses it."""

    report: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_subclasses():
            mirrored = [list.copy(own) if isinstance(own, list) else own for own in args]
            for tensor in tensors_in([mirrored, kwargs]):
                if isinstance(tensor, _Witness):
                    tensor.report()
            return function(*args, **(kwargs or {}))


def reporting(container: Any, listener: Listener, path: Path) -> Any:
    plain: Any = type(container)
    result = plain.__new__(_reporting_class(plain))
    result.original, result.listener, result.path = container, listener, path
    result.mirror()
    return result


def unwrapped(value: Any) -> Any:
    return value.original if isinstance(value, Reporting) else value


def plain_copy(value: Any) -> Any:
    """Copy nested containers as plain ones, and share their other items."""
    if type(value := unwrapped(value)) is tuple:
        return tuple(map(plain_copy, value))
    if type(value) not in CONTAINERS:
        return value
    result = copy.copy(value)
    if type(value) is not set:
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = plain_copy(result[key])
    return result


def refill(target: Any, plain: Any, source: Any) -> None:
    """Give a container of the class `plain`, or of a subclass, just the items of another."""
    plain.clear(target)
    if plain in _DICTS:
        for key, value in source.items():
            plain.__setitem__(target, key, value)
    else:
        (set.update if plain is set else plain.extend)(target, source)


@functools.cache
def _reporting_class(plain: type) -> Any:
    def passed_on(name: str) -> Callable[..., Any]:
        def method(self: Reporting, *args: Any, **options: Any) -> Any:
            if name in ("extend", "update", "__iadd__"):  # it may be given a generator
                args = tuple(map(list, args))
            call = functools.partial(getattr(self.original, name), *map(unwrapped, args), **options)
            if name not in _WRITES:
                is_of_keys = plain in _DICTS and name in ("keys", "__iter__", "__len__")
                self.listener.record(self.path, "read keys" if is_of_keys else "read")
            return call() if name in _READS else self.change(self.path, name, call, *args, **options)

        return method

    base = _ReportingDict if plain in _DICTS else Reporting
    names = [name for name in (*_READS, *_WRITES, *_BOTH) if hasattr(plain, name) and name not in vars(base)]
    return type(plain.__name__, (base, plain), {"plain": plain} | {name: passed_on(name) for name in names})
