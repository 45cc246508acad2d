"""Lightning comes under two names, with separate classes, and a Trainer takes only its own package's."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def in_use() -> tuple[str, ...]:
    """Name the packages that the script has imported, or else those that are installed."""
    names = tuple(name for name in _NAMES if name in sys.modules)
    names = names or tuple(name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0]))
    if not names:
        raise ImportError('AbreastStrategy needs Lightning; install "abreast[lightning]"')
    return names


def of(instance: object) -> str:
    """Name the package from which an object of Lightning's comes."""
    modules = (kind.__module__ for kind in type(instance).__mro__)
    return next(name for module in modules for name in _NAMES if module.startswith(name))


def load(package: str, module: str) -> Any:
    return importlib.import_module(f"{package}.{module}")


@functools.cache
def strategy_class(ours: type, packages: tuple[str, ...]) -> type:
    """Make a class with our methods in front of those of the packages' `ParallelStrategy`."""
    bases = [load(package, "strategies").ParallelStrategy for package in packages]
    return type(ours.__name__, (ours, *bases), {"__module__": ours.__module__})
