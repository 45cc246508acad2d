"""`GradientSync`, the base of all strategies, and what it exchanges with the owner of an update."""

import abc
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast._util.parameters import ParameterTable
from abreast._util.scalars import Scalar, Unread, is_known_to_be
from abreast.comm import Call, WorkerGroup
from abreast.compression import Compressor
from abreast.errors import AbreastError
from abreast.parallel import gradient_hooks
from abreast.parallel.window import GradientsByIndex, OpenWindows, Window


class ChunkId(NamedTuple):
    """Names one chunk of a run, in a way that is the same for any number of workers."""

    loop: int  # counts the run's loops over chunks
    chunk: int


class BackwardPlan(NamedTuple):
    """The owner's decision on how one backward pass counts. A strategy carries it out."""

    weight: Scalar  # what it adds to its window's total weight
    factor: Scalar  # its gradients times this are weight · ∇loss; with 0 they are dropped
    communicates: bool = True  # whether its window is reduced when it ends
    window: int = 0  # the k-th backward on one micro-batch pools with the k-th on the others
    turn: int | None = 0  # of the loop, which all workers must be in; None on one that has joined
    steps: int = 0  # of optimizers so far, on which they must agree too
    summed: bool = False  # whether its window gives Σ weight · ∇loss, undivided
    claims: frozenset[Hashable] = frozenset()  # the owner's; they are pooled for `check_claims`
    drops: torch.Tensor | None = None  # on the device: whether its gradients are dropped after all
    chunk: ChunkId | None = None  # None outside chunks
    divisor: Scalar | None = None  # of its window, in place of the total weight; all workers have the same
    loss: tuple[float, float] = (0.0, 0.0)  # a weighted loss and its weight, which the reduction adds up


class Objection(NamedTuple):
    """A claim that makes the reduction of its window an error, on all workers."""

    message: str


HALF_ADDED = Objection(
    "a backward pass raised when a part of its gradients had been added to those of earlier micro-batches; "
    "after catching such an error, call zero_grad and start the update again on all workers"
)
RAISED_TOO_LATE = "an earlier backward raised after it had begun to communicate; restart the job"


class Reduction(NamedTuple):
    """What all workers know once a window has been reduced. Parameters are named by index."""

    source: int | torch.Tensor  # the first worker that had real data; perhaps only the device knows
    dense: frozenset[int]  # the parameters that got a gradient
    sparse: frozenset[int]
    loss: tuple[float, float] = (0.0, 0.0)  # the totals of the plans'


class BackwardOwner(Protocol):
    """The object that decides about backward passes. It is given to a strategy at construction."""

    def plan_bare_backward(self) -> BackwardPlan:
        """Plan a `loss.backward()` that the user has called, and whose first gradient has just arrived."""

    def check_claims(self, claims: frozenset[Hashable]) -> None:
        """Raise if the claims of all workers' passes in a window conflict. `.grad` then stays as it was."""

    def end_backward(self, reduction: Reduction | None, raised: bool) -> None:
        """Hear that a planned pass is over. It has no reduction if it did not communicate, or raised."""


@dataclass(slots=True, eq=False)
class RunningBackward:
    """One backward pass, from its first hook to its end."""

    set_aside: GradientsByIndex  # the reduced gradients that were in `.grad` before it
    zeroed: GradientsByIndex  # what open windows showed in `.grad`, and the loop has since zeroed in place
    plan: BackwardPlan | None = None  # None until a gradient is accumulated: it may be `autograd.grad`


class GradientSync(abc.ABC):
    """Turns backward passes into mean gradients in `.grad`. It never decides when to communicate.

    This class follows the passes and keeps the windows. A strategy subclasses it, and implements `_collect`
    and `_reduce`. A pass goes through `_open`, `_start` and the hooks, and then `_finish` or `_abort`.
    """

    compressor: Compressor | None = None
    unread_weights: Unread | None = None  # set if a plan's weight and factor may be tensors on the device

    def __init__(self, owner: BackwardOwner, group: WorkerGroup, parameters: ParameterTable) -> None:
        self.parameters = parameters
        # Is shown each gradient of a window once, just before it is summed with the other workers'.
        self.before_sum: Callable[[Iterable[torch.Tensor]], None] = lambda gradients: None
        self._owner = owner
        self._group = group
        self._watch = group.watch
        self._tensors = parameters.tensors
        self._windows = OpenWindows(self._tensors)
        self._hooks: list[RemovableHandle] = []
        self._released = False
        self._running: RunningBackward | None = None

    # What the owner calls

    def track(self, indices: Iterable[int]) -> None:
        """Start to synchronise these entries of `parameters`."""
        self.check_usable()
        self._take_over({index: self._tensors[index] for index in indices})

    def backward(self, plan: BackwardPlan, run_autograd: Callable[[], None] | None = None) -> None:
        """Carry out a plan around a backward pass. Without `run_autograd`, this worker adds no gradients."""
        self.check_usable()
        backward = self._open()
        try:
            self._start(backward, plan)
            if run_autograd is not None:
                run_autograd()
        except BaseException:
            self._abort(backward)
            raise
        self._finish(backward)

    def listens_to(self, leaf: torch.Tensor) -> bool:
        """Whether this strategy takes the gradients of a leaf of the graph."""
        return self in gradient_hooks.listeners(leaf)

    @property
    def open_windows(self) -> Collection[int]:
        """The numbers of the windows that hold gradients which have not been reduced."""
        return self._windows.numbers

    def discard_windows(self) -> None:
        """Forget unreduced gradients. A running pass keeps its window, since a finalizer may call this."""
        plan = None if self._running is None else self._running.plan
        self._windows.discard(keep=None if plan is None else plan.window)

    def shadow(self, call: Call, values: Mapping[int, object]) -> None:
        """On a joined worker, take part in the others' reduction, with whatever is left unreduced."""
        raise AbreastError('join() does not go with bitwise=True or sharded parameters; use tail="exact"')

    def reduced_gradients(self) -> list[torch.Tensor | None]:
        """List each parameter's `.grad`, with None in place of what is still this worker's alone."""
        return [None if self._windows.is_unreduced(i) else p.grad for i, p in enumerate(self._tensors)]

    def set_reduced_gradients(self, gradients: list[torch.Tensor | None]) -> None:
        """Take another worker's `reduced_gradients`, and keep what is this worker's alone."""
        for index, gradient in enumerate(gradients):
            if not self._windows.is_unreduced(index):
                self._tensors[index].grad = gradient

    def state_dict(self) -> dict[str, Any]:
        """Return what affects rounding in buckets. The default is what a run with buckets begins with."""
        return {"expected_total": float(self._group.size), "buckets": []}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` gave. A strategy without buckets needs none of it."""

    def before_step(self, optimizer: int) -> None:  # noqa: B027
        """Get ready for the optimizer of this number to change the weights."""

    def holds_everywhere(self, fact: bool) -> bool:
        """Whether a fact about the reduced gradients is true on all workers. Only shards can differ."""
        return fact

    @property
    def compression_ratio(self) -> float:
        """The bytes that plain all-reduces would have sent so far, over those that were sent."""
        return 1.0

    def check_usable(self) -> None:
        """Raise if the workers are out of step, or if the parameters have been released."""
        self._watch.check()
        if self._released:
            raise AbreastError(
                "a newer Run or DataParallel has taken this model over; use that one, and give models "
                "that share parameters to the same one"
            )

    def release(self) -> None:
        """Let go of the parameters, for good. It must not block."""
        self._released = True
        while self._hooks:
            self._hooks.pop().remove()

    # What autograd calls, for each gradient

    def before_accumulate(self, index: int, gradient: torch.Tensor | None) -> None:
        if self._running is None:
            self._open_bare()

    def after_accumulate(self, index: int, parameter: torch.Tensor) -> None:
        backward = self._running
        if backward is not None and backward.plan is None and parameter.grad is not None:
            self._start_bare(backward)

    # What a strategy implements, or may extend

    @abc.abstractmethod
    def _collect(self, window: Window, plan: BackwardPlan) -> None:
        """At the end of a pass, move its remaining gradients out of `.grad` and into the window."""

    @abc.abstractmethod
    def _reduce(self, window: Window, plan: BackwardPlan, set_aside: GradientsByIndex) -> Reduction:
        """Put the window's means over all workers in `.grad`, each added to what it pops from `set_aside`.

        It must call the owner's `check_claims` before it pops anything.
        """

    def _open(self) -> RunningBackward:
        """Begin a pass, before any gradient is accumulated."""
        self._running = RunningBackward(*self._windows.clear_grads())
        return self._running

    def _start(self, backward: RunningBackward, plan: BackwardPlan) -> None:
        """Give the running pass its plan."""
        backward.plan = plan

    def _abandon(self, plan: BackwardPlan) -> None:  # noqa: B027
        """Clean up after a planned pass that raised. Its weight and claims never reach its window."""

    def _close(self, backward: RunningBackward, raised: bool) -> None:
        """Leave `.grad` as the loop should see it after a pass, however that has ended."""
        self._windows.restore_grads(backward.set_aside, raised)
        if self._windows.by_number:
            self._windows.show(self._partial_sums(backward.set_aside))

    def _partial_sums(self, set_aside: GradientsByIndex) -> GradientsByIndex:
        """Choose what `.grad` shows of the open windows. See Note [Partial sums in .grad]."""
        return self._windows.make_placeholders()

    # The course of a pass

    def _take_over(self, new: Mapping[int, torch.Tensor]) -> None:
        """Hook parameters, and release any earlier strategy that trains them. Frozen ones may be shared."""
        for parameter in new.values():
            if parameter.requires_grad:
                for earlier in gradient_hooks.listeners(parameter):
                    earlier.release()
        for index, parameter in new.items():
            if not gradient_hooks.listeners(parameter):
                self._hooks += gradient_hooks.attach(self, index, parameter)

    def _open_bare(self) -> RunningBackward:
        """Begin a pass that the user has started, with `loss.backward()` or `torch.autograd.grad`."""
        backward = self._open()

        def end() -> None:
            if backward.plan is None:
                self._abort(backward)
            else:
                self._finish(backward)

        weakref.finalize(end, self._abort, backward)  # if the pass raises, autograd drops `end` uncalled
        _torch.after_backward(end)
        return backward

    def _start_bare(self, backward: RunningBackward) -> None:
        if torch.is_grad_enabled():
            raise AbreastError(
                "backward(create_graph=True) cannot be reduced over workers; "
                "take inner gradients with torch.autograd.grad, and call run.backward on the final loss"
            )
        self._start(backward, self._owner.plan_bare_backward())

    def _finish(self, backward: RunningBackward) -> None:
        """Add a pass to its window, and reduce the window if the plan says so."""
        plan, reduction, raised = backward.plan, None, True
        assert plan is not None
        self._running = None
        window = self._windows.open(plan.window)
        window.weights.append(plan.weight)
        window.weight = window.weight + plan.weight
        window.summed |= plan.summed and not is_known_to_be(plan.weight, 0)
        window.claims |= plan.claims
        try:
            with torch.set_grad_enabled(False):
                self._collect(window, plan)
                if plan.communicates:
                    reduction = self._reduce(window, plan, backward.set_aside)
            raised = False
        finally:
            if plan.communicates:
                self._windows.close(plan.window)
            self._close(backward, raised)
            self._owner.end_backward(reduction, raised)

    def _abort(self, backward: RunningBackward) -> None:
        """End a pass that has raised or has accumulated nothing, unless it is over already."""
        if self._running is not backward:
            return
        self._running = None
        if backward.plan is not None:
            self._abandon(backward.plan)
        self._close(backward, raised=True)
        if backward.plan is not None:
            self._owner.end_backward(None, raised=True)
