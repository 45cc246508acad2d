"""`TrainerMixin`, which puts any subclass of the transformers Trainer on Abreast."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers import TrainerState, trainer_pt_utils
from transformers.trainer import TRAINER_STATE_NAME

from abreast import _torch, versions
from abreast._util.overrides import replaced
from abreast._util.paths import as_url
from abreast.checkpoint.storage import Location, try_folder
from abreast.errors import check_count, warn
from abreast.hf import arguments, checkpoints, logged_counts, private_names, rollout_arguments, rollouts
from abreast.hf.accelerator import TrainerAccelerator
from abreast.hf.checkpoints import CheckpointMixin
from abreast.hf.control import SharedControl
from abreast.hf.epochs import TrainerEpochs
from abreast.hf.evaluation import EvaluationReplay
from abreast.hf.held_models import HeldModels
from abreast.hf.loader import DealtLoader, WholeLoader
from abreast.hf.mirror import OutputMirror, mirrored
from abreast.hf.own_attributes import JournalledAttributes
from abreast.hf.rescue import TrainerContents
from abreast.hf.updates import UpdateReplay
from abreast.run import supervision
from abreast.run.run import Run

# Their `evaluation_loop` reads a batch only through `prediction_step`.
_KNOWN_LOOPS = ("abreast.", "transformers.", "sentence_transformers.")
_PERIOD = 64  # updates, after which the workers catch up with each other even if nothing is logged


class TrainerMixin(CheckpointMixin, JournalledAttributes):
    """Puts a Trainer subclass on Abreast. It must come first: `class MyTrainer(TrainerMixin, SFTTrainer)`.

    On any number of workers, the result is that of the other class in one process, with the same
    micro-batch size and enough accumulation to make the global batch.

    Args:
        global_batch_size: the samples in one update. By default it is what the stock Trainer would use on
            these workers, or what the checkpoint that is resumed has used.
        max_tokens: cuts each global batch into micro-batches of samples of like length, with at most so many
            tokens each, padding included. The loss must be divided by `num_items_in_batch`.
        run_options: arguments for `abreast.Run`, such as `{"shard_parameters": True}`.
    """

    accelerator: TrainerAccelerator
    callback_handler: Any
    control: transformers.TrainerControl
    current_flos: float
    log: Callable[..., None]
    _globalstep_last_logged: int
    model_init: Callable[..., torch.nn.Module] | None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order and order.index(transformers.Trainer) < order.index(TrainerMixin):
            raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, ...)")
        arguments.watch_drop_last(cls)
        rollout_arguments.watch_sizes(cls)

    def __init__(
        self,
        *args: Any,
        global_batch_size: int | None = None,
        max_tokens: int | None = None,
        run_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        private_names.warn_if_untried()
        rollout_arguments.check_class(type(self))
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        self.max_tokens = max_tokens
        self._given_global_batch_size = global_batch_size
        self._run_options = dict(run_options or {})
        self._epochs = None
        self._updates = None
        self._model_of_run: object = None
        self._begun_loaders = set()
        self._mirror = OutputMirror()
        self._held_models = HeldModels(self)
        self._rescued_in: Location | None = None
        given = next(
            (own for own in (*args, *options.values()) if isinstance(own, transformers.TrainingArguments)),
            None,
        )
        if given is not None:  # a subclass may prepare data on the main process first
            arguments.check_output_dir(given)
            arguments.connect(given)
        generates = rollout_arguments.base_of(self) is not None
        if generates:
            rollout_arguments.check(given, options, max_tokens)
        with self._mirror.installed(given), self._loading_models(given, options.get("peft_config")):
            super().__init__(*args, **options)
        if generates:
            rollout_arguments.check_trainer(self)
        if given is not None and as_url(given.output_dir):  # a subclass may have copied the arguments
            self.args.output_dir = given.output_dir
        private_names.check_trainer(self)
        logged_counts.check_loss(self)
        if self.is_model_parallel and self.run.world_size > 1:  # type: ignore[attr-defined]
            raise ValueError(
                'abreast.hf cannot honour a device_map over several devices; pass run_options={"shard_'
                'parameters": True} instead'
            )
        self.run.barrier()  # worker 0 has made output_dir

    # Setting up

    def _loading_models(self, args: object, peft_config: object) -> contextlib.AbstractContextManager[None]:
        is_sharded = (
            self._run_options.get("shard_parameters") or self._run_options.get("tensor_parallel", 1) != 1
        )
        return self._held_models.building_empty(args, peft_config) if is_sharded else contextlib.nullcontext()

    def create_accelerator_and_postprocess(self) -> None:
        """Make the run and the accelerator.

        The Trainer calls it at its start, and for each trial of a search.
        """
        arguments.check(self.args, self._run_options)
        if not hasattr(self, "run"):
            self._join_workers()
        self._stock.create_accelerator_and_postprocess()
        self.accelerator = TrainerAccelerator(
            self.run, self.args.seed, self._held_models, **self._accelerator_options
        )
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.run.integration.not_finite.looks_at_gradients &= self.accelerator.scaler is None
        self._choose_global_batch(None)

    def _join_workers(self) -> None:
        args = self.args
        arguments.connect(args)
        arguments.restore_drop_last(args)
        self._start_run()
        self._num_replicas = 1 if args.accelerator_config.split_batches else self._count_replicas()
        if args.n_gpu > 1:
            warn(f"one process uses one of the {args.n_gpu} GPUs; to use all, start it with abreast launch")
            self.args = copy.copy(args)
            self.args._n_gpu = 1

    def _build_accelerator_args(self, **options: Any) -> dict[str, Any]:
        self._accelerator_options: dict[str, Any] = self._stock._build_accelerator_args(**options)
        return self._accelerator_options

    def _start_run(self) -> None:
        fixed = {"seed": self.args.seed, "device": self.args.device, "sync_batch_norm": False}
        self.run = run = Run(**{"timeout": self.args.ddp_timeout} | self._run_options | fixed)
        run.integration.stop_watching()
        run.integration.rescue.contents, run.integration.rescue.follow_loop = TrainerContents(self), None

    def save_on_failure(self, folder: Location | None = None) -> None:
        """From now on, save the last whole update if the job fails. Every worker must call it.

        Those that are left write it as `checkpoint-STEP` into `folder`, which by default is `output_dir`.
        """
        self._rescued_in = self._mirror.real(self.args.output_dir if folder is None else folder)
        self.run.save_on_failure(self._rescued_in)

    def _count_replicas(self) -> int:
        """Count the replicas by which the stock Trainer would multiply its batch."""
        workers = supervision.current().choose_num_workers(self.run.world_size)
        group_size = self._run_options.get("tensor_parallel", 1) * self._run_options.get(
            "sequence_parallel", 1
        )
        return int(max(1, self.args.n_gpu) * workers // group_size)

    def _choose_global_batch(self, checkpoint: str | None) -> int:
        """Set `global_batch_size`, and return the number of micro-batches in it."""
        args, given = self.args, self._given_global_batch_size
        usual = args.per_device_train_batch_size * args.gradient_accumulation_steps * self._num_replicas
        saved = checkpoints.saved_state(checkpoint).get("global_batch_size")
        if checkpoint is not None and saved is not None:
            arguments.check_resumed_batch(args, checkpoint, saved, given)
        if checkpoint is not None and saved is None:
            state = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
            workers = 1 if args.accelerator_config.split_batches else checkpoints.stock_workers(checkpoint)
            saved = state.train_batch_size * args.gradient_accumulation_steps * workers
        self.global_batch_size = (saved or usual) if given is None else given
        return arguments.accumulation_for(self.global_batch_size, args.per_device_train_batch_size)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Move a model, unless it is going to be sharded and so may not fit there whole.

        An empty one is prepared now, so that it can be filled.
        """
        if any(parameter.is_meta for parameter in model.parameters()):
            self._held_models.prepare(model, is_trained=True)
        elif not self.run.integration.shards_models:
            self._stock._move_model_to_device(model, device)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        arguments.check_output_dir(self.args)  # a script may have changed it
        if self._model_of_run is not None and (self.model_init or self._model_of_run is not self.model):
            self._renew_run()
        if self._rescued_in is not None and not self.run.integration.rescue.is_armed:
            self.run.save_on_failure(self._rescued_in)
        if self.args.save_strategy != "no" and supervision.current().keeps_checkpoints():
            try_folder(self.run.integration.workers, self._mirror.real(self.args.output_dir))
        with (
            private_names.arrays_of_either_numpy(),
            self._mirror.installed(self.args),
            contextlib.ExitStack() as copies,
        ):
            checkpoint = self._open_checkpoint(resume_from_checkpoint, copies)
            result = self._stock.train(checkpoint, *args, **options)
            self._accept_changes_to_checkpoint()
            self.run.integration.check_replicas()
        return result

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None, **options: Any) -> Any:
        """Run the stock loop as that of one process. By now a search has set the batch size."""
        checkpoint = resume_from_checkpoint
        accumulation = self._choose_global_batch(checkpoint)
        if accumulation < self.run.data_size and self.max_tokens is None:
            warn(
                f"the global batch of {self.global_batch_size} makes only {accumulation} micro-batch(es), so "
                f"some of the {self.run.data_size} workers are idle; lower per_device_train_batch_size"
            )
        saved = checkpoints.read_random(checkpoint)
        epochs = TrainerEpochs(self, checkpoints.saved_place(checkpoint), saved)
        self._begun_loaders |= set(saved.get("abreast_begun_loaders", ()))
        one_process = {"gradient_accumulation_steps": accumulation, "average_tokens_across_devices": False}
        generating = (
            rollouts.Rollouts(self, saved.get(rollouts.SAVED)) if rollout_arguments.base_of(self) else None
        )
        updates = UpdateReplay(self, epochs, SharedControl(self), generating)
        with (
            replaced(self, _epochs=epochs, _updates=updates),
            replaced(self.args, **one_process),
            epochs.installed(),
            updates.installed(),
            generating.installed() if generating else contextlib.nullcontext(),
        ):
            self.run.integration.rescue.forget()
            try:
                return self._stock._inner_training_loop(*args, resume_from_checkpoint=checkpoint, **options)
            except BaseException as error:
                self.run.integration.rescue.finish(error)  # while the place in the data is still known
                raise

    def _renew_run(self) -> None:
        """Start a new run for a new model, such as `model_init` makes for each call of `train`."""
        self.run.close()
        self._start_run()
        self.accelerator.run = self.run
        vars(self).pop("_eval_dataloaders", None)  # they were dealt by the old one
        self._begun_loaders.clear()

    def _get_train_sampler(self, *args: Any, **options: Any) -> Any:
        """Make the sampler that one process has, since that of `batch_rebalance` splits by the workers."""
        if self.args.train_sampling_strategy != "batch_rebalance":
            return self._stock._get_train_sampler(*args, **options)
        with replaced(self.args.distributed_state, num_processes=1, process_index=0):
            return self._stock._get_train_sampler(*args, **options)

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        self._model_of_run = self.model
        return self._stock._prepare_for_training(*args, **options)

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        """Have the workers agree before each action, since callbacks may decide by a clock, or alone."""
        assert self._epochs is not None and self._updates is not None
        control, place = self._updates.control, self._epochs.place
        is_due = place.has_ended or place.updates % _PERIOD == 1
        if not is_due and control.skips_agreement():
            self._end_update()
            return
        has_requests = control.agree(reads_buffers=is_due)
        if has_requests or is_due:
            self._updates.catch_up()
        logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        stock_log = self.log

        def log_and_agree(values: dict[str, float], *args: Any, **options: Any) -> None:
            first_log.close()  # what a callback logs, perhaps on one worker, is none of our business
            stock_log(values | self.run.integration.throughput.figures(), *args, **options)
            control.agree()

        with contextlib.ExitStack() as first_log:
            if logs:  # every worker has the whole loss, so there is nothing to gather
                first_log.enter_context(replaced(trainer_pt_utils, distributed_concat=lambda loss: loss))
                first_log.enter_context(replaced(self, log=log_and_agree))
            self._stock._maybe_log_save_evaluate(*args, **options)
        self._accept_changes_to_checkpoint()
        if has_requests:
            control.agree()
        self._end_update()

    def _end_update(self) -> None:
        """Keep the update for a failure: before an evaluation as a copy, so that a resume repeats that."""
        following = self.state.global_step + 1
        is_due = following % max(self.state.eval_steps or 1, 1) == 0 or following >= self.state.max_steps
        self.run.integration.rescue.end_update(needs_copy=is_due and self.args.eval_strategy == "steps")

    def _evaluate(self, *args: Any, **options: Any) -> Any:
        metrics = self._stock._evaluate(*args, **options)
        if self._updates is not None:
            self._updates.control.agree()
        return metrics

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        if self._updates is not None:  # a callback may have called
            self._updates.catch_up()
        super()._save_checkpoint(model, trial)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.global_batch_size

    def store_flos(self) -> None:
        """Add up the operations without a collective, since every worker has counted those of all."""
        self.state.total_flos, self.current_flos = self.state.total_flos + self.current_flos, 0

    def _has_mixed_mesh_grads(self, model: torch.nn.Module) -> bool:
        """Return False, since the run's clipping takes any mix of sharded and whole gradients."""
        return False

    # Evaluating and ending

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        loops = [base for base in type(self).__mro__ if "evaluation_loop" in vars(base)]
        is_known = all(base.__module__.startswith(_KNOWN_LOOPS) for base in loops)
        reads_inputs = "inputs" in self.args.include_for_metrics or not is_known
        if rollout_arguments.base_of(self):
            rollout_arguments.check_evaluation(self)
        evaluation = EvaluationReplay(self, dataloader, reads_inputs)
        self._record_evaluation(evaluation.loader)
        # Generating and evaluators call into the model's parts, whose weights only its forward would gather.
        needs_whole = getattr(self.args, "predict_with_generate", False) or getattr(self, "evaluator", None)
        with (
            self.run.gathered(self.model) if needs_whole else contextlib.nullcontext(),
            replaced(self.args, average_tokens_across_devices=False),
            evaluation.installed(),
        ):
            output = self._stock.evaluation_loop(evaluation, *args, **options)
        self.callback_handler.eval_dataloader = WholeLoader(evaluation.loader)
        return output

    def _record_evaluation(self, loader: DealtLoader) -> None:
        """Record a pass over a kept loader with persistent workers, which draws a seed only for its first."""
        for name, kept in vars(self).get("_eval_dataloaders", {}).items():  # it is made on first use
            if kept is loader:
                loader.has_begun |= name in self._begun_loaders
                self._begun_loaders.add(name)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model. Every worker takes part in `_save`, which older Trainers call on worker 0 alone."""
        self._mirror.real(self.args.output_dir if output_dir is None else output_dir)  # all refuse a bad URL
        if versions.release("transformers") < (5, 23) and not self.args.should_save:
            self._save(output_dir)
        super().save_model(output_dir, _internal_call)  # type: ignore[misc]

    evaluate, predict = mirrored("evaluate"), mirrored("predict")
    save_metrics, save_state = mirrored("save_metrics"), mirrored("save_state")
    create_model_card = mirrored("create_model_card")

    def end(self) -> None:
        self.run.close()
        with _torch.keeping_group_count():  # the next Trainer's arguments make the default group again
            if versions.release("transformers") < (5, 18):  # it has no such method
                self.accelerator.end_training()
            else:
                self._stock.end()


class Trainer(TrainerMixin, transformers.Trainer):
    """The transformers Trainer on Abreast, with its arguments and those of `TrainerMixin`."""
