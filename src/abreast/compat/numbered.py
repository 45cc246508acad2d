"""The folders of `automatic_checkpoint_naming`."""

import re
import shutil
from pathlib import Path

from abreast.checkpoint import folder
from abreast.compat.options import ProjectConfiguration
from abreast.errors import warn


def checkpoints_in(root: Path) -> list[Path]:
    """It has none if it is no folder, or another process has just pruned it."""
    try:
        return folder.newest_first(root)
    except (FileNotFoundError, NotADirectoryError):
        return []


def own_folder(state: Path, rank: int) -> Path:
    """Where that process's part of a state is."""
    return state / f"process-{rank}" if rank else state


class NumberedFolders:
    """One accelerator's. A folder counts once the main process has finished saving into it."""

    def __init__(self, project: ProjectConfiguration) -> None:
        self.project = project

    def take_next(self, rank: int) -> Path:
        path, finished = self._root / f"checkpoint_{self.project.iteration}", self._finished()
        if rank == 0 and path in self._within_limit(list(finished.values())):
            warn(
                f"{path} holds an earlier state, which this save replaces; to keep such states, resume with "
                "load_state(), use another project_dir, or set accelerator.project_configuration.iteration = "
                f"{max(finished) + 1}"
            )
        return path

    def prune(self, saved: Path) -> None:
        """The main process calls it after a save."""
        finished = self._finished()
        others = [path for path in finished.values() if path != saved]
        kept = self._within_limit(others)
        for path in others:
            if path not in kept:
                shutil.rmtree(path)
        if kept and kept[-1] == finished[max(finished)]:
            warn(
                f"{kept[-1]} is from earlier, but has a higher number than the states saved now, so "
                "load_state() and total_limit will take it for the newest; set accelerator."
                f"project_configuration.iteration = {max(finished) + 1}, or use another project_dir"
            )

    def resume(self) -> Path:
        """The newest folder, from which the numbers go on."""
        finished = self._finished()
        self.project.iteration = max(finished, default=-1) + 1
        return finished.get(self.project.iteration - 1, self._root)

    @property
    def _root(self) -> Path:
        return Path(self.project.project_dir or ".", "checkpoints").expanduser()

    def _finished(self) -> dict[int, Path]:
        """In the order of their numbers."""
        found = []
        for path in self._root.glob("checkpoint_*"):
            if (match := re.fullmatch(r"checkpoint_(\d+)", path.name)) and checkpoints_in(path):
                found.append((int(match[1]), path))
        return dict(sorted(found))

    def _within_limit(self, paths: list[Path]) -> list[Path]:
        """Those that may stay beside one more."""
        limit = self.project.total_limit
        return paths[max(len(paths) - limit + 1, 0) :] if limit else paths
