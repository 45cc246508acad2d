"""A sound training script into which a fault can be planted, for `abreast verify` to find."""

import contextlib
import sys

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.oracles.plain import seeded

fault, folder, *options = sys.argv[1:]
KINDS = {"bitwise": {"bitwise": True}, "sharded": {"shard_parameters": True}, "split": {"tensor_parallel": 2}}
run = abreast.Run(**KINDS.get("".join(options), {"compression": "int8"}))
own = seeded(2)
if fault != "unseeded":
    torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.1 * (fault == "dropout")), nn.Linear(8, 9))
model.tp_plan = {"0": "colwise", "2": "rowwise"}
if fault == "mixed features":
    model[1] = nn.Softmax(-1)
if fault == "clamp":
    model[2].register_forward_pre_hook(lambda layer, _: (layer.weight.data.clamp_(-0.1, 0.1), None)[1])
if fault == "hook":
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
optimizer = torch.optim.Adam(model.parameters(), 0.01 * (run.world_size if fault == "rate" else 1))
tokens = torch.randint(9, (40, 6), generator=seeded(1))


def collate(rows):
    return torch.stack(rows), 1 + torch.rand(len(rows), 1, 1) * (fault == "augmentation")


batch_size = 8 * (run.world_size if fault == "batch size" else 1)
loader = torch.utils.data.DataLoader(tokens, batch_size, shuffle=True, collate_fn=collate)
model, optimizer, loader = run.prepare(model, optimizer, loader)
run.load(folder)
for step in loader.steps(chunk_size=3 if options else None):
    for x, gain in step:
        y = x.roll(1, 1).masked_fill(x < 4, -100)
        logits = model(x) * gain
        if fault == "noise":
            logits = logits + torch.randn_like(logits)
        if fault in ("own generator", "last bits"):
            logits = logits + torch.randn(logits.shape, generator=own) * (1e-6 if fault == "last bits" else 1)
        if fault == "coupled":
            logits = logits - logits.mean(0)
        if fault == "in numpy":
            logits = logits - torch.from_numpy(logits.detach().numpy().mean(0))
        total, count = F.cross_entropy(logits.transpose(1, 2), y, reduction="none").sum(), (y >= 0).sum()
        with run.per_worker() if fault == "per worker" else contextlib.nullcontext():
            loss = total / count * (logits.std() if fault == "per worker" else 1)
        run.backward(loss, weight=len(x) if fault == "weight" else None)
    optimizer.step()
    optimizer.zero_grad()
    if fault == "drift" and run.step == 2 and run.rank == 1:
        model[2].bias.data += 1e-4
    run.save(folder)
