"""Making a module's torchmetrics see what they would in one process."""

import inspect
import sys
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from abreast._util.forward_patch import ForwardPatch
from abreast._util.nested import children, leaves, rebuild
from abreast.lightning.whole_values import WholeValues


def follow_metrics(module: torch.nn.Module, values: WholeValues) -> list[Callable[[], None]]:
    """Take over the updates of the module's metrics, and return what undoes that."""
    kind: Any = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    metrics: list[Any] = [own for own in module.modules() if isinstance(own, kind)]
    return [_Update(metric, values).remove for metric in metrics if metric._reductions]  # wrappers have none


class _Update(ForwardPatch):
    """Stands in for a metric's `update`.

    A metric that only adds up rows keeps each worker's total, which torchmetrics sums when it is read. Any
    other gets the global batch on every worker, and no longer communicates by itself.
    """

    module: Any

    def __init__(self, metric: Any, values: WholeValues) -> None:
        super().__init__(metric, "update")
        self._values = values
        self._synced_on_step = metric.dist_sync_on_step
        metric.dist_sync_on_step = metric.sync_on_compute

    @torch.compiler.disable
    def __call__(self, *args: Any, **options: Any) -> None:
        metric, values = self.module, self._values
        if metric.sync_on_compute and not _adds_up_rows(metric, leaves((args, options))):
            metric.sync_on_compute = metric.dist_sync_on_step = metric._to_sync = False
            self._synced_on_step = False
        if not metric.sync_on_compute:
            call = inspect.signature(self.__wrapped__).bind(*args, **options)
            call.arguments.update({name: self._whole(name, own) for name, own in call.arguments.items()})
            args, options = call.args, call.kwargs
        elif values.is_on_a_filler:
            metric._computed, metric._update_count = None, metric._update_count + 1
            return
        self.__wrapped__(*args, **options)

    def _whole(self, name: str, value: Any) -> Any:
        if name == "weight" and isinstance(value, int) and self._values.batch is not None:  # a mean's
            return self._values.weight_of(self, value)
        if name in ("args", "kwargs"):
            return rebuild(value, {key: self._values.of(own) for key, own in (children(value) or {}).items()})
        return self._values.of(value)

    def remove(self) -> None:
        super().remove()
        self.module.dist_sync_on_step = self._synced_on_step


def _adds_up_rows(metric: Any, given: list[object]) -> bool:
    add = sys.modules["torchmetrics.utilities.data"].dim_zero_sum
    has_number = any(isinstance(own, Number) or getattr(own, "ndim", 1) == 0 for own in given)
    return not has_number and all(reduction is add for reduction in metric._reductions.values())
