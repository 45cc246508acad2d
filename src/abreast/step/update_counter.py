"""Counting updates, and remembering which optimizers have stepped since when."""

import itertools
from typing import Any

from abreast._util.progress import Progress
from abreast.optim.prepared import PreparedOptimizer
from abreast.run.registry import Registry


class UpdateCounter:
    """Counts a run's updates. Optimizers that each step once in a turn make one update."""

    def __init__(self, registry: Registry, progress: Progress) -> None:
        self.stepped_since_reduction: set[PreparedOptimizer] = set()
        self.stepped_ever: set[PreparedOptimizer] = set()
        self._in_update: set[PreparedOptimizer] = set()  # those that have had their part in this update
        self._registry = registry
        self._progress = progress

    def begin_turn(self) -> None:
        self._in_update.clear()

    def count(self, prepared: PreparedOptimizer) -> None:
        """Count a step that has been applied."""
        if not self._in_update or prepared in self._in_update:
            self._progress.updates += 1
            self._in_update.clear()
        self._in_update.add(prepared)

    def state_dict(self) -> dict[str, Any]:
        optimizers = self._registry.optimizers
        return {
            "updates": self._progress.updates,
            "steps": self._progress.steps,
            "stepped": [prepared in self.stepped_since_reduction for prepared in optimizers],
            "stepped_ever": [prepared in self.stepped_ever for prepared in optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers = self._registry.optimizers
        self._progress.updates, self._progress.steps = state["updates"], state["steps"]
        self._in_update = set()
        self.stepped_since_reduction = set(itertools.compress(optimizers, state["stepped"]))
        self.stepped_ever = set(itertools.compress(optimizers, state["stepped_ever"]))
