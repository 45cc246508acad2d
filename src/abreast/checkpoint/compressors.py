"""A compressor's state, in a form that any number of workers can take up."""

from typing import Any

import torch

from abreast.checkpoint import tree
from abreast.checkpoint.checks import copied
from abreast.checkpoint.stored import Stored
from abreast.comm import WorkerGroup
from abreast.compression import Compressor


def collect(compressor: Compressor | None, group: WorkerGroup) -> dict[str, Any] | None:
    """Residuals are summed where only their sum matters, and otherwise kept by worker."""
    if compressor is None:
        return None
    state = dict(compressor.state_dict())
    residuals = state.pop("residuals", None)
    summed = getattr(compressor, "linear", False)

    def defer(tensor: torch.Tensor) -> tree.Deferred:
        def fetch() -> torch.Tensor:
            own = tensor.to(group.device, copy=True, memory_format=torch.contiguous_format)
            if summed:
                group.transport.all_reduce(own)()
                return own
            rows = own.new_empty(group.size, own.numel() * (group.rank == 0))
            group.transport.all_to_all(
                rows.unbind(), [own.view(-1), *[own.view(-1)[:0]] * (group.size - 1)]
            )()
            return rows

        return tree.Deferred(tensor.dtype, (1 if summed else group.size, *tensor.shape), fetch)

    deferred = None if residuals is None else {name: defer(residuals[name]) for name in sorted(residuals)}
    return {"kind": type(compressor).__name__, "state": state, "residuals": deferred}


def restore(compressor: Compressor | None, saved: dict[str, Any] | None, group: WorkerGroup) -> None:
    """Compression may be changed on resuming; a new compressor starts afresh."""
    if compressor is None or saved is None or saved["kind"] != type(compressor).__name__:
        return
    state = copied(saved["state"])
    if saved["residuals"] is not None:
        state["residuals"] = {}
        for name, stored in saved["residuals"].items():
            rows = stored.read() if isinstance(stored, Stored) else stored
            own = rows[group.rank].clone() if len(rows) == group.size else rows.sum(0) / group.size
            state["residuals"][name] = own.to(group.device)
    compressor.load_state_dict(state)
