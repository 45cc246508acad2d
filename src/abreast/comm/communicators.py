"""Process groups of all workers on accelerators, which one run after another uses.

Each takes a second to make and holds device memory. Destroying one can wait for the other workers,
who drop their runs at other times. So a group is never destroyed, but lent again.
"""

import secrets
import weakref

import torch.distributed as dist

from abreast.comm.distributed import TorchTransport
from abreast.comm.pickling import decode, encode
from abreast.comm.transport import Transport
from abreast.comm.watch import Watch

# By the default group, whose end is theirs too, and then by name and timeout.
_Spares = dict[tuple[str, float], dist.ProcessGroup]
_SPARE: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Spares]" = weakref.WeakKeyDictionary()


class BorrowedTransport(TorchTransport):
    """Has a group to itself until it is closed. All workers must make it together."""

    def __init__(self, backend: str, watch: Watch, control: Transport) -> None:
        assert dist.group.WORLD is not None
        self._spare = _SPARE.setdefault(dist.group.WORLD, {})
        fitting = {key for key in list(self._spare) if key[1] == watch.timeout}
        own = encode((fitting, secrets.token_hex(8)))
        offers, names = zip(*map(decode, control.all_gather_bytes(own)), strict=True)
        if common := fitting.intersection(*offers):
            self._key = min(common)
            group = self._spare.pop(self._key)
        else:
            self._key = (names[0], watch.timeout)
            group = dist.new_group(timeout=watch.backend_timeout)
        super().__init__(group, backend, watch)

    def close(self) -> None:
        # A collective that nobody waited for may lack its counterpart on another worker.
        if self._group is not None and not self._pending:
            self._spare[self._key] = self._group
        super().close()
