"""What changes in Lightning's loops once the workers have different samples."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from abreast._util.overrides import replaced
from abreast.lightning import packages
from abreast.lightning.logged_values import GlobalLog
from abreast.lightning.metrics import follow_metrics
from abreast.lightning.whole_values import WholeValues


def keep_together(strategy: Any, trainer: Any, values: WholeValues, undo: contextlib.ExitStack) -> None:
    """Give logs, metrics and callbacks the global batch's values, and have the workers decide alike."""
    module, epoch_loop = strategy.lightning_module, trainer.fit_loop.epoch_loop
    load = functools.partial(packages.load, packages.of(trainer))

    if trainer.state.fn == "fit":
        _stop_together(strategy, trainer, load("utilities.exceptions").SIGTERMException, undo)
    undo.callback(GlobalLog(module, strategy.run, values, load("utilities.data").extract_batch_size).remove)
    follow_metrics([module, *trainer.callbacks], values, undo)
    _report_global_loss(strategy, epoch_loop.automatic_optimization, undo)
    if getattr(trainer, "_val_check_time_interval", None) is not None:  # worker 0's clock counts
        is_due = epoch_loop._should_check_val_fx
        undo.enter_context(
            replaced(epoch_loop, _should_check_val_fx=lambda fetcher: strategy.broadcast(is_due(fetcher)))
        )
    for callback in trainer.callbacks:
        if isinstance(callback, load("callbacks").BasePredictionWriter):
            write = functools.partial(_write_whole_batch, callback.write_on_batch_end, values)
            undo.enter_context(replaced(callback, write_on_batch_end=write))


def _stop_together(
    strategy: Any, trainer: Any, error: type[BaseException], undo: contextlib.ExitStack
) -> None:
    """Have a SIGTERM to any worker travel in the next reduction, and stop all before the following batch."""
    integration, connector = strategy.run.integration, trainer._signal_connector
    heard: list[int] = []

    def hear(number: int, frame: object) -> None:
        if not heard and strategy.launcher is not None:
            strategy.launcher.kill(number)  # which passes the signal on
        heard.append(number)

    def stop_if_any_has_heard() -> None:
        if integration.saw_a_hand:
            connector.received_sigterm = True
            raise error

    integration.raise_hand_when(lambda: bool(heard))
    undo.enter_context(replaced(connector, _sigterm_notifier_fn=hear))
    undo.enter_context(replaced(trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=stop_if_any_has_heard))


def _report_global_loss(strategy: Any, optimization: Any, undo: contextlib.ExitStack) -> None:
    """Give callbacks the loss as it is after backward. Lightning has copied it before, as this worker's."""
    backward, run_step = strategy.backward, optimization.run
    losses: list[torch.Tensor] = []

    def note_loss(loss: torch.Tensor, *args: Any, **options: Any) -> Any:
        result = backward(loss, *args, **options)
        losses[:] = [loss.detach()]
        return result

    def run(*args: Any, **options: Any) -> Any:
        outputs = run_step(*args, **options)
        return outputs | {"loss": losses.pop().clone()} if losses else outputs

    undo.enter_context(replaced(strategy, backward=note_loss))
    undo.enter_context(replaced(optimization, run=run))


def _write_whole_batch(write: Callable[..., None], values: WholeValues, *args: Any) -> None:
    """Give a `BasePredictionWriter` the batch that its predictions are of."""
    *before, batch, batch_number, loader_number = args
    write(*before, values.of_predictions(batch), batch_number, loader_number)
