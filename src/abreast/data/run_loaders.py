"""What the loaders of one run have in common."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from abreast._util.progress import Progress
from abreast.data.passes import Pass
from abreast.data.position import History, Position
from abreast.data.randomness import LoopGenerators
from abreast.data.resumed_order import ResumedOrder
from abreast.data.seeds import Seeds
from abreast.data.source import Place, Source
from abreast.errors import warn


class SavedLoader(NamedTuple):
    signature: Mapping[str, object]
    place: Place
    history: History


class RunLoaders:
    """The positions of a run's loaders, and the seeds and generators that they share."""

    def __init__(self, seeds: Seeds, generators: LoopGenerators, progress: Progress) -> None:
        self.seeds = seeds
        self.generators = generators
        self.order = ResumedOrder(seeds, generators, progress)
        self.positions: list[Position] = []  # in the order of preparing, which `Source.number` counts
        self._progress = progress
        self.unclaimed: list[SavedLoader] = []  # saved inside a pass, and not yet prepared by this script
        self.between_epochs: list[SavedLoader] = []  # those that trained, and are not yet prepared either
        # Numbers of loaders that a load has left at their start, though one may be the loader that trained.
        self.doubtful: set[int] = set()

    def open_position(self, source: Source) -> Position:
        """Add a loader. One that is prepared after `load` takes up the place of an equal one in that."""
        saved = next((saved for saved in self.unclaimed if saved.signature == source.signature()), None)
        if not self.seeds.num_loaders:
            self.seeds.agree(source.group)
        number = self.seeds.number_next_loader() if saved is None else saved.history.number
        position = Position(source, number, self._progress, self.generators, self.order)
        if saved is not None:
            self.unclaimed = [other for other in self.unclaimed if other is not saved]
            position.restore(saved.place, saved.history)
            if position.length.is_last(saved.place.turn):
                warn(
                    "this loader continues the one that was saved in its last turn, and so its first pass is "
                    "empty; if the script has gone on to the next epoch, save after the loop over the loader"
                )
        elif likes := [old for old in self.between_epochs if old.signature == source.signature()]:
            position.missed_epoch = likes[-1].place.epoch
        self.positions.append(position)
        return position

    def after_backward(self, newly_trained: Iterable[Pass]) -> None:
        """Take note of a backward pass, which is the first on these passes."""
        for trained in newly_trained:
            if not trained.source.is_given:
                self.positions[trained.source.number].begin_training(trained)
        self.order.after_backward()

    def count_seconds(self) -> float:
        """Add up the time that the loaders have spent on loading."""
        return sum(position.source.seconds for position in self.positions)

    def release(self) -> None:
        for position in self.positions:
            position.source.release()
