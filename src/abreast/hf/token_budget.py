"""The check that a Trainer's loss stays the same when `max_tokens` cuts the micro-batches anew.

That holds for a sum that is divided by `num_items_in_batch`, and for no mean over a micro-batch. Many models
accept that argument and ignore it, so the loss itself is asked, through its derivative by the count.
"""

import contextlib
from typing import Any

import torch

from abreast.errors import AbreastError
from abreast.hf.overrides import replaced

_ROUNDINGS = 16


def traceable(num_items: Any) -> torch.Tensor:
    """Return `num_items_in_batch` as a tensor by which a loss can be differentiated."""
    if num_items is None:
        raise _not_divided()
    return torch.as_tensor(num_items).float().requires_grad_()


def checking_division(accelerator: Any, num_items: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """Make `accelerator.backward` refuse a loss that is not, as a whole, divided by `num_items`."""
    backward = accelerator.backward

    def checked(loss: torch.Tensor, **options: Any) -> None:
        (slope,) = torch.autograd.grad(loss, num_items, retain_graph=True, materialize_grads=True)
        value, precision = loss.item(), max(torch.finfo(own.dtype).eps for own in (loss, num_items))
        if abs(value + (slope * num_items).item()) > _ROUNDINGS * precision * abs(value):
            raise _not_divided()
        backward(loss, **options)

    return replaced(accelerator, backward=checked)


def _not_divided() -> AbreastError:
    return AbreastError(
        "max_tokens changes the micro-batches, and with them this loss: all or a part of it is not divided "
        "by num_items_in_batch, as with a classifier's mean or a router's balancing term; leave max_tokens "
        'out, and spare padding with train_sampling_strategy="batch_rebalance"'
    )
