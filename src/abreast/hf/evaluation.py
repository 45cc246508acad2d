"""Sharing out the batches of an evaluation, behind the back of the Trainer's loop.

As in Note [Replay], the loop goes through all batches on every worker. Each worker predicts one in N of them,
and the loop hears the results one by one, so it pads, cuts and averages as it does in one process.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from abreast._util.overrides import replaced
from abreast.hf import logged_counts, rollout_arguments
from abreast.hf.accelerator import Scope, batch_sampler_of
from abreast.hf.journal import Replay
from abreast.hf.loader import DealtLoader, OwnChunks, check_same_batches
from abreast.hf.micro_batch import on_one_batch
from abreast.hf.one_process import as_one_process
from abreast.hf.rollouts import evaluating

Prediction = tuple[Any, Any, Any]  # the loss, the logits and the labels


class EvaluationReplay:
    """The loader as one call of `evaluation_loop` sees it."""

    def __init__(self, trainer: Any, loader: Iterable[Any], reads_inputs: bool) -> None:
        """Wrap a loader. Unless the loop `reads_inputs`, it gets only their number of rows."""
        self.loader: DealtLoader = trainer.accelerator.deal(loader)
        self._was_prepared = self.loader is loader
        self.end_of_dataloader = False  # Accelerate's GradientState reads this
        self._trainer = trainer
        self._reads_inputs = reads_inputs
        self._predict = trainer.prediction_step
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._own: OwnChunks | None = None
        self._replay = Replay(trainer)
        self._number = 0  # of the loop's batch, among those that were dealt together
        self._inputs: object = None  # that the loop has got for it
        self._results: list[tuple[Prediction, logged_counts.Counts]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return self.loader.num_batches()

    def __iter__(self) -> Iterator[Any]:
        run = self._trainer.run
        for dealt in self.loader.read(run.data_size, self.loader.agree_on_start()):
            own = [self._shown(chunk.data) for chunk in dealt.real]
            outline = (dealt.num_dealt, dealt.mark, dealt.is_last)
            outlines, shown = zip(*run.integration.exchange("evaluating", (outline, own)), strict=True)
            check_same_batches(outlines)
            self._own, self._results = dealt, []
            for self._number, self._inputs in enumerate(inputs for others in shown for inputs in others):
                if dealt.is_last and self._number == dealt.num_dealt - 1:
                    self.end_of_dataloader = True
                    self._trainer.accelerator.rows_of_last_batch = self._rows_of_last_batch()
                yield self._inputs

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        accelerator = self._trainer.accelerator
        with (
            replaced(self._trainer, prediction_step=self._step, preprocess_logits_for_metrics=None),
            replaced(accelerator, rows_of_last_batch=None),
            replaced(accelerator.gradient_state, _dataloader_references_ref=[lambda: self]),
            accelerator.working_on(Scope.ALONE),
        ):
            yield

    def _shown(self, batch: Any) -> Any:
        rows = find_batch_size(batch)
        if self._reads_inputs:
            return batch
        return {} if rows is None else {"rows": torch.empty(rows, 0)}

    def _rows_of_last_batch(self) -> int | None:
        """Count the rows of a short last batch, as Accelerate does for a loader that it has prepared."""
        dataset = getattr(self.loader, "dataset", None)
        if not self._was_prepared or getattr(self.loader, "drop_last", False):
            return None
        if not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset):
            return find_batch_size(self._inputs)  # type: ignore[no-any-return]
        size: int | None = getattr(batch_sampler_of(self.loader), "batch_size", None)
        return (len(dataset) % size or None) if size else None

    def _step(self, model: torch.nn.Module, inputs: Any, *args: Any, **options: Any) -> Prediction:
        dealt = self._own
        if inputs is not self._inputs or dealt is None:  # a loop of the user's own has made others
            with as_one_process(self._trainer.accelerator):
                return self._predict_one(model, inputs, args, options)
        if not self._results:
            (chunk,) = dealt.chunks
            with on_one_batch(self._trainer, dealt.seed_of(chunk), chunk.filler) as counts:
                prediction = self._predict_one(model, chunk.data, args, options)
            everyone = self._trainer.run.integration.exchange(
                "predictions", [(prediction, counts)] * chunk.num_real
            )
            self._replay = Replay(self._trainer)
            self._results = [result for others in everyone for result in others]
        prediction, counts = self._results[self._number]
        logged_counts.add_counts(self._trainer, counts, self._replay)
        return prediction

    def _predict_one(self, model: torch.nn.Module, inputs: Any, args: Any, options: Any) -> Prediction:
        """Run the stock `prediction_step`, and cut the logits down before they travel."""
        generates = rollout_arguments.base_of(self._trainer) is not None
        with evaluating(self._trainer) if generates else contextlib.nullcontext():
            loss, logits, labels = self._predict(model, inputs, *args, **options)
        if logits is not None and self._preprocess is not None:
            logits = self._preprocess(logits, labels)
        return loss, logits, labels
