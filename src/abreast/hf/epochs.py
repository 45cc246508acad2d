"""The Trainer's way through its data, and the way back to a saved place in it.

The stock Trainer works out its place from the number of steps. That fails after a short epoch and for a
stream, and it leaves out the end of an epoch whose last update was saved. So the place is saved too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import transformers.trainer
from transformers.trainer_utils import has_length

from abreast._util import rng
from abreast._util.overrides import replaced
from abreast.errors import AbreastError
from abreast.hf.loader import DealtLoader, OrderStart, OwnChunks, WholeLoader

_WRAPPED = ("get_train_dataloader", "_init_training_state", "_load_rng_state")


class TrainerPlace(NamedTuple):
    """Where a Trainer stands in its data. `abreast_state.json` has these fields."""

    epoch: int = 0
    updates: int = 0  # of this epoch that have been taken
    updates_per_epoch: int | None = None  # None for a stream with no length
    is_used_up: bool = False  # whether the epoch has no more
    has_ended: bool = False  # whether the callbacks have heard so, as they also do when training stops


def set_random(saved: dict[str, Any]) -> None:
    """Restore Python's, NumPy's and torch's CPU generators. The device's is seeded anew for each batch."""
    if saved:
        rng.set_state(saved | {"torch": saved["cpu"]})


class TrainerEpochs:
    """Reads the epochs of one call of `train`, and resumes them at a saved place."""

    def __init__(self, trainer: Any, saved_place: TrainerPlace | None, saved_random: dict[str, Any]) -> None:
        self._trainer = trainer
        self._saved_place, self._saved_random = saved_place, saved_random
        self._stock = {name: getattr(trainer, name) for name in _WRAPPED}
        self._size = 0  # the micro-batches of an update
        self._loader: DealtLoader | None = None
        self._length: int | None = None  # of the first epoch, which the loop takes for that of all
        self._place = TrainerPlace()
        self._start: OrderStart | None = None  # of this epoch
        self._skip = 0  # the updates of the resumed epoch that have been made
        self._only_ends = False  # whether nothing but its end is left of the resumed epoch
        self._iterator: object = None  # the loop's, which is new in each epoch
        self._updates: Iterator[OwnChunks] | None = None

    @property
    def place(self) -> TrainerPlace:
        if self._trainer.control.should_epoch_stop:
            return self._place._replace(is_used_up=True)
        return self._place

    def generators(self) -> dict[str, Any]:
        """Return the generators on which this epoch's order and the next one's depend, for a checkpoint."""
        if self._loader is None or self._start is None:
            names = {"abreast_order", "abreast_generators"} & self._saved_random.keys()
            return {name: self._saved_random[name] for name in names}
        return {"abreast_order": tuple(self._start), "abreast_generators": self._loader.own_start().own}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        callbacks = self._trainer.callback_handler
        events = {
            "on_epoch_begin": functools.partial(self._announce, callbacks.on_epoch_begin),
            "on_epoch_end": functools.partial(self._end, callbacks.on_epoch_end),
        }
        with (
            replaced(self._trainer, **self._replacements()),
            # Before 5.25, the Trainer calls this function with no method in between.
            replaced(transformers.trainer, skip_first_batches=self._resume),
            replaced(callbacks, **events),
        ):
            yield

    def goes_on(self, iterator: object) -> bool:
        """Say whether the epoch to which the loop's iterator belongs may have another update."""
        if self._trainer.args.gradient_accumulation_steps != self._size:
            raise AbreastError(
                "gradient_accumulation_steps has been changed during training, which abreast.hf cannot "
                "follow; call train once for each global batch size"
            )
        if iterator is not self._iterator and not self._only_ends:
            self._iterator, self._updates = iterator, self._begin()
        return self._updates is not None

    def next_update(self) -> OwnChunks | None:
        assert self._updates is not None
        own = next(self._updates, None)
        if own is None:
            self._updates, self._place = None, self._place._replace(is_used_up=True)
        else:
            self._place = self._place._replace(updates=self._place.updates + 1, is_used_up=own.is_last)
        return own

    def _replacements(self) -> dict[str, object]:
        return {
            "get_train_dataloader": self._open,
            "_init_training_state": self._find_place,
            "get_resumed_dataloader": self._resume,
            "_load_rng_state": self._load_random_state,
        }

    def _open(self) -> WholeLoader | DealtLoader:
        loader: DealtLoader = self._trainer.accelerator.deal(self._stock["get_train_dataloader"]())
        if self._loader is not None:  # a callback has called
            return loader
        self._loader, self._size = loader, self._trainer.args.gradient_accumulation_steps
        loader.max_tokens = self._trainer.max_tokens
        if has_length(loader.original):
            self._length = loader.num_batches()
            self._place = TrainerPlace(updates_per_epoch=-(-self._length // self._size))
        return WholeLoader(loader)

    def _find_place(self, max_steps: int, per_epoch: int, num_epochs: int, *others: Any) -> tuple[int, int]:
        """Return the epoch and the micro-batches to skip. In data of another length, go by the steps."""
        by_steps: tuple[int, int] = self._stock["_init_training_state"](
            max_steps, per_epoch, num_epochs, *others
        )
        saved, trainer = self._saved_place, self._trainer
        if saved is None or trainer.args.ignore_data_skip:
            return by_steps
        if saved.updates_per_epoch != self._place.updates_per_epoch:
            return by_steps
        self._place, is_finished = saved, trainer.state.global_step >= max_steps
        if saved.has_ended and is_finished:
            return num_epochs, 0
        if saved.has_ended and saved.is_used_up:
            return saved.epoch + 1, 0
        self._only_ends = saved.is_used_up or is_finished
        return saved.epoch, saved.updates * self._size

    def _resume(self, loader: WholeLoader, num_batches: int) -> WholeLoader:
        self._skip = num_batches // self._size
        return loader

    def _load_random_state(self, checkpoint: str | None) -> None:
        """Restore the generators, and keep what the order has drawn if the first update has ended it."""
        self._stock["_load_rng_state"](checkpoint)
        if self._loader is not None and self._start is not None:
            rng.set_state(rng.get_state() | self._loader.drawn_at_end)

    def _announce(self, tell_callbacks: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        return control if self._only_ends else tell_callbacks(args, state, control)

    def _begin(self) -> Iterator[OwnChunks]:
        loader, saved = self._loader, self._saved_random
        assert loader is not None
        start = loader.agree_on_start()
        if self._skip and "abreast_order" in saved:
            start = OrderStart(*saved["abreast_order"])
        elif not self._skip and self._start is None:
            own = saved.get("abreast_generators", [])
            start = start._replace(own=own) if len(own) == len(start.own) else start
        self._place = TrainerPlace(loader.epoch, self._skip, self._place.updates_per_epoch)
        self._start, self._skip = start, 0
        loader.has_begun |= loader.epoch > 0
        return loader.read(self._size, start, self._place.updates, self._length, trains=True)

    def _end(self, tell_callbacks: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._start is None:  # the loop may have asked for no update, and so have loaded no generators
            set_random(self._saved_random)
            control.should_training_stop |= state.global_step >= state.max_steps
        self._place = self.place._replace(has_ended=True)
        self._skip, self._only_ends = 0, False
        return tell_callbacks(args, state, control)
