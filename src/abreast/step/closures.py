"""The loss that an optimizer's closure returns, which is each worker's own until it is pooled."""

import torch

from abreast._util.scalars import Scalar
from abreast.comm import Call, Op
from abreast.errors import AbreastError
from abreast.loss.weights import Weighing
from abreast.metrics.gather import to_plain
from abreast.metrics.pooling import Metrics

Loss = torch.Tensor | float | None


class ClosureLosses:
    """Pools the losses of closures, with the weights of the first backward pass on each micro-batch."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._weight: Scalar = 1.0
        self._is_summed = False

    def record_backward(self, weighing: Weighing, continues_window: bool) -> None:
        self._weight = (self._weight if continues_window else 0.0) + weighing.weight
        self._is_summed = weighing.summed

    def record_global_loss(self) -> None:
        """Take note that the latest loss has the global batch's value, on all workers."""
        self._is_summed = False

    def pool(self, loss: Loss) -> Loss:
        workers = self._metrics.workers
        if loss is None or workers.size == 1:
            return loss
        parts = self._gather(loss)
        mean = self._metrics.weighted_mean(loss, parts)
        return mean * sum(weight > 0 for _, weight in parts) if self._is_summed else mean

    def pool_for_search(self, loss: Loss) -> Loss:
        """Return the global loss for a line search, which must go the same way on every worker."""
        if loss is None or not self._metrics.is_exact:
            return self.pool(loss)
        if len({repr(value) for value, _ in self._gather(loss)}) > 1:
            raise AbreastError(
                "with bitwise=True, a closure must return the same loss on every worker, since a sum over "
                "one worker's chunks is rounded its own way; add each chunk's loss to a run.meter(), and "
                "return meter.compute()"
            )
        return loss

    def _gather(self, loss: torch.Tensor | float) -> list[tuple[object, float]]:
        own = (to_plain(loss), float(self._weight))
        return list(self._metrics.workers.all_gather_object(Call(Op.MEAN, "of a closure"), own).values())
