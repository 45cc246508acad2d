"""Every private or version-dependent torch call that the library makes."""

import datetime
import functools
import inspect
import math
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_

_optimizers: Any = sys.modules["torch.optim.optimizer"]
_ONEDNN_ELEMENTS = 1 << 17  # below this, setting a product up costs more than it saves
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python 1 would be converted for every tensor


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def connect_to_store(prefix: str) -> Any:
    """A new connection to the job's store. torch's stubs know neither `clone` nor that values are bytes."""
    return dist.PrefixStore(prefix, default_store().clone())  # type: ignore[attr-defined]


def device_mesh(device: torch.device, axes: dict[str, int]) -> DeviceMesh:
    """All workers as a mesh with axes of these sizes, of which one may be -1. It makes no process groups."""
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(*axes.values())
    return DeviceMesh(device.type, ranks, mesh_dim_names=tuple(axes), _init_backend=False)


def private_gloo(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """A gloo group outside torch's registry: only its members make it, and it goes when dropped.

    It practically never times out, because the watchdog does that and can say why.
    """
    return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(days=20))  # type: ignore[attr-defined, return-value]


def backward(loss: torch.Tensor, scale: float, retain_graph: bool) -> None:
    """`(loss * scale).backward()`, without the checks that take a thirtieth of a small model's step."""
    seed = torch.full_like(loss, scale)
    unusual = torch.overrides.has_torch_function_unary(loss) or torch._C._are_functorch_transforms_active()
    if unusual or loss.is_complex() or torch.compiler.is_compiling():
        loss.backward(None if scale == 1 else seed, retain_graph)
    else:
        torch.autograd.graph._engine_run_backward(
            (loss,), (seed,), bool(retain_graph), False, (), allow_unreachable=True, accumulate_grad=True
        )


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


def saved_reduction(node: Node) -> int | None:
    return getattr(node, "_saved_reduction", None)


def _saved(node: Node, name: str) -> Any:
    """None once a backward pass has freed it."""
    try:
        return getattr(node, f"_saved_{name}")
    except RuntimeError:
        return None


def saved_total_weight(node: Node) -> torch.Tensor | None:
    """Of a negative log-likelihood: its targets, without ignored ones and with their classes' weights."""
    total = _saved(node, "total_weight")
    return None if total is None else total.detach()


def saved_targets(node: Node) -> tuple[torch.Tensor | None, int | None, torch.Tensor | None]:
    """Likewise: the targets, the one that is ignored, and the classes' weights."""
    return _saved(node, "target"), _saved(node, "ignore_index"), _saved(node, "weight")


def saved_constant(node: Node, is_first: bool) -> tuple[float | torch.Tensor, bool]:
    """Of a product or a quotient: one side, or NaN if it is no single number; and whether it was a tensor."""
    value = _saved(node, "self" if is_first else "other")
    if not isinstance(value, torch.Tensor):
        return (math.nan if value is None else value), False
    # torch wraps a Python number in a tensor that any other overrules in type promotion.
    narrow = torch.zeros((), dtype=torch.float16 if value.is_floating_point() else torch.int8, device="cpu")
    if value.dtype.itemsize == 8 and torch.result_type(value, narrow) == narrow.dtype:
        return value.item(), False
    return (value if value.numel() == 1 else math.nan), True


def reduced_shape(node: Any) -> tuple[int, ...]:
    """Of the input of a sum or a mean over all axes."""
    return tuple(node._saved_self_sym_sizes)


def output_shape(node: Any) -> tuple[int, ...]:
    metadata = node._input_metadata[0]
    return (0, 0) if metadata.is_nested_tensor else tuple(metadata.shape)


def metadata(node: Node) -> dict[str, Any]:
    """torch's stubs take it for a method."""
    return node.metadata  # type: ignore[return-value]


def accumulated_tensor(node: Node) -> torch.Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


def saved_inputs(node: Node) -> list[torch.Tensor]:
    """What a node has saved of its inputs. Tensors that hooks have packed, as in checkpointing, stay so."""
    tensors = []
    for name in _saved_names(type(node)):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # an earlier backward has freed them
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            if one is not None and one.unpack_hook is None and isinstance(one.data, torch.Tensor):
                tensors.append(one.data)
    return tensors


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    outputs = ("_raw_saved_result", "_raw_saved_total_weight")
    return [name for name in dir(kind) if name.startswith("_raw_saved_") and not name.startswith(outputs)]


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and tensor.layout is torch.strided and not tensor.is_nested


def version(tensor: torch.Tensor) -> int:
    """It goes up with each change in place."""
    return tensor._version


def replace_call(module: torch.nn.Module, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """Through the slot of `Module.compile`, which copies and pickles leave out. Returns what was in it."""
    replaced, module._compiled_call_impl = module._compiled_call_impl, call
    return replaced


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
    """The module's own buffers that are part of its `state_dict`."""
    return {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}


def alias(flat: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Part of `flat`, laid out as `like`, behind a storage of its own so that it saves alone."""
    start = (flat.storage_offset() + offset) * flat.element_size()
    storage = flat.untyped_storage()[int(start) : int(start) + like.nbytes]
    return flat.new_empty(0).set_(storage, 0, like.shape, dense_strides(like))


def move_storage(tensor: torch.Tensor, place: torch.Tensor) -> None:
    """Move a tensor into the memory of `place`, which is used up, and take its aliases along.

    That keeps a `state_dict` that was taken earlier current. Where it cannot be done, the tensor stays.
    """
    old, new = tensor.untyped_storage(), place.untyped_storage()
    fits = old.nbytes() == new.nbytes() > 0 and tensor.stride() == place.stride()
    if fits and old.resizable() and hasattr(old, "_swap_data_ptr_"):  # torch 2.11 lacks it
        place.copy_(tensor.detach())
        old._swap_data_ptr_(new)


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor has the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage` count too


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor with the same memory format, as autograd gives gradients."""
    return torch.empty_like(tensor, device="meta").stride()


def thin_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, for a large matrix and a thin one.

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
    """The instruction set, on a processor where oneDNN may be the better choice."""
    if (
        "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
        or not torch.backends.mkldnn.is_available()
    ):
        return None
    return torch.backends.cpu.get_cpu_capability()


def note_step_called(optimizer: Optimizer) -> None:
    """Tell schedulers that `step` was called, so that they do not warn about a skipped update."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_stock_step(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether `step` is torch's own, with nothing around it but what a scheduler adds."""
    inner = getattr(step, "__wrapped__", step) if hasattr(step, "_wrapped_by_lr_sched") else step
    if getattr(inner, "__func__", inner) is not type(optimizer).step:
        return False
    innermost = inspect.unwrap(type(optimizer).step, stop=lambda layer: not _is_torchs(layer))
    return _is_torchs(innermost)


def _is_torchs(function: Any) -> bool:
    """By where it was written: `functools.wraps` copies `__module__`."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(("torch.optim.", "torch.utils."))


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks)


def fused_adam_(group: dict[str, Any], weights: list[Any], gradients: list[Any], states: list[Any]) -> None:
    """What `Adam(fused=True).step` does for one group on the CPU, once there is state."""
    steps, (beta1, beta2) = [state["step"] for state in states], group["betas"]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    with torch.set_grad_enabled(False):
        torch._foreach_add_(steps, [_ONE] * len(steps))
        kernel(
            weights,
            gradients,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=float(beta1),
            beta2=float(beta2),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


def without_hooks(optimizer: Optimizer, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, the optimizer's own, such that it runs none of torch's step hooks."""
    if is_stock_step(optimizer, step):
        # The layer that runs the hooks also opens a profiler range, which costs a small model dearly.
        return functools.partial(_bare_step, optimizer)

    def muted(**options: Any) -> Any:
        hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        optimizer._optimizer_step_pre_hooks = OrderedDict()
        optimizer._optimizer_step_post_hooks = OrderedDict()
        try:
            return step(**options)
        finally:
            optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks

    return muted


def _bare_step(optimizer: Optimizer, **options: Any) -> Any:
    step = type(optimizer).step.__wrapped__  # type: ignore[attr-defined]
    if not is_profiling():
        return step(optimizer, **options)
    with torch.autograd.profiler.record_function(f"Optimizer.step#{type(optimizer).__name__}.step"):
        return step(optimizer, **options)


def lean_zero_grad(optimizer: Optimizer) -> types.MethodType | None:
    """The stock `zero_grad` without its profiler range, which costs more than its work, unless one is read.

    None for an optimizer that has a `zero_grad` of its own.
    """
    stock = Optimizer.zero_grad
    if type(optimizer).zero_grad is not stock or "zero_grad" in vars(optimizer):
        return None

    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if not set_to_none or is_profiling():
            return stock(self, set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    return types.MethodType(zero_grad, optimizer)


def unpatch_under_scheduler(optimizer: Optimizer, patch: Callable[..., Any]) -> None:
    """If a scheduler has wrapped our `patch` of `step`, give it the class's own `step` to wrap instead."""
    wrapper = optimizer.step
    if getattr(wrapper, "__wrapped__", None) is not patch or not hasattr(wrapper, "_wrapped_by_lr_sched"):
        return
    stock = type(optimizer).step

    @functools.wraps(stock)
    def step(*args: Any, **kwargs: Any) -> Any:
        note_step_called(optimizer)
        return stock(optimizer, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step  # type: ignore[method-assign]


def run_step_hooks(optimizer: Optimizer, step: Callable[..., Any], after: bool) -> None:
    """Run the hooks that `step`, a result of `without_hooks`, leaves out."""
    own = optimizer._optimizer_step_post_hooks if after else optimizer._optimizer_step_pre_hooks
    shared = _optimizers._global_optimizer_post_hooks if after else _optimizers._global_optimizer_pre_hooks
    for hook in [*own.values(), *(shared.values() if isinstance(step, functools.partial) else ())]:
        hook(optimizer, (optimizer,), {})  # type: ignore[operator]


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return getattr(module, "_orig_mod", module)


def replace_active_ddp_module(old: object, new: Any) -> None:
    """The compiler cuts its graphs at this object's `bucket_bytes_cap`."""
    ddp = torch.nn.parallel.DistributedDataParallel
    if ddp._active_ddp_module is old:
        ddp._active_ddp_module = new


def compile_uncut_on_failure(module: object, report: Callable[[Exception], None]) -> Callable[[], None]:
    """While `module` is the active one. Returns what undoes this."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    cutter: Any = DDPOptimizer
    stock = cutter.compile_fn

    def compile_fn(self: Any, graph: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
        try:
            return stock(self, graph, *args, **options)
        except (AttributeError, AssertionError, KeyError, NotImplementedError) as error:
            if torch.nn.parallel.DistributedDataParallel._active_ddp_module is not module:
                raise
            compiled = self.backend_compile_fn(graph, *args, **options)
            report(error)
            return compiled

    cutter.compile_fn = compile_fn
    return functools.partial(setattr, cutter, "compile_fn", stock)


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a function, without importing the compiler until it is called."""
    return torch._disable_dynamo(function)


def show_dataset_to_loader_worker(dataset: object) -> None:
    """Make `get_worker_info().dataset` the user's data set, and not our wrapper around it."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def pin_memory(data: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(data)
