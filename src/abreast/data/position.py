"""Where a loader stands: its epoch, and the place at which a resumed run goes on."""

from abreast.data.passes import Pass
from abreast.data.randomness import RandomScopes
from abreast.data.source import Place, Source
from abreast.progress import Progress


class Position:
    def __init__(self, source: Source, progress: Progress, scopes: RandomScopes) -> None:
        self.source = source
        self.latest: Pass | None = None
        self._progress = progress
        self._scopes = scopes
        self._num_passes = 0
        self._epoch = 0  # where there is no latest pass
        self._loaded: Place | None = None  # a checkpoint's, until a pass has used it
        self._has_trained = False

    @property
    def epoch(self) -> int:
        """The number of the pass that is running, or else of the next one."""
        latest = self.latest
        if latest is None:
            return self._epoch
        return latest.epoch + 1 if latest.is_epoch and not latest.active else latest.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        if self._moved_on or (self._loaded and epoch != self._loaded.epoch):
            self._loaded = None
        self._epoch, self.latest = epoch, None
        self.source.set_epoch(epoch)

    def begin_pass(self, micro_batch_size: int | None) -> Pass:
        if self.latest is not None:
            self._epoch = self.latest.epoch + self._moved_on
        if self._moved_on:
            self._loaded = None
        elif self._loaded and self._loaded.source and self.latest is not None:
            self.source.load_state_dict(self._loaded.source)  # a look at the first batch has moved it
        self._num_passes += 1
        start = self._loaded or Place(self._epoch)
        self.latest = Pass(
            self.source, self._num_passes, start, micro_batch_size, self._progress, self._scopes
        )
        return self.latest

    def return_to(self, running: Pass) -> None:
        """This pass goes on, although another has begun since."""
        self.latest = running

    def end_pass(self, ended: Pass, outer: Pass | None) -> None:
        """`outer` is the pass that was the latest when this one began."""
        self._has_trained |= ended.trained
        ended.end()
        if outer is not None and outer.active and outer.trained and not ended.trained:
            self.latest = outer  # this was a validation pass over the training data

    def place(self) -> Place:
        latest, progress = self.latest, self._progress
        if latest is None or not self._is_unfinished(latest):
            if self._loaded and not self._moved_on:
                return self._loaded
            return Place(self.epoch, 0, self.source.state_dict(None, True))
        # A save at the top of the loop's body comes before the batch is trained on.
        about_to_train = latest.turn == 1 and progress.has_optimizer and not progress.has_trained
        again = latest.awaits_backward and (self._has_trained or latest.trained or about_to_train)
        position = latest.previous_position if again else latest.position
        return Place(
            latest.epoch, position, self.source.state_dict(latest.trace, not again), latest.random_state
        )

    def restore(self, place: Place) -> None:
        assert place.source is not None
        self._epoch, self.latest, self._loaded = place.epoch, None, place
        self.source.set_epoch(place.epoch)
        self.source.load_state_dict(place.source)

    @property
    def _moved_on(self) -> bool:
        return self.latest is not None and self.latest.is_epoch

    def _is_unfinished(self, latest: Pass) -> bool:
        """Whether a resumed run should finish this pass. It should after `break`, then `save`."""
        if latest.active or latest.exhausted:
            return latest.active
        progress = self._progress
        only_looked = progress.has_trained or (latest.turn <= 1 and progress.has_optimizer)
        return (self._has_trained or not only_looked) and latest.last_update == progress.updates
