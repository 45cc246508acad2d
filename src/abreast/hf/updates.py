"""Sharing out the micro-batches of each update, behind the back of the Trainer's loop.

Note [Replay]: on every worker, the Trainer's loop counts all micro-batches of the update, as in one process,
and gets a placeholder for each. At the first, the worker trains on its own micro-batches, and all tell each
other what came of them. The loop then hears those results one by one. So steps, epochs, logs and callbacks
are those of one process, and are the same on all workers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import has_length

from abreast import rng
from abreast.errors import AbreastError
from abreast.hf import libraries
from abreast.hf.accelerator import Scope
from abreast.hf.batches import on_one_batch
from abreast.hf.dealing import DealtLoader, Hand, Start, WholeLoader, check_same_hands
from abreast.hf.libraries import Counts
from abreast.hf.patches import replaced


class Outcome(NamedTuple):
    """Of one micro-batch."""

    loss: torch.Tensor
    operations: float
    tokens: int
    counts: Counts


class Placeholder(dict[str, Any]):
    def __init__(self, number: int) -> None:
        self.number = number  # in its update


def set_random(saved: dict[str, Any]) -> None:
    """From a checkpoint. The device's generator is left alone: each batch seeds it anew."""
    if saved:
        rng.set_state(saved | {"torch": saved["cpu"]})


class Updates:
    """For one call of `train`."""

    def __init__(self, trainer: Any, saved: dict[str, Any]) -> None:
        """`saved` has the generators of the checkpoint that is resumed, if there is one."""
        self.epochs: WholeLoader | None = None
        self.epoch = 0
        self.position = 0  # the updates of this epoch that have been taken
        self.start: Start | None = None  # of this epoch
        self.is_in_epoch = False  # also after its last update, until the callbacks have heard of its end
        self._saved = saved
        self._resumed_generators: list[Any] | None = saved.get("abreast_generators")
        self._trainer = trainer
        self._stock = {name: getattr(trainer, name) for name in self._replacements()}
        self._length: int | None = None  # of the first epoch, which the loop takes for that of all
        self._skip = 0
        self._epoch_iterator: object = None
        self._hands: Iterator[Hand] | None = None
        self._hand: Hand | None = None
        self._outcomes: list[Outcome] = []
        self._is_cut_short = False  # whether the loop has yet to hear some of them

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        callbacks = self._trainer.callback_handler
        end_epoch = functools.partial(self._end_epoch, callbacks.on_epoch_end)
        with replaced(self._trainer, **self._replacements()), replaced(callbacks, on_epoch_end=end_epoch):
            yield

    def _replacements(self) -> dict[str, object]:
        return {
            "get_train_dataloader": self._open,
            "get_resumed_dataloader": self._resume,
            "get_batch_samples": self._take,
            "_load_rng_state": self._load_random_state,
            "training_step": self._step,
            "floating_point_ops": self._count_operations,
            "_track_num_input_tokens": self._count_tokens,
        }

    def _open(self) -> WholeLoader | DealtLoader:
        loader: DealtLoader = self._trainer.accelerator.deal(self._stock["get_train_dataloader"]())
        if self.epochs is not None:  # a callback has called
            return loader
        self.epochs = WholeLoader(loader)
        self._length = len(self.epochs) if has_length(self.epochs) else None
        return self.epochs

    def _resume(self, epochs: WholeLoader, num_batches: int) -> WholeLoader:
        self._skip = num_batches
        return epochs

    def _load_random_state(self, checkpoint: str | None) -> None:
        """Within an epoch, the loop has already taken an update, with which the order may have ended."""
        assert self.epochs is not None
        self._stock["_load_rng_state"](checkpoint)
        if self._hand is not None:
            rng.set_state(rng.get_state() | self.epochs.loader.drawn_at_end)

    def _take(self, epoch_iterator: object, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """Placeholders for the next update, and its number of targets if the loss is divided by that."""
        if self._is_cut_short:
            raise AbreastError(
                "a callback has ended the epoch in the middle of an update, all of whose micro-batches have "
                "already run; set control.should_epoch_stop in on_step_end"
            )
        if epoch_iterator is not self._epoch_iterator:
            self._epoch_iterator, self._hands = epoch_iterator, self._begin_epoch()
        if self._hands is None:
            return [], None
        hand, count = next(self._hands, None), None
        if hand is not None:
            hand, count = self._count_targets(hand, device)
        outline = (0, 0) if hand is None else (hand.num_dealt, hand.mark)
        outlines, counts = zip(*self._trainer.run.exchange("a new update", (outline, count)), strict=True)
        check_same_hands(outlines)
        if hand is None:
            self._hands = None
            return [], None
        self._hand, self.position = hand, self.position + 1
        known = [own for own in counts if own is not None]
        return list(map(Placeholder, range(hand.num_dealt))), sum(known[1:], known[0]) if known else None

    def _begin_epoch(self) -> Iterator[Hand]:
        assert self.epochs is not None
        loader, skip, size = self.epochs.loader, self._skip, self._trainer.args.gradient_accumulation_steps
        self.start = loader.agree_on_start()
        if skip and "abreast_order" in self._saved:
            self.start = Start(*self._saved["abreast_order"])
        elif not skip and len(self._resumed_generators or ()) == len(self.start.own):
            self.start = self.start._replace(own=self._resumed_generators or [])
        self._resumed_generators, self.is_in_epoch = None, True
        self.epoch, self.position, self._skip = loader.epoch, skip // size, 0
        loader.has_begun |= self.epoch > 0
        return loader.hands(size, self.start, self.position, self._length, trains=True)

    def _end_epoch(self, tell_callbacks: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._skip:  # it was resumed after its last update, and so the loop has loaded no generators
            set_random(self._saved)
        self._skip, self.is_in_epoch = 0, False
        return tell_callbacks(*args, **options)

    def _count_targets(self, hand: Hand, device: torch.device) -> tuple[Hand, Any]:
        if not hand.num_real:
            return hand, None
        with self._trainer.accelerator.working_on(Scope.ALONE):
            real = hand.batches[: hand.num_real]
            real, count = self._stock["get_batch_samples"](iter(real), len(real), device)
        return hand._replace(batches=[*real, *hand.batches[hand.num_real :]]), count

    def _step(self, model: torch.nn.Module, inputs: Any, *args: Any, **options: Any) -> torch.Tensor:
        if not isinstance(inputs, Placeholder):
            return self._stock["training_step"](model, inputs, *args, **options)  # type: ignore[no-any-return]
        if inputs.number == 0:
            own = self._train_on_hand(model, args, options)
            everyone = self._trainer.run.exchange("the losses", own)
            self._outcomes = [outcome for others in everyone for outcome in others]
        self._is_cut_short = inputs.number < len(self._outcomes) - 1
        libraries.add_counts(self._trainer, self._outcomes[inputs.number].counts)
        return self._outcomes[inputs.number].loss

    def _train_on_hand(self, model: torch.nn.Module, args: Any, options: Any) -> list[Outcome]:
        trainer, hand, outcomes = self._trainer, self._hand, []
        assert hand is not None
        gradient_state, self._hand = trainer.accelerator.gradient_state, None
        with trainer.run.buffers_as_in_one_process() as end_micro_batch:
            for number, (batch, seed) in enumerate(zip(hand.batches, hand.seeds, strict=True)):
                is_filler, is_last = number >= hand.num_real, number == len(hand.batches) - 1
                with (
                    replaced(gradient_state, sync_gradients=is_last),
                    contextlib.nullcontext() if is_last else trainer.run.no_sync(),
                    on_one_batch(trainer, seed, is_filler) as counts,
                ):
                    loss = self._train_on(model, batch, args, options)
                end_micro_batch(is_filler)
                if not is_filler:
                    outcomes.append(Outcome(loss.detach(), *self._measure(batch), counts))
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
        """Its operations and tokens."""
        state = self._trainer.state
        with self._trainer.accelerator.working_on(Scope.ALONE), replaced(state, num_input_tokens_seen=0):
            self._stock["_track_num_input_tokens"](batch)
            return self._stock["floating_point_ops"](batch), state.num_input_tokens_seen

    def _count_operations(self, inputs: Any) -> float:
        if isinstance(inputs, Placeholder):
            return self._outcomes[inputs.number].operations
        return self._stock["floating_point_ops"](inputs)  # type: ignore[no-any-return]

    def _count_tokens(self, inputs: Placeholder) -> None:
        self._trainer.state.num_input_tokens_seen += self._outcomes[inputs.number].tokens
