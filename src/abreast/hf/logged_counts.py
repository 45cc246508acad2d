"""Replaying on all workers what libraries and subclasses count or log inside their losses on one."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from abreast._util.nested import map_tensors
from abreast._util.overrides import replaced
from abreast.hf import own_attributes
from abreast.hf.journal import Replay

Counts = dict[str, Any]
"""What the libraries would have noted for one micro-batch."""


# Methods through which a loss hands in what is to be logged: of sentence-transformers, and of ORPO and CPO.
_NOTING = ("track_loss_components", "store_metrics")


def has_trl_counts(trainer: Any) -> bool:
    """Say whether a trainer is one of TRL's, and keeps what it logs where `taking_counts` finds it."""
    is_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
    return is_trl and (hasattr(trainer, "_metrics") or hasattr(trainer, "store_metrics"))


def has_counts(trainer: Any) -> bool:
    """Say whether a trainer keeps any tally that `taking_counts` stands in for."""
    is_noting = any(hasattr(trainer, name) for name in _NOTING)
    return has_trl_counts(trainer) or is_noting or _follows_own_step(trainer)


def _follows_own_step(trainer: Any) -> bool:
    return bool(trainer.run.data_size > 1 and own_attributes.has_own_step(trainer))


def check_loss(trainer: Any) -> None:
    losses = getattr(trainer, "loss", None)
    for loss in losses.values() if isinstance(losses, dict) else [losses]:
        if any(
            getattr(module, "gather_across_devices", False) for module in getattr(loss, "modules", list)()
        ):
            raise ValueError(
                "abreast.hf cannot honour gather_across_devices=True, with which the negatives depend on the "
                "number of workers; leave it out, and raise per_device_train_batch_size with a cached loss"
            )


@contextlib.contextmanager
def taking_counts(trainer: Any) -> Iterator[Counts]:
    """Collect what the trainer would add to its tallies, and leave those as they are."""
    counts: Counts = {"calls": []}
    is_trl = has_trl_counts(trainer)
    with contextlib.ExitStack() as stack:
        if is_trl and hasattr(trainer, "_metrics"):
            metrics = {mode: collections.defaultdict(list) for mode in trainer._metrics}  # type: ignore[var-annotated]
            stack.enter_context(replaced(trainer, _metrics=metrics, _total_train_tokens=0))
            stack.callback(lambda: counts.update(metrics=metrics, tokens=trainer._total_train_tokens))
        if is_trl and hasattr(trainer, "_logs"):  # the table of an evaluation's completions
            counts["table"] = {name: _empty_like(column) for name, column in trainer._logs.items()}
            stack.enter_context(replaced(trainer, _logs=counts["table"]))
        names = [name for name in _NOTING if hasattr(trainer, name)] + ["log"] * _follows_own_step(trainer)
        stack.enter_context(
            replaced(trainer, **{n: functools.partial(_note, counts["calls"], n) for n in names})
        )
        if _follows_own_step(trainer):
            counts["journal"] = stack.enter_context(own_attributes.following(trainer, is_trl))
        yield counts


def add_counts(trainer: Any, counts: Counts, replay: Replay) -> None:
    """Add one micro-batch's counts. Those that have run at the same time share their `replay`."""
    if "journal" in counts:
        replay.apply(counts["journal"])
    _extend(getattr(trainer, "_logs", {}), counts.get("table", {}))
    if counts.get("tokens"):
        trainer._total_train_tokens += counts["tokens"]
    for mode, metrics in counts.get("metrics", {}).items():
        for name, values in metrics.items():
            if name == "num_tokens":  # it is the running total, and not a list to take the mean of
                trainer._metrics[mode][name] = [trainer._total_train_tokens - counts["tokens"] + values[-1]]
            else:
                trainer._metrics[mode][name] += values
    for name, args, options in counts["calls"]:
        getattr(trainer, name)(*args, **options)


def _empty_like(column: object) -> Any:
    return collections.defaultdict(list) if isinstance(column, dict) else []


def _extend(table: Any, more: Any) -> None:
    if isinstance(more, dict):
        for name, column in more.items():
            _extend(table[name], column)
    else:
        table.extend(more)


def _note(calls: list[Any], name: str, *args: Any, **options: Any) -> None:
    calls.append((name, *map_tensors(lambda own: own.detach().clone(), (args, options))))
