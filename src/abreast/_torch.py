"""Every private or version-dependent torch call that the library makes."""

import contextlib
import datetime
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def private_gloo(store: Any, rank: int, size: int) -> Any:
    """A gloo group outside torch's registry: only its members make it, and it goes when dropped.

    It practically never times out, because the watchdog does that and can say why.
    """
    return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(days=20))  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    """From inside an autograd hook: call back once the outermost backward pass has ended."""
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


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers that are part of its `state_dict`."""
    return {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}


def alias(flat: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Part of `flat`, laid out as `like`, behind a storage of its own so that it saves alone."""
    start = (flat.storage_offset() + offset) * flat.element_size()
    storage = flat.untyped_storage()[int(start) : int(start) + like.nbytes]
    return flat.new_empty(0).set_(storage, 0, like.shape, dense_strides(like))


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor with the same memory format, as autograd gives gradients."""
    return torch.empty_like(tensor, device="meta").stride()


def note_step_called(optimizer: Any) -> None:
    """Tell schedulers that `step` was called, so that they do not warn about a skipped update."""
    optimizer._opt_called = True


@contextlib.contextmanager
def step_hooks_outside(optimizer: Any, run: bool = True) -> Iterator[None]:
    """Run the optimizer's step hooks around this block, and not around the steps inside it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in before.values() if run else ():
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks = optimizer._optimizer_step_post_hooks = OrderedDict()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for hook in after.values() if run else ():
        hook(optimizer, (optimizer,), {})


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return getattr(module, "_orig_mod", module)


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a function, without importing the compiler until it is called."""
    return torch._disable_dynamo(function)


def show_dataset_to_loader_worker(dataset: Any) -> None:
    """Make `get_worker_info().dataset` the user's data set, and not our wrapper around it."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def pin_memory(data: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(data)
