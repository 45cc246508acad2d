"""A run's state, laid out as the files of a checkpoint but not yet written."""

import collections
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoint import files, folder, tree
from abreast.errors import CheckpointError

State = dict[str, Any]


class SaveError(CheckpointError, OSError):
    pass


class Snapshot:
    """Making it raises for anything that cannot be saved. Its tensors are still the run's own.

    Some are put together only as they are written, so one worker must `write` while all others `serve`.
    """

    def __init__(self, models: list[State], rest: State) -> None:
        weights: tree.Tensors = {}
        others: tree.Tensors = {}
        document = {"models": [_encode_model(n, model, weights, others) for n, model in enumerate(models)]}
        document |= {key: tree.encode(value, key, others) for key, value in rest.items()}
        self._step: int = rest["step"]
        self._text = json.dumps(document, allow_nan=False).encode()
        tensors = {folder.WEIGHTS: files.in_file_order(weights), folder.TENSORS: files.in_file_order(others)}
        self._headers = {name: files.safetensors_header(content) for name, content in tensors.items()}
        self._values = {name: files.fetch_all(content) for name, content in tensors.items()}

    def write(self, root: Path) -> Path:
        """Publish it as a new checkpoint in `root`."""
        partial = None
        try:
            partial = folder.begin(root)
            entries = {folder.STATE: files.write(partial / folder.STATE, [self._text])}
            for name, header in self._headers.items():
                entries[name] = files.write(
                    partial / name, files.safetensors_chunks(header, self._values[name])
                )
            return folder.publish(partial, self._step, entries)
        except OSError as error:
            if partial is not None:
                shutil.rmtree(partial, ignore_errors=True)  # the next save removes what is left
            raise SaveError(
                f"cannot write a checkpoint in {root} ({error.strerror}); earlier ones are untouched. "
                "Free some space, or choose another folder"
            ) from error
        finally:
            self.serve()  # the others take part in every fetch, whatever became of the files

    def serve(self) -> None:
        for values in self._values.values():
            collections.deque(values, maxlen=0)


def _encode_model(number: int, model: State, weights: tree.Tensors, others: tree.Tensors) -> State:
    """The first model's tensors go under their own keys, so that plain safetensors loads them."""
    entries = {}
    for key, value in model.items():
        if number == 0 and isinstance(value, torch.Tensor) and not (value.is_sparse or value.is_complex()):
            weights[key] = value
            entries[key] = {"$weight": key}
        else:
            entries[key] = tree.encode(value, f"models/{number}/{key}", others)
    return entries
