"""Two hosts on one machine: network namespaces joined by a veth pair, shaped at both ends."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # they exist only inside the namespaces
INTERFACE = "link0"


def obstacle():
    """Why namespaces cannot be made here, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    if not all(map(shutil.which, ("ip", "tc", "unshare"))):
        return "network namespaces need ip, tc (iproute2) and unshare"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this container does not allow network namespaces"
    return None


def inside(host, *command):
    return ["ip", "netns", "exec", host, *map(str, command)]


@contextlib.contextmanager
def two_hosts(rate=None):
    hosts = [f"abreast-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host], check=True)
        pair = f"ip link add {INTERFACE} netns {hosts[0]} type veth peer name {INTERFACE} netns {hosts[1]}"
        subprocess.run(pair.split(), check=True)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            commands = [
                f"ip address add {address}/24 dev {INTERFACE}",
                "ip link set lo up",
                f"ip link set {INTERFACE} up",
            ]
            if rate:
                commands.append(f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms")
            for command in commands:
                subprocess.run(inside(host, *command.split()), check=True)
        yield hosts


@contextlib.contextmanager
def launched(hosts, *arguments, flags=None, **options):
    """One `abreast launch` with one single-threaded worker on each host."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for number, host in enumerate(hosts):
            place = flags(number) if flags else ["--node-rank", number, "--master-addr", ADDRESSES[0]]
            command = [sys.executable, "-m", "abreast", "launch", "--cpu", "-n", 1, "--nnodes", 2, *place]
            processes.append(
                stack.enter_context(
                    subprocess.Popen(inside(host, *command, *arguments), env=environment, **options)
                )
            )
            stack.callback(processes[-1].kill)
        yield processes


def run_across(rate, script, *arguments):
    if reason := obstacle():
        print(f"Skipped: {reason}.")
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed then too
    with two_hosts(rate) as hosts, launched(hosts, script, *arguments) as processes:
        if any(process.wait() for process in processes):
            raise SystemExit(1)


def bytes_sent():
    """By this host's interface, headers and acknowledgements included."""
    rows = dict(line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return next(int(row.split()[8]) for name, row in rows.items() if name.strip() == INTERFACE)
