"""How the workers' gradients become means. `strategy.py` has the interface; the rest implements it."""

from abreast.sync.bitwise import BitwiseSync
from abreast.sync.ddp import CommHookSync, DdpSync
from abreast.sync.replicated import ReplicatedSync
from abreast.sync.sharded import ShardedSync
from abreast.sync.strategy import BackwardOwner, BackwardPlan, GradientSync, Leaf, Objection, Reduction

__all__ = [
    "BackwardOwner",
    "BackwardPlan",
    "BitwiseSync",
    "CommHookSync",
    "DdpSync",
    "GradientSync",
    "Leaf",
    "Objection",
    "Reduction",
    "ReplicatedSync",
    "ShardedSync",
]
