"""The prepared loader."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sized
from typing import Any

from abreast import rng
from abreast.data.agreement import agreed_turns, check_same_data
from abreast.data.cursor import Cursor, Pass
from abreast.data.source import Source
from abreast.data.turn import Batch, Turn
from abreast.errors import AbreastError, check_count
from abreast.nested import to_device


class Loader:
    """Yields this worker's share of each batch, on its device. Every worker must iterate it.

    Attributes that it lacks, such as `dataset` and `batch_size`, are those of the original.
    """

    def __init__(self, original: Any, source: Source, cursor: Cursor) -> None:
        self.original = original
        self._source = source
        self._cursor = cursor
        self._epoch = 0
        self._pass: Pass | None = None  # the latest one
        self._loaded: dict[str, Any] | None = None  # a checkpoint's state, until a pass has used it
        self._trains = False
        plan = source.plan
        check_same_data(source, {"split": plan.split, "tail": plan.tail} | self._sizes(plan.split != "none"))
        self._length = self._count_turns()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        """Turns in a whole epoch."""
        if self._length is None:
            raise TypeError("this loader's length is not known in advance")
        return self._length()

    def __bool__(self) -> bool:
        return self._length is None or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self._turns(None)) as turns:
            for current, (batch,) in turns:
                current.batch = batch
                yield _on_device(batch, self._cursor)

    def steps(self, micro_batch_size: int | None = None) -> "Steps":
        """One `Step` per update, each of which yields this worker's share in micro-batches."""
        if micro_batch_size is not None:
            check_count("micro_batch_size", micro_batch_size)
        return Steps(self, micro_batch_size)

    @property
    def num_real(self) -> int:
        """The real samples in the current batch: 0 for a filler, and without padding."""
        return 0 if self._pass is None or self._pass.batch is None else self._pass.batch.num_real

    @property
    def epoch(self) -> int:
        """The number of the pass that is running, or else of the next one."""
        last = self._pass
        return self._epoch if last is None else last.epoch + (not last.active and self._counts(last))

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. A loaded place inside that same epoch is kept."""
        check_count("epoch", epoch, 0)
        if self._loaded and (epoch != self._loaded["epoch"] or (self._pass and self._counts(self._pass))):
            self._loaded = None
        self._epoch, self._pass = epoch, None
        self._source.set_epoch(epoch)

    def _counts(self, some: Pass) -> bool:
        """A look at the first batch, with no training, is not an epoch."""
        return some.complete or some.turn > 1 or some.trained or some.first_update != self._cursor.updates()

    def _turns(self, micro: int | None) -> Generator[tuple[Pass, list[Batch]], None, None]:
        source, cursor, team, outer = self._source, self._cursor, self._source.team, self._pass
        if team.joining:
            team.exchange("a pass over a loader", everyone=True)
        current, turns = self._begin(micro)
        try:
            since = cursor.busy_seconds()
            for turn in turns:
                cursor.data_seconds += cursor.busy_seconds() - since
                self._pass = cursor.current = current
                current.advance(turn, source.plan.tail == "ragged")
                if turn.batches:
                    cursor.on_turn()
                    yield current, turn.batches
                    if not current.active:
                        raise AbreastError(
                            "run.load was called during this loop; leave the loop and start anew"
                        )
                    if current.stepping:
                        current.stepping, current.closing = False, True
                        cursor.abandon()
                if current.someone_idle and source.shared:
                    cursor.rest()
                since = cursor.busy_seconds()
            if source.plan.tail == "ragged":
                cursor.rest()
            current.complete, self._pass = True, current
        except Exception as error:
            team.watchdog.report(error)
            raise
        finally:
            self._trains |= current.trained
            cursor.leave(current)
            if outer is not None and outer.active and outer.trained and not current.trained:
                self._pass = outer  # this was a validation pass over the training data

    def _begin(self, micro: int | None) -> tuple[Pass, Iterator[Turn]]:
        source, cursor, last = self._source, self._cursor, self._pass
        moved_on = last is not None and self._counts(last)
        self._epoch = self._epoch if last is None else last.epoch + moved_on
        if moved_on:
            self._loaded = None
        elif self._loaded and last is not None:
            source.load_state_dict(self._loaded["source"])
        loaded = self._loaded or {"position": 0, "source": {"trace": None}, "stream": None}
        skip = loaded["position"]
        current = self._pass = Pass(self._epoch, cursor.updates(), position=skip, previous=skip)
        source.set_epoch(current.epoch)
        seed = rng.derive("loop", source.seed, source.team.rank, current.epoch, current.first_update)
        cursor.enter(current, seed, loaded["stream"])
        turns = source.turns(current.epoch, skip, micro, current.trace, loaded["source"]["trace"])
        if source.team.size > 1 and source.must_agree(micro):
            turns = agreed_turns(turns, source, skip)
        return current, turns

    def _count_turns(self) -> Callable[[], int] | None:
        source, plan = self._source, self._source.plan
        try:
            own = len(source.loader)
        except (TypeError, NotImplementedError):  # a stream, or a sampler, of unknown length
            own = None
        if plan.split == "none" and plan.tail != "ragged":
            lengths = list(source.team.exchange("prepare (loader)", own, everyone=True).values())
            return None if None in lengths else lambda: max(lengths)
        if own is None:
            return None
        if plan.split == "batches":
            first = plan.rank if plan.tail == "ragged" else 0
            return lambda: len(range(first, len(source.loader), plan.size))
        if plan.split == "samples" and plan.tail == "ragged" and (batch_size := plan.batch_size):
            return lambda: self._count_ragged(batch_size)
        return lambda: len(source.loader)

    def _count_ragged(self, batch_size: int) -> int:
        """A worker sits out every batch with too few samples to reach it."""
        source, turns = self._source, len(self._source.loader)
        samples = source.samplers[1] if len(source.samplers) > 1 else source.dataset
        last = min(len(samples) - (turns - 1) * batch_size, batch_size)
        return (turns - (last <= source.plan.rank)) * (batch_size > source.plan.rank)

    def _sizes(self, known: bool = True) -> dict[str, Any]:
        source = self._source
        if not known:
            return {}
        sized = isinstance(source.dataset, Sized) and bool(source.samplers)
        return {
            "the length of the data set": len(source.dataset) if sized else None,
            "the batch size": source.plan.batch_size,
            "drop_last": getattr(source.loader.batch_sampler, "drop_last", None),
        }

    def _signature(self) -> dict[str, Any]:
        """What a checkpoint must match."""
        source = self._source
        return {
            "split": source.plan.split,
            "the number of its generators": len(source.generators),
        } | self._sizes()

    def _state(self) -> dict[str, Any]:
        cursor, last = self._cursor, self._pass
        if last is None or not self._continues(last):
            if self._loaded and not (last and self._counts(last)):
                return self._loaded
            return {
                "epoch": self.epoch,
                "position": 0,
                "source": self._source.state_dict(None, True),
                "stream": None,
            }
        # A save at the top of the loop's body comes before the batch is trained on.
        training = (
            self._trains or last.trained or (last.turn == 1 and not cursor.trained and cursor.has_optimizer())
        )
        again = last.fresh and training
        return {
            "epoch": last.epoch,
            "position": last.previous if again else last.position,
            "source": self._source.state_dict(last.trace, not again),
            "stream": cursor.stream_of(last),
        }

    def _continues(self, last: Pass) -> bool:
        """Whether a resumed run should finish this pass. It should after `break`, then `save`."""
        cursor = self._cursor
        if last.active or last.complete:
            return last.active
        stopped_training = self._trains or not (cursor.trained or (last.turn <= 1 and cursor.has_optimizer()))
        return stopped_training and last.last_update == cursor.updates()

    def _restore(self, state: dict[str, Any], seed: int) -> None:
        self._source.seed = seed
        self._epoch, self._pass, self._loaded = state["epoch"], None, state
        self._source.set_epoch(self._epoch)
        self._source.load_state_dict(state["source"])


class Steps:
    def __init__(self, loader: Loader, micro: int | None) -> None:
        self._loader = loader
        self._micro = micro

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator["Step"]:
        with contextlib.closing(self._loader._turns(self._micro)) as turns:
            for current, batches in turns:
                yield Step(current, batches, self._loader._cursor)


class Step:
    """The micro-batches of one update, as many on every worker. It can be iterated again.

    Backward passes pool, and communicate on the last micro-batch only.
    """

    def __init__(self, current: Pass, batches: list[Batch], cursor: Cursor) -> None:
        self._pass = current
        self._batches = batches
        self._cursor = cursor
        # Outside the inner loop, the current batch is the whole share.
        size = sum(batch.size for batch in batches if not batch.filler)
        real = sum(batch.num_real for batch in batches)
        self._whole = current.batch = Batch(None, size, real, not size, sum(b.size for b in batches) - size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        current, cursor = self._pass, self._cursor
        current.stepping, current.unrolled = True, None
        for batch in self._batches:
            cursor.current, current.batch, current.lane = current, batch, 0
            current.closing = batch is self._batches[-1]
            yield _on_device(batch, cursor)
        cursor.flush()
        current.stepping, current.batch, current.lane = False, self._whole, 0
        current.unrolled = 0 if current.fresh and len(self) > 1 else None


def _on_device(batch: Batch, cursor: Cursor) -> Any:
    return batch.data if cursor.device.type == "cpu" else to_device(batch.data, cursor.device)
