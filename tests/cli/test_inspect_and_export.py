"""`abreast inspect` and `abreast export`, against the saved models themselves and safetensors' own reader."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import abreast
import abreast.cli
from abreast import compat
from abreast.weights import export_checkpoint
from tests.checkpoint.test_sharded import LAYOUTS, Net
from tests.oracles.plain import ROOT, cli, mlp, mse, shuffled
from tests.support.pool import call

DATA = ROOT / "tests/data"
OURS = {"inspect": [], "export": ["out"]}


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command in this process and in `tmp_path`, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["abreast", *map(str, arguments)])
        capsys.readouterr()
        try:
            code = abreast.cli.main()
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def content(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def rows(output):
    return dict(re.findall(r"^  (\S+(?: \d+| by)?) +(.*)", output, re.MULTILINE))


def assert_same(file, expected):
    torch.testing.assert_close(load_file(file), dict(expected), atol=0, rtol=0)


def flip_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def rewrite(checkpoint, change_state=None, **manifest_keys):
    """Change a checkpoint as docs/formats.md describes it, and keep its checksums right."""
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | manifest_keys
    if change_state:
        state = json.loads((checkpoint / "state.json").read_text())
        change_state(state)
        (checkpoint / "state.json").write_bytes(text := json.dumps(state).encode())
        manifest["files"]["state.json"] = {"bytes": len(text), "crc32": zlib.crc32(text)}
    del manifest["crc32"]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def save(folder, *models, **options):
    with abreast.Run(device="cpu") as run:
        for model in models:
            run.prepare(model)
        return run.save(folder, keep=None, **options)


class Odd(nn.Module):
    """It has every kind of entry that a `state_dict` may hold."""

    UNFIT = ("_extra_state", "double_complex", "sparse")

    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.cube = nn.Parameter(torch.randn(5, 3, 7, dtype=torch.bfloat16))
        buffers = {
            "flags": torch.tensor([True, False, True]),
            "count": torch.tensor(7),
            "empty": torch.zeros(3, 0, dtype=torch.float16),
            "complex": torch.randn(2, 3, dtype=torch.complex64),
            "complex_number": torch.tensor(1 + 2j, dtype=torch.complex64),
            "double_complex": torch.randn(2, dtype=torch.complex128),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.register_state_dict_post_hook(
            lambda _, state, *__: state.update(sparse=torch.eye(2).to_sparse())
        )

    def get_extra_state(self):
        return {"note": "kept"}


@pytest.fixture(scope="module", params=["alone", "sharded", pytest.param("tensor", marks=pytest.mark.slow)])
def trained(request, tmp_path_factory):
    """The layout, a folder with two checkpoints, and what the newer one's two models held."""
    layout, folder = request.param, tmp_path_factory.mktemp("checkpoints")

    def work():
        model, odd = Net(), Odd()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        with abreast.Run(**LAYOUTS[layout][1]) as run:
            *_, loader = run.prepare(model, optimizer, scheduler, shuffled())
            run.register(average=mlp())
            run.prepare(odd if layout != "tensor" else Net(seed=1))
            for _ in range(2):
                for batch in loader:
                    run.backward(mse(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                    if run.step in (5, 7):
                        run.save(folder)
                    if run.step == 7:
                        with run.gathered(model):
                            state = {key: value.cpu().clone() for key, value in model.state_dict().items()}
        second = (Odd() if layout != "tensor" else Net(seed=1)).state_dict()
        return [state, {key: value for key, value in second.items() if key not in Odd.UNFIT}]

    return layout, folder, call(LAYOUTS[layout][0], work)[0]


@pytest.mark.sampled
def test_inspect_describes_each_checkpoint_and_changes_nothing(command, trained):
    layout, folder, (state, _) = trained
    before = content(folder)
    code, output, errors = command("inspect", folder)
    assert (code, errors) == (0, "") and content(folder) == before
    newer, older = output.split("\n\n")
    path, num_workers = folder / "checkpoint-000002-step-7", LAYOUTS[layout][0]
    assert newer.startswith(f"{path}: whole\n") and rows(older)["step"] == "5"
    assert command("inspect", path)[1].strip() == newer
    num_bytes = sum(file.stat().st_size for file in path.iterdir() if file.name != "manifest.json")
    expected = {
        "step": "7",
        "size": f"{num_bytes / 1000:.1f} kB",
        "written by": f"Run, on {num_workers} worker" + "s" * (num_workers > 1),
        "model 0": f"{len(state)} tensors with {sum(map(torch.numel, state.values()))} values",
        "optimizer 0": "AdamW, for 14 parameters in 1 group",
        "scheduler 0": "StepLR",
        "loader 0": "epoch 1, after 2 batches",
        "registered": "average",
    }
    assert {label: rows(newer)[label] for label in expected} == expected
    sharded = rf"weights \(\d+ tensors\), optimizer state \(26 tensors\).*, in {num_workers} part files"
    assert re.fullmatch("nothing" if layout == "alone" else sharded, rows(newer)["sharded"])


@pytest.mark.parametrize("block_bytes", [8, 30, 100, 1 << 22])
def test_export_gives_every_model_whole(command, trained, block_bytes):
    layout, folder, (first, second) = trained
    with mock.patch.object(export_checkpoint, "_BLOCK_BYTES", block_bytes):
        code, output, errors = command("export", folder, "new/out")
    assert code == 0 and "step-7" in output
    assert sorted(os.listdir("new/out")) == ["model.safetensors", "model_1.safetensors"]
    assert_same("new/out/model.safetensors", first)
    assert_same("new/out/model_1.safetensors", second)
    named = re.findall(r"warning: (\S+) of model 1 is left out", errors)
    assert sorted(named) == list(Odd.UNFIT if layout != "tensor" else [])


def test_export_to_one_file_takes_the_first_model(command, trained):
    _, folder, (first, _) = trained
    code, _, errors = command("export", folder / "checkpoint-000002-step-7", "mine.safetensors")
    assert code == 0 and os.listdir() == ["mine.safetensors"]
    assert "only the first of 2 models" in errors and errors.count("\n") == 1
    assert_same("mine.safetensors", first)


@pytest.mark.parametrize("sample", sorted(path.name for path in DATA.glob("version-1*") if path.is_dir()))
def test_stored_version_1_checkpoints(command, sample):
    code, output, _ = command("inspect", DATA / sample)
    assert code == 0 and rows(output)["format"] == "version 1"
    assert rows(output)["model 0"] == "6 tensors with 138 values"
    assert command("export", DATA / sample, "out")[::2] == (0, "")
    (weights,) = (DATA / sample).glob("checkpoint-*/model.safetensors")
    assert_same("out/model.safetensors", load_file(weights))


def test_stored_version_2_checkpoint(command):
    """The oracle puts the parts together from what safetensors reads of them."""
    (path,) = (DATA / "version-2").iterdir()
    table = json.loads((path / "manifest.json").read_text())["sharded"]
    tensors = load_file(path / "state.safetensors")
    for name, entry in table.items():
        tensors[name] = torch.full(entry["shape"], torch.nan, dtype=torch.float64)
        for file, _, start, stop in entry["parts"]:
            tensors[name][tuple(map(slice, start, stop))] = load_file(path / file)[name]
    (model,) = json.loads((path / "state.json").read_text())["models"]
    assert command("export", path.parent, "out")[::2] == (0, "")
    assert_same("out/model.safetensors", {key: tensors[node["$tensor"]] for key, node in model.items()})
    assert rows(command("inspect", path)[1])["sharded"].endswith("in 4 part files")


def test_checkpoint_of_save_state(command, tmp_path):
    def work():
        accelerator, model = compat.Accelerator(cpu=True), mlp()
        accelerator.prepare(model, torch.optim.Adam(model.parameters()), shuffled())
        accelerator.save_state(tmp_path / "state")
        accelerator.wait_for_everyone()
        return model.state_dict()

    expected = call(3, work)[0]
    described = rows(command("inspect", "state")[1])
    assert described["optimizer 0"] == "for 6 parameters in 1 group" and described["loader 0"] == "epoch 0"
    assert command("export", "state", "out")[::2] == (0, "")
    assert_same("out/model.safetensors", expected)
    assert command("inspect", "state/process-1")[0] == 0
    code, _, errors = command("export", "state/process-1", "out")
    assert code == 2 and "holds no model" in errors


def test_damaged_checkpoints_are_named_and_skipped(command, tmp_path):
    paths = [save("all", mlp(seed=seed)) for seed in range(4)]
    flip_last_byte(paths[3] / "state.safetensors")
    (paths[3] / "state.json").unlink()
    (paths[2] / "manifest.json").write_text("{")
    code, output, _ = command("inspect", "all")
    assert code == 1
    assert re.findall(r"^\S+: (\w+)", output, re.MULTILINE) == ["damaged", "damaged", "whole", "whole"]
    at_fault = [paths[3] / "state.json", paths[3] / "state.safetensors", paths[2] / "manifest.json"]
    assert sorted(re.findall(r"fault +(\S+)", output)) == sorted(map(str, at_fault))
    code, _, errors = command("export", "all", "out")
    assert code == 0 and errors.count("skipping a damaged checkpoint") == 2
    assert_same("out/model.safetensors", mlp(seed=1).state_dict())
    code, _, errors = command("export", paths[3], "other")
    assert code == 2 and "is whole" in errors and not Path("other").exists()


def test_newer_format_is_not_passed_over(command):
    save("all", mlp())
    rewrite(save("all", mlp()), version=99)
    code, output, _ = command("inspect", "all")
    assert code == 1 and re.search(r": unreadable\n.*upgrade\n\n.*: whole", output)
    code, _, errors = command("export", "all", "out")
    assert code == 2 and "upgrade" in errors


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(
    ("folder", "message"), [("empty", "no checkpoint in"), ("file", "is a file"), ("gone\n", "no folder")]
)
def test_no_checkpoint_is_an_error_of_one_line(command, name, folder, message):
    Path("empty").mkdir()
    Path("file").touch()
    code, output, errors = command(name, folder, *OURS[name])
    assert (code, output, errors.count("\n")) == (2, "", 1) and message in errors
    assert sorted(os.listdir()) == ["empty", "file"]


def test_control_characters_in_names_are_escaped(command):
    name = "naïve\x1b[2J\r\n\x9b\u202e"
    model = mlp()
    model.register_buffer(name, torch.ones(1, dtype=torch.complex128))
    with abreast.Run(device="cpu") as run:
        run.prepare(model)
        run.register(**{name: mlp()})
        rewrite(run.save(name), owner=name)
    for arguments, times in ((["inspect", name], 3), (["export", name, name + "out"], 3)):
        code, *texts = command(*arguments)
        assert code == 0 and "".join(texts).replace("\n", "").isprintable()
        assert "".join(texts).count(r"naïve\x1b[2J\r\n\x9b\u202e") == times


def test_frozen_parameters_that_were_left_out_are_counted(command):
    model = mlp()
    model[0].requires_grad_(False)
    save("all", model, frozen=False)
    described = rows(command("inspect", "all")[1])["model 0"]
    assert described == "4 tensors with 90 values; left out: 2 frozen parameters with 48 values"
    code, _, errors = command("export", "all", "out")
    assert code == 0 and "left out 2 frozen parameters with 48 values" in errors
    assert_same("out/model.safetensors", {k: v for k, v in model.state_dict().items() if k[0] != "0"})


def test_export_does_not_write_into_a_checkpoint(command, tmp_path):
    path = save("all", mlp())
    shutil.copytree(path, "best")
    Path("link").symlink_to(path)
    shutil.copytree(DATA / "version-1-accelerator", "state", symlinks=True)
    before = content(tmp_path)
    for out in (path, path / "a/b", path / "state.safetensors", "best", "link", "state"):
        code, _, errors = command("export", "all", out)
        assert code == 2 and "leads into the checkpoint" in errors, out
    assert content(tmp_path) == before


def test_failed_export_leaves_what_was_there(command):
    save("older", mlp(), mlp(), mlp())
    save("newer", mlp(seed=1), mlp(width=100))
    command("export", "older", "out")
    before, limits = content(Path("out")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # the first model fits
    try:
        with mock.patch.object(sys, "stderr", mock.Mock(encoding="utf-8")) as stderr:
            assert command("export", "newer", "out")[0] == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write an export in out" in stderr.write.call_args.args[0]
    assert content(Path("out")) == before
    assert "model_2.safetensors is not of this export" in command("export", "newer", "out")[2]
    assert_same("out/model.safetensors", mlp(seed=1).state_dict())


@pytest.mark.slow
def test_commands_run_alone_under_a_launcher_s_variables(tmp_path):
    """A process group would wait for the other workers."""
    env = {"RANK": "1", "WORLD_SIZE": "3", "PYTHONIOENCODING": "ascii"}
    path = shutil.copytree(DATA / "version-2", tmp_path / "naïve")
    for name, others in OURS.items():
        result = cli(name, path, *others, env=env, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "") and r"na\xefve" in result.stdout
    assert "first.weight" in load_file(tmp_path / "out/model.safetensors")


MEASURE = """
import re, sys
from abreast.cli import export

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = resident("VmRSS")
export.main(sys.argv[1:])
print(resident("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it needs Linux")
@pytest.mark.parametrize("layout", ["alone", "sharded"])
def test_export_holds_far_less_than_the_largest_tensor(tmp_path, layout):
    def build():
        torch.manual_seed(0)
        return nn.ParameterList([torch.randn(5003, 4001), torch.randn(1, 20_000_003)])  # 160 MB each

    def work():
        with abreast.Run(device="cpu", **LAYOUTS[layout][1]) as run:
            run.prepare(build())
            run.save(tmp_path / "all")

    call(LAYOUTS[layout][0], work)
    arguments = [sys.executable, "-c", MEASURE, tmp_path / "all", tmp_path / "out"]
    assert int(subprocess.check_output(arguments).split()[-1]) < 60e6
    call(1, lambda: assert_same(tmp_path / "out/model.safetensors", build().state_dict()))
