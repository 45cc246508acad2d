"""Python objects as bytes, for messages between the workers of one job."""

import io
import pickle
from typing import Any

import torch

from abreast.comm.transport import as_bytes


def encode(value: Any) -> bytes:
    """Pickle. Tensors arrive on the CPU, and a view travels without the rest of its storage."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


decode = pickle.loads


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        tensor = value.detach().cpu()
        if tensor.is_sparse:
            return _sparse, (tensor.coalesce().indices(), tensor.coalesce().values(), tuple(tensor.shape))
        data = bytearray(as_bytes(tensor.resolve_conj().contiguous()).numpy().data)
        return _dense, (data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _dense(data: bytearray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).reshape(shape)


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
