"""The form that a checkpoint's state must have, as docs/formats.md describes it.

A *form* is a type or a union of types; a list of one form, for any number of items; a tuple of forms, for
one item each; or a dict of forms by key. There, `"key?"` may be absent, and `"*"` stands for all other keys.
Keys that a form does not name may hold any `Plain` data.
"""

import collections
import types
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.checkpoint.format.lazy_tensors import LazyTensor


class WrongForm(ValueError):
    """Stored data is not as the format describes it."""


class Count:
    """The form of a whole number that is not negative, and fits 64 bits."""


class Plain:
    """The form of any data that is no longer than its bytes, as a `range` or an empty tensor can be."""


class NonEmpty:
    """The form of a stored tensor with at least one row. With none, its sum would be larger than itself."""


class OrNone(NamedTuple):
    """The form of a value that is None, or else has `form`."""

    form: "Form"


Form = type | types.UnionType | OrNone | list[Any] | tuple[Any, ...] | Mapping[str, Any]

_TENSOR = LazyTensor | torch.Tensor
_USERS = {"*": object}  # a mapping whose values the script's own objects judge
_RANDOM = {"python": (int, [int], float | None), "numpy": Plain, "torch": torch.Tensor}
_COMPRESSOR = OrNone({"kind": str, "state": _USERS, "residuals": OrNone({"*": NonEmpty})})
_TRACE = {
    "start?": [object],
    "stream?": object,
    "samplers?": [object],
    "lanes?": {"*": (Count, Count, object)},
}
_LOADER = {
    "signature": {"split": str},
    "state": {
        "epoch": Count,
        "position": Count,
        "turn?": Count,
        "source": {
            "generators?": [object],
            "trace?": OrNone(_TRACE),
            "stream?": object,
            "samplers?": [object],
        },
        "stream?": OrNone(_RANDOM),
        "draws?": OrNone({}),
        "history?": {"number": Count},
    },
}
_COMMON = {"step": Count, "models": [_USERS]}
_OPTIMIZERS = {
    "optimizers": [{"class": str, "groups": [_USERS | {"params": [str]}], "state": _USERS, "extra": _USERS}],
    "compressor": _COMPRESSOR,
    "loss_scale": OrNone({}),
}
_RUN = _OPTIMIZERS | {
    "seed": OrNone(Integral),
    "seeds?": {"common": OrNone(Integral), "num_loaders": Count, "is_legacy?": bool, "looks?": [Count]},
    "lineage?": [str],
    "studies?": {
        "studied": [str],
        "places": {"*": (str, OrNone(Count), *[bool] * 5, str)},
        "awaited": {"*": Count},
        "compiled_batches": Count,
    },
    "controller?": dict.fromkeys(("updates", "steps", "reductions"), Count)
    | dict.fromkeys(("before_backward", "stepped", "stepped_ever"), Plain),
    "frozen?": [{"*": {"dtype": str, "shape": [Count], "checksum": str}}],
    "parameters": {"*": _TENSOR},
    "schedulers": [{"class": str, "state": object}],
    "unprepared_schedulers?": [{"class": str, "optimizer": Count, "steps": Count, "state": object}],
    "registered": _USERS,
    "gradients": {"*": _TENSOR},
    "used_gradients?": [str],
    "reducer": {"guess": Plain, "buckets": Plain},
    "data_workers": Count,
    "workers": [
        {
            "random": _RANDOM,
            "random_ahead?": _RANDOM,
            "loaders": [_LOADER],
            "registered": _USERS,
            "generators?": {"*": [([Plain], Plain)]},
            "in_place?": {},
            "on_host?": {"*": [str]},
        }
    ],
}
_PROCESS = {"compressors": [_COMPRESSOR], "random": _RANDOM}
_ACCELERATOR = _PROCESS | {
    "accelerator": {
        "optimizers": [_USERS | {"param_groups?": [_USERS | {"params": list}]}],
        "schedulers": [object],
        "loaders": [_USERS | {"iteration": Plain}],
        "registered objects": [object],
        "loss scalers": [{}],
    },
    "hook files?": {"checksums": {"*": int}, "draft?": str},
}
_WRITERS: dict[str, Mapping[str, Any]] = {
    # By keys of which only one writer has any: `Run.save`, `save_state` on the main process and on another.
    "workers seed reducer": _RUN,
    "accelerator": _ACCELERATOR,
    "compressors random": _PROCESS,
}


def check_state(state: Mapping[str, Any]) -> None:
    """Raise `WrongForm` unless this is the state of a run, of an accelerator or of a Trainer's optimizer."""
    forms = (form for keys, form in _WRITERS.items() if any(key in state for key in keys.split()))
    check(state, {**_COMMON, **next(forms, _OPTIMIZERS)}, "the state")
    if "workers" in state and len({len(worker["loaders"]) for worker in state["workers"]}) != 1:
        raise WrongForm("it has no workers, or workers with different numbers of loaders")
    if len(state.get("frozen", state["models"])) != len(state["models"]):
        raise WrongForm("its frozen weights are of another number of models")


def check(value: object, form: Form, place: str) -> None:
    """Raise `WrongForm` unless the value has this form. `place` names the value in the message."""
    if isinstance(form, OrNone):
        if value is not None:
            check(value, form.form, place)
    elif isinstance(form, Mapping):
        _check_mapping(value, form, place)
    elif isinstance(form, (list, tuple)):
        _check_sequence(value, form, place)
    elif form is Plain:
        _check_plain(value, place)
    elif form is NonEmpty:
        if not isinstance(value, LazyTensor) or not value.shape or not value.shape[0]:
            raise WrongForm(f"{place} has no rows")
    elif form is Count:
        if not isinstance(value, Integral) or not 0 <= int(value) < 1 << 63:
            raise WrongForm(f"{place} is no count")
    elif not isinstance(value, form):
        raise WrongForm(f"{place} is of the wrong type, {type(value).__name__}")


def _check_mapping(value: object, form: Mapping[str, Any], place: str) -> None:
    if not isinstance(value, Mapping):
        raise WrongForm(f"{place} is no mapping")
    for key in form:
        if key != "*" and not key.endswith("?") and key not in value:
            raise WrongForm(f"{place} lacks the key {key!r}")
    others = form.get("*", Plain)
    for key, item in value.items():
        check(item, form.get(key, form.get(f"{key}?", others)), f"{place}/{key}")


def _check_sequence(value: object, form: list[Any] | tuple[Any, ...], place: str) -> None:
    if not isinstance(value, (list, tuple)):
        raise WrongForm(f"{place} is no list")
    if isinstance(form, tuple) and len(value) != len(form):
        raise WrongForm(f"{place} has {len(value)} items, and not {len(form)}")
    if form == [int] and set(map(type, value)) <= {int}:  # each worker's generators have hundreds
        return
    for number, item in enumerate(value):
        check(item, form[number if isinstance(form, tuple) else 0], f"{place}/{number}")


def _check_plain(value: object, place: str) -> None:
    if isinstance(value, range):
        raise WrongForm(f"{place} holds a range")
    if isinstance(value, (LazyTensor, torch.Tensor, np.ndarray)) and 0 in value.shape and any(value.shape):
        raise WrongForm(f"{place} holds an empty tensor")
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        for item in value:
            if type(item) is not int:
                _check_plain(item, place)
