"""What `Accelerator.prepare` returns for models, optimizers and schedulers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from abreast import compression
from abreast.comm import Team
from abreast.compat.options import DistributedDataParallelKwargs
from abreast.data.source import unchanged
from abreast.grads.data_parallel import DataParallel

if TYPE_CHECKING:
    from abreast.compat.accelerator import Accelerator


class Replica(DataParallel):
    """Shares its accelerator's team, so that one join serves all models and all other calls."""

    def __init__(
        self, module: torch.nn.Module, team: Team, number: int, options: DistributedDataParallelKwargs
    ) -> None:
        torch.nn.Module.__init__(self)
        compressor = compression.resolve(options.compression())
        channel = team.fork(f"model {number}")
        self._attach(module, channel, compressor, options.bucket_cap_mb, options.broadcast_buffers)


class AcceleratedOptimizer(torch.optim.Optimizer):
    """Steps and zeroes only when the accelerator's gradients are in sync."""

    def __init__(self, optimizer: torch.optim.Optimizer, accelerator: "Accelerator") -> None:
        self.optimizer = optimizer
        self.step_was_skipped = False
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return unchanged, (self.optimizer,)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self._accelerator.sync_gradients:
            self.optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        scaler, closures = self._accelerator.scaler, () if closure is None else (closure,)
        if not self._accelerator.sync_gradients:
            return None
        if scaler is None:
            return self.optimizer.step(*closures)
        before = scaler.get_scale()
        result = scaler.step(self.optimizer, *closures)
        scaler.update()
        self.step_was_skipped = (change := scaler.get_scale() / before) < 1
        if change != 1:  # residuals were kept at the old scale
            for compressor in filter(None, self._accelerator._compressors()):
                for residual in compressor.state_dict().get("residuals", {}).values():
                    residual.mul_(change)
        return result


class AcceleratedScheduler:
    """Unless batches are split, it steps once per process, since the loader has become that much shorter."""

    def __init__(self, scheduler: Any, accelerator: "Accelerator") -> None:
        self.scheduler = scheduler
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        accelerator, scheduler = self._accelerator, self.scheduler
        if not accelerator.step_scheduler_with_optimizer:
            scheduler.step(*args, **kwargs)
            return
        own = [o for o in accelerator._optimizers if scheduler.optimizer in (o, o.optimizer)]
        if not accelerator.sync_gradients or any(optimizer.step_was_skipped for optimizer in own):
            return
        for _ in range(1 if accelerator.split_batches else accelerator.num_processes):
            if not hasattr(scheduler, "total_steps") or scheduler.last_epoch < scheduler.total_steps:
                scheduler.step(*args, **kwargs)
