"""Keeping the workers in the same turn when none of them knows what the others have."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from abreast.comm import Team
from abreast.data.source import Source
from abreast.data.turn import Batch, Turn
from abreast.errors import MismatchError

_CALL = "a loader's next turn"


def check_same_data(source: Source, settings: dict[str, Any]) -> None:
    """On all workers, at prepare. Also gives the user's generators the state of worker 0's."""
    team = source.team
    if team.size == 1:
        return
    facts = settings | (source.fingerprint() if source.shared else {})
    replies = team.exchange("prepare (loader)", (facts, source.generator_states()), everyone=True)
    first, states = replies[0]
    for rank, (other, _) in replies.items():
        for name, value in first.items():
            if not _same(value, other.get(name)):
                shown = isinstance(value, (int, str)) and not name.startswith(("the choice", "the sampler's"))
                detail = f" ({value} and {other.get(name)})" if shown else ""
                raise MismatchError(
                    f"{name} differs between workers 0 and {rank}{detail}; all must build the same loader, "
                    'so seed random_split and the like, or use split="none" for data that is already split'
                )
    if source.shared and len(states) == len(source.generators):
        source.set_generator_states(states)


def agreed_turns(turns: Iterator[Turn], source: Source, position: int) -> Iterator[Turn]:
    """Give all workers as many turns, and as many micro-batches in each, as `tail` asks."""
    team, tail = source.team, source.plan.tail
    spare: Batch | None = None
    own_spare = False
    for turn in itertools.chain(turns, itertools.repeat(None)):
        if tail == "ragged" and not source.shared and not (turn and team.joining):
            if turn is None:
                return
            yield turn  # a worker on its own: there is nothing to agree on
            continue
        if turn is not None:
            position = turn.position
            if turn.batches and (not own_spare or tail != "pad"):  # padding comes from the epoch's start
                spare, own_spare = turn.batches[0].kept(), True
        outline = turn and (turn.position, turn.smallest, turn.largest, turn.mark)
        own = (len(turn.batches) if turn else 0, outline, spare is not None)
        replies = team.exchange(_CALL, own, everyone=tail != "ragged")
        outlines = [other for _, other, _ in replies.values()]
        if source.shared and len(set(outlines)) > 1:
            raise MismatchError(
                f"the workers' streams differ in length or content, near batch {position}; seed the "
                'stream alike on all workers, or use split="none" for data that is already split'
            )
        if not any(outlines):
            return
        if tail != "ragged" and not all(has_spare for _, _, has_spare in replies.values()):
            lent = _borrow(team, min(rank for rank, reply in replies.items() if reply[2]), spare)
            spare = spare or lent
        current = turn or Turn([], position, 0, 0)
        if not source.shared:
            current.largest = max(other[2] for other in outlines if other)
            current.smallest = min(other[1] if other else 0 for other in outlines)
        if current.batches or tail != "ragged":
            for index in range(len(current.batches), max(count for count, _, _ in replies.values())):
                assert spare is not None
                current.batches.append(spare.repeated(filler=tail != "pad" or index > 0 or not own_spare))
        yield current


def _borrow(team: Team, lender: int, spare: Batch | None) -> Batch:
    """For a worker that has had no data to make a filler of."""
    return team.exchange("a loader's filler", spare if team.rank == lender else None)[lender]  # type: ignore[no-any-return]


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and bool(first == second)
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    # Machines of different kinds may round differently while computing the same data.
    return torch.allclose(first, second, rtol=1e-2, atol=1e-4, equal_nan=True)
