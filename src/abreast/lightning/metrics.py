"""Making torchmetrics see what they would in one process.

Each worker's metric gets the global batch, and no longer communicates by itself. Adding the workers' states
up would not do: many a metric takes a range, or whether it is given logits, from the batch as a whole.
"""

import contextlib
import itertools
import sys
import weakref
from typing import Any

import torch

from abreast._util.forward_patch import ForwardPatch
from abreast._util.nested import leaves
from abreast.errors import AbreastError
from abreast.lightning.whole_values import WholeValues

# These do only add up rows, and their inputs may be too large to gather. So each worker keeps its own total.
_ADD_UP_ROWS = ("MulticlassStatScores.update", "MulticlassConfusionMatrix.update", "Perplexity.update")
_MAX_ITEMS = 256  # of a list that is searched for metrics, and may be a data set


def follow_metrics(holders: list[object], values: WholeValues, undo: contextlib.ExitStack) -> None:
    """Take over the updates of the metrics in some objects' attributes, and of those that are made later."""
    if (torchmetrics := sys.modules.get("torchmetrics")) is None:
        return
    kind, wrap = torchmetrics.Metric, torchmetrics.Metric._wrap_update
    modules = [own for holder in holders for own in _modules_in(holder)]
    metrics: list[Any] = list({id(own): own for own in modules if isinstance(own, kind)}.values())
    wrapped = {id(inner) for metric in metrics for inner in metric.modules() if inner is not metric}
    for metric in metrics:
        is_plain = id(metric) not in wrapped and not any(metric._persistent.values())
        keeps_total = is_plain and metric.sync_on_compute and type(metric).update.__qualname__ in _ADD_UP_ROWS
        undo.callback((_OwnRows if keeps_total else _WholeBatch)(metric, values).remove)

    def wrap_new(metric: Any, update: Any) -> Any:
        metric.update = wrap(metric, update)
        if type(metric).__name__ == "_ResultMetric":  # in which Lightning adds up what was logged
            return metric.update
        undo.callback(_remove, weakref.ref(patch := _WholeBatch(metric, values)))
        return patch

    kind._wrap_update = wrap_new
    undo.callback(setattr, kind, "_wrap_update", wrap)


def _modules_in(holder: object) -> list[torch.nn.Module]:
    """List the modules among an object's attributes, also those in plain dicts and short lists."""
    found: list[torch.nn.Module] = []
    for value in [holder, *vars(holder).values()]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for item in leaves(list(itertools.islice(items, _MAX_ITEMS))):
            found += item.modules() if isinstance(item, torch.nn.Module) else ()
    return found


def _remove(reference: "weakref.ref[_WholeBatch]") -> None:
    if (patch := reference()) is not None:
        patch.remove()


class _WholeBatch(ForwardPatch):
    """Stands in for a metric's `update`, and gives it the global batch."""

    module: Any

    def __init__(self, metric: Any, values: WholeValues) -> None:
        super().__init__(metric, "update")
        self._values = values

    @torch.compiler.disable
    def __call__(self, *args: Any, **options: Any) -> None:
        metric = self.module
        if metric._reductions:  # or else it is a wrapper, which calls other metrics
            metric.sync_on_compute = metric.dist_sync_on_step = metric._to_sync = False
            args, options = tuple(map(self._whole, args)), {k: self._whole(own) for k, own in options.items()}
        self.__wrapped__(*args, **options)

    def _whole(self, value: Any) -> Any:
        if isinstance(value, str) and self._values.batch is not None:
            raise AbreastError(
                "a metric got one text, and so one worker's; give it a list of the whole batch's"
            )
        is_count = type(value) is int and self._values.batch is not None
        return self._values.of_count(value) if is_count else self._values.of(value)


class _OwnRows(ForwardPatch):
    """Stands in for a metric's `update`, and has each sample counted on one worker."""

    module: Any

    def __init__(self, metric: Any, values: WholeValues) -> None:
        super().__init__(metric, "update")
        self._values = values
        self._synced_on_step, metric.dist_sync_on_step = metric.dist_sync_on_step, True

    @torch.compiler.disable
    def __call__(self, *args: Any, **options: Any) -> None:
        if self._values.counts_here(next(iter((*args, *options.values())))):
            self.__wrapped__(*args, **options)
        else:
            self.module._computed = None
            self.module._update_count += 1

    def remove(self) -> None:
        super().remove()
        self.module.dist_sync_on_step = self._synced_on_step
