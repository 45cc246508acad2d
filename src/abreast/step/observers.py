"""Watching a run without taking part in it, as logging and `abreast verify` do."""

from collections.abc import Mapping

import torch

from abreast.data.ticket import Ticket


class Observer:
    """The owner of the update calls these on every worker. Override those that you need."""

    def on_backward(self, ticket: Ticket | None, weight_was_given: bool) -> None:
        """Before a backward pass of the loop's."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are final."""

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Also after a step that an overflow has cancelled."""

    def on_log(self, values: Mapping[str, object], step: int | None) -> None:
        """The loop has called `log`. The values are ones that JSON can hold."""

    def close(self) -> None:
        """The run is over."""
