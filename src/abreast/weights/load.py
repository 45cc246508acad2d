"""Filling a prepared model from files of weights, of which each worker reads its own shards."""

import collections
from collections.abc import Collection

import torch

from abreast._util import empty_parameters, shards
from abreast.checkpoint.format.lazy_tensors import LazyTensor, fill_model, read_like
from abreast.checkpoint.storage import AnyPath, Location
from abreast.checkpoint.storage.buckets import Bucket
from abreast.checkpoint.storage.remote import RemotePath
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import CheckpointError, warn
from abreast.weights import find_files, peft_load, transformers_files


def load_weights(
    workers: WorkerGroup, model: torch.nn.Module, source: Location, revision: str | None
) -> None:
    """Fill a model from a safetensors file, a Hugging Face folder or a hub name. Every worker calls it."""
    with find_files.located(workers, source, revision) as path:
        _load(workers, transformers_files.plain_module(model), path, source)


def _load(workers: WorkerGroup, model: torch.nn.Module, path: AnyPath, source: Location) -> None:
    with workers.fail_together(Call(Op.LOAD, "checking weights")):
        if any(parameter.is_meta for parameter in model.parameters()):
            raise CheckpointError("the model has no storage yet; pass it to run.prepare before load_weights")
        peft_load.refuse_saved_adapter(path)
        stored = find_files.tensors_at(path)
        is_in_bucket = isinstance(path, RemotePath) and isinstance(path.store, Bucket)  # and so alike for all
        sample = find_files.checksum_starts(stored) if workers.size > 1 and not is_in_bucket else 0
        base = peft_load.base_for(model, stored)
        target = model if base is None else base
        try:
            matched, unused = _match(target, stored, without_adapters=base is not None)
        except CheckpointError as error:
            raise CheckpointError(f"the weights in {source} do not fit the model: {error}") from None
    if len(set(workers.all_gather_object(Call(Op.LOAD, "comparing files"), sample).values())) > 1:
        raise CheckpointError(
            f"the workers find different weights in {source}. Nothing was changed; give every machine the "
            "same files, or use a folder that all share"
        )
    if unused:
        warn(f"{source} has weights that the model lacks, which were left out: {_list_some(unused)}")
    with workers.fail_together(Call(Op.LOAD, "reading weights"), patient=True):
        fill_model(target, matched)
    empty_parameters.mark_loaded(
        p for key, p in target.named_parameters(remove_duplicate=False) if key in matched
    )
    if base is not None:
        peft_load.initialise_adapters(workers, model)


def _match(
    model: torch.nn.Module, stored: dict[str, LazyTensor], *, without_adapters: bool
) -> tuple[dict[str, LazyTensor], set[str]]:
    """Return the stored tensor for each of the model's, tied ones once, and the names left unused."""
    own = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)}
    keys = {transformers_files.plain_name(key): key for key in own}
    if without_adapters:
        keys = {in_base: key for name, key in keys.items() if (in_base := peft_load.name_in_base(name))}
    stored = transformers_files.under_model_names(model, stored, keys)
    tied = collections.defaultdict(list)
    for name, key in keys.items():
        tied[id(own[key])].append(name)
    matched, absent = {}, set()
    for names in tied.values():
        if copies := {name: stored[name] for name in names if name in stored}:
            _check_copies(own[keys[names[0]]], copies)
            matched[keys[names[0]]] = next(iter(copies.values()))
        else:
            absent.add(names[0])
    missing, unused = transformers_files.drop_ignorable_keys(model, absent, stored.keys() - keys)
    if missing := missing | {name for name in absent if empty_parameters.awaits_values(own[keys[name]])}:
        others = f", and have {_list_some(unused)}, which the model lacks" if unused else ""
        raise CheckpointError(
            f"they lack {_list_some(missing)}{others}. Nothing was changed; build the model that they were "
            "saved from, or pass only the submodule that they are for"
        )
    return matched, unused


def _check_copies(tensor: torch.Tensor, copies: dict[str, LazyTensor]) -> None:
    """Raise unless the files' `copies` of a tensor, one for each of its names, fit it and are equal."""
    for name, copy in copies.items():
        if copy.shape != tensor.shape:
            raise CheckpointError(
                f"{name} is of shape {tuple(copy.shape)} in them, and of shape {tuple(tensor.shape)} here. "
                "Nothing was changed; build the model with the sizes that they were saved with"
            )
        if (
            isinstance(tensor, torch.nn.Parameter)
            and copy.dtype != tensor.dtype
            and _is_quantized(copy.dtype)
        ):
            raise CheckpointError(
                f"{name} is quantized to {copy.dtype} in them. Nothing was changed; use unquantized weights"
            )
    first, *others = copies
    for name in others:
        if not torch.equal(*(shards.local(read_like(tensor, copies[each])) for each in (first, name))):
            raise CheckpointError(
                f"{first} and {name} differ in them, and are tied here. Nothing was changed; untie them"
            )


def _is_quantized(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def _list_some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
