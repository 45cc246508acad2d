"""Running the Trainer's code on one batch of this worker's, as one process would run it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from abreast._util import rng
from abreast.hf import logged_counts
from abreast.hf.accelerator import Scope
from abreast.hf.logged_counts import Counts
from abreast.hf.one_process import as_one_process


@contextlib.contextmanager
def on_one_batch(trainer: Any, seed: int, is_filler: bool) -> Iterator[Counts]:
    """Give a batch random numbers of its own, and yield what the libraries count of it."""
    accelerator = trainer.accelerator
    outer = rng.get_state(accelerator.device)
    rng.seed_all(seed, accelerator.device)
    accelerator.is_filler = is_filler
    accelerator.takes_trl_counts = logged_counts.has_trl_counts(trainer)
    try:
        with (
            accelerator.working_on(Scope.FILLER if is_filler else Scope.BATCH, in_loss=True),
            as_one_process(accelerator),
            trainer.run.integration.sequences_split(),
            logged_counts.taking_counts(trainer) as counts,
        ):
            yield counts
    finally:
        accelerator.is_filler = False
        rng.set_state(outer, accelerator.device)
