"""`abreast export`: write the models of the newest whole checkpoint as whole safetensors files.

It starts no workers, and needs neither the models' code nor the memory to hold them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from abreast.checkpoint.format import catalog, decode
from abreast.checkpoint.storage import find_folder, use_newest
from abreast.checkpoint.storage.manifests import Manifest
from abreast.checkpoint.storage.remote import AnyPath
from abreast.cli import output
from abreast.comm import WorkerGroup
from abreast.errors import CheckpointError
from abreast.weights import export_checkpoint
from abreast.weights.transformers_files import INDEX

_NAME = "abreast export"
_warn = functools.partial(output.warn, _NAME)


def main(argv: Sequence[str]) -> int:
    parser = output.CommandParser(_NAME, __doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a folder of checkpoints, or one of them")
    parser.add_argument(
        "out",
        metavar="OUT",
        help="a folder for model.safetensors, model_1.safetensors and so on, "
        "or a file whose name ends in .safetensors, for the first model alone",
    )
    args = parser.parse_args(argv)
    with output.errors_as_one_line(_NAME):
        _export(find_folder(args.folder), find_folder(args.out))
    return 0


def _export(source: AnyPath, out: AnyPath) -> None:
    is_one_file = out.name.endswith(".safetensors")
    first = out if is_one_file else out / export_checkpoint.file_name(0)
    if first.parent.exists() and not first.parent.is_dir():
        raise CheckpointError(f"{first.parent} is a file; give a folder, or a name that ends in .safetensors")
    export_checkpoint.check_outside_checkpoints(first)  # before the checksums, which may take minutes
    alone, warnings = WorkerGroup(None, torch.device("cpu")), list[str]()
    write = functools.partial(_write, first, is_one_file)
    use_newest(alone, source, catalog.checkpoints_at, catalog.read_manifest, write, warnings.append)
    for warning in warnings:
        _warn(warning)


def _write(first: AnyPath, is_one_file: bool, path: AnyPath, manifest: Manifest) -> None:
    """Write a checkpoint's first model as `first`, and unless `is_one_file`, its others beside that."""
    root, state = first.parent, decode.read(path, manifest)
    if not (num_models := len(state["models"])):
        raise CheckpointError(f"{path} holds no model; give the checkpoint of a run that prepared one")
    names = (
        [first.name] if is_one_file else [export_checkpoint.file_name(number) for number in range(num_models)]
    )
    content = {name: _weights_of(state, number) for number, name in enumerate(names)}
    export_checkpoint.write(root, content)
    for name, weights in content.items():
        output.say(f"wrote {root / name}: {output.tensors_and_values(weights.values())}, from {path}")
    if len(names) < num_models:
        _warn(f"only the first of {num_models} models was written; give a folder as OUT to get them all")
    if state.get("parameters"):
        _warn(f"left out, because they belong to no model: {', '.join(state['parameters'])}")
    if not is_one_file:
        for older in (root / INDEX, root / export_checkpoint.file_name(num_models)):
            if older.exists():
                _warn(f"{older} is not of this export; delete it if it is left from an older one")


def _weights_of(state: Mapping[str, Any], number: int) -> export_checkpoint.Weights:
    """Return the weights of one model that can be written, and warn of the others."""
    weights, unfit = export_checkpoint.select_exportable(state["models"][number])
    for key, reason in unfit.items():
        _warn(f"{key} of model {number} is left out, because safetensors cannot hold it: it is {reason}")
    if frozen := output.frozen_parameters(state, number):
        _warn(
            f"model {number} was saved with frozen=False, which left out {frozen}; load the weights that "
            "the run began with, and then this export with strict=False"
        )
    return weights
