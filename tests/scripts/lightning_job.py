"""Trains a small Lightning project, and prints the number of workers and a weight:  STRATEGY DEVICES."""

import json
import sys

import lightning.pytorch as pl
import torch

from abreast.lightning import AbreastStrategy
from tests.lightning.projects import adversarial

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
module, options = adversarial(pl)
strategy = AbreastStrategy() if sys.argv[1] == "ours" else "auto"
trainer = pl.Trainer(
    accelerator="cpu", devices=int(sys.argv[2]), strategy=strategy, barebones=True, **options
)
trainer.fit(module)
if trainer.is_global_zero:
    print(json.dumps([trainer.world_size, module.generator[0].bias.tolist()]))
