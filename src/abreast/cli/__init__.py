"""The `abreast` command."""

import importlib
import sys

from abreast import __version__
from abreast.launcher.arguments import fail

_COMMANDS = {
    "launch": ("abreast.launcher.job", "run a script on several workers"),
    "verify": ("abreast.cli.verify", "check that a script gives the same weights on 1 worker and on several"),
    "doctor": ("abreast.cli.doctor", "show the devices and the link, and whether compression would pay"),
    "inspect": ("abreast.cli.inspect", "list the checkpoints in a folder, and check their checksums"),
    "export": ("abreast.cli.export", "write the models of a checkpoint as whole safetensors files"),
}


def main() -> int:
    command, *rest = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print("usage: abreast COMMAND [--help] ...\n")
        for name, (_, summary) in _COMMANDS.items():
            print(f"  {name:<7}  {summary}")
        return 0
    if command == "--version":
        print(__version__)
        return 0
    if command not in _COMMANDS:
        fail("abreast", f"{command!r} is not a command; use one of {', '.join(_COMMANDS)}")
    return int(importlib.import_module(_COMMANDS[command][0]).main(rest))
