"""The step of an optimizer whose parameters are sharded.

Between steps, state of its parameter's shape is sharded as that is, and other state is the same everywhere.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from abreast._util import shards
from abreast._util.parameters import parameters_of
from abreast.comm import WorkerGroup
from abreast.comm.unshard import assemble
from abreast.optim.sharded_step import ELEMENT_WISE

_NEED_WHOLE_TENSORS = (torch.optim.Muon, torch.optim.Adafactor)

Convert = Callable[[torch.Tensor], torch.Tensor]


def step_on_shards(optimizer: torch.optim.Optimizer, step: Callable[[], Any], workers: WorkerGroup) -> None:
    """Step an optimizer on this worker's shards, or on whole tensors where it needs those.

    An optimizer that we do not know gets the `DTensor`s, on which torch computes exactly or raises.
    """
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    if type(optimizer) in ELEMENT_WISE:
        with _standing_in(optimizer, trained, shards.local, shards.like):
            step()
    elif isinstance(optimizer, _NEED_WHOLE_TENSORS) and trained:
        for parameter in trained:
            with _standing_in(optimizer, [parameter], partial(assemble, workers), _own_shard) as plain:
                step()
            shards.local(parameter).data.copy_(plain[parameter][shards.own_box(parameter)])
    else:
        step()


def _beside(parameter: torch.Tensor, value: object) -> object:
    """Bring a state with axes to where a parameter is stepped, which an offloaded one may not live."""
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.ndim else value


def _own_shard(parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return shards.like(
        parameter, whole[shards.own_box(parameter)].to(shards.local(parameter).device, copy=True)
    )


@contextlib.contextmanager
def _standing_in(
    optimizer: torch.optim.Optimizer,
    chosen: list[torch.Tensor],
    to_plain: Convert,
    to_sharded: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> Iterator[Mapping[torch.Tensor, torch.Tensor]]:
    """Give the optimizer nothing but plain tensors in place of the chosen parameters, inside the block."""
    state, members = optimizer.state, [group["params"] for group in optimizer.param_groups]
    plain: dict[torch.Tensor, torch.Tensor] = {}
    plain_state: dict[torch.Tensor, Any] = collections.defaultdict(dict)
    for parameter in chosen:
        assert parameter.grad is not None
        plain[parameter] = stand_in = to_plain(parameter).detach()
        stand_in.grad = to_plain(parameter.grad)
        own = state.get(parameter, {}).items()
        plain_state[stand_in] = {
            key: to_plain(value) if shards.is_sharded(value) else _beside(stand_in, value)
            for key, value in own
        }
    optimizer.state = plain_state  # type: ignore[assignment]
    for group, parameters in zip(optimizer.param_groups, members, strict=True):
        group["params"] = [plain[parameter] for parameter in parameters if parameter in plain]
    try:
        yield plain
    finally:
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, members, strict=True):
            group["params"] = parameters
    for parameter, stand_in in plain.items():
        for key, value in plain_state[stand_in].items():
            is_shard = (
                shards.is_sharded(parameter)
                and isinstance(value, torch.Tensor)
                and value.shape == stand_in.shape
            )
            state[parameter][key] = to_sharded(parameter, value) if is_shard else value
