"""Why a script's gradients differ between 1 worker and several, judged from what each run recorded.

A cause is named only if it was seen. Samples that meet in a loss need no verdict here: the run refuses them.
"""

import math
from typing import Any

Record = dict[str, Any]  # of one optimizer step in one run

LAYOUT_CAUSES = {
    "split layers": (
        "Try it without tensor_parallel. If it then passes, look for code between a colwise and a rowwise "
        "layer that mixes features, counts heads or draws random numbers, and take those layers out of "
        "tp_plan."
    ),
    "sharded parameters": (
        "Try it without shard_parameters. If it then passes, look for a forward that changes a parameter "
        "through .data, and change that after the step."
    ),
}

_USE_CHUNKS = "train on loader.steps(chunk_size=...)"
_IN_CHUNKS = (
    "The chunks hold the same data. Look for what depends on a worker's other chunks: a generator of the "
    "script's own, state that one chunk leaves to the next, or a mean or gather inside the loop over them."
)
_IN_THE_TRAINER = (
    "Look for what depends on the worker in the Trainer's data, model or loss: its rank, the number of "
    "workers, a gather, a generator of the script's own, or state that one micro-batch leaves to the next."
)
_IN_BACKWARD = "The data and the losses agree, so the difference arises in backward or after it."
_IN_FORWARD = (
    "The data agrees. Look for a number that the script has read from its share or made from its rank, or "
    "for code outside torch that sees several samples."
)


def explain_gradients(one: Record, many: Record, facts: set[str], tolerance: float) -> str:
    """Name the cause that was seen, or else say how far the two runs agree."""
    seen = {fact for worker in many["evidence"] for fact in worker["facts"]} | facts
    ours, theirs = _pooled_loss(one), _pooled_loss(many)
    losses_agree = (
        None if ours is None or theirs is None else math.isclose(ours, theirs, rel_tol=tolerance / 10)
    )
    if "trainer" not in seen and (cause := _cause_in_data(one, many) or _cause_in_loop(seen, losses_agree)):
        return f"Likely cause: {cause}"
    if "trainer" in seen or "chunks" in seen:
        return f"No cause was seen. {_IN_THE_TRAINER if 'trainer' in seen else _IN_CHUNKS}"
    return f"No cause was seen. {_IN_BACKWARD if losses_agree else _IN_FORWARD}"


def _cause_in_data(one: Record, many: Record) -> str | None:
    if _total(one, "samples") != _total(many, "samples"):
        return (
            "a global batch that depends on the number of workers. Give the loader the global batch size, "
            'with no DistributedSampler, and split="samples".'
        )
    if not math.isclose(_total(one, "data"), _total(many, "data"), rel_tol=1e-7):
        return (
            "data that differs. Seed what makes it, and draw from the global generators. For random "
            f"augmentation, or a collate function that mixes the samples of a batch, {_USE_CHUNKS}."
        )
    return None


def _cause_in_loop(seen: set[str], losses_agree: bool | None) -> str | None:
    if "hook" in seen and losses_agree is not False:
        return (
            "a hook on a parameter, which sees each worker's own gradient. Change .grad after run.backward."
        )
    if "chunks" in seen or losses_agree:
        return None
    if "dropout" in seen:
        return (
            f"dropout, whose masks differ by worker. For the same masks, {_USE_CHUNKS}; or check the rest "
            "with --no-dropout."
        )
    if "random" in seen:
        return f"random draws inside the loop, which differ by worker. For the same draws, {_USE_CHUNKS}."
    if "per worker" in seen:
        return "code inside run.per_worker(), which sees one worker's share."
    if {"batch norm", "local batch norm"} <= seen:
        return "sync_batch_norm=False, with which BatchNorm sees one worker's share."
    if "given weight" in seen and losses_agree is False:
        return (
            "a weight= or reduction= that does not fit the loss, since the losses differ once they are "
            "pooled by it. Leave it out."
        )
    return None


def _total(record: Record, key: str) -> float:
    return sum(worker[key] for worker in record["evidence"] if worker["has_own_data"])


def _pooled_loss(record: Record) -> float | None:
    """Pool a run's losses by their weights, or return None if some had none."""
    losses = [loss for worker in record["evidence"] for loss in worker["losses"]]
    if any(value is None for value, _, _ in losses):
        return None
    means = [(value, weight) for value, weight, summed in losses if not summed]
    total: float = sum(value for value, _, summed in losses if summed)
    return total + sum(value * weight for value, weight in means) / (sum(weight for _, weight in means) or 1)
