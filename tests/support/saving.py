"""What the tests of saving and loading share."""

import contextlib
import json
import threading
import zlib
from unittest import mock

import pytest
import torch

import abreast
from abreast.checkpoint.storage import files
from tests.oracles.plain import everyone, mlp, mse, rank, shuffled


def cases(names, quick, slow):
    """Parametrizes a test. Only the `quick` cases run in `make test`."""
    marked = [pytest.param(*(case if "," in names else [case]), marks=pytest.mark.slow) for case in slow]
    return pytest.mark.parametrize(names, [*quick, *marked], ids=str)


def prepared(seed=0, **options):
    run, model = abreast.Run(**{"timeout": 60} | options), mlp(7, seed)
    return run, *run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), shuffled(25))


def step(run, model, optimizer, batch):
    run.backward(mse(model, batch))
    optimizer.step()
    optimizer.zero_grad()


def update(run, model, optimizer, loader):
    step(run, model, optimizer, next(iter(loader)))


@contextlib.contextmanager
def writes_held():
    """Until the block ends, no thread beside the loop begins a file."""
    gate, write = threading.Event(), files.write

    def held(*arguments, **options):
        assert threading.current_thread() is not threading.main_thread(), "the loop itself is writing"
        gate.wait()
        return write(*arguments, **options)

    with mock.patch.object(files, "write", held):
        try:
            yield
        finally:
            gate.set()


def on_worker_0(action):
    """It acts on files while the others stand still."""
    everyone(None)
    return everyone(action() if rank() == 0 else None)[0]


def listing(folder):
    return on_worker_0(lambda: sorted(folder.iterdir()))


def contents(checkpoint):
    return {file.name: file.read_bytes() for file in checkpoint.iterdir()}


def sign(checkpoint, change):
    """Change a manifest, and give it the checksum that it then needs."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["crc32"]
    change(manifest)
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def own_disk(folder):
    """Return a context in which relative paths are this worker's alone."""
    (folder / str(rank())).mkdir(exist_ok=True)
    return contextlib.chdir(folder / str(rank()))
