"""Turning what a LightningModule has computed from its share into what one process would have."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from abreast._util.nested import children, rebuild
from abreast.data.turn import count_samples
from abreast.errors import AbreastError
from abreast.metrics.pooling import Extent
from abreast.run.run import Run

_UNKNOWN = (
    "{call} got a value that is neither rows of samples nor a tensor of their total, so what it would be in "
    "one process is not known. Call self.log or a metric in the step, with on_epoch=True; or collect one row "
    "for each sample; or add a count up with self.trainer.strategy.run.sum"
)


class WholeValues:
    """Every worker must call its methods together."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self._run = run
        self._trainer = trainer
        self._first_sizes: dict[str, tuple[int, bool]] = {}  # and whether the share had several rows then

    @property
    def batch(self) -> Any:
        """The batch of the running step, or None."""
        return getattr(self._trainer._results, "batch", None)

    @property
    def is_on_a_filler(self) -> bool:
        return self.batch is not None and self._run.integration.is_filler(self.batch)

    def of(self, value: Any, call: str = "a metric", grad: bool = False) -> Any:
        """Gather rows, and work a mean, a sum or a formula out on the global batch."""
        run, extent = self._run, self._run.integration.extent_of(value)
        if run.data_size == 1 or extent is Extent.GLOBAL or value is None or isinstance(value, str | bool):
            return value
        is_number = isinstance(value, Real) or getattr(value, "ndim", 1) == 0
        if extent is Extent.ROWS or (extent is Extent.UNKNOWN and not is_number):
            return run.gather(value, grad=grad)
        if self.batch is None and extent is not Extent.TOTAL:
            raise AbreastError(_UNKNOWN.format(call=call))
        return self.of_statistic(value)

    def of_statistic(self, value: Any) -> torch.Tensor:
        """Return a number's value on the global batch or, outside a step, a total's over the workers."""
        is_length = isinstance(value, int) and self._run.integration.extent_of(value) is Extent.TOTAL
        if is_length or self.batch is None:
            return self._run.sum(value).detach()
        if isinstance(value, torch.Tensor) and not value.is_floating_point():
            value = value.to(torch.get_default_dtype())
        return self._run.integration.on_whole_batch(value)

    def of_count(self, number: int) -> int:
        """Add up a whole number that is the share's length or differs by worker. Any other is a constant."""
        own = None if self.is_on_a_filler else (number, number == count_samples(self.batch))
        numbers, are_lengths = zip(*filter(None, self._run.integration.exchange("a count", own)), strict=True)
        return int(sum(numbers) if all(are_lengths) or len(set(numbers)) > 1 else numbers[0])

    def counts_here(self, rows: object) -> bool:
        """Say whether this worker is the one to count some rows, which all may have if they were gathered."""
        if self._run.integration.extent_of(rows) is Extent.GLOBAL:
            return self._run.data_rank == 0
        return not self.is_on_a_filler

    def weight_of(self, key: str, given: Any, count_rows: Callable[[object], int]) -> int:
        """Return the weight of this batch in an epoch's mean, for which the script may have `given` one.

        That is added up like a count. One that has stayed the same while the share has not is a constant,
        and counts on a worker with a filler too, so that all batches still weigh alike.
        """
        size, rows = count_rows(self.batch) if given is None else int(given), count_samples(self.batch)
        first, had_more_rows = self._first_sizes.setdefault(key, (size, rows > 1))
        is_constant = given is not None and (had_more_rows or size != rows) and size == first
        own = size if is_constant or not self.is_on_a_filler else 0
        return sum(self._run.integration.exchange("the size of a batch", own))

    def of_predictions(self, value: Any) -> Any:
        """Gather a step's predictions. A single value among them stays one."""
        if isinstance(value, dict | tuple):
            items = children(value) or {}
            is_text = isinstance(value, tuple) and all(isinstance(own, str) for own in value)  # as collated
            if not is_text:
                return rebuild(value, {key: self.of_predictions(item) for key, item in items.items()})
        extent = self._run.integration.extent_of(value)
        if extent in (Extent.STATISTIC, Extent.TOTAL) and not isinstance(value, int):
            pooled = self._run.integration.on_whole_batch(value)
            return pooled if torch.is_tensor(value) else pooled.item()
        if extent is Extent.TOTAL:
            return int(self._run.sum(value))
        whole = self._run.gather(value)
        if extent is Extent.ROWS or not (isinstance(value, Real | str) or getattr(value, "ndim", 1) == 0):
            return whole
        if any(other != whole[0] for other in whole):
            raise AbreastError(
                "predict_step returns a single value that differs among the workers; return one for each "
                "sample, or keep it a tensor"
            )
        return whole[0]
