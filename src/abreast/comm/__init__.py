"""Moving data between workers: transports, the team that owns them, and its watchdog."""

from abreast.comm.base import Handle, Transport
from abreast.comm.team import Team

__all__ = ["Handle", "Team", "Transport"]
