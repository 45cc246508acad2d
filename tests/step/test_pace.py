"""A slow worker gets fewer chunks, and the result stays the same."""

import contextlib
import io
import random
import time

import pytest
import torch

import abreast
from tests.loaders.texts import Stream, loader_of, texts, train
from tests.oracles.plain import assert_close, rank
from tests.support.pool import call

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")

ROWS = texts(12 * 11)
LOADERS = {
    "plain": lambda: loader_of(ROWS),
    "loader workers": lambda: loader_of(ROWS, num_workers=1 + rank(), prefetch_factor=1),
    "stream": lambda: loader_of(Stream(ROWS), num_workers=2, prefetch_factor=1, persistent_workers=True),
}


def attempt(loader, delay, steps=None, has_mean=False, lengths=None, **options):
    """Returns the weights, the number of chunks in a late update, and what was said."""
    turns = []

    def in_loop(loss):
        turns.append(run.step)
        time.sleep(delay())
        if has_mean:
            run.mean(loss)

    with contextlib.redirect_stderr(io.StringIO()) as said, abreast.Run(seed=0, timeout=30, **options) as run:
        weights = train(
            run, LOADERS[loader](), steps or {"chunk_size": 1}, 0.2, in_loop=in_loop, lengths=lengths
        )
    return weights, turns.count(turns[-1] - 2), said.getvalue()


def second_is_slow():
    return 0.012 if rank() == 1 else 0.0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loader", "backend"),
    [
        ("plain", None),
        ("stream", None),
        pytest.param("loader workers", None, marks=pytest.mark.slow),
        pytest.param("plain", "sim", marks=pytest.mark.slow),
    ],
)
def test_a_slow_worker_gets_fewer_chunks_and_is_named_once(loader, backend):
    ((expected, *_),) = call(1, attempt, loader, float, backend=backend)
    delay = (lambda: 0.06 * rank()) if backend else second_is_slow
    (weights, fast, said), (_, slow, silent) = call(2, attempt, loader, delay, backend=backend)
    assert fast + slow in (12, 13) and slow < 6  # with a filler, if it gets none
    assert said.count("worker 1 is slow") == 1 and "slow" not in silent
    assert_close(weights, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("steps", [{"chunk_size": 1}, {"max_tokens": 24}], ids=str)
def test_the_bits_do_not_depend_on_who_is_slow(steps):
    def now_and_then(calls=iter(range(10**6))):  # noqa: B008
        return 0.01 * (random.Random(next(calls) // 30 + rank()).random() < 0.5)

    def digest(delay):
        return attempt("plain", delay, steps, lengths=len if "max_tokens" in steps else None, bitwise=True)[0]

    assert_close(call(3, digest, now_and_then), call(1, digest, float) * 3, 0)


@pytest.mark.sampled
@pytest.mark.parametrize("reason", ["a collective", "determinism"])
def test_chunks_stay_even_where_they_must(reason):
    def count():
        torch.use_deterministic_algorithms(reason == "determinism")
        try:
            return attempt("plain", second_is_slow, has_mean=reason == "a collective")[1]
        finally:
            torch.use_deterministic_algorithms(False)

    assert call(2, count) == [6, 6]
