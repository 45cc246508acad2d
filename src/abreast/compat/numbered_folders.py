"""The folders `checkpoint_N` of `automatic_checkpoint_naming`."""

import re

from abreast.checkpoint import storage
from abreast.checkpoint.format import catalog
from abreast.checkpoint.storage import manifests
from abreast.checkpoint.storage.remote import AnyPath
from abreast.compat.options import ProjectConfiguration
from abreast.errors import warn


class NumberedFolders:
    """Chooses, lists and prunes a project's numbered folders.

    A folder counts once the main process has finished saving into it.
    """

    def __init__(self, project: ProjectConfiguration) -> None:
        self.project = project

    @property
    def root(self) -> AnyPath:
        return storage.find_folder(self.project.project_dir or ".") / "checkpoints"

    def choose_next(self, rank: int) -> AnyPath:
        path, finished = self.root / f"checkpoint_{self.project.iteration}", self._finished()
        if rank == 0 and path in self._within_limit(list(finished.values())):
            warn(
                f"{path} holds an earlier state, which this save replaces; to keep such states, resume with "
                "load_state(), use another project_dir, or set accelerator.project_configuration.iteration = "
                f"{max(finished) + 1}"
            )
        return path

    def prune(self, saved: AnyPath) -> None:
        """Apply `total_limit`. The main process calls it after a save."""
        finished = self._finished()
        others = [path for path in finished.values() if path != saved]
        if self.project.total_limit:
            storage.prune([saved, *reversed(others)], self.project.total_limit, _is_finite)
        kept = self._within_limit(others)
        if kept and kept[-1] == finished[max(finished)]:
            warn(
                f"{kept[-1]} is from earlier, but has a higher number than the states saved now, so "
                "load_state() and total_limit will take it for the newest; set accelerator."
                f"project_configuration.iteration = {max(finished) + 1}, or use another project_dir"
            )

    def newest_first(self) -> list[AnyPath]:
        storage.finish_commits(self.root)
        return list(reversed(self._finished().values()))

    def continue_after_highest(self) -> None:
        self.project.iteration = max(self._finished(), default=-1) + 1

    def _finished(self) -> dict[int, AnyPath]:
        """Return the finished folders by number, lowest first."""
        found = []
        for path in self.root.glob("checkpoint_*"):
            if (match := re.fullmatch(r"checkpoint_(\d+)", path.name)) and catalog.newest_first(path):
                found.append((int(match[1]), path))
        return dict(sorted(found))

    def _within_limit(self, paths: list[AnyPath]) -> list[AnyPath]:
        """Pick the last folders, as many as `total_limit` allows beside a new one."""
        limit = self.project.total_limit
        return paths[max(len(paths) - limit + 1, 0) :] if limit else paths


def _is_finite(state: AnyPath) -> bool:
    return any(map(manifests.is_finite, catalog.manifests_in(state).values()))
