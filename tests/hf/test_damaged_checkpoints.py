"""The Trainer resumes from an older checkpoint if the last is unusable, and says why a save has failed."""

import functools
import resource
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import get_last_checkpoint

import abreast
from tests.launcher.test_launch import ON_CPU
from tests.oracles.plain import ROOT, assert_close, command, rank
from tests.oracles.trainers import assert_continued, bert, build, in_one_process, outcome, train
from tests.support.pool import call, on

slow = pytest.mark.slow
SAVING = {
    "save_strategy": "steps",
    "save_steps": 1,
    "logging_steps": 1,
    "max_steps": 3,
    "eval_strategy": "no",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of a run with these options, and what the stock Trainer ends with."""
    expected = in_one_process(train, bert, tmp_path_factory.mktemp("stock"), ours=False, **SAVING)

    @functools.cache
    def run(**run_options):
        folder = tmp_path_factory.mktemp("saved")
        call(2, functools.partial(train, bert, folder, given={"run_options": run_options}, **SAVING))
        shutil.rmtree(folder / "checkpoint-3")
        return folder, expected

    return run


def zero_some(path):
    content = path.read_bytes()
    middle = len(content) * 3 // 4
    path.write_bytes(content[:middle] + bytes(512) + content[middle + 512 :])


def resume(folder, message):
    with pytest.warns(UserWarning, match=message):
        return train(bert, folder, get_last_checkpoint(folder), **SAVING)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "damage", "options"),
    [
        ("scheduler.pt", "missing", {}),
        ("optimizer.pt", "zeroed", {}),
        ("model.safetensors", "zeroed", {}),
        ("scheduler.pt", "missing, with no manifest", {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("optimizer.pt", "missing, with no manifest", {}),
                ("trainer_state.json", "missing", {}),
                ("abreast_state.json", "missing", {}),
                ("rng_state.pth", "zeroed", {}),
                ("abreast_manifest.json", "zeroed", {}),
                ("part-00001.safetensors", "zeroed", {"shard_optimizer": True}),
                ("model.safetensors", "zeroed", {"shard_parameters": True}),
            ]
        ),
    ],
)
def test_damaged_file_is_named_and_an_older_checkpoint_is_used(tmp_path, saved, name, damage, options):
    source, expected = saved(**options)
    last = shutil.copytree(source, tmp_path / "output") / "checkpoint-2"
    path = min(last.rglob(name), key=lambda path: len(path.parts))
    zero_some(path) if damage == "zeroed" else path.unlink()
    if "no manifest" in damage:
        (last / "abreast_manifest.json").unlink(missing_ok=True)
    assert_continued(call(3, resume, last.parent, f"checkpoint-2/.*{name}"), expected)


@slow
def test_index_in_a_checkpoint_may_name_only_its_own_files(tmp_path, saved):
    source, expected = saved()
    last = shutil.copytree(source, tmp_path / "output") / "checkpoint-2"
    (last / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside"}}')
    assert_continued(call(2, resume, last.parent, "its own folder"), expected)


class Editing(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if rank() == 0:
            save_file(load_file(checkpoint / "model.safetensors"), checkpoint / "own", {"by": "me"})
            (checkpoint / "own").replace(checkpoint / "model.safetensors")
            (checkpoint / "retrieval.index.json").write_text("[]")
            (checkpoint / "linked").symlink_to(ROOT)


@on(2)
def test_what_the_script_itself_does_to_a_checkpoint_is_no_damage(tmp_path):
    settings = SAVING | {"max_steps": 1, "save_total_limit": 1}
    trainer = build(bert, tmp_path, given={"callbacks": [Editing()]}, **settings)
    trainer.train()
    expected = outcome(trainer)[0]
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*damaged")
            assert_close(train(bert, tmp_path, True, **settings)[0], expected, 0)
        trainer.save_model(tmp_path / "checkpoint-1")
        trainer.run.barrier()
    trainer.run.close()


@slow
@on(2)
def test_output_folder_beyond_a_link(tmp_path):
    if rank() == 0:
        (tmp_path / "scratch/code").mkdir(parents=True)
        (tmp_path / "link").symlink_to("scratch/code")
    trainer = build(bert, tmp_path / "link/../output", **SAVING | {"max_steps": 1})
    trainer.train()
    trainer.save_model()
    trainer.run.close()
    assert len(list(tmp_path.glob("scratch/output/**/model.safetensors"))) == 2
    assert not (tmp_path / "output").exists()


class Diverging(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.classifier.bias.data.fill_(torch.nan)


@on(2)
def test_last_finite_checkpoint_outlives_the_limit_and_is_resumed(tmp_path):
    expected = train(bert, tmp_path / "unbroken", **SAVING)
    train(bert, tmp_path / "output", given={"callbacks": [Diverging()]}, save_total_limit=1, **SAVING)
    assert sorted(path.name for path in (tmp_path / "output").iterdir()) == ["checkpoint-1", "checkpoint-3"]
    assert_continued([resume(tmp_path / "output", "checkpoint-3 has weights that are not finite")], expected)


@slow
@on(2)
def test_damaged_best_model_is_not_loaded(tmp_path):
    class Spoiling(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if rank() == 0 and state.global_step == 1:
                zero_some(tmp_path / f"checkpoint-{state.best_global_step}/model.safetensors")

    settings = SAVING | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "score"}  # which never improves on the first
    given = {"callbacks": [Spoiling()], "compute_metrics": lambda result: {"score": 1.0}}
    trainer = build(bert, tmp_path, given=given, **settings)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(abreast.AbreastError, match="checksum is wrong"),
    ):
        trainer.train()
    trainer.run.close()


@on(2)
@pytest.mark.parametrize(
    "run_options",
    [{"shard_optimizer": True}, *(pytest.param(o, marks=slow) for o in ({}, {"shard_parameters": True}))],
)
def test_full_disk_is_named_on_all_workers_whichever_library_meets_it(tmp_path, run_options):
    trainer = build(bert, tmp_path, given={"run_options": run_options}, **SAVING | {"max_steps": 1})
    trainer.train()
    before, limits = outcome(trainer)[0], resource.getrlimit(resource.RLIMIT_FSIZE)
    sizes = sorted({path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()})
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for size in sizes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2 if rank() == 0 else limits[0], limits[1]))
        try:
            with pytest.raises(abreast.AbreastError, match="the disk is full"):
                trainer._save_checkpoint(trainer.model, None)  # noqa: SLF001
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trainer.run.close()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
    assert_close(train(bert, tmp_path, True, **SAVING | {"max_steps": 1})[0], before, 0)


@slow
@pytest.mark.timeout(400)
def test_launcher_names_a_full_disk_that_holds_its_temporary_files_too(tmp_path):
    mount = 'mount -t tmpfs -o size=600k none "$TMPDIR"'
    options = {
        "env": ON_CPU | {"TMPDIR": str(tmp_path)},
        "capture_output": True,
        "text": True,
        "timeout": 300,
    }
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "sh", "-c", mount], **options).returncode
    ):
        pytest.skip("it needs a mount namespace")
    job = command(
        "launch", "-n", 2, ROOT / "tests/scripts/trainer_job.py", tmp_path / "output", "--fill-at", 2
    )
    result = subprocess.run(["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh", *job], **options)
    assert result.returncode == 1 and "the disk is full" in result.stderr.splitlines()[-1], result.stderr
