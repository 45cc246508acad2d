"""The batches that a loop has been given, and which of them a tensor comes from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass


@dataclass(eq=False, slots=True)
class YieldedBatch:
    """A batch that the loop has been given. It does not keep the batch alive."""

    info: BatchInfo
    origin: Pass
    data_id: int  # by which a batch with no tensors is recognised, while it is outstanding
    is_unopened: bool = False  # a share of which the loop has yet to take the first micro-batch
    number: int = 0  # among all that the run has watched
    used: bool = False  # whether a forward, a backward or a metric has come while it was the newest
    has_objects: bool = False  # such as text or arrays, of which the script may make tensors unseen
    taken: set[int] = field(default_factory=set)  # the samples that the script has picked out one by one

    @property
    def is_piece(self) -> bool:
        """Whether one process would have had more samples in its place.

        A chunk is whole by definition, and so are the batches of a loader that is not split by samples.
        """
        plan = self.origin.source.plan
        if plan.split != "samples" or self.origin.cut.in_chunks:
            return False
        return plan.size > 1 or self.is_one_of_several

    @property
    def is_one_of_several(self) -> bool:
        """Whether it is a micro-batch, in a turn that has others."""
        return bool(self.info.micro_batch) or not self.info.ends_turn


class Origin(NamedTuple):
    """The batches that a tensor was computed from. Data that came from no loader has none."""

    batches: frozenset[YieldedBatch] = frozenset()  # of each pass, only the newest
    is_known: bool = False  # and not taken to be the loop's current batch, for want of a mark
    has_real: bool = False
    has_filler: bool = False
    is_piece: bool = False  # as in `YieldedBatch`
    is_joined: bool = False  # whether it has several batches of one pass
    size: int = 0  # the rows of its batch, or 0 if it has several of unlike size
    # Where a filler was joined with real samples: the length and origin of each stretch of rows.
    stretches: tuple[tuple[int, "Origin"], ...] = ()

    @classmethod
    def of(cls, batch: YieldedBatch, is_known: bool = True) -> "Origin":
        info = batch.info
        has_filler = info.is_filler
        return cls(
            frozenset((batch,)), is_known, not has_filler, has_filler, batch.is_piece, False, info.length
        )

    @property
    def is_filler(self) -> bool:
        return self.has_filler and not self.has_real

    @property
    def is_given(self) -> bool:
        """Whether any of its batches has come from `run.share`."""
        return any(batch.origin.source.is_given for batch in self.batches)

    @property
    def is_cut_by_tokens(self) -> bool:
        """Whether it is a chunk of `max_tokens`, whose loss must add up to that of the plain loop."""
        return any(batch.origin.cut.max_tokens is not None for batch in self.batches)

    @property
    def is_one_of_several(self) -> bool:
        return any(batch.is_one_of_several for batch in self.batches)

    @property
    def newest_pass(self) -> Pass | None:
        return max(self.batches, key=lambda batch: batch.number).origin if self.batches else None

    @property
    def rows(self) -> float:
        """The weight of a mean over its samples, which is 1 for data that came from no loader."""
        newest = max(self.batches, key=lambda batch: batch.info.name, default=None)
        return 1.0 if newest is None else float(newest.info.rows or newest.info.length)

    @property
    def fraction(self) -> float:
        """The part of the global batch that its samples are."""
        newest = max(self.batches, key=lambda batch: batch.info.name).info
        return newest.length / (newest.batch_size or newest.length)

    def narrowed(self, start: int, length: int, extent: int) -> "Origin":
        """Return the origin of some of a tensor's `extent` rows."""
        each, rest = divmod(extent, sum(size for size, _ in self.stretches) or extent + 1)
        kept, place = [], 0
        for size, origin in self.stretches if each and not rest else ():
            overlap = min(place + size * each, start + length) - max(place, start)
            kept += [(overlap, origin)] if overlap > 0 else []
            place += size * each
        return end_to_end(kept) if kept else self

    def merged(self, other: "Origin", joins: bool = False) -> "Origin":
        """Return the origin of what is computed from both.

        Unless it `joins` them, an earlier batch of a pass only lends its state to a later one.
        """
        if other is self or other == self or (not other.batches and self is not NO_BATCH):
            return self
        if not self.batches or (other.is_known and not self.is_known):
            return other
        if self.is_known and not other.is_known:
            return self
        both = sorted(self.batches | other.batches, key=lambda batch: batch.info.name)
        newest = frozenset({batch.origin: batch for batch in both}.values())
        if not joins and newest in (self.batches, other.batches):
            return self if newest == self.batches else other
        return Origin(
            newest,
            self.is_known,
            self.has_real or other.has_real,
            self.has_filler or other.has_filler,
            self.is_piece or other.is_piece,
            self.is_joined or other.is_joined or len(newest) < len(both),
            self.size if self.size == other.size else 0,
        )


NO_BATCH = Origin()


def joined_origin(origins: Iterable[Origin]) -> Origin:
    """Return the origin of something in which all of these count."""
    whole = NO_BATCH
    for origin in origins:
        whole = whole.merged(origin, joins=True)
    return whole


def end_to_end(stretches: Sequence[tuple[int, Origin]]) -> Origin:
    """Return the origin of stretches of rows that lie end to end."""
    whole = joined_origin(origin for _, origin in stretches)
    is_apart = all(not (origin.has_filler and origin.has_real) for _, origin in stretches)
    return (
        whole._replace(stretches=tuple(stretches))
        if whole.has_filler and whole.has_real and is_apart
        else whole
    )
