"""The `lengths=` of a loader: a table by index, or a function of a sample."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils import data

from abreast.data import dealing

GivenLengths = Sequence[float] | npt.ArrayLike | Callable[[Any], float]

_NARROWEST = 256  # in a narrower model, what each token costs beside its arithmetic counts for more
_ONE_EACH = "give one number of at least 0 for each sample of the data set, or a function of a sample"


def attention_span(models: Iterable[torch.nn.Module]) -> int:
    """Estimate the length at which attention costs these models as much as all else does.

    For each token, a block of width d takes about 24 d² operations in its matrices, and 2 to 4 d for each
    token that it attends to. The width is taken to be what most linear layers have as their input.
    """
    modules = (module for model in models for module in model.modules())
    widths = [module.in_features for module in modules if isinstance(module, torch.nn.Linear)]
    return 8 * max(statistics.mode(widths or [0]), _NARROWEST)


class Lengths:
    """Measures the samples of one data set."""

    def __init__(self, given: GivenLengths, dataset: Any) -> None:
        self._dataset = dataset
        self._function = given if callable(given) else None
        self._table = np.empty(0)
        self.checksum = 0  # of the table
        if self._function is not None:
            return
        if isinstance(dataset, data.IterableDataset):
            raise ValueError("a stream has no indices, so lengths must be a function of a sample")
        self._table = table = np.asarray(given)
        if table.ndim != 1 or table.dtype.kind not in "iuf":
            raise ValueError(f"lengths is a {type(given).__name__} that is no row of numbers; {_ONE_EACH}")
        self._check_count()
        self.checksum = zlib.crc32(table.astype(np.float64).data)
        if len(bad := np.flatnonzero(~(np.isfinite(table) & (table >= 0)))):
            raise ValueError(f"lengths has {table[bad[0]]} for sample {bad[0]}; {_ONE_EACH}")

    @property
    def needs_samples(self) -> bool:
        """Whether `of` takes samples, and not their indices."""
        return self._function is not None

    def of(self, items: list[Any]) -> list[float]:
        if self._function is None:
            self._check_count()
            return self._table[items].tolist()  # type: ignore[no-any-return]
        return [self._measure(self._function, sample) for sample in items]

    def check_all_fit(self, max_tokens: int) -> None:
        dealing.check_budget(self._table.max(initial=0), max_tokens)

    def _check_count(self) -> None:
        if len(self._table) != len(self._dataset):
            raise ValueError(
                f"lengths has {len(self._table)} numbers, and the data set has {len(self._dataset)} "
                f"samples; {_ONE_EACH}"
            )

    @staticmethod
    def _measure(function: Callable[[Any], Any], sample: object) -> float:
        try:
            length = function(sample)
        except Exception as error:
            error.add_note("lengths is called with a sample of the data set, and not with its index")
            raise
        length = length.item() if getattr(length, "ndim", None) == 0 else length
        if not isinstance(length, Real) or not 0 <= float(length) < math.inf:
            raise ValueError(f"lengths gave {length!r:.40} for a sample; return a number of at least 0")
        return float(length)
