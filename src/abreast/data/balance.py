"""The arithmetic of balancing work: grouping samples of like length, and dealing groups to workers.

Groups and samples are named by their numbers. A worker's speed is 1, or less if it is slow.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence

_PADDING = 1 / 16  # of the budget: a chunk ends before its padding costs more than another chunk would
_HALVINGS = 10


def work_of(length: float, attention_span: int) -> float:
    """Estimate a sample's cost, in tokens. At the length `attention_span`, attention is half of it."""
    return 1 + length + length * length / attention_span


def chunks_of_like_length(lengths: Sequence[float], max_tokens: int) -> list[list[int]]:
    """Group samples, the longest first, into chunks that have at most `max_tokens` with their padding."""
    chunks: list[list[int]] = []
    longest, padding, max_padding = 0.0, math.inf, max_tokens * _PADDING
    for place in _descending(lengths):
        padding += longest - lengths[place]
        if padding <= max_padding and (len(chunks[-1]) + 1) * longest <= max_tokens:
            chunks[-1].append(place)
        else:
            chunks.append([place])
            longest, padding = lengths[place], 0.0
    return chunks


def longest_first(works: Sequence[float], speeds: Sequence[float], most: float = math.inf) -> list[list[int]]:
    """Give each group, the largest first, to the worker that would be done with it soonest.

    No worker gets more than `most` groups.
    """
    owned: list[list[int]] = [[] for _ in speeds]
    heaps: dict[float, list[tuple[float, int]]] = {}  # for each speed, its workers' loads and ranks
    for rank, speed in enumerate(speeds):
        heaps.setdefault(speed, []).append((0.0, rank))
    for number in _descending(works):
        work, soonest = works[number], math.inf
        for other, heap in heaps.items():
            if heap and (end := (heap[0][0] + work) / other) < soonest:
                soonest, speed = end, other
        load, rank = heapq.heappop(heaps[speed])
        owned[rank].append(number)
        if len(owned[rank]) < most:
            heapq.heappush(heaps[speed], (load + work, rank))
    return owned


def in_order(works: Sequence[float], speeds: Sequence[float]) -> list[list[int]]:
    """Give each worker a run of neighbouring groups, so that the last is done as soon as possible."""
    totals = list(itertools.accumulate(works, initial=0.0))

    def bounds_within(time: float) -> list[int]:
        bounds = [0]
        for speed in speeds:
            bounds.append(bisect.bisect_right(totals, totals[bounds[-1]] + time * speed) - 1)
        return bounds

    too_soon = totals[-1] / sum(speeds)
    enough = too_soon + 2 * max(works) / min(speeds)
    for _ in range(_HALVINGS):
        middle = (too_soon + enough) / 2
        if bounds_within(middle)[-1] == len(works):
            enough = middle
        else:
            too_soon = middle
    return runs_between(bounds_within(enough))


def runs_between(bounds: Sequence[int]) -> list[list[int]]:
    return [list(range(start, end)) for start, end in itertools.pairwise(bounds)]


def _descending(values: Sequence[float]) -> list[int]:
    """List the values' numbers from the largest value down. Equal ones keep their order."""
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)
