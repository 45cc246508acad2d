import pytest
import torch
from torch import nn

import abreast
from abreast import PowerSGD, _torch
from tests.oracles.plain import (
    assert_close,
    assert_replicas_equal,
    device,
    everyone,
    mlp,
    mse,
    rank,
    seeded,
    shuffled,
    size,
    snapshot,
)
from tests.support.pool import every_transport, on

ROUNDING = {None: 1e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
VARIANTS = [{"rank": 1}, {"rank": 2}, {"rank": 1, "batched": True}]


class Driven:
    """Parameters whose gradients the test chooses."""

    def __init__(self, compression, shapes=((40, 20),), dtype=torch.float32, **options):
        zeros = [torch.zeros(shape, dtype=dtype, device=device()) for shape in shapes]
        self.model = abreast.DataParallel(nn.ParameterList(zeros), compression=compression, **options)

    def __call__(self, *given):
        self.model.zero_grad()
        pairs = zip(self.model.module, given, strict=True)
        sum((p * g.to(p)).sum() for p, g in pairs if g is not None).backward()
        results = [p.grad if p.grad is None else p.grad.cpu().clone() for p in self.model.module]
        return results[0] if len(results) == 1 else results

    def residuals(self):
        own = self.model.compressor.state_dict()["residuals"]
        return {name: sum(other[name].cpu() for other in everyone(own)) for name in own}


def noise(worker, shape=(40, 20), step=0):
    return torch.randn(shape, generator=seeded(100 * step + worker)).float()


def mean_of(function):
    return sum(function(worker) for worker in range(size())) / size()


def relative_error(actual, expected):
    return ((actual - expected).double().norm() / expected.double().norm()).item()


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize(("name", "error"), [(None, 1e-6), ("fp16", 1e-3), ("bf16", 1e-2), ("int8", 2e-2)])
@pytest.mark.parametrize("magnitude", [1, 1e5, 1e-9])
def test_narrow_types_keep_their_digits_at_any_size(transport, name, error, magnitude):
    driven = Driven(name, [(40, 20), (3,)], transport=transport)
    large, small = driven(noise(rank()) * magnitude, noise(rank(), (3,)) * 1e-12)
    assert (error / 100 if name else -1) < relative_error(large, mean_of(noise) * magnitude) < error
    assert relative_error(small, mean_of(lambda r: noise(r, (3,))) * 1e-12) < 2 * error
    assert_replicas_equal([large, small])


@pytest.mark.sampled
@on(pytest.param(2, marks=pytest.mark.slow), 3)
@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        pytest.param(
            variant, dtype, marks=() if dtype is None or variant is VARIANTS[0] else pytest.mark.slow
        )
        for variant in VARIANTS
        for dtype in ROUNDING
    ],
    ids=str,
)
def test_powersgd_before_and_after_its_start(variant, dtype):
    driven, true = Driven(PowerSGD(**variant, start_step=1, dtype=dtype)), mean_of(noise)
    assert relative_error(driven(noise(rank())), true) < ROUNDING[dtype]
    outputs = torch.stack([driven(noise(rank())) for _ in range(160)])
    assert_replicas_equal(outputs)
    errors = [relative_error(outputs[:count].mean(0), true) for count in (1, 40, 160)]
    assert errors[0] > 0.5 and errors[2] < min(0.15, errors[1] / 2.5)


@on(3)
@pytest.mark.parametrize("dtype", list(ROUNDING))
@pytest.mark.parametrize("magnitude", [1, 1e5, 1e-9])
def test_low_rank_gradients_are_recovered(transport, dtype, magnitude):
    driven = Driven(PowerSGD(2, start_step=0, dtype=dtype), transport=transport)
    for step, true_rank in enumerate([0, 2, 1, 2]):
        left = noise(9, (40, true_rank), step) * magnitude

        def gradient(worker, left=left, step=step):
            return left @ noise(worker, (left.shape[1], 20), step)

        expected = mean_of(gradient)
        assert (driven(gradient(rank())) - expected).norm() <= 30 * ROUNDING[dtype] * expected.norm()


def compressors():
    yield "int8"
    for batched in (False, True):
        for dtype in (None, torch.bfloat16):
            yield PowerSGD(2, start_step=0, batched=batched, dtype=dtype)


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("compression", list(compressors()), ids=str)
def test_sent_plus_residual_is_what_was_put_in(transport, compression):
    shapes = [(40, 20), (33, 5, 7), (50, 50), (), (2, 3), (17,), (0, 4)]
    state = torch.get_rng_state()
    driven = Driven(compression, shapes, torch.float64, transport=transport, bucket_cap_mb=0.005)
    sent, put_in = [0] * len(shapes), [0] * len(shapes)
    for step in range(8):
        given = [noise(rank(), shape, step).double() for shape in shapes]
        given[1] = None if step == 5 or (step == 6 and rank()) else given[1]
        if step == 3:
            before = snapshot(driven.model.compressor.state_dict())
            given[2][4, 4] = torch.inf if rank() == 1 else 0
            assert not driven(*given)[2].isfinite().all()
            assert_close(driven.model.compressor.state_dict(), before, 0)
            continue
        outputs = driven(*given)
        assert_replicas_equal(outputs)
        assert (outputs[1] is None) == (step == 5)
        for index, parts in enumerate(zip(*everyone(given), strict=True)):
            put_in[index] += sum(part for part in parts if part is not None) / size()
            sent[index] += 0 if outputs[index] is None else outputs[index]
    residuals = driven.residuals()
    assert {"0", "1", "2"} <= residuals.keys() and residuals["2"].abs().max() > 1e-3
    for index in range(len(shapes)):
        whole = str(index) not in residuals and getattr(compression, "dtype", None)
        assert_close(sent[index] + residuals.get(str(index), 0), put_in[index], 0.05 if whole else 1e-9)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
@on(2)
def test_residuals_do_not_depend_on_the_loss_scale():
    def train(**options):
        with abreast.Run(compression=PowerSGD(1, start_step=0), **options) as run:
            model = run.prepare(nn.ParameterList([torch.zeros(40, 20).float()]))
            optimizer = run.prepare(torch.optim.SGD(model.parameters(), 1))
            for step in range(6):
                if step in (2, 4) and options:  # an overflow, which halves the scale
                    run.backward(model[0].sum() * 1e38)
                    optimizer.step()
                    optimizer.zero_grad()
                run.backward(
                    (model[0] * noise(rank(), step=step).to(run.device)).sum(), weight=1 + step * rank()
                )
                optimizer.step()
                optimizer.zero_grad()
        return snapshot(model)

    assert_close(train(precision="fp16"), train(), 1e-5)


def train_with_powersgd(micro=None, shard=False):
    with abreast.Run(compression=PowerSGD(2, start_step=1), shard_optimizer=shard) as run:
        model = mlp(32)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), shuffled())
        for step in loader.steps(micro):
            for batch in step:
                run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return snapshot(model)


def test_powersgd_gives_one_result_on_any_worker_count():
    from tests.support.pool import call

    assert_close(call(3, train_with_powersgd, 3, True)[2], call(1, train_with_powersgd)[0])


@on(2)
@pytest.mark.parametrize(("compression", "ratio"), [(None, 1), ("fp16", 1.97), ("bf16", 2), ("int8", 3.88)])
@every_transport
def test_stats(transport, compression, ratio):
    with abreast.Run(compression=compression, transport=transport) as run:
        model = run.prepare(nn.Linear(512, 512, bias=False).float())
        before = run.stats()["bytes_sent"]
        run.backward(model.weight.sum())
        stats = run.stats()
    assert stats["compression_ratio"] == pytest.approx(ratio, rel=0.01) and stats["wait_seconds"] > 0
    assert stats["bytes_sent"] - before == pytest.approx(model.weight.nbytes / ratio, rel=0.02)


class Signs:
    def reduce(self, gradients, transport):
        yield transport.all_reduce(gradients.flat.sign_())

    def finish(self, used):
        self.used = used

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert state == {}


@on(3)
def test_own_compressor():
    signs = Signs()
    assert_close(Driven(signs)(noise(rank())), sum(noise(worker).sign() for worker in range(3)), 0)
    assert signs.used == {"0"}


@pytest.mark.parametrize(
    "options", [{"rank": 0}, {"rank": 1.5}, {"start_step": -1}, {"dtype": torch.int8}], ids=str
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.*; use"):
        PowerSGD(**options)


@on(2)
@pytest.mark.parametrize("batched", [False, True])
def test_backward_under_autocast(batched):
    first, second = (Driven(PowerSGD(2, start_step=0, batched=batched)) for _ in range(2))
    with torch.autocast(device().type, torch.bfloat16):
        inside = first(noise(rank()))
    assert_close(inside, second(noise(rank())), 0)


@pytest.mark.sampled
@on(2, 3)
@pytest.mark.parametrize("compression", ["int8", PowerSGD(2, start_step=0)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [pytest.param(torch.float64, 1e-9, marks=pytest.mark.slow), (torch.float32, 1e-4)]
)
def test_error_feedback_on_large_matrices(transport, compression, dtype, tolerance):
    shapes, sent, put_in = [(701, 403), (200, 300)], 0, 0
    driven = Driven(compression, shapes, dtype, transport=transport)
    for step in range(9):
        outputs = driven(*(noise(rank(), shape, step) for shape in shapes))
        sent += outputs[0]
        put_in += mean_of(lambda worker, step=step: noise(worker, shapes[0], step).to(dtype))
    assert_replicas_equal(outputs)
    assert_close(sent + driven.residuals()["0"], put_in, tolerance)


@on(2)
@pytest.mark.parametrize("shape", [(701, 403), (403, 701)])
def test_large_low_rank_gradients_are_recovered(shape):
    def gradient(worker):
        return noise(9, (shape[0], 3)) @ noise(worker, (3, shape[1]))

    assert (
        relative_error(Driven(PowerSGD(3, start_step=0), [shape])(gradient(rank())), mean_of(gradient)) < 1e-5
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("level", [None, "AVX2", "AVX512"])
def test_thin_products_as_each_kind_of_processor_takes_them(monkeypatch, level):
    monkeypatch.setattr(_torch, "_onednn_level", lambda: level)
    large = noise(0, (701, 403))
    for left, right in [(large, noise(1, (3, 403)).T), (noise(2, (701, 3)).T, large)]:
        assert relative_error(_torch.thin_product(left, right), left.double() @ right.double()) < 1e-5


@pytest.mark.slow
@on(2)
def test_residuals_do_not_drift_apart_when_workers_have_unlike_data():
    driven, peaks = Driven(PowerSGD(4, start_step=0)), []
    for step in range(600):
        driven(noise(7) * (-1) ** rank() + noise(rank(), step=step + 1))
        if step in (199, 599):
            peaks.append(driven.model.compressor.state_dict()["residuals"]["0"].norm())
    assert peaks[1] < 1.5 * peaks[0]
