"""Writing a model's whole weights, one tensor at a time, for use outside the run."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from abreast.checkpoint import adapter_export, files, huggingface, tree
from abreast.checkpoint.checks import check_loaded
from abreast.checkpoint.folder import WEIGHTS
from abreast.checkpoint.huggingface import INDEX, Group, Weights
from abreast.checkpoint.writing import partial_folder, writing
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.assembly import assemble
from abreast.errors import CheckpointError, warn


def export(workers: WorkerGroup, model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Worker 0 writes a PEFT model's adapters in `folder`, and all weights of any other model."""
    root, model = Path(folder).expanduser(), huggingface.plain_module(model)
    with workers.fail_together(Call(Op.SAVE, "export")):
        check_loaded(model, "export")
    if not adapter_export.has_adapters(model):
        _export_weights(workers, model, root)
        return
    replacements = adapter_export.assemble_saved(workers, model)
    with (
        partial_folder(workers, root, "an export") as partial,
        workers.fail_together(Call(Op.SAVE, "writing adapters"), patient=True),
        writing(root, "an export"),
    ):
        if workers.rank == 0:
            adapter_export.write(model, replacements, partial)
            _move_out(partial)


def _export_weights(workers: WorkerGroup, model: torch.nn.Module, root: Path) -> None:
    """`model.safetensors`, and a transformers model's configuration."""
    with workers.fail_together(Call(Op.SAVE, "laying out an export")):
        groups = huggingface.groups_for_file(model, _weights_of(model))
        groups.sort(key=lambda group: -max(t.dtype.itemsize for t in group.in_file.values()))  # to align all
        outline: tree.Tensors = {name: t for group in groups for name, t in group.in_file.items()}
        header = files.safetensors_header(outline)
    wholes = ({name: assemble(workers, t, 0) for name, t in group.in_model.items()} for group in groups)
    with (
        partial_folder(workers, root, "an export") as partial,
        workers.fail_together(Call(Op.SAVE, "writing an export"), patient=True),
    ):
        try:
            if workers.rank == 0:
                with writing(root, "an export"):
                    huggingface.write_configuration(model, partial)
                    files.write(
                        partial / WEIGHTS, files.safetensors_chunks(header, _converted(groups, wholes))
                    )
                    _move_out(partial)
        finally:
            for _ in groups:  # every worker assembles every tensor, whatever became of the file
                next(wholes, None)
    if workers.rank == 0 and (root / INDEX).exists():
        warn(f"{root} also has older weights, which some tools prefer; delete {INDEX} and the files it names")


def _weights_of(model: torch.nn.Module) -> Weights:
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_sparse or value.is_meta:
            raise CheckpointError(
                f"cannot export {key}: safetensors holds only dense tensors with values; use run.save"
            )
    return {huggingface.plain_name(key): value for key, value in state.items()}


def _converted(groups: list[Group], wholes: Iterator[Weights]) -> Iterator[torch.Tensor]:
    for group in groups:
        yield from group.convert(next(wholes)).values()


def _move_out(partial: Path) -> None:
    """The weights go last: in a new folder, they show that the export is complete."""
    places = {
        file: partial.parent / file.relative_to(partial) for file in partial.rglob("*") if file.is_file()
    }
    for file, place in places.items():  # what can fail comes before the first move
        files.sync(file)
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_dir():
            raise CheckpointError(f"{place} is a folder; move it away, or export to another place")
    for file in sorted(places, key=lambda file: (file.suffix == ".safetensors", -len(file.parts))):
        file.replace(places[file])
    for parent in {place.parent for place in places.values()} | {partial.parent}:
        files.sync(parent)
