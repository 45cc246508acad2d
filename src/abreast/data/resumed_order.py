"""Keeping the order of a resumed run, where that order follows torch's global generator.

Every pass draws from that generator, also a look, which is a pass with no backward. A checkpoint has the
generator's state for the next pass that trains. A resumed script may repeat looks that this state already
includes: those that open the script, and those that stand before `save` at the top of the loop's body. So
the state is installed again after them. A script that has trained on no loader may make its batches from its
looks, so there only those count as repeated that came between the last backward and the save. A resumed run
may also leave out a look that stands after `save`, which nothing can make up for, and which gets a warning.
"""

import torch

from abreast._util import rng
from abreast._util.progress import Progress
from abreast.data.passes import Pass
from abreast.data.randomness import LoopGenerators
from abreast.data.seeds import Seeds
from abreast.errors import warn

_MAX_LOOKS = 64
_LOOK_AFTER_SAVE = (
    "a loader is iterated between run.save and the next batch of training, and draws from torch's "
    "generator, so a run resumed there may shuffle otherwise; save after evaluating, or use Run(seed=...)"
)


class _LookInterval:
    """Predicts the update after which the next look comes, since a run that ends at its save never shows."""

    def __init__(self) -> None:
        self.next_look: int | None = None
        self._latest = 0

    def add(self, updates: int) -> None:
        if updates > self._latest:
            self.next_look, self._latest = 2 * updates - self._latest, updates


class ResumedOrder:
    """Follows the passes over all loaders of a run, around its saves and loads."""

    def __init__(self, seeds: Seeds, generators: LoopGenerators, progress: Progress) -> None:
        self.num_empty_remainders = 0  # resumed epochs that had no batch left
        self._seeds = seeds
        self._generators = generators
        self._progress = progress
        self._since_backward: list[Pass] = []  # those that ended with no training

        self._loaded: rng.State | None = None  # the checkpoint's state, until training has gone on from it
        self._loaded_inside_a_pass = False
        self._had_trained_on_a_loader = False
        self._is_opening = False  # whether the resumed script has yet to reach its loop over the epochs
        self._backwards_at_load = 0
        self._awaits_resumed_pass = False
        self._repeated: list[Pass] = []  # the looks since the load that its state includes
        self._to_repeat: list[int] = []  # the saving run's `looks_since_backward`

        self._after_turns, self._after_epochs = _LookInterval(), _LookInterval()
        self._since_save: list[Pass] | None = None  # None once training has gone on
        self._saved_inside_a_pass = False
        self._in_epochs = self._has_trained = False
        self._looks_open_epochs = False  # then a resumed run makes them too

    @property
    def looks_since_backward(self) -> list[int]:
        """The numbers of the loaders that have been looked at since the last backward pass."""
        return [look.source.number for look in self._since_backward if not look.trained]

    def after_load(self, inside_a_pass: bool, has_trained: bool, looks_since_backward: list[int]) -> None:
        """Take note of a checkpoint. `has_trained` says whether any of its loaders had been trained on."""
        self._loaded = self._generators.outer_state() if self._seeds.number is None else None
        self._loaded_inside_a_pass, self._repeated, self._since_save = inside_a_pass, [], None
        self._had_trained_on_a_loader, self._is_opening = has_trained, True
        self._to_repeat = list(looks_since_backward)
        self._awaits_resumed_pass, self._backwards_at_load = inside_a_pass, self._progress.backwards

    def forget_load(self) -> None:
        """Leave the generators to a library that knows which passes its resumed loop repeats."""
        self._loaded = None

    def before_save(self) -> None:
        """Install the loaded state if the loop has only repeated the looks that led up to the loaded save."""
        if self._is_opening or not self._to_repeat:
            return
        looks, self._to_repeat = self._to_repeat, []
        repeats = self._progress.has_optimizer and self.looks_since_backward[-len(looks) :] == looks
        if repeats and not (self._generators.num_passes or self._is_reseeded):
            self._install_loaded()

    def after_save(self, inside_a_pass: bool) -> None:
        self._since_save, self._saved_inside_a_pass = [], inside_a_pass
        interval = self._after_turns if inside_a_pass else self._after_epochs
        if interval.next_look == self._progress.updates and not self.looks_since_backward:
            warn(_LOOK_AFTER_SAVE)

    def begin_epochs(self) -> None:
        """Install the loaded state as the script reaches its loop over the epochs. Later looks are new."""
        self._in_epochs = True
        if self._is_opening and not (self._loaded_inside_a_pass or self._generators.num_passes):
            self._install_loaded()
            self._is_opening = False

    def open_iterator(self, loader: int, resumes_inside_a_pass: bool, peeks: int) -> None:
        """Install the loaded state for a pass that may train, if looks have moved it.

        `peeks` counts the iterators over this loader that the script keeps after their first batch.
        """
        if not self._is_opening or self._generators.num_passes > peeks:
            return
        looked = peeks or any(look.exhausted or look.source.number == loader for look in self._repeated)
        if resumes_inside_a_pass or (looked and not self._is_reseeded):
            self._install_loaded()

    def after_turn(self, running: Pass) -> None:
        """Take note that the pass has read a turn, or has found that there is none."""
        if running.start.draws is not None:
            self._awaits_resumed_pass = False
        elif self._awaits_resumed_pass and running.trained and running.exhausted:
            self._awaits_resumed_pass = False
            warn(
                "the checkpoint was saved inside a loop over another loader, and the resumed script has "
                "trained a whole pass before it; if that pass was done already, skip it by its loader.epoch"
            )
        if running.trained and self._since_backward:
            self._check_looks_before(running, self._after_turns, self._saved_inside_a_pass)
        if running.trained and self._saved_inside_a_pass:
            self._since_save = None

    def end_pass(self, ended: Pass, may_yet_train: bool) -> None:
        if ended.trained:
            return
        if self._is_opening:
            self._undo_if_repeated(ended, may_yet_train)
        self._since_backward = [*self._since_backward[-_MAX_LOOKS:], ended]
        if self._since_save == []:
            self._since_save = [ended]
        self._looks_open_epochs |= self._in_epochs and not self._has_trained

    def end_empty_remainder(self, ended: Pass) -> None:
        self.num_empty_remainders += 1
        self.begin_training(ended)

    def begin_training(self, trained: Pass) -> None:
        """Take note of a pass's first backward, from which on the loaded state is spent."""
        if self.looks_since_backward and not self._looks_open_epochs:
            self._check_looks_before(trained, self._after_epochs, not self._saved_inside_a_pass)
        self._loaded, self._repeated, self._since_save = None, [], None
        self._is_opening, self._has_trained = False, True

    def after_backward(self) -> None:
        self._since_backward = []
        if self._saved_inside_a_pass:  # a resumed run goes through the rest of this turn too
            self._since_save = None

    def _undo_if_repeated(self, look: Pass, may_yet_train: bool) -> None:
        """Install the loaded state after a look that it includes, since a save or a draw may come next."""
        number, is_nested = look.source.number, self._generators.num_passes > 0
        preceded_save = self._progress.has_optimizer and number in self._to_repeat
        if not (preceded_save or self._had_trained_on_a_loader):
            if look.exhausted:  # the script has gone on from the checkpoint
                self._repeated, self._to_repeat = [], []
            return
        self._repeated = [*self._repeated[-_MAX_LOOKS:], look]
        if is_nested:
            if preceded_save and self._loaded_inside_a_pass:
                self._to_repeat.remove(number)
                self._install_loaded()
            return
        if not self._had_trained_on_a_loader:
            self._to_repeat.remove(number)
        if (look.exhausted or preceded_save) and not (may_yet_train or self._is_reseeded):
            self._install_loaded()

    def _check_looks_before(self, trained: Pass, interval: _LookInterval, follows_save: bool) -> None:
        if trained.draws.start is not None:  # its order follows the global generator
            interval.add(self._progress.updates)
            if follows_save and any(not look.trained for look in self._since_save or ()):
                warn(_LOOK_AFTER_SAVE)

    @property
    def _is_reseeded(self) -> bool:
        return self._loaded is not None and torch.initial_seed() != rng.seed_of(self._loaded["torch"])

    def _install_loaded(self) -> None:
        """Put the checkpoint's state back, unless the script has trained on from it without a loader."""
        has_gone_on = self._progress.backwards != self._backwards_at_load and not self._loaded_inside_a_pass
        if self._loaded is not None and not has_gone_on:
            self._generators.update_outer(self._loaded)
