"""`abreast launch`: running one job, from its flags to its exit code."""

import argparse
import contextlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.run import config_from_args

from abreast.comm.signals.stop_request import SIGNALS
from abreast.launcher import arguments, failures, machine, script_worker
from abreast.launcher.agent import LOOPBACK, Agent, LoopbackRendezvous
from abreast.launcher.world import address_towards

OUTCOME = "ABREAST_OUTCOME"  # a folder in which `abreast.launch` wants the first failure


def main(argv: Sequence[str]) -> int:
    script_worker.die_with_parent()
    args = arguments.parse(argv)
    outcome = os.environ.pop(OUTCOME, None)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch.distributed.elastic") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="abreast-") as scratch:
        try:
            agent = _make_agent(args, Path(scratch))
        except (ValueError, AssertionError, RuntimeError) as error:  # torch's checks of its flags
            arguments.fail(
                "abreast launch", f"{str(error) or 'a flag is out of range'} (see `abreast launch --help`)"
            )
        code = _run(agent)
        if agent.failures and outcome:
            first = agent.failures[0]
            Path(outcome, "failure.json").write_text(json.dumps({"rank": first.rank, "text": first.text}))
            with contextlib.suppress(FileNotFoundError):  # a killed worker leaves no exception
                shutil.copy(agent.notes / f"{first.rank}.pickle", Path(outcome, "failure.pickle"))
        elif agent.failures:
            print(failures.describe(agent.failures), file=sys.stderr, flush=True)
    return code


def _run(agent: Agent) -> int:
    for number in SIGNALS:
        signal.signal(number, agent.forward)
    try:
        result = agent.run()
    except SignalException as interruption:
        return 128 + interruption.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, torch.distributed.DistError) as error:
        arguments.fail(
            "abreast launch", f"{str(error).splitlines()[0]}; check the addresses, port and program"
        )
    finally:
        agent.sweep()
    agent.get_worker_group().spec.rdzv_handler.shutdown()
    return agent.failures[0].code if agent.failures else int(result is not None and result.is_failed())


def _make_agent(args: argparse.Namespace, scratch: Path) -> Agent:
    alone = args.standalone or (args.nnodes in ("1", "1:1") and not args.rdzv_endpoint)
    port, args.master_port = args.master_port, args.master_port or arguments.DEFAULT_PORT
    args.log_dir = args.log_dir or str(scratch / "logs")
    threads_given = "OMP_NUM_THREADS" in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or torch prints a warning
    config, program, program_args = config_from_args(args)
    machine.allow_open_files(config.nproc_per_node)
    if not threads_given:
        os.environ["OMP_NUM_THREADS"] = str(max(machine.cores() // config.nproc_per_node, 1))
    handled = [name for name in config.signals_to_handle.split(",") if name not in ("SIGTERM", "SIGUSR1")]
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(handled)
    # A set of strings must have one order on all workers and machines, and after a restart.
    if os.environ.get("PYTHONHASHSEED", "random") in ("random", ""):
        os.environ["PYTHONHASHSEED"] = "0"
    if args.cpu:
        os.environ["ABREAST_DEVICE"] = "cpu"
    if args.mixed_precision:
        os.environ["ABREAST_PRECISION"] = args.mixed_precision
    if not args.no_python:
        program_args.insert(1, script_worker.__file__)  # after python's -u

    place: dict[str, Any] = {}
    if alone:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        handler: Any = LoopbackRendezvous(port or 0)
    else:
        host, host_port = parse_rendezvous_endpoint(config.rdzv_endpoint, arguments.DEFAULT_PORT)
        own = address_towards(host)  # the host's name, torch's default, is often unknown to the others
        place["local_addr"] = config.local_addr or (host if own == LOOPBACK else own)
        if config.rdzv_backend == "static":
            place.update(master_addr=host, master_port=host_port)
        else:
            # torch tells where the workers' shared store is only in an agent's first round, so a machine
            # that joins later would wait in vain. This gives each round a store of its own.
            os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        handler = registry.get_rendezvous_handler(
            RendezvousParameters(
                config.rdzv_backend,
                config.rdzv_endpoint,
                config.run_id,
                config.min_nodes,
                config.max_nodes,
                place["local_addr"],
                **config.rdzv_configs,
            )
        )
    passed = ("role", "max_restarts", "monitor_interval", "event_log_handler", "numa_options")
    newer = ("duplicate_stdout_filters", "duplicate_stderr_filters", "virtual_local_rank")
    spec = WorkerSpec(
        local_world_size=config.nproc_per_node,
        entrypoint=program,
        args=tuple(program_args),
        rdzv_handler=handler,
        **place,
        **{name: getattr(config, name) for name in passed + newer},
    )
    return Agent(
        scratch,
        args.shutdown_timeout,
        spec=spec,
        logs_specs=config.logs_specs,
        start_method=config.start_method,
        log_line_prefix_template=config.log_line_prefix_template,
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
