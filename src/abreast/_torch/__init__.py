"""Every private or version-dependent torch call that the library makes, here and in the submodules."""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from abreast import versions
from abreast._torch import compiler as compiler
from abreast._torch import graph as graph
from abreast._torch import names as names
from abreast._torch import optim as optim

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_
without_subclasses = torch._C.DisableTorchFunctionSubclass  # inside it, no tensor's `__torch_function__` runs
without_overrides = torch._C.DisableTorchFunction  # nor that of any mode

_ONEDNN_ELEMENTS = 1 << 17  # below this, setting a product up costs more than it saves


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def connect_to_store(prefix: str) -> Any:
    """Open a new connection to the job's store. Its type is `Any`, since torch's stubs are wrong about it."""
    return dist.PrefixStore(prefix, default_store().clone())  # type: ignore[attr-defined]


@contextlib.contextmanager
def keeping_group_count() -> Iterator[None]:
    """Have later process groups take new names, though the default one is destroyed inside.

    A launcher's store outlasts the groups, and still has the workers' old addresses under the old names.
    """
    world = dist.distributed_c10d._world
    count = world.group_count
    try:
        yield
    finally:
        world.group_count = count


def collectives_by_group() -> dict[tuple[str, int], int]:
    """Count the collectives launched in each of this process's groups, by their name and first member."""
    counts, world = {}, dist.distributed_c10d._world
    for group, name in dict(world.pg_names).items():
        with contextlib.suppress(RuntimeError):  # its backend keeps no count
            first = min(world.pg_group_ranks.get(group, ()), default=0)
            counts[str(name), first] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def private_gloo(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """Make a gloo group outside torch's registry: only its members make it, and it goes when dropped.

    It practically never times out, because the watchdog does that and can say why.
    """
    return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(days=20))  # type: ignore[attr-defined, return-value]


def all_gather_in_place(group: Any, flat: torch.Tensor, own: torch.Tensor) -> dist.Work:
    """Start to fill `flat` with the workers' equal pieces, of which `own` is in its place already."""
    gather = group.all_gather_single if names.HAS_SINGLE_COLLECTIVES else group._allgather_base
    return gather(flat, own)  # type: ignore[no-any-return]


def reduce_scatter(group: Any, output: torch.Tensor, flat: torch.Tensor) -> dist.Work:
    scatter = group.reduce_scatter_single if names.HAS_SINGLE_COLLECTIVES else group._reduce_scatter_base
    return scatter(output, flat)  # type: ignore[no-any-return]


def backward(loss: torch.Tensor, scale: float, retain_graph: bool) -> None:
    """Run `(loss * scale).backward()`, without the checks that take a thirtieth of a small model's step."""
    seed = torch.full_like(loss, scale)
    unusual = torch.overrides.has_torch_function_unary(loss) or torch._C._are_functorch_transforms_active()
    if unusual or loss.is_complex() or torch.compiler.is_compiling():
        loss.backward(None if scale == 1 else seed, retain_graph)
    else:
        torch.autograd._engine_run_backward(  # type: ignore[attr-defined]
            (loss,), (seed,), bool(retain_graph), False, (), allow_unreachable=True, accumulate_grad=True
        )


def after_backward(callback: Callable[[], None]) -> None:
    """From inside an autograd hook, arrange a callback for the end of the outermost backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: _at_end_of_pass(callback))


def _at_end_of_pass(callback: Callable[[], None]) -> None:
    node = torch._C._current_autograd_node()
    followers = [] if node is None else [edge for edge, _ in node.next_functions if edge is not None]
    if not followers:
        callback()
        return

    # This pass ran inside a node of another (reentrant checkpointing). Hop outwards.
    def hop(_: Any) -> None:
        for handle in handles:
            handle.remove()
        after_backward(callback)

    handles = [follower.register_prehook(hop) for follower in followers]


def accumulate_hooks(parameter: torch.Tensor) -> list[Any]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def has_foreign_hooks(parameter: torch.Tensor) -> bool:
    """Whether anything but this library has hooked a parameter's gradient."""
    tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    functions = (getattr(hook, "func", hook) for table in tables for hook in (table or {}).values())
    return any(
        not (getattr(function, "__module__", None) or "").startswith("abreast.") for function in functions
    )


def forward_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the table itself in which a module keeps its forward hooks."""
    return module._forward_hooks


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and tensor.layout is torch.strided and not tensor.is_nested


@functools.cache
def has_kernel(operator: str, device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, getattr(torch.DispatchKey, key))


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which goes up with each change in place."""
    return tensor._version


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swap two tensors. `swap_tensors` would refuse one with weak references, such as an LSTM's weight."""
    torch._C._swap_tensor_impl(first, second)


def replace_call(module: torch.nn.Module, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """Replace a module's call, and return the earlier replacement, if any.

    It uses the slot of `Module.compile`, which copies and pickles leave out.
    """
    replaced, module._compiled_call_impl = module._compiled_call_impl, call
    return replaced


def replaced_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def restore_call(
    module: torch.nn.Module, call: Callable[..., Any], replaced: Callable[..., Any] | None
) -> None:
    if module._compiled_call_impl is call:
        del module._compiled_call_impl
        if replaced is not None:
            module._compiled_call_impl = replaced


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the buffers of a module itself that are part of its `state_dict`."""
    return {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}


def alias(flat: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    """View a part of `flat`, laid out as `like`, through a storage of its own so that it saves alone."""
    start = (flat.storage_offset() + offset) * flat.element_size()
    storage = flat.untyped_storage()[int(start) : int(start) + like.numel() * flat.element_size()]
    return flat.new_empty(0).set_(storage, 0, like.shape, dense_strides(like))


def move_storage(tensor: torch.Tensor, place: torch.Tensor) -> None:
    """Move a tensor into the memory of `place`, which is used up, and take its aliases along.

    That keeps a `state_dict` that was taken earlier current. Where it cannot be done, the tensor stays.
    """
    old, new = tensor.untyped_storage(), place.untyped_storage()
    fits = old.nbytes() == new.nbytes() > 0 and tensor.stride() == place.stride()
    if fits and old.resizable() and names.CAN_SWAP_STORAGE:
        place.copy_(tensor.detach())
        old._swap_data_ptr_(new)  # type: ignore[attr-defined]


def swap_memory(storage: Any, other: torch.UntypedStorage) -> torch.UntypedStorage:
    """Swap the memory of two storages, and return the second. It needs `names.CAN_SWAP_STORAGE`."""
    storage._swap_data_ptr_(other)
    return other


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor has the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` count too


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides of a gapless tensor of the same memory format, as autograd gives gradients."""
    return torch.empty_like(tensor, device="meta").stride()


def thin_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute `left @ right`, for a large matrix and a thin one.

    On AMD's processors oneDNN beats MKL, which `@` uses: with AVX-512 always, and with AVX2 when
    the large matrix is on the left. On Intel's, MKL wins.
    """
    if (
        left.is_cpu
        and left.dtype == torch.float32
        and torch.backends.mkldnn.enabled
        and (
            (left.numel() >= _ONEDNN_ELEMENTS and _onednn_level() in ("AVX2", "AVX512"))
            or (right.numel() >= _ONEDNN_ELEMENTS and _onednn_level() == "AVX512")
        )
    ):
        return torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), right.T, None, "none", [], "")
    return left @ right


@functools.cache
def _onednn_level() -> str | None:
    """Name the instruction set, or return None on a processor where oneDNN is never the better choice."""
    if versions.release("torch") < (2, 11):  # it cannot name the processor
        return None
    if (
        "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
        or not torch.backends.mkldnn.is_available()
    ):
        return None
    return torch.backends.cpu.get_cpu_capability()


def show_dataset_to_loader_worker(dataset: object) -> None:
    """Make `get_worker_info().dataset` the user's data set, and not our wrapper around it."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def hide_loader_worker() -> None:
    """Make `get_worker_info()` None in this loader worker, so that no stream splits itself among them."""
    torch.utils.data._utils.worker._worker_info = None


def given_num_samples(sampler: torch.utils.data.RandomSampler) -> int | None:
    """Return the `num_samples` that a sampler was given, or None if it follows its data set's length."""
    return sampler._num_samples


def pin_memory(data: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(data)


def local_tensor(sharded: Any) -> torch.Tensor:
    """Return a `DTensor`'s shard, without the autograd node that `to_local` makes."""
    return sharded._local_tensor


def sharded_like(sharded: Any, shard: torch.Tensor) -> torch.Tensor:
    spec = sharded._spec
    if shard.dtype != sharded.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
    return type(sharded)(shard, spec, requires_grad=False)


def foreach_largest(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return each tensor's largest absolute value, or its NaN, with one kernel where a device has that."""
    return torch._foreach_norm(tensors, math.inf) if tensors else ()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def add_flags_of(parser: argparse.ArgumentParser, group: Any) -> None:
    """Add torchrun's flags to a group of another parser, which argparse offers only ahead of all others."""
    for action in parser._actions:
        if action.dest != "help":
            group._add_action(action)
