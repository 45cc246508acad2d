"""Putting rows back into the data's order, where `lengths=` has dealt the samples in another."""

from collections.abc import Sequence

import numpy as np

from abreast.data.turn import NO_PLACE, UNKNOWN
from abreast.errors import AbreastError


def order_of(places: Sequence[np.ndarray], lengths: Sequence[int], call: str) -> list[int]:
    """List the real rows of several values, which are taken end to end, in the order of their samples.

    `places` has one entry for each row that a value's batch had, and `lengths` are those of the values.
    """
    if any((own == UNKNOWN).any() for own in places):
        raise AbreastError(
            f"{call} cannot tell the order of the samples, since the collate function has dropped some, or "
            "the pass has millions of them; filter the data set first, or gather batch by batch"
        )
    for counted in (places, [own[own != NO_PLACE] for own in places]):
        if list(lengths) == list(map(len, counted)):
            flat = np.concatenate(counted)
            return np.argsort(flat)[(flat == NO_PLACE).sum() :].tolist()  # type: ignore[no-any-return]
    raise AbreastError(
        f"{call} cannot tell which rows are whose, in samples that lengths= has dealt out of order; give "
        "one row for each sample, or a list with one tensor for each. For a total, use run.sum"
    )


def is_in_order(places: Sequence[np.ndarray]) -> bool:
    """Say whether the real samples, end to end, already are in the data's order."""
    flat = np.concatenate(places)
    real = flat[flat != NO_PLACE]
    return bool((real >= 0).all() and (np.diff(real) > 0).all())
