"""Sharded tensors that act as whole ones do, or raise, where a plain `DTensor` would silently differ."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from abreast import _torch
from abreast._torch import fsdp
from abreast._util import shards
from abreast._util.nested import tensors_in
from abreast.comm.transport import as_bytes
from abreast.errors import AbreastError
from abreast.parallel.fsdp.old_references import RetiredParameter, current

_MAX_COPIES = 16
_COPIES: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with the values that it began with
# By the id of the sharded parameter, since `Module.to` refuses one that has a weak reference.
_GATHERED: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()
_ROWS_CHANGED = (
    "rows of a sharded tensor were changed through an index or a split, which gives a copy of them; change "
    "weights inside run.gathered, and for rows of a gradient use shard_optimizer=True instead"
)


class ShardedTensor(DTensor):
    """The class of sharded parameters, and of all that is computed from them."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if RetiredParameter in types:
            args, kwargs = tree_map_only(RetiredParameter, current, (args, kwargs))
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return _differentiate(function, *args, **kwargs)
        if function == fsdp.GET_DATA:  # so that a change through it counts in the parameter's version
            function = torch.Tensor.detach
        handler = _HANDLERS.get(getattr(function, "__name__", ""))
        with _torch.without_subclasses():
            result = function(*args, **kwargs) if handler is None else handler(function, *args, **kwargs)
            if type(result) in (list, tuple):
                return type(result)(map(_adopt, result))
            return _adopt(result)

    def __deepcopy__(self, memo: dict[int, object]) -> "ShardedTensor":
        self.__class__ = DTensor  # type: ignore[assignment]
        try:
            twin = copy.deepcopy(self, memo)
        finally:
            self.__class__ = ShardedTensor
        twin.__class__ = ShardedTensor
        return twin


def guard(model: torch.nn.Module) -> None:
    """Give a model's sharded parameters their class, and make `load_state_dict` take whole tensors."""
    for module in model.modules():
        if own := list(filter(shards.is_sharded, module.parameters(recurse=False))):
            module.register_load_state_dict_pre_hook(_shard_state)
            set_class(own, ShardedTensor)


def register_gathered(sharded: torch.Tensor, gathered: torch.Tensor) -> None:
    """Say which tensor stands for a sharded parameter in autograd's graphs."""
    _GATHERED[id(sharded)] = gathered


def unguard_during_calls(model: torch.nn.Module, parameters: Sequence[torch.Tensor]) -> None:
    """Make parameters that a model's forward uses plain `DTensor`s meanwhile, as the compiler needs them."""
    model.register_forward_pre_hook(torch.compiler.disable(lambda *_: set_class(parameters, DTensor)))
    restore = torch.compiler.disable(lambda *_: set_class(parameters, ShardedTensor))
    model.register_forward_hook(restore, always_call=True)


def set_class(tensors: Sequence[Any], kind: type) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


def check_views() -> None:
    """Raise if the script has changed a slice of a sharded tensor that is really a copy."""
    while _COPIES:
        view, before = _COPIES.pop()
        if not torch.equal(as_bytes(view.contiguous()), as_bytes(before)):
            raise AbreastError(_ROWS_CHANGED)


def refuse_pickling(mesh: DeviceMesh) -> None:
    """Make pickling raise for every tensor on this mesh, since each takes its mesh along."""
    vars(mesh)["abreast_guard"] = _Unpicklable()


def _adopt(result: Any) -> Any:
    """Make an operation's result a `ShardedTensor`, if it is a new `DTensor`."""
    if type(result) is not DTensor:
        return result
    if result.numel() == 1 and any(how.is_partial() for how in result.placements):
        # Wherever torch takes a sum or a norm for a number, it would read this worker's term.
        mesh, own = result.device_mesh, shards.local(result)
        if own.device.type != mesh.device_type:  # it is offloaded, and only the device has collectives
            result = DTensor.from_local(own.to(mesh.device_type), mesh, result.placements)
        result = result.redistribute(placements=[Replicate()] * mesh.ndim).to(own.device)
    elif _is_copy(result):
        if len(_COPIES) >= _MAX_COPIES:
            check_views()
        _COPIES.append((own := shards.local(result), own.clone(memory_format=torch.contiguous_format)))
    result.__class__ = ShardedTensor
    return result


def _is_copy(view: torch.Tensor) -> bool:
    """Whether a view is really of a gathered copy, as it is along a sharded axis."""
    base = fsdp.base_of(view)
    return base is not None and fsdp.data_identity(shards.local(view)) != fsdp.data_identity(
        shards.local(base)
    )


def _read_whole(function: Callable[..., Any], tensor: Any, *args: Any) -> Any:
    """Read the one element of a tensor, which other workers may hold, or which torch would not format."""
    if not shards.is_sharded(tensor) or tensor.numel() != 1:
        return function(tensor, *args)
    if all(how.is_replicate() for how in tensor.placements):
        return function(shards.local(tensor), *args)
    return function(tensor.full_tensor().detach(), *args)


def _draw_whole(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Draw a whole tensor and keep one shard, or equal generators would give all shards equal numbers."""
    sharded, *rest = args or [options.pop("tensor" if "tensor" in options else "input")]
    own, name = shards.local(sharded), function.__name__
    whole = sharded.detach().full_tensor() if name in _DRAWS_FROM_VALUES else own.new_empty(sharded.shape)
    drawn = function(whole, *rest, **options)[shards.own_box(sharded)]
    if not (name.endswith("_") or options.get("inplace")):
        return shards.like(sharded, drawn.clone(memory_format=torch.contiguous_format))
    own.data.copy_(drawn)
    torch.autograd.graph.increment_version(sharded)
    return sharded


def _copy_from_whole(
    function: Callable[..., Any], target: Any, source: Any, *args: Any, **options: Any
) -> Any:
    """Take this worker's shard of a plain tensor, which all workers must hold."""
    if shards.is_sharded(target) and type(source) is torch.Tensor:
        source = shards.cut_like(target, source.expand(target.shape))
    return function(target, source, *args, **options)


def _set_items(function: Callable[..., Any], target: Any, index: Any, value: Any) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    is_view = not any(isinstance(part, (list, torch.Tensor)) for part in parts)
    if shards.is_sharded(target) and is_view and _is_copy(target.detach()[index]):
        raise AbreastError(_ROWS_CHANGED)
    function(target, index, value)


def _set_attribute(function: Any, sharded: Any, value: Any) -> None:
    """Refuse `sharded.data = value`, which torch ignores. `sharded.data += ...` passes."""
    if function.__self__ is not torch.Tensor.data:
        function(sharded, value)
    elif fsdp.data_identity(shards.local(value)) != fsdp.data_identity(shards.local(sharded)):
        raise AbreastError("a sharded tensor cannot be given new .data; change it in place, as with copy_")


def _differentiate(function: Callable[..., Any], outputs: Any, *args: Any, **options: Any) -> Any:
    """Run autograd for the gathered parameters in place of the sharded ones among its inputs."""
    if any(map(shards.is_sharded, tensors_in(outputs))):
        raise AbreastError(
            "the loss uses a sharded parameter outside its model's forward, where each worker has only a "
            "part of it; compute that term in the forward of the module that owns it, or use weight_decay"
        )
    if function is torch.autograd.grad and any(id(tensor) in _GATHERED for tensor in tensors_in(args[0])):
        raise AbreastError(
            "torch.autograd.grad cannot give the gradient of a sharded parameter; use run.backward and read "
            ".grad, or use shard_optimizer=True instead"
        )
    # Edges are no tensors, so the call does not come back here, and runs with subclasses left on.
    if function is torch.autograd.grad:
        return function(outputs, _edges_of(args[0]), *args[1:], **options)
    return function(outputs, *args, **options | {"inputs": _edges_of(options["inputs"])})


def _edges_of(inputs: Sequence[Any]) -> list[GradientEdge]:
    tensors = [_GATHERED.get(id(item), item) for item in inputs]
    with _torch.without_subclasses():
        return [get_gradient_edge(item) if isinstance(item, torch.Tensor) else item for item in tensors]


_DRAWS_FROM_VALUES = ("bernoulli", "dropout", "poisson")
_DRAWS = """bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_ random_
    trunc_normal_ uniform_ rand_like randint_like randn_like"""
_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("item", "tolist", "__bool__", "__float__", "__format__", "__int__"), _read_whole),
    **dict.fromkeys((*_DRAWS.split(), *_DRAWS_FROM_VALUES), _draw_whole),
    "copy_": _copy_from_whole,
    "__setitem__": _set_items,
    "__set__": _set_attribute,
}


def _shard_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = shards.cut_like(parameter, state[prefix + name])


class _Unpicklable:
    def __reduce__(self) -> NoReturn:
        raise AbreastError(
            "this would save only one worker's part of a sharded tensor; have all workers call run.save or "
            "run.export, or save inside run.gathered(model)"
        )

    def __deepcopy__(self, memo: object) -> "_Unpicklable":
        return self
