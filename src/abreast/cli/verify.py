"""`abreast verify`: does a script train the same weights on 1 worker and on several?"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from abreast.cli.output import CommandParser
from abreast.cli.verify_causes import LAYOUT_CAUSES, explain_gradients
from abreast.launcher.arguments import count, fail
from abreast.launcher.script_worker import PARENT

_NAME = "abreast verify"
_STEP_TOLERANCE = 0.05  # of a weight's change, where the gradients agree


def main(argv: Sequence[str]) -> int:
    parser = CommandParser(_NAME, __doc__)
    parser.add_argument("-n", "--num-workers", type=count, default=2, help="default: 2")
    parser.add_argument("--updates", type=count, default=8, help="how many to compare; default: 8")
    parser.add_argument("--no-dropout", action="store_true", help="switch dropout off in both runs")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is an accelerator")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    args = parser.parse_args(argv)
    if not os.path.exists(args.script):
        fail(_NAME, f"the script {args.script} does not exist; check the path")
    if args.num_workers < 2:
        fail(_NAME, "there is nothing to compare 1 worker with; use -n 2 or more")

    with tempfile.TemporaryDirectory(prefix="abreast-") as scratch:
        folders = [Path(scratch, str(workers)) for workers in (1, args.num_workers)]
        for folder in folders:
            if not _record(args, folder):
                return 1
        facts = {
            fact for path in Path(scratch).glob("*/facts-*.json") for fact in json.loads(path.read_text())
        }
        for note in _notes(facts, args.no_dropout):
            print(note)
        if args.no_dropout:
            facts.discard("dropout")
        return _compare(folders, facts)


def _record(args: argparse.Namespace, folder: Path) -> bool:
    print(f"Running {args.script} on {folder.name} worker(s)", flush=True)
    command = [sys.executable, "-m", "abreast", "launch", "-n", folder.name, *["--cpu"] * args.cpu]
    command += ["-m", "abreast.cli.verify_worker", str(folder.parent), str(args.num_workers)]
    command += [str(args.updates), str(not args.no_dropout)]
    result = subprocess.run(
        [*command, args.script, *args.args],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {PARENT: str(os.getpid())},
    )
    if result.returncode:
        print(result.stdout.decode(errors="replace")[-6000:])
        print(f"FAILED: the script did not run on {folder.name} worker(s); its output is above")
    elif not (folder / "0.pt").exists():
        print(
            "FAILED: the script made no update; it must use abreast.hf, or prepare its optimizer with a Run"
        )
    return not result.returncode and (folder / "0.pt").exists()


def _notes(facts: set[str], switched_off: bool) -> list[str]:
    notes = ["Dropout: none was seen, so nothing was changed."]
    if "dropout" in facts:
        notes = [f"Dropout: {'switched off' if switched_off else 'left on'} in both runs."]
    if "compression" in facts:
        notes.append("Compression: switched off in both runs, since it is lossy.")
    if "trainer" in facts:
        notes.append("Trainer: both runs have global_batch_size, or else the global batch of the second.")
    if "checkpoints" in facts:
        notes.append("Checkpoints: none was read or written; both runs started afresh.")
    return notes


def _compare(folders: list[Path], facts: set[str]) -> int:
    counts = [len(list(folder.glob("*.pt"))) for folder in folders]
    for index in range(min(counts)):
        one, many = (torch.load(folder / f"{index}.pt", mmap=True) for folder in folders)
        if difference := _difference(one, many, facts, first=index == 0) or _difference_in_bits(one, many):
            name, what, cause = difference
            print(f"DIFFERENT at update {one['update']}, in {name}: {what}\n{cause}")
            for fact, other_cause in LAYOUT_CAUSES.items():
                if fact in facts:
                    print(other_cause)
            return 1
    if counts[0] != counts[1]:
        print(f"DIFFERENT: {counts[0]} optimizer steps on 1 worker, {counts[1]} on {folders[1].name}")
        print("Likely cause: a batch size or a step count that depends on the number of workers.")
        return 1
    how = "bit for bit" if one["bitwise"] else "up to rounding"
    print(f"SAME: the first {one['update']} updates agree on 1 and {folders[1].name} workers, {how}.")
    return 0


def _difference(
    one: dict[str, Any], many: dict[str, Any], facts: set[str], first: bool
) -> tuple[str, str, str] | None:
    """Return the first parameter that differs between two records, what differs, and why; or None."""
    if many["drifted"]:
        cause = "Likely cause: replicas that drifted. Change weights and rates alike on all workers."
        return many["drifted"], "the workers no longer hold the same values", cause
    for name in {**one["before"], **many["before"]}:
        a, b = one["before"].get(name), many["before"].get(name)
        if a is None or b is None or a.shape != b.shape:
            return (
                name,
                "it is missing from one run, or has another shape",
                "Likely cause: a model that depends on the worker count.",
            )
        if first and _norm(a - b) > _tolerance(a, False) * _norm(a):
            cause = "Likely cause: an unseeded model. Call torch.manual_seed before building it."
            return name, "the weights differ before training starts", cause

    whole = math.hypot(*map(_norm, one["gradients"].values()))
    for name in {**one["gradients"], **many["gradients"]}:
        a, b = (run["gradients"].get(name, torch.zeros_like(run["before"][name])) for run in (one, many))
        # Some gradients, such as that of a bias before BatchNorm, are nothing but rounding.
        size, gap = _norm(a) + 0.01 * whole, _norm(a - b)
        if not math.isfinite(whole) and one["reduced"]:
            return None  # both runs may skip an overflow, or only one
        tolerance = _tolerance(a, one["reduced"])
        if not gap <= tolerance * size:
            cause = explain_gradients(one, many, facts, tolerance)
            return name, f"the gradients differ by {gap / size:.1%}", cause
    for name, a in one["buffers"].items():
        b = many["buffers"].get(name, a)
        if a.shape != b.shape or _norm(a - b) > _tolerance(a, one["reduced"]) * max(_norm(a), 1):
            cause = "No cause was seen. Look for code that computes a buffer from one worker's share."
            return name, "the gradients agree, but this buffer does not", cause
    for name, gradient in one["gradients"].items():
        sure = (gradient - many["gradients"].get(name, 0)).abs() < 0.001 * gradient.abs()
        a, b = ((run["after"][name] - run["before"][name]).mul_(sure) for run in (one, many))
        rounding = 2 * torch.finfo(a.dtype).eps * _norm(one["after"][name] * sure)
        if _norm(gradient) > 1e-4 * whole and _norm(a - b) > _STEP_TOLERANCE * _norm(a) + rounding:
            cause = "Likely cause: a learning rate or schedule that depends on the number of workers."
            return name, "the gradients agree, but the optimizer's steps do not", cause
    return None


def _difference_in_bits(one: dict[str, Any], many: dict[str, Any]) -> tuple[str, str, str] | None:
    if not one["bitwise"]:
        return None
    cause = (
        "No cause was seen for this rounding, which bitwise=True rules out. The script may add up its "
        "chunks' values by hand or with torch.distributed, where run.meter() would not round, or compute on "
        "a whole share, or compute the first weights on several threads, before it makes the Run."
    )
    parts = {"before": "weights", "gradients": "gradients", "buffers": "buffers", "after": "updated weights"}
    for part, what in parts.items():
        for name, a in one[part].items():
            b = many[part].get(name)
            if b is None or not torch.allclose(a, b, rtol=0, atol=0, equal_nan=True):
                return name, f"the {what} agree up to rounding, but not bit for bit", cause
    return None


def _tolerance(like: torch.Tensor, reduced_precision: bool) -> float:
    if reduced_precision or like.dtype.itemsize < 4:
        return 0.05
    return 1e-6 if like.dtype == torch.float64 else 2e-3


def _norm(tensor: torch.Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor, dtype=wide))
