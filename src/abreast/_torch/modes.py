"""Function modes that stay on beyond a `with` block, and what modes need to know of operators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
Operator = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator

_count = torch._C._len_torch_function_stack
_push = torch._C._push_on_torch_function_stack
_pop = torch._C._pop_torch_function_stack
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that is only entered where the compiler is off, and so need not import it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def switch_on(mode: TorchFunctionMode) -> None:
    """Put a mode on this thread's stack, under those that a `with` block will take off again.

    It replaces any other of its class.
    """
    if not _count():
        return _push(mode)
    others = [other for other in (_pop() for _ in range(_count())) if type(other) is not type(mode)]
    if others and isinstance(others[-1], DeviceContext):  # it insists on being the lowest
        _push(others.pop())
    for each in (mode, *reversed(others)):
        _push(each)


def switch_off(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, and return whether it was on it."""
    if not (count := _count()):
        return False
    modes = [_pop() for _ in range(count)]
    for other in reversed(modes):
        if other is not mode:
            _push(other)
    return mode in modes


def only_inlined(function: F) -> F:
    """Let the compiler trace a function inside others, but never compile it or its callees by themselves."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


@functools.cache
def is_composite(operator: Operator) -> bool:
    """Whether an operator is made of others. A mode sees such a one only under `inference_mode`."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch.DispatchKey.CPU)


def run_parts(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def schema(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


MODULE_CALL = torch.nn.Module._call_impl.__code__
