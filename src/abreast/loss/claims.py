"""What a worker knows of a loss and cannot judge alone, for the others to check.

Claims travel with the weights. They seldom change from step to step, and then cost no communication.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

from abreast.errors import AbreastError
from abreast.loss.watch.marks import Mixed
from abreast.parallel.strategy import Objection


class Alike(NamedTuple):
    """A claim that all workers with real samples have the same value, or else get an error."""

    message: str
    value: Hashable
    place: int = 0  # claims at different places in a window are not compared


class Beside(NamedTuple):
    """What a worker says of a metric that a filler would cancel if it came from the batch."""

    batch: Hashable  # the batch's name
    is_filler: bool
    is_doubtful: bool  # whether anything speaks for other data
    value: Hashable  # a digest


_SUMS_AND_MEANS = (
    "some of the losses that are pooled here are sums and others are means; give all workers and "
    "micro-batches the same reduction="
)
IS_SUMMED = {summed: Alike(_SUMS_AND_MEANS, summed) for summed in (False, True)}

CURES = (
    "To use the whole batch, take its rows with run.gather(rows, grad=True) or its totals with run.sum. To "
    "use groups that are the same on any number of workers, train on loader.steps(chunk_size=...). To use "
    "each worker's own share, as DDP does, put the line inside `with run.per_worker():`"
)


def mixed(mark: Mixed) -> str:
    return f"{mark.cause}, so the result would depend on the number of workers. {CURES}"


def padded(what: str) -> str:
    return (
        f"{what} has shares that are padded to different lengths, and counts their padding, so the result "
        "would depend on the number of workers; leave the padding out by a mask, pad to a fixed length, or "
        "train on loader.steps(chunk_size=...). To accept it, put the line inside `with run.per_worker():`"
    )


def unknown_batch(call: str) -> str:
    return (
        f"{call} got a value that has rows of a filler among those of real samples, which cannot be told "
        "apart any more; pass batch=, with the batch as the loader yielded it, or make one call for each "
        "batch, inside the loop"
    )


def check(claims: Collection[Hashable], call: str) -> None:
    """Raise if the workers' pooled claims conflict. Every worker has the same ones, and so raises alike."""
    messages = [claim.message for claim in claims if isinstance(claim, Objection)]
    versions = Counter((claim.message, claim.place) for claim in claims if isinstance(claim, Alike))
    if messages := sorted(messages) or sorted(
        message for (message, _), count in versions.items() if count > 1
    ):
        raise AbreastError(messages[0])
    if _may_cancel_other_data([claim for claim in claims if isinstance(claim, Beside)]):
        raise AbreastError(
            f"{call} cannot tell whether its value comes from the current batch, in which a worker has a "
            "filler; pass batch=, with that batch, or batch=() if it comes from other data"
        )


def _may_cancel_other_data(claims: list[Beside]) -> bool:
    """Say whether leaving out a filler's worker could lose a value. It cannot if the others have it too."""
    for batch in {claim.batch for claim in claims}:
        stated = [claim for claim in claims if claim.batch == batch]
        kept, cancelled = ({own.value for own in stated if own.is_filler is side} for side in (False, True))
        if cancelled and cancelled != kept and any(own.is_doubtful for own in stated):
            return True
    return False
