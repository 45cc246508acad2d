"""The arithmetic of dealing: every sample once, chunks that ignore the workers, and even work."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abreast.data import balance
from abreast.data.dealing import deal
from abreast.data.plan import Cut

SPAN = 2048
CUTS = st.sampled_from([Cut(), Cut(2), Cut(3, True), Cut(None, True, 40), Cut(None, True, 200)])
SPEEDS = st.lists(st.sampled_from([1.0, 1.0, 0.5, 0.0625]), min_size=1, max_size=5)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), CUTS, SPEEDS, st.booleans(), st.booleans())
def test_every_sample_is_dealt_once(lengths, cut, speeds, in_lockstep, in_order):
    cut, batch = (
        cut._replace(in_lockstep=in_lockstep, in_order=in_order, attention_span=SPAN),
        range(len(lengths)),
    )
    dealt = deal(len(batch), lengths, cut, speeds)
    shares = [dealt.share(batch, rank, 1) for rank in range(len(speeds))]
    real = [piece for share in shares for piece in share.pieces if not piece.filler]
    assert sorted(item for piece in real for item in piece.items) == list(batch)
    assert all(piece.items == piece.places for piece in real)
    for rank, share in enumerate(shares):
        assert {item for piece in share.pieces for item in piece.items} == set(dealt.needed_by(rank))
        if in_lockstep:
            assert len(share.pieces) == share.most_pieces
        else:
            assert len(share.pieces) == 1 or not any(piece.filler for piece in share.pieces)
    if cut.in_chunks:
        assert dealt.groups == deal(len(batch), lengths, cut, [1.0]).groups
    if cut.max_tokens:
        assert all(len(chunk) * max(lengths[n] for n in chunk) <= cut.max_tokens for chunk in dealt.groups)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), SPEEDS)
def test_runs_of_neighbours_end_as_soon_as_any_can(works, speeds):
    def time_of(runs):
        return max(sum(works[n] for n in run) / speed for run, speed in zip(runs, speeds, strict=True))

    cuts = itertools.combinations_with_replacement(range(len(works) + 1), len(speeds) - 1)
    best = min(time_of(balance.runs_between([0, *inner, len(works)])) for inner in cuts)
    runs = balance.in_order(works, speeds)
    assert [n for run in runs for n in run] == list(range(len(works)))
    assert time_of(runs) <= best + 2 * max(works) / min(speeds) / 1000


def test_attention_counts_in_the_work():
    lengths = [4096, *[512] * 24]  # the first costs as much as 19 others, and not as 8
    assert sorted(map(len, deal(25, lengths, Cut(attention_span=SPAN), [1, 1]).groups)) == [3, 22]


def test_a_large_batch_is_balanced_and_little_padded():
    lengths = np.random.default_rng(0).lognormal(5, 1, 4096).clip(1, 2048).round().tolist()
    dealt = deal(4096, lengths, Cut(None, True, 2048, attention_span=8 * 4096), [1.0] * 64)
    loads = [sum(dealt.works[number] for number in own) for own in dealt.owned]
    padded = sum(len(chunk) * lengths[chunk[0]] for chunk in dealt.groups)
    assert max(loads) < 1.06 * np.mean(loads) and padded < 1.02 * sum(lengths)


def test_a_worker_at_half_speed_gets_half_as_many_chunks():
    assert deal(12, None, Cut(1, True), [1.0, 0.5]).owned == [list(range(8)), list(range(8, 12))]
