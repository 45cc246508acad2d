"""Passing on what the watch sees the script do, and raising what is wrong with its results."""

from collections.abc import Callable
from typing import Any

import torch

from abreast.comm import Call, WorkerGroup
from abreast.data.sharer import Sharer
from abreast.errors import AbreastError, MismatchError
from abreast.loss.results import Results
from abreast.loss.watch.marks import Mixed, Rows
from abreast.loss.watch.terms import Term
from abreast.step.at_exit import unclosed
from abreast.step.controller import StepController


class ScriptEvents:
    """The `Script` of a run's watch. That protocol, in loss/watch/calls.py, describes its first methods."""

    def __init__(self, workers: WorkerGroup, sharer: Sharer) -> None:
        self._workers = workers
        self._sharer = sharer
        self._is_checked_at_exit = False

    def connect(self, controller: StepController, results: Results) -> None:
        """Take the parts that could only be made once there was a watch."""
        self._controller, self._results = controller, results

    def note_read(self, tensor: torch.Tensor, mark: Rows | Term | Mixed, result: object) -> None:
        self._results.note_read(tensor, mark, result)
        if not self._is_checked_at_exit and self._workers.size > 1:
            self._is_checked_at_exit = True
            unclosed.add(self)

    def bare_backward(self, loss: torch.Tensor, retain_graph: bool) -> bool:
        return self._controller.bare_backward(loss, retain_graph)

    def collective(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._workers.watch.num_script_calls += 1
        return self._results.collective(function, args, kwargs)

    def check(self) -> None:
        """Raise if a pass's results were never pooled. Workers that wait for this one raise too."""
        if complaint := self._results.take_complaint():
            error = AbreastError(complaint)
            self._workers.watch.report_data_error(error)
            raise error

    def check_together(self, call: Call) -> None:
        """Raise on all workers if any has results that were never pooled. Every worker calls it."""
        everyone = self._workers.all_gather_object(call, self._results.take_complaint())
        if complaint := next(filter(None, everyone.values()), None):
            raise AbreastError(complaint)

    def check_at_close(self) -> None:
        self._sharer.end_look()
        if self._workers.failure is None and (complaint := self._results.take_complaint()):
            raise MismatchError(complaint)

    def release(self) -> None:
        """Do nothing, since the check at the script's end holds nothing."""
