"""Making a BatchNorm layer go by the global batch, while its class and its state stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._util.forward_patch import ForwardPatch
from abreast.layers.batch_norm.exchange import StatisticsExchange
from abreast.layers.batch_norm.function import normalize
from abreast.layers.batch_norm.operators import SyncedLayer


class SyncedForward(ForwardPatch):
    """Runs a BatchNorm layer's own forward with `F.batch_norm` replaced, so that subclasses work too."""

    def __init__(self, module: torch.nn.Module, name: str, statistics: StatisticsExchange) -> None:
        super().__init__(module)
        self._layer = SyncedLayer(name, statistics)
        self._is_sync_batch_norm = type(module).forward is torch.nn.SyncBatchNorm.forward
        self._statistics = statistics

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # With no running statistics, a layer goes by its batch in evaluation too.
        if not (self.module.training or (self.module.running_mean is None and self._statistics.has_share())):
            return self.__wrapped__(*args, **kwargs)
        if self._statistics.is_local:
            return self._call_plainly(args, kwargs)
        with _ReplaceBatchNorm(self._normalize):
            return self._call_plainly(args, kwargs)

    def _call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_sync_batch_norm:
            return _torch.BatchNorm.forward(self.module, *args, **kwargs)  # type: ignore[arg-type]
        return self.__wrapped__(*args, **kwargs)

    def _normalize(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        settings = (running_mean, running_var, weight, bias, momentum, eps)
        if torch.compiler.is_compiling():
            return normalize(self._layer, input, *settings)
        return self._statistics.run_layer(input, functools.partial(normalize, self._layer, input, *settings))


class _ReplaceBatchNorm(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))
