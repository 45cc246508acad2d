"""Sharing out the micro-batches of each update, behind the back of the Trainer's loop.

Note [Replay]: on every worker, the Trainer's loop counts all micro-batches of the update, as in one process,
and gets a placeholder for each. At the first, the worker trains on its own micro-batches. The workers tell
each other what came of them only before something can read it, such as a log, and each then adds all results
up in their order. So steps, epochs, logs and callbacks are those of one process, on all workers.
"""

import contextlib
import functools
import math
import time
from collections import deque
from typing import Any, NamedTuple

import torch

from abreast._util.overrides import replaced
from abreast.data.turn import Batch
from abreast.errors import AbreastError
from abreast.hf import logged_counts, token_budget
from abreast.hf.accelerator import Scope
from abreast.hf.control import SharedControl
from abreast.hf.epochs import TrainerEpochs
from abreast.hf.journal import Replay
from abreast.hf.loader import OwnChunks, check_same_batches
from abreast.hf.logged_counts import Counts
from abreast.hf.micro_batch import on_one_batch
from abreast.hf.one_process import as_one_process
from abreast.hf.own_attributes import refusing_gradient_reads
from abreast.hf.rollouts import Rollouts
from abreast.run.integration import Integration


class Outcome(NamedTuple):
    """What one micro-batch has given, for the Trainer's loop on every worker."""

    number: int  # in its update
    step: int
    operations: float
    tokens: int
    counts: Counts


class Placeholder(dict[str, Any]):
    """Stands in for a micro-batch in the Trainer's loop."""

    def __init__(self, number: int) -> None:
        self.number = number  # in its update


class UpdateReplay:
    """Replaces the methods through which the loop trains, for one call of `train`."""

    def __init__(
        self, trainer: Any, epochs: TrainerEpochs, control: SharedControl, rollouts: Rollouts | None
    ) -> None:
        self.rollouts = rollouts
        self.control = control
        self._trainer = trainer
        self._integration: Integration = trainer.run.integration
        self._epochs = epochs
        self._stock = {name: getattr(trainer, name) for name in self._replacements()}
        self._own: OwnChunks | None = None
        # It replaces the loop's own, on whose device the loop would wait at each placeholder.
        self._loss_sum = torch.zeros((), device="cpu")
        self._last_total: Any = None  # the `num_items_in_batch` of the latest update that had a message
        self._untold: list[list[Outcome]] = []  # this worker's, by update
        self._losses: list[torch.Tensor] = []  # of those
        self._heard: deque[tuple[Outcome, float]] = deque()  # all workers', which are yet to be added up
        self._replay = Replay(trainer)
        self._num_ahead = 0  # the micro-batches of this update that the loop has not come to
        self._num_updates = 0  # under a budget of tokens

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self._trainer, **self._replacements())

    def _replacements(self) -> dict[str, object]:
        return {
            "get_batch_samples": self._take,
            "training_step": self._step,
            "floating_point_ops": self._count_operations,
            "_track_num_input_tokens": lambda placeholder: None,
        }

    def _take(self, epoch_iterator: object, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """Stand in for `get_batch_samples`: return a placeholder for each micro-batch, and
        `num_items_in_batch`.
        """
        if self._num_ahead:
            raise AbreastError(
                "a callback has ended the epoch in the middle of an update, all of whose micro-batches have "
                "already run; set control.should_epoch_stop in on_step_end"
            )
        if not self._epochs.goes_on(epoch_iterator):
            return [], None
        self._trainer._tr_loss = self._loss_sum  # noqa: SLF001
        watch, start = self._integration.workers.watch, time.monotonic()
        waited = watch.wait_seconds
        self._own = own = self._epochs.next_update()
        self._integration.throughput.other_data_seconds += (
            time.monotonic() - start - watch.wait_seconds + waited
        )
        total = self._total(own, self._count_targets(own.real, device) if own and own.real else None)
        if own is not None and self._trainer.max_tokens is not None:
            if token_budget.is_check_due(self._num_updates):
                step = functools.partial(self._stock["training_step"], self._trainer.model_wrapped)
                token_budget.check_loss(self._trainer, step, own, total)
            self._num_updates += 1
        self._num_ahead = 0 if own is None else own.num_dealt
        return list(map(Placeholder, range(self._num_ahead))), total

    def _total(self, own: OwnChunks | None, count: Any) -> Any:
        """Sum the workers' counts of targets. At a pass's start and end, compare their batches too."""
        trainer, last = self._trainer, self._last_total
        if own is not None and own.mark is None and not own.is_last:
            if isinstance(last, torch.Tensor) and self._integration.workers.is_stream_ordered:
                mine = torch.zeros_like(last, device=trainer.run.device).add_(0 if count is None else count)
                total = self._integration.sum_on_device("a new update", mine)
                return None if own.real and count is None else total
            if last is None and not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
                if count is not None:
                    raise AbreastError(
                        "get_batch_samples has begun to return a num_items_in_batch in the middle of an "
                        "epoch; return one for all updates, or for none"
                    )
                return None
        outline = (0, 0) if own is None else (own.num_dealt, own.mark)
        outlines, counts = zip(*self._integration.exchange("a new update", (outline, count)), strict=True)
        check_same_batches(outlines)
        known = [count for count in counts if count is not None]
        self._last_total = sum(known[1:], known[0]) if known else None
        return self._last_total

    def _count_targets(self, chunks: list[Batch], device: torch.device) -> Any:
        """Run the stock `get_batch_samples` on this worker's chunks, which a subclass's may also change."""
        accelerator = self._trainer.accelerator
        with accelerator.working_on(Scope.ALONE), as_one_process(accelerator):
            given = (chunk.data for chunk in chunks)
            batches, count = self._stock["get_batch_samples"](given, len(chunks), device)
        for chunk, batch in zip(chunks, batches, strict=True):
            chunk.data = batch
        return count

    def _step(self, model: torch.nn.Module, inputs: Any, *args: Any, **options: Any) -> torch.Tensor:
        if not isinstance(inputs, Placeholder):
            return self._stock["training_step"](model, inputs, *args, **options)  # type: ignore[no-any-return]
        self._num_ahead -= 1
        if inputs.number == 0:
            with self.control.holding_new_requests():
                self._untold.append(self._train_on_chunks(model, args, options))
            if not self.control.is_quiet and self._has_tallies():
                self._exchange()
        self._add_up()
        return torch.zeros_like(self._loss_sum)

    def catch_up(self) -> None:
        """Add all workers' results so far to the Trainer's totals. Every worker calls it."""
        if self._untold:
            self._exchange()
            self._add_up()

    def _has_tallies(self) -> bool:
        """Say whether there are counts that a callback could read between two logs."""
        trainer = self._trainer
        return trainer.args.include_num_input_tokens_seen != "no" or logged_counts.has_counts(trainer)

    def _exchange(self) -> None:
        losses = iter(torch.stack(self._losses).tolist() if self._losses else ())
        own = [[(outcome, next(losses)) for outcome in update] for update in self._untold]
        self._untold, self._losses = [], []
        for update in zip(*self._integration.exchange("the losses", own), strict=True):
            results = (result for others in update for result in others)
            self._heard.extend(sorted(results, key=lambda result: result[0].number))

    def _add_up(self) -> None:
        """Do with each result what the stock loop does, as far as the loop has come."""
        trainer = self._trainer
        while len(self._heard) > self._num_ahead:
            outcome, loss = self._heard.popleft()
            if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
                loss = float(self._loss_sum) / (1 + outcome.step - trainer._globalstep_last_logged)  # noqa: SLF001
            self._loss_sum += loss
            if outcome.number == 0:
                self._replay = Replay(trainer)
            logged_counts.add_counts(trainer, outcome.counts, self._replay)
            trainer.current_flos += float(outcome.operations)
            trainer.state.num_input_tokens_seen += outcome.tokens

    def _train_on_chunks(self, model: torch.nn.Module, args: Any, options: Any) -> list[Outcome]:
        trainer, own, outcomes = self._trainer, self._own, []
        assert own is not None
        gradient_state, self._own = trainer.accelerator.gradient_state, None
        own = own if self.rollouts is None else self.rollouts.generate_for(own)
        chunks = self._integration.loop_over_chunks(own.chunks, own.most, own.num_dealt)
        with contextlib.closing(chunks):
            for chunk in chunks:
                with (
                    replaced(gradient_state, sync_gradients=chunk.number == own.num_dealt - 1),
                    on_one_batch(trainer, own.seed_of(chunk), chunk.filler) as counts,
                    refusing_gradient_reads(trainer.accelerator, counts["journal"])
                    if "journal" in counts and own.num_dealt > 1
                    else contextlib.nullcontext(),
                ):
                    loss = self._train_on(model, chunk.data, args, options)
                if (number := chunk.number) is not None:
                    self._losses.append(loss.detach().reshape(()).clone())  # see Note [Kept values]
                    outcomes.append(
                        Outcome(number, trainer.state.global_step, *self._measure(chunk.data), counts)
                    )
        return outcomes

    def _train_on(self, model: torch.nn.Module, batch: Any, args: Any, options: Any) -> torch.Tensor:
        accelerator = self._trainer.accelerator
        before = accelerator.num_backwards
        loss: torch.Tensor = self._stock["training_step"](model, batch, *args, **options)
        if accelerator.num_backwards == before:
            raise AbreastError(
                "training_step has returned without calling self.accelerator.backward, through which the "
                "workers sum their gradients; call that in place of loss.backward(), and on a loss times 0 "
                "to skip a batch"
            )
        return loss

    def _measure(self, batch: Any) -> tuple[float, int]:
        """Count a micro-batch's floating-point operations and tokens."""
        state = self._trainer.state
        with self._trainer.accelerator.working_on(Scope.ALONE), replaced(state, num_input_tokens_seen=0):
            self._stock["_track_num_input_tokens"](batch)
            return self._stock["floating_point_ops"](batch), state.num_input_tokens_seen

    def _count_operations(self, inputs: Any) -> float:
        return 0 if isinstance(inputs, Placeholder) else self._stock["floating_point_ops"](inputs)
