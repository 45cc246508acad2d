"""Writing a model's whole weights, one tensor at a time, for use outside the run."""

from collections.abc import Callable, Iterator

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
from abreast.weights.peft_merge import MergedModel
from abreast.weights.transformers_files import INDEX, WeightGroup, Weights


def export(workers: WorkerGroup, model: torch.nn.Module, root: AnyPath, merge: bool) -> None:
    """Write a model's weights into `root`, or without `merge` a PEFT model's adapters. All call it."""
    model = transformers_files.plain_module(model)
    with workers.fail_together(Call(Op.SAVE, "export")):
        check_loaded(model, "export")
        merged = MergedModel(workers, model) if merge else None
    if merged is not None:
        _export_weights(workers, merged.base, merged.weights, merged.assemble, root)
        return
    if not peft_export.has_adapters(model):
        weights = model.state_dict(keep_vars=True)
        _export_weights(workers, model, weights, lambda tensor: assemble(workers, tensor, 0), root)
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


def _export_weights(
    workers: WorkerGroup,
    model: torch.nn.Module,
    weights: Weights,
    make_whole: Callable[[torch.Tensor], torch.Tensor],
    root: AnyPath,
) -> None:
    """Write `model.safetensors`, and for a transformers model its configuration too."""
    with workers.fail_together(Call(Op.SAVE, "laying out an export")):
        groups = transformers_files.groups_for_file(model, _checked(weights))
        groups.sort(key=lambda group: -max(t.dtype.itemsize for t in group.in_file.values()))  # for alignment
        file = TensorFile({name: t for group in groups for name, t in group.in_file.items()}, keep_order=True)
    wholes = ({name: make_whole(t) for name, t in group.in_model.items()} for group in groups)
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


def _checked(state: Weights) -> Weights:
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_sparse or value.is_meta:
            raise CheckpointError(
                f"cannot export {key}: safetensors holds only dense tensors with values; use run.save"
            )
    return {transformers_files.plain_name(key): value for key, value in state.items()}


def _converted(groups: list[WeightGroup], wholes: Iterator[Weights]) -> Iterator[torch.Tensor]:
    for group in groups:
        yield from group.convert(next(wholes)).values()
