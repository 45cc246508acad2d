"""Calls that go straight to the device, and that the next control message vouches for."""

import itertools
import zlib
from collections.abc import Sequence

from abreast.comm.calls import Call
from abreast.errors import MismatchError

_MAX_KEPT = 4096


class Unannounced:
    """A message for each would cost a round trip between the hosts in every layer."""

    def __init__(self) -> None:
        self.checksum = 0
        self.calls: list[Call] = []  # the first of them

    def add(self, call: Call) -> None:
        self.checksum = zlib.crc32(f"{call.op} {call.detail}".encode(errors="replace"), self.checksum)
        if len(self.calls) < _MAX_KEPT:
            self.calls.append(call)


def different_layers(everyone: Sequence[list[Call]]) -> MismatchError:
    """From each worker's `calls`."""
    fact = "they have run different layers"
    for calls in itertools.zip_longest(*everyone, fillvalue="no more such layers"):
        other = next((rank for rank, call in enumerate(calls) if call != calls[0]), None)
        if other is not None:
            fact = f"worker 0 ran {calls[0]} where worker {other} ran {calls[other]}"
            break
    return MismatchError(
        f"the workers are in different calls: {fact}. Every worker must run the same BatchNorm layers in the "
        "same order, or else use sync_batch_norm=False"
    )
