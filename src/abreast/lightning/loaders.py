"""Prepared loaders as Lightning's loops use them, which keep an iterator for longer than its pass lasts."""

import itertools
from collections.abc import Iterator
from typing import Any

from abreast.data.loader import Loader


class LightningLoader:
    """Ends its passes when it is told to, and begins none twice."""

    def __init__(self, loader: Loader, trains: bool) -> None:
        self.loader = loader
        self.trains = trains
        self._pass: Any = None
        self._epoch = 0  # of that pass
        self._unused: list[Any] | None = None  # what it has yielded, until a batch of it is trained on

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict"):  # the run keeps the place in the data
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        """Begin a pass. After a resume, Lightning may open one that it never uses, which then goes on."""
        if self._unused is None:
            self.end_pass()
            self._epoch = self.loader.epoch if self.trains else 0
            self._pass, self._unused = iter(self.loader), [] if self.trains else None
        return itertools.chain(list(self._unused or ()), self._batches_of(self._pass))

    def mark_used(self) -> None:
        self._unused = None

    def end_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass = self._unused = None

    def end_epoch(self) -> None:
        """End the pass, and count it as an epoch even if `limit_train_batches` has cut it short."""
        if self._pass is not None and self._unused is None:
            self.end_pass()
            self.loader.set_epoch(self._epoch + 1)

    def _batches_of(self, running: Iterator[Any]) -> Iterator[Any]:
        for batch in running:
            if self._unused is not None:
                self._unused.append(batch)
            yield batch
        if running is self._pass:
            self._unused = None
