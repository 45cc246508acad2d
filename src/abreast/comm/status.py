"""What a worker tells the others about itself when one of them has waited for long."""

import gc
import os
import sys
import threading
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abreast.comm.calls import Call, Op
from abreast.errors import MismatchError

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
_PLUMBING = ("contextlib.py", "runpy.py", "runpy>", os.path.join("tqdm", "std.py"))
_MAX_FRAMES = 30
_COLLECTOR_SWITCH = threading.Lock()


class Location(NamedTuple):
    """Where a thread stands in the user's code."""

    line: str = "an unknown line"
    stack: str = ""


class CallState(NamedTuple):
    """How far a worker has come in the calls of one group."""

    num_calls: int = 0
    call: Call = Call(Op.START_UP)
    counted: bool = True  # false in a call that only a subgroup makes
    waiting: bool = False
    data_error: str = ""  # what its data set has raised since its last call


@dataclass(frozen=True)
class Status:
    """Of one process."""

    beat: int = 0  # differs from one answer to the next
    location: Location = field(default_factory=Location)
    call_state: dict[str, CallState] = field(default_factory=dict)  # by the name of the group


def _lines_of(thread: int) -> list[tuple[str, int, str, None]]:
    """Outermost first. It lets go of the frames at once: they keep their variables alive, and a loader's
    iterator would then end late, and on this thread."""
    # Python 3.11 may collect garbage while it makes a frame object. A destructor that ran in there could wait
    # for ever for a thread that Python has locked, or let the thread free the frame, which is a crash.
    with _COLLECTOR_SWITCH:
        collecting = gc.isenabled()
        gc.disable()
        try:
            innermost = sys._current_frames().get(thread)  # noqa: SLF001 (documented, despite its name)
            stack = traceback.walk_stack(innermost) if innermost else ()
            return [(frame.f_code.co_filename, line, frame.f_code.co_name, None) for frame, line in stack][
                ::-1
            ]
        finally:
            if collecting:
                gc.enable()


def location_of(thread: int) -> Location:
    frames = traceback.StackSummary.from_list(_lines_of(thread))
    own = [f for f in frames if not (f.filename.startswith(_LIBRARIES) or f.filename.endswith(_PLUMBING))]
    if not own:
        return Location(stack="".join(traceback.format_list(frames)))
    shown = frames[frames.index(own[0]) :][-_MAX_FRAMES:]
    return Location(f"{own[-1].filename}:{own[-1].lineno}", "".join(traceback.format_list(shown)))


def different_calls(workers: dict[int, tuple[CallState, Location]]) -> MismatchError:
    first_rank: dict[tuple[Call, str], int] = {}
    for rank, (call_state, location) in workers.items():
        first_rank.setdefault((call_state.call, location.line), rank)
    facts = [f"worker {rank} is in {call} at {line}" for (call, line), rank in first_rank.items()]
    for rank, (call_state, _) in workers.items():
        if call_state.data_error:
            facts.append(f"the data of worker {rank} raised {call_state.data_error}")
    return MismatchError(
        f"the workers are in different calls: {'; '.join(facts)}. Every worker must make the same calls "
        "in the same order; for uneven data see `join()`"
    )
