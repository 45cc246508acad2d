"""The flags of `abreast launch`: torchrun's, plus ours and those of `accelerate launch`."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch.distributed.run import get_args_parser

from abreast import _torch
from abreast.launcher import config_file

DEFAULT_PORT = 29500
_OWN = "abreast launch"
_MAX_PORT = 65535
_REFUSED = ("use_deepspeed", "use_fsdp", "use_megatron_lm", "tpu")
_ALIASES = {  # Accelerate's flags, each with torchrun's name for it and its type
    "num-machines": ("nnodes", str),
    "machine-rank": ("node-rank", int),
    "main-process-ip": ("master-addr", str),
    "main-process-port": ("master-port", int),
}


def fail(program: str, message: str) -> NoReturn:
    """Print an error in one line, and exit with argparse's code."""
    sys.stderr.write(f"{program}: {message}\n")
    raise SystemExit(2)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; use a whole number of at least 1")
    return int(text)


def _make_parser() -> argparse.ArgumentParser:
    """Make a parser whose help lists our flags first, and then torchrun's."""
    torchruns = get_args_parser()
    parser = argparse.ArgumentParser(
        _OWN,
        "%(prog)s [-n N] [options] script.py [args ...]",
        "Run a script on several workers.",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser.error = lambda message: fail(_OWN, f"{message} (see `{_OWN} --help`)")  # type: ignore[method-assign]
    add = parser.add_argument
    add("-n", "--num-workers", type=count, help="workers on this machine; default: one per device, or 1")
    add("--cpu", action="store_true", help="use the CPU even if there is an accelerator")
    add(
        "--mixed-precision", "--mixed_precision", choices=("no", "bf16", "fp16"), help="the default precision"
    )
    add("--config-file", "--config_file", help="a YAML file of `accelerate config`; flags go before it")
    add("--num-processes", "--num_processes", type=count, help="workers on all machines together")
    for name, (other, kind) in _ALIASES.items():
        flags, text = (f"--{name}", f"--{name.replace('-', '_')}"), f"as --{other}"
        add(*flags, dest=other.replace("-", "_"), type=kind, default=argparse.SUPPRESS, help=text)
    add("--multi-gpu", "--multi_gpu", action="store_true", help="fail unless there is an accelerator")
    for name in _REFUSED:
        add(
            *{f"--{name}", f"--{name.replace('_', '-')}"},
            dest=name,
            help=argparse.SUPPRESS,
            action="store_true",
        )
    _torch.add_flags_of(torchruns, parser.add_argument_group("torchrun's flags"))
    seconds = torchruns.get_default("shutdown_timeout") or os.environ.get(
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"
    )
    add(
        "--shutdown-timeout",
        "--shutdown_timeout",
        type=int,
        default=seconds,
        help="seconds from SIGTERM to SIGKILL, and for a save after a failure",
    )
    # Operators such as Kubeflow's give torchrun's flags as variables. Any flag overrides those.
    parser.set_defaults(nproc_per_node=None, master_port=os.environ.get("PET_MASTER_PORT"))
    return parser


def _with_config_file(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse the flags, and take what they leave open from the `--config-file`, if there is one."""
    given = parser.parse_args(argv)
    if given.config_file is None:
        return given
    try:
        settings = config_file.read(given.config_file)
    except ValueError as error:
        fail(_OWN, f"--config_file {given.config_file!r}: {error}")
    if given.num_workers or given.nproc_per_node:
        settings.pop("num_processes", None)
    settings["multi_gpu"] &= not given.cpu
    parser.set_defaults(**settings)
    args = parser.parse_args(argv)
    if args.nnodes == "1" and "rdzv_backend" in settings:
        args.rdzv_backend = given.rdzv_backend
    elif args.rdzv_backend != "static" and not args.rdzv_endpoint:  # only a static one reads the other flags
        args.rdzv_endpoint = f"{args.master_addr}:{args.master_port or DEFAULT_PORT}"
    return args


def parse(argv: Sequence[str]) -> argparse.Namespace:
    args = _with_config_file(_make_parser(), argv)
    for name in _REFUSED:
        if getattr(args, name):
            fail(_OWN, f"--{name} of `accelerate launch` is not supported; leave it out")
    _check_script(args)
    if args.shutdown_timeout < 0:
        fail(_OWN, f"--shutdown-timeout {args.shutdown_timeout} is negative; give 0 or more seconds")
    if args.run_path:
        fail(_OWN, "--run-path is not needed, since scripts always run that way; leave it out")
    _check_place(args)
    args.nproc_per_node = str(_workers_per_machine(args))
    if args.nproc_per_node.lstrip("-").isdecimal() and int(args.nproc_per_node) < 1:
        fail(_OWN, f"--nproc-per-node {args.nproc_per_node} starts no worker; give 1 or more")
    return args


def _check_place(args: argparse.Namespace) -> None:
    sizes = args.nnodes.split(":")
    if len(sizes) > 2 or not all(map(str.isdecimal, sizes)) or not 1 <= int(sizes[0]) <= int(sizes[-1]):
        fail(_OWN, f"--nnodes {args.nnodes} is not valid; give a count of machines, or a range such as 1:4")
    if args.rdzv_backend == "static" and not 0 <= args.node_rank < int(sizes[-1]):
        fail(
            _OWN,
            f"--node-rank {args.node_rank} does not fit --nnodes {args.nnodes}; give the number of machines "
            "with --nnodes, and count their ranks from 0",
        )
    if args.master_port is not None and not 0 <= args.master_port <= _MAX_PORT:
        fail(_OWN, f"--master-port {args.master_port} is not a port; give one up to {_MAX_PORT}")


def _check_script(args: argparse.Namespace) -> None:
    script = args.training_script
    if args.module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(script.partition(".")[0]) is None:
            fail(_OWN, f"there is no module {script!r}; check its name, or install it")
    elif not args.no_python and not os.path.exists(script):
        fail(_OWN, f"the script {script} does not exist; check the path, which starts from {os.getcwd()}")


def _workers_per_machine(args: argparse.Namespace) -> int | str:
    accelerator = None if args.cpu else torch.accelerator.current_accelerator(check_available=True)
    devices = torch.accelerator.device_count() if accelerator and accelerator.type != "mps" else 0
    if args.multi_gpu and not devices:
        fail(
            _OWN,
            "--multi_gpu or the config file asks for an accelerator, and there is none; for the CPU, leave "
            "that out",
        )
    given = [value for value in (args.num_workers, args.num_processes, args.nproc_per_node) if value]
    if len(given) > 1:
        fail(_OWN, "-n, --num_processes and --nproc-per-node all set the number of workers; give one")
    if args.num_processes:
        machines, *others = set(args.nnodes.split(":"))
        if others or not machines.isdecimal() or args.num_processes % max(int(machines), 1):
            fail(
                _OWN,
                f"{args.num_processes} processes do not divide over {args.nnodes} machines; change either",
            )
        return int(args.num_processes // max(int(machines), 1))
    if given:
        return given[0]
    return os.environ.get("PET_NPROC_PER_NODE") or max(devices, 1)
