"""The loss scale of float16 training."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from abreast._util import shards


class LossScale:
    """Dynamic loss scaling, with the schedule of `torch.amp.GradScaler`.

    That class leaves `.grad` scaled until the step. Here the strategy divides the scale out as it
    packs, so `.grad` is always the true gradient. An overflow on any worker reaches all of them in
    the sum, so they agree without a message, unless each holds only a part of it.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.value = 2.0**16
        self._num_good = 0
        self._overflowed: set[int] = set()  # ids of parameters
        self._verdict: bool | None = None  # whether this update overflowed, once it has gradients

    def inspect(self, parameters: list[torch.Tensor], holds_everywhere: Callable[[bool], bool]) -> bool:
        """Say whether gradients are finite. Call it as they arrive, before clipping can hide an overflow."""
        gradients = [shards.local(p.grad) for p in parameters if p.grad is not None]
        sums = [(g.coalesce().values() if g.is_sparse else g).sum(dtype=torch.float32) for g in gradients]
        finite = holds_everywhere(
            not sums or bool(torch.stack([own.to(sums[0].device) for own in sums]).sum().isfinite())
        )
        (self._overflowed.difference_update if finite else self._overflowed.update)(map(id, parameters))
        self._verdict = bool(self._verdict) or not finite
        return finite

    def allows_step(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Say whether these gradients are sound. The first optimizer to ask also adjusts the scale."""
        if self._verdict:
            self.value, self._num_good = max(self.value / 2, 2.0**-14), 0
        elif self._verdict is not None:
            self._num_good += 1
            if self._num_good == self.GROWTH_INTERVAL:
                self.value, self._num_good = min(self.value * 2, 2.0**64), 0
        self._verdict = None
        return not any(id(p) in self._overflowed and p.grad is not None for p in parameters)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value, "num_good": self._num_good}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._num_good, self._verdict = state["scale"], state["num_good"], None
