"""A compressor's state, in a form that any number of workers can take up."""

from typing import Any

import torch

from abreast.checkpoint import tree
from abreast.checkpoint.checks import copied
from abreast.comm import Team
from abreast.compression import Compressor


def collect(compressor: Compressor | None, team: Team) -> dict[str, Any] | None:
    """Residuals are summed where only their sum matters, and otherwise kept by worker."""
    if compressor is None:
        return None
    state = dict(compressor.state_dict())
    residuals = state.pop("residuals", None)
    summed = getattr(compressor, "linear", False)

    def defer(tensor: torch.Tensor) -> tree.Deferred:
        def fetch() -> torch.Tensor:
            own = tensor.to(team.device, copy=True, memory_format=torch.contiguous_format)
            if summed:
                team.data.all_reduce(own)()
                return own
            rows = own.new_empty(team.size, own.numel() * (team.rank == 0))
            team.data.all_to_all(rows.unbind(), [own.view(-1), *[own.view(-1)[:0]] * (team.size - 1)])()
            return rows

        return tree.Deferred(tensor.dtype, (1 if summed else team.size, *tensor.shape), fetch)

    deferred = (
        residuals if residuals is None else {name: defer(residuals[name]) for name in sorted(residuals)}
    )
    return {"kind": type(compressor).__name__, "state": state, "residuals": deferred}


def restore(compressor: Compressor | None, saved: dict[str, Any] | None, team: Team) -> None:
    """Compression may be changed on resuming; a new compressor starts afresh."""
    if compressor is None or saved is None or saved["kind"] != type(compressor).__name__:
        return
    state = copied(saved["state"])
    if saved["residuals"] is not None:
        state["residuals"] = {
            name: (rows[team.rank].clone() if len(rows) == team.size else rows.sum(0) / team.size).to(
                team.device
            )
            for name, rows in saved["residuals"].items()
        }
    compressor.load_state_dict(state)
