"""Checkpoints and weights in an S3 bucket, on a server that the tests start."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import abreast
from abreast.checkpoint.storage import draft_in, files, find_folder
from abreast.cli import export, inspect
from tests.checkpoint.resuming import LAYOUTS, check_resumes, train
from tests.oracles.plain import ROOT, assert_close, mlp, rank, snapshot
from tests.support import s3
from tests.support.pool import call
from tests.support.saving import prepared, update

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def names_in(system, url):
    return sorted(path.rpartition("/")[2] for path in system.ls(url))


@pytest.mark.parametrize(("first", "second"), LAYOUTS)
def test_a_run_goes_on_from_a_bucket_in_another_layout(first, second, endpoint, bucket):
    check_resumes(first, second, lambda: (s3.client(endpoint), f"{bucket}/a run [1]*"))
    with s3.client(endpoint) as system:
        assert len(system.find(bucket)) == len(system.glob(f"{bucket}/*/checkpoint-00000[34]-*/*"))


@slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("weed"), reason="it needs SeaweedFS")
def test_seaweedfs():
    with s3.seaweedfs("weed") as endpoint:
        bucket = s3.new_bucket(endpoint)
        check_resumes(*LAYOUTS[0], lambda: (s3.client(endpoint), f"{bucket}/run"))
        with s3.client(endpoint):
            content = os.urandom(80 << 20)  # in three parts
            entry = files.write(file := find_folder(f"{bucket}/large"), [content[:5], content[5:]])
            files.verify(file.parent, file.name, entry)
        with s3.client(endpoint, AWS_SECRET_ACCESS_KEY="wrong"), prepared()[0] as run:
            with pytest.raises(abreast.AbreastError, match="check the credentials"):
                run.load(f"{bucket}/run", missing_ok=True)
        kill_while_saving(endpoint, f"{bucket}/killed", "--kills", "50")


def kill_while_saving(endpoint, url, *options):
    script = [sys.executable, "-m", "tests.scripts.kill_while_saving", "--folder", url, *options]
    result = subprocess.run(
        script, cwd=ROOT, env=os.environ | s3.environment(endpoint), capture_output=True, text=True
    )
    assert "nothing was lost" in result.stdout and " 0 of which" not in result.stdout, result.stderr


@slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("options", ["--kills 50", "--kills 10 --background"])
def test_kills_during_saves_lose_nothing(options, endpoint, bucket):
    kill_while_saving(endpoint, f"{bucket}/run", *options.split())


def test_each_worker_writes_and_reads_its_own_parts(endpoint, bucket):
    def attempt():
        with (
            s3.Proxy(endpoint) as proxy,
            s3.client(proxy.endpoint),
            abreast.Run(shard_parameters=True) as run,
        ):
            model = run.prepare(mlp(600))
            run.save(bucket)
            run.load(bucket)
            run.export(model, f"{bucket}/export")
            before = dict(proxy.bytes)
            run.load_weights(model, f"{bucket}/export")
            return before, proxy.bytes["GET", "model.safetensors"]

    whole = 600 * 600 * 8
    for worker, (moved, exported) in enumerate(call(3, attempt)):
        parts = {key: count for key, count in moved.items() if "part-" in key[1] and count}
        own = f"part-{worker:05d}.safetensors"
        assert [name for method, name in parts if method == "PUT"] == [own]
        assert sum(parts.values()) < 3.1 * whole / 3  # written, verified and read
        assert whole / 3 < exported < 1.1 * whole / 3


def test_the_manifest_is_written_last_and_deleted_first(endpoint, bucket):
    with s3.Proxy(endpoint) as proxy, s3.client(proxy.endpoint) as system:
        run, *objects = prepared()
        with run:
            first = run.save(bucket, keep=1)
            update(run, *objects)
            second = run.save(Path(bucket), keep=1)
            assert str(second) == f"{bucket}/checkpoint-000002-step-1" and run.load(second)
        assert names_in(system, bucket) == [second.name]
    changed = {
        method: [path for own, path in proxy.requests if own == method and first.name in path]
        for method in ("PUT", "DELETE")
    }
    assert changed["PUT"][-1] == changed["DELETE"][0] and changed["PUT"][-1].endswith("/manifest.json")


@slow
@pytest.mark.parametrize("kind", ["a checkpoint", "files that replace others"])
def test_a_failure_at_any_change_leaves_the_old_or_the_new(kind, endpoint, bucket):
    def save(folder, number):
        if kind == "a checkpoint":
            values["number"] = number
            return run.save(folder, keep=1)
        with draft_in(find_folder(folder)) as draft:
            for name in "ab":
                (draft.path / name).write_text(str(number))
            draft.commit()

    def load(folder):
        if kind == "a checkpoint":
            run.load(folder)
            return values["number"]
        draft_in(find_folder(folder), "a reader").close()
        (number,) = {int(system.cat(f"{folder}/{name}")) for name in "ab"}
        return number

    def fault(_, method, path):  # as after a kill, no later request gets through
        changes.append(method in ("PUT", "DELETE"))
        return 403 if sum(changes) > allowed else None

    changes, allowed, found, values = [], 1e9, [], {"number": 0}
    with s3.Proxy(endpoint, fault) as proxy, s3.client(proxy.endpoint) as system, abreast.Run() as run:
        run.register(values=values)
        while len(found) < 3 or sum(changes) > len(found) - 1:
            save(folder := f"{bucket}/{len(found)}", 1)
            changes, allowed = [], len(found)
            with contextlib.suppress(abreast.AbreastError), warnings.catch_warnings(action="ignore"):
                save(folder, 2)
            made, allowed = list(changes), 1e9
            found.append(load(folder))
            save(folder, 3)
            assert load(folder) == 3 and len(system.ls(folder)) == (1 if kind == "a checkpoint" else 2)
            changes = made
    assert found == sorted(found) and set(found) == {1, 2}


@slow
def test_server_errors_and_dropped_connections_are_survived(endpoint, bucket):
    def fault(number, method, path):
        return [500, "drop", 503, "cut"][number // 9 % 4] if number % 9 == 0 else None

    with s3.Proxy(endpoint, fault) as proxy:
        check_resumes(
            (2, {"shard_optimizer": True}), (1, {}), lambda url=proxy.endpoint: (s3.client(url), bucket)
        )
    assert proxy.num_faults > 20


@slow
def test_a_listing_of_over_1000_objects(endpoint, bucket):
    with s3.client(endpoint) as system:
        system.pipe({f"{bucket}/{kind}-{n}/file": b"" for kind in ("a", "z") for n in range(1100)})
        check_resumes((1, {}), (1, {}), lambda: (s3.client(endpoint), bucket))
        assert len(names_in(system, bucket)) == 2202


@pytest.mark.sampled
@pytest.mark.parametrize("fault", ["the name of the bucket", "the credentials"])
def test_a_bucket_that_cannot_work_is_refused_on_all_workers(fault, endpoint, bucket):
    def attempt():
        is_key = fault == "the credentials"
        url, key = (
            f"{bucket}{'' if is_key else '-missing'}/run",
            "other" if is_key and rank() == 2 else s3.KEY,
        )
        with s3.Proxy(endpoint) as proxy, s3.client(proxy.endpoint, AWS_ACCESS_KEY_ID=key):
            run, model, *_ = prepared()
            with run:
                for action in (lambda: run.load(url, missing_ok=True), lambda: run.load_weights(model, url)):
                    with pytest.raises(abreast.AbreastError, match=f"check {fault}") as raised:
                        action()
                    assert s3.SECRET not in str(raised.value)

    call(3, attempt)


def test_a_store_that_fails_is_not_taken_for_a_damaged_checkpoint(endpoint, bucket):
    def fault(_, method, path):
        return 403 if method == "GET" and path.endswith("step-1/state.json") else None

    with s3.Proxy(endpoint, fault) as proxy, s3.client(proxy.endpoint) as system:
        run, *objects = prepared()
        with run:
            run.save(bucket)
            update(run, *objects)
            newest = run.save(bucket)
            with pytest.raises(abreast.AbreastError, match=r"cannot read .*step-1/state.json"):
                run.load(bucket)
            proxy.fault = lambda *_: None
            system.pipe(f"{newest}/model.safetensors", bytes(system.size(f"{newest}/model.safetensors")))
            with pytest.warns(UserWarning, match="checksum is wrong"):
                assert run.load(bucket) and run.step == 0


def test_of_two_jobs_one_is_refused(endpoint, bucket):
    with s3.client(endpoint) as system, draft_in(find_folder(bucket)) as other, abreast.Run() as run:
        files.write(other.for_large_files("theirs/manifest.json") / "theirs/part", [b"x"])
        files.copy(Path(__file__), other.path / "theirs/manifest.json")
        ours = run.save(bucket)
        with pytest.raises(abreast.AbreastError, match="another job is writing"):
            other.commit()
        assert names_in(system, bucket) == [ours.name]


@pytest.mark.slow
def test_inspect_and_export(endpoint, bucket):
    def save():
        with s3.client(endpoint):
            return train(bucket, {"shard_parameters": True}, stop=None)

    weights = call(2, save)[0]
    with s3.client(endpoint), contextlib.redirect_stdout(io.StringIO()) as said, abreast.Run() as run:
        assert inspect.main([bucket]) == export.main([bucket, f"{bucket}/out"]) == 0
        run.load_weights(model := run.prepare(mlp().double()), f"{bucket}/out/model.safetensors")
    assert said.getvalue().count(": whole") == 2
    assert_close(snapshot(model), weights, 0)


@slow
def test_a_save_in_the_background_ends_before_the_process(endpoint, bucket):
    script = "import abreast, torch; run = abreast.Run(); run.prepare(torch.nn.Linear(3000, 3000)); "
    script += f"run.save({bucket!r}, wait=False)"
    by_name = endpoint.replace("127.0.0.1", "localhost")  # looking a name up takes another thread
    environment = os.environ | s3.environment(by_name) | {"no_proxy": "localhost"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=100)
    with s3.client(endpoint), abreast.Run() as run:
        run.prepare(torch.nn.Linear(3000, 3000))
        assert run.load(bucket)
