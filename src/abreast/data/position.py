"""Where a loader stands: its epoch, and the place at which a resumed run goes on.

Note [Epochs]: an epoch is a pass that the loop trains on, and it ends when the loop is done with its
iterator: when it has exhausted it, or has dropped it and either has no batch left or has gone on training.
A checkpoint from before that resumes after the last batch that had a backward pass, even if no batch is left,
so that the code after the loop still runs. A pass with no backward is a *look*, which moves neither the epoch
nor the place. In a run with no optimizer, every loop over the loader is an epoch.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from abreast._util.progress import Progress
from abreast.data.epoch_length import Length
from abreast.data.passes import Pass
from abreast.data.plan import Cut
from abreast.data.randomness import LoopGenerators
from abreast.data.resumed_order import ResumedOrder
from abreast.data.seeds import Draws, OrderDrawer
from abreast.data.source import Place, Source
from abreast.errors import warn


@dataclass
class History:
    """What a loader remembers of its earlier passes. Checkpoints keep it, under these names."""

    number: int  # tells its draws from those of the run's other loaders
    has_trained: bool = False
    looks: int = 0  # those that went through all of the data
    reads_ahead: bool = False  # whether the loop has taken a batch before training on the one before
    stores_batches: bool = False  # whether it has first trained on a pass after that had ended
    # A resumed script repeats the looks that came before training, and they must not use up the saved place.
    looks_before_training: int = 0  # whole ones
    peeks_before_training: int = 0  # those that stopped early
    peeks_after_epoch_read: int = 0  # of those, the ones that followed a reading of `loader.epoch`
    # Where the loop left the previous epoch, if it did not exhaust it, and whether it still had its iterator.
    turns_before_break: int | None = None
    keeps_iterator: bool = False


class Position:
    """Begins the passes over one loader, and works out from them its epoch and its place."""

    def __init__(
        self, source: Source, number: int, progress: Progress, generators: LoopGenerators, order: ResumedOrder
    ) -> None:
        self.source = source
        self.length = Length(source)
        self.history = History(number)
        self.latest: Pass | None = None  # the pass that yielded last
        self.missed_epoch = 0  # that of an equal loader in a checkpoint, loaded before this one was prepared
        self.has_begun = False  # whether a plain loader's persistent workers would have started
        self._progress = progress
        self._generators = generators
        self._order = order
        self._drawer = OrderDrawer(source.seeds, generators, source.group)
        self._passes: list[Pass] = []  # those since the epoch was set that are, or may become, epochs
        self._num_passes = 0
        self._first_epoch = 0  # the number of the first of those
        self._looks_as_epochs = 0  # they stop counting if an optimizer is prepared later
        self._loaded: Place | None = None  # a checkpoint's, until an epoch has used it
        self._looks_to_repeat = self._peeks_to_repeat = 0
        self._passes_at_epoch_read: int | None = None
        self._saved_at: tuple[Pass, int] | None = None  # the pass and turn that the last checkpoint resumes
        self._previous: tuple[Pass, bool] | None = None  # the last epoch, and whether it was open at `iter`

    # The epoch

    @property
    def epoch(self) -> int:
        """The number of the pass that is running, or else of the next one."""
        running = [own for own in self._passes if own.active and not self._has_ended(own)]
        if running and self._pending_place is None:  # a look may have passed over a loaded place
            return running[-1].epoch
        return self._next_epoch()

    def read_epoch(self) -> int:
        """Return the epoch to the script. That shows it to be past the looks that come before its loop."""
        if self._passes_at_epoch_read is None:
            self._passes_at_epoch_read = self._num_passes
        self._looks_to_repeat = 0
        self._peeks_to_repeat = min(self._peeks_to_repeat, self.history.peeks_after_epoch_read)
        self._order.begin_epochs()
        if self.missed_epoch and self._last_epoch is None:
            warn(
                f"this loader starts at epoch 0, though one like it was saved at epoch {self.missed_epoch}; "
                "if it is to continue that one, prepare it before run.load"
            )
            self.missed_epoch = 0
        return self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        loaded = self._pending_place
        self._loaded = loaded if loaded is not None and loaded.epoch == epoch else None
        self._first_epoch, self._looks_as_epochs, self._passes = epoch, 0, []
        self.missed_epoch, self._saved_at = 0, None
        self.source.set_epoch(epoch)

    def _has_ended(self, own: Pass) -> bool:
        """Say whether the loop is done with this epoch, by Note [Epochs].

        An epoch that the loop leaves after as many turns as it gave the previous one has ended too.
        """
        if own.is_finished:
            return True
        history, (_, turn) = self.history, self._reached(own)
        if own.active:
            return history.keeps_iterator and turn == history.turns_before_break
        return turn == history.turns_before_break or self.length.is_last(turn)

    # Passes

    def open_iterator(self) -> int:
        """Draw what a DataLoader draws in `iter`, and return the argument for `close_iterator`."""
        last, loaded = self._last_epoch, self._pending_place
        self._previous = (last, last.active) if last is not None and last.trained else None
        resumes_inside_a_pass = loaded is not None and loaded.draws is not None
        peeks = sum(own.is_peek for own in self._passes)
        self._order.open_iterator(self.source.number, resumes_inside_a_pass, peeks)
        draws_later = resumes_inside_a_pass or self.source.loader.num_workers  # all at once, with workers
        if not draws_later and self._takes_global_base_seed(self._next_epoch()):
            self._drawer.take_base_seed_early()
        return self._order.num_empty_remainders

    def begin_pass(self, cut: Cut) -> Pass:
        start = self._choose_start()
        draws = self._draw(start.epoch, cut) if start.draws is None else Draws(**start.draws)
        is_for_training = self._resumes_training(start)
        self._forget_old_passes()
        self._num_passes, self.has_begun = self._num_passes + 1, True
        self.latest = Pass(self.source, self._num_passes, start, draws, cut, self._progress, self._generators)
        self.latest.resumes_training = is_for_training
        self._passes.append(self.latest)
        return self.latest

    def after_turn(self, running: Pass) -> None:
        """Take note that the pass has read a turn, or has found that there is none."""
        self.latest = running
        self._order.after_turn(running)
        is_first = running.num_turns == (0 if running.exhausted else 1)
        if is_first and running.start.draws is None:
            self._drawer.after_first_batch(running.draws)

    def begin_training(self, trained: Pass) -> None:
        """Take note of a pass's first backward, which makes it an epoch and ends the one before."""
        history = self.history
        if not history.has_trained:
            history.has_trained = True
            history.peeks_before_training = max(trained.number - 1 - history.looks_before_training, 0)
            if self._passes_at_epoch_read is not None:
                history.peeks_after_epoch_read = max(trained.number - 1 - self._passes_at_epoch_read, 0)
        history.stores_batches |= not trained.active
        if self._previous is not None:
            self._remember_end(*self._previous)
        self._order.begin_training(trained)

    def end_pass(self, ended: Pass) -> None:
        if not ended.active:
            return
        ended.end()
        self._drawer.move_outer(ended.draws.drawn_since_first_batch())
        if ended.is_empty_remainder:
            self._order.end_empty_remainder(ended)
            return
        self._order.end_pass(ended, may_yet_train=self.history.stores_batches)
        if not ended.trained:
            self._count_look(ended)
        if running := [own for own in self._passes if own.active]:
            self.latest = running[-1]

    def close_iterator(self, empty_remainders: int) -> None:
        """End the loaded epoch, if that of another loader has ended since `open_iterator`, as under `zip`."""
        if self._order.num_empty_remainders == empty_remainders:
            return
        if (loaded := self._pending_place) is not None and loaded.draws is not None:
            assert loaded.source is not None
            self.source.set_generator_states(loaded.source["generators"])
            self._first_epoch, self._loaded, self._passes = loaded.epoch + 1, None, []

    # Checkpoints

    def place(self, scheduled_epochs: Collection[object], is_saved: bool) -> Place:
        """Return where a resumed run goes on. `scheduled_epochs` has each scheduler's count of steps.

        Only a place that `is_saved`, and not merely kept at hand, is warned of.
        """
        self._remember_reading_ahead()
        current, self._saved_at = self._pass_to_resume(), None if is_saved else self._saved_at
        if current is None and (loaded := self._pending_place) is not None and self._survives_looks(loaded):
            return loaded
        if current is None or (
            self._has_ended(current) and not self._awaits_scheduler(current, scheduled_epochs)
        ):
            return Place(self._next_epoch(), source=self.source.state_dict(None, 0))
        if is_saved and current is not self._passes[-1] and self._passes[-1].active and not current.active:
            warn(
                "the loop has read ahead into the next epoch, whose order a resumed run will draw anew; "
                "save at another update, or read ahead within each epoch"
            )
        position, turn = self._reached(current)
        if is_saved:
            self._saved_at = (current, turn)
        source = self.source.state_dict(current.trace, current.position - position)
        return Place(current.epoch, position, turn, source, current.draws.state_dict())

    def restore(self, place: Place, history: History) -> None:
        assert place.source is not None
        looks = self.history.looks_before_training
        self._looks_to_repeat = max(history.looks_before_training - looks, 0)
        self._peeks_to_repeat = max(history.peeks_before_training - (self._num_passes - looks), 0)
        self.history, self.missed_epoch = history, 0
        self._first_epoch, self._looks_as_epochs, self._loaded = place.epoch, 0, place
        self._passes, self.latest, self._previous = [], None, None
        self.source.set_epoch(place.epoch)
        self.source.load_state_dict(place.source)

    def _awaits_scheduler(self, ended: Pass, scheduled_epochs: Collection[object]) -> bool:
        """Say whether a scheduler shows that the code after the loop has yet to run.

        A loop that reads ahead exhausts its iterator before its last turn, and one that is told to stop may
        drop it in that turn.
        """
        is_in_doubt = self.history.reads_ahead if ended.exhausted else not (ended.active or ended.is_finished)
        return (
            is_in_doubt and self.length.is_last(self._reached(ended)[1]) and ended.epoch in scheduled_epochs
        )

    def _pass_to_resume(self) -> Pass | None:
        last, newest = self._last_epoch, self._passes[-1] if self._passes else None
        if last is not None and not self._has_ended(last):
            return last
        # A save at the top of the loop's body comes before the first backward.
        if newest is not None and newest is not last and newest.active and not newest.start.is_look:
            return newest
        return last

    def _choose_start(self) -> Place:
        loaded, epoch = self._pending_place, self._next_epoch()
        if loaded is None or loaded.source is None:
            return Place(epoch)
        if self._has_seen_remainder:
            if self.history.reads_ahead:  # the loop still holds the rest of that epoch
                return Place(epoch + 1)
            warn(
                "a pass with no backward saw only what was left of the resumed epoch; to look at all of "
                "the data, iterate under torch.no_grad(), or before run.load; if the loop has skipped those "
                "batches, call loader.set_epoch(epoch) at the top of each epoch"
            )
        if self._passes and self._survives_looks(loaded):
            self.source.load_state_dict(loaded.source)  # a look has moved it
        is_look = self._progress.has_optimizer and (self._looks_to_repeat > 0 or not torch.is_grad_enabled())
        if is_look and loaded.position:
            return Place(epoch, is_look=True)
        if self._peeks_to_repeat and self.length.is_last(loaded.turn):  # there is nothing left to peek at
            self._peeks_to_repeat -= 1
            return Place(epoch + 1)
        return loaded

    @property
    def _has_seen_remainder(self) -> bool:
        """Whether the latest pass went from a loaded place to the epoch's end."""
        return bool(self._passes and self._passes[-1].exhausted and self._passes[-1].start.position)

    def _resumes_training(self, start: Place) -> bool:
        """Say whether a pass from this place is the rest of the epoch, even if the loop skips all of it.

        The first such pass may be a look, if the script is known for those or has not yet read the epoch.
        """
        history = self.history
        if not (start.position and history.has_trained) or history.reads_ahead:
            return False
        return self._has_seen_remainder or (self._passes_at_epoch_read is not None and not history.looks)

    def _survives_looks(self, loaded: Place) -> bool:
        """Say whether a loaded place is kept for training. A loader that only serves looks moves on."""
        return self.history.has_trained or loaded.position > 0 or loaded.draws is not None

    # Counting

    @property
    def _trains(self) -> bool:
        return self._progress.has_optimizer or self.history.has_trained

    @property
    def _last_epoch(self) -> Pass | None:
        for own in reversed(self._passes):
            if own.trained or own.is_empty_remainder or (not self._trains and (own.exhausted or own.is_loop)):
                return own
        return None

    @property
    def _pending_place(self) -> Place | None:
        return self._loaded if self._last_epoch is None else None

    def _next_epoch(self) -> int:
        last = self._last_epoch
        if last is not None:
            return last.epoch + 1
        return self._first_epoch - (self._looks_as_epochs if self._progress.has_optimizer else 0)

    def _reached(self, own: Pass) -> tuple[int, int]:
        """Return the position and the turn after the last batch that counts as done."""
        if own.trained_on is not None:
            return own.trained_on.position, own.trained_on.turn
        if self._trains:
            return own.start.position, own.start.turn
        return own.position, own.turn

    def _count_look(self, ended: Pass) -> None:
        if not ended.exhausted:
            return
        history = self.history
        history.looks += 1
        if self._looks_to_repeat:
            self._looks_to_repeat -= 1
        elif not history.has_trained and self._last_epoch is None and not ended.start.position:
            history.looks_before_training += 1

    def _remember_end(self, previous: Pass, was_open: bool) -> None:
        if previous.active:
            return
        _, turn = self._reached(previous)
        was_cut = not (previous.exhausted or previous.ended_with)
        if was_cut and self._saved_at == (previous, turn):
            warn(
                "the last checkpoint resumes inside an epoch that the loop has left for good; call "
                "loader.set_epoch(epoch + 1) before saving"
            )
        self.history.turns_before_break, self.history.keeps_iterator = (turn if was_cut else None), was_open

    def _remember_reading_ahead(self) -> None:
        self.history.reads_ahead |= any(own.was_read_ahead for own in self._passes)

    def _forget_old_passes(self) -> None:
        self._remember_reading_ahead()
        last = self._last_epoch
        if last is not None:
            self._loaded = None
            if not (last.trained or last.is_empty_remainder):
                self._first_epoch, self._looks_as_epochs = last.epoch + 1, self._looks_as_epochs + 1
        self._passes = [own for own in self._passes if own.active or own is last or own is self._passes[-1]]

    # Seeds

    def _draw(self, epoch: int, cut: Cut) -> Draws:
        """Draw a new pass. Looks differ from each other, and do not change the order of a loader's epochs."""
        source, history = self.source, self.history
        may_train = history.has_trained and torch.is_grad_enabled()
        looks = 0 if may_train or not self._progress.has_optimizer else history.looks
        beside = sum(own.active and not own.trained for own in self._passes)
        shares_sequences = source.plan.size < source.group.size
        needs_order = source.shared and (source.order_is_random() or shares_sequences or cut.in_chunks)
        variant = (history.number, looks + beside)
        return self._drawer.begin(
            variant, self._takes_global_base_seed(epoch), needs_order, source.has_stock_order
        )

    def _takes_global_base_seed(self, epoch: int) -> bool:
        has_begun = bool(epoch or self.has_begun or self.history.looks)
        return self.source.own_generator is None and self.source.takes_base_seed(has_begun)
