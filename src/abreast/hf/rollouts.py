"""GRPO and RLOO, whose micro-batches are generated while they train.

Note [Rollouts]: before an update's micro-batches run, every worker makes all of them with TRL's own code, as
one process would. So groups, advantages and logs need no correcting. Only three costly methods inside that
code are replaced: generating, scoring tokens and computing rewards. In those, each worker does its part, and
all get the whole result. The finished micro-batches are then dealt like any others.
"""

import collections
import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from abreast._util import rng, shards
from abreast._util.nested import to_device
from abreast._util.overrides import replaced
from abreast.data.dealing import deal_chunks
from abreast.data.plan import Cut
from abreast.data.turn import Batch
from abreast.hf import rollout_arguments, sampling
from abreast.hf.accelerator import Scope
from abreast.hf.loader import OwnChunks
from abreast.hf.one_process import as_one_process

T = TypeVar("T")

SAVED = "abreast_rollouts"  # the key of `Rollouts.state_dict` among a checkpoint's random states
_SHARED_OUT = ("_generate_single_turn", "_get_per_token_logps_and_entropies", "_calculate_rewards")
_PER_FUNCTION = ("reward_funcs", "reward_processing_classes", "reward_func_names")


class Rollouts:
    """Makes the micro-batches of a GRPO or RLOO trainer, for one call of `train`."""

    def __init__(self, trainer: Any, saved: dict[str, Any] | None) -> None:
        self._trainer = trainer
        self._run = trainer.run
        self._stock = {name: getattr(trainer, name) for name in (*_SHARED_OUT, "_prepare_inputs")}
        self._batch_size = rollout_arguments.generation_batch_size(trainer, (saved or {}).get("batch_size"))
        self._num_micro_batches = self._batch_size // trainer.args.per_device_train_batch_size
        self._steps: dict[int, int] = {}  # TRL's number of each of this update's micro-batches, by its id
        self._next_step, self._started = trainer._step, 0.0
        self._seed, self._calls = 0, itertools.count()
        if saved is not None and not trainer.args.ignore_data_skip:
            rollout_arguments.check_resumed(trainer, saved, self._batch_size)
            self._next_step = saved["step"]
            trainer._buffered_inputs = to_device(saved["micro_batches"], self._run.device)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to go on inside a generation that serves several updates."""
        trainer, is_used_up = self._trainer, self._next_step % self._period == 0
        return {
            "step": self._next_step,
            "batch_size": self._batch_size,
            "micro_batch_size": trainer.args.per_device_train_batch_size,
            "micro_batches": [] if is_used_up else trainer._buffered_inputs,
        }

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, size = self._trainer, self._batch_size
        for name, column in trainer._logs.items():  # the table of the latest generation's completions
            make: Any = functools.partial(collections.deque, maxlen=size)
            trainer._logs[name] = collections.defaultdict(make) if isinstance(column, dict) else make()
        with (
            replaced(trainer.args, generation_batch_size=size, steps_per_generation=self._num_micro_batches),
            replaced(trainer, _prepare_inputs=self._enter_micro_batch),
        ):
            yield

    def generate_for(self, own: OwnChunks) -> OwnChunks:
        """Turn an update's batches of prompts into this worker's micro-batches. Every worker calls it."""
        trainer, self._started = self._trainer, time.perf_counter()
        if trainer._buffered_inputs is None and not trainer.args.ignore_data_skip:  # as TRL counts
            self._next_step = trainer.state.global_step * trainer.args.gradient_accumulation_steps
        steps = range(self._next_step, self._next_step + own.num_dealt)
        due = {number for number, step in enumerate(steps) if step % self._period == 0}
        due |= {0} if trainer._buffered_inputs is None else set()
        prompts = {}
        if due:
            prompts = dict(self._join([(c.number, c.data) for c in own.chunks if c.number in due], "prompts"))
        trainer.model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        micro_batches = [self._make(step, prompts.get(number)) for number, step in enumerate(steps)]
        self._next_step = steps.stop
        self._steps = dict(zip(map(id, micro_batches), steps, strict=True))
        return self._deal(own, micro_batches, steps)

    @property
    def _period(self) -> int:
        """The number of micro-batches that are trained on from one generation to the next."""
        return int(self._num_micro_batches * self._trainer.num_iterations)

    def _make(self, step: int, prompts: Any) -> dict[str, Any]:
        trainer = self._trainer
        trainer._step, self._seed = step, rng.derive(trainer.args.seed, "generation", step)
        self._calls = itertools.count()
        ours = dict(zip(_SHARED_OUT, (self._complete, self._score_tokens, self._reward), strict=True))
        with self._seeded("order"), on_the_whole_batch(trainer), replaced(trainer, **ours):
            return dict(self._stock["_prepare_inputs"](prompts))

    def _deal(self, own: OwnChunks, micro_batches: list[dict[str, Any]], steps: range) -> OwnChunks:
        works = [float(each["prompt_ids"].numel() + each["completion_ids"].numel()) for each in micro_batches]
        cut, speeds = self._run.integration.adapt(Cut(None, True)), [1.0] * self._run.data_size
        dealt = deal_chunks([[number] for number in range(len(steps))], works, cut, speeds)
        pieces = dealt.share(micro_batches, self._run.data_rank, 0).pieces or []
        chunks = [Batch(piece.items[0], 1, piece.num_real, piece.filler, piece.chunk) for piece in pieces]
        seeds = [rng.derive(self._trainer.args.seed, "micro-batch", step) for step in steps]
        return own._replace(chunks=chunks, seeds=dict(enumerate(seeds)), most=dealt.most)

    def _enter_micro_batch(self, inputs: Any) -> Any:
        """Stand in for `_prepare_inputs`, and set the counts by which TRL times an update."""
        trainer = self._trainer
        if not trainer.model.training:
            return self._stock["_prepare_inputs"](inputs)
        trainer._step = self._steps.get(id(inputs), trainer._step)
        trainer._current_train_step_time = time.perf_counter() - self._started
        return inputs

    # The three methods that are shared out

    def _complete(self, prompt_ids: list[list[int]], *args: Any, **options: Any) -> Any:
        """Generate this worker's rows, each with the random numbers of its place."""
        trainer, rows, columns = self._trainer, self._own_of(range(len(prompt_ids))), None
        seeds = [rng.derive(self._seed, "completion", row) for row in rows]
        is_gathered = trainer.args.ds3_gather_for_generation
        with self._run.gathered(trainer.model) if is_gathered else contextlib.nullcontext():
            with (
                self._run.integration.failing_together("generating"),
                self._seeded(),
                sampling.by_row(trainer.model, seeds),
            ):
                if rows:
                    own_ids = prompt_ids[rows.start : rows.stop]
                    with _without_dropout([trainer.model]):
                        columns = self._stock["_generate_single_turn"](own_ids, *args, **options)
        everyone: list[Any] = self._join([columns] if rows else [], "completions")
        if isinstance(first := everyone[0], tuple):  # GRPO's has further columns, which only vLLM fills
            return [ids for other in everyone for ids in other[0]], *first[1:]
        return [ids for other in everyone for ids in other]

    def _score_tokens(
        self, model: Any, ids: torch.Tensor, mask: torch.Tensor, kept: int, batch_size: int, **options: Any
    ) -> tuple[torch.Tensor, None, None]:
        """Compute the log-probabilities of this worker's micro-batches."""
        score, call, own = self._stock["_get_per_token_logps_and_entropies"], next(self._calls), []
        pieces = list(enumerate(zip(ids.split(batch_size), mask.split(batch_size), strict=True)))
        for number, piece in self._own_of(pieces):
            with self._seeded(call, number), self._run.integration.sequences_split():
                own.append(score(model, *piece, kept, batch_size, **options)[0])
        return torch.cat(self._join(own, "log-probabilities")), None, None

    def _reward(self, *columns: list[Any]) -> torch.Tensor:
        """Have models score each worker's rows. Functions get all rows, which they may compare."""
        trainer, rows = self._trainer, self._own_of(range(len(columns[0])))
        is_model = [isinstance(function, torch.nn.Module) for function in trainer.reward_funcs]
        rewards = torch.zeros(len(columns[0]), len(is_model), device=self._run.device)
        if any(is_model):
            own_rows = [column[rows.start : rows.stop] for column in columns]
            own = [self._reward_by(is_model, own_rows)] if rows else []
            rewards[:, is_model] = torch.cat(self._join(own, "rewards of models"))
        if any(is_function := [not flag for flag in is_model]):
            with self._run.integration.failing_together("computing rewards"):
                own = [self._reward_by(is_function, columns)] if self._run.is_main else []
            logged = dict(trainer._pending_extra_logs), dict(trainer._pending_metrics)
            ((rewards[:, is_function], extra, metrics),) = self._join(
                [(each, *logged) for each in own], "rewards"
            )
            trainer._pending_extra_logs.update(extra)
            trainer._pending_metrics.update(metrics)
        return rewards

    def _reward_by(self, is_chosen: list[bool], columns: Sequence[list[Any]]) -> Any:
        trainer = self._trainer
        chosen = {name: list(itertools.compress(getattr(trainer, name), is_chosen)) for name in _PER_FUNCTION}
        models = [own for own in chosen["reward_funcs"] if isinstance(own, torch.nn.Module)]
        with self._seeded("rewards"), _without_dropout(models), replaced(trainer, **chosen):
            return self._stock["_calculate_rewards"](*columns)

    def _own_of(self, items: Any) -> Any:
        """Return this worker's part of a range or a list."""
        return items[shards.cut(len(items), self._run.data_size, self._run.data_rank)]

    def _join(self, own: list[T], what: str) -> list[T]:
        return [item for others in self._run.integration.exchange(what, own) for item in others]

    @contextlib.contextmanager
    def _seeded(self, *purpose: object) -> Iterator[None]:
        """Give a block numbers of its own, so that the workers' generators stay alike outside it."""
        outer = rng.get_state(device := self._run.device)
        rng.seed_all(rng.derive(self._seed, *purpose), device)
        try:
            yield
        finally:
            rng.set_state(outer, device)


@contextlib.contextmanager
def _without_dropout(models: list[torch.nn.Module]) -> Iterator[None]:
    """Evaluate for a while, since a row's dropout mask would depend on which others a worker has."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def on_the_whole_batch(trainer: Any) -> Iterator[None]:
    """Have TRL take this worker for the only process, whose gathers return what they are given."""
    accelerator, module = trainer.accelerator, sys.modules[rollout_arguments.base_of(trainer).__module__]
    with (
        as_one_process(accelerator),
        accelerator.working_on(Scope.ALONE),
        replaced(accelerator, is_only_process=True),
        replaced(module, gather=lambda value: value, gather_object=lambda value: value),
    ):
        yield
