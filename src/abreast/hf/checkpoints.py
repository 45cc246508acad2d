"""The Trainer's checkpoints: the stock files, in a folder that appears whole or not at all."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from abreast._util import rng, shards
from abreast._util.overrides import replaced
from abreast._util.parameters import are_finite, trained
from abreast.checkpoint.format import catalog
from abreast.checkpoint.format.tensor_files import replaced_weights
from abreast.checkpoint.storage import (
    AnyPath,
    Location,
    RemotePath,
    files,
    find_folder,
    shared_draft,
    writing,
)
from abreast.comm import Call, Op, WorkerGroup
from abreast.errors import warn
from abreast.hf import checkpoint_folders, rollouts
from abreast.hf.checkpoint_folders import OPTIMIZER, OUTSIDE, PLACE, RANDOM, REFERENCE
from abreast.hf.epochs import TrainerEpochs, TrainerPlace, set_random
from abreast.hf.mirror import OutputMirror
from abreast.hf.updates import UpdateReplay
from abreast.run import supervision
from abreast.run.run import Run
from abreast.weights import peft_export

_WHAT = "a checkpoint"


def saved_state(checkpoint: str | None) -> dict[str, Any]:
    """Read `global_batch_size` and the place from a checkpoint. The stock Trainer has written neither."""
    if checkpoint is None or not Path(checkpoint, PLACE).exists():
        return {}
    return json.loads(Path(checkpoint, PLACE).read_bytes())  # type: ignore[no-any-return]


def saved_place(checkpoint: str | None) -> TrainerPlace | None:
    fields = {name: value for name, value in saved_state(checkpoint).items() if name in TrainerPlace._fields}
    return TrainerPlace(**fields) if fields else None


def stock_workers(checkpoint: str) -> int:
    """Count the processes that wrote a stock checkpoint, by their files of random states."""
    return len(list(Path(checkpoint).glob("rng_state_*.pth"))) or 1


def read_random(checkpoint: str | None) -> dict[str, Any]:
    """Read a checkpoint's generator states, with our entries if we wrote it. There may be none."""
    for name in (RANDOM, "rng_state_0.pth"):
        if checkpoint is not None and Path(checkpoint, name).exists():
            with safe_globals():
                return torch.load(Path(checkpoint, name), "cpu", weights_only=True)  # type: ignore[no-any-return]
    return {}


class CheckpointMixin:
    """The part of `TrainerMixin` that writes and reads files. Its methods override the Trainer's."""

    run: Run
    global_batch_size: int
    _epochs: TrainerEpochs | None
    _updates: UpdateReplay | None
    _begun_loaders: set[str]  # the names of the kept loaders for evaluation that have had a pass
    args: Any
    model: Any
    state: Any
    optimizer: Any
    lr_scheduler: Any
    save_model: Callable[..., None]
    _mirror: OutputMirror
    _after_on_save: contextlib.ExitStack | None = None  # what is left to do for the latest checkpoint
    _written_at: AnyPath | None = None  # where the workers write their parts of the running one
    _saved_last: AnyPath | None = None
    _resumed: AnyPath | None = None  # of which the stock methods may get a local copy

    @property
    def _stock(self) -> Any:
        return super()

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        """Have the stock method write into a draft, and leave what concerns other checkpoints to us."""
        if not supervision.current().keeps_checkpoints():
            return
        self._accept_changes_to_checkpoint()
        self.run.integration.check_replicas()
        output_dir, workers = self._stock._get_output_dir(trial), self.run.integration.workers
        root = self._mirror.real(output_dir)
        final = root / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        best = root / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        weights = trained(self.model.parameters(), [self.optimizer] if self.optimizer else [])
        is_finite = are_finite(weights, workers.rank, workers.size)
        with workers.fail_together(Call(Op.SAVE, "looking for the best")):
            has_best = best == final or (self.run.is_main and best.exists())
        everyone = workers.all_gather_object(Call(Op.SAVE, "finite"), (is_finite, has_best))
        save_model = self.save_model

        def save_model_together(*args: Any, **options: Any) -> None:
            """Save the model, and raise an error on all workers, since collectives follow."""
            with workers.fail_together(Call(Op.SAVE, "writing the model"), patient=True):
                save_model(*args, **options)

        with shared_draft(workers, root, _WHAT) as (draft, partial):
            written = partial / final.name
            with workers.fail_together(Call(Op.SAVE, "checking the folder")):
                if draft is not None:
                    draft.check_moves_folders()
                    draft.for_large_files(f"{final.name}/{checkpoint_folders.MANIFEST}")
            with (
                workers.fail_together(Call(Op.SAVE, "writing"), patient=True),
                writing(root, _WHAT, partial),
                replaced(
                    self,
                    _get_output_dir=lambda trial=None: str(partial),
                    save_model=save_model_together,
                    _written_at=final if isinstance(final, RemotePath) else written,
                ),
                replaced(self.args, push_to_hub=False, save_total_limit=None),
                replaced(self.state, best_global_step=None),
            ):
                self._stock._save_checkpoint(model, trial)
            with workers.fail_together(Call(Op.SAVE, "publishing"), patient=True), writing(root, _WHAT):
                if everyone[0][1]:
                    is_remote = isinstance(best, RemotePath)
                    self.state.best_model_checkpoint = (
                        str(best) if is_remote else os.path.join(output_dir, best.name)
                    )
                self._after_on_save = later = contextlib.ExitStack()
                if draft is not None:
                    self._describe(written)
                    checkpoint_folders.seal(written, all(finite for finite, _ in everyone.values()))
                    draft.commit(obsolete=checkpoint_folders.replaced_files(final, written))
                    later.enter_context(self._mirror.showing(final, written))
                    later.callback(self._accept_changes, final)
        self._saved_last = final.absolute()
        if self.args.push_to_hub:
            self._stock._push_from_checkpoint(str(final))
        with workers.fail_together(Call(Op.SAVE, "pruning"), patient=True):
            if self.run.is_main and (self.args.save_total_limit or 0) > 0:
                checkpoint_folders.prune(final, self.args.save_total_limit, self.state.best_model_checkpoint)

    def _accept_changes_to_checkpoint(self) -> None:
        """Update the manifest after `on_save`, since what subclasses and callbacks change is no damage."""
        later, self._after_on_save = self._after_on_save, None
        if later is not None:
            workers = self.run.integration.workers
            workers.barrier(Call(Op.SAVE, "after on_save"))
            with workers.fail_together(Call(Op.SAVE, "manifest"), patient=True):
                later.close()

    def _accept_changes(self, checkpoint: AnyPath) -> None:
        if isinstance(local := self._mirror.local(checkpoint), Path):
            with writing(checkpoint, _WHAT):
                checkpoint_folders.accept_changes(local)

    def _describe(self, checkpoint: Path) -> None:
        self.state.save_to_json(checkpoint / TRAINER_STATE_NAME)
        (checkpoint / PLACE).write_text(json.dumps(self._place()))

    def _place(self) -> dict[str, Any]:
        place = {} if self._epochs is None else self._epochs.place._asdict()
        return {"global_batch_size": self.global_batch_size, **place}

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        """Take over the stock method's last pruning, which deletes folders in place, file by file."""

        def prune_and_list_none(output_dir: str, best_model_checkpoint: str | None) -> list[str]:
            if self.run.is_main and best_model_checkpoint is not None and self.args.save_total_limit == 1:
                checkpoint_folders.prune_all_but(self._mirror.real(output_dir), best_model_checkpoint)
            return []

        with replaced(transformers.trainer, sort_checkpoints=prune_and_list_none):
            return self._stock._finalize_training(*args, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Commit the model's files together. For a sharded model, every worker must call it."""
        if not supervision.current().keeps_checkpoints():
            return
        folder = self._mirror.real(self.args.output_dir if output_dir is None else output_dir)
        is_collective = self._is_sharded and state_dict is None
        if not is_collective and not self.run.is_main:
            return
        workers = self.run.integration.workers if is_collective else WorkerGroup(None, self.run.device)
        by_parts = is_collective and self._goes_by_parts
        with shared_draft(workers, folder, "a model", of_folder=True, purpose="a model") as (draft, partial):
            with workers.fail_together(Call(Op.SAVE, "copying the model card")), writing(folder, "a model"):
                if draft is not None and peft_export.has_adapters(self.model):
                    peft_export.copy_model_card(folder, partial)
            if by_parts:
                self.run.export(self.model, partial)
            with (
                self.run.gathered(self.model) if is_collective and not by_parts else contextlib.nullcontext(),
                workers.fail_together(Call(Op.SAVE, "writing a model"), patient=True),
                writing(folder, "a model", partial),
                replaced(
                    self.args, output_dir=self._mirror.as_given(self.args.output_dir)
                ),  # they are saved too
            ):
                if draft is not None:
                    if by_parts:
                        self._save_beside_weights(partial)
                    else:
                        self._stock._save(str(partial), state_dict)
                    files.sync_all(partial)
                    draft.commit(obsolete=replaced_weights(folder, partial))
                    if isinstance(folder, Path):
                        checkpoint_folders.accept_changes(folder)

    def _save_beside_weights(self, folder: Path) -> None:
        torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if (tokenizer := self._stock_tokenizer()) is not None:
            tokenizer.save_pretrained(str(folder))

    def _stock_tokenizer(self) -> Any:
        trainer: Any = self
        own = trainer.processing_class
        return getattr(trainer.data_collator, "tokenizer", None) if own is None else own

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # This comes first, since a worker that fails below would miss its collectives.
        inner = self.run.integration.save_optimizers((self._written_at or Path(output_dir)) / OPTIMIZER)
        if self.run.is_main and isinstance(inner, RemotePath):  # so that our manifest can list it
            files.copy(inner / catalog.MANIFEST, Path(output_dir, OPTIMIZER, inner.name, catalog.MANIFEST))
        if (reference := self._moving_reference) is not None:
            self.run.export(reference, Path(output_dir, REFERENCE))
        if self.run.is_main and (outside := self._parameters_outside_model()):
            torch.save([own.detach().to("cpu", copy=True) for own in outside], Path(output_dir, OUTSIDE))
        if not self.run.integration.shards_optimizers:
            self._stock._save_optimizer_and_scheduler(output_dir)
        elif self.run.is_main:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    @property
    def _moving_reference(self) -> torch.nn.Module | None:
        """TRL's reference model, if it follows the policy, and so must be saved."""
        return getattr(self, "ref_model", None) if getattr(self.args, "sync_ref_model", False) else None

    def _parameters_outside_model(self) -> list[torch.Tensor]:
        """List the optimizer's parameters that are not the model's, which the stock Trainer does not save."""
        inside = set(self.model.parameters())
        stepped = [own for group in self.optimizer.param_groups for own in group["params"]]
        return [own for own in stepped if own not in inside and not shards.is_sharded(own)]

    def _load_parameters_outside_model(self, checkpoint: str) -> None:
        outside, file = self._parameters_outside_model(), Path(checkpoint, OUTSIDE)
        saved = torch.load(file, weights_only=True) if file.exists() else []
        if [own.shape for own in outside] == [old.shape for old in saved]:
            with torch.no_grad():
                for own, old in zip(outside, saved, strict=True):
                    own.copy_(old)
        elif outside:
            warn(
                f"the optimizer trains {len(outside)} parameter(s) outside the model, and {checkpoint} "
                "lacks them, so they start afresh; load them yourself, or make them part of the model"
            )

    def _save_rng_state(self, output_dir: str) -> None:
        """Write one file, as one process would. Between batches, all workers' generators are alike."""
        if self.run.is_main:
            torch.save(self._random_state(), Path(output_dir, RANDOM))

    def _random_state(self) -> dict[str, Any]:
        state = rng.get_state(self.run.device)
        state["cpu"] = state.pop("torch")
        if self._epochs is not None:
            state |= self._epochs.generators()
        if self._updates is not None and self._updates.rollouts is not None:
            state[rollouts.SAVED] = self._updates.rollouts.state_dict()
        return state | {"abreast_begun_loaders": sorted(self._begun_loaders)}

    def _load_rng_state(self, checkpoint: str | None) -> None:
        set_random(read_random(checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        self._load_parameters_outside_model(checkpoint)
        if self._moving_reference is not None and Path(checkpoint, REFERENCE).exists():
            self.run.load_weights(self._moving_reference, Path(checkpoint, REFERENCE))
        if Path(checkpoint, OPTIMIZER_NAME).exists():
            self._stock._load_optimizer_and_scheduler(checkpoint)
        elif Path(checkpoint, OPTIMIZER).exists():
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            warn(
                f"{checkpoint} has no {OPTIMIZER_NAME}, so the optimizer and the schedule start afresh; to "
                "resume them, save without save_only_model, DeepSpeed or FSDP"
            )
        if Path(checkpoint, OPTIMIZER).exists():
            inner = checkpoint_folders.own_format_in(Path(checkpoint)) or OPTIMIZER
            self.run.integration.load_optimizers((self._resumed or Path(checkpoint)) / inner)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **options: Any) -> None:
        self._load_weights(
            checkpoint, lambda: self._stock._load_from_checkpoint(checkpoint, *args, **options)
        )

    def _load_best_model(self) -> None:
        workers, best = self.run.integration.workers, find_folder(self.state.best_model_checkpoint)
        with contextlib.ExitStack() as copies:
            local = str(checkpoint_folders.open_weights(workers, best, copies))
            with replaced(self.state, best_model_checkpoint=local):
                self._load_weights(local, self._stock._load_best_model)
            self.run.barrier()  # checkpoints and copies may now be deleted

    def last_checkpoint(self) -> str | None:
        """Return the last checkpoint in `output_dir`, if any, to resume from. Every worker must call it.

        Unlike transformers' `get_last_checkpoint`, it takes a URL, and gives worker 0's answer on all.
        """
        workers, root = self.run.integration.workers, self._mirror.real(self.args.output_dir)
        with workers.fail_together(Call(Op.LOAD, "the last checkpoint"), patient=True):
            last = checkpoint_folders.last_in(root) if self.run.is_main else None
        name = workers.all_gather_object(Call(Op.LOAD, "its name"), last and last.name)[0]
        return str(root / name) if name else None

    def _open_checkpoint(self, wanted: Location | bool | None, until: contextlib.ExitStack) -> str | None:
        """Choose what to resume from, and return a local folder with its files. Worker 0's wish counts.

        An older checkpoint stands in for one that is damaged or not finite.
        """
        workers, self._resumed = self.run.integration.workers, None
        if not supervision.current().keeps_checkpoints():
            return None
        own = wanted if isinstance(wanted, bool) or not wanted else str(self._mirror.real(wanted))
        everyone = workers.all_gather_object(Call(Op.LOAD, "the checkpoint"), own)
        if not (first := everyone[0]):
            if any(everyone.values()):
                raise ValueError("only some workers resume from a checkpoint; pass trainer.last_checkpoint()")
            return None
        named = None if isinstance(first, bool) else find_folder(first)
        root = self._mirror.real(self.args.output_dir) if named is None else named.parent
        opened = checkpoint_folders.choose(workers, root, named, until)
        if opened is None:
            raise ValueError(
                f"there is no checkpoint in {root}; to resume only if there is one, pass "
                "trainer.last_checkpoint()"
            )
        self._resumed = opened.path
        return str(opened.local)

    def _load_weights(self, checkpoint: str, stock_way: Callable[[], None]) -> None:
        if not self._is_sharded or peft_export.has_adapters(self.model):
            stock_way()
        elif self._goes_by_parts:
            self.run.load_weights(self.model, Path(checkpoint))
        else:
            with self.run.gathered(self.model):
                stock_way()

    @property
    def _is_sharded(self) -> bool:
        return any(map(shards.is_sharded, self.model.parameters()))

    @property
    def _goes_by_parts(self) -> bool:
        """Whether the model's files can be written and read without holding all of it."""
        return isinstance(self.model, transformers.PreTrainedModel) or peft_export.has_adapters(self.model)
