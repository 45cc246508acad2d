"""Steps of large models under Abreast and under stock torch, traced as worker 0 of a mirrored job."""

import gc
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils.data import DataLoader

import abreast
from tests.simdev import mirror
from tests.simdev.trace import mark, tracing

_STEPS = 5  # the last is counted; those before it let every contender settle


class GptBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.out(_attention(*self.attend(x).chunk(3, 2)))
        return x + self.mlp(x)


class LlamaBlock(nn.Module):
    """Has the parameters of a block of Llama 3 8B, without its rotary positions."""

    def __init__(self, width, hidden=14336, key_width=1024):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, n, False) for n in (width, key_width, key_width, width)
        )
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x):
        normal = self.norms[0](x)
        x = x + self.o(_attention(self.q(normal), self.k(normal), self.v(normal)))
        normal = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        first, second = _convolution(inputs, width, 1), _convolution(width, width, 3, stride)
        self.path = nn.Sequential(
            *first, nn.ReLU(True), *second, nn.ReLU(True), *_convolution(width, 4 * width, 1)
        )
        self.shortcut = nn.Sequential(
            *_convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
        )

    def forward(self, x):
        return self.path(x).add_(self.shortcut(x)).relu_()


def _attention(*inputs):
    heads = [tensor.unflatten(2, (-1, 128)).transpose(1, 2) for tensor in inputs]
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def _convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def _language_model(block, num_blocks, width, words):
    blocks = (block(width) for _ in range(num_blocks))
    return nn.Sequential(nn.Embedding(words, width), *blocks, nn.Linear(width, words, bias=False))


def resnet50():
    layers, inputs = [*_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            layers.append(Bottleneck(inputs, width, 2 if number == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Workload(NamedTuple):
    make_model: object
    share: tuple  # the shape of one worker's inputs


WORKLOADS = {
    "GPT": Workload(lambda: _language_model(GptBlock, 12, 2048, 32000), (4, 2048)),
    "Llama": Workload(lambda: _language_model(LlamaBlock, 32, 4096, 128256), (1, 4096)),
    "ResNet-50": Workload(resnet50, (128, 3, 224, 224)),
}


def trace(workload, contender, num_workers, micro_batches=1):
    """Trace some updates in bf16, with clipping and fused AdamW. `contender` is a name, or options."""
    make_model, share = WORKLOADS[workload]
    torch.set_default_dtype(torch.float32)
    gc.collect()
    _clear_sharding_prop_cache()  # it would keep the process groups of an earlier job
    with mirror.job_of(num_workers), tracing() as entries:
        with torch.device("sim"):
            model = make_model()
        train = _train_stock if isinstance(contender, str) else _train_ours
        train(model, contender, share, micro_batches)
    return entries


def _train_stock(model, name, share, micro_batches):
    size = dist.get_world_size()
    if name == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        shape, names = ((size // 8, 8), ("replicate", "shard")) if name == "HSDP" else ((size,), None)
        mesh = init_device_mesh("sim", shape, mesh_dim_names=names)
        for module in [*model[1:-1], model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(_STEPS + 1):
        mark("step")
        for _ in range(micro_batches * (step < _STEPS)):
            x = _inputs(share)
            with torch.autocast("sim", torch.bfloat16):
                logits = model(x).float()
            loss, logits = _loss(logits), None
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _train_ours(model, options, share, micro_batches):
    with abreast.Run(precision="bf16", transport="torch", **options) as run:
        loader = DataLoader(range(_STEPS * micro_batches * run.world_size), micro_batches * run.world_size)
        model, optimizer, loader = run.prepare(
            model, torch.optim.AdamW(model.parameters(), fused=True), loader
        )
        for step in loader.steps(1):
            mark("step")
            for _ in step:
                run.backward(_loss(model(_inputs(share))))
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        mark("step")


def _inputs(shape):
    return torch.zeros(shape, dtype=torch.int64 if len(shape) == 2 else torch.float32, device="sim")


def _loss(logits):
    logits = logits.flatten(0, -2)
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))
