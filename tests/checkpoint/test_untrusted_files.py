"""Files from a stranger make us read, write and allocate nothing beyond their folder and their size."""

import collections
import contextlib
import copy
import json
import os
import random
import resource
import shutil
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import abreast
from abreast import compat
from abreast.cli import export, inspect
from abreast.errors import CheckpointError
from tests.oracles.plain import assert_close, mlp, rank, shuffled, snapshot
from tests.support.pool import call, on
from tests.support.saving import contents, on_worker_0, prepared, sign, update

HUGE = 10**15
LONG = {"$range": [0, HUGE, 1]}
ODD_VALUES = [
    *(None, True, -1, 0, 1.5, HUGE, 10**40, "", "../x", [], {}, [[]], [HUGE], [None, None]),
    *(LONG, {"$range": [0, 10**9, 1]}, [LONG], {"a": LONG}, {"$tuple": [LONG, LONG, LONG]}),
    *(
        {tag: LONG}
        for tag in ("$set", "$frozenset", "$tuple", "$dict", "$Counter", "$bytes", "$flat", "$array")
    ),
    *({"$deque": [LONG, None]}, {"$dict": [LONG]}, {"$tensor": "none"}, {"$weight": "0.bias"}, {"$what": 1}),
    {"$flat": [{"$weight": "0.bias"}, [10**5, 10**5], [0, 0]]},
    {"$sparse": [[[0]], [1.0], [HUGE]]},
]


@contextlib.contextmanager
def memory_cap(more=1 << 29):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def rewrite_state(checkpoint, change):
    state = json.loads((checkpoint / "state.json").read_text())
    change(state)
    (checkpoint / "state.json").write_bytes(text := json.dumps(state).encode())
    entry = {"bytes": len(text), "crc32": zlib.crc32(text)}
    sign(checkpoint, lambda manifest: manifest["files"].update({"state.json": entry}))


def places(node):
    """Each container with one of its keys. Long lists count like short ones."""
    keys = (
        list(node) if isinstance(node, dict) else range(min(len(node), 4)) if isinstance(node, list) else []
    )
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutate(document, dice):
    everywhere = list(places(document))
    (node, key), (other, other_key) = dice.choice(everywhere), dice.choice(everywhere)
    choice = dice.random()
    if choice < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(other[other_key] if choice < 0.35 else dice.choice(ODD_VALUES))


def whole_run(**options):
    run = abreast.Run(device="cpu", compression=abreast.PowerSGD(1, start_step=0), **options)
    model = mlp(7)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    notes = {"best": 1.0, "seen": {1}, "last": collections.deque([1], 3), "mean": torch.zeros(2)}
    run.register(notes=notes, dice=torch.Generator(), average=torch.optim.swa_utils.AveragedModel(model))
    model, optimizer, _, loader = run.prepare(model, optimizer, scheduler, shuffled(25))
    return run, model, optimizer, loader


def save_run(folder, options):
    run, *objects = whole_run(**options)
    with run:
        update(run, *objects)
        return run.save(folder)


def load_run(checkpoint):
    with whole_run()[0] as run:
        run.load(checkpoint)


def accelerator():
    config = compat.DataLoaderConfiguration(use_stateful_dataloader=True)
    own, model = compat.Accelerator(cpu=True, dataloader_config=config), mlp(7)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, _, loader = own.prepare(model, optimizer, scheduler, shuffled(25))
    own.register_save_state_pre_hook(lambda models, weights, folder: Path(folder, "own").touch())
    own.register_load_state_pre_hook(lambda models, folder: None)
    update(own, model, optimizer, loader)
    return own


def save_state(folder, options):
    accelerator().save_state(folder)
    return next(folder.glob("checkpoint-*"))


def load_state(checkpoint):
    accelerator().load_state(checkpoint)


def fuzz(checkpoint, load, seeds):
    """Counts the outcomes. Any other error than a `CheckpointError` is raised."""
    files, outcomes = contents(checkpoint), collections.Counter()
    for seed in seeds:
        dice = random.Random(seed)
        for name in ("manifest.json", "state.json"):
            (checkpoint / name).write_bytes(files[name])
        (sign if dice.random() < 0.3 else rewrite_state)(checkpoint, lambda own, dice=dice: mutate(own, dice))
        with memory_cap(), warnings.catch_warnings(action="ignore"):
            try:
                assert inspect.main([str(checkpoint)]) in (0, 1)
                with contextlib.suppress(SystemExit):  # which is how the command refuses
                    export.main([str(checkpoint), str(checkpoint.parent.parent / "export")])
                load(checkpoint)
                outcomes["loaded"] += 1
            except CheckpointError as error:
                assert "MemoryError" not in str(error) and "allocate" not in str(error), seed
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"with the seed {seed}")
                raise
    return outcomes


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 560), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(
    ("workers", "options", "save", "load"),
    [
        pytest.param(1, {}, save_run, load_run, marks=pytest.mark.slow),
        (3, {"shard_optimizer": True}, save_run, load_run),
        (1, {}, save_state, load_state),
    ],
    ids=["plain", "sharded", "accelerator"],
)
def test_mutated_checkpoint_loads_or_is_refused(tmp_path, workers, options, save, load, seeds):
    checkpoint = call(workers, save, tmp_path / "saved", options)[0]
    (outcomes,) = call(1, fuzz, checkpoint, load, seeds)
    assert outcomes["loaded"] > 3 and outcomes["refused"] > len(seeds) / 3


def first_part(manifest):
    return next(iter(manifest["sharded"].values()))["parts"][0]


def empty_residuals(manifest):
    for name, entry in manifest["sharded"].items():
        if "residuals" in name:
            entry.update(shape=[0, HUGE], parts=[])


def reuse_one_part(manifest):
    entry = max(manifest["sharded"].values(), key=lambda entry: entry["shape"])
    manifest["sharded"] |= {f"copy {number}": entry for number in range(1000)}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rewrite", "change", "message"),
    [
        (rewrite_state, lambda state: state.update(seed={"$set": LONG}), r"\$set is of the wrong type"),
        (rewrite_state, lambda state: state.update(used_gradients=LONG), "used_gradients is no list"),
        (rewrite_state, lambda state: state.update(seed=ODD_VALUES[-2]), "strides"),
        (rewrite_state, lambda state: state.pop("reducer"), "lacks the key 'reducer'"),
        (rewrite_state, lambda state: state["workers"][0].pop("random"), "lacks the key 'random'"),
        (
            rewrite_state,
            lambda state: state["registered"].update(many=[{"$weight": "0.weight"}] * 1000),
            "too many places",
        ),
        (sign, lambda manifest: first_part(manifest).__setitem__(1, 10**9), "does not lie inside"),
        (sign, lambda manifest: first_part(manifest).__setitem__(1, -8), "does not lie inside"),
        (sign, empty_residuals, "has no rows"),
        (sign, reuse_one_part, "does not lie inside"),
    ],
)
def test_malformed_checkpoint_is_named_and_is_not_whole(tmp_path, rewrite, change, message):
    checkpoint = call(2, save_run, tmp_path, {"shard_optimizer": True})[0]
    rewrite(checkpoint, change)

    def load():
        with memory_cap(), pytest.warns(UserWarning), pytest.raises(CheckpointError, match=message):
            load_run(tmp_path)
        assert inspect.main([str(tmp_path)]) == 1

    call(1, load)


def test_long_ranges_and_numpys_numbers_of_the_scripts_own_come_back(tmp_path):
    class Sampler(torch.utils.data.SequentialSampler):
        def state_dict(self):
            return {"indices": range(HUGE)}

        def load_state_dict(self, state):
            assert state == self.state_dict()

    with abreast.Run(seed=np.int64(3)) as run:
        run.register(notes=(notes := {"indices": range(HUGE), "none": torch.empty(0, 512, 50257)}))
        loader = run.prepare(torch.utils.data.DataLoader(range(8), 2, sampler=Sampler(range(8))))
        loader.set_epoch(np.int64(2))
        next(batches := iter(loader)), next(batches)
        run.save(tmp_path)
        notes.clear()
        assert run.load(tmp_path) and notes["indices"] == range(HUGE)
        assert notes["none"].shape == (0, 512, 50257)


@on(2)
@pytest.mark.parametrize("kind", ["link", "dangling link", "pipe"])
def test_lock_that_is_no_file_is_refused(tmp_path, kind):
    folder, outside = tmp_path / "run", tmp_path / "precious"

    def plant():
        folder.mkdir()
        if kind == "link":
            outside.write_text("precious")
        os.mkfifo(folder / ".abreast-lock") if kind == "pipe" else (folder / ".abreast-lock").symlink_to(
            outside
        )

    on_worker_0(plant)
    run, model, *_ = prepared()
    with run:
        for write in (run.save, lambda to: run.export(model, to)):
            with pytest.raises(CheckpointError, match=r"\.abreast-lock must be an ordinary file"):
                write(folder)
    assert outside.read_text() == "precious" if kind == "link" else not outside.exists()


@on(2)
@pytest.mark.parametrize("name", ["process-1", "second-0", "second-1"])
def test_folder_of_a_state_that_links_elsewhere_is_refused(tmp_path, name):
    own, state, outside = compat.Accelerator(cpu=True), tmp_path / "state", tmp_path / "outside"
    own.prepare(mlp())

    def hook(models, weights, folder):
        Path(folder, f"second-{rank()}").mkdir()
        Path(folder, f"second-{rank()}/file").write_text(str(random.random()))

    own.register_save_state_pre_hook(hook)
    own.register_load_state_pre_hook(lambda models, folder: None)
    own.save_state(state)
    on_worker_0(lambda: ((state / name).rename(outside), (state / name).symlink_to(outside)))
    before = {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")}
    refused = pytest.raises(CheckpointError, match=f"{name} is a link")
    if name != "second-1":  # a load reads only what the main process's hooks wrote
        with warnings.catch_warnings(action="ignore"), refused:
            own.load_state(state)
    with refused if name.endswith(str(rank())) else contextlib.nullcontext():
        own.save_state(state)
    assert on_worker_0(lambda: {p: p.is_file() and p.read_bytes() for p in outside.rglob("*")}) == before


@pytest.mark.parametrize("target", ["../precious", "link/precious", "no/such/folder"])
def test_journal_cannot_move_files_outside_its_folder(tmp_path, target):
    hidden = tmp_path / "run/.abreast-partial-0123456789abcdef"
    hidden.mkdir(parents=True)
    (hidden / "evil").write_text("evil")
    (hidden / "link").symlink_to(tmp_path)
    (tmp_path / "precious").write_text("precious")
    renames = [[f"{hidden.name}/link", "link"], [f"{hidden.name}/evil", target]]
    (hidden / "abreast-journal.json").write_text(json.dumps(renames))
    with (
        abreast.Run() as run,
        pytest.raises(CheckpointError, match=r"its own folder|is a link|cannot be finished"),
    ):
        run.save(tmp_path / "run")
    assert (tmp_path / "precious").read_text() == "precious"


@on(2)
@pytest.mark.parametrize("name", ["../outside", "ABSOLUTE", "link/outside", "pipe", "zero"])
def test_index_that_names_anything_but_its_own_files_is_refused(tmp_path, name):
    folder = tmp_path / "model"

    def plant():
        folder.mkdir()
        save_file(mlp(7, 1).state_dict(), tmp_path / "outside")
        (folder / "link").symlink_to(tmp_path)
        (folder / "zero").symlink_to("/dev/zero")
        os.mkfifo(folder / "pipe")
        files = dict.fromkeys(mlp().state_dict(), name.replace("ABSOLUTE", str(tmp_path / "outside")))
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    on_worker_0(plant)
    run, model, *_ = prepared()
    with run, pytest.raises(CheckpointError, match=r"its own folder|is a link|no ordinary file"):
        run.load_weights(model, folder)
    assert_close(snapshot(model), snapshot(mlp(7)), 0)


def test_checkpoint_whose_files_are_links_as_in_the_hubs_cache_loads(tmp_path):
    run, *objects = prepared()
    with run:
        update(run, *objects)
        path, saved = run.save(tmp_path / "snapshots"), snapshot(objects[0])
        update(run, *objects)
        blobs = shutil.copytree(path, tmp_path / "blobs")
        for file in path.iterdir():
            file.unlink()
            file.symlink_to(Path("../..", blobs.name, file.name))
        assert run.load(tmp_path / "snapshots") and run.step == 1
        assert_close(snapshot(objects[0]), saved, 0)
