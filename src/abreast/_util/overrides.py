"""Changing an object's attributes, or the environment, for a while."""

import contextlib
import os
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def replaced(target: object, **attributes: object) -> Iterator[None]:
    """Replace an object's attributes for a while. On an instance, they go before any subclass's methods."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextlib.contextmanager
def replaced_in_class(kind: type, **methods: Callable[..., object]) -> Iterator[None]:
    """Replace methods that a class defines, for a while, by functions that get no `self`."""
    before = {name: vars(kind)[name] for name in methods}
    try:
        for name, method in methods.items():
            setattr(kind, name, staticmethod(method))
        yield
    finally:
        for name, method in before.items():
            setattr(kind, name, method)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
