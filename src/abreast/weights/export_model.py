"""Writing a model's whole weights, one tensor at a time, for use outside the run."""

from collections.abc import Iterator

import torch

from abreast.checkpoint.format.catalog import WEIGHTS
from abreast.checkpoint.format.tensor_files import TensorFile
from abreast.checkpoint.state.checks import check_loaded
from abreast.checkpoint.storage import files, shared_draft, writing
from abreast.checkpoint.storage.remote import AnyPath
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.unshard import assemble
from abreast.errors import CheckpointError, warn
from abreast.weights import peft_export, transformers_files
from abreast.weights.transformers_files import INDEX, WeightGroup, Weights


def export(workers: WorkerGroup, model: torch.nn.Module, root: AnyPath) -> None:
    """Write a PEFT model's adapters into `root`, or all weights of any other model. Every worker calls it."""
    model = transformers_files.plain_module(model)
    with workers.fail_together(Call(Op.SAVE, "export")):
        check_loaded(model, "export")
    if not peft_export.has_adapters(model):
        _export_weights(workers, model, root)
        return
    replacements = peft_export.assemble_saved(workers, model)
    with (
        shared_draft(workers, root, "an export", of_folder=True) as (draft, in_draft),
        workers.fail_together(Call(Op.SAVE, "writing adapters"), patient=True),
        writing(root, "an export", in_draft),
    ):
        if draft is not None:
            peft_export.copy_model_card(root, in_draft)
            peft_export.write(model, replacements, in_draft)
            files.sync_all(in_draft)
            with writing(root, "an export"):  # from here on, an error about any file is ours to explain
                draft.commit()


def _export_weights(workers: WorkerGroup, model: torch.nn.Module, root: AnyPath) -> None:
    """Write `model.safetensors`, and for a transformers model its configuration too."""
    with workers.fail_together(Call(Op.SAVE, "laying out an export")):
        groups = transformers_files.groups_for_file(model, _weights_of(model))
        groups.sort(key=lambda group: -max(t.dtype.itemsize for t in group.in_file.values()))  # for alignment
        file = TensorFile({name: t for group in groups for name, t in group.in_file.items()}, keep_order=True)
    wholes = ({name: assemble(workers, t, 0) for name, t in group.in_model.items()} for group in groups)
    with (
        shared_draft(workers, root, "an export", of_folder=True) as (draft, in_draft),
        workers.fail_together(Call(Op.SAVE, "writing an export"), patient=True),
    ):
        try:
            if draft is not None:
                with writing(root, "an export"):
                    transformers_files.write_configuration(model, in_draft)
                    files.sync_all(in_draft)
                    file.write(draft.for_large_files() / WEIGHTS, _converted(groups, wholes))
                    draft.commit()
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
    return {transformers_files.plain_name(key): value for key, value in state.items()}


def _converted(groups: list[WeightGroup], wholes: Iterator[Weights]) -> Iterator[torch.Tensor]:
    for group in groups:
        yield from group.convert(next(wholes)).values()
