"""What a journal can follow, send and compare. See Note [Journal]."""

import math
import operator
import sys
import sysconfig
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from abreast import _torch
from abreast.hf.reporting_containers import (
    CONTAINERS,
    Reporting,
    unwrapped,
)

ARRAYS = (np.ndarray, torch.Tensor)
DATA = (Number, str, np.generic, type(None), *ARRAYS)
_MAX_NUMEL = 4096  # an attribute with a larger array stays with its worker
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def can_travel(value: Any) -> bool:
    """Say whether a value is small, plain data."""
    value = unwrapped(value)
    if type(value) in (*CONTAINERS, tuple) or isinstance(value, Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return isinstance(getattr(value, "default_factory", list), type) and all(map(can_travel, items))
    is_small = not isinstance(value, ARRAYS) or math.prod(value.shape) <= _MAX_NUMEL
    return isinstance(value, DATA) and is_small and not isinstance(value, torch.nn.Parameter)


def checksum(value: Any) -> float:
    arrays = value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]
    return sum(torch.as_tensor(own).detach().nansum().item() for own in arrays if isinstance(own, ARRAYS))


def is_blank(value: object) -> bool:
    return value is None or isinstance(value, bool)


def has_same_items(first: Any, second: Any) -> bool:
    items = (own.values() if isinstance(own, dict) else own for own in (first, second))
    return len(first) == len(second) and all(map(operator.is_, *items))


def are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.to(second), second)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return isinstance(first, (*DATA, *CONTAINERS)) and bool(first == second)


def may_keep_tallies(value: object) -> bool:
    """Say whether a value is a metric, or a plain object of one of the script's own classes."""
    module = type(value).__module__
    is_installed = getattr(sys.modules.get(module), "__file__", _INSTALLED[0]).startswith(_INSTALLED)
    is_own = (module == "__main__" or not is_installed) and not module.startswith("abreast.")
    is_plain = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Reporting))
    return module.startswith("torchmetrics.") or (is_own and is_plain)


def fingerprint(value: Any) -> object:
    if isinstance(value, ARRAYS):
        return _torch.version(value) if isinstance(value, torch.Tensor) else value.tobytes()
    fields = vars(value).values()
    return [
        len(own) if isinstance(own, list) else repr(own) for own in fields if isinstance(own, list | Number)
    ]
