"""How a sharded model looks to code that was written for a plain one."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.distributed.fsdp import FSDPModule

from abreast._util import shards
from abreast._util.nested import tensors_in
from abreast.errors import AbreastError

_IDENTITY = ("__name__", "__qualname__", "__module__", "__doc__", "__firstlineno__")


def keep_class_names(model: torch.nn.Module) -> None:
    """Give the classes that `fully_shard` has made the name and module of those that they replace.

    transformers and others choose by those whether to shift labels, which outputs to record, how to convert
    weights, and what to write into a configuration.
    """
    for module in model.modules():
        if FSDPModule in type(module).__bases__:
            module.__class__ = _named_as_original(type(module).__bases__)


@functools.cache
def _named_as_original(bases: tuple[type, ...]) -> type:
    original = bases[-1]
    # It is renamed afterwards, or a base that registers its subclasses by name would lose the original.
    kind = type(f"Sharded{original.__name__}", bases, {})
    for name in _IDENTITY:
        if hasattr(original, name):
            setattr(kind, name, getattr(original, name))
    return kind


def guard_methods(model: torch.nn.Module) -> None:
    """Make the methods that need whole weights say so, where torch would fail obscurely."""
    transformers = sys.modules.get("transformers.modeling_utils")
    for module in model.modules():
        guards: dict[str, Any] = {}
        if module is model or isinstance(module, FSDPModule):
            guards |= {"__deepcopy__": _refuse_copy, "__reduce_ex__": _refuse_pickle}
        if transformers is not None and isinstance(module, transformers.PreTrainedModel):
            guards |= {"save_pretrained": _save_pretrained, "resize_token_embeddings": _resize_embeddings}
        if hasattr(type(module), "merge_and_unload"):
            guards["merge_and_unload"] = _refuse_merge
        for name, guard in guards.items():
            vars(module).setdefault(name, _Guard(guard, module))


@contextlib.contextmanager
def unguarded(module: torch.nn.Module) -> Iterator[None]:
    """Take a module's guards away for a while, so that no copy of it gets them."""
    attributes = vars(module)
    guards = {name: attributes.pop(name) for name, value in list(attributes.items()) if type(value) is _Guard}
    try:
        yield
    finally:
        attributes.update(guards)


class _Guard(functools.partial[Any]):
    """Stands in for a method of one module. Its type lets `unguarded` find it."""


def _refuse_copy(module: torch.nn.Module, memo: object) -> NoReturn:
    raise AbreastError(
        f"a sharded {type(module).__name__} cannot be copied, as by deepcopy or AveragedModel, since each "
        "worker has only a part of it; make the copy before prepare or inside run.gathered(model), and pass "
        "it to run.prepare too"
    )


def _refuse_pickle(module: torch.nn.Module, protocol: int) -> NoReturn:
    raise AbreastError(_saves_one_shard(f"pickling a {type(module).__name__}"))


def _refuse_merge(module: torch.nn.Module, *args: object, **options: object) -> NoReturn:
    raise AbreastError(
        "merge_and_unload would merge only one worker's part of the sharded weights; have all workers call "
        "run.export(model, folder, merge=True), where a Trainer's run is trainer.run"
    )


def _save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
    save = type(model).save_pretrained
    state = inspect.signature(save).bind(model, *args, **options).arguments.get("state_dict")
    if any(map(shards.is_sharded, model.parameters() if state is None else tensors_in(state))):
        raise AbreastError(_saves_one_shard("save_pretrained"))
    return save(model, *args, **options)


def _saves_one_shard(action: str) -> str:
    return (
        f"{action} would save only one worker's part of the sharded weights; have all workers call "
        "run.export(model, folder), or save inside run.gathered(model)"
    )


def _resize_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Refuse to resize embeddings, unless to the size that they have, as scripts often ask."""
    rows, multiple = len(model.get_input_embeddings().weight), pad_to_multiple_of or 1
    if -(-(new_num_tokens or rows) // multiple) * multiple != rows:
        raise AbreastError(
            "resize_token_embeddings would replace weights of a model that is sharded already; call it "
            "before run.prepare, or before making the Trainer"
        )
    return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **options)
