"""Parameters that are built without values, and get them from a file after `prepare`."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from abreast.errors import AbreastError

_MARK = "abreast_awaits_values"


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that are built in here have parameters with no storage; their buffers are as usual.

    Pass the model to `run.prepare`, and then to `run.load_weights`, or call `run.load`.
    """
    with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
        yield


def awaits_values(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def note_loaded(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        vars(tensor).pop(_MARK, None)


def move(parameter: torch.Tensor, device: torch.device) -> None:
    """An empty parameter gets memory there, which holds no values yet. It stays the same object."""
    if not parameter.is_meta:
        parameter.data = parameter.data.to(device)
        return
    real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


def refuse_forward_until_loaded(model: torch.nn.Module) -> None:
    """Each module that has an empty parameter gets a hook, until the first call after loading."""
    empty = {name: parameter for name, parameter in model.named_parameters() if awaits_values(parameter)}

    def check(module: torch.nn.Module, args: object) -> None:
        for name, parameter in empty.items():
            if awaits_values(parameter):
                raise AbreastError(
                    f"{name} has no values yet; call run.load_weights(model, source), or run.load, first"
                )
        for handle in handles:
            handle.remove()

    waiting = [module for module in model.modules() if any(map(awaits_values, module.parameters()))]
    handles = [module.register_forward_pre_hook(check, prepend=True) for module in waiting]


def _without_storage(
    module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None
) -> torch.nn.Parameter | None:
    """One that is empty already is being tied to a second module."""
    if parameter is None or torch.nn.parameter.is_lazy(parameter):
        return None
    if not parameter.is_meta:
        empty = torch.nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        vars(empty).update(vars(parameter))
        parameter = empty
    setattr(parameter, _MARK, True)
    return parameter
