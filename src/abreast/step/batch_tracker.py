"""Following what the user's loop does with its batches, for the controller and for the layers."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from abreast._util.nested import tensors_in
from abreast._util.progress import Progress
from abreast._util.scalars import Scalar
from abreast.comm import WorkerGroup
from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.run_loaders import RunLoaders
from abreast.errors import AbreastError, warn
from abreast.layers.call_watcher import WatchedCall
from abreast.loss import claims, weights
from abreast.loss.attribution import Attribution, BatchAttributor
from abreast.loss.batches import NO_BATCH, Origin, YieldedBatch
from abreast.loss.results import Results
from abreast.loss.running_loops import RunningLoops
from abreast.loss.watch.loop import LoopWatch
from abreast.loss.watch.marks import Rows
from abreast.loss.weights import Weighing
from abreast.parallel.strategy import Objection
from abreast.step.observers import Observer
from abreast.step.same_batches import SameBatches
from abreast.step.shared_draws import SharedDraws

_LATE_MICRO_BATCH = Objection("backward ran on stored micro-batches; call it inside `for batch in step`")
_UNKNOWN_FILLER = Objection(
    "BatchNorm got a tensor that may come from a filler or from a real batch, and could not tell whether "
    "to count it; give the model its input as the loader yielded it, or do not read ahead"
)
_TRAINED_ON_A_LOOK = Objection(
    "this pass was taken for a look at the data, and so did not continue the checkpoint's epoch; start "
    "it outside torch.no_grad(), and after reading loader.epoch"
)
_TRAINED_ON_A_STRANGER = Objection(
    "this loader has started afresh, since the checkpoint's loaders differ from this run's and another has "
    "taken the place of the one that trained; prepare the saving run's loaders first, in its order and with "
    'its sizes, or begin anew with run.load(folder, only="models")'
)
_UNKNOWN_PLACE = (
    "the loop has taken several batches before training, and it is not known which it has trained on, so "
    "a resumed run may skip some; pass batch= to run.backward"
)
_STORED_BATCHES = (
    "the loop trains on batches that it has stored, which no checkpoint holds, so a resumed run may get "
    "others; take them from the loader in each epoch"
)
_PADDED_BATCH_NORM = claims.padded("BatchNorm")


class BatchTracker:
    """Finds the batch of each forward and backward, and marks how far each pass has been trained on."""

    def __init__(
        self,
        workers: WorkerGroup,
        batches: BatchAttributor,
        loops: RunningLoops,
        watch: LoopWatch,
        results: Results,
        loaders: RunLoaders,
        progress: Progress,
        draws: SharedDraws,
        same_batches: SameBatches,
        observers: Sequence[Observer],
    ) -> None:
        self.watch = watch
        self.same_batches = same_batches
        self.running_factor: Scalar | None = None  # of the running backward, once that has a plan
        self._workers = workers
        self._batches = batches
        self._loops = loops
        self._results = results
        self._loaders = loaders
        self._progress = progress
        self._draws = draws
        self._observers = observers
        self._backward: Attribution | None = None  # of the one that is running
        self._latest_forward = NO_BATCH  # with a graph
        self._norm_shape: tuple[int, ...] | None = None  # of a sample in this batch's first BatchNorm
        self._objections: list[Objection] = []  # for the next backward to raise on all workers
        self.trained_last: set[Pass] = set()  # the passes that the latest backward trained on
        self._since_load: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._resume_warning: str | None = None  # why a checkpoint now could not continue exactly

    # Loaders

    def begin_pass(self, new: Pass) -> None:
        self._loops.begin_pass(new)
        self._since_load.add(new)

    def ask_for_turn(self, running: Pass) -> None:
        for observer in self._observers:
            observer.on_next_turn(running)

    def before_load(self) -> None:
        """Forget the passes so far, since a resumed script repeats all that comes before its `load`."""
        self._since_load.clear()

    def add_batch(self, origin: Pass, info: BatchInfo, data: object) -> None:
        self._results.leave_batch(is_followed=True)
        self._norm_shape = None
        self._batches.add(origin, info, data)
        for observer in self._observers:
            observer.on_batch(info, data)

    def end_pass(self, ended: Pass) -> None:
        if ended in self.trained_last and not ended.exhausted:
            ended.ended_with = next((other for other in self.trained_last if other.exhausted), None)
        self._results.leave_batch(is_followed=False)
        self._loops.end_pass(ended)
        self._batches.end_pass(ended)

    def end_all(self) -> None:
        self._loops.end_all()
        self._batches.clear()

    # Models and their layers

    def call(self, watched: WatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.watch.call(watched, args, kwargs, functools.partial(self._begin_forward, (args, kwargs)))

    def _begin_forward(self, inputs: object, origin: Origin) -> None:
        self._draws.begin_forward()
        for observer in self._observers if self._backward is None else ():
            observer.on_forward(inputs)
        self._loops.record_use()
        if self._backward is None:
            if self.watch.is_enabled:
                self.same_batches.note_forward(inputs, origin)
            self._batches.record_use(origin)
            self._latest_forward = origin if torch.is_grad_enabled() else self._latest_forward

    def is_filler(self, x: torch.Tensor) -> bool:
        scene = self.watch.scene
        mark = scene.marks.get(x)
        origin = mark.origin if isinstance(mark, Rows) and mark.origin.batches else self.watch.running_origin
        if self._backward is not None and not origin.is_known:  # it is being recomputed
            origin = self._backward.origin
        if origin.has_filler and origin.has_real:
            self.object_to_next_backward(_UNKNOWN_FILLER)
        elif self._norm_shape is None and x.ndim > 2 and origin.has_real and not scene.may_mix(origin):
            self._norm_shape = (
                tuple(x.shape[2:]) if torch.is_grad_enabled() or self._backward is None else None
            )
        return origin.is_filler

    def is_filler_batch(self, batch: object) -> bool:
        return self._batches.of(map(self.watch.scene.marks.get, tensors_in(batch))).origin.is_filler

    def has_share(self) -> bool:
        return self.watch.is_on_a_batch

    def run_layer(self, x: torch.Tensor, normalize: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self.watch.run_layer(x, normalize)

    def backward_factor(self) -> Scalar:
        """Return the running backward's factor. In a bare one, a layer may ask before there is a plan."""
        if self.running_factor is not None:
            return self.running_factor
        return weights.weigh(None, self.attribute_unseen().origin, None).weight

    # Backward passes and updates

    def attribute_unseen(self) -> Attribution:
        """Find the batch of a backward pass whose loss is out of reach."""
        return Attribution(self._latest_forward if self._latest_forward.batches else self.watch.scene.current)

    def object_to_next_backward(self, objection: Objection) -> None:
        self._objections = [objection]

    def begin_backward(
        self, loss: torch.Tensor | None, attribution: Attribution, weighing: Weighing, place: int
    ) -> list[Hashable]:
        """Take note of a backward pass at this place in its window, and return the claims against it."""
        objections: list[Hashable] = [
            *self._objections,
            *map(Objection, filter(None, [self._results.take_complaint()])),
        ]
        if self._norm_shape is not None:
            objections.append(claims.Alike(_PADDED_BATCH_NORM, self._norm_shape, place))
        self._objections = []
        for observer in self._observers:
            observer.on_backward(loss, attribution.info, weighing)
        self._draws.begin_backward()
        self._progress.backwards += 1
        if self._batches.has_yielded:
            self._check_all_workers_train()
            if self._loops.is_late_micro_batch(attribution):
                objections.append(_LATE_MICRO_BATCH)
            self._mark_training(attribution)
            if any(own.start.is_look for own in self.trained_last):
                objections.append(_TRAINED_ON_A_LOOK)
            if self._loaders.doubtful and self.trained_last:
                objections += self._settle_doubt()
            self._batches.record_use(attribution.origin)
            self._loops.record_use()
        self._backward = attribution
        return objections

    def end_backward(self) -> None:
        if self._backward is not None and (sharer := self.watch.scene.sharer).is_used:
            sharer.after_backward((own.origin, own.info.turn) for own in self._backward.origin.batches)
        self._backward = self.running_factor = self._norm_shape = None

    def train_without_backward(self) -> None:
        """Count a step on gradients that the loop has made by hand as training on its current batches."""
        self._progress.backwards += 1
        self._mark_training(self.attribute_unseen())

    def after_update(self) -> None:
        self.watch.scene.sharer.after_step()
        if self._batches.has_yielded:
            self._batches.record_update()
            self._loops.just_finished = False

    def warn_before_saving(self) -> None:
        if self._resume_warning is not None:
            warn(self._resume_warning)

    def _settle_doubt(self) -> list[Objection]:
        """Check that the first loader to train after a load is the one that got the saved place."""
        if all(own.source.number in self._loaders.doubtful for own in self.trained_last):
            return [_TRAINED_ON_A_STRANGER]
        self._loaders.doubtful = set()
        return []

    def _mark_training(self, attribution: Attribution) -> None:
        """Move the place of all running passes on, as `zip` needs, whichever of them this loss came from."""
        self._resume_warning = None
        outstanding = self._batches.outstanding.batches()
        if len(outstanding) == 1 and outstanding == attribution.candidates and self._goes_on(outstanding[0]):
            return
        known_sources = {yielded.origin.source for yielded in attribution.known}
        partners = {yielded.origin: yielded for yielded in attribution.candidates}
        for yielded in outstanding:
            own = yielded.origin
            # The loop may have read ahead into a loader's next pass, which has not been trained on then.
            if own.active and (own in partners or own.source not in known_sources):
                partners[own] = yielded
        newcomers = [own for own in partners if not own.trained]
        for own, newest in partners.items():
            own.mark_trained(self._reached(newest, attribution, outstanding).info)
        self._loaders.after_backward(newcomers)
        self.trained_last = set(partners)

    def _goes_on(self, only: YieldedBatch) -> bool:
        """Move the place on if this is the usual loop, in which one pass trains on its newest batch."""
        own = only.origin
        if not (own.active and own.trained and self.trained_last == {own}):
            return False
        own.mark_trained(only.info)
        self._loaders.after_backward(())
        return True

    def _reached(
        self, newest: YieldedBatch, attribution: Attribution, outstanding: list[YieldedBatch]
    ) -> YieldedBatch:
        """Return the batch after which a resumed run would go on with `newest`'s pass."""
        own, reached = newest.origin, newest
        known = [yielded for yielded in attribution.known if yielded.origin is own]
        reads_ahead = sum(yielded.origin is own for yielded in outstanding) > 1
        trained_turn = 0 if own.trained_on is None else own.trained_on.turn
        if known:
            used = max(known, key=lambda yielded: yielded.info.turn)
            if not own.active or used.info.turn >= trained_turn or reads_ahead:
                reached = used
        elif reads_ahead and not own.source.is_given:
            self._resume_warning = _UNKNOWN_PLACE
        is_reused = reached.info.turn <= trained_turn and own.trained_at < self._progress.updates
        if is_reused and not own.active and reached not in outstanding and self._depends_on_checkpoint(own):
            self._resume_warning = _STORED_BATCHES
        return reached

    def _depends_on_checkpoint(self, own: Pass) -> bool:
        """Say whether a resumed script would get other batches from this pass."""
        is_fixed = own.num_turns == 1 and not (own.source.generators or own.source.order_is_random())
        return own in self._since_load and not (is_fixed or own.source.is_given)

    def _check_all_workers_train(self) -> None:
        loop, workers = self._loops.current, self._workers
        if loop is None or loop.info is None or loop.info.smallest_share:
            return
        if loop.source.plan.tail == "ragged" and workers.size > 1 and not workers.inside_join:
            raise AbreastError(
                'with tail="ragged" a worker has no batch in this turn; train inside run.join()'
            )
