"""Keeping the workers in the same turn when none of them knows what the others have."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from abreast.comm import Call, Op
from abreast.data.source import Source
from abreast.data.turn import Batch, Turn
from abreast.errors import MismatchError

_NEXT_TURN = Call(Op.LOADER, "its next turn")


class _Outline(NamedTuple):
    """A turn's position and sizes, which must be equal on workers that go through the same batches."""

    position: int
    smallest: int
    largest: int
    mark: int


class _Offer(NamedTuple):
    """What a worker has for the next turn."""

    num_batches: int
    outline: _Outline | None  # None once its data has ended
    has_spare: bool  # whether it has a batch to make fillers of


def check_same_data(source: Source) -> None:
    """Raise unless all workers have built the same loader, and give its generators worker 0's state."""
    if source.group.size == 1:
        return
    facts: dict[str, object] = {"split": source.plan.split, "tail": source.plan.tail}
    facts["the kind of lengths"] = (
        source.lengths and ("a sequence", "a function")[source.lengths.needs_samples]
    )
    if source.shared:
        facts |= source.sizes() | source.fingerprint()
    own = (facts, source.generator_states())
    replies = source.group.all_gather_object(Call(Op.PREPARE, "loader"), own, everyone=True)
    first, states = replies[0]
    for rank, (other, _) in replies.items():
        for name, value in first.items():
            if not _same(value, other.get(name)):
                detail = f" ({value} and {other.get(name)})" if isinstance(value, (int, str)) else ""
                raise MismatchError(
                    f"{name} differs between workers 0 and {rank}{detail}; all must build the same loader, "
                    'so seed random_split and the like, or use split="none" for data that is already split'
                )
    if source.shared and len(states) == len(source.generators):
        source.set_generator_states(states)


def agreed_turns(turns: Iterator[Turn], source: Source, position: int) -> Iterator[Turn]:
    """Give all workers as many turns, and as many micro-batches in each, as `tail` asks."""
    group, tail = source.group, source.plan.tail
    spare: Batch | None = None
    own_spare = False
    for turn in itertools.chain(turns, itertools.repeat(None)):
        if tail == "ragged" and not source.shared and not (turn and group.inside_join):
            if turn is None:
                return
            yield turn  # a worker on its own: there is nothing to agree on
            continue
        if turn is not None:
            position = turn.position
            if turn.batches and (not own_spare or tail != "pad"):  # padding comes from the epoch's start
                spare, own_spare = turn.batches[0].kept(), True
        offers = _all_gather_offers(source, turn, spare is not None)
        outlines = [offer.outline for offer in offers.values()]
        if source.shared and len(set(outlines)) > 1:
            raise MismatchError(
                f"the workers' streams differ in length or content, or their samples in length, near batch "
                f'{position}; seed the data alike on all workers, or use split="none" if it is already split'
            )
        if not any(outlines):
            return
        if tail != "ragged" and not all(offer.has_spare for offer in offers.values()):
            lender = min(rank for rank, offer in offers.items() if offer.has_spare)
            lent = group.all_gather_object(
                Call(Op.LOADER, "a filler"), spare if group.rank == lender else None
            )
            spare = spare or lent[lender]
        current = turn or Turn([], position, 0, 0)
        if not source.shared:
            current.largest = max(outline.largest for outline in outlines if outline)
            current.smallest = min(outline.smallest if outline else 0 for outline in outlines)
        if (current.batches or tail != "ragged") and not current.most_batches:
            for index in range(len(current.batches), max(offer.num_batches for offer in offers.values())):
                assert spare is not None
                is_padding = tail == "pad" and index == 0 and own_spare
                current.batches.append(spare.repeated(filler=not is_padding))
        yield current


def _all_gather_offers(source: Source, turn: Turn | None, has_spare: bool) -> dict[int, _Offer]:
    """Exchange what each worker has for the next turn, as plain tuples to keep the message small."""
    outline = None if turn is None else (turn.position, turn.smallest, turn.largest, turn.mark)
    own = (0 if turn is None else turn.most_batches or len(turn.batches), outline, has_spare)
    everyone = source.group.all_gather_object(
        _NEXT_TURN, own, usually_equal=True, everyone=source.plan.tail != "ragged"
    )
    return {
        rank: _Offer(count, None if outline is None else _Outline(*outline), has_spare)
        for rank, (count, outline, has_spare) in everyone.items()
    }


def _same(first: object, second: object) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and bool(first == second)
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    # Machines of different kinds may round differently while computing the same data.
    return torch.allclose(first, second, rtol=1e-2, atol=1e-4, equal_nan=True)
