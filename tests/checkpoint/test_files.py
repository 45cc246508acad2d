import collections
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.oracles import stored_runs
from tests.oracles.plain import ROOT, assert_close, mlp, mse, rank, samples, shuffled, snapshot
from tests.support.pool import call, on
from tests.support.saving import cases


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


def setup(width=8, loader=None, optimizer=torch.optim.Adam):
    run, model = abreast.Run(device="cpu"), mlp(width).float()
    return run, *run.prepare(model, optimizer(model.parameters(), 0.01), loader or shuffled())


def update(run, model, optimizer, loader):
    run.backward(model(next(iter(loader))[0].float()).mean())
    optimizer.step()
    optimizer.zero_grad()


@pytest.fixture
def two_saved(tmp_path):
    parts, saved = setup(), []
    for _ in range(2):
        update(*parts)
        saved.append((parts[0].save(tmp_path), snapshot(parts[1])))
    return saved


def test_tied_weights_open_with_plain_safetensors_and_stay_tied(tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
        model[1].weight = model[0].weight
        return model

    with abreast.Run() as run:
        run.prepare(tied(0))
        path = run.save(tmp_path)
    tied(1).load_state_dict(weights := safetensors.torch.load_file(path / "model.safetensors"), strict=True)
    with abreast.Run() as run:
        model = run.prepare(tied(2))
        assert run.load(path)
    assert model[1].weight is model[0].weight
    assert_close([snapshot(model), weights], [snapshot(tied(0))] * 2, 0)


@on(2)
def test_registered_state_comes_back_as_it_was(tmp_path):
    content = {
        "rank": rank(),
        "$odd": (float("inf"), b"\0", {1, 2}, range(3), torch.bfloat16, None, "é", 2**80),
        3: [collections.Counter("aab"), collections.deque([1], 4), np.float32(1.5), np.int64(7)],
    }
    tensors = [torch.tensor([1j]), torch.eye(2).to_sparse(), torch.ones(0), torch.tensor(True), np.eye(2)]
    with abreast.Run() as run:
        run.register(box=Box(content), tensors=Box(tensors), large=Box(torch.ones(200_000)))
        run.save(tmp_path)
        run.register(box=(box := Box()), tensors=(others := Box()), large=(large := Box()))
        run.load(tmp_path)
        assert repr(box.content) == repr(content) and large.content.sum() == 200_000
        assert_close(others.content, tensors, 0)
        run.register(box=Box(object() if rank() else 1))
        with pytest.raises(abreast.AbreastError, match="box/content: it is a object"):
            run.save(tmp_path)
        with pytest.raises(TypeError, match="state_dict"):
            run.register(number=3)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors", "state.safetensors", "state.json"])
@cases("damage", quick=["altered", "a pipe"], slow=["truncated", "deleted"])
def test_damaged_file_is_named_and_the_one_before_loads(tmp_path, two_saved, name, damage):
    def spoil(folder):
        content = (folder / name).read_bytes()
        (folder / name).unlink()
        if damage == "a pipe":
            os.mkfifo(folder / name)
        elif damage != "deleted":
            altered = content[:-4] + bytes([content[-4] ^ 1]) + content[-3:]
            (folder / name).write_bytes(content[:-9] if damage == "truncated" else altered)

    run, model, *_ = setup()
    spoil(two_saved[1][0])
    with pytest.warns(UserWarning, match=f"step-2/{name}"):
        assert run.load(tmp_path) and run.step == 1
    assert_close(snapshot(model), two_saved[0][1], 0)
    spoil(two_saved[0][0])
    with pytest.warns(UserWarning), pytest.raises(abreast.AbreastError, match="is whole"):
        run.load(tmp_path, missing_ok=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest | {"version": 3}, "version 3, newer"),
        (lambda manifest: manifest | {"files": {"../../secret": {"bytes": 1, "crc32": 1}}}, "its own folder"),
        (lambda manifest: manifest | {"files": dict.fromkeys(manifest["files"], 3)}, "altered"),
        (lambda manifest: [manifest], "not the manifest"),
    ],
)
@pytest.mark.filterwarnings("ignore:skipping")
def test_bad_manifest_is_refused(two_saved, change, message):
    manifest = two_saved[1][0] / "manifest.json"
    manifest.write_text(json.dumps(change(json.loads(manifest.read_text()))))
    with pytest.raises(abreast.AbreastError, match=message):
        setup()[0].load(manifest.parent)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"width": 9}, r"0\.weight is of shape \(8, 5\) in it, and of shape \(9, 5\) here"),
        ({"loader": shuffled(50)}, "length of the data set of loader 0 is 49 in it, and 50"),
        ({"loader": shuffled(49, 10)}, "batch size of loader 0 is 12 in it, and 10"),
        ({"optimizer": torch.optim.SGD}, "Adam, and this run's is SGD"),
    ],
)
def test_another_run_is_refused_before_anything_changes(tmp_path, two_saved, difference, message):
    run, model, optimizer, _ = setup(**difference)
    before = snapshot([model, optimizer, torch.get_rng_state()])
    with pytest.raises(abreast.AbreastError, match=message):
        run.load(tmp_path)
    assert_close(snapshot([model, optimizer, torch.get_rng_state()]), before, 0)
    assert run.step == 0


def test_no_checkpoint(tmp_path):
    run = abreast.Run()
    assert run.load(tmp_path / "none", missing_ok=True) is False
    with pytest.raises(FileNotFoundError, match="missing_ok"):
        run.load(tmp_path)


def test_pruning_deletes_only_what_we_wrote(tmp_path, two_saved):
    (two_saved[0][0] / "notes.txt").write_text("mine")
    strangers = [tmp_path / name for name in ("checkpoint-000000-step-5", "checkpoint-500", "best")]
    for folder in strangers[:2]:
        folder.mkdir()
    shutil.copytree(two_saved[1][0], strangers[2])
    run = setup()[0]
    run.load(two_saved[0][0])
    newest = run.save(tmp_path, keep=1)  # at a lower step, after this rollback
    assert set(tmp_path.iterdir()) == {*strangers, two_saved[0][0], newest}


@on(2)
def test_full_disk_is_an_error_on_all_and_loses_nothing(tmp_path):
    with abreast.Run(shard_optimizer=True) as run:
        model = mlp(100)
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), shuffled())
        paths, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for batch, room in zip(loader, [None, 0, 50_000, 88_000], strict=False):
            run.backward(mse(model, batch))
            optimizer.step()
            if room is None:
                paths.append(run.save(tmp_path, keep=1))
                continue
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                with pytest.raises(OSError, match="earlier ones are untouched"):
                    run.save(tmp_path, keep=1)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert list(tmp_path.iterdir()) == paths
        assert run.load(tmp_path) and run.step == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--kills 8", "--kills 100 --background"])
def test_kills_while_saving_lose_nothing(options):
    script = ROOT / "tests/scripts/kill_while_saving.py"
    subprocess.run([sys.executable, script, *options.split()], check=True, timeout=170)


def version_1_run():
    run = abreast.Run(compression=abreast.PowerSGD(1, start_step=0), shard_optimizer=True, device="cpu")
    model = mlp(8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    run.register(box=(box := Box()))
    return run, box, *run.prepare(model, optimizer, scheduler, DataLoader(samples(), 12, shuffle=True))


@on(1, 2)
def test_stored_version_1_checkpoint_continues():
    """Written by two workers after three updates; the other file has the weights at the epoch's end."""
    run, box, model, optimizer, scheduler, loader = version_1_run()
    run.load(ROOT / "tests/data/version-1")
    assert (run.step, box.content) == (3, "kept")
    for batch in loader:
        run.backward(mse(model, batch))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_close(snapshot(model), safetensors.torch.load_file(ROOT / "tests/data/version-1-end.safetensors"))


# float16's kernels round differently on different processors.
@pytest.mark.parametrize(
    ("name", "workers", "tolerance"),
    [
        ("accelerator", 2, 1e-9),
        ("dropout", 2, 1e-9),
        ("stream", 2, 1e-9),
        pytest.param("stream", 3, 1e-9, marks=pytest.mark.slow),
        ("fp16", 2, 3e-3),
    ],
)
def test_stored_version_1_runs_end_at_their_weights(name, workers, tolerance):
    folder = ROOT / f"tests/data/version-1-{name}"
    expected = stored_runs.end_of(folder)
    for weights in call(workers, lambda: snapshot(getattr(stored_runs, name)(folder))):
        assert_close(weights, expected, tolerance)
