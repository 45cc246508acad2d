"""The weights that a unit's modules hold during its call, which tell the unit how they are used.

FSDP gathers a unit for backward when a gradient reaches its outputs. But a loss may also come from a tensor
that the unit has stored, or that a hook has taken, and autograd would then read freed weights. So every
operation on a weight has the unit gathered before its own backward.

A *narrow* weight has been gathered in autocast's type, because its layer would cast it anyway. It calls
itself float32, and any other use of it gets the true values, which are gathered for that.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from abreast import _torch
from abreast._torch import fsdp
from abreast._util.nested import tensors_in

_CAST_BY_AUTOCAST = {
    *(F.linear, F.multi_head_attention_forward, torch.addmm, torch.matmul, torch.mm),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}
_VIEW_GETTERS = {getattr(torch.Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data")}
# The beginnings of the names of methods that read no values.
_METADATA = (
    *("__get__", "__set__", "__len__", "is_", "_is_", "register_", "requires_grad_", "size", "dim", "numel"),
    *("stride", "storage_offset", "get_device"),
)
_GET_DTYPE = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]


class WeightOwner(Protocol):
    def before_backward(self, gradients: object) -> None:
        """Gather the weights, unless that has been done."""

    def widen(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a narrow weight's true values."""


class _Reporting:
    """What a weight and the views of it have in common."""

    abreast_owner: WeightOwner

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.without_subclasses():
            if cls is NarrowWeight and function == _GET_DTYPE:
                is_inspected = not torch.compiler.is_dynamo_compiling() and _torch.compiler.is_at_work()
                return args[0].dtype if is_inspected else torch.float32
            if getattr(function, "__name__", "").startswith(_METADATA) and function not in _VIEW_GETTERS:
                with _torch.without_overrides():  # under a mode, the compiler would come back here for ever
                    return function(*args, **kwargs)
            if function == fsdp.GET_DATA:  # so that a change through it shows in the weight's version
                function = torch.Tensor.detach
            if NarrowWeight in types and not _is_cast_anyway(function, [*args, *kwargs.values()]):
                return _call_widened(function, args, kwargs)
            if torch.compiler.is_compiling():  # a compiled graph is one node, behind the unit's outputs
                return function(*args, **kwargs)
            return _call(function, args, kwargs)


class GatheredWeight(_Reporting, torch.nn.Parameter):
    def set_(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """Spare the version if a weight is set to itself, as when a parametrization comes or goes."""
        return self if args and args[0] is self else super().set_(*args, **options)


class NarrowWeight(GatheredWeight):
    pass


class _ViewOfWeight(_Reporting, torch.Tensor):
    pass


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a gathered weight, or a view of one."""
    return isinstance(tensor, _Reporting)


def watch(weight: torch.Tensor, owner: WeightOwner, is_narrow: bool) -> None:
    """Have a gathered weight report to its unit. One that tensor parallelism has split is left as it is."""
    if type(weight) is torch.nn.Parameter:
        vars(weight)["abreast_owner"] = owner
        weight.__class__ = NarrowWeight if is_narrow else GatheredWeight


def _is_cast_anyway(function: Any, arguments: list[Any]) -> bool:
    """Whether autocast would give a call's narrow weights the type that they have."""
    for weight in arguments:
        if isinstance(weight, NarrowWeight) and function in _CAST_BY_AUTOCAST:
            kind = weight.device.type
            return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == weight.dtype
    return False


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if torch.is_grad_enabled():
        weights: list[Any] = [t for t in tensors_in((args, kwargs)) if isinstance(t, _Reporting)]
        for tensor in tensors_in(result):
            _report_backward(tensor, weights)
    return result


def _report_backward(result: torch.Tensor, weights: list[Any]) -> None:
    if result.grad_fn is not None:
        for owner in {weight.abreast_owner for weight in weights}:
            result.grad_fn.register_prehook(owner.before_backward)
    if type(result) is torch.Tensor and _torch.has_plain_storage(result):
        for weight in weights:
            if fsdp.data_identity(result) == fsdp.data_identity(weight):
                vars(result)["abreast_owner"] = weight.abreast_owner
                result.__class__ = _ViewOfWeight


@_torch.compiler.eager
def _call_widened(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _torch.without_subclasses():
        # The compiler inspects a weight as it is, and its backward has one that the forward has used narrow.
        if not _torch.compiler.is_at_work():
            args, kwargs = tree_map_only(
                NarrowWeight, lambda own: own.abreast_owner.widen(own), (args, kwargs)
            )
        return _call(function, args, kwargs)


class WithValues(torch.autograd.Function):
    """Stands for a narrow weight in the graph, with its true values."""

    @staticmethod
    def forward(ctx: Any, narrow: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None
