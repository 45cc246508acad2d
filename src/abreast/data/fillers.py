"""Giving a worker with fewer micro-batches than others fillers, but only if its loop needs them."""

from collections.abc import Iterator

from abreast.comm import WorkerGroup
from abreast.data.turn import Batch


class FillersOnDemand:
    """Learns whether the body of a loop over micro-batches has a collective, such as `run.mean`.

    If it has, all workers must run the body equally often. If not, a worker's own last micro-batch ends its
    turn. Until that is known, a worker with a single one ends its turn only after the loop.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self.are_needed: bool | None = None
        self._watch = group.watch
        self._told = 0  # the count that the script was given in this turn, if any
        self._is_undecided = False  # whether the running micro-batch is the last, and does not end the turn

    def begin_turn(self) -> None:
        self._told, self._is_undecided = 0, False

    def tell_count(self, batches: list[Batch], most: int) -> int:
        """Count a turn's micro-batches for the script. `most` is the largest number that any worker has."""
        self._told = max(len(batches), self._told, most if self.are_needed or self._is_undecided else 0)
        return self._told

    def go_through(self, batches: list[Batch], most: int) -> Iterator[tuple[int, bool]]:
        """Yield each micro-batch's index and whether it ends the turn, adding fillers to `batches`."""
        spare, index = batches[-1].kept() if len(batches) < most else batches[-1], 0
        while True:
            count = most if self.are_needed else self._told
            batches += [spare.repeated(filler=True) for _ in range(len(batches), count)]
            if index == len(batches):
                return
            is_last, before = index + 1 == len(batches), self._watch.num_script_calls
            self._is_undecided = (
                is_last and len(batches) < most and self.are_needed is None and not self._told
            )
            ends_turn = is_last and not self._is_undecided
            yield index, ends_turn
            self._is_undecided = False
            self.are_needed = bool(self.are_needed) or self._watch.num_script_calls > before
            if ends_turn:
                return
            index += 1
