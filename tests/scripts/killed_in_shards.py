"""Reads a stream in shards, and saves after each update. Arguments: a folder, and the update to die in."""

import json
import os
import signal
import sys

import torch
from torch.utils.data import DataLoader

import abreast
from tests.loaders.test_shards import STREAMS, collate

folder, fatal = sys.argv[1], int(sys.argv[2])
with abreast.Run(seed=1) as run:
    model = torch.nn.Linear(1, 1)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = run.prepare_loader(DataLoader(STREAMS["state"](), 5, collate_fn=collate), split="shards")
    run.load(folder, missing_ok=True)
    for _ in range(loader.epoch, 2):
        for tokens in loader:
            if run.step == fatal and run.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            batch = run.gather(tokens[:, 0]).tolist()
            run.backward(model(tokens[:, :1].float()).mean())
            optimizer.step()
            if run.rank == 0:
                print("batch", json.dumps(batch), flush=True)
            run.save(folder)
