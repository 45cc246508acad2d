"""Where workers do not share a local folder, it is worker 0's. Here each has its own working directory."""

import contextlib
import resource

import pytest
import torch

import abreast
from tests.checkpoint.resuming import LAYOUTS, check_resumes
from tests.oracles.plain import assert_close, everyone, mlp, rank, snapshot
from tests.support.pool import on
from tests.support.saving import own_disk, prepared, update

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("first", "second"), LAYOUTS)
def test_a_run_goes_on_in_another_layout(first, second, tmp_path):
    check_resumes(first, second, lambda: (own_disk(tmp_path), "run"))
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["0"]
    assert len(list(tmp_path.glob("0/run/*"))) == 2


@on(3)
def test_files_of_many_messages_and_exported_weights(tmp_path):
    expected = snapshot(mlp(1500))
    with own_disk(tmp_path), abreast.Run(shard_parameters=True) as run:
        model = run.prepare(mlp(1500))
        run.save("run")
        run.export(model, "export")
        for load in (lambda: run.load("run"), lambda: run.load_weights(model, "export")):
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.zero_()
            load()
            with run.gathered(model):
                assert_close(snapshot(model), expected, 0)


@on(2)
def test_what_another_machine_has_under_the_same_name_does_not_count(tmp_path):
    run, *objects = prepared()
    with own_disk(tmp_path), run:
        older = run.save("older")
        update(run, *objects)
        newer = run.save("run")
        if rank() == 1:
            (tmp_path / "1/run").mkdir()
            (tmp_path / "0" / older).rename(newer)
        everyone(None)
        assert run.load("run") and run.step == 1
        with (
            contextlib.chdir(tmp_path / str(1 - rank())),
            pytest.raises(abreast.AbreastError, match=r"worker 0.* does not"),
        ):
            run.load(run.save(tmp_path / "0/elsewhere").parent.name, missing_ok=True)


@on(3)
def test_a_full_disk_on_worker_0_is_an_error_on_all(tmp_path):
    with own_disk(tmp_path), abreast.Run(shard_parameters=True) as run:
        run.prepare(mlp(600))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits[0] if rank() else 100_000, limits[1]))
        try:
            with pytest.raises(OSError, match="the disk is full"):
                run.save("run")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.glob("*/run/*"))
        assert run.load(run.save("run"))


@on(2)
def test_a_folder_that_cannot_be_written_is_found_out_in_load(tmp_path):
    (tmp_path / "file").touch()
    with prepared()[0] as run:
        for folder in ("/proc/none/run", tmp_path / "file/run"):
            with pytest.raises(abreast.AbreastError, match="cannot write"):
                run.load(folder, missing_ok=True)
        assert not run.load(tmp_path / "new/run", missing_ok=True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
