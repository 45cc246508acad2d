"""Parameters that are built without values, and get them after `prepare`."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._util import shards
from abreast.errors import AbreastError

_MARK = "abreast_version_without_values"


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Build modules whose parameters have no storage. Their buffers are as usual.

    Pass the model to `run.prepare`, and then to `run.load_weights`, or call `run.load`.
    """
    replacements = WeakIdKeyDictionary()  # a parameter that is given to two modules stays one

    def replace(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> torch.Tensor | None:
        if parameter is None or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
            return None
        if parameter not in replacements:
            empty = torch.nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            replacements[parameter] = empty
        return replacements[parameter]  # type: ignore[no-any-return]

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield


def mark(parameter: torch.Tensor) -> None:
    """Mark a parameter as having no values, and fill it with NaN to see whether the script gives it some."""
    if parameter.is_floating_point():
        shards.local(parameter).data.fill_(torch.nan)
    setattr(parameter, _MARK, _torch.version(parameter))


def awaits_values(tensor: torch.Tensor) -> bool:
    """Say whether a tensor was built empty, and has been neither loaded nor initialised since."""
    if _MARK not in vars(tensor):
        return tensor.is_meta
    own = shards.local(tensor)
    if own.numel() and own.is_floating_point():
        return bool(own.isnan().any())
    return bool(_torch.version(tensor) == vars(tensor)[_MARK])


def was_built_empty(tensor: torch.Tensor) -> bool:
    """Say whether a tensor was built empty, and has not been loaded or used since. All workers agree."""
    return _MARK in vars(tensor)


def mark_loaded(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        vars(tensor).pop(_MARK, None)


def move(parameter: torch.Tensor, device: torch.device) -> None:
    """Move a parameter to a device, keeping the object. An empty one gets uninitialised memory there."""
    if parameter.is_meta:
        real = torch.empty_like(parameter, device=device, requires_grad=parameter.requires_grad)
        _torch.swap_contents(parameter, real)
    else:
        parameter.data = parameter.data.to(device)


def refuse_forward_until_loaded(model: torch.nn.Module) -> None:
    """Make a model's forward raise until its empty parameters have values. The hooks then go."""
    empty = {name: parameter for name, parameter in model.named_parameters() if _MARK in vars(parameter)}

    def check(module: torch.nn.Module, args: object) -> None:
        for name, parameter in empty.items():
            if awaits_values(parameter):
                raise AbreastError(
                    f"{name} has no values yet; call run.load_weights(model, source) or run.load first, "
                    "or initialise it in place"
                )
        mark_loaded(empty.values())
        for handle in handles:
            handle.remove()

    waiting = [module for module in model.modules() if any(_MARK in vars(p) for p in module.parameters())]
    handles = [module.register_forward_pre_hook(check, prepend=True) for module in waiting]
