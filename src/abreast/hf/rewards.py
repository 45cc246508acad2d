"""The rewards of GRPO and RLOO. Functions run on worker 0, since they may keep state or call a service."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from abreast._util import shards
from abreast._util.overrides import replaced
from abreast.hf import rollout_arguments
from abreast.hf.sampling import without_dropout

Columns = Sequence[list[Any]]  # the arguments of `_calculate_rewards`, each with an item for every row

_PER_FUNCTION = ("reward_funcs", "reward_processing_classes", "reward_func_names")
LOGGED = ("_pending_extra_logs", "_pending_metrics")  # what a function adds to the table and to the log


class Rewards:
    """Stands in for TRL's `_calculate_rewards`. Every worker must call that together."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._run = trainer.run
        self._stock = rollout_arguments.base_of(trainer)._calculate_rewards  # noqa: SLF001

    @property
    def _is_model(self) -> list[bool]:
        return [isinstance(function, torch.nn.Module) for function in self._trainer.reward_funcs]

    def of_whole_batch(self, *columns: list[Any]) -> torch.Tensor:
        """Score a batch that all workers hold. Models get each worker's rows, and functions all of them."""
        run, rewards = self._run, self._zeros(columns)
        if any(self._is_model):
            rows = shards.cut(len(rewards), run.data_size, run.data_rank)
            own_rows = [column[rows] for column in columns]
            own = [self._score(self._is_model, own_rows)] if own_rows[0] else []
            everyone = run.integration.exchange("rewards of models", own)
            rewards[:, self._is_model] = torch.cat([part for others in everyone for part in others])
        self._add_functions(rewards, [columns], 0)
        return rewards

    def of_own_batch(self, *columns: list[Any]) -> torch.Tensor:
        """Score this worker's batch of an evaluation. Functions get the workers' batches in order."""
        rewards = self._zeros(columns)
        if any(self._is_model):
            rewards[:, self._is_model] = self._score(self._is_model, columns)
        own = None if self._trainer.accelerator.is_filler else columns
        self._add_functions(rewards, self._run.integration.exchange("completions", own), self._run.data_rank)
        return rewards

    def _zeros(self, columns: Columns) -> torch.Tensor:
        return torch.zeros(len(columns[0]), len(self._is_model), device=self._run.device)

    def _add_functions(self, rewards: torch.Tensor, batches: Sequence[Columns | None], own: int) -> None:
        """Have worker 0 score some batches, and take the results of the one at the place `own`."""
        is_function, integration = [not flag for flag in self._is_model], self._run.integration
        if not any(is_function):
            return
        results = {}
        with integration.failing_together("computing rewards"):
            for place, columns in enumerate(batches if self._run.is_main else ()):
                if columns is not None:
                    with self._logging_apart() as logged:
                        results[place] = self._score(is_function, columns), logged
        results = integration.exchange("rewards", results)[0]
        if own in results:
            rewards[:, is_function], logged = results[own]
            for name, columns_by_key in logged.items():
                for key, values in columns_by_key.items():
                    getattr(self._trainer, name)[key].extend(values)

    @contextlib.contextmanager
    def _logging_apart(self) -> Iterator[dict[str, Any]]:
        logged: dict[str, Any] = {name: collections.defaultdict(list) for name in LOGGED}
        with replaced(self._trainer, **logged):
            yield logged

    def _score(self, is_chosen: list[bool], columns: Columns) -> Any:
        trainer = self._trainer
        chosen = {name: list(itertools.compress(getattr(trainer, name), is_chosen)) for name in _PER_FUNCTION}
        models = [own for own in chosen["reward_funcs"] if isinstance(own, torch.nn.Module)]
        with without_dropout(models), replaced(trainer, **chosen):
            return self._stock(trainer, *columns)
