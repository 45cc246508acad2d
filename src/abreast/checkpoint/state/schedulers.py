"""The schedulers in a checkpoint, also those that the script has forgotten to prepare.

Only prepared schedulers are restored, since a script may restore the others by itself. Those are saved all
the same: a resumed run whose schedule has started again is refused, and can then prepare its scheduler.
"""

import gc
import weakref
from collections.abc import Sequence

import torch
from torch.optim.lr_scheduler import LRScheduler

from abreast._util.stateful import Stateful
from abreast.checkpoint.format import encode
from abreast.checkpoint.format.lazy_tensors import copied
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.state.checks import check_equal
from abreast.errors import CheckpointError, warn
from abreast.run.registry import Registry, holds
from abreast.step.observers import Observer


class Schedulers(Observer):
    """Saves and restores a run's schedulers, and refuses to step on a schedule that was left behind."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._searched_at: list[tuple[int, bool]] | None = None
        self._found: list[weakref.ref[LRScheduler]] = []
        self._to_check: list[tuple[weakref.ref[LRScheduler], int]] = []  # each with its steps when saved

    def unprepared(self) -> list[LRScheduler]:
        """List the schedulers of the run's optimizers that were neither prepared nor registered."""
        optimizers = self._optimizers
        # The search is slow, so it is repeated only on a sign of a new scheduler, which leaves this key.
        signs = [(id(optimizer), "initial_lr" in optimizer.param_groups[0]) for optimizer in optimizers]
        if optimizers and signs != self._searched_at:
            self._searched_at, self._found = signs, [weakref.ref(own) for own in _schedulers_of(optimizers)]
        return [own for found in self._found if (own := found()) is not None and not self._is_known(own)]

    def collect(self) -> State:
        unprepared = []
        for scheduler in self.unprepared():
            entry = self._identity(scheduler) | {
                "steps": _steps_of(scheduler),
                "state": scheduler.state_dict(),
            }
            try:
                encode.encode(entry, "its state", {})
                unprepared.append(entry)
                cure = "pass the scheduler to run.prepare"
            except CheckpointError as error:  # it must not cost the checkpoint
                cure = f"restore it yourself ({error})"
            warn(f"a resumed run would not restore the optimizer's {entry['class']} by itself; {cure}")
        prepared = [
            {"class": type(own).__name__, "state": own.state_dict()} for own in self._registry.schedulers
        ]
        return {"schedulers": prepared, "unprepared_schedulers": unprepared}

    def check(self, saved: State) -> None:
        entries, schedulers = self._entries_for_prepared(saved), self._registry.schedulers
        if len(entries) != len(schedulers):
            raise CheckpointError(
                f"it has {len(entries)} schedulers, and this run has prepared {len(schedulers)}"
            )
        for scheduler, entry in zip(schedulers, entries, strict=True):
            check_equal("the scheduler", entry["class"], type(scheduler).__name__)

    def restore(self, saved: State) -> None:
        for scheduler, entry in zip(
            self._registry.schedulers, self._entries_for_prepared(saved), strict=False
        ):
            scheduler.load_state_dict(copied(entry["state"]))
        self._to_check = []
        others = list(saved.get("unprepared_schedulers", ()))
        for own in _schedulers_of(self._optimizers) if others else ():
            if not self._is_known(own) and (old := self._take(others, own)) is not None:
                self._to_check.append((weakref.ref(own), old["steps"]))

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        for found, steps in self._to_check:
            scheduler = found()
            if scheduler is not None and _steps_of(scheduler) < steps:
                raise CheckpointError(
                    f"the optimizer's {type(scheduler).__name__} has started again, though it was at step "
                    f"{steps} when the checkpoint was saved; pass it to run.prepare before run.load, or, "
                    "for a new schedule, make it after run.load"
                )
        self._to_check = []

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [prepared.optimizer for prepared in self._registry.optimizers]

    def _is_known(self, scheduler: LRScheduler) -> bool:
        return holds([*self._registry.schedulers, *self._registry.registered.values()], scheduler)

    def _identity(self, scheduler: Stateful) -> State:
        """Return what an unprepared scheduler is known by in another process."""
        optimizer = getattr(scheduler, "optimizer", None)
        number = next((number for number, own in enumerate(self._optimizers) if own is optimizer), None)
        return {"class": type(scheduler).__name__, "optimizer": number}

    def _take(self, entries: list[State], scheduler: Stateful) -> State | None:
        """Remove and return the entry that this scheduler had while it was not prepared."""
        identity = self._identity(scheduler)
        for place, entry in enumerate(entries):
            if all(entry[key] == value for key, value in identity.items()):
                return entries.pop(place)
        return None

    def _entries_for_prepared(self, saved: State) -> list[State]:
        """List the prepared schedulers' entries, with those of the ones that have been prepared since."""
        entries, others = list(saved["schedulers"]), list(saved.get("unprepared_schedulers", ()))
        schedulers = self._registry.schedulers
        for place, scheduler in enumerate(schedulers):
            if len(entries) < len(schedulers) and (entry := self._take(others, scheduler)) is not None:
                self._check_has_no_twin(scheduler, others)
                entries.insert(place, entry)
        return entries

    def _check_has_no_twin(self, scheduler: Stateful, others: list[State]) -> None:
        """Refuse to guess among schedulers of one class on one optimizer. `others` are the entries left."""
        identities = [self._identity(own) for own in self._registry.schedulers]
        if identities.count(self._identity(scheduler)) > 1 or self._take(list(others), scheduler):
            raise CheckpointError(
                f"an optimizer has more than one {type(scheduler).__name__}, and the checkpoint cannot tell "
                "which is which; prepare only those that the saving run did, and before run.load step the "
                "others as often as it had"
            )


def _schedulers_of(optimizers: Sequence[torch.optim.Optimizer]) -> list[LRScheduler]:
    """Search the heap for these optimizers' schedulers, without those that are parts of another.

    An optimizer shows neither a `ReduceLROnPlateau` nor a second scheduler. All workers get the same order.
    """
    numbers = {id(optimizer): number for number, optimizer in enumerate(optimizers)}
    schedulers = [item for item in gc.get_objects() if issubclass(type(item), LRScheduler)]
    found = [scheduler for scheduler in schedulers if id(vars(scheduler).get("optimizer")) in numbers]
    inner = {id(part) for scheduler in found for part in vars(scheduler).get("_schedulers", ())}
    outer = [scheduler for scheduler in found if id(scheduler) not in inner]
    return sorted(outer, key=lambda own: (numbers[id(own.optimizer)], type(own).__name__, _steps_of(own)))


def _steps_of(scheduler: LRScheduler) -> int:
    """Count a scheduler's steps. A `ChainedScheduler` leaves that to its parts."""
    parts = [scheduler, *vars(scheduler).get("_schedulers", ())]
    return int(max(0, *(getattr(part, "last_epoch", 0) for part in parts)))
