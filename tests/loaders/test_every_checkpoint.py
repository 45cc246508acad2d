"""Small scripts that follow torch's generator go on as the unbroken one from each of their checkpoints."""

import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from tests.support.pool import on

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


class Job:
    """Records what a script trains on, and how much of that came before each checkpoint."""

    def __init__(self, run, folder, checkpoint, trains):
        self.run, self.folder = run, folder
        self.seen, self.saves, self.epoch = [], [], 0
        self.model = run.prepare(torch.nn.Linear(1, 1))
        if trains:
            self.optimizer = run.prepare(torch.optim.SGD(self.model.parameters(), 0.01))
        self.loader, self.validation = run.prepare(DataLoader(range(6), 2, True), DataLoader(range(4), 2))
        run.register(job=self)
        if checkpoint is not None:
            run.load(checkpoint)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]

    def save(self):
        self.run.save(self.folder / str(len(self.saves)))
        self.saves.append(len(self.seen))

    def train(self, batch):
        self.run.backward(self.model(batch[:, None].double()).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seen.append(batch.tolist())

    @torch.no_grad()
    def evaluate(self):
        for batch in self.validation:
            self.model(batch[:, None].double())

    def counted_epochs(self):
        """Count them without the loader, and save after each."""
        while self.epoch < 3:
            yield
            self.epoch += 1
            self.save()


@script
def collects_and_then_trains(job):
    for _ in job.counted_epochs():
        with torch.no_grad():
            rows = torch.cat(list(job.loader))
        for chosen in torch.randperm(6).split(3):
            job.train(rows[chosen])


@script
def draws_its_batches_after_evaluating(job):
    for _ in job.counted_epochs():
        job.evaluate()
        job.train(torch.randint(99, (2,)))


@script
def saves_and_evaluates_and_draws_its_batches(job):
    while job.run.step < 3:
        job.save()
        job.evaluate()
        job.train(torch.randint(99, (2,)))


@script
def evaluates_and_saves_at_the_top_of_each_epoch(job):
    for _ in range(job.loader.epoch, 3):
        job.evaluate()
        job.save()
        for batch in job.loader:
            job.train(batch)


@script
def evaluates_at_both_ends_of_each_epoch(job):
    for _ in range(job.loader.epoch, 3):
        job.evaluate()
        for batch in job.loader:
            job.train(batch)
        job.evaluate()
        job.save()


@script
def infers_in_epochs(job):
    for _ in job.counted_epochs():
        job.seen += [batch.tolist() for batch in job.loader]


@script
def infers_and_saves_in_each_turn(job):
    for _ in range(job.loader.epoch, 3):
        for batch in job.loader:
            job.seen.append(batch.tolist())
            job.save()


@script
def takes_as_many_batches_as_there_are(job):
    for _ in job.counted_epochs():
        for batch in itertools.islice(job.loader, len(job.loader)):
            job.train(batch)


@script
def calls_next_with_the_cure_of_the_error(job):
    loader, iterator = job.loader, None
    loader.set_epoch(job.run.step // len(loader))
    while job.run.step < 7:
        if iterator is None or job.run.step % len(loader) == 0:
            iterator = iter(loader)
        job.train(next(iterator))
        job.save()


@script
def skips_a_batch_in_each_epoch(job):
    for _ in range(job.loader.epoch, 4):
        for batch in job.loader:
            if job.run.step == 2 * job.loader.epoch + 2:  # the last
                continue
            job.train(batch)
            job.save()


def play(function, folder, checkpoint=None):
    torch.manual_seed(0)
    with abreast.Run() as run, warnings.catch_warnings(action="ignore"):
        job = Job(run, folder, checkpoint, trains=not function.__name__.startswith("infers"))
        function(job)
    return job


@pytest.mark.sampled
@on(1)
@pytest.mark.parametrize("name", [function.__name__ for function in SCRIPTS])
def test_each_checkpoint_goes_on_as_the_unbroken_run(name, tmp_path):
    unbroken = play(globals()[name], tmp_path)
    for number, done in enumerate(unbroken.saves):
        resumed = play(globals()[name], tmp_path / f"after {number}", tmp_path / str(number))
        assert resumed.seen == unbroken.seen[done:], number


@on(1)
def test_next_names_the_cure_where_no_batch_is_left(tmp_path):
    play(calls_next_with_the_cure_of_the_error, tmp_path)
    with pytest.raises(StopIteration, match=r"run.step // len\(loader\)"):
        play(lambda job: next(iter(job.loader)), tmp_path, tmp_path / "2")
