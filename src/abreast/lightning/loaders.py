"""Prepared loaders as Lightning's loops use them, which keep an iterator for longer than its pass lasts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from abreast._util.overrides import replaced
from abreast.data.loader import Loader


class LightningLoader:
    """Ends its pass when it is told to, or when the next begins."""

    def __init__(self, loader: Loader, trains: bool) -> None:
        self.loader = loader
        self.trains = trains
        self.is_trained_on = False  # in its running pass
        self.is_used_up = False  # before a resume, in an epoch that other loaders go on with
        self._pass: Any = None
        self._epoch = 0  # of that pass

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict"):  # the run keeps the place in the data
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.end_pass()
        if self.is_used_up:
            self.is_used_up = False
            return iter(())
        self._epoch = self.loader.epoch if self.trains else 0
        self._pass = iter(self.loader)
        return (batch for batch in self._pass)

    def end_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass, self.is_trained_on = None, False

    def end_epoch(self) -> None:
        """End the pass, and count it as an epoch even if `limit_train_batches` has cut it short."""
        if self.is_trained_on and self._pass is not None:
            self.end_pass()
            self.loader.set_epoch(self._epoch + 1)


def loaders_of(loop: Any) -> list[LightningLoader]:
    """List the loaders that one of Lightning's loops has at present."""
    flattened = loop._combined_loader.flattened if loop._combined_loader is not None else ()
    return [loader for loader in flattened if isinstance(loader, LightningLoader)]


def end_passes(loop: Any) -> None:
    for loader in loaders_of(loop):
        loader.end_pass()


def end_epoch_if_done(fit_loop: Any) -> None:
    for loader in loaders_of(fit_loop) if fit_loop.epoch_loop.batch_progress.is_last_batch else ():
        loader.end_epoch()


def end_passes_in_time(trainer: Any, undo: contextlib.ExitStack) -> None:
    """End passes before the hooks of an epoch's end, or those would count as part of the last batch."""

    def do_before(loop: Any, name: str, action: Callable[[Any], None]) -> None:
        stock = getattr(loop, name)

        def method() -> Any:
            action(loop)
            return stock()

        undo.enter_context(replaced(loop, **{name: method}))

    val_loop = trainer.fit_loop.epoch_loop.val_loop
    for loop in (val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        do_before(loop, "on_run_end", end_passes)
    do_before(trainer.fit_loop, "on_advance_end", end_epoch_if_done)
