"""Whose checkpoints a run prunes, and what it makes of unusual paths and file systems."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import warnings
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import abreast
from abreast import compat
from tests.oracles import stored_runs
from tests.oracles.layouts import SHARDED
from tests.oracles.plain import ROOT, assert_close, mlp, rank, snapshot
from tests.support.pool import on
from tests.support.saving import cases, contents, listing, on_worker_0, prepared, update, writes_held

FOREIGN = "has checkpoints of a run that this one does not continue"


def leg(*folders, load=None, only=None, warns=False, **options):
    """One life of a script, which saves three times into each folder. Returns the paths."""
    run, *objects = prepared(**options)
    with run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if load:
            run.load(load, only=only)
        paths = []
        for wait in (True, False, True):
            update(run, *objects)
            paths += [run.save(folder, wait=wait) for folder in folders]
    assert [FOREIGN in str(warning.message) for warning in caught] == [True] * warns
    return paths


@on(3)
@cases("only", quick=[None], slow=["models"])
def test_run_that_does_not_continue_another_warns_and_prunes_only_its_own(tmp_path, only):
    first = leg(tmp_path, **SHARDED)[1:]
    before = list(map(contents, first))
    second = leg(tmp_path, load=only and tmp_path, only=only, warns=True)[1:]
    assert listing(tmp_path) == first + second
    third = leg(tmp_path, load=tmp_path, warns=True)[1:]  # it continues the second
    assert listing(tmp_path) == first + third and list(map(contents, first)) == before


@pytest.mark.slow
@on(1)
def test_runs_that_only_share_an_ancestor_leave_each_other_alone(tmp_path):
    base = leg(tmp_path / "base")[1:]
    first = leg(tmp_path / "tuned", load=tmp_path / "base")[1:]
    second = leg(tmp_path / "tuned", load=tmp_path / "base", warns=True)[1:]
    assert listing(tmp_path / "tuned") == first + second and listing(tmp_path / "base") == base


@pytest.mark.slow
@on(3)
def test_continuations_prune_over_several_restarts_and_in_a_second_folder(tmp_path):
    last, best = tmp_path / "last", tmp_path / "best"
    leg(last)
    leg(best, last, load=last, **SHARDED)
    leg(last, load=last)
    paths = leg(best, last, load=last, shard_optimizer=True)
    assert (listing(best), listing(last)) == (paths[2::2], paths[3::2])
    assert leg(last, load=best)[1:] == listing(last)  # a return to the best one


def test_going_back_to_the_best_keeps_a_folder_that_was_begun_since(tmp_path):
    last, best, later = tmp_path / "last", tmp_path / "best", tmp_path / "later"
    with prepared()[0] as run:
        run.save(best), run.save(last)
    with prepared()[0] as run:
        run.load(last)
        run.save(later), run.save(last)
    with prepared()[0] as run:
        run.load(last), run.load(best)
        assert [run.save(later, keep=1)] == listing(later)


def test_folder_that_was_moved_is_still_the_runs_own(tmp_path):
    def save(folder):
        with prepared()[0] as run:
            run.load(folder, missing_ok=True)
            return run.save(folder, keep=1)

    save(tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    assert [save(tmp_path / "new")] == listing(tmp_path / "new")


@pytest.mark.slow
@on(3)
def test_folder_of_format_1_is_continued_and_pruned(tmp_path):
    folder, stored = tmp_path / "run", ROOT / "tests/data/version-1-stream"

    def copy():
        (checkpoint,) = shutil.copytree(stored, folder).iterdir()
        return shutil.copytree(checkpoint, folder / "checkpoint-000000-step-7")

    def resume():
        run, model = abreast.Run(device="cpu", seed=5), mlp()
        loader = torch.utils.data.DataLoader(stored_runs.Shuffling(), 12)
        with run, warnings.catch_warnings(action="error"):
            run.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
            run.load(folder)
            return run.save(folder)

    on_worker_0(copy)
    old = listing(folder)
    with abreast.Run() as run, pytest.warns(UserWarning, match=FOREIGN):
        stranger = run.save(folder, keep=1)
    assert listing(folder) == [*old, stranger]
    on_worker_0(lambda: shutil.rmtree(stranger))
    first = resume()
    assert listing(folder) == [old[1], first]
    assert [first, resume()] == listing(folder)
    expected = safetensors.torch.load_file(f"{stored}-end.safetensors")
    assert_close(snapshot(stored_runs.stream(folder)), expected)


def test_accelerator_replaces_its_folder_of_format_1(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/version-1-accelerator", tmp_path / "run", symlinks=True)
    (old,) = folder.glob("checkpoint-*")
    accelerator = compat.Accelerator()
    model = accelerator.prepare(mlp())
    accelerator.save_state(folder)
    assert len(list(folder.glob("checkpoint-*"))) == 1 and not old.exists()
    assert_close(safetensors.torch.load_file(folder / "model.safetensors"), snapshot(model), 0)


@on(3)
def test_missing_ok_does_not_start_afresh_beside_a_misplaced_checkpoint(tmp_path):
    path = leg(tmp_path / "saved")[-1]
    places = {"renamed": "best", "deeper": f"run/{path.name}", "deepest": f"home/run/{path.name}"}

    def misplace():
        for name, place in places.items():
            shutil.copytree(path, tmp_path / name / place)
        shutil.copytree(path, tmp_path / "unfinished/.abreast-partial-0123456789abcdef")
        (tmp_path / "link").symlink_to(tmp_path / "unmounted")
        (tmp_path / "linked").mkdir()
        (tmp_path / "linked" / path.name).symlink_to(tmp_path / "unmounted")

    on_worker_0(misplace)
    with prepared()[0] as run:
        for name, place in places.items():
            with pytest.raises(abreast.AbreastError, match=f"{name}/{place} is one; load that path"):
                run.load(tmp_path / name, missing_ok=True)
        for link in ("link", "link/run"):
            with pytest.raises(abreast.AbreastError, match=r"link is a link to .*unmounted, which does not"):
                run.load(tmp_path / link, missing_ok=True)
        with (
            pytest.warns(UserWarning, match="damaged"),
            pytest.raises(abreast.AbreastError, match="is whole"),
        ):
            run.load(tmp_path / "linked", missing_ok=True)
        assert not run.load(tmp_path / "unfinished", missing_ok=True)
        assert run.load(tmp_path / "renamed/best", missing_ok=True) and run.step == 3


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("unknown://bucket/run", "cannot reach unknown://"),
        (Path("iris.xpc://b/x"), "cannot reach iris.xpc://b/x"),
        ("simplecache::memory://b/x", "chains protocols"),
        ("s3://key:se/cret@bucket/run", "has a password"),
        ("s3://bucket/run?token=cret", "or a query"),
    ],
)
def test_a_url_that_cannot_work_is_refused_by_name(tmp_path, monkeypatch, url, message):
    monkeypatch.chdir(tmp_path)
    run, model, *_ = prepared()
    with run:
        for action in (run.save, lambda to: run.load(to, missing_ok=True), lambda to: run.export(model, to)):
            with pytest.raises(abreast.AbreastError, match=message) as raised:
                action(url)
            assert "cret" not in str(raised.value)
    assert not listing(tmp_path)


@on(2)
@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_urls_of_one_machine(tmp_path, protocol):
    run, *objects = prepared(shard_optimizer=True)
    with run:
        for _ in range(3):
            update(run, *objects)
            run.save(url := f"{protocol}://{tmp_path}/run")
        update(run, *objects)
        assert run.load(url) and run.step == 3
    assert len(list(tmp_path.glob("run/*"))) == (2 if protocol == "file" else 0)


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@contextlib.contextmanager
def poor_file_system():
    """It has no links and no locks, and does not sync folders."""
    fsync = os.fsync

    def files_only(descriptor):
        (refusing(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else fsync)(descriptor)

    with mock.patch.multiple(os, fsync=files_only, symlink=refusing(errno.EPERM), link=refusing(errno.EPERM)):
        with mock.patch.object(fcntl, "flock", refusing(errno.ENOSYS)):
            yield


@pytest.mark.slow
@on(3)
def test_file_system_without_links_locks_or_syncing_of_folders(tmp_path):
    with poor_file_system():
        leg(tmp_path / "run", **SHARDED)
        assert leg(tmp_path / "run", load=tmp_path / "run")[1:] == listing(tmp_path / "run")
        accelerator = compat.Accelerator()
        accelerator.prepare(model := mlp())
        accelerator.save_state(tmp_path / "state")
        accelerator.load_state(tmp_path / "state")
    assert_close(safetensors.torch.load_file(tmp_path / "state/model.safetensors"), snapshot(model), 0)


def test_file_that_cannot_be_synced_is_an_error_that_does_not_blame_the_space(tmp_path):
    with prepared()[0] as run, mock.patch.object(os, "fsync", refusing(errno.EIO)):
        with pytest.raises(OSError, match=r"Input/output error.*Check the folder"):
            run.save(tmp_path)
    assert not listing(tmp_path)


@on(3)
@pytest.mark.parametrize("wait", [True, False])
def test_mount_that_cannot_rename_folders_is_named_before_anything_is_written(tmp_path, wait):
    with prepared(**SHARDED)[0] as run, mock.patch.object(os, "rename", refusing(errno.ENOSYS)):
        with mock.patch.object(os, "fsync") as synced, pytest.raises(OSError, match="cannot rename a folder"):
            run.save(tmp_path, wait=wait)
    assert not synced.called and not listing(tmp_path)


@on(3)
def test_second_job_in_a_folder_is_named_and_does_not_harm_the_first(tmp_path):
    with prepared(**SHARDED)[0] as first, prepared()[0] as second:
        with writes_held():
            path = first.save(tmp_path, wait=False)
            before = listing(tmp_path)
            with pytest.raises(abreast.AbreastError, match="another job is writing in"):
                second.save(tmp_path)
            assert listing(tmp_path) == before
        assert first.load(tmp_path) and listing(tmp_path) == [path]


@on(3)
def test_path_that_is_not_utf8_is_named_before_anything_is_written(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    with prepared()[0] as run:
        with pytest.raises(abreast.AbreastError, match="is not UTF-8"):
            run.save(folder)
        assert not listing(tmp_path)
        run.save(tmp_path / "café")
        assert run.load(tmp_path / "café")
        on_worker_0(lambda: (tmp_path / "café").rename(folder))
        with pytest.raises(abreast.AbreastError, match="is not UTF-8"):
            run.load(folder, missing_ok=True)


@contextlib.contextmanager
def slow_to_see(root):
    """As on NFS, the workers on other machines miss each new name at first. Yields their looks, by name."""
    looks, real = {}, os.stat

    def remembering(path, **options):
        if rank() and isinstance(path, Path) and root in path.parents:
            name = path.relative_to(root).parts[0]
            looks[name] = looks.get(name, 0) + 1
            if looks[name] <= 2:
                refusing(errno.ENOENT)()
        return real(path, **options)

    with mock.patch.object(os, "stat", remembering):
        yield looks


@on(3)
@cases("options, wait", quick=[({}, True)], slow=[(SHARDED, False)])
def test_folder_that_comes_into_view_late_is_reached_through_worker_0(tmp_path, options, wait):
    run, *objects = prepared(**options)
    with run, slow_to_see(tmp_path) as looks:
        update(run, *objects)
        run.save(tmp_path, wait=wait)
        update(run, *objects)
        assert run.load(tmp_path) and run.step == 1
    assert rank() == 0 or looks


@pytest.mark.slow
@on(3)
def test_part_of_another_checkpoint_is_named_and_the_one_before_loads(tmp_path):
    older, newer = leg(tmp_path, **SHARDED)[1:]
    on_worker_0(lambda: shutil.copy(older / "part-00001.safetensors", newer))
    with prepared(**SHARDED)[0] as run, pytest.warns(UserWarning, match="step-3/part-00001.* checksum"):
        assert run.load(tmp_path) and run.step == 2
