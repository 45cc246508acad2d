"""The workers' speeds, by which one pass deals its chunks."""

import torch


class Speeds:
    """Holds the speeds before and after a change, since loader workers deal ahead of the loop.

    All workers must deal a turn alike, so a change starts at a position that none has come to.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._table = torch.ones(1 + 2 * size, dtype=torch.float64, device="cpu")  # the start, before, after

    def share_memory(self) -> "Speeds":
        """Let the loader workers that start from now on see changes."""
        self._table.share_memory_()
        return self

    @property
    def start(self) -> int:
        """The position from which the `latest` speeds hold."""
        return int(self._table.numpy()[0])

    @property
    def latest(self) -> tuple[float, ...]:
        return tuple(self._table.numpy()[1 + self._size :].tolist())

    def at(self, position: int) -> tuple[float, ...]:
        if position >= self.start:
            return self.latest
        return tuple(self._table.numpy()[1 : 1 + self._size].tolist())

    def change(self, speeds: tuple[float, ...], start: int) -> None:
        """Use other speeds from `start` on. No turn before the last change's start may be left to deal."""
        table = self._table.numpy()
        # In this order, a loader worker that reads meanwhile gets the right ones.
        table[1 : 1 + self._size] = table[1 + self._size :]
        table[0] = start
        table[1 + self._size :] = speeds
