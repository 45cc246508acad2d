"""What TRL and sentence-transformers count inside their loss, taken from one worker and repeated on all."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from abreast.hf.patches import replaced

Counts = dict[str, Any]
"""What the libraries would have noted for one micro-batch."""


def has_trl_loss(kind: type, mixin: type) -> bool:
    """Whether the `compute_loss` behind the mixin's is TRL's, which gathers only to log."""
    behind = kind.__mro__[kind.__mro__.index(mixin) + 1 :]
    return next(base for base in behind if "compute_loss" in vars(base)).__module__.startswith("trl.")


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
def taking_counts(trainer: Any, of_trl: bool) -> Iterator[Counts]:
    """In here the trainer's own tallies stay as they are, and what it adds goes to the result."""
    counts: Counts = {}
    with contextlib.ExitStack() as stack:
        if of_trl and hasattr(trainer, "_metrics"):
            metrics = {mode: collections.defaultdict(list) for mode in trainer._metrics}  # type: ignore[var-annotated]
            stack.enter_context(replaced(trainer, _metrics=metrics, _total_train_tokens=0))
            stack.callback(lambda: counts.update(metrics=metrics, tokens=trainer._total_train_tokens))
        if hasattr(trainer, "track_loss_components"):
            counts["components"] = []
            note = functools.partial(_note_components, counts["components"])
            stack.enter_context(replaced(trainer, track_loss_components=note))
        yield counts


def add_counts(trainer: Any, counts: Counts) -> None:
    if counts.get("tokens"):
        trainer._total_train_tokens += counts["tokens"]
    for mode, metrics in counts.get("metrics", {}).items():
        for name, values in metrics.items():
            if name == "num_tokens":  # it is the running total, and not a list to take the mean of
                trainer._metrics[mode][name] = [trainer._total_train_tokens]
            else:
                trainer._metrics[mode][name] += values
    for components in counts.get("components", ()):
        trainer.track_loss_components(components)


def _note_components(noted: list[dict[str, Any]], components: dict[str, Any]) -> None:
    noted.append({name: value.detach() for name, value in components.items()})
