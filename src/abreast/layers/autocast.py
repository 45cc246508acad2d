"""Mixed precision: autocast around a model's forward."""

import contextlib
from typing import Any

import torch

from abreast._util.forward_patch import ForwardPatch
from abreast._util.nested import map_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OF_LIGHTNING = ("training_step", "validation_step", "test_step", "predict_step")


def entry_points(model: torch.nn.Module) -> list[str]:
    """Name the methods through which a loop runs a model. Lightning's steps may skip `forward`."""
    return ["forward", *(name for name in _OF_LIGHTNING if hasattr(type(model), name))]


def autocast(device: torch.device, precision: str | None) -> contextlib.AbstractContextManager[object]:
    dtype = DTYPES.get(precision or "")
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


class AutocastForward(ForwardPatch):
    """Runs a forward under autocast. Outputs return in float32, so that the loss has full precision."""

    def __init__(self, module: torch.nn.Module, name: str, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(module, name)
        self._device_type = device.type
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            output = self.__wrapped__(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == self._dtype else tensor, output)
