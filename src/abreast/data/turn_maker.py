"""Making a worker's turn of its share: dealing it anew where the pass asks for that, and collating it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from abreast._util import rng
from abreast.data import dealing
from abreast.data import plan as planning
from abreast.data.collation import Collate, load_piece
from abreast.data.lengths import Lengths
from abreast.data.plan import Cut, Plan, Share
from abreast.data.turn import Batch, Turn, cut_ready_made

Read = Callable[[list[Any]], Any]
"""Takes a share's items to samples. A stream's items are samples already."""


@dataclass
class _Loaded:
    """An item whose sample has been read before the batch is dealt."""

    index: Any
    sample: Any


def _unwrapped(items: list[_Loaded]) -> list[Any]:
    return [item.sample for item in items]


class TurnMaker(NamedTuple):
    """Works in this process, or in a loader worker."""

    plan: Plan
    collate: Collate
    is_whole: bool  # whether each item is a ready-made batch
    lengths: Lengths | None
    has_indices: bool  # whether the items are those of a map-style data set

    def make(self, share: Share, read: Read, cut: Cut, seed: int, speeds: tuple[float, ...]) -> Turn:
        """Make a turn. The global generators must have been seeded with `seed`."""
        if not cut.in_chunks and self.lengths is None:
            return self.collated(share, read, cut, seed)
        (batch,), lengths = share.neighbours, None
        if self.lengths is not None:
            if self.lengths.needs_samples:
                samples = _samples_of(batch, read)
                batch, read = list(map(_Loaded, batch, samples)), _unwrapped
                rng.seed_all(rng.derive(seed, self.plan.rank))  # all workers have read them alike
            lengths = self.lengths.of(samples if self.lengths.needs_samples else batch)
        own = dealing.deal(len(batch), lengths, cut, speeds).share(batch, self.plan.rank, share.position)
        turn = self.collated(own, read, cut, seed)
        turn.mark = hash((tuple(lengths or ()), speeds))
        return turn

    def collated(self, share: Share, read: Read, cut: Cut, seed: int) -> Turn:
        batches: list[Batch] = []
        for piece in planning.pieces(share, None if self.is_whole else cut.size, self.plan.tail):
            if self.is_whole:
                new = cut_ready_made(self.collate(read(piece.items[:1])[0]), piece, cut.size)
            else:
                new = [load_piece(read, self.collate, piece, share, seed)]
            for batch in new if self.has_indices else ():
                real = piece.items[: piece.num_real if batch.num_real else 0]
                batch.indices = tuple(item.index if type(item) is _Loaded else item for item in real)
            batches += new
        sizes, batch_size = (share.smallest, share.largest, share.most_pieces), len(share.neighbours[0])
        return Turn(batches, share.position, *sizes, share.position, batch_size)


def _samples_of(items: list[Any], read: Read) -> list[Any]:
    samples = read(items)
    if not isinstance(samples, list) or len(samples) != len(items):
        raise ValueError(
            "lengths is a function of a sample, but the data set's __getitems__ returns no list of samples; "
            "give a sequence with each sample's length"
        )
    return samples
