"""The team behind a process group that is passed to a free function."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from abreast.comm import Team

# Setting a team up costs several collectives, so each lasts for as long as its group does.
_TEAMS: "weakref.WeakKeyDictionary[Any, dict[str, Team]]" = weakref.WeakKeyDictionary()


def team_of(group: Any, device: torch.device) -> Team:
    """None stands for all workers, or for this one alone if there is no process group."""
    if group is None and not dist.is_initialized():
        return Team(None, device)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group={group!r} is not a process group with this worker in it; use run.sequence_group"
        )
    teams = _TEAMS.setdefault(group, {})
    if device.type not in teams:
        teams[device.type] = Team(group, device)
    return teams[device.type]


def remember(group: Any, team: Team) -> None:
    _TEAMS[group] = {team.device.type: team}
