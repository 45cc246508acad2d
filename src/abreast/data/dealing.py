"""Dealing one global batch to all workers: in chunks, or by its samples' lengths. Pure arithmetic.

Which samples form a chunk depends on the batch alone. Who gets a chunk or a sample may depend on anything
that all workers know, since the result does not.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from abreast._util.flat_buffers import split_sizes
from abreast.data import balance
from abreast.data.plan import Chunk, Cut, Piece, Share


@dataclass
class Deal:
    """The groups that a global batch is collated in, and who gets which."""

    groups: list[list[int]]  # of places in the batch; they are its chunks, or else micro-batches or shares
    works: list[float]  # of the groups
    owned: list[list[int]]  # for each worker, the numbers of its groups, in the order in which it runs them
    spare: list[int]  # the places of which a filler is made
    in_chunks: bool
    is_reordered: bool  # whether the shares, end to end, may be in another order than the batch
    is_filled: bool  # whether fillers give all workers equally many groups from the start

    def needed_by(self, rank: int) -> list[int]:
        """List the places of the samples that a worker collates."""
        own = [place for number in self.owned[rank] for place in self.groups[number]]
        return own + self.spare if self._num_fillers(rank) else own

    def share(self, batch: list[Any], rank: int, position: int) -> Share:
        pieces = []
        for number in self.owned[rank]:
            places, chunk = self.groups[number], self._chunk(number)
            items, kept = [batch[place] for place in places], places if self.is_reordered else None
            pieces.append(Piece(items, len(items), not items, chunk, kept, self.works[number]))
        spare, items = [batch[place] for place in self.spare], [i for piece in pieces for i in piece.items]
        filler = Piece(spare, 0, True, self._chunk(0), [] if self.is_reordered else None, min(self.works))
        pieces += [filler] * self._num_fillers(rank)
        sizes = [sum(len(self.groups[number]) for number in numbers) for numbers in self.owned]
        return Share(items, len(items), spare, min(sizes), max(sizes), position, [batch], pieces, self.most)

    @functools.cached_property
    def most(self) -> int:
        """The largest number of groups that any worker has."""
        return max(map(len, self.owned))

    def _num_fillers(self, rank: int) -> int:
        count = len(self.owned[rank])
        return self.most - count if self.is_filled else int(not count)

    def _chunk(self, number: int) -> Chunk | None:
        return Chunk(number, len(self.groups)) if self.in_chunks else None


def deal(count: int, lengths: Sequence[float] | None, cut: Cut, speeds: Sequence[float]) -> Deal:
    """Deal a batch of `count` samples to workers with these speeds."""
    if lengths is None or not count:
        if not cut.in_chunks:
            return _deal_shares([1.0] * count, _evenly(count, len(speeds)), cut, is_reordered=False)
        return deal_chunks(_neighbours(range(count), cut.size), None, cut, speeds)
    if not cut.in_chunks:
        works = [balance.work_of(length, cut.attention_span) for length in lengths]
        shares = balance.longest_first(works, speeds)
        # Micro-batches keep the order of length, which spares them padding.
        return _deal_shares(works, shares if cut.size else list(map(sorted, shares)), cut, is_reordered=True)
    if cut.max_tokens is None:
        chunks = _neighbours(range(count), cut.size)
    else:
        check_budget(max(lengths), cut.max_tokens)
        chunks = balance.chunks_of_like_length(lengths, cut.max_tokens)
    longest = (max(map(lengths.__getitem__, chunk)) for chunk in chunks)
    works = [len(c) * balance.work_of(n, cut.attention_span) for c, n in zip(chunks, longest, strict=True)]
    return deal_chunks(chunks, works, cut, speeds)


def deal_chunks(
    chunks: list[list[int]], works: list[float] | None, cut: Cut, speeds: Sequence[float]
) -> Deal:
    """Deal chunks by their work. If that is not known, workers get neighbouring ones, in the data's order."""
    size = len(speeds)
    if works is None:
        works, is_even = [float(len(chunk) or 1) for chunk in chunks], min(speeds) == 1
        owned = _evenly(len(chunks), size) if is_even else balance.in_order(works, speeds)
        return Deal(chunks, works, owned, chunks[0], True, is_reordered=False, is_filled=is_even)
    if cut.in_order or size == 1:
        owned = balance.in_order(works, speeds)
    else:
        owned = balance.longest_first(works, speeds, -(-len(chunks) // size) if cut.in_lockstep else math.inf)
    cheapest = chunks[works.index(min(works))]
    return Deal(chunks, works, owned, cheapest, True, is_reordered=True, is_filled=cut.in_lockstep)


def check_budget(length: float, max_tokens: int) -> None:
    if length > max_tokens:
        raise ValueError(
            f"a sample has the length {length:g}, which is more than max_tokens={max_tokens}; raise "
            "max_tokens, or truncate or leave out the samples that are longer"
        )


def _deal_shares(works: list[float], shares: list[list[int]], cut: Cut, is_reordered: bool) -> Deal:
    """Cut each worker's samples into micro-batches. `works` are those of the samples."""
    by_worker = [_neighbours(share, cut.size) if share or not works else [] for share in shares]
    groups = [group for own in by_worker for group in own]
    owned = balance.runs_between(list(itertools.accumulate(map(len, by_worker), initial=0)))
    group_works = [sum(map(works.__getitem__, group)) for group in groups]
    spare = [works.index(min(works))] if works else []
    return Deal(groups, group_works, owned, spare, False, is_reordered, cut.in_lockstep or not is_reordered)


def _neighbours(places: Sequence[int], size: int | None) -> list[list[int]]:
    """Cut places into groups of a size, or leave them as one. There is always at least one group."""
    step = size or len(places) or 1
    return [list(places[start : start + step]) for start in range(0, len(places) or 1, step)]


def _evenly(count: int, size: int) -> list[list[int]]:
    return balance.runs_between(list(itertools.accumulate(split_sizes(count, size), initial=0)))
