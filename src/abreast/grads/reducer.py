"""The reducer: from each worker's backward passes to the weighted mean in every `.grad`.

Units. The mean's divisor is the total weight, which is known only after communicating. Gradients
are divided by the previous total as they are packed, and corrected afterwards if that was wrong.
Compression and float16 parameters need the true size at once, and ask for the total first.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from abreast import _torch
from abreast.comm.team import Team
from abreast.compression import Compressor, residuals_due
from abreast.errors import AbreastError
from abreast.grads import header, hooks
from abreast.grads.bucket import Bucket
from abreast.grads.buckets import Buckets
from abreast.grads.closing import Closer
from abreast.grads.header import Agreement
from abreast.grads.window import BackwardPass, Intent, Window

_WEIGH = "backward (weights)"
_LARGE = 1 << 18  # elements: on the CPU such a gradient is packed at once, while still in the cache


class Reducer:
    """With `weighted=False` it has DDP's semantics: whatever is in `.grad` is averaged."""

    def __init__(
        self,
        team: Team,
        bare_intent: Callable[[], Intent],
        on_reduced: Callable[[Agreement], None],
        *,
        weighted: bool,
        compressor: Compressor | None = None,
        cap_mb: float | None = None,
    ) -> None:
        self.parameters: list[torch.Tensor] = []
        self.names: list[str] = []
        self.index_of: dict[int, int] = {}  # by id
        self.buckets = Buckets(team, compressor, cap_mb, padded=weighted)
        self.guess = float(team.size)
        self.dry_weight = 0.0
        self._team = team
        self._bare_intent = bare_intent
        self._on_reduced = on_reduced
        self._weighted = weighted
        self._closer = Closer(team, self.buckets, self.parameters, self.names)
        self._handles: list[Any] | None = []
        self._windows: dict[int, Window] = {}
        self._shown: dict[int, torch.Tensor] = {}  # partial sums of lane 0, on view in `.grad`
        self._unreduced = False
        self._pass: BackwardPass | None = None
        self._half = False
        self._large = _LARGE if team.device.type == "cpu" else float("inf")

    @property
    def window_open(self) -> bool:
        return bool(self._windows)

    @property
    def intent(self) -> Intent | None:
        """That of the backward pass which is running, once it is known."""
        return None if self._pass is None else self._pass.intent

    def add(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Take parameters over from any earlier reducer. Frozen ones, such as a teacher's, are shared."""
        self.check_usable()
        assert self._handles is not None
        new = [(name, parameter) for name, parameter in named if id(parameter) not in self.index_of]
        for _, parameter in new:
            for earlier in hooks.listeners(parameter) if parameter.requires_grad else ():
                earlier.release()
        for name, parameter in new:
            if parameter.is_floating_point() or parameter.is_complex():
                index = self.index_of[id(parameter)] = len(self.parameters)
                if not hooks.listeners(parameter):
                    self._handles += hooks.attach(self, index, parameter)
                self.parameters.append(parameter)
                self.names.append(name)
                self._half |= parameter.dtype == torch.float16

    def check_usable(self) -> None:
        self._team.watchdog.check()
        if self._handles is None:
            raise AbreastError(
                "a newer Run or DataParallel has taken this model over; use that one, and give models "
                "that share parameters to the same one"
            )

    def release(self) -> None:
        """Let go of the parameters, for good."""
        for handle in self._handles or ():
            handle.remove()
        self._handles = None

    def backward(self, intent: Intent, run: Callable[[], None] | None = None) -> None:
        """Reduce around an explicit backward pass, or with none."""
        self.check_usable()
        current = self._enter()
        try:
            self._start(current, intent)
            if run is not None:
                run()
        except BaseException:
            self._abort(current)
            raise
        self._finish(current)

    def flush(self, turn: int) -> None:
        """Close the windows that a skipped last backward left open."""
        for lane in sorted(self._windows):
            self.backward(Intent(0, 0, lane=lane, turn=turn))

    def abandon(self) -> None:
        """Forget the open windows."""
        for index, tensor in self._shown.items():
            if self.parameters[index].grad is tensor:
                self.parameters[index].grad = None
        self._windows, self._shown = {}, {}

    def settled_gradients(self) -> list[torch.Tensor | None]:
        """The gradients that are the same on all workers; None in place of local partial sums."""
        return [None if self._is_partial(index) else p.grad for index, p in enumerate(self.parameters)]

    def set_settled_gradients(self, gradients: list[torch.Tensor | None]) -> None:
        for index, gradient in enumerate(gradients):
            if not self._is_partial(index):
                self.parameters[index].grad = gradient

    def state_dict(self) -> dict[str, Any]:
        """The buckets and the guess affect rounding, and so belong to a bit-exact resume."""
        return {"guess": self.guess, "buckets": [bucket.gradients.names for bucket in self.buckets.all]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.guess = state["guess"]
        index_of = {name: index for index, name in enumerate(self.names)}
        for names in state["buckets"] if self.buckets.needed and not self.buckets.all else ():
            members = [index_of[name] for name in names if name in index_of]
            if len({self.parameters[index].dtype for index in members}) == 1:
                self.buckets.add_group(members, self.parameters, self.names)

    def serve(self, call: str) -> None:
        """On a dry worker: take part in the others' reduction, with whatever was left unreduced."""
        closing = call == self._team.named(header.CALL)
        if (closing or call == self._team.named(_WEIGH)) and self._pass is None:
            self.set_settled_gradients([None] * len(self.parameters))
            weight = 1.0 if self._unreduced else self.dry_weight
            self._start(self._enter(), Intent(weight, float(self._unreduced), turn=None))
        if closing and self._pass is not None:
            self._finish(self._pass)

    def incoming(self, index: int, gradient: torch.Tensor | None) -> None:
        current = self._pass or self._enter_bare()
        if index in current.seen and self.parameters[index].grad is self.buckets.views.get(index):
            self.parameters[index].grad = None  # autograd must not add to a packed gradient

    def accumulated(self, index: int, parameter: torch.Tensor) -> None:
        current, gradient = self._pass, parameter.grad
        if current is None or gradient is None:
            return
        if current.intent is None:
            if torch.is_grad_enabled():
                raise AbreastError(
                    "backward(create_graph=True) cannot be reduced over workers; "
                    "take inner gradients with torch.autograd.grad, and call run.backward on the final loss"
                )
            self._start(current, self._bare_intent())
        bucket = self.buckets.of.get(index)
        if bucket is None or not current.packing or bucket.launched or gradient.is_sparse:
            current.outside.add(index)
            return
        if gradient.numel() < self._large:
            bucket.fresh.append(index)
        else:
            self._pack(current, bucket, (index,))
        if index not in current.seen:
            current.seen.add(index)
            bucket.missing -= 1
        if bucket.missing <= 0:
            self._pack_fresh(current, bucket)
            current.ready.append(bucket.number)
            # A hook may block, and dry workers call theirs only after the header.
            if current.intent and current.intent.closing and not (self.buckets.hooked and self._team.joining):
                self.buckets.launch_ready(current.window, current.carry, current.rider)

    def _is_partial(self, index: int) -> bool:
        return self._unreduced or (index in self._shown and self.parameters[index].grad is self._shown[index])

    def _enter(self) -> BackwardPass:
        """Clear `.grad`, so that autograd leaves just this pass's gradients there."""
        self._pass = current = BackwardPass()
        self.buckets.reset()
        if self._shown:
            zeroed = [index for index in self._shown if not self._is_partial(index)]
            for index in zeroed:
                del self._shown[index]
                self._windows[0].filled.discard(index)
                self._windows[0].loose.pop(index, None)
            if not self._shown:
                del self._windows[0]
        for index, parameter in enumerate(self.parameters):
            if self._weighted and (gradient := parameter.grad) is not None:
                parameter.grad = None
                if index not in self._shown:
                    current.carry[index] = gradient
            if not parameter.requires_grad and parameter.grad is None and index in self.buckets.of:
                self.buckets.of[index].missing -= 1
        return current

    def _enter_bare(self) -> BackwardPass:
        current = self._enter()

        def finish() -> None:
            if current.intent is None:
                self._abort(current)
            else:
                self._finish(current)

        # If backward raises, autograd drops the callback uncalled.
        weakref.finalize(finish, self._abort, current)
        _torch.after_backward(finish)
        return current

    def _abort(self, current: BackwardPass) -> None:
        if self._pass is current:
            self._pass = None
            if current.intent is not None:
                self._windows, self._shown = {}, {}
            if self.buckets.in_flight:
                self._team.watchdog.fail(
                    AbreastError(
                        "an earlier backward raised after it had begun to communicate; restart the job"
                    )
                )
            if self._weighted:
                for index, parameter in enumerate(self.parameters):
                    parameter.grad = current.carry.get(index, self._shown.get(index))

    def _start(self, current: BackwardPass, intent: Intent) -> None:
        current.intent = intent
        if not (self._weighted or intent.closing):
            return
        window = current.window = self._windows.pop(intent.lane, current.window)
        window.weight += intent.weight
        window.change_unit(self._unit(window, intent.closing), self.buckets.views)
        current.scale = intent.factor / window.unit
        # Lanes close in order, so the buckets are free for a later lane only when it closes.
        current.packing = bool(current.scale) and (intent.closing or intent.lane == 0)
        if intent.closing and self.buckets.compressor:
            current.residuals = residuals_due(self.buckets.compressor)
        elif intent.closing:
            current.rider = self._closer.rider

    def _unit(self, window: Window, closing: bool) -> float:
        if self.buckets.hooked:
            return 1.0
        if closing and self._weighted and (self._half or self.buckets.compressor or self._team.size == 1):
            return sum(self._team.summon(_WEIGH, window.weight).values()) or 1.0
        return (window.weight or 1.0) if self._half and self._weighted else self.guess

    def _pack(self, current: BackwardPass, bucket: Bucket, indices: Iterable[int]) -> None:
        bucket.claim(current.carry)
        gradients: dict[int, Any] = {index: self.parameters[index].grad for index in indices}
        bucket.pack(gradients, current.scale, current.window.filled, current.residuals)
        for index in gradients:
            self.parameters[index].grad = bucket.views[index]

    def _pack_fresh(self, current: BackwardPass, bucket: Bucket) -> None:
        if bucket.fresh:
            self._pack(current, bucket, bucket.fresh)
            bucket.fresh = []

    def _finish(self, current: BackwardPass) -> None:
        intent = current.intent
        assert intent is not None
        self._pass = None
        self._unreduced = not (self._weighted or intent.closing)
        if self._unreduced:
            return
        with torch.set_grad_enabled(False):
            self._collect(current)
            agreed = self._closer.close(current, intent) if intent.closing else None
        if agreed is None:
            self._windows[intent.lane] = window = current.window
            if intent.lane == 0:
                partial = window.loose | {index: self.buckets.views[index] for index in window.filled}
                self._shown = {index: t for index, t in partial.items() if index not in current.carry}
        elif intent.lane == 0:
            self._shown = {}
        for index, gradient in (self._shown | current.carry).items():
            self.parameters[index].grad = gradient
        if agreed is not None:
            if self._weighted and agreed.total:
                self.guess = agreed.total
            self._on_reduced(agreed)

    def _collect(self, current: BackwardPass) -> None:
        """Move what is still in `.grad` into the window."""
        for bucket in self.buckets.all:
            self._pack_fresh(current, bucket)
        if not self._weighted and len(current.seen) < len(self.parameters):
            unseen = (
                i for i, p in enumerate(self.parameters) if p.grad is not None and i not in current.seen
            )
            current.outside.update(unseen)
        for index in current.outside:
            gradient, self.parameters[index].grad = self.parameters[index].grad, None
            if gradient is not None and current.scale:
                own = gradient.clone() if gradient is self.buckets.views.get(index) else gradient
                current.window.add_loose(index, own, current.scale)
            elif gradient is not None and not gradient.is_sparse:
                current.window.dropped.add(index)
