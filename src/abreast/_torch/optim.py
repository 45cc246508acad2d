"""The insides of torch's optimizers: their hooks, wrappers and fused kernels."""

import functools
import inspect
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_optimizers: Any = sys.modules["torch.optim.optimizer"]
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python 1 would be converted for every tensor


def mark_step_called(optimizer: Optimizer) -> None:
    """Tell schedulers that `step` was called, so that they do not warn about a skipped update."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_stock_step(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether `step` is torch's own, with nothing around it but what a scheduler adds."""
    inner = step.__wrapped__ if _is_schedulers(step) else step  # type: ignore[attr-defined]
    if getattr(inner, "__func__", inner) is not type(optimizer).step:
        return False
    innermost = inspect.unwrap(type(optimizer).step, stop=lambda layer: not _is_torchs(layer))
    return _is_torchs(innermost)


def _is_torchs(function: object) -> bool:
    return _written_in(function).startswith(("torch.optim.", "torch.utils."))


def _is_schedulers(function: object) -> bool:
    return _written_in(function) == torch.optim.lr_scheduler.__name__


def _written_in(function: object) -> str:
    """Name the module in which a function was written. `functools.wraps` falsifies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks)


def fused_adam_(group: dict[str, Any], weights: list[Any], gradients: list[Any], states: list[Any]) -> None:
    """Do what `Adam(fused=True).step` does for one group on the CPU, once there is state."""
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
    """Wrap an optimizer's own `step` so that it runs none of torch's step hooks."""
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
    """Make a `zero_grad` that opens its costly profiler range only while a profiler runs.

    Returns None for an optimizer that has a `zero_grad` of its own.
    """
    stock = Optimizer.zero_grad
    if type(optimizer).zero_grad is not stock or "zero_grad" in vars(optimizer):
        return None

    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if not set_to_none or is_profiling():
            return stock(self, set_to_none)
        with torch._C.DisableTorchFunction():  # a mode would be asked about each parameter
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    return types.MethodType(zero_grad, optimizer)


def unpatch_under_scheduler(optimizer: Optimizer, patch: Callable[..., Any]) -> None:
    """If a scheduler has wrapped our `patch` of `step`, give it the class's own `step` to wrap instead."""
    wrapper = optimizer.step
    if getattr(wrapper, "__wrapped__", None) is not patch or not _is_schedulers(wrapper):
        return
    stock = type(optimizer).step

    @functools.wraps(stock)
    def step(*args: Any, **kwargs: Any) -> Any:
        mark_step_called(optimizer)
        return stock(optimizer, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step  # type: ignore[method-assign]


def run_step_hooks(optimizer: Optimizer, step: Callable[..., Any], after: bool) -> None:
    """Run the hooks that `step`, a result of `without_hooks`, leaves out."""
    own = optimizer._optimizer_step_post_hooks if after else optimizer._optimizer_step_pre_hooks
    shared = _optimizers._global_optimizer_post_hooks if after else _optimizers._global_optimizer_pre_hooks
    for hook in [*own.values(), *(shared.values() if isinstance(step, functools.partial) else ())]:
        hook(optimizer, (optimizer,), {})  # type: ignore[operator]
