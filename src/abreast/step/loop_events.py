"""Passing on what the prepared loaders report, to each part of the run that follows the user's loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from abreast.data.batch_info import BatchInfo
from abreast.data.passes import Pass
from abreast.data.plan import Cut
from abreast.data.turn import Turn
from abreast.loss.running_loops import RunningLoops
from abreast.step.batch_tracker import BatchTracker
from abreast.step.chunks import ChunkLoops
from abreast.step.controller import StepController
from abreast.step.join import Join
from abreast.step.pace import Pace


@dataclass
class LoopEvents:
    """The `LoopListener` of a run. That protocol, in data/listener.py, describes each method."""

    controller: StepController
    tracker: BatchTracker
    loops: RunningLoops
    chunks: ChunkLoops
    join: Join
    pace: Pace
    adapt: Callable[[Cut], Cut]

    def loading(self) -> AbstractContextManager[object]:
        return self.tracker.watch.paused(then_starts=True)

    def begin_pass(self, running: Pass) -> None:
        self.tracker.begin_pass(running)
        self.pace.begin_pass(running)

    def begin_turn(self, running: Pass, turn: Turn) -> None:
        self.pace.begin_turn(running)
        self.chunks.begin_turn(running, turn)
        self.loops.begin_turn(running)
        self.controller.begin_turn()

    def yield_share(self, running: Pass, info: BatchInfo, data: object) -> None:
        self.tracker.add_batch(running, info, data)

    def yield_micro_batch(self, running: Pass, info: BatchInfo, data: object, repeat: int) -> None:
        self.chunks.begin_chunk(running, info, repeat)
        self.loops.begin_micro_batch(running)
        self.tracker.add_batch(running, info, data)
        self.pace.begin_chunk(running, info.work)

    def end_micro_batches(self, running: Pass) -> None:
        self.pace.leave_chunks()
        self.controller.reduce_open_windows(running.turn)
        self.loops.end_micro_batches(running)

    def leave_micro_batches(self, running: Pass, repeat: int) -> None:
        with self.tracker.watch.paused():
            self.pace.leave_chunks()
            self.chunks.leave_loop(running, repeat)

    def end_turn(self, running: Pass) -> None:
        with self.tracker.watch.paused():
            self.chunks.leave_loop(running)
            if self.loops.end_turn(running):
                self.controller.discard_windows()

    def ask_for_turn(self, running: Pass) -> None:
        self.chunks.finish()
        self.tracker.ask_for_turn(running)

    def synchronize(self) -> None:
        self.chunks.finish()

    def wait_for_joined(self) -> None:
        self.join.wait_for_others()

    def end_pass(self, ended: Pass) -> None:
        self.tracker.end_pass(ended)

    def read_length(self, num_micro_batches: int) -> None:
        self.controller.planner.losses.length_read = num_micro_batches
