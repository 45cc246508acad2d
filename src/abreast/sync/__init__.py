"""How the workers' gradients become means. `strategy.py` has the interface; the rest implements it."""

from abreast.sync.ddp import CommHookSync, DdpSync
from abreast.sync.replicated import ReplicatedSync
from abreast.sync.strategy import BackwardOwner, BackwardPlan, GradientSync, Objection, Reduction

__all__ = [
    "BackwardOwner",
    "BackwardPlan",
    "CommHookSync",
    "DdpSync",
    "GradientSync",
    "Objection",
    "Reduction",
    "ReplicatedSync",
]
