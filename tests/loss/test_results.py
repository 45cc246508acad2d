"""The results of an evaluation are those of the whole data, or else are refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.loops.script import batches, net, points
from tests.loss.formulas import LOSSES, data
from tests.oracles.plain import assert_close, cli, mlp, size
from tests.recipes.script import PlainRun
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

METRICS = LOSSES | {
    "smoothed": lambda out, _, mask, __: (
        (2 * (out.sigmoid() * mask).sum() + 1) / (out.sigmoid().sum() + mask.sum() + 1)
    ),
    "clamped": lambda out, *_: out.square().mean().clamp(min=0.09),
}
UNPOOLED = r"test_results\.py:\d+ reads a result .* never pooled"


def hits(model, x, y):
    return model(x).argmax(1) == y


def setup(run, count=13, **options):
    """Returns a model, a loader whose last batch has one sample if `count` is 13, and the true hits."""
    torch.manual_seed(0)
    model = net()
    expected = hits(model, *points(count).tensors)
    return run.prepare(model), run.prepare_loader(batches(count, 6, shuffle=False), **options), expected


READS = {
    "item": lambda found: sum(own.sum().item() for own in found),
    "float": lambda found: float(sum(own.sum() for own in found)),
    "list": lambda found: sum(hit for own in found for hit in own.tolist()),
    "array": lambda found: torch.cat(list(found)).cpu().numpy().sum(),
    "text": lambda found: f"{sum(own.sum() for own in found)}" and 0,
}


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("call", ["barrier", "print", "close", "backward"])
@pytest.mark.parametrize("read", READS)
def test_a_result_that_is_never_pooled_is_refused_in_the_next_call(read, call, mode):
    with abreast.Run() as run:
        model, loader, _ = setup(run)
        with mode():
            READS[read](hits(model, x, y) for x, y in loader)
        if size() > 1:
            with pytest.raises(abreast.AbreastError, match=UNPOOLED):
                run.backward(model[0].bias.sum()) if call == "backward" else getattr(run, call)()


@on(3)
def test_an_evaluation_on_worker_0_alone_is_refused_on_all():
    with abreast.Run() as run:
        model, loader, _ = setup(run)
        if run.is_main:
            READS["item"](hits(model, x, y) for x, y in loader)
        with pytest.raises(abreast.AbreastError, match=UNPOOLED):
            run.barrier()


@on(3)
def test_pooling_one_value_does_not_excuse_another():
    with abreast.Run() as run:
        (model, loader, _), meter, correct = setup(run, 12), run.meter(), 0
        for x, y in loader:
            meter.add(model(x).mean().item(), len(x))
            correct += hits(model, x, y).sum().item()
        meter.compute()
        with pytest.raises(abreast.AbreastError, match=UNPOOLED):
            run.barrier()


@on(1, 3)
@pytest.mark.parametrize("way", ["sum", "gather", "all_reduce"])
def test_a_total_that_is_a_tensor_leaves_fillers_out(way):
    with abreast.Run() as run:
        (model, loader, expected), correct, count = setup(run), 0, torch.zeros((), device=run.device)
        for x, y in loader:
            correct += hits(model, x, y).sum()
            count += y.numel()
        if way == "all_reduce" and size() > 1:
            dist.all_reduce(correct)
            dist.all_reduce(count)
        elif way != "all_reduce":
            correct, count = (
                run.sum(own) if way == "sum" else run.gather(own).sum() for own in (correct, count)
            )
        assert (correct.item(), count.item()) == (expected.sum(), 13)


@on(3)
@pytest.mark.parametrize("count", [12, 13])
def test_a_total_in_python_is_refused_if_it_may_have_counted_a_filler(count):
    with abreast.Run() as run:
        model, loader, expected = setup(run, count)
        correct = READS["item"](hits(model, x, y) for x, y in loader)
        if count == 13:
            with pytest.raises(abreast.AbreastError, match="filler"):
                run.sum(correct)
            correct = sum(hits(model, x, y)[: loader.num_real].sum().item() for x, y in loader)
        assert run.sum(correct) == expected.sum()


@on(3)
def test_sum_takes_numbers_totals_and_rows():
    with abreast.Run() as run:
        model, loader, expected = setup(run)
        totals = [
            [run.sum(own) for own in (len(x), hits(model, x, y).sum(), hits(model, x, y))] for x, y in loader
        ]
        assert [sum(column) for column in zip(*totals, strict=True)] == [13, expected.sum(), expected.sum()]
        assert run.sum(0.5, batch=()) == 1.5


@on(3)
def test_a_progress_bar_a_look_and_results_that_are_kept_apart_are_no_fault():
    with abreast.Run() as run:
        (model, loader, _), meter = setup(run), run.meter()
        for number, (x, _) in enumerate(loader):
            meter.add(loss := model(x).square().mean())
            assert f"{loss.item():.2f}" and (number or model(x)[0].tolist())
        assert_close(meter.compute(), model(points(13).tensors[0].to(run.device)).square().mean().detach())
        assert model(next(iter(loader))[0]).mean().item()
        model, apart, _ = setup(run, per_worker=True)
        READS["list"](hits(model, x, y) for x, y in apart)
        run.barrier()


@on(2)
def test_a_value_that_equals_the_loss_is_not_taken_for_it():
    with abreast.Run() as run:
        model, loader, _ = setup(run, 12)
        x, _ = next(iter(loader))
        run.backward(model(x).sum() * 0 + 0.5, weight=[9, 2][run.rank])
        assert run.mean([0.5, 1.0][run.rank]) == 0.75


@on(3)
def test_batch_norm_without_running_statistics_evaluates_on_the_global_batch():
    model, x = nn.BatchNorm1d(5, track_running_stats=False).eval(), points(7).tensors[0]
    expected = model(x).detach()
    with abreast.Run() as run, torch.no_grad():
        model, loader = run.prepare(model, batches(7, 7, shuffle=False))
        assert_close([run.gather(model(x)) for x, _ in loader], [expected])


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("count", [12, 13])
def test_torchmetrics_is_right_or_refused(count):
    metrics = pytest.importorskip("torchmetrics.classification")
    x, y = points(count).tensors
    with abreast.Run() as run, torch.no_grad():
        model, loader, expected = setup(run, count)
        accuracy, area = metrics.MulticlassAccuracy(3, average="micro"), metrics.MulticlassAUROC(3)
        for inputs, labels in loader:
            accuracy.update(model(inputs), labels)
            area.update(model(inputs), labels)
        assert_close(accuracy.compute().double(), expected.double().mean(), 1e-6)
        run.barrier()
        found = area.compute()
        if count == 13:
            with pytest.raises(abreast.AbreastError, match="filler"):
                run.barrier()
        else:
            alone = metrics.MulticlassAUROC(3, sync_on_compute=False)
            assert_close(found, alone(model(x), y), 1e-6)


@pytest.mark.slow
def test_a_script_that_ends_with_an_unpooled_result_fails(tmp_path):
    lines = (
        "import torch, abreast",
        "run = abreast.Run()",
        "loader = torch.utils.data.DataLoader(torch.ones(8, 1), 4)",
        "model, loader = run.prepare(torch.nn.Linear(1, 1), loader)",
        "print(sum(model(x).sum().item() for x in loader))",
    )
    (script := tmp_path / "evaluate.py").write_text("\n".join(lines))
    result = cli("launch", "-n", 2, script)
    assert result.returncode == 1 and "evaluate.py:5 reads a result" in result.stderr


@on(3)
@pytest.mark.parametrize("pooled", ["the loss", "the labels"])
def test_a_total_or_the_labels_excuse_no_other_result(pooled):
    with abreast.Run() as run, torch.no_grad():
        (model, loader, _), total, found = setup(run, 12), 0, []
        for x, y in loader:
            found += hits(model, x, y).tolist()
            total += model(x).sum().item() if pooled == "the loss" else len(run.gather(y))
        if pooled == "the loss":
            run.sum(total)
        with pytest.raises(abreast.AbreastError, match=UNPOOLED):
            run.barrier()


@on(3)
def test_totals_in_the_slots_of_one_tensor_leave_fillers_out():
    with abreast.Run() as run, torch.no_grad():
        (model, loader, expected), totals = setup(run, 37), torch.zeros(2)
        for x, y in loader:
            totals[0] += hits(model, x, y).sum()
            totals[1] += len(y)
        assert run.sum(totals).tolist() == [expected.sum(), 37]


@on(3)
def test_a_table_that_is_filled_sample_by_sample_does_not_count_a_filler():
    with abreast.Run() as run, torch.no_grad():
        (model, loader, _), table = setup(run), torch.zeros(3, 3)
        for x, y in loader:
            for wanted, found in zip(y, model(x).argmax(1), strict=True):
                table[wanted, found] += 1
        with pytest.raises(abreast.AbreastError, match="filler"):
            run.sum(table)


@on(1, 3)
@pytest.mark.parametrize("name", ["root_of_a_mean", "over_an_item", "smoothed", "clamped"])
def test_the_mean_of_a_formula_is_that_of_the_whole_batch(name):
    def measure(run):
        model, loader = run.prepare(mlp(), DataLoader(data(16), 7))
        return [run.mean(METRICS[name](model(x), y, mask, model)) for x, y, mask in loader]

    with torch.no_grad():
        expected = measure(PlainRun())
        with abreast.Run() as run:
            assert_close(measure(run), expected)


@on(3)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_keeps_its_fast_path():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, is_padding = torch.randn(6, 3, 4), torch.arange(3) > torch.arange(6)[:, None] % 3
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=is_padding)
        with abreast.Run() as run:
            encoder, loader = run.prepare(encoder, DataLoader(TensorDataset(x, is_padding), 6))
            for own, mask in loader:
                assert_close(run.gather(encoder(own, src_key_padding_mask=mask)), expected)


@pytest.mark.sampled
@on(1, 3)
@pytest.mark.parametrize("skips_fillers", [False, True])
@pytest.mark.parametrize("name", ["root_of_a_mean", "dice", "other_items", "smoothed", "clamped"])
def test_a_meter_takes_each_formula_over_its_whole_batch(name, skips_fillers):
    def measure(run):
        (model, loader), meter = run.prepare(mlp(), DataLoader(data(16), 7)), run.meter()
        for _ in range(2):
            for x, y, mask in loader:
                if not skips_fillers or getattr(loader, "num_real", 1):
                    meter.add(METRICS[name](model(x), y, mask, model))
            found = meter.compute()
        return found

    model, parts = mlp(), list(DataLoader(data(16), 7))
    with abreast.Run() as run, torch.no_grad():
        expected = sum(METRICS[name](model(x), y, mask, model) * len(x) for x, y, mask in parts) / 16
        assert_close(measure(run), expected)


@on(2)
def test_a_count_of_a_loop_with_no_model_is_refused_if_it_has_a_filler():
    with abreast.Run() as run:
        assert run.sum(sum(len(x) for x, _ in run.prepare(DataLoader(points(19), 8)))) == 19
        with pytest.raises(abreast.AbreastError, match="filler"):
            run.sum(sum(len(x) for x, _ in run.prepare(DataLoader(points(17), 8))))
