"""What a subclass's step does to the trainer is as in one process, or refused."""

import collections
import itertools

import numpy as np
import pytest
import torch

import abreast
from tests.hf.test_post_training import check_is_stock
from tests.oracles.trainers import bert, build
from tests.support.pool import on


def subclass(body, **attributes):
    """A trainer whose loss goes through `body`, and whose log ends with its attributes."""

    class Own:
        of_class = None

        def compute_loss(self, model, inputs, **options):
            result = super().compute_loss(model, inputs, **options)
            changed = body(self, result, inputs) if model.training else None
            return result if changed is None else changed

        def train(self, **options):
            vars(self).update({name: make() for name, make in attributes.items()})
            super().train(**options)
            self.state.log_history.append(
                {name: list(repr(getattr(self, name)).encode()) for name in attributes}
            )

    return Own


def recording(self, loss, inputs):
    labels = inputs["labels"].tolist()
    self.log({"inside": loss.item()})
    self.latest = self.of_class = labels[0]
    self.seen += [labels]
    self.recent.extend(label for label in labels)
    self.kinds.add(sum(labels))
    self._metrics["train"]["labels"].append(labels)
    self.by_size.setdefault(len(labels), []).append(labels[0])
    if labels[0] not in self.by_label:
        self.by_label[labels[0]] = []
    self.by_label[labels[0]].append(len(labels))
    self.last["first"], self.last["total"] = labels[0], sum(labels)
    self.log(dict(self.last))

    if not hasattr(self, "factors"):
        self.factors, self.criterion = torch.tensor([1.0, 2.0]), torch.nn.L1Loss()
    if self.table is None:
        self.table = np.ones(5000)
    self.scale = self.scale.to(loss)
    self.logits = torch.full((5000,), labels[0])
    if self.accelerator.sync_gradients:
        loss = loss + self.criterion(self.model.classifier.weight, self.factors[:, None].to(loss.device))
    return loss * self.scale * self.table[0] * (1 + self.logits[0])


def test_what_a_step_records_or_makes_on_first_use_is_as_in_one_process(tmp_path):
    own = subclass(
        recording,
        latest=int,
        seen=list,
        recent=lambda: collections.deque(maxlen=7),
        kinds=set,
        _metrics=lambda: {"train": collections.defaultdict(list)},
        by_size=dict,
        by_label=collections.OrderedDict,
        last=dict,
        table=lambda: None,
        scale=lambda: torch.tensor(2, dtype=torch.float32),
    )
    check_is_stock(3, bert, tmp_path, {}, subclass=own)


@pytest.mark.slow
def test_a_hook_may_fill_a_list_that_the_step_empties(tmp_path):
    def distilling(self, loss, _):
        penalty = sum(own.square().mean() for own in self.features)
        self.features.clear()
        return loss + penalty

    class Hooked(subclass(distilling)):
        def train(self, **options):
            self.features = features = []
            self.model.classifier.register_forward_hook(lambda *call: features.append(call[-1]))
            super().train(**options)

    check_is_stock(3, bert, tmp_path, {}, subclass=Hooked, eval_strategy="no")


class Meter:
    def __init__(self):
        self.count = 0


BUILDING_ON_EARLIER = {
    "calls": ("self.calls = getattr(self, 'calls', 0) + 1", None),
    "_step": ("self._step += 1", int),
    "totals": ("self.totals['calls'] += 1", collections.Counter),
    "again": ("self.again = {'n': self.again['n'] + 1}", lambda: {"n": 0}),
    "history": ("self.history.append(1); sum(self.history)", list),
    "flushed": ("self.flushed.append(1); len(self.flushed) > 3 and self.flushed.clear()", list),
    "first": ("self.first = self.first or loss.item()", lambda: None),
    "counts": ("self.counts += 1", lambda: np.zeros(2)),
    "moved": ("self.moved.add_(1)", lambda: torch.zeros(2)),
    "by_class": ("self.by_class[0] += 1", lambda: [0, 0]),
    "turn": ("self.turn = not self.turn", bool),
    "bank": ("self.bank.append(loss.detach()); torch.stack(self.bank)", list),
    "head": ("self.head = self.head or torch.nn.Linear(2, 2)", lambda: None),
    "more": ("next(self.more)", itertools.count),
    "meter": ("self.meter.count += 1", Meter),
    "tokens": ("self.tokens += self.accelerator.gather(loss).sum().item(); loss / self.tokens", float),
    "queue": ("self.queue = self.queue.roll(1)", lambda: torch.arange(5000)),
}


@pytest.mark.sampled
@on(2)
@pytest.mark.parametrize("name", BUILDING_ON_EARLIER)
def test_a_step_that_builds_on_an_earlier_micro_batch_is_refused(name, tmp_path):
    code, make = BUILDING_ON_EARLIER[name]
    own = subclass(lambda self, loss, _: exec(code), **{name: make} if make else {})
    trainer = build(bert, tmp_path, subclass=own)
    with pytest.raises(abreast.AbreastError, match=f"builds on self.{name} "):
        trainer.train()
    assert trainer.state.global_step <= 1


@on(2)
def test_a_step_that_reads_gradients_is_refused(tmp_path):
    class Reading:
        def training_step(self, model, *args):
            return super().training_step(model, *args) + 0 * model.classifier.weight.grad.sum()

    with pytest.raises(abreast.AbreastError, match=r"reads \.grad"):
        build(bert, tmp_path, subclass=Reading).train()


@on(2)
def test_a_buffer_that_changes_is_refused(tmp_path):
    own = subclass(lambda self, loss, _: loss + self.model.centre.add_(loss.detach()))
    trainer = build(bert, tmp_path, subclass=own)
    trainer.model.register_buffer("centre", torch.zeros(()))
    with pytest.raises(abreast.AbreastError, match=r"its buffer \.centre"):
        trainer.train()
