"""The reducer behind DDP's interface."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from abreast import compression as compressors
from abreast.comm import Team
from abreast.comm.replicate import align_tensors
from abreast.compression import Compressor
from abreast.compression.torch_hook import TorchHook
from abreast.errors import AbreastError, check_choice, check_positive
from abreast.grads.buffers import Buffers
from abreast.grads.discover import find_optimizers, find_schedulers
from abreast.grads.join import Join
from abreast.grads.reducer import Reducer
from abreast.grads.window import Intent


class DataParallel(torch.nn.Module):
    """Wraps a module so that `backward` leaves the plain mean over workers in `.grad`, as DDP does.

    Every worker of the group must make it, and starts from the weights of the group's first.
    Unused, tied, recomputed and later unfrozen parameters need no flag.

    Args:
        module: already on its device.
        process_group: by default, the default group.
        bucket_cap_mb: gradients travel in buckets of about this size; by default, by transport.
        compression: "fp16", "bf16", "int8", "powersgd", a `PowerSGD`, or your own `Compressor`.
        transport: "torch" turns shared memory off.
        timeout: seconds to wait for another worker.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        process_group: Any = None,
        *,
        bucket_cap_mb: float | None = None,
        compression: str | Compressor | None = None,
        transport: str = "auto",
        timeout: float = 1800,
    ) -> None:
        super().__init__()
        if not dist.is_initialized():
            raise RuntimeError(
                "DataParallel needs a process group; call torch.distributed.init_process_group first, "
                "or use abreast.Run, which also works alone"
            )
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"DataParallel cannot wrap a {type(module).__name__}; give it a torch.nn.Module")
        group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError("this worker is not in process_group; make DataParallel on its members only")
        check_choice("transport", transport, ("auto", "torch"))
        check_positive("timeout", timeout)
        if bucket_cap_mb is not None:
            check_positive("bucket_cap_mb", bucket_cap_mb)
        compressor = compressors.resolve(compression)
        devices = {parameter.device for parameter in module.parameters()}
        if len(devices) != 1:
            raise ValueError(
                f"the module has parameters on {len(devices)} devices; it needs them on just one"
            )

        team = Team(group, devices.pop(), share_memory=transport == "auto", timeout=timeout)
        self._attach(module, team, compressor, bucket_cap_mb, broadcast_buffers=True)

    def _attach(
        self,
        module: torch.nn.Module,
        team: Team,
        compressor: Compressor | None,
        bucket_cap_mb: float | None,
        broadcast_buffers: bool,
    ) -> None:
        self.module = module
        self._team = team
        align_tensors(team, itertools.chain(module.named_parameters(), module.named_buffers()))
        self._shared_buffers = buffers = Buffers(team)
        for submodule in module.modules() if broadcast_buffers else ():
            buffers.add(submodule)
        self._syncing = True
        self._intent = intent = Intent(1, 1)
        self._reducer = Reducer(
            team,
            lambda: intent,
            lambda agreed: buffers.broadcast(agreed.source),
            weighted=False,
            compressor=compressor,
            cap_mb=bucket_cap_mb,
        )
        self._reducer.add(module.named_parameters())
        weakref.finalize(self, self._reducer.release)

    @property
    def compressor(self) -> Compressor | None:
        """Its `state_dict` belongs in this worker's checkpoint."""
        return self._reducer.buckets.compressor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._reducer.check_usable()
            self._intent.closing = self._syncing
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forwards in here add up locally, and are averaged with the first one after."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    @contextlib.contextmanager
    def join(self, *stateful: Any, divide_by_initial_world_size: bool = False) -> Iterator[None]:
        """Train on uneven inputs. Every worker must enter.

        Gradients are the mean over the workers that still have data, or with
        `divide_by_initial_world_size` their sum over the number of all workers. On leaving, all hold
        the same weights and buffers, and the same state in `stateful`: by default the optimizers of
        this module's parameters and their schedulers.
        """
        self._reducer.dry_weight = float(divide_by_initial_world_size)
        join = Join(self._team, [self._reducer], lambda: [self._shared_buffers, *(stateful or self._find())])
        with join.context():
            yield

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        """Have `hook(state, bucket)` reduce each bucket, under the contract of DDP's hooks."""
        buckets = self._reducer.buckets
        if not callable(hook):
            raise TypeError(
                f"the hook is a {type(hook).__name__}; pass (state, hook), with a function second"
            )
        if buckets.compressor is not None:
            raise AbreastError("this DataParallel already has a hook or compression; it can have only one")
        buckets.compressor = TorchHook(state, hook, self._team, lambda: len(buckets.all))
        buckets.reorder((), None)
        buckets.hooked = True

    def _find(self) -> list[Any]:
        optimizers = find_optimizers(self._reducer.index_of)
        return [*optimizers, *find_schedulers(optimizers)]
