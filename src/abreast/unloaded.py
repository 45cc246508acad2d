"""Parameters that are built without values, and get them from a file after `prepare`."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

_MARK = "abreast_awaits_values"


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that are built in here have parameters with no storage; their buffers are as usual.

    Pass the model to `run.prepare`, and then to `run.load_weights`, or call `run.load`.
    """
    with register_module_parameter_registration_hook(_without_storage):
        yield


def awaits_values(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def note_loaded(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        vars(tensor).pop(_MARK, None)


def allocate(parameter: torch.Tensor, device: torch.device) -> None:
    """Give an empty parameter memory, which holds no values yet. It stays the same object."""
    real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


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
