"""A kill or a full disk at any file operation of a save, a pruning or an export leaves the old or the new."""

import builtins
import contextlib
import errno
import io
import itertools
import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import get_last_checkpoint

import abreast
from abreast import compat
from abreast.cli import export as export_command
from tests.oracles.plain import mlp
from tests.oracles.trainers import bert, build, in_one_process

NEED_SPACE = ("mkdir", "rename", "replace", "link", "symlink", "fsync", "open")
OPERATIONS = (*NEED_SPACE, "unlink", "rmdir")


@contextlib.contextmanager
def before_each_operation(action):
    """Calls `action(name)` before each operation that changes a file or a folder, other than its own."""
    busy = []

    def spy(name, real):
        def spying(*arguments, **options):
            mode = options.get("mode", arguments[1] if len(arguments) > 1 else "r")
            is_idle = (name == "open" and mode in ("r", "rb")) or (
                name == "mkdir" and os.path.isdir(arguments[0])
            )
            if not (busy or is_idle):
                busy.append(name)
                try:
                    action(name)
                finally:
                    busy.clear()
            return real(*arguments, **options)

        return spying

    with contextlib.ExitStack() as stack:
        for name in OPERATIONS:
            for module in (builtins, io) if name == "open" else (os,):
                stack.enter_context(mock.patch.object(module, name, spy(name, getattr(module, name))))
        yield


def filled(value, model=None):
    model = mlp(4) if model is None else model
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def version_of(*states):
    """The one value that all these weights have."""
    (value,) = {
        number for state in states for tensor in state.values() for number in tensor.unique().tolist()
    }
    return value


class RunSaves:
    wait = True

    def write(self, folder, version):
        with abreast.Run() as run:
            model = run.prepare(mlp(4))
            run.load(folder, missing_ok=True)
            filled(version, model)
            run.save(folder, keep=1, wait=self.wait)

    def read(self, folder):
        with abreast.Run() as run:
            model = run.prepare(mlp(4))
            return version_of(model.state_dict()) if run.load(folder, missing_ok=True) else None


class BackgroundSaves(RunSaves):
    wait = False


class Exports:
    """The configuration changes together with the weights."""

    def write(self, folder, version):
        config = transformers.GPT2Config(n_embd=2 * version, n_layer=1, n_head=1, vocab_size=3, n_positions=2)
        config.bos_token_id = config.eos_token_id = 0
        with abreast.Run() as run:
            run.export(run.prepare(filled(version, transformers.GPT2Model(config))), folder)

    def read(self, folder):
        if not folder.exists():
            return None
        version = version_of(load_file(folder / "model.safetensors"))
        assert json.loads((folder / "config.json").read_text())["n_embd"] == 2 * version
        return version


class CommandExports:
    def __init__(self, sources):
        self.sources = sources
        for version in (1, 2, 3):
            with abreast.Run() as run:
                run.prepare(filled(version), filled(version))
                run.save(sources / str(version))

    def write(self, folder, version):
        errors = io.StringIO()
        try:
            with contextlib.redirect_stderr(errors):
                export_command.main([str(self.sources / str(version)), str(folder)])
        except SystemExit:
            raise abreast.AbreastError(errors.getvalue()) from None

    def read(self, folder):
        names = ("model.safetensors", "model_1.safetensors")
        return version_of(*(load_file(folder / name) for name in names)) if folder.exists() else None


class ModelFiles:
    """One file gives way to shards and an index, and those to one file."""

    def write(self, folder, version):
        compat.Accelerator().save_model(filled(version), folder, 150 if version == 2 else "1GB")

    def read(self, folder):
        if not folder.exists():
            return None
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        assert single.is_file() != index.is_file()
        names = json.loads(index.read_text())["weight_map"].values() if index.is_file() else [single]
        return version_of(*(load_file(folder / name) for name in names))


class Objects:
    def write(self, folder, version):
        compat.Accelerator().save(filled(version).state_dict(), folder / "weights.pt")

    def read(self, folder):
        return version_of(torch.load(folder / "weights.pt")) if (folder / "weights.pt").exists() else None


class States:
    def job(self, folder, version, **options):
        accelerator = compat.Accelerator(**options)
        models = [filled(version), filled(version)]
        accelerator.prepare(*models)

        def save_hook(models, weights, folder):
            os.mkdir(f"{folder}/second")
            save_file(weights.pop(), f"{folder}/second/own.safetensors")

        def load_hook(models, folder):
            models.pop().load_state_dict(load_file(f"{folder}/second/own.safetensors"))

        accelerator.register_save_state_pre_hook(save_hook)
        accelerator.register_load_state_pre_hook(load_hook)
        return accelerator, models

    def write(self, folder, version):
        self.job(folder, version)[0].save_state(folder)

    def read(self, folder):
        if not folder.exists():
            return None
        version_of(load_file(folder / "model.safetensors"), load_file(folder / "second/own.safetensors"))
        accelerator, models = self.job(folder, 0)
        accelerator.load_state(folder)
        return version_of(*(model.state_dict() for model in models), load_file(folder / "model.safetensors"))


class NumberedStates(States):
    def job(self, folder, version):
        project = compat.utils.ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=True, total_limit=1, iteration=version
        )
        return super().job(folder, version, project_config=project)

    def write(self, folder, version):
        self.job(folder, version)[0].save_state()

    def read(self, folder):
        visible = [States().read(state) for state in folder.glob("checkpoints/checkpoint_*")]
        if not visible:
            return None
        accelerator, models = self.job(folder, 0)
        accelerator.load_state()
        assert version_of(*(model.state_dict() for model in models)) == max(visible)
        return max(visible)


KINDS = [RunSaves, BackgroundSaves, Exports, CommandExports, ModelFiles, Objects, States, NumberedStates]


def on_every_kind(*quick):
    """Run a test on each kind, in a new folder and over an old version. All but the `quick` are slow."""
    pairs = itertools.product(KINDS, [None, 1])
    params = [pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in quick)) for pair in pairs]
    return pytest.mark.parametrize(("kind", "old"), params, indirect=["kind"])


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*damaged")
        yield CommandExports(tmp_path / "sources") if request.param is CommandExports else request.param()


def assert_next_write_tidies_up(kind, folder):
    kind.write(folder, 3)
    assert kind.read(folder) == 3
    assert not [path for path in folder.parent.rglob("*") if path.name[0] == "." or path.is_symlink()]


def in_order(values):
    return [value for value, _ in itertools.groupby(values)]


@pytest.mark.sampled
@on_every_kind((RunSaves, 1), (Exports, None), (ModelFiles, 1), (Objects, 1), (States, 1))
def test_kill_at_any_operation(tmp_path, kind, old):
    """The folder is copied as it stands before each operation, which is what a kill would leave."""
    (live := tmp_path / "live").mkdir()
    if old:
        kind.write(live / "out", old)
    copies = []

    def copy(name):
        copies.append(shutil.copytree(live, tmp_path / str(len(copies)), symlinks=True))

    with before_each_operation(copy):
        kind.write(live / "out", 2)
    found = []
    for parent in (*copies, live):
        twin = shutil.copytree(parent, tmp_path / f"unread-{parent.name}", symlinks=True)
        found.append(kind.read(parent / "out"))
        assert_next_write_tidies_up(kind, twin / "out")
    assert in_order(found) == [old, 2] and len(found) > 5


@pytest.mark.sampled
@on_every_kind((BackgroundSaves, 1), (CommandExports, 1), (Objects, 1))
def test_full_disk_from_any_operation_on(tmp_path, kind, old):
    for room in itertools.count():
        (folder := tmp_path / str(room) / "out").parent.mkdir()
        if old:
            kind.write(folder, old)
        used = itertools.count()

        def refuse(name, room=room, used=used):
            if name in NEED_SPACE and next(used) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with warnings.catch_warnings(action="ignore"), before_each_operation(refuse):
                kind.write(folder, 2)
        except abreast.AbreastError as error:
            assert "the disk is full" in str(error)
            assert kind.read(folder) in (old, 2)
        else:
            assert kind.read(folder) == 2
        assert_next_write_tidies_up(kind, folder)
        if next(used) <= room:
            break
    assert room > 3


def test_path_with_two_dots_after_a_link(tmp_path, kind):
    (tmp_path / "scratch/code").mkdir(parents=True)
    (tmp_path / "link").symlink_to("scratch/code")
    for version in (1, 2):
        kind.write(tmp_path / "link/../out", version)
        assert kind.read(tmp_path / "scratch/out") == version and not (tmp_path / "out").exists()


def copy_before(operation, number, source, target):
    """Copies a folder as a kill before that operation would leave it, after so many of its kind."""
    count = itertools.count()

    def copy(name):
        if name == operation and next(count) == number:
            shutil.copytree(source, target, symlinks=True)

    return before_each_operation(copy)


def test_killed_commit_is_not_finished_over_a_file_that_was_written_since(tmp_path):
    kind = CommandExports(tmp_path / "sources")
    kind.write(tmp_path / "live", 1)
    with copy_before("replace", 1, tmp_path / "live", folder := tmp_path / "killed"):
        kind.write(tmp_path / "live", 2)
    (journal,) = folder.glob("*/abreast-journal.json")
    save_file(filled(7).state_dict(), mine := folder / "model.safetensors")
    os.utime(mine, (journal.stat().st_mtime + 1,) * 2)
    compat.Accelerator().save({}, folder / "notes.pt")
    assert version_of(load_file(mine)) == 7 and not journal.exists()


def test_draft_of_another_machine_is_removed_once_it_has_been_idle_for_long(tmp_path):
    with mock.patch("socket.gethostname", lambda: "another"):
        with copy_before("replace", 0, tmp_path / "live", folder := tmp_path / "killed"):
            States().write(tmp_path / "live/step-1", 1)
    States().write(folder / "step-2", 2)
    assert len(list(folder.glob(".*"))) == 1
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))
    States().write(folder / "step-3", 3)
    assert not list(folder.glob(".*"))


TRAINING = {
    "save_strategy": "steps",
    "eval_strategy": "steps",
    "save_steps": 1,
    "eval_steps": 1,
    "max_steps": 2,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
}


def readme_resume(folder, **settings):
    trainer = build(bert, folder, **TRAINING | settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*damaged")
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.exists() else None)
    trainer.save_model()
    trainer.run.close()
    return load_file(folder / "model.safetensors")


def listing_of(folder):
    return sorted((str(path.relative_to(folder)), path.is_symlink()) for path in folder.rglob("*"))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_last_best", [False, True])
@pytest.mark.parametrize("again", [False, True], ids=["new", "over an earlier run"])
def test_trainer_killed_at_any_operation_resumes(tmp_path, is_last_best, again):
    """Each copy goes back to the same path, since a checkpoint names the best one by that."""
    live, copies, settings = tmp_path / "output", [], {"greater_is_better": not is_last_best}

    def copy(name):
        if live.exists() and not (copies and listing_of(copies[-1]) == listing_of(live)):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies)), symlinks=True))

    def script():
        trainer = build(bert, live, **TRAINING | settings)
        if again:
            readme_resume(live, **settings)
        with before_each_operation(copy):
            trainer.train()
            trainer.save_model()
        trainer.run.close()
        expected = load_file(live / "model.safetensors")
        for folder in copies:
            shutil.rmtree(live)
            folder.rename(live)
            for checkpoint in live.glob("checkpoint-*"):
                assert {"trainer_state.json", "optimizer.pt", "model.safetensors"} <= set(
                    os.listdir(checkpoint)
                )
            torch.testing.assert_close(readme_resume(live, **settings), expected, rtol=0, atol=0)

    in_one_process(script)
    assert len(copies) > 20


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_trainer_on_a_disk_that_fills_at_any_operation_resumes(tmp_path):
    def script():
        expected = readme_resume(tmp_path / "unbroken")
        for room in itertools.count():
            folder, used = tmp_path / str(room), itertools.count()
            trainer = build(bert, folder, **TRAINING)

            def refuse(name, room=room, used=used):
                if name in NEED_SPACE and next(used) >= room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            try:
                with warnings.catch_warnings(action="ignore"), before_each_operation(refuse):
                    trainer.train()
            except (abreast.AbreastError, OSError) as error:
                assert "No space left on device" in str(error)
            trainer.run.close()
            torch.testing.assert_close(readme_resume(folder), expected, rtol=0, atol=0)
            assert not list(Path(folder).rglob(".*"))
            if next(used) <= room:
                return room

    assert in_one_process(script) > 20
