"""Jobs that a scheduler, an operator or MPI starts, and what they do to their processes."""

import contextlib
import logging
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml

import abreast
from abreast import _torch
from abreast.launcher import arguments, machine, world
from abreast.launcher.slurm_mpi import scheduler_environment
from tests.launcher.test_launch import JOB, ON_CPU, all_gone, alone, started, until_training, weights
from tests.oracles.plain import ROOT, cli, rank
from tests.support.pool import on

STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[1-2]"}


def open_mpi(local_size):
    values = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (open_mpi("4"), ("3", "4", "127.0.0.1")),
        (open_mpi("2") | {"MASTER_ADDR": "first"}, ("3", "4", "first")),
        (
            open_mpi("2") | STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_NODELIST": "n[1-2]"},
            ("3", "4", "n1"),
        ),
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("1", "2", "127.0.0.1"),
        ),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "first"}, ("1", "2", "first")),
        (STEP | {"PMI_RANK": "0", "PMI_SIZE": "4"}, ("0", "4", "n1")),
        (STEP | {"SLURM_PTY_PORT": "4000"}, (None, None, None)),
        (STEP | {"SLURM_PTY_PORT": "4000", "PMI_RANK": "0", "PMI_SIZE": "4"}, (None, None, None)),
    ],
)
def test_a_schedulers_variables(environ, expected):
    found = scheduler_environment(environ)
    assert tuple(map(found.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR"))) == expected


def test_a_step_that_is_started_from_an_interactive_one():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        environ = STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task.pid)}
        assert scheduler_environment(environ)["WORLD_SIZE"] == "4"


def test_mpi_on_several_machines_needs_a_meeting_point():
    with pytest.raises(abreast.AbreastError, match="-x MASTER_ADDR"):
        scheduler_environment(open_mpi("2"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(tmp_path):
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "3",
    ]
    output = subprocess.check_output([*mpirun, sys.executable, JOB, tmp_path], text=True, env=ON_CPU)
    assert "3 workers" in output and weights(output) == alone()


@pytest.mark.parametrize(
    ("count", "current", "index"), [(1, None, 0), (8, None, 1), (16, None, 9), (16, 3, 3), (16, 0, 0)]
)
def test_the_device_of_worker_9_with_no_local_rank(monkeypatch, count, current, index):
    """`current` is the device that a script with a group of its own has chosen."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    assert world.guess_local_rank(9, is_adopted=True) == index


def test_an_operators_variables_are_flags(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    monkeypatch.setenv("PET_MASTER_PORT", "23456")
    found = arguments.parse([str(JOB)])
    assert (found.nproc_per_node, found.master_port) == ("3", 23456)
    found = arguments.parse(["-n", "2", "--master-port=1234", str(JOB)])
    assert (found.nproc_per_node, found.master_port) == ("2", 1234)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_containers_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.quota_of(tmp_path) == cores


@pytest.mark.slow
@pytest.mark.parametrize("most", [30, 4096])
def test_few_file_descriptors(tmp_path, most):
    result = cli(
        "launch",
        "-n",
        3,
        JOB,
        tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (30, most)),
    )
    if most == 30:
        (line,) = result.stderr.splitlines()
        assert result.returncode == 2 and "ulimit -n" in line
    else:
        assert weights(result.stdout) == alone()


@pytest.mark.slow
def test_the_launcher_imports_without_the_names_that_only_linux_has():
    code = (
        "import os, signal, socket, sys, torch.distributed.run, torch.utils.data\n"
        "del signal.SIGKILL, signal.SIGUSR1, signal.sigtimedwait\n"
        "del os.killpg, os.memfd_create, socket.SO_PEERCRED\n"
        "sys.modules['fcntl'] = sys.modules['resource'] = None\n"
        "import abreast.launcher.job\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@on(3)
def test_a_peer_that_is_late_while_gloo_connects_is_named():
    said, connect = [], _torch.private_gloo
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())

    def late(*arguments):
        _torch.private_gloo = connect
        time.sleep(3 * (rank() == 1))
        return connect(*arguments)

    _torch.private_gloo = late
    logging.getLogger("abreast").addHandler(handler)
    abreast.Run(timeout=4.5).close()
    logging.getLogger("abreast").removeHandler(handler)
    assert rank() or ("worker 1" in said[0] and "start-up" in said[0]), said


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_loader_workers_outlive_a_signal_and_end_with_the_script(tmp_path, start_method):
    with started([sys.executable, ROOT / "tests/scripts/preempted.py", start_method, tmp_path]) as process:
        until_training(process)
        family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        assert process.wait(30) == 0, process.stdout.read()
    assert len(os.listdir(tmp_path)) >= 1 and all_gone(family)


def recipe(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(("task", "code"), [("exit 0", 0), ("exit 3", 3), (None, None)])
def test_the_slurm_recipe_requeues_only_a_job_that_is_out_of_time(tmp_path, task, code):
    """Scripts stand for Slurm's commands. A signalled task takes a while to save, and ends with 0."""
    saves = (
        "trap 'sleep 0.3; echo saved; exit 0' USR1; echo $$ > task; sleep 9 >&- 2>&- & echo training:; wait"
    )
    commands = {"srun": task or saves, "scancel": "kill -USR1 $(cat task)", "scontrol": 'echo "$@"'}
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with started(["bash", "-c", recipe("sh")], env=env, cwd=tmp_path) as batch:
        if task is None:
            until_training(batch)
            assert "--signal=B:USR1" in recipe("sh")
            shells = [psutil.Process(batch.pid), psutil.Process(int((tmp_path / "task").read_text()))]
            while any(shell.status() != psutil.STATUS_SLEEPING for shell in shells):
                time.sleep(0.01)  # bash may miss a signal that comes just as it begins to wait
            batch.send_signal(signal.SIGUSR1)
        output, _ = batch.communicate(timeout=20)
    assert (output, batch.returncode) == ("", code) if task else output == "saved\nrequeue 7\n"


def test_the_kubernetes_recipe_has_memory_for_loader_workers():
    _, job = yaml.safe_load_all(recipe("yaml"))
    pod = job["spec"]["template"]["spec"]
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
