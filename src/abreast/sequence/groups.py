"""The `WorkerGroup` behind a process group that is passed to a free function."""

import weakref

import torch
import torch.distributed as dist

from abreast.comm import WorkerGroup

# Setting one up costs several collectives, so each lasts for as long as its group does.
_KNOWN: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, WorkerGroup]]" = weakref.WeakKeyDictionary()


def workers_of(group: dist.ProcessGroup | None, device: torch.device) -> WorkerGroup:
    """None stands for all workers, or for this one alone if there is no process group."""
    if group is None and not dist.is_initialized():
        return WorkerGroup(None, device)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group={group!r} is not a process group with this worker in it; use run.sequence_group"
        )
    by_device = _KNOWN.setdefault(group, {})
    if device.type not in by_device:
        by_device[device.type] = WorkerGroup(group, device)
    return by_device[device.type]


def remember(group: dist.ProcessGroup, workers: WorkerGroup) -> None:
    _KNOWN[group] = {workers.device.type: workers}
