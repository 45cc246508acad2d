"""What happens around `optimizer.step()` of a prepared optimizer."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from abreast import _torch
from abreast.comm.team import Replies, Team
from abreast.errors import AbreastError
from abreast.optim import fused
from abreast.optim.sharded import ShardedStep, check_shardable


@dataclass(eq=False)
class Prepared:
    optimizer: torch.optim.Optimizer
    step: Callable[..., Any]  # the optimizer's own
    sharded: ShardedStep | None
    fused: bool  # whether the kernel may be called directly


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """State that was made before the model moved follows its parameter."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if isinstance(value, torch.Tensor) and key != "step":
                state[key] = value.to(parameter.device)


class Updates:
    """The prepared optimizers of a run, and the count of updates.

    `index_of` has the reducer's number of each parameter, by id.
    `allow` is asked before each step, and may raise or veto it. `pool` turns the loss that a closure
    returns into the global one, so that a line search goes the same way on every worker.
    """

    def __init__(
        self,
        team: Team,
        shard: bool,
        index_of: Mapping[int, int],
        allow: Callable[[torch.optim.Optimizer], bool],
        pool: Callable[[Any], Any],
    ) -> None:
        self.prepared: list[Prepared] = []
        self.count = 0
        self.has_sparse = False  # whether any gradient so far was sparse
        self._team = team
        self._shard = shard
        self._index_of = index_of
        self._allow = allow
        self._pool = pool
        self._stepped: set[int] = set()  # the optimizers that have had their part in this update

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        if self._shard:
            check_shardable(optimizer)
        earlier = getattr(optimizer.step, "abreast", None)
        if earlier is not None and earlier.sharded is not None and earlier not in self.prepared:
            raise AbreastError("another Run has sharded this optimizer; make a new one, and use run.load")

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        if any(entry.optimizer is optimizer for entry in self.prepared):
            return
        earlier = getattr(optimizer.step, "abreast", None)
        move_state(optimizer)
        _torch.lean_zero_grad(optimizer)
        shard = self._shard and self._team.size > 1
        own = optimizer.step if earlier is None else earlier.step
        sharded = (
            ShardedStep(self._team, optimizer, own, len(self.prepared), self._index_of) if shard else None
        )
        entry = Prepared(optimizer, own, sharded, fused.is_candidate(optimizer, own, self._team.device))
        self.prepared.append(entry)

        @functools.wraps(entry.step)
        def step(_: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step(entry, *args, **kwargs)

        step.abreast = entry  # type: ignore[attr-defined]
        del step.__wrapped__  # it is bound, and would give the wrong signature
        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    def release(self) -> None:
        """Optimizers go on as plain ones, unless they hold only a part of their state."""
        for entry in self.prepared:
            if entry.sharded is None and getattr(entry.optimizer.step, "abreast", None) is entry:
                entry.optimizer.step = entry.step  # type: ignore[method-assign]

    def new_turn(self) -> None:
        self._stepped.clear()

    def serve(self, call: str, replies: Replies) -> None:
        for entry in self.prepared:
            if entry.sharded is not None:
                entry.sharded.serve(call, replies)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self._stepped.clear()

    def _step(self, entry: Prepared, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        optimizer, loss = entry.optimizer, None
        if closure is not None and (entry.sharded or type(optimizer).__name__ in _ONE_EVALUATION):
            with torch.enable_grad():
                loss, closure = self._pool(closure()), None
        if not self._allow(optimizer):
            _torch.note_step_called(optimizer)
            return loss
        unordered = self.has_sparse and self._team.size > 1 and self._team.device.type != "cpu"
        with _in_fixed_order() if unordered else contextlib.nullcontext():
            if entry.sharded is not None:
                result = entry.sharded(**kwargs)
            elif closure is None:
                done = entry.fused and not kwargs and fused.step_whole(optimizer)
                result = None if done else entry.step(**kwargs)
            else:
                result = entry.step(lambda: self._pool(closure()), **kwargs)
        if not self._stepped or id(optimizer) in self._stepped:
            self.count += 1
            self._stepped.clear()
        self._stepped.add(id(optimizer))
        return result if loss is None else loss


@contextlib.contextmanager
def _in_fixed_order() -> Iterator[None]:
    """Sparse momentum repeats rows, which an accelerator would add in another order on each replica."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


# torch's own optimizers call their closure once, first. Doing that here lets an overflow veto the step.
_ONE_EVALUATION = set(torch.optim.__all__) - {"LBFGS"}
