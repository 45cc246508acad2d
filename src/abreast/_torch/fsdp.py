"""What we need of FSDP2 and `DTensor` beyond their public interface. Importing it takes half a second."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from abreast import versions

Slot = tuple[torch.nn.Module, str]

# The function that `__torch_function__` is given for `tensor.data`.
GET_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]

_HOOK_MAKERS = ("torch.distributed.", "abreast.parallel.fsdp.", "abreast.parallel.tensor.")
_OF_STATE = (
    *("_lazy_init", "_post_forward", "_pre_backward", "_pre_forward", "_root_pre_forward"),
    *("_root_post_backward_final_callback", "_state_ctx.post_backward_final_callback_queued"),
    *("_state_ctx.all_states", "_training_state.name"),
)
_OF_GROUP = (
    *("_prefetch_unshard", "_register_post_backward_hook", "mesh_info.mesh", "post_backward"),
    *("post_forward_mesh_info", "wait_for_unshard"),
)
_OF_PARAMETER = (
    *("_sharded_param_data", "all_gather_outputs", "fsdp_placement", "offload_to_cpu", "sharded_param"),
    *("alloc_all_gather_outputs", "is_dtensor"),
    *("free_unsharded_param", "init_all_gather_outputs", "init_unsharded_param", "_setattr_on_modules"),
)

versions.require("torch", ["torch.distributed.fsdp:FSDPModule._get_fsdp_state"])


class UnitParameter(NamedTuple):
    """One parameter of a unit."""

    sharded: torch.Tensor  # what modules hold between calls, and optimizers update
    gathered: torch.Tensor  # what they hold during a call, and autograd sees
    axis: int  # along which it is cut
    padded_numel: int  # of the longest shard


class UnitState:
    """FSDP's private state for one call of `fully_shard`."""

    def __init__(self, module: FSDPModule) -> None:
        self._state: Any = module._get_fsdp_state()
        versions.require_attributes("torch", self._state, ["_fsdp_param_group", *_OF_STATE])
        self._group: Any = self._state._fsdp_param_group
        self._parameters: list[Any] = []
        if self._group is not None:
            versions.require_attributes("torch", self._group, ["fsdp_params", *_OF_GROUP])
            self._parameters = self._group.fsdp_params
            versions.require_attributes("torch", self._parameters[0], _OF_PARAMETER)

    @property
    def identity(self) -> int:
        """A number that is equal for modules which were sharded together."""
        return id(self._group or self._state)

    @property
    def mesh(self) -> DeviceMesh | None:
        """The unit's mesh, or None if it has no parameters."""
        return None if self._group is None else self._group.mesh_info.mesh

    @property
    def unusual_option(self) -> str | None:
        """The option, if any, under which the unit keeps something other than plain shards on the device."""
        after = None if self._group is None else self._group.post_forward_mesh_info
        if after is not None and after is not self._group.mesh_info and after.mesh != self.mesh:
            return "a number for reshard_after_forward"
        return (
            "an offload_policy, for which there is Run(offload=True)"
            if any(own.offload_to_cpu for own in self._parameters)
            else None
        )

    @property
    def is_in_forward(self) -> bool:
        return self._state._training_state.name == "FORWARD"

    def make_root(self) -> None:
        """Make this unit the root, or the first unit to be called would take itself for that."""
        self._state._lazy_init()

    def choose_dtypes(self, dtypes: Mapping[torch.Tensor, torch.dtype]) -> set[torch.Tensor]:
        """Have parameters gathered in other types, and return those for which that is possible.

        It is not for one that has been gathered before, has a policy of the user's, or has a second cut.
        """
        chosen = set()
        for own in self._parameters:
            is_free = not (
                own.all_gather_outputs or own.param_dtype or own.is_dtensor or own.fsdp_placement.dim
            )
            if is_free and own.sharded_param in dtypes:
                own.param_dtype = dtypes[own.sharded_param]
                chosen.add(own.sharded_param)
        return chosen

    def make_parameters(self) -> list[UnitParameter]:
        """Make the gathered parameters now. FSDP would wait for a forward, perhaps under `inference_mode`."""
        for own in self._parameters:
            if not own.all_gather_outputs:
                inputs, size = own.all_gather_inputs, own.mesh_info.shard_mesh_size
                own.init_all_gather_outputs(
                    [t.numel() for t in inputs], [t.dtype for t in inputs], size, own.device
                )
                own.init_unsharded_param()
                own.free_unsharded_param()
        return [
            UnitParameter(
                p.sharded_param, p.unsharded_param, p.fsdp_placement.dim, len(p._sharded_param_data)
            )
            for p in self._parameters
        ]

    def shards_to_send(self) -> list[torch.Tensor]:
        """List what this worker would put into an all-gather, even while the unit is gathered."""
        return [
            self.padded_shard(n).to(p.param_dtype or p.orig_dtype) for n, p in enumerate(self._parameters)
        ]

    def finish_gathering(self) -> None:
        """Copy the buffer of an all-gather that was started ahead of time into the parameters."""
        self._group.wait_for_unshard()

    def padded_shard(self, position: int) -> torch.Tensor:
        own = self._parameters[position]
        return own._sharded_param_data.to(own.device, non_blocking=True)  # type: ignore[no-any-return]

    def show_weights(self, gathered: bool) -> None:
        """Give the modules their gathered parameters or their shards, while FSDP keeps the unit gathered."""
        for own in self._parameters:
            own._setattr_on_modules(own.unsharded_param if gathered else own.sharded_param)

    def keep_inputs(self) -> None:
        """Hand the module its inputs as they were given.

        FSDP would move those on the host to the device, and copy lists and dicts that the module may change.
        """
        begin_root, group = self._state._root_pre_forward, self._group

        def begin_without_inputs(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            begin_root(module, (None,), {})
            return args, kwargs

        def wrap_only_tensors(args: Any, kwargs: Any) -> Any:
            new_args, new_kwargs = wrap(args, kwargs)
            own = {key: _with_own_containers(value, new_kwargs[key]) for key, value in kwargs.items()}
            return _with_own_containers(args, new_args), own

        self._state._root_pre_forward = begin_without_inputs
        if group is not None:
            wrap, group._register_post_backward_hook = group._register_post_backward_hook, wrap_only_tensors

    def filter_prefetches(self, allows: Callable[[int], bool]) -> None:
        """Let FSDP gather ahead in this unit's backward only the units whose `identity` is allowed."""
        prefetch = self._group._prefetch_unshard
        self._group._prefetch_unshard = lambda target, kind: allows(id(target)) and prefetch(target, kind)

    def after_backward(self, callback: Callable[[], None]) -> None:
        """Have a function called whenever FSDP would reduce the unit's gradients."""
        post_backward = self._group.post_backward

        @torch.compiler.disable
        def both(*unused: object) -> None:
            post_backward(*unused)
            callback()

        self._group.post_backward = both

    def manage_memory(
        self, refill: Callable[[list[torch.Tensor]], None], keep: Callable[[list[torch.Tensor]], None]
    ) -> None:
        """Show the memory of gathered parameters to functions, before FSDP allocates it and frees it."""

        def show_first(own: Any, function: Callable[..., None], method: Callable[[], None]) -> None:
            function(own.all_gather_outputs)
            method()

        for own in self._parameters:
            own.alloc_all_gather_outputs = partial(show_first, own, refill, own.alloc_all_gather_outputs)
            own.free_unsharded_param = partial(show_first, own, keep, own.free_unsharded_param)

    def end_aborted_backward(self) -> None:
        """Outside backward, run the callback that ends one, if autograd has raised before it could."""
        context = self._state._state_ctx
        if context.post_backward_final_callback_queued and not is_in_backward():
            context.all_states[0]._root_post_backward_final_callback()

    def begin_backward(self, gradients: object) -> None:
        """Gather the unit for backward, unless that has been done."""
        self._state._pre_backward(gradients)

    def begin_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return self._state._pre_forward(module, args, kwargs)

    def end_forward(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        return self._state._post_forward(module, args, output)


def _with_own_containers(given: Any, wrapped: Any) -> Any:
    if type(given) is tuple:
        return tuple(map(_with_own_containers, given, wrapped))
    return wrapped if isinstance(given, torch.Tensor) else given


def remove_marks(model: torch.nn.Module) -> None:
    """Delete the attributes by which transformers detects FSDP, or it would start collectives of its own."""
    for module in model.modules():
        vars(module).pop("_is_fsdp_managed_module", None)
        vars(module).pop("_distribute_module_applied", None)  # or torch would not split a whole copy of it


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor of which autograd takes this one for a view, if any."""
    return tensor._base


def data_identity(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage. That is all that `tensor.data = ...` changes in a `DTensor`."""
    return tensor.untyped_storage()._cdata


def parameters_by_slot(model: torch.nn.Module) -> dict[Slot, torch.nn.Parameter]:
    """Map each (module, name) to its parameter. A tied parameter comes once for each of its places."""
    return {
        (module, name): parameter
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


@contextlib.contextmanager
def as_plain_module(module: torch.nn.Module) -> Iterator[None]:
    """Take away the class, state and hooks that sharding gave a module. The caller swaps its parameters."""
    attributes = vars(module)
    tables = [
        table for name, table in attributes.items() if name.endswith("_hooks") and isinstance(table, dict)
    ]
    before = [dict(table) for table in tables]
    kept = {name: attributes.pop(name) for name in list(attributes) if name.startswith("__composable_api")}
    for table in tables:
        for key in [key for key, hook in table.items() if _is_of_sharding(hook)]:
            del table[key]
    kind = type(module)
    if isinstance(module, FSDPModule):
        module.__class__ = kind.__bases__[1]
    try:
        yield
    finally:
        module.__class__ = kind
        attributes.update(kept)
        for table, hooks in zip(tables, before, strict=True):  # the user's changes stay, as does the order
            remaining = {key: hook for key, hook in hooks.items() if key in table or _is_of_sharding(hook)}
            merged = remaining | table
            table.clear()
            table.update(merged)


def _is_of_sharding(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # torch wraps those of `load_state_dict`
    return (getattr(hook, "__module__", None) or "").startswith(_HOOK_MAKERS)
