"""One training step under each library. All use fused AdamW and the same `zero_grad`."""

import functools
import os

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import abreast

# The rate is tiny so that the one batch is never learnt, and gradients never become denormal.
ADAMW = {"lr": 1e-6, "fused": True}


def loop(model, optimizer, backward, loss_of):
    def step():
        backward(loss_of(model))
        optimizer.step()
        optimizer.zero_grad()

    return step


def adamw(model):
    return torch.optim.AdamW(model.parameters(), **ADAMW)


def alone(model, loss_of):
    return loop(model, adamw(model), torch.Tensor.backward, loss_of)


def wrap_ddp(model, hook=None, rank=16, start_step=2, **options):
    if hook == "powersgd":  # with a second bucket, torch's hook hangs or aborts on gloo
        options["bucket_cap_mb"] = 10_000
    wrapped = DistributedDataParallel(model, **options)
    if hook == "fp16":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        wrapped.register_comm_hook(
            powerSGD_hook.PowerSGDState(None, rank, start_step), powerSGD_hook.powerSGD_hook
        )
    return wrapped


def ddp(model, loss_of, zero=False, **options):
    wrapped = wrap_ddp(model, **options)
    if zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
        )
    return loop(wrapped, optimizer if zero else adamw(model), torch.Tensor.backward, loss_of)


def accelerate(model, loss_of):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    accelerator = Accelerator(cpu=next(model.parameters()).is_cpu, kwargs_handlers=handlers)
    return loop(*accelerator.prepare(model, adamw(model)), accelerator.backward, loss_of)


def fabric(model, loss_of):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

    kind, devices = next(model.parameters()).device.type, int(os.environ["LOCAL_WORLD_SIZE"])
    own = Fabric(accelerator=kind, devices=devices, strategy=DDPStrategy(gradient_as_bucket_view=True))
    own.launch()
    return loop(*own.setup(model, adamw(model)), own.backward, loss_of)


def ours(model, loss_of, **options):
    run = abreast.Run(**options)
    step = loop(*run.prepare(model, adamw(model)), run.backward, loss_of)
    step.run = run
    return step


tuned_ddp = functools.partial(ddp, gradient_as_bucket_view=True)
PEERS = {
    "DDP": ddp,
    "DDP tuned": tuned_ddp,
    "DDP + ZeRO": functools.partial(tuned_ddp, zero=True),
    "Accelerate": accelerate,
    "Fabric": fabric,
}
ALL = {
    "no communication": alone,
    **PEERS,
    "Abreast": ours,
    "Abreast sharded": functools.partial(ours, shard_optimizer=True),
    "Abreast torch": functools.partial(ours, transport="torch"),
    "Abreast torch sharded": functools.partial(ours, transport="torch", shard_optimizer=True),
}
