"""A sound training script into which a fault can be planted, for `abreast verify` to find."""

import sys

import torch
import torch.nn.functional as F
from common import seeded
from torch import nn

import abreast

fault, folder = sys.argv[1:]
run = abreast.Run(compression="int8")
if fault != "unseeded":
    torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.1 * (fault == "dropout")), nn.Linear(8, 9))
optimizer = torch.optim.Adam(model.parameters(), 0.01 * (run.world_size if fault == "rate" else 1))
tokens = torch.randint(9, (40, 6), generator=seeded(1))
model, optimizer, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(tokens, 8, shuffle=True))
run.load(folder)
for x in loader:
    y = x.roll(1, 1).masked_fill(x < 4, -100)
    loss = F.cross_entropy(model(x).transpose(1, 2), y)
    run.backward(loss, weight=None if fault == "weight" else (y >= 0).sum())
    optimizer.step()
    optimizer.zero_grad()
    if fault == "drift" and run.step == 2 and run.rank == 1:
        model[2].bias.data += 1e-4
    run.save(folder)
