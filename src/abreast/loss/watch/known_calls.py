"""Remembering the calls of torch that take rows to rows, so that their operators need no second look."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from abreast.loss.watch.marks import Common, Mark, Rows
from abreast.loss.watch.scene import Scene

_MAX_KINDS = 4096
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})


class KnownCalls:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._results: dict[Hashable, Rows] = {}

    def of(
        self,
        function: Any,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        marks: Sequence[Mark | None],
    ) -> Hashable:
        """Name the calls whose results are marked as this one's, or return None if values may matter."""
        if (
            name.endswith("_")
            or name.startswith(("index", "gather", "take"))
            or "out" in kwargs
            or kwargs.get("inplace")
        ):
            return None
        scene, origin, kind = self._scene, None, list[Hashable]([function, torch.is_grad_enabled(), *kwargs])
        for mark in marks:
            if isinstance(mark, Rows):
                origin = origin or mark.origin
                if (
                    mark.origin is not origin
                    or mark.scale
                    or mark.samples is not None
                    or mark.order is not None
                ):
                    return None
                kind.append(mark[1:7])
            elif mark is None or isinstance(mark, Common):
                kind.append(mark)
            else:
                return None
        may_be_count = "mul" in name or "div" in name or "add" in name or "sub" in name
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, torch.Tensor):
                kind += (arg.shape, arg.dtype, arg.requires_grad)
            elif type(arg) in _PLAIN and not (
                may_be_count and (scene.counts.reads or scene.counts.has_lists or scene.has_left_torch)
            ):
                kind.append(arg)
            else:
                return None
        return origin and (
            *kind,
            origin.size,
            origin.is_known,
            origin.is_joined,
            len(origin.batches),
            scene.may_mix(origin),
        )

    def recall(self, kind: Hashable, marks: Sequence[Mark | None]) -> Rows | None:
        if (known := self._results.get(kind)) is None:
            return None
        return Rows(next(mark.origin for mark in marks if isinstance(mark, Rows)), *known[1:7])

    def learn(self, kind: Hashable, result: object) -> None:
        rows = self._scene.marks.get(result) if isinstance(result, torch.Tensor) else None
        if isinstance(rows, Rows) and not rows.origin.stretches and rows == Rows(*rows[:7]):
            if len(self._results) >= _MAX_KINDS:
                self._results.clear()
            self._results[kind] = Rows(None, *rows[1:7])  # type: ignore[arg-type]
