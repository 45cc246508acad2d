"""The check that a Trainer's loss stays the same when `max_tokens` cuts the micro-batches anew.

That holds for a sum that is divided by `num_items_in_batch`, and for no mean over a micro-batch. Many models
accept that argument and ignore it. So the loss is tried with a huge count, which must make it vanish.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from abreast._util.overrides import replaced
from abreast.errors import AbreastError
from abreast.hf.loader import OwnChunks
from abreast.hf.micro_batch import on_one_batch

_HUGE_COUNT = 1 << 62
_VANISHED = 1e-10
_INTERVAL = 128


def is_check_due(num_updates: int) -> bool:
    """Choose updates for the check. There are several, since a term may set in later, as after a warm-up."""
    return num_updates in (1, 4, 16) or not num_updates % _INTERVAL


def check_loss(trainer: Any, training_step: Callable[..., torch.Tensor], own: OwnChunks, total: Any) -> None:
    """Raise unless the loss is, as a whole, divided by its count. It runs one forward, as a filler."""
    chunk, accelerator = own.chunks[0], trainer.accelerator
    if total is not None:
        with (
            on_one_batch(trainer, own.seed_of(chunk), is_filler=True),
            replaced(accelerator, backward=lambda *_, **__: None),
            torch.no_grad(),
        ):
            loss = training_step(
                copy.deepcopy(chunk.data), torch.tensor(_HUGE_COUNT, device=accelerator.device)
            )
    if total is None or loss.abs() > _VANISHED:
        raise AbreastError(
            "max_tokens changes the micro-batches, and with them this loss: all or a part of it is not "
            "divided by num_items_in_batch, as with a classifier's mean, a preference loss or a router's "
            "balancing term; leave max_tokens out"
        )
