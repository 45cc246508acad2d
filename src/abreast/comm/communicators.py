"""Process groups of all workers on accelerators, which one team after another uses.

Each takes a second to make and holds device memory. Destroying one can wait for the other workers,
who drop their teams at other times. So a group is never destroyed, but lent again.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from abreast.comm.distributed import TorchTransport
from abreast.comm.messages import decode, encode
from abreast.comm.watchdog import Watchdog

# By the default group, whose end is theirs too, and then by name and timeout.
_SPARE: "weakref.WeakKeyDictionary[Any, dict[tuple[str, float], Any]]" = weakref.WeakKeyDictionary()


class BorrowedTransport(TorchTransport):
    """Has a group to itself until it is closed. All workers must make it together."""

    def __init__(self, backend: str, watchdog: Watchdog, exchange: Callable[[bytes], list[bytes]]) -> None:
        self._spare = _SPARE.setdefault(dist.group.WORLD, {})
        fitting = {key for key in list(self._spare) if key[1] == watchdog.timeout}
        offers, names = zip(*map(decode, exchange(encode((fitting, secrets.token_hex(8))))), strict=True)
        if common := fitting.intersection(*offers):
            self._key = min(common)
            group = self._spare.pop(self._key)
        else:
            self._key = (names[0], watchdog.timeout)
            group = dist.new_group(timeout=watchdog.backend_timeout)
        super().__init__(group, backend, watchdog)

    def close(self) -> None:
        # A collective that nobody waited for may lack its counterpart on another worker.
        if self._group is not None and not self._pending:
            self._spare[self._key] = self._group
        super().close()
