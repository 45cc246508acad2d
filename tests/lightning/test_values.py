"""Logs, metrics, callbacks and predictions under `AbreastStrategy` have one process's values, or raise."""

import contextlib
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import abreast
from tests.lightning.projects import table
from tests.lightning.test_strategy import check, make
from tests.oracles.plain import assert_close
from tests.oracles.trainers import in_one_process
from tests.support.pool import call, on

slow = pytest.mark.slow


class Plain(pl.LightningModule):
    """Its last batches have fewer samples than there are workers."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.net(x) / self.temperature

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("score", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    def train_dataloader(self):
        return DataLoader(table(25), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(table(17, 2), batch_size=8)

    predict_dataloader = val_dataloader


class Measured(Plain):
    def __init__(self):
        super().__init__()
        kinds = ("MeanSquaredError", "PearsonCorrCoef", "MeanMetric", "SumMetric", "MaxMetric")
        self.metrics = nn.ModuleDict({kind: getattr(torchmetrics, kind)() for kind in kinds})
        self.metrics["weighted"], self.metrics["area"] = (
            torchmetrics.MeanMetric(),
            torchmetrics.AUROC("binary"),
        )
        self.metrics["signs"], self.metrics["words"] = (
            torchmetrics.Accuracy("binary"),
            torchmetrics.text.WordErrorRate(),
        )
        self.error = torchmetrics.MeanAbsoluteError()
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)

    def training_step(self, batch):
        logits = self(batch[0])
        self.error(logits[:, 0], batch[1])
        self.log_dict(
            {"error": self.error, "size": batch[1].size(0), "root": logits.square().mean().sqrt().item()}
        )
        return F.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, outputs, *_):
        self.logger.log_metrics({"seen by callbacks": outputs["loss"].item()}, self.global_step)

    def on_validation_start(self):
        self.counts, self.late = torch.zeros(3, device=self.device), [torchmetrics.SumMetric()]

    def validation_step(self, batch):
        logits, y, metrics = self(batch[0]), batch[1], self.metrics
        loss = F.cross_entropy(logits, y)
        for name in ("MeanSquaredError", "PearsonCorrCoef"):
            metrics[name].update(logits[:, 0], y.double())
        for name in ("MeanMetric", "SumMetric"):
            metrics[name].update(loss)
        metrics["MaxMetric"].update(logits)
        metrics["weighted"].update(loss, weight=len(y))
        metrics["area"].update(logits[:, 0].sigmoid(), (y > 0).long())
        metrics["signs"].update(logits[:, 0] + 0.5, y > 0)
        metrics["words"].update(*([f"a {n}" for n in own.tolist()] for own in (logits.argmax(1), y)))
        self.confusion.update(self.all_gather(logits), self.all_gather(y))
        self.late[0].update(len(y))
        self.counts += torch.bincount(logits.argmax(1), minlength=3)
        self.log_dict({**metrics, "share": (logits.argmax(1) == y).sum() / len(y)})

    def on_validation_epoch_end(self):
        self.log("commonest", self.all_gather(self.counts).max())
        self.log_dict({"confused": self.confusion.compute().sum(), "late": self.late[0].compute()})


@pytest.mark.slow
def test_metrics_of_all_kinds_and_what_callbacks_see(tmp_path):
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2}
    check(lambda _: (Measured(), settings), 3, tmp_path, tolerance=1e-6)


@slow
def test_the_finder_of_rates_and_a_second_fit(tmp_path):
    def job(options):
        module, trainer, _ = make(lambda _: (Plain(), {"max_epochs": 1}), tmp_path, options)
        curve = pl.tuner.Tuner(trainer).lr_find(module, num_training=4, update_attr=False).results["loss"]
        trainer.fit(module)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(module)
        return curve, module.state_dict()

    assert_close(call(3, job, {})[0], in_one_process(job, None))


@slow
def test_two_trainers_clip_and_train_one_sharded_module(tmp_path):
    def job(options):
        torch.manual_seed(0)
        module = Plain()
        for _ in range(2):
            _, trainer, _ = make(
                lambda _: (module, {"max_epochs": 1}), tmp_path, options, gradient_clip_val=0.1
            )
            trainer.fit(module)
        return trainer.validate(module, verbose=False)

    assert_close(call(3, job, {"shard_parameters": True})[0], in_one_process(job, None), 1e-6)


@slow
def test_predictions_keep_their_structure_and_a_writer_gets_their_batch(tmp_path):
    class Predicting(Plain):
        def predict_step(self, batch, number):
            logits = self(batch[0])
            return {"rows": logits, "number": number, "loss": F.cross_entropy(logits, batch[1])}

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, predictions, indices, batch, *_):
            module.written.append([predictions["rows"], batch[1]])

    def job(options):
        module, trainer, _ = make(lambda _: (Predicting(), {"callbacks": [Writer()]}), tmp_path, options)
        module.written = []
        return trainer.predict(module), module.written

    assert_close(call(3, job, {})[0], in_one_process(job, None))


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("self.all_gather(torch.stack(self.losses))", "neither rows of samples nor"),
        ("self.all_gather(self.count)", "neither rows of samples nor"),
        ("self.log('count', self.count, reduce_fx='sum')", "sums a number from outside torch"),
        ("self.log('mean', self.total / self.count)", "another value on each worker"),
    ],
)
def test_what_is_unknown_after_a_pass_is_refused(code, message, tmp_path):
    class Collecting(Plain):
        losses, count, total = (), 0, 0

        def validation_step(self, batch):
            self.losses += (self.training_step(batch),)
            self.count, self.total = self.count + len(batch[0]), self.total + self(batch[0]).sum()

        def on_validation_epoch_end(self):
            exec(code)

    module, trainer, _ = make(lambda _: (Collecting(), {}), tmp_path, {})
    with pytest.raises(abreast.AbreastError, match=message):
        trainer.validate(module, DataLoader(table(16), 8))


@on(2)
def test_a_count_of_a_pass_is_added_up_unless_it_has_a_filler(tmp_path):
    class Counting(Plain):
        count = 0

        def validation_step(self, batch):
            self.count += len(batch[0])

        def on_validation_epoch_end(self):
            self.log("count", self.trainer.strategy.run.sum(self.count))

    def validate(count):
        module, trainer, _ = make(lambda _: (Counting(), {}), tmp_path, {})
        return trainer.validate(module, DataLoader(table(count), 8), verbose=False)

    assert validate(19) == [{"count": 19}]
    with pytest.raises(abreast.AbreastError, match="filler"):
        validate(17)


@on(2)
@pytest.mark.parametrize("name", ["BatchSizeFinder", "WeightAveraging"])
@slow
def test_callbacks_that_are_refused(name, tmp_path):
    settings = {"callbacks": [getattr(pl.callbacks, name)()]}
    module, trainer, _ = make(lambda _: (Plain(), settings), tmp_path, {"shard_parameters": True})
    module.batch_size = 8
    with pytest.raises(ValueError, match=r"batch size together|WeightAveraging does not go"):
        trainer.fit(module)


class Reloaded(Plain):
    def train_dataloader(self):
        return DataLoader(table(25, self.current_epoch), 8, shuffle=True)


class Uneven(Plain):
    def train_dataloader(self):
        loaders = [DataLoader(table(25), 8, shuffle=True), DataLoader(table(6, 3), 6, shuffle=True)]
        return pl.utilities.CombinedLoader(loaders, "max_size")

    def training_step(self, batches):
        return sum(Plain.training_step(self, batch) for batch in batches if batch is not None)

    def validation_step(self, batch):
        self.log("score", Plain.training_step(self, batch))

    def val_dataloader(self):
        return DataLoader(table(17, 2), 8, sampler=torch.utils.data.SubsetRandomSampler(range(9)))


class Persistent(Plain):
    def val_dataloader(self):
        return DataLoader(table(17, 2), 8, num_workers=1, persistent_workers=True)


@slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Plain, {"val_check_interval": 2}),
        (Plain, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
        (Reloaded, {"reload_dataloaders_every_n_epochs": 1}),
        (Persistent, {}),
        (Uneven, {}),
    ],
    ids=["inside epochs", "every second", "reloaded", "persistent", "uneven"],
)
def test_a_resume_from_any_step_or_validation_keeps_the_order(kind, settings, tmp_path):
    def job(folder, options, checkpoint=None):
        after_validation = pl.callbacks.ModelCheckpoint(folder, "scored-{step}", "score", save_top_k=-1)
        own = settings | {"max_epochs": 3, "callbacks": [after_validation]}
        module, trainer, _ = make(lambda _: (kind(), own), folder, options, saves=True)
        trainer.fit(module, ckpt_path=checkpoint)
        return module.state_dict()

    expected = in_one_process(job, tmp_path / "stock", None)
    assert_close(call(3, job, tmp_path, {})[0], expected)
    for path in [*tmp_path.glob("scored-*"), *(tmp_path / f"step={step}.ckpt" for step in (2, 4, 5, 8))]:
        assert_close({path.name: call(2, job, tmp_path / path.stem, {}, path)[0]}, {path.name: expected})
    for again in (tmp_path / f"step=4/step={step}.ckpt" for step in (6, 8)):
        assert_close(call(2, job, again.with_suffix(""), {}, again)[0], expected)


@slow
def test_a_signal_to_one_worker_stops_all_at_one_batch(tmp_path):
    class Signalled(Plain):
        def on_train_batch_start(self, *_):
            if (self.global_rank, self.global_step, self.trainer.ckpt_path) == (2, 5, None):
                signal.raise_signal(signal.SIGTERM)

    def job(options, checkpoint=None):
        own = {"max_epochs": 3, "callbacks": [pl.callbacks.OnExceptionCheckpoint(tmp_path)]}
        module, trainer, _ = make(lambda _: (Signalled(), own), tmp_path, options, enable_checkpointing=True)
        with contextlib.suppress(SystemExit):
            trainer.fit(module, ckpt_path=checkpoint)
        return trainer.global_step, module.state_dict()

    expected = in_one_process(job, None)
    assert [step for step, _ in call(3, job, {})] == [6] * 3
    assert_close(call(2, job, {}, tmp_path / "on_exception.ckpt")[0], expected)
