"""Moving data between workers: transports, the groups that own them, and the watchdog."""

from abreast.comm.calls import Call, Op
from abreast.comm.group import WorkerGroup
from abreast.comm.transport import Handle, Transport

__all__ = ["Call", "Handle", "Op", "Transport", "WorkerGroup"]
