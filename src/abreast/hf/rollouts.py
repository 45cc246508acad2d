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
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from abreast._util import rng, shards
from abreast._util.nested import to_device
from abreast._util.overrides import replaced, replaced_in_class
from abreast.data.dealing import deal_chunks
from abreast.data.plan import Cut
from abreast.data.turn import Batch
from abreast.hf import rollout_arguments, sampling
from abreast.hf.accelerator import Scope
from abreast.hf.loader import OwnChunks
from abreast.hf.one_process import as_one_process
from abreast.hf.rewards import Rewards

T = TypeVar("T")

SAVED = "abreast_rollouts"  # the key of `Rollouts.state_dict` among a checkpoint's random states
_SHARED_OUT = ("_generate_single_turn", "_get_per_token_logps_and_entropies", "_calculate_rewards")


class Rollouts:
    """Makes the micro-batches of a GRPO or RLOO trainer, for one call of `train`."""

    def __init__(self, trainer: Any, saved: dict[str, Any] | None) -> None:
        self._trainer = trainer
        self._run = trainer.run
        base = rollout_arguments.base_of(trainer)
        self._stock = {name: functools.partial(getattr(base, name), trainer) for name in _SHARED_OUT}
        self._prepare_inputs = trainer._prepare_inputs
        self._rewards = Rewards(trainer)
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
        trainer._step = self._next_step  # for another call of `train`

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
        ours: dict[str, Any] = dict(
            zip(_SHARED_OUT, (self._complete, self._score_tokens, self._reward), strict=True)
        )
        with self._seeded("order"), _as_only_process(trainer, **ours):
            return dict(self._prepare_inputs(prompts))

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
            return self._prepare_inputs(inputs)
        trainer._step = self._steps.get(id(inputs), trainer._step)
        trainer._current_train_step_time = time.perf_counter() - self._started
        return inputs

    # The three methods that are shared out

    def _complete(self, prompt_ids: list[list[int]], *args: Any, **options: Any) -> Any:
        """Generate this worker's rows, each with the random numbers of its place."""
        trainer, rows, columns = self._trainer, self._own_of(range(len(prompt_ids))), None
        seeds = [rng.derive(self._seed, "completion", row) for row in rows]
        multiple = trainer.pad_to_multiple_of or 1
        width = math.ceil(max(map(len, prompt_ids)) / multiple) * multiple  # which `min_length` counts
        is_gathered = trainer.args.ds3_gather_for_generation
        with self._run.gathered(trainer.model) if is_gathered else contextlib.nullcontext():
            with (
                self._run.integration.failing_together("generating"),
                self._seeded(),
                sampling.by_row(trainer.model, seeds),
            ):
                if rows:
                    own_ids = prompt_ids[rows.start : rows.stop]
                    with (
                        sampling.without_dropout([trainer.model]),
                        replaced(trainer, pad_to_multiple_of=width),
                    ):
                        columns = self._stock["_generate_single_turn"](own_ids, *args, **options)
        everyone: list[Any] = self._join([columns] if rows else [], "completions")
        if isinstance(first := everyone[0], tuple):  # GRPO's has further columns, which only vLLM fills
            return [ids for other in everyone for ids in other[0]], *first[1:]
        return [ids for other in everyone for ids in other]

    def _score_tokens(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        """Compute the log-probabilities of this worker's micro-batches, and whatever else is asked for."""
        score, call, own = self._stock["_get_per_token_logps_and_entropies"], next(self._calls), []
        size = batch_size or len(input_ids)
        pieces = list(enumerate(zip(input_ids.split(size), attention_mask.split(size), strict=True)))
        for number, piece in self._own_of(pieces):
            with self._seeded(call, number), self._run.integration.sequences_split():
                own.append(score(model, *piece, logits_to_keep, size, **options))
        return tuple(map(_put_together, zip(*self._join(own, "log-probabilities"), strict=True)))

    def _reward(self, *columns: list[Any]) -> torch.Tensor:
        with self._seeded("rewards"):
            return self._rewards.of_whole_batch(*columns)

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


def _put_together(pieces: Sequence[Any]) -> torch.Tensor | None:
    """Join the rows of micro-batches, or average their numbers."""
    if pieces[0] is None:
        return None
    return torch.cat(list(pieces)) if pieces[0].ndim else torch.stack(list(pieces)).mean()


def evaluating(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which this worker generates and scores a batch of an evaluation."""
    return _as_only_process(trainer, _calculate_rewards=Rewards(trainer).of_own_batch)


@contextlib.contextmanager
def _as_only_process(trainer: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Have TRL take this worker for the only process, whose gathers return what they are given.

    The methods replace those of TRL's class, so that a subclass's overrides of them see whole batches.
    """
    accelerator, base = trainer.accelerator, rollout_arguments.base_of(trainer)
    with (
        as_one_process(accelerator),
        accelerator.working_on(Scope.ALONE),
        replaced(accelerator, is_only_process=True),
        replaced(sys.modules[base.__module__], gather=lambda value: value, gather_object=lambda value: value),
        replaced_in_class(base, **methods),
    ):
        yield
