"""Who gets which samples in which turn. Pure arithmetic, on indices or on a stream's samples."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Plan:
    """How one loader's batches are shared out, and which worker this is."""

    split: str
    tail: str
    rank: int
    size: int
    batch_size: int | None  # None where batches have no fixed size


class Cut(NamedTuple):
    """How a pass cuts its batches into micro-batches or chunks, and what it heeds in dealing them."""

    size: int | None = None  # of a micro-batch or a chunk
    in_chunks: bool = False
    max_tokens: int | None = None  # of a chunk, in place of its size
    in_lockstep: bool = False  # whether the workers go through each micro-batch together, as with sharding
    in_order: bool = False  # whether a worker's chunks must be neighbours
    attention_span: int = 1  # as in `balance.work_of`

    @property
    def leaves_shares_whole(self) -> bool:
        return self.size is None and not self.in_chunks


class Chunk(NamedTuple):
    """A place in a global batch that is cut alike for any number of workers. A filler has the number 0."""

    number: int
    total: int


class Piece(NamedTuple):
    """The items that are collated into one batch or micro-batch."""

    items: list[Any]
    num_real: int
    filler: bool
    chunk: Chunk | None = None
    places: list[int] | None = None  # of its real items in the global batch, if shares are not in its order
    work: float = 0.0


class Share(NamedTuple):
    """One worker's part of one turn."""

    items: list[Any]
    num_real: int  # the rest of the items are padding
    spare: list[Any]  # what a filler can be made of
    smallest: int  # over all workers
    largest: int
    position: int  # how many of the source's batches are used up after this turn
    neighbours: Sequence[list[Any]] = ()  # all of the source's batches in this turn
    pieces: list[Piece] | None = None  # if it was dealt in pieces, by `dealing.py`
    most_pieces: int = 0  # that any worker has then


def shares(batches: Iterable[list[Any]], plan: Plan, skip: int = 0) -> Iterator[Share]:
    """Yield this worker's share of each turn, which may be empty, starting after `skip` batches.

    With `split="none"`, workers know nothing of each other here, and may end at different turns.
    """
    per_turn = plan.size if plan.split == "batches" else 1
    batches = iter(batches)
    head: list[list[Any]] = []
    if plan.tail == "pad":
        head = list(itertools.islice(batches, plan.size))
        batches = itertools.chain(head, batches)
    batches, position = itertools.islice(batches, skip, None), skip
    group = list(itertools.islice(batches, per_turn))
    while group:
        position += len(group)
        # Padding must know the last turn. Nothing else reads ahead.
        following = list(itertools.islice(batches, per_turn)) if head else None
        padding = head if following == [] else []
        if plan.split == "samples":
            yield _cut(group[0], plan, padding, position)
        else:
            yield _deal(group, plan.rank % per_turn, per_turn, plan.batch_size, padding, position)
        group = list(itertools.islice(batches, per_turn)) if following is None else following


def pieces(share: Share, micro: int | None, tail: str) -> list[Piece]:
    """Cut a share into micro-batches, as many as the largest share has. Fillers come last."""
    if share.pieces is not None:
        return share.pieces
    if not share.items and tail == "ragged":
        return []
    if micro is None:
        return [Piece(share.items or share.spare, share.num_real, not share.items)]
    result: list[Piece] = []
    for start in range(0, max(share.largest, 1), micro):
        items = share.items[start : start + micro]
        num_real = min(max(share.num_real - start, 0), len(items))
        result.append(Piece(items or share.spare[:micro], num_real, not items))
    return result


def _cut(batch: list[Any], plan: Plan, padding: list[list[Any]], position: int) -> Share:
    real = len(batch)
    if padding:
        full = -(-max(real, plan.batch_size or 0) // plan.size) * plan.size
        batch = [*batch, *itertools.islice(_endless(padding), full - real)]
    base, extra = divmod(len(batch), plan.size)
    start = plan.rank * base + min(plan.rank, extra)
    items = batch[start : start + base + (plan.rank < extra)]
    num_real = min(max(real - start, 0), len(items))
    return Share(items, num_real, batch[:1], base, base + (extra > 0), position, [batch])


def _deal(
    group: list[list[Any]],
    rank: int,
    size: int,
    batch_size: int | None,
    padding: list[list[Any]],
    position: int,
) -> Share:
    dealt = group + [[]] * (size - len(group))
    num_real = len(dealt[rank])
    if padding and batch_size:
        pool = _endless(padding)
        dealt = [[*batch, *itertools.islice(pool, batch_size - len(batch))] for batch in dealt]
    elif padding:
        dealt = [*group, *itertools.islice(itertools.cycle(padding), size - len(group))]
    sizes = [len(batch) for batch in dealt]
    return Share(dealt[rank], num_real, group[0], min(sizes), max(sizes), position, group)


def _endless(batches: list[list[Any]]) -> Iterator[Any]:
    return itertools.cycle(itertools.chain.from_iterable(batches))
