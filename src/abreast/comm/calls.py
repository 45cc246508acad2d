"""Control messages: what a worker says about the collective call that it is in."""

import enum
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from abreast.comm.pickling import decode, encode
from abreast.errors import MismatchError

T = TypeVar("T")

_MAX_KEPT_CALLS = 4096
_SAME_LAYERS = (
    "Every worker must run the same BatchNorm layers in the same order, or else use sync_batch_norm=False"
)
SAME_STEPS = (
    "Every worker must clip and step alike, and if only some use a sharded model between backward and the "
    "step, all must then call run.barrier()"
)


class Op(enum.IntEnum):
    """Every kind of call that needs other workers."""

    START_UP = enum.auto()
    RUN = enum.auto()
    PREPARE = enum.auto()
    BARRIER = enum.auto()
    MAIN_FIRST = enum.auto()
    SAVE = enum.auto()
    LOAD = enum.auto()
    VERIFY = enum.auto()

    LOADER = enum.auto()
    SHARE = enum.auto()
    GATHER = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    CHUNKS = enum.auto()
    COUPLED = enum.auto()
    TRAINER = enum.auto()

    LOSS = enum.auto()  # the exchange of a formula's sums, before its backward pass
    HEADER = enum.auto()  # the agreement that ends a reduction
    TOTAL_WEIGHT = enum.auto()  # asked for ahead of a reduction
    BATCH_NORM = enum.auto()
    BATCH_NORM_BACKWARD = enum.auto()
    OPTIMIZER_STEP = enum.auto()
    GRADIENT_CHECK = enum.auto()
    AFTER_HEADER = enum.auto()  # any later message of a reduction

    SHARDS = enum.auto()  # a request, which workers in any other call serve
    SHARDED_TENSOR = enum.auto()
    GATHERED = enum.auto()
    CLIP = enum.auto()
    CLOSE = enum.auto()

    SPLIT_SEQUENCE = enum.auto()
    SEQUENCE_WEIGHT = enum.auto()
    SEQUENCE_ATTENTION = enum.auto()
    RESHARD = enum.auto()

    JOINED = enum.auto()  # out of data inside join(), until the others are too
    JOIN_EXIT = enum.auto()
    JOIN_ALIGN = enum.auto()

    # Accelerate's
    GATHER_OBJECT = enum.auto()
    REDUCE = enum.auto()
    BROADCAST = enum.auto()
    BROADCAST_OBJECT_LIST = enum.auto()
    PAD_ACROSS_PROCESSES = enum.auto()
    CHECK_TRIGGER = enum.auto()
    WAIT_FOR_EVERYONE = enum.auto()
    LOAD_STATE = enum.auto()


OF_BACKWARD = frozenset({Op.LOSS, Op.HEADER, Op.TOTAL_WEIGHT, Op.AFTER_HEADER})

# What errors call an operation, where that is not its name in lower case.
_TITLES = {
    Op.START_UP: "start-up",
    Op.RUN: "Run",
    Op.LOADER: "a loader",
    Op.CHUNKS: "the end of a loop over chunks",
    Op.COUPLED: "backward_coupled",
    Op.TRAINER: "the Trainer",
    Op.LOSS: "backward (of a loss with several terms or counts)",
    Op.TOTAL_WEIGHT: "backward (weights)",
    Op.BATCH_NORM: "BatchNorm",
    Op.BATCH_NORM_BACKWARD: "the backward of BatchNorm",
    Op.OPTIMIZER_STEP: "optimizer.step",
    Op.GRADIENT_CHECK: "optimizer.step (comparing gradients)",
    Op.HEADER: "backward",
    Op.AFTER_HEADER: "backward",
    Op.SHARDS: "a sharded model",
    Op.SHARDED_TENSOR: "an operation on a sharded tensor",
    Op.CLIP: "clip_grad_norm_",
    Op.SEQUENCE_WEIGHT: "backward (sequence)",
    Op.RESHARD: "ReshardLayer",
    Op.JOINED: "join (out of data)",
    Op.JOIN_EXIT: "the end of join",
    Op.JOIN_ALIGN: "join (aligning)",
}


class Call(NamedTuple):
    """Names the collective call that a worker is in. Workers are in the same one if all fields are equal."""

    op: Op
    detail: str = ""  # a stage, or a layer's name; it is compared and shown, and never parsed
    number: int | None = None  # of the model or optimizer that makes the call

    def __str__(self) -> str:
        text = _TITLES.get(self.op, self.op.name.lower())
        if self.detail:
            text += f" ({self.detail})"
        if self.number is not None:
            owner = "optimizer" if self.op in (Op.OPTIMIZER_STEP, Op.GRADIENT_CHECK) else "model"
            text += f" of {owner} {self.number}"
        return text

    @property
    def is_joined(self) -> bool:
        """Whether the caller is out of data inside `join()`. Such a call is compatible with any other."""
        return self.op in (Op.JOINED, Op.JOIN_EXIT)


@dataclass(slots=True)
class Message(Generic[T]):
    """What one worker sends to all others in a call."""

    call: Call
    value: T
    wants_stop: bool  # whether the sender has been asked to stop by a signal
    needs_everyone: bool  # whether the call is an error while a worker is out of data
    device_checksum: int  # of the sender's `DeviceCalls`
    position: object  # for the group's `Server`, if it has one

    def to_bytes(self) -> bytes:
        # Plain values keep the usual message small enough to travel in one round.
        op, detail, number = self.call
        flags = self.wants_stop, self.needs_everyone
        return encode((int(op), detail, number, self.value, *flags, self.device_checksum, self.position))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Message[T]":
        op, detail, number, *rest = decode(data)
        return cls(Call(Op(op), detail, number), *rest)


class DeviceCalls:
    """The calls that a worker has made on its device alone since its last message, as BatchNorm layers do.

    A message for each would cost a round trip between the hosts, so the next one carries their checksum.
    """

    def __init__(self) -> None:
        self.checksum = 0
        self.calls: list[Call] = []  # the first of them, to explain a mismatch

    def add(self, call: Call) -> None:
        self.checksum = zlib.crc32(f"{call.op} {call.detail}".encode(errors="replace"), self.checksum)
        if len(self.calls) < _MAX_KEPT_CALLS:
            self.calls.append(call)


def different_layers(everyone: Sequence[list[Call]]) -> MismatchError:
    """Make the error for workers whose `DeviceCalls.calls` differ."""
    fact, cure = "they have run different layers", _SAME_LAYERS
    for calls in itertools.zip_longest(*everyone, fillvalue="no more such layers"):
        other = next((rank for rank, call in enumerate(calls) if call != calls[0]), None)
        if other is not None:
            fact = f"worker 0 ran {calls[0]} where worker {other} ran {calls[other]}"
            if any(isinstance(call, Call) and call.op in (Op.CLIP, Op.OPTIMIZER_STEP) for call in calls):
                fact, cure = fact.replace("no more such layers", "nothing"), SAME_STEPS
            break
    return MismatchError(f"the workers are in different calls: {fact}. {cure}")
