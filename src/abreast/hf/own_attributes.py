"""What a subclass's step does to the trainer's attributes, or asks of `.grad`, on one worker's micro-batch.

What it assigns, or appends to a list, is repeated on all workers in the order of the micro-batches. What
builds on an earlier micro-batch cannot be, since another worker has had that, and is refused.
"""

import contextlib
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._util.nested import leaves, map_tensors
from abreast._util.overrides import replaced
from abreast.errors import AbreastError

_STEP_METHODS = ("get_batch_samples", "training_step", "compute_loss", "prediction_step")
_LIBRARIES = ("abreast.", "transformers.", "trl.", "sentence_transformers.")
_OF_TRL = ("_step", "_current_train_step_time", "_total_train_tokens", "_metrics", "_logs")
_MAX_NUMEL = 4096  # larger tensors stay with their worker
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_READS_GRADIENTS = (
    "training_step reads .grad, which in one process holds the update's earlier micro-batches, and here only "
    "this worker's. Do that in a callback's on_pre_optimizer_step, or make global_batch_size one micro-batch"
)

Key = tuple[Any, ...]  # the name of an attribute, and the keys in it


def has_own_step(trainer: object) -> bool:
    """Say whether code of the script's takes part in the trainer's steps."""
    modules = (getattr(getattr(trainer, name), "__module__", None) for name in _STEP_METHODS)
    of_class = (getattr(type(trainer), name).__module__ for name in _STEP_METHODS)
    return not all(str(module).startswith(_LIBRARIES) for module in (*modules, *of_class))


class Changes(NamedTuple):
    assigned: dict[str, Any]
    appended: dict[Key, list[Any]]
    objections: list[str]

    def apply(self, trainer: Any) -> None:
        if self.objections:
            raise AbreastError(self.objections[0])
        vars(trainer).update(self.assigned)
        for (name, *keys), items in self.appended.items():
            holder = getattr(trainer, name)
            for key in keys:
                holder = holder.setdefault(key, [])
            holder.extend(items)


class HiddenNumbers:
    """A base for trainers, through which `following` sees which numbers a step reads."""

    def __getattr__(self, name: str) -> Any:
        hidden, read = vars(self).get("_hidden_numbers", ({}, set()))
        if name not in hidden:
            return object.__getattribute__(self, name)  # which raises as usual
        read.add(name)
        return hidden[name]


@contextlib.contextmanager
def following(trainer: Any) -> Iterator[Changes]:
    """Find what a block changes in the trainer. One that gathers its totals itself is left alone."""
    attributes, changes, read = vars(trainer), Changes({}, {}, []), set[str]()
    before = {name: value for name, value in attributes.items() if name not in _OF_TRL}
    lengths, numbers, num_gathers = _lengths(before), _numbers(before), trainer.accelerator.num_gathers
    hidden = {name: attributes.pop(name) for name, value in before.items() if _is_number(value)}
    hidden_from_class = [name for name in hidden if hasattr(type(trainer), name)]
    attributes.update({name: hidden[name] for name in hidden_from_class}, _hidden_numbers=(hidden, read))
    try:
        yield changes
    finally:
        del attributes["_hidden_numbers"]
        attributes.update(hidden | attributes)
    if trainer.accelerator.num_gathers > num_gathers:
        return
    after = {name: value for name, value in attributes.items() if name not in _OF_TRL}
    for name, value in after.items():
        is_new = name not in before or value is not before[name]
        if is_new and name not in read and not hasattr(type(trainer), name) and _is_small(value):
            changes.assigned[name] = map_tensors(torch.Tensor.detach, value)
    after = {name: value for name, value in after.items() if name not in changes.assigned}
    for key, (items, _) in _lengths(after).items():
        if len(items) > (length := lengths.get(key, (None, 0))[1]):
            changes.appended[key] = map_tensors(torch.Tensor.detach, items[length:])
            del items[length:]
    for key, (value, version) in _numbers(after).items():
        earlier, earlier_version = numbers.get(key, (None, 0))
        if value is not earlier or version != earlier_version:
            changes.objections.append(
                f"the step changes self.{key[0]} from its earlier value, which another worker's micro-batch "
                "would have changed too. Append to a list or call self.log, which all workers repeat in "
                "order; for a count, use self.state.global_step or self.accelerator.gather"
            )


class _GradientReads(TorchFunctionMode):
    """Notices a read of `.grad`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_one = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_seen_one |= function == _GET_GRAD
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_gradient_reads(accelerator: Any, changes: Changes) -> Iterator[None]:
    """Object if a step reads `.grad` after one of its backward passes. Other code stays outside the mode."""
    reads, after_backward = _GradientReads(), contextlib.ExitStack()

    @contextlib.contextmanager
    def around_backward() -> Iterator[None]:
        after_backward.close()
        yield
        after_backward.enter_context(reads)

    with after_backward, replaced(accelerator, around_backward=around_backward):
        yield
    if reads.has_seen_one:
        changes.objections.append(_READS_GRADIENTS)


def _is_number(value: object) -> bool:
    return isinstance(value, Number | torch.Tensor) and not isinstance(value, bool | torch.nn.Parameter)


def _is_small(value: object) -> bool:
    found = leaves(value)
    return bool(found) and all(
        _is_number(own) and getattr(own, "numel", int)() <= _MAX_NUMEL for own in found
    )


def _entries(attributes: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    for name, value in attributes.items():
        if isinstance(value, dict):
            yield from (((name, key), item) for key, item in value.items())
        else:
            yield (name,), value


def _lengths(attributes: dict[str, Any]) -> dict[Key, tuple[list[Any], int]]:
    return {key: (value, len(value)) for key, value in _entries(attributes) if isinstance(value, list)}


def _numbers(attributes: dict[str, Any]) -> dict[Key, tuple[object, int]]:
    return {
        key: (value, _torch.version(value) if isinstance(value, torch.Tensor) else 0)
        for key, value in _entries(attributes)
        if _is_number(value)
    }
