"""Format 2: each worker saves its own parts, and any layout continues from them."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import threading
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._util import shards
from abreast.checkpoint.format import decode
from tests.oracles import stored_runs
from tests.oracles.plain import ROOT, Plain, assert_close, mlp, mse, rank, shuffled
from tests.support.pool import call, on
from tests.support.saving import cases

LAYOUTS = {
    "alone": (1, {}),
    "sharded": (3, {"shard_parameters": True}),
    "replicated": (4, {"shard_parameters": 2}),
    "tensor": (4, {"shard_parameters": True, "tensor_parallel": 2}),
    "tensor only": (4, {"tensor_parallel": 2}),
    "optimizer": (3, {"shard_optimizer": True}),
}


def layouts(*names):
    """Those of 4 workers are slow to start."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (LAYOUTS[name][0] == 4)) for name in names]


class Net(nn.Module):
    """It has a tied weight, a number, a buffer, and a layer of which one of 3 workers holds nothing."""

    def __init__(self, width=7, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.back, self.last = nn.Linear(5, width), nn.Linear(5, width), nn.Linear(width, 2)
        self.back.weight = self.first.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 10), nn.Tanh(), nn.Linear(10, width)) for _ in range(2)
        )
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.randn(2))
        self.dropout = dropout
        self.tp_plan = {"blocks.*.0": "colwise", "blocks.*.2": "rowwise"}

    def forward(self, x):
        hidden = self.first(x) * self.back(x).tanh()
        for block in self.blocks:
            hidden = hidden + F.dropout(block(hidden), self.dropout)
        return self.last(hidden) * self.scale + self.shift


class Average:
    """Its `recent` is empty until the first update, and so cannot show how it is sharded."""

    def __init__(self, model):
        self.parameters = dict(model.named_parameters())
        self.weights = {name: like(p, torch.clone) for name, p in self.parameters.items()}
        self.recent = collections.deque(maxlen=2)

    def update(self):
        for name, parameter in self.parameters.items():
            shards.local(self.weights[name]).lerp_(shards.local(parameter).detach(), 0.25)
        self.recent.append({"last.weight": like(self.parameters["last.weight"], torch.clone)})

    def state_dict(self):
        return {"weights": self.weights, "recent": self.recent}

    def load_state_dict(self, state):
        vars(self).update(state)
        self.weights = {name: own.to(self.parameters[name].device) for name, own in self.weights.items()}


def like(tensor, function):
    return shards.like(tensor, function(shards.local(tensor).detach()))


def pieces(tensors):
    """This worker's part of each tensor, and where it lies."""
    return {name: (shards.own_box(t), shards.local(t).detach().cpu().clone()) for name, t in tensors.items()}


def assert_pieces_of(everyone, expected, tolerance=1e-9):
    for own in everyone:
        assert own.keys() == expected.keys()
        for name, (box, part) in own.items():
            assert_close({name: part}, {name: expected[name][box]}, tolerance)


def train(run, folder=None, stop=None, kind=torch.optim.AdamW, empty=False, dropout=0.0):
    """Two epochs, or until the update `stop`, whose gradients are saved before they are applied."""
    resumes = folder is not None and any(folder.iterdir())
    with abreast.empty_parameters() if empty else contextlib.nullcontext():
        model = Net(seed=int(resumes), dropout=dropout)
    model, optimizer, loader = run.prepare(model, kind(model.parameters(), 0.01), shuffled(25))
    average = Average(model)
    if folder:
        run.register(average=average)
    if resumes:
        run.load(folder)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
    for _ in range(getattr(loader, "epoch", 0), 2):
        for batch in loader:
            run.backward(mse(model, batch))
            if stop and run.step == stop:
                return run.save(folder)
            optimizer.step()
            optimizer.zero_grad()
            average.update()
    averages = {f"average {name}": tensor for name, tensor in average.weights.items()}
    return pieces(model.state_dict() | averages | {"recent": average.recent[0]["last.weight"]})


def leg(layout, folder, **settings):
    workers, options = LAYOUTS[layout]

    def work():
        with abreast.Run(timeout=60, **options) as run:
            return train(run, folder, **settings)

    return call(workers, work)


def unbroken(**settings):
    return {name: whole for name, (_, whole) in call(1, lambda: train(Plain(), **settings))[0].items()}


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


QUICK_MOVES = [("alone", "sharded"), ("sharded", "optimizer"), ("optimizer", "alone")]


@pytest.mark.sampled
@cases(
    "saver, resumer", QUICK_MOVES, [m for m in itertools.product(LAYOUTS, repeat=2) if m not in QUICK_MOVES]
)
def test_saved_on_one_layout_and_resumed_on_another(tmp_path, saver, resumer):
    path = leg(saver, tmp_path, stop=1)[0]
    assert (path / "model.safetensors").exists() == (saver in ("alone", "optimizer"))
    assert_pieces_of(leg(resumer, tmp_path, empty=resumer != "optimizer"), unbroken())


@pytest.mark.parametrize("layout", layouts("sharded", "tensor"))
def test_same_layout_gives_the_same_bits_with_dropout(tmp_path, layout):
    leg(layout, tmp_path, stop=1, dropout=0.3)
    for resumed, whole in zip(
        leg(layout, tmp_path, dropout=0.3), leg(layout, None, dropout=0.3), strict=True
    ):
        assert_close([part for _, part in resumed.values()], [part for _, part in whole.values()], 0)


def test_state_that_is_not_shaped_as_its_parameter(tmp_path):
    settings = {"kind": torch.optim.Adafactor}
    leg("sharded", tmp_path, stop=1, **settings)
    leg("optimizer", tmp_path, stop=3, **settings)
    assert_pieces_of(leg("sharded", tmp_path, **settings), unbroken(**settings))


@pytest.mark.parametrize("layout", layouts("sharded", "replicated", "tensor"))
def test_every_element_is_written_once(tmp_path, layout):
    writers = {"sharded": 3, "replicated": 2, "tensor": 4}[layout]
    path = leg(layout, tmp_path, stop=1)[0]
    files = [safetensors.torch.load_file(file) for file in path.glob("part-*")]
    written = sum(part.numel() for file in files for name, part in file.items() if name.startswith("models/"))
    assert (len(files), written) == (writers, sum(p.numel() for p in Net().parameters() if p.ndim))


def prepared(width=7, **options):
    run, model = abreast.Run(timeout=60, **{"shard_parameters": True} | options), Net(width)
    return run, *run.prepare(model, torch.optim.Adam(model.parameters()), shuffled())


def update(run, model, optimizer, loader):
    run.backward(mse(model, next(iter(loader))))
    optimizer.step()
    optimizer.zero_grad()


@on(3)
@cases("damage", quick=["altered"], slow=["truncated", "deleted"])
def test_damaged_part_is_named_and_the_one_before_loads(tmp_path, damage):
    run, *objects = prepared()
    with run:
        for _ in range(2):
            update(run, *objects)
            file = run.save(tmp_path) / "part-00002.safetensors"
        if rank() == 0:
            content = file.read_bytes()
            file.unlink()
            if damage != "deleted":
                file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "altered" else b""))
        with pytest.warns(UserWarning, match="step-2/part-00002"):
            assert run.load(tmp_path) and run.step == 1


def test_parts_that_leave_a_gap_are_refused(tmp_path):
    path = leg("sharded", tmp_path, stop=1)[0]
    manifest = manifest_of(path)
    del manifest["sharded"]["models/0/first.weight"]["parts"][1], manifest["crc32"]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(abreast.AbreastError, match=r"first\.weight do not cover it"):
        abreast.Run().load(tmp_path)


@pytest.mark.parametrize(
    ("boxes", "covered"),
    [
        ([([0, 0], [2, 3]), ([2, 0], [4, 3])], True),
        ([([0, 0], [2, 3]), ([0, 0], [2, 3])], False),
        ([([0, 0], [3, 3]), ([2, 0], [3, 3])], False),
        ([([0, 0], [2, 3]), ([2, 0], [5, 3])], False),
        ([([0, 0], [2, 1]), ([2, 1], [4, 3])], False),
        ([([0], [4])], False),
        ([], False),
    ],
)
def test_coverage(boxes, covered):
    assert decode.is_covered({"shape": [4, 3], "parts": [["file", 0, *box] for box in boxes]}) is covered


@on(3)
def test_full_disk_on_any_worker_is_an_error_on_all_and_loses_nothing(tmp_path):
    run, *objects = prepared()
    with run:
        update(run, *objects)
        path, limits = run.save(tmp_path, keep=1), resource.getrlimit(resource.RLIMIT_FSIZE)
        own_part = (path / "part-00000.safetensors").stat().st_size
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        update(run, *objects)
        for worker, room in [(2, 100), (0, 100), (0, own_part)]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if rank() == worker else limits)
            try:
                with pytest.raises(OSError, match="earlier ones are untouched"):
                    run.save(tmp_path, keep=1)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert rank() or list(tmp_path.iterdir()) == [path]
        assert run.load(tmp_path) and run.step == 1
        update(run, *objects)
        assert [run.save(tmp_path, keep=1)] == list(tmp_path.iterdir())


@on(3)
def test_another_model_is_refused_before_anything_changes(tmp_path):
    with prepared()[0] as run:
        run.save(tmp_path)
    run, model, *_ = prepared(width=8)
    with run, pytest.raises(abreast.AbreastError, match=r"\(7, 5\) in it, and of shape \(8, 5\) here"):
        run.load(tmp_path)
    assert_pieces_of([pieces(model.state_dict())], Net(8).state_dict(), 0)


@on(3)
def test_weights_without_values_are_not_saved(tmp_path):
    with abreast.Run(shard_parameters=True) as run:
        with abreast.empty_parameters():
            model = Net()
        run.prepare(model)
        with pytest.raises(abreast.AbreastError, match="no values yet"):
            run.save(tmp_path)


@on(3)
def test_registered_tensor_whose_sharding_cannot_be_told_is_an_error(tmp_path):
    from torch.distributed.tensor import DTensor

    run, model, *_ = prepared()
    with run:
        average = Average(model)
        weight, part = model.first.weight, torch.ones(2, 13, device=run.device)
        average.recent.append(DTensor.from_local(part, weight.device_mesh, weight.placements))
        run.register(average=average)
        run.save(tmp_path)
        run.load(tmp_path)
        average.recent.clear()
        with pytest.raises(abreast.AbreastError, match="average/recent/0 was sharded"):
            run.load(tmp_path)


def test_stored_version_1_checkpoint_continues_sharded():
    def work():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(stored_runs.Shuffling(), 12)
        run = abreast.Run(device="cpu", seed=5, shard_parameters=True)
        stored_runs.fit(run, model, optimizer, loader, ROOT / "tests/data/version-1-stream", None)
        return pieces(model.state_dict())

    expected = safetensors.torch.load_file(ROOT / "tests/data/version-1-stream-end.safetensors")
    assert_pieces_of(call(3, work), expected)


@pytest.mark.parametrize("layout", ["alone", "sharded"])
def test_stored_version_2_checkpoint_continues(layout):
    """The layout "tensor" wrote it with `stop=1`. It must never be written again."""
    expected = safetensors.torch.load_file(ROOT / "tests/data/version-2-end.safetensors")
    assert_pieces_of(leg(layout, ROOT / "tests/data/version-2"), expected)


def added_memory(action):
    """The most bytes that were resident during `action`, beyond those before it."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it needs Linux")
def test_no_worker_holds_more_than_its_share_and_one_tensor(tmp_path):
    def work(shard, actions):
        with abreast.Run(shard_parameters=shard, device="cpu") as run:
            model = nn.Sequential(*(nn.Linear(2200, 2200, bias=False) for _ in range(9)))
            run.prepare(model, torch.optim.Adagrad(model.parameters()))
            steps = {
                "save": lambda: run.save(tmp_path / str(shard)),
                "load 1": lambda: run.load(tmp_path / "False"),
                "load 2": lambda: run.load(tmp_path / "True"),
                "export": lambda: run.export(model, tmp_path / "export"),
                "load_weights": lambda: run.load_weights(model, tmp_path / "export"),
            }
            return {name: added_memory(steps[name]) / (2200 * 2200 * 8) for name in actions}

    call(1, work, False, ["save"])
    for tensors in call(3, work, True, ["save", "load 1", "load 2", "export", "load_weights"]):
        assert tensors.pop("export") < 2  # the tensor, and the shared memory through which its parts came
        assert max(tensors.values()) < 1, tensors


def counting(**options):
    """After k updates, every weight is k, and so is every sum of squares: a mixture would show."""
    run = abreast.Run(device="cpu", **options)
    model = nn.Sequential(*(nn.Embedding(251, 200) for _ in range(4)))
    for layer in model[1:]:
        layer.forward = lambda total, layer=layer: total + layer.weight.sum()
    model[0].forward = lambda _: model[0].weight.sum()
    return run, *run.prepare(model, torch.optim.Adagrad(model.parameters()))


def save_until_killed(folder, victim, seconds, wait):
    run, model, optimizer = counting(shard_parameters=True)
    run.load(folder / "checkpoints", missing_ok=True)
    killer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    while True:
        run.backward(model(torch.zeros(())), weight=1)
        optimizer.step()
        optimizer.zero_grad()
        for parameter in model.parameters():
            shards.local(parameter).detach().fill_(run.step)
        run.save(folder / "checkpoints", keep=1, wait=wait)
        whole = run.step if wait else run.step - 1
        (folder / f"saved-{whole}").touch()
        if rank() == victim and whole and killer.ident is None:
            killer.start()


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.filterwarnings("error:skipping")
@pytest.mark.parametrize("wait", [True, False])
def test_100_kills_while_saving_lose_nothing(tmp_path, wait):
    dice, interrupted = random.Random(0), 0
    for _ in range(100):
        with pytest.raises(pytest.fail.Exception, match=r"ended with code -9|WorkerError"):
            call(2, save_until_killed, tmp_path, dice.randrange(2), dice.uniform(0, 0.1), wait)
        interrupted += len(list((tmp_path / "checkpoints").iterdir())) > 1
        run, model, optimizer = counting()
        with run:
            assert run.load(tmp_path / "checkpoints")
        assert run.step >= max(int(path.name.split("-")[1]) for path in tmp_path.glob("saved-*"))
        for parameter in model.parameters():
            assert (parameter == run.step).all() and (optimizer.state[parameter]["sum"] == run.step).all()
    print(f"{interrupted} kills left a save half done")
    assert interrupted
