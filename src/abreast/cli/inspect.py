"""`abreast inspect`: list the checkpoints in a folder, newest first, and check every checksum.

It changes nothing. The exit code is 1 if a checkpoint is damaged or cannot be read.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.checkpoint.format import catalog, decode
from abreast.checkpoint.storage import Damaged, files, find_folder, manifests, pruning
from abreast.checkpoint.storage.remote import AnyPath
from abreast.cli import output
from abreast.cli.output import counted
from abreast.errors import CheckpointError

_NAME = "abreast inspect"
_SHARDED_KINDS = {  # by the key of the state under which a tensor lies
    "models": "weights",
    "parameters": "weights",
    "optimizers": "optimizer state",
    "registered": "registered objects",
    "compressor": "compressor state",
}

_Lines = Iterator[tuple[str, str]]  # the label and the text of each


def main(argv: Sequence[str]) -> int:
    parser = output.CommandParser(_NAME, __doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a folder of checkpoints, or one of them")
    folder, all_are_whole = parser.parse_args(argv).folder, True
    with output.errors_as_one_line(_NAME):
        for number, (path, verdict, lines) in enumerate(_examine_all(find_folder(folder))):
            all_are_whole &= verdict == "whole"
            if number:
                output.say("")
            output.say(f"{path}: {verdict}")
            for label, text in lines:
                output.say(f"  {label:<12} {text}")
    return 0 if all_are_whole else 1


def _examine_all(root: AnyPath) -> Iterator[tuple[AnyPath, str, list[tuple[str, str]]]]:
    """Examine each checkpoint. Leave out those that are pruned meanwhile, and look again if all are."""
    is_any_left = False
    while not is_any_left:
        for path in catalog.checkpoints_at(root):
            verdict, lines = _examine(path)
            if verdict == "whole" or not pruning.is_gone(path):
                is_any_left = True
                yield path, verdict, lines


def _examine(path: AnyPath) -> tuple[str, list[tuple[str, str]]]:
    """Return the verdict on a checkpoint, and the lines that describe as much of it as can be trusted."""
    lines: list[tuple[str, str]] = []
    try:
        manifest = catalog.read_manifest(path)
        lines += _manifest_lines(manifest)
        if faults := list(_fault_lines(path, manifest)):
            return "damaged", lines + faults
        state = decode.read(path, manifest)
    except Damaged as damage:
        return "damaged", [*lines, ("fault", str(damage))]
    except CheckpointError as error:
        return "unreadable", [*lines, ("fault", str(error))]
    return "whole", [*lines, *_state_lines(state)]


def _fault_lines(path: AnyPath, manifest: dict[str, Any]) -> _Lines:
    for name, entry in manifest["files"].items():
        try:
            files.verify(path, name, entry)
        except Damaged as damage:
            yield "fault", str(damage)


def _manifest_lines(manifest: dict[str, Any]) -> _Lines:
    yield "step", str(manifest["step"])
    yield "size", output.size(sum(entry["bytes"] for entry in manifest["files"].values()))
    yield "format", f"version {manifest['version']}"
    if not manifests.is_finite(manifest):
        yield "weights", "not finite, so a load prefers an older checkpoint"
    if manifest.get("owner"):
        yield "owner", str(manifest["owner"])
    keys = (name.partition("/")[0] for name in manifest.get("sharded") or ())
    if kinds := collections.Counter(_SHARDED_KINDS.get(key, key) for key in keys):
        what = ", ".join(f"{kind} ({counted(number, 'tensor')})" for kind, number in kinds.items())
        yield "sharded", f"{what}, in {counted(len(catalog.shard_files(manifest)), 'part file')}"
    else:
        yield "sharded", "nothing"


def _state_lines(state: Mapping[str, Any]) -> _Lines:
    others: Iterable[tuple[str, str]] = ()
    if "workers" in state:
        writer, others = f"Run, on {counted(len(state['workers']), 'worker')}", _run_lines(state)
    elif "accelerator" in state:
        writer = "Accelerator.save_state, on the main process"
        others = _accelerator_lines(state["accelerator"])
    elif "random" in state:
        writer = "Accelerator.save_state, for the random state of one other process"
    else:
        writer = "Trainer, for the state that the stock files cannot hold"
    yield "written by", writer
    yield from _model_lines(state)
    yield from others


def _model_lines(state: Mapping[str, Any]) -> _Lines:
    for number, model in enumerate(state["models"]):
        text = output.tensors_and_values(model.values())
        if frozen := output.frozen_parameters(state, number):
            text += f"; left out: {frozen}"
        yield f"model {number}", text
    if state.get("parameters"):
        yield "parameters", f"{output.tensors_and_values(state['parameters'].values())}, outside the models"


def _run_lines(state: Mapping[str, Any]) -> _Lines:
    for number, optimizer in enumerate(state["optimizers"]):
        yield f"optimizer {number}", f"{optimizer['class']}, for {_members(optimizer['groups'])}"
    for number, scheduler in enumerate(state["schedulers"]):
        yield f"scheduler {number}", str(scheduler["class"])
    workers = state["workers"]
    for number, copies in enumerate(zip(*(worker["loaders"] for worker in workers), strict=True)):
        # As in a resume, the worker that has come least far counts.
        epoch, position = min((copy["state"]["epoch"], copy["state"]["position"]) for copy in copies)
        place = f"after {counted(position, 'batch')}" if position else "at its start"
        yield f"loader {number}", f"epoch {epoch}, {place}"
    if names := {*state["registered"], *(name for worker in workers for name in worker["registered"])}:
        yield "registered", ", ".join(sorted(map(str, names)))


def _accelerator_lines(saved: Mapping[str, Any]) -> _Lines:
    """Describe a state of `save_state`, which has no classes, no names and no place inside an epoch."""
    for number, optimizer in enumerate(saved["optimizers"]):
        yield f"optimizer {number}", f"for {_members(optimizer.get('param_groups', []))}"
    if saved["schedulers"]:
        yield "schedulers", str(len(saved["schedulers"]))
    for number, loader in enumerate(saved["loaders"]):
        yield f"loader {number}", f"epoch {loader['iteration']}"
    if saved["registered objects"]:
        yield "registered", counted(len(saved["registered objects"]), "object")


def _members(groups: Sequence[Mapping[str, Any]]) -> str:
    num_parameters = sum(len(group["params"]) for group in groups)
    return f"{counted(num_parameters, 'parameter')} in {counted(len(groups), 'group')}"
