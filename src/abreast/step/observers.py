"""Watching a run without taking part in it, as logging and `abreast verify` do."""

from collections.abc import Mapping

import torch

from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.loss.weights import Weighing


class Observer:
    """Is told of batches, backward passes, steps and logs, and changes nothing. Override what you need."""

    def on_next_turn(self, running: Pass) -> None:
        """Hear that the loop has asked a pass for its next turn, which may be past its end."""

    def on_batch(self, info: BatchInfo, data: object) -> None:
        """Hear of a batch that a prepared loader is about to yield."""

    def on_forward(self, inputs: object) -> None:
        """Hear that a prepared model is about to run on these arguments."""

    def on_backward(self, loss: torch.Tensor | None, info: BatchInfo | None, weighing: Weighing) -> None:
        """Hear of a backward pass that is about to run. The loss of a bare `loss.backward()` is None."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Hear of a step that is about to be applied, with its final gradients in `.grad`."""

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Hear that a step is over, even if an overflow has cancelled it."""

    def on_log(self, values: Mapping[str, object], step: int | None) -> None:
        """Hear of a call of `run.log`. The values are ones that JSON can hold."""

    def close(self) -> None:
        """Hear that the run is over."""
