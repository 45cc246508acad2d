"""Making what a LightningModule logs the value that one process would have."""

import functools
import inspect
import sys
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from abreast.data.turn import count_samples
from abreast.errors import AbreastError
from abreast.layers.forward_patch import ForwardPatch
from abreast.run.run import Run


class GlobalLog(ForwardPatch):
    """Stands in for a module's `log`, and gives Lightning the global batch's value and size."""

    module: Any

    def __init__(self, module: Any, run: Run, count_rows: Callable[[object], int]) -> None:
        super().__init__(module, "log")
        self._run = run
        self._count_rows = count_rows
        self._signature = inspect.signature(self.__wrapped__)
        self._first_sizes: dict[
            str, tuple[int, bool]
        ] = {}  # by name: its `batch_size`, and if it is constant

    @torch.compiler.disable
    def __call__(self, *args: Any, **options: Any) -> Any:
        call = self._signature.bind(*args, **options)
        given, module = call.arguments, self.module
        results = getattr(module, "_trainer", None) and module.trainer._results  # type: ignore[union-attr]
        is_number = isinstance(given["value"], Number | torch.Tensor)
        if results is not None and is_number and not given.get("rank_zero_only"):
            if results.batch is None:
                self._check_is_common(given["name"], given["value"])
            else:
                given["value"] = self._pool(given["name"], given["value"], given.get("reduce_fx"))
                if given.get("on_epoch") or (given.get("on_epoch") is None and not module.trainer.training):  # type: ignore[union-attr]
                    given["batch_size"] = self._pool_size(
                        given["name"], given.get("batch_size"), results.batch
                    )
        return self.__wrapped__(*call.args, **call.kwargs)

    def _pool(self, name: str, value: Any, reduction: object) -> torch.Tensor:
        if isinstance(value, Number) and reduction in ("sum", sum, torch.sum):
            raise AbreastError(
                f"self.log({name!r}) sums a Python number, which may be a count of this worker's samples or "
                "a constant; log a tensor that is computed from the batch, or the strategy's run.sum(count)"
            )
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            value = value.to(torch.get_default_dtype())
        return self._run.integration.on_whole_batch(value)

    def _pool_size(self, name: str, given: Any, batch: object) -> int:
        """Return the weight of this batch in an epoch's mean.

        A given size is added up like a count. One that has stayed the same while the share has not is a
        constant, and counts on a worker with a filler too, so that all batches still weigh alike.
        """
        integration = self._run.integration
        size = self._count_rows(batch) if given is None else int(given)
        is_filler, rows = integration.is_filler(batch), count_samples(batch)
        first, had_more_rows = self._first_sizes.setdefault(name, (size, rows > 1))
        is_constant = given is not None and had_more_rows and size == first
        return sum(integration.exchange("the size of a batch", size if is_constant or not is_filler else 0))

    def _check_is_common(self, name: str, value: Any) -> None:
        own = torch.as_tensor(value).detach().cpu().double()
        first, *others = self._run.integration.exchange("a logged value", own.tolist())
        if not all(
            torch.allclose(own.new_tensor(first), own.new_tensor(other), equal_nan=True) for other in others
        ):
            raise AbreastError(
                f"self.log({name!r}) has another value on each worker, as one has that was made from their "
                "own outputs. Log it in the step, with on_epoch=True; or pass the outputs through "
                "self.all_gather; or, for one worker's figure such as a time, pass rank_zero_only=True"
            )


def sync_metrics_in_steps(module: torch.nn.Module) -> Callable[[], None]:
    """Have torchmetrics return the global batch's value from a metric's call. Returns what undoes that."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    changed = [own for own in module.modules() if isinstance(own, kind) and not own.dist_sync_on_step]  # type: ignore[arg-type]

    def switch(is_on: bool) -> None:
        for metric in changed:
            metric.dist_sync_on_step = is_on  # type: ignore[assignment]

    switch(True)
    return functools.partial(switch, False)
