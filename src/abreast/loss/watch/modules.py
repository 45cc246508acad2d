"""Leaving modules unwatched once they have proved to work sample by sample.

Watching costs several times a small layer's own time. So a module is *on trial* in its first call of a kind,
and is trusted if no sum or mixture of samples outlives that call, and nothing suggests that the next will
differ. A trusted one runs with the watch off, and its outputs get the marks that they had in the trial.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from abreast._torch import modes
from abreast._util.nested import tensors_inside
from abreast.layers.call_watcher import WatchedCall, is_watched
from abreast.loss.batches import NO_BATCH, Origin
from abreast.loss.watch import sites
from abreast.loss.watch.marks import Common, Mark, Rows, follows_share
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.switches import Switches, has_hooks_of_the_script, state_of

_RETRIAL = 1000  # calls after which a module is watched once more, since it may have changed its ways
_SEARCH = 16  # watched calls of torch, from one search for a module around them to the next


class _Output(NamedTuple):
    """How one of a trusted module's outputs is marked."""

    ndim: int
    axis: int | None
    is_merged: bool  # whether a sample's entries lie side by side along the axis
    is_selected: bool


class _Verdict:
    def __init__(self, outputs: list[_Output | Common | None] | None) -> None:
        self.outputs = outputs  # None unless it is trusted
        self.calls = 0


class Modules:
    """Tries and trusts modules: the prepared ones, and any other that is found at work on a share."""

    def __init__(self, scene: Scene, mode: TorchFunctionMode) -> None:
        self.origins: list[Origin] = []  # of the inputs of the modules that are running
        self._scene = scene
        self._mode = mode
        self._verdicts: weakref.WeakKeyDictionary[WatchedCall, dict[Hashable, _Verdict]] = (
            weakref.WeakKeyDictionary()
        )
        self._switches: weakref.WeakKeyDictionary[WatchedCall, Switches] = weakref.WeakKeyDictionary()
        self._added: weakref.WeakSet[WatchedCall] = weakref.WeakSet()
        self._num_calls = 0

    def call(self, watched: WatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a module's call, watched or not."""
        if not modes.switch_off(self._mode):
            return watched.run(args, kwargs)
        try:
            marks = [self._scene.marks.get(tensor) for tensor in tensors_inside((args, kwargs))]
            origin = functools.reduce(
                Origin.merged, (m.origin for m in marks if isinstance(m, Rows)), NO_BATCH
            )
            return self.run(watched, args, kwargs, marks, origin, may_watch=True)
        finally:
            modes.switch_on(self._mode)

    def run(
        self,
        watched: WatchedCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        marks: Sequence[Mark | None],
        origin: Origin,
        may_watch: bool,
    ) -> Any:
        """Run a call whose inputs have these marks. The mode must be off."""
        scene = self._scene
        rows = [mark for mark in marks if isinstance(mark, Rows)]
        kind = self._kind_of_call(watched, args, kwargs, marks, rows, origin)
        verdicts = self._verdicts.setdefault(watched, {})
        if kind is not None and origin.size == 1 and kind not in verdicts:
            kind = (kind, "of one sample")  # whose trial is less sure, and so holds for no larger share
        verdict = verdicts.get(kind)
        is_outermost = may_watch and not scene.depth and scene.sharer.is_used
        has_size = origin.size == scene.current.size
        has_own_draws = is_outermost and scene.sharer.begin_forward(origin.is_given, has_size)
        self.origins.append(origin)
        scene.depth += 1
        try:
            if not may_watch:
                return watched.run(args, kwargs)
            if kind is None or (verdict is not None and verdict.outputs is None):
                return self._watch(watched, args, kwargs)
            if verdict is None and _skips_padding(watched.module):
                verdict = verdicts[kind] = _Verdict([_Output(3, rows[0].axis, False, False)])
            if verdict is None:
                return self._try(watched, args, kwargs, rows[0], kind)
            output = watched.run(args, kwargs)
            verdict.calls += 1
            if not self._mark(output, verdict, rows[0]._replace(origin=origin)) or verdict.calls == _RETRIAL:
                del verdicts[kind]
            return output
        finally:
            scene.depth -= 1
            self.origins.pop()
            if has_own_draws:
                scene.sharer.end_forward()

    def search(self) -> None:
        """Now and then, find the outermost module that is at work unnoticed, and try it at its next call."""
        self._num_calls += 1
        if self._num_calls % _SEARCH or self._scene.made is not None:
            return
        for frame in reversed(sites.running_frames(modes.MODULE_CALL)):
            if not is_watched(module := frame.f_locals["self"]):
                self._add(module)
                return

    def release(self) -> None:
        for watched in list(self._added):
            watched.remove()

    def _add(self, module: torch.nn.Module) -> WatchedCall | None:
        """Hear of a module's calls, unless it is too small for that to pay."""
        has_contents = next(module.parameters(), None) is not None
        if not has_contents or is_watched(module) or isinstance(module, torch.jit.ScriptModule):
            return None
        self._added.add(watched := WatchedCall(module, self))
        return watched

    def _kind_of_call(
        self,
        watched: WatchedCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        marks: Sequence[Mark | None],
        rows: list[Rows],
        origin: Origin,
    ) -> Hashable:
        """Name the calls for which one trial holds, or return None if this one must always be watched."""
        if not rows or sum(map(follows_share, marks)) > len(rows) or (origin.has_filler and origin.has_real):
            return None
        first = rows[0]
        if any(not own.is_plain or (own.order, own.samples) != (first.order, first.samples) for own in rows):
            return None
        conditions = (watched.module.training, torch.is_grad_enabled(), self._scene.may_mix(origin))
        if (switches := self._switches.get(watched)) is None:
            switches = self._switches[watched] = Switches(watched.module)
        settings = switches.read((*args, *kwargs.values()))
        return *conditions, origin.is_one_of_several, *kwargs, settings, *(own.axis for own in rows[:8])

    def _watch(self, watched: WatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modes.switch_on(self._mode)
        try:
            return watched.run(args, kwargs)
        finally:
            modes.switch_off(self._mode)

    def _try(
        self, watched: WatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any], like: Rows, kind: Hashable
    ) -> Any:
        scene, counts = self._scene, self._scene.counts
        inner = [own for child in watched.module.children() for own in self._add_outermost(child)]
        outer, scene.made = scene.made, []
        noticed = (list(counts.reads), dict(counts.choices), counts.has_lists, counts.has_read_a_result)
        steering = (scene.steered_at, scene.has_left_torch)
        state = state_of(scene, watched.module)
        try:
            output = self._watch(watched, args, kwargs)
            lasting = [reference for reference in scene.made if _matters(reference())]
        finally:
            scene.made = outer
        if outer is not None:
            outer += lasting
        outputs = (
            None if lasting or has_hooks_of_the_script(watched.module) else _outputs_of(scene, output, like)
        )
        verdicts = self._verdicts[watched]
        if outputs is not None and state != state_of(scene, watched.module):
            outputs = None
            if (kind, "has changed") not in verdicts:  # it may only have filled a cache
                kind = (kind, "has changed")
        verdicts[kind] = _Verdict(outputs)
        if outputs is not None:  # later calls will not show any of this
            counts.reads, counts.choices, counts.has_lists, counts.has_read_a_result = noticed
            scene.steered_at, scene.has_left_torch = steering
            for own in inner:
                own.remove()
        return output

    def _add_outermost(self, module: torch.nn.Module) -> list[WatchedCall]:
        """Hear of the calls of a module, or of those inside it if it is a mere container."""
        if isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict)):
            return [own for child in module.children() for own in self._add_outermost(child)]
        return [watched] if (watched := self._add(module)) is not None else []

    def _mark(self, output: object, verdict: _Verdict, like: Rows) -> bool:
        """Mark a trusted module's outputs, and return whether they were as in its trial."""
        marks, tensors, expected = self._scene.marks, tensors_inside(output), verdict.outputs or []
        is_alike = len(tensors) == len(expected)
        for number, tensor in enumerate(tensors):
            known = expected[number] if number < len(expected) else None
            if isinstance(known, _Output) and known.ndim == tensor.ndim:
                extent = 0 if known.axis is None else tensor.shape[known.axis]
                inner = max(extent // (like.origin.size or 1), 1) if known.is_merged else 1
                is_selected = like.is_selected or known.is_selected
                marks.set(
                    tensor,
                    Rows(
                        like.origin,
                        known.axis,
                        inner,
                        True,
                        is_selected,
                        like.is_partial,
                        False,
                        like.order,
                        like.samples,
                    ),
                )
            elif isinstance(known, Common):
                marks.set(tensor, known)
            elif known is not None or not is_alike:
                is_alike = False
                if tensor.ndim and marks.get(tensor) is None:
                    marks.set(tensor, Rows(like.origin, None, is_learned=True))
        return is_alike


def _skips_padding(module: torch.nn.Module) -> bool:
    """Say whether a call has a fast path, with zeros for padding, which torch leaves if it is watched."""
    return isinstance(module, torch.nn.TransformerEncoder) and not (
        module.training or torch.is_grad_enabled()
    )


def _matters(mark: Any) -> bool:
    """Say whether a term or a mixture that has outlived a trial could reach a loss or a buffer."""
    return (
        mark is not None
        and bool(mark.origin.batches or mark.is_learned)
        and not getattr(mark, "is_flag", False)
    )


def _outputs_of(scene: Scene, output: object, like: Rows) -> list[_Output | Common | None] | None:
    """Describe the marks of a trial's outputs, or return None if they cannot be given again unseen."""
    outputs: list[_Output | Common | None] = []
    for tensor in tensors_inside(output):
        mark = scene.marks.get(tensor)
        if isinstance(mark, Rows):
            if not mark.is_plain or (mark.order, mark.samples, mark.is_partial) != (
                like.order,
                like.samples,
                like.is_partial,
            ):
                return None
            outputs.append(
                _Output(tensor.ndim, mark.axis, mark.inner > 1, mark.is_selected and not like.is_selected)
            )
        elif follows_share(mark) or (mark is None and modes.base_of(tensor).grad_fn is not None):
            return None
        else:
            outputs.append(Common.SEEN if mark is Common.SEEN else None)
    return outputs
