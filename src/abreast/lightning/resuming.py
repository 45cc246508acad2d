"""The place in the data, in a checkpoint of Lightning's.

Each pass over a loader draws from torch's generator, and so decides the order of later epochs. After a
resume, Lightning may repeat a validation or leave one out, and may open passes that it never uses. So a
checkpoint has the generators as training goes on from them, and nothing else may move them until it does.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from abreast._util.overrides import replaced
from abreast.data.position import Position
from abreast.data.seeds import draw_seed
from abreast.lightning.loaders import end_epoch_if_done, end_passes, loaders_of
from abreast.run.run import Run


def dump(run: Run, trainer: Any) -> dict[str, Any]:
    """Return what `resume` needs. It is whole only on worker 0, and every worker must call it."""
    fit_loop, generators = trainer.fit_loop, run.integration.generators
    epoch_loop, loaders = fit_loop.epoch_loop, loaders_of(fit_loop)
    ends_a_batch = trainer.lightning_module._current_fx_name == "on_train_batch_end"
    is_due = ends_a_batch and epoch_loop._should_check_val_fx(fit_loop._data_fetcher)
    validations = _validation_positions(run, trainer) if is_due else []
    begun = (run.integration.position_of(own.loader).has_begun for own in loaders_of(epoch_loop.val_loop))
    has_validated = bool(is_due) or any(begun)
    end_epoch_if_done(fit_loop)
    before = generators.outer_state()
    generators.update_outer({"torch": _after_passes(before["torch"], validations)})
    try:
        files = run.integration.dump_progress([own.loader for own in loaders])
    finally:
        generators.update_outer(before)
    return {
        "files": files,
        "reloaded_at": fit_loop._last_train_dl_reload_epoch,
        "has_validated": has_validated,
    }


def _validation_positions(run: Run, trainer: Any) -> list[Position]:
    """Have Lightning set its loaders for validation up, and return where each stands."""
    val_loop, stage = trainer.fit_loop.epoch_loop.val_loop, trainer.state.stage
    trainer.validating = True
    val_loop.setup_data()
    trainer.state.stage = stage
    return [run.integration.position_of(own.loader) for own in loaders_of(val_loop)]


def _after_passes(state: torch.Tensor, positions: list[Position]) -> torch.Tensor:
    """Return the state of torch's generator after a pass over each of some loaders."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        for position in positions:
            source, sampler = position.source, position.source.loader.sampler
            if source.own_generator is None and source.takes_base_seed(position.has_begun):
                draw_seed(torch.default_generator)
            if getattr(sampler, "generator", False) is None:
                next(iter(sampler), None)
        return torch.get_rng_state()


def resume(run: Run, trainer: Any, saved: dict[str, Any], until_trained: contextlib.ExitStack) -> None:
    """Go to a checkpoint's place. Close `until_trained` at the first batch of training."""
    fit_loop, generators = trainer.fit_loop, run.integration.generators
    epoch_loop, val_loop = fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop
    begin_epoch, begin_batches = fit_loop.on_advance_start, epoch_loop.on_run_start

    def begin_epoch_as_saved() -> None:
        end_passes(fit_loop)
        generators.update_outer(loaded)
        epochs = fit_loop.epoch_progress.current
        if fit_loop.restarted_mid_epoch and epochs.ready == epochs.processed:  # it was saved at a last batch
            fit_loop.reset_restart_stage()
        for own in loaders_of(fit_loop) if fit_loop._combined_loader._mode == "max_size" else ():
            own.is_used_up = own.loader.epoch > trainer.current_epoch
        begin_epoch()

    def begin_batches_with_a_new_pass(fetcher: Any) -> None:
        with replaced(fit_loop, _resuming_from_checkpoint=True):  # with which Lightning begins none itself
            iter(fetcher)
            begin_batches(fetcher)

    def without_drawing(method: Callable[[], Any]) -> Any:
        before = generators.outer_state()
        result = method()
        generators.update_outer(before)
        return result

    if saved["has_validated"] and not trainer.reload_dataloaders_every_n_epochs:
        for position in _validation_positions(run, trainer):
            position.has_begun = True
    end_passes(fit_loop)
    run.integration.restore_progress(saved["files"], [own.loader for own in loaders_of(fit_loop)])
    loaded, fit_loop._last_train_dl_reload_epoch = generators.outer_state(), saved["reloaded_at"]
    until_trained.enter_context(replaced(fit_loop, on_advance_start=begin_epoch_as_saved))
    until_trained.enter_context(replaced(epoch_loop, on_run_start=begin_batches_with_a_new_pass))
    for name in ("run", "increment_progress_to_evaluation_end"):
        method = functools.partial(without_drawing, getattr(val_loop, name))
        until_trained.enter_context(replaced(val_loop, **{name: method}))
    until_trained.callback(setattr, fit_loop, "_restarting", False)  # or the epoch's end would skip a plateau

    for callback in trainer.checkpoint_callbacks:  # or it would save this step again, inside an accumulation
        callback._last_global_step_saved = trainer.global_step
    batches, is_stream = epoch_loop.batch_progress, fit_loop.max_batches == float("inf")
    if is_stream and batches.is_last_batch and epoch_loop.restarted_on_train_batch_end:
        batches.reset_on_run()  # Lightning would number the next epoch's batches on from this one's
        batches.current.completed -= 1  # it is about to count the saved batch
