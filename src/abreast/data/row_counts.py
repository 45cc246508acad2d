"""What a worker was given in each turn of a pass, so that the pass's results can be put in order."""

import array

from abreast.data.turn import NO_PLACE, Batch

TURN = 1 << 32  # a row's place in a pass is its turn times this, plus its place in the global batch
_MAX_RUNS = 10_000
_MAX_PLACES = 1 << 22


class RowCounts:
    def __init__(self) -> None:
        self.rows = 0
        self.num_real = 0
        self.is_reordered = False  # whether the shares were not in their batches' order
        self.runs: list[list[int]] | None = []  # of [rows, real rows, turns]; None once there are too many
        self.places: array.array[int] | None = array.array("q")  # of each row, if `is_reordered`; likewise
        self._turn = 0

    def add(self, batches: list[Batch]) -> None:
        """Count a turn."""
        rows = num_real = 0
        for batch in batches:
            rows += batch.size
            num_real += batch.num_real
            if batch.places is not None:
                self._add_places([own if own < 0 else self._turn * TURN + own for own in batch.row_places])
        self.rows += rows
        self.num_real += num_real
        self._turn += 1
        self._add_run(rows, num_real)

    def add_fillers(self, rows: int) -> None:
        """Count the rows of fillers that the latest turn has gained."""
        self.rows += rows
        if self.is_reordered:
            self._add_places([NO_PLACE] * rows)
        if self.runs:
            earlier, num_real, turns = self.runs.pop()
            self.runs += [[earlier, num_real, turns - 1]] * (turns > 1)
            self._add_run(earlier + rows, num_real)

    def _add_places(self, places: list[int]) -> None:
        self.is_reordered = True
        if self.places is not None and len(self.places) < _MAX_PLACES:
            self.places.extend(places)
        else:
            self.places = None

    def _add_run(self, rows: int, num_real: int) -> None:
        if self.runs is None:
            return
        if self.runs and self.runs[-1][:2] == [rows, num_real]:
            self.runs[-1][2] += 1
        elif len(self.runs) < _MAX_RUNS:
            self.runs.append([rows, num_real, 1])
        else:
            self.runs = None
