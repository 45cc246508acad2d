"""What is known about a batch once it has been handed to the loop."""

from typing import Any, NamedTuple

from abreast.data.plan import Chunk


class BatchInfo(NamedTuple):
    """The fixed facts about one batch or micro-batch: where it came from, and how many rows are real."""

    loader: int  # its number in the run
    pass_number: int  # counts all passes over that loader, whether or not they are epochs
    turn: int  # within the pass, from 1
    micro_batch: int | None  # within the turn; None for a whole share
    position: int  # how many of the source's batches are used up after its turn
    rows: int  # the samples that it weighs: padding counts, and a filler has none
    num_real: int  # these come first
    filler_rows: int  # these come last
    smallest_share: int  # of all workers' shares of the global batch
    ends_turn: bool = True  # false on all but the last micro-batch
    chunk: Chunk | None = None
    places: tuple[int, ...] | None = None  # as `Batch.row_places`, if shares are not in the batch's order
    batch_size: int = 0  # of the global batch, if it was cut into samples
    work: float = 0.0  # of a micro-batch
    tokens: int = 0  # of its real samples; 0 if it is no text, or comes in micro-batches
    indices: tuple[Any, ...] | None = None  # as in `Batch`

    @property
    def name(self) -> tuple[int, int, int, int]:
        """A key that all workers have for the same global batch. Keys sort by age."""
        return self.loader, self.pass_number, self.turn, -1 if self.micro_batch is None else self.micro_batch

    def is_in_turn_of(self, other: "BatchInfo") -> bool:
        return (self.loader, self.pass_number, self.turn) == (other.loader, other.pass_number, other.turn)

    @property
    def is_filler(self) -> bool:
        return self.filler_rows > 0 and self.rows == 0

    @property
    def length(self) -> int:
        """The number of the batch's rows, fillers included."""
        return self.rows + self.filler_rows
