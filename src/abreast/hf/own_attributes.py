"""What a subclass's step does to the trainer's attributes, or asks of `.grad`, on one worker's micro-batch.

Note [Journal]: a step's reads and writes of the trainer's plain data go into a journal, and are then undone.
All workers replay the journals in the order of the micro-batches. That is what one process would do, unless
a step has read something that an earlier micro-batch has changed, which is refused.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from abreast._util.overrides import replaced
from abreast.hf import rewards
from abreast.hf.journal import Journal

_STEP_METHODS = ("get_batch_samples", "training_step", "compute_loss", "prediction_step")
_LIBRARIES = ("abreast.", "transformers.", "trl.", "sentence_transformers.")
_OF_TRL = ("_step", "_current_train_step_time", "_total_train_tokens", "_metrics", "_logs", *rewards.LOGGED)
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_READS_GRADIENTS = (
    "training_step reads .grad, which in one process holds the update's earlier micro-batches, and here only "
    "this worker's. Do that in a callback's on_pre_optimizer_step, or make global_batch_size one micro-batch"
)


def has_own_step(trainer: object) -> bool:
    """Say whether code of the script's takes part in the trainer's steps."""
    modules = (getattr(getattr(trainer, name), "__module__", None) for name in _STEP_METHODS)
    of_class = (getattr(type(trainer), name).__module__ for name in _STEP_METHODS)
    return not all(str(module).startswith(_LIBRARIES) for module in (*modules, *of_class))


class JournalledAttributes:
    """A base for trainers, whose plain attributes go through a journal inside `following`."""

    def __getattribute__(self, name: str) -> Any:
        journal = _journal_for(self, name)
        return super().__getattribute__(name) if journal is None else journal.get_attribute(name)

    def __setattr__(self, name: str, value: object) -> None:
        if (journal := _journal_for(self, name)) is None:
            super().__setattr__(name, value)
        else:
            journal.set_attribute(name, value)


def _journal_for(trainer: object, name: str) -> Journal | None:
    """Return the journal that follows an attribute. Methods and properties have none."""
    journal: Journal | None = object.__getattribute__(trainer, "__dict__").get("_journal")
    if journal is None or name in journal.exempt or name.startswith("__"):
        return None
    return None if hasattr(getattr(type(trainer), name, None), "__get__") else journal


@contextlib.contextmanager
def following(trainer: Any, is_trl: bool) -> Iterator[Journal]:
    """Keep a journal of a block. One that gathers runs alike on all workers, and so stays in effect."""
    journal, num_gathers = Journal(trainer, _OF_TRL if is_trl else ()), trainer.accelerator.num_gathers
    with replaced(trainer, _journal=journal):
        yield journal
    journal.close(stays_in_effect=trainer.accelerator.num_gathers > num_gathers)


class _GradientReads(TorchFunctionMode):
    """Notices a read of `.grad`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_one = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_seen_one |= function == _GET_GRAD
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_gradient_reads(accelerator: Any, journal: Journal) -> Iterator[None]:
    """Object if a step reads `.grad` after one of its backward passes. Other code stays outside the mode."""
    reads, after_backward = _GradientReads(), contextlib.ExitStack()

    @contextlib.contextmanager
    def around_backward() -> Iterator[None]:
        after_backward.close()
        yield
        after_backward.enter_context(reads)

    with after_backward, replaced(accelerator, around_backward=around_backward):
        yield
    if reads.has_seen_one:
        journal.objections.append(_READS_GRADIENTS)
