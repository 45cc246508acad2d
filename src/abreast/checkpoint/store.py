"""Saving and loading as a team. Worker 0 writes, all read, and an error on one is raised on all."""

import collections
import json
import os
import shutil
import time
import warnings
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch

from abreast.checkpoint import files, folder, tree
from abreast.comm import Team
from abreast.errors import CheckpointError, check_count

_VISIBLE_SECONDS = 10.0  # a network file system may show a new folder late


class Contents(Protocol):
    def collect(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The models' state dicts, and the rest, which has a "step". Every worker calls it."""

    def check(self, saved: dict[str, Any]) -> None:
        """Raise if `restore` would fail. `saved` is the rest, with the state dicts under "models"."""

    def restore(self, saved: dict[str, Any]) -> None: ...


class Store:
    def __init__(self, team: Team, contents: Contents) -> None:
        self._team = team
        self._contents = contents
        self._damaged: set[str] = set()  # these do not count towards `keep`

    def save(self, root: str | os.PathLike[str], keep: int | None) -> Path:
        team = self._team
        if keep is not None:
            check_count("keep", keep)
        root = Path(root).expanduser()
        weights, state = self._contents.collect()
        tensors: tree.Tensors = {}

        def encode() -> tuple[bytes, list[tuple[str, bytes, tree.Tensors]]]:
            named: tree.Tensors = {}
            document = {"models": self._encode_models(weights, named, tensors)}
            document |= {key: tree.encode(value, key, tensors) for key, value in state.items()}
            ordered = [
                (folder.WEIGHTS, files.in_file_order(named)),
                (folder.TENSORS, files.in_file_order(tensors)),
            ]
            text = json.dumps(document, allow_nan=False).encode()
            return text, [(name, files.safetensors_header(content), content) for name, content in ordered]

        text, contents = team.agree("save", encode)
        path = team.agree(
            "save (writing)", lambda: self._write(root, state["step"], text, contents), patient=True
        )
        name, identity = team.exchange(
            "save (written)", path and (path.name, folder.read_manifest(path)["id"])
        )[0]
        team.agree("save (checking)", lambda: self._await(root / name, identity))
        if keep is not None:
            team.agree(
                "save (pruning)",
                lambda: None if team.rank else folder.prune(root, keep, self._damaged),
                patient=True,
            )
        return root / name

    def load(self, root: str | os.PathLike[str], missing_ok: bool) -> bool:
        team, root = self._team, Path(root).expanduser()
        team.exchange("load", everyone=True)
        own = team.agree("load (choosing)", lambda: None if team.rank else self._choose(root), patient=True)
        name, identity, problems = team.exchange("load (chosen)", own)[0]
        for problem in problems:
            warnings.warn(f"skipping a damaged checkpoint: {problem}", stacklevel=3)
        if name is None:
            if problems:
                raise CheckpointError(
                    f"no checkpoint in {root} is whole: {problems[0]}; restore one, or move it away"
                )
            team.agree("load (checking)", lambda: self._check_empty(root))
            if not missing_ok:
                raise NoCheckpointError(
                    f"there is no checkpoint in {root}; pass missing_ok=True to start afresh"
                )
            return False

        def read() -> dict[str, Any]:
            self._await(root / name, identity)
            state = _read(root / name)
            self._contents.check(state)
            return state

        state = team.agree("load (checking)", read)
        team.agree("load (restoring)", lambda: self._contents.restore(state))
        return True

    def _encode_models(self, models: list[dict[str, Any]], named: tree.Tensors, others: tree.Tensors) -> Any:
        """The first model's tensors go under their own keys, so that plain safetensors loads them."""
        encoded = []
        for number, model in enumerate(models):
            entries = {}
            for key, value in model.items():
                if (
                    number == 0
                    and isinstance(value, torch.Tensor)
                    and not (value.is_sparse or value.is_complex())
                ):
                    named[key] = value
                    entries[key] = {"$weight": key}
                else:
                    entries[key] = tree.encode(value, f"models/{number}/{key}", others)
            encoded.append(entries)
        return encoded

    def _write(self, root: Path, step: int, text: bytes, contents: list[Any]) -> Path | None:
        values = [files.fetch_all(tensors) for _, _, tensors in contents]
        partial = None
        try:
            if self._team.rank:
                return None
            partial = folder.begin(root)
            entries = {folder.STATE: files.write(partial / folder.STATE, [text])}
            for (name, header, _), fetched in zip(contents, values, strict=True):
                entries[name] = files.write(partial / name, files.safetensors_chunks(header, fetched))
            return folder.publish(partial, step, entries)
        except OSError as error:
            if partial is not None:
                shutil.rmtree(partial, ignore_errors=True)  # the next save removes what is left
            raise SaveError(
                f"cannot write a checkpoint in {root} ({error.strerror}); earlier ones are untouched. "
                "Free some space, or choose another folder"
            ) from error
        finally:
            for fetched in values:  # all workers take part in every fetch, whatever became of the file
                collections.deque(fetched, maxlen=0)

    def _choose(self, root: Path) -> tuple[str | None, str | None, list[str]]:
        if root.exists() and not root.is_dir():
            raise CheckpointError(f"{root} is a file; give the folder that run.save wrote to")
        candidates = folder.newest_first(root) if root.exists() else []
        if not candidates and (root / folder.MANIFEST).exists():
            candidates = [root]  # one checkpoint, named directly
        problems: list[str] = []
        for path in candidates:
            try:
                return str(path.relative_to(root)), folder.verify(path)["id"], problems
            except folder.Damaged as damage:
                problems.append(str(damage))
                self._damaged.add(path.name)
        return None, None, problems

    def _await(self, path: Path, identity: str) -> None:
        deadline = time.monotonic() + min(_VISIBLE_SECONDS, self._team.watchdog.timeout / 2)
        while not (path / folder.MANIFEST).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        if not (path / folder.MANIFEST).exists() or folder.read_manifest(path)["id"] != identity:
            raise self._not_shared(f"does not see {path}, which worker 0 has")

    def _check_empty(self, root: Path) -> None:
        if root.is_dir() and folder.newest_first(root):
            raise self._not_shared(f"sees checkpoints in {root}, but worker 0 does not")

    def _not_shared(self, what: str) -> CheckpointError:
        return CheckpointError(f"worker {self._team.rank} {what}; use a folder that all machines share")


class NoCheckpointError(CheckpointError, FileNotFoundError):
    pass


class SaveError(CheckpointError, OSError):
    pass


def _read(path: Path) -> dict[str, Any]:
    """Tensors are maps of the files: they take no memory until they are used."""
    try:
        document = json.loads((path / folder.STATE).read_bytes())
        with (
            safetensors.safe_open(path / folder.WEIGHTS, "pt") as weights,
            safetensors.safe_open(path / folder.TENSORS, "pt") as tensors,
        ):
            models = [
                {
                    key: weights.get_tensor(key)
                    if node == {"$weight": key}
                    else tree.decode(node, tensors.get_tensor)
                    for key, node in model.items()
                }
                for model in document.pop("models")
            ]
            return {"models": models, **tree.decode(document, tensors.get_tensor)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error!r}); move it away to use the one before"
        ) from error
