"""What `Accelerator.prepare` does to a model: averaging its gradients, and autocast."""

import contextlib
from typing import Any

import torch

from abreast import compression
from abreast._torch.compiler import uncompiled
from abreast._util.forward_patch import ForwardPatch
from abreast._util.nested import map_tensors
from abreast.comm import WorkerGroup
from abreast.compat.options import AutocastKwargs, DistributedDataParallelKwargs
from abreast.ddp.controller import DdpController, DdpOptions
from abreast.ddp.data_parallel import DataParallel
from abreast.layers.autocast import DTYPES


class PreparedModel(DataParallel):
    """A `DataParallel` on its accelerator's group, so that one join covers all models and other calls."""

    def __init__(
        self, module: torch.nn.Module, workers: WorkerGroup, number: int, given: DistributedDataParallelKwargs
    ) -> None:
        torch.nn.Module.__init__(self)
        compressor = compression.resolve(given.compression())
        options = DdpOptions(compressor, given.bucket_cap_mb, given.broadcast_buffers, number)
        self._wrap(module, DdpController(module, workers, options))

    @property
    def controller(self) -> DdpController:
        return self._controller

    def belongs_to(self, workers: WorkerGroup) -> bool:
        return self._controller.group is workers

    def force_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._controller.force_sync()

    def rescale_residuals(self, factor: float) -> None:
        """Multiply the compressor's residuals by the factor by which the loss scale has changed."""
        if (compressor := self.compressor) is not None:
            for residual in compressor.state_dict().get("residuals", {}).values():
                residual.mul_(factor)

    @property
    def device(self) -> torch.device:
        """The device of the parameters, which a `DistributedDataParallel` has too."""
        return next(self.module.parameters()).device


class MixedPrecisionForward(ForwardPatch):
    """Runs a forward under autocast, and returns half-precision outputs in float32, even if that is off."""

    def __init__(
        self, module: torch.nn.Module, device: torch.device, precision: str, options: AutocastKwargs
    ) -> None:
        super().__init__(module)
        self._arguments = (device, precision, options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with autocast(*self._arguments):
            output = self.__wrapped__(*args, **kwargs)
        return map_tensors(lambda t: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t, output)


def unwrapped(model: Any) -> Any:
    """Return a model as `prepare` got it."""
    inner = uncompiled(model)
    return inner.module if isinstance(inner, PreparedModel) else model


def autocast(
    device: torch.device, precision: str, options: AutocastKwargs
) -> contextlib.AbstractContextManager[object]:
    if precision not in DTYPES:
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision], options.enabled, options.cache_enabled)
