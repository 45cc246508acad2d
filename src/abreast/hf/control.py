"""Having all workers do what the Trainer's `control` asks of any of them.

Note [Quiet steps]: a callback may decide by a clock, or on one worker alone, and only after the optimizer's
step. So the reduction's header comes too early for its requests, and they need a message of their own. That
is left out while no code of the script's takes part in a step, since each worker then knows all requests.
A worker that finds one all the same, as from a signal's handler, says so in the next reduction's header.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl

from abreast.comm import Call, Op
from abreast.hf.own_attributes import has_own_step

_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_EVENTS = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")
_QUIET_CALLBACKS = ("transformers.trainer_callback", "transformers.utils.notebook")
_SCHEDULE_IN_STATE = ("logging_steps", "eval_steps", "save_steps", "max_steps")
_SCHEDULE_IN_ARGS = ("logging_strategy", "eval_strategy", "save_strategy", "logging_first_step", "eval_delay")


class SharedControl:
    """The workers' agreement on their requests, for one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self.is_quiet = False  # on all workers, as of the latest agreement
        self._trainer = trainer
        self._held: set[str] = set()
        self._has_quiet_steps = not has_own_step(trainer)
        trainer.run.integration.raise_hand_when(self._has_news)

    def skips_agreement(self) -> bool:
        """Say whether a step can do without an agreement. A request that came after the header is held."""
        trainer = self._trainer
        if not self.is_quiet or trainer.run.integration.saw_a_hand:
            return False
        if _requests(DefaultFlowCallback().on_step_end(trainer.args, trainer.state, TrainerControl())):
            return False
        self._hold(_requests(trainer.control))
        return True

    @contextlib.contextmanager
    def holding_new_requests(self) -> Iterator[None]:
        """Keep what a block requests for the next agreement, or this worker alone might leave its update."""
        before = _requests(self._trainer.control)
        yield
        self._hold(_requests(self._trainer.control) - before)

    def _hold(self, requests: set[str]) -> None:
        for name in requests:
            setattr(self._trainer.control, name, False)
            self._held.add(name)
            self._has_quiet_steps = False

    def agree(self, reads_buffers: bool = False) -> bool:
        """Set the flags that any worker has set, and return whether there are any. Every worker calls it.

        The message also tells of buffers that have begun to change.
        """
        trainer, integration = self._trainer, self._trainer.run.integration
        requests, self._held = self._held | _requests(trainer.control), set()
        own = (sorted(requests), self._quiet_schedule(), integration.changing_buffers.report(reads_buffers))
        call = Call(Op.TRAINER, f"the callbacks' requests after step {trainer.state.global_step}")
        everyone = integration.workers.all_gather_object(call, own, usually_equal=True).values()
        all_requests, schedules, reports = zip(*everyone, strict=True)
        self.is_quiet = len(schedules) > 1 and len(set(schedules)) == 1 and schedules[0] is not None
        integration.changing_buffers.hear(reports)
        for name in set().union(*all_requests):
            setattr(trainer.control, name, True)
        return any(all_requests)

    def _has_news(self) -> bool:
        buffers = self._trainer.run.integration.changing_buffers
        return self.is_quiet and bool(self._held or _requests(self._trainer.control) or buffers.has_news)

    def _quiet_schedule(self) -> str | None:
        """Describe when this worker logs, evaluates and saves, or return None if a script may decide."""
        trainer = self._trainer
        hooks = (getattr(own, name, None) for own in trainer.callback_handler.callbacks for name in _EVENTS)
        if not (self._has_quiet_steps and all(_comes_from(hook, _QUIET_CALLBACKS) for hook in hooks)):
            return None
        steps = [getattr(trainer.state, name) for name in _SCHEDULE_IN_STATE]
        return repr(steps + [getattr(trainer.args, name) for name in _SCHEDULE_IN_ARGS])


def _requests(control: TrainerControl) -> set[str]:
    return {name for name in _REQUESTS if getattr(control, name)}


def _comes_from(method: object, modules: tuple[str, ...]) -> bool:
    return str(getattr(method, "__module__", None)).startswith(modules)
