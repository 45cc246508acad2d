"""Jobs across two network namespaces, which stand for two machines."""

import contextlib
import runpy
import shlex
import subprocess
import sys
import time
import types

import pytest
import torch

from tests.checkpoint.resuming import plain
from tests.launcher.test_launch import JOB, alone, started, until_training, weights
from tests.oracles.plain import ROOT, assert_close, command
from tests.support.pool import call

link = types.SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/link.py"))
pytestmark = pytest.mark.skipif(link.obstacle() is not None, reason=link.obstacle() or "")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

# Of two addresses, gloo has the larger one connect. So a loopback address goes unnoticed beside 10.x.
ABOVE_LOOPBACK = ("192.168.77.1", "192.168.77.2")


def elastic(number):
    return [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={link.ADDRESSES[0]}:29400",
        f"--rdzv-conf=is_host={1 - number}",
    ]


def as_on_ubuntu(number, folder, *arguments):
    """The command, on a host to which its own name means 127.0.1.1."""
    names = ["first", "second"]
    table = folder / f"hosts-{number}"
    table.write_text(
        f"127.0.0.1 localhost\n127.0.1.1 {names[number]}.lan {names[number]}\n"
        f"{ABOVE_LOOPBACK[1 - number]} {names[1 - number]}\n"
    )
    steps = [f"mount --bind {table} /etc/hosts", f"hostname {names[number]}"]
    return [
        "unshare",
        "--mount",
        "--uts",
        "sh",
        "-ec",
        "; ".join([*steps, f"exec {shlex.join(map(str, arguments))}"]),
    ]


def with_own_group(*arguments):
    """A script that makes the group itself, over a backend that finds its way without gloo's variable."""
    script = (
        f"import os, runpy, torch; os.environ['GLOO_SOCKET_IFNAME'] = '{link.INTERFACE}'\n"
        "torch.distributed.init_process_group('gloo'); del os.environ['GLOO_SOCKET_IFNAME']\n"
        f"runpy.run_path('{JOB}')"
    )
    return [sys.executable, "-c", script, *arguments]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["srun", "static", "elastic", "own group"])
def test_the_first_hosts_name_is_a_loopback_address_to_itself(tmp_path, how):
    def commands(number):
        """The first host has two workers, and the second has one."""
        launch = ["launch", "--cpu", "-n", 2 - number, "--nnodes=2"]
        ranks = [2] if number else [0, 1]
        if how == "static":
            return [command(*launch, "--node-rank", number, "--master-addr=first", JOB, tmp_path)]
        if how == "elastic":
            return [command(*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=first:29400", JOB, tmp_path)]
        if how == "own group":
            job = ["env", "WORLD_SIZE=3", "MASTER_ADDR=first", "MASTER_PORT=29400"]
            return [[*job, f"RANK={rank}", *with_own_group(tmp_path)] for rank in ranks]
        step = ["env", "SLURM_STEP_NUM_TASKS=3", "SLURM_STEP_NODELIST=first,second"]
        return [[*step, f"SLURM_PROCID={rank}", sys.executable, JOB, tmp_path] for rank in ranks]

    with link.two_hosts() as hosts, contextlib.ExitStack() as stack:
        for host, address in zip(hosts, ABOVE_LOOPBACK, strict=True):
            for change in (["flush"], ["add", f"{address}/24"]):
                subprocess.run(link.inside(host, "ip", "address", *change, "dev", link.INTERFACE), check=True)
        processes = [
            stack.enter_context(started(link.inside(host, *as_on_ubuntu(number, tmp_path, *arguments))))
            for number, host in enumerate(hosts)
            for arguments in commands(number)
        ]
        output = "".join(process.communicate(timeout=150)[0] for process in reversed(processes))
        assert not any(process.returncode for process in processes), output
    assert "3 workers" in output and weights(output) == alone()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [None, elastic])
def test_killed_three_times_and_restarted(tmp_path, flags):
    arguments = ["--max-restarts=3", JOB, tmp_path, "--fault=kill"]
    with link.two_hosts() as hosts, link.launched(hosts, *arguments, flags=flags, **PIPES) as processes:
        output = "".join(process.communicate()[0] for process in processes)
        assert [process.returncode for process in processes] == [0, 0], output
    assert weights(output) == alone()


@pytest.mark.slow
def test_a_machine_is_lost_and_comes_back(tmp_path):
    def start(host, number):
        flags = [
            *elastic(number)[:2],
            f"--rdzv-conf=is_host={1 - number},last_call_timeout=15",
            "--nnodes=1:2",
        ]
        arguments = command(
            "launch", "--cpu", "-n", 1, "--max-restarts=3", *flags, JOB, tmp_path, "--elastic"
        )
        return started(link.inside(host, *arguments))

    def wait_for(process, text):
        lines = []
        for line in process.stdout:
            lines.append(line)
            if text in line:
                return
        raise AssertionError("".join(lines))

    with link.two_hosts() as hosts, start(hosts[0], 0) as first:
        with start(hosts[1], 1):
            wait_for(first, "saved: 4 on 2")
        wait_for(first, "saved: 8 on 1")
        with start(hosts[1], 1) as second:
            wait_for(first, "saved: 9 on 2")
            output = first.stdout.read()
            assert (first.wait(), second.wait()) == (0, 0), output
    assert weights(output) == alone()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--large", "--timeout=10"]])
def test_both_sides_of_a_cut_link_end_with_a_message(tmp_path, flags):
    arguments = [JOB, tmp_path, "--epochs=1000000", "--timeout=3", *flags]
    with link.two_hosts("20mbit") as hosts, link.launched(hosts, *arguments, **PIPES) as processes:
        assert "gloo" in until_training(processes[0])
        time.sleep(0.2)  # a large exchange is then half-way
        subprocess.run(link.inside(hosts[1], "ip", "link", "set", link.INTERFACE, "down"), check=True)
        for other, process in zip((1, 0), processes, strict=True):
            output, _ = process.communicate(timeout=30)
            assert process.returncode and f"worker {other} does not answer" in output, output


@pytest.mark.slow
def test_each_host_has_a_folder_that_the_other_cannot_see(tmp_path):
    def launch(layouts, stop):
        script = "import sys, torch; torch.set_default_dtype(torch.float64)\n"
        script += "from tests.checkpoint.resuming import train\n"
        script += f"torch.save(train({str(tmp_path / 'disk/run')!r}, {layouts[0]}, {stop}), sys.argv[1])"
        (tmp_path / "job.py").write_text(script)
        with link.two_hosts() as hosts, contextlib.ExitStack() as stack:
            processes = []
            for number, host in enumerate(hosts):
                (own := tmp_path / str(number)).mkdir(exist_ok=True)
                flags = ["--cpu", "-n", layouts[1 + number], "--nnodes=2", "--node-rank", number]
                job = command(
                    "launch", *flags, "--master-addr", link.ADDRESSES[0], tmp_path / "job.py", own / "result"
                )
                private = [
                    "unshare",
                    "--mount",
                    "sh",
                    "-ec",
                    f"mount --bind {own} {tmp_path}/disk; exec {shlex.join(job)}",
                ]
                processes.append(stack.enter_context(started(link.inside(host, *private))))
            output = "".join(process.communicate(timeout=150)[0] for process in processes)
            assert not any(process.returncode for process in processes), output

    (tmp_path / "disk").mkdir()
    launch(({"shard_parameters": True}, 1, 2), 6)
    launch(({"shard_optimizer": True}, 1, 1), 11)
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["result"]
    assert_close(torch.load(tmp_path / "1/result"), call(1, plain)[0])
