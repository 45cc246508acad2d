"""Making what a LightningModule logs the value that one process would have."""

import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from abreast._util.forward_patch import ForwardPatch
from abreast.errors import AbreastError
from abreast.lightning.whole_values import WholeValues
from abreast.metrics.pooling import Extent
from abreast.run.run import Run


class GlobalLog(ForwardPatch):
    """Stands in for a module's `log`, and gives Lightning the global batch's value and size."""

    module: Any

    def __init__(
        self, module: Any, run: Run, values: WholeValues, count_rows: Callable[[object], int]
    ) -> None:
        super().__init__(module, "log")
        self._run = run
        self._values = values
        self._count_rows = count_rows
        self._signature = inspect.signature(self.__wrapped__)

    @torch.compiler.disable
    def __call__(self, *args: Any, **options: Any) -> Any:
        call = self._signature.bind(*args, **options)
        given, batch = call.arguments, self._values.batch
        name, value = given["name"], given["value"]
        if isinstance(value, Number | torch.Tensor) and not given.get("rank_zero_only"):
            given["value"] = self._pool(name, value, given.get("reduce_fx") in ("sum", sum, torch.sum))
            on_epoch = (
                not self.module.trainer.training if given.get("on_epoch") is None else given["on_epoch"]
            )
            if batch is not None and on_epoch:
                given["batch_size"] = self._values.weight_of(name, given.get("batch_size"), self._count_rows)
        return self.__wrapped__(*call.args, **call.kwargs)

    def _pool(self, name: str, value: Any, is_summed: bool) -> Any:
        extent = self._run.integration.extent_of(value)
        if extent is Extent.UNKNOWN and is_summed:
            raise AbreastError(
                f"self.log({name!r}) sums a number from outside torch, which may be a count of this worker's "
                "samples or a constant; log a tensor that is computed from the batch, or the strategy's "
                "run.sum(count)"
            )
        if self._values.batch is None and extent is not Extent.TOTAL:
            self._check_is_common(name, value)
            return value
        return self._values.of_statistic(value)

    def _check_is_common(self, name: str, value: Any) -> None:
        own = torch.as_tensor(value).detach().cpu().double()
        first, *others = self._run.integration.exchange("a logged value", own.tolist())
        if not all(
            torch.allclose(own.new_tensor(first), own.new_tensor(other), equal_nan=True) for other in others
        ):
            raise AbreastError(
                f"self.log({name!r}) has another value on each worker, as one has that was made from their "
                "own outputs. Log it in the step, with on_epoch=True; or pass rows of samples through "
                "self.all_gather; or, for one worker's figure such as a time, pass rank_zero_only=True"
            )
