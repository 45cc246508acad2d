"""The lines of the script from which torch is called."""

import enum
import functools
import itertools
import os
import sys
import sysconfig
from types import CodeType, FrameType
from typing import NamedTuple

from abreast._torch import tracing

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class _Owner(enum.Enum):
    SCRIPT = enum.auto()  # or any library but torch and this one
    PLUMBING = enum.auto()
    COMPILER = enum.auto()


_owners: dict[str, _Owner] = {}  # by file


class Site(NamedTuple):
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def name(self) -> str:
        """A name for the line that is the same on all machines."""
        return f"{os.path.basename(self.file)}:{self.line}"


NOWHERE = Site("the loss", 0)


def calling_site() -> Site | None:
    """Find the nearest line outside torch and this library. It is None inside a compiled graph."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None:
        owner = _owners.get(frame.f_code.co_filename) or _find_owner(frame)
        if owner is _Owner.SCRIPT:
            return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        if owner is _Owner.COMPILER:
            return None
        frame = frame.f_back
    return NOWHERE


def expression_to_compile() -> str | None:
    """Name the script's running expression, if it lies in code that is compiled outside a study."""
    expression = None
    for frame in running_frames():
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            return expression or "torch"
        if (
            expression is None
            and (_owners.get(frame.f_code.co_filename) or _find_owner(frame)) is _Owner.SCRIPT
        ):
            expression = _expression_at(frame.f_code, frame.f_lasti)
    return None


def site_of(expression: str) -> Site:
    """Return the line of an expression that `expression_to_compile` has named."""
    file, *numbers = expression.rsplit(":", 3)
    return Site(file, int(numbers[0])) if numbers else NOWHERE


@functools.lru_cache(maxsize=4096)
def _expression_at(code: CodeType, offset: int) -> str:
    return tracing.name_expression(code, next(itertools.islice(code.co_positions(), offset // 2, None)))


def is_called_by_torch() -> bool:
    """Say whether the nearest code outside this library is torch's own."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and frame.f_globals.get("__name__", "").startswith("abreast."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.")


def describe(site: Site) -> str:
    """Name the running line for an error. If it is a library's, name the script's line behind it too."""
    if site.file.startswith(_INSTALLED):
        for frame in running_frames():
            file = frame.f_code.co_filename
            if _find_owner(frame) is _Owner.SCRIPT and not file.startswith(_INSTALLED):
                return f"{site} (called from {file}:{frame.f_lineno})"
    return str(site)


def running_frames(code: CodeType | None = None) -> list[FrameType]:
    """List this thread's frames from the innermost outwards, or only those that run `code`."""
    frames, frame = [], sys._getframe(1).f_back  # noqa: SLF001
    while frame is not None:
        if code is None or frame.f_code is code:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _find_owner(frame: FrameType) -> _Owner:
    module = frame.f_globals.get("__name__") or "torch"  # graphs of torch.fx have no module
    owner = _Owner.SCRIPT
    if module.startswith(("torch._inductor.", "torch._functorch._aot_autograd.")):
        owner = _Owner.COMPILER
    elif module.partition(".")[0] in tracing.PLUMBING:
        owner = _Owner.PLUMBING
    _owners[frame.f_code.co_filename] = owner
    return owner
