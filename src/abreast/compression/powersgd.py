"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): gradients as products of two thin matrices."""

import math
from collections.abc import Generator, Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch

from abreast import rng
from abreast.comm import Handle, Transport
from abreast.compression.base import BLOCK, Gradients, Residuals, all_finite
from abreast.compression.wire import DTYPES, NarrowSum
from abreast.errors import check_choice, check_count
from abreast.layout import offsets


@dataclass
class _Matrix:
    """M ≈ left @ right.T, where M is this worker's gradient plus its residual."""

    key: str
    values: torch.Tensor  # [rows, columns]
    left: torch.Tensor  # [rows, rank], orthonormal, the same on all workers
    right: torch.Tensor  # [columns, rank], summed over workers
    own_right: torch.Tensor  # this worker's part of that sum


@dataclass
class _Bucket:
    gradients: Gradients
    matrices: list[_Matrix]
    received: list[torch.Tensor]


class PowerSGD:
    """Low-rank compression with error feedback and warm start. A value for `compression=`.

    Args:
        rank: of the approximation. Bytes sent grow in proportion, and so does quality.
        start_step: how many reductions are sent whole first.
        batched: treat each bucket as one square matrix, rather than each layer as a matrix. That
            sends less and computes faster, at a much larger cost in quality.
        dtype: `torch.float16` or `torch.bfloat16` to send that type; by default the gradients' own.
        min_compression_rate: matrices that would shrink by less are sent whole, as are vectors.
        error_feedback: add what was left out to the next step's gradient.
        warm_start: begin each power iteration from the last one's result.
        seed: of the random start. The global generators are never used.
    """

    def __init__(
        self,
        rank: int = 4,
        *,
        start_step: int = 10,
        batched: bool = False,
        dtype: torch.dtype | str | None = None,
        min_compression_rate: float = 2,
        error_feedback: bool = True,
        warm_start: bool = True,
        seed: int = 0,
    ) -> None:
        check_count("rank", rank)
        check_count("start_step", start_step, 0)
        check_choice("dtype", dtype, (None, torch.float16, torch.bfloat16, "fp16", "bf16"))
        if not min_compression_rate >= 0:
            raise ValueError(f"min_compression_rate={min_compression_rate!r} is not valid; use 0 or more")
        self.rank = rank
        self.start_step = start_step
        self.batched = batched
        self.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
        self.min_compression_rate = min_compression_rate
        self.error_feedback = error_feedback
        self.warm_start = warm_start
        self.seed = seed
        self.in_use = False
        self._buckets: list[_Bucket] = []
        self.load_state_dict({"step": 0, "residuals": {}, "factors": {}})

    def __repr__(self) -> str:
        return f"PowerSGD(rank={self.rank}, batched={self.batched}, dtype={self.dtype})"

    @property
    def linear(self) -> bool:
        """Whether only the sum of the workers' residuals matters. Rounding on the wire spoils that."""
        return self.dtype is None

    def reduce(self, gradients: Gradients, transport: Transport) -> Iterator[Handle]:
        bucket = _Bucket(gradients, [], [])
        self._buckets.append(bucket)
        if self._step < self.start_step or gradients.flat.is_complex():
            yield from self._sum(gradients.flat, transport)
            bucket.received.append(gradients.flat)
            return
        self._residuals.add_to(gradients)
        matrices, whole = self._as_matrices(gradients)
        ranks = [min(self.rank, *m.shape) for m in matrices.values()]
        like = gradients.flat.new_empty(0, dtype=torch.promote_types(gradients.flat.dtype, torch.float32))

        shapes = [(len(m), rank) for m, rank in zip(matrices.values(), ranks, strict=True)]
        first, views = self._buffer(like, shapes + [tensor.shape for tensor in whole])
        lefts, copies = views[: len(shapes)], views[len(shapes) :]
        for (key, matrix), left in zip(matrices.items(), lefts, strict=True):
            torch.mm(matrix.to(like.dtype), self._start(key, matrix.shape[1], left), out=left)
        for copy, tensor in zip(copies, whole, strict=True):
            copy.copy_(tensor)
        yield from self._sum(first, transport)
        bucket.received.append(first)
        for copy, tensor in zip(copies, whole, strict=True):
            tensor.copy_(copy)
        if not matrices:
            return

        # Right factors are held transposed, [rank, columns], which is the fast way round.
        shapes = [(rank, m.shape[1]) for m, rank in zip(matrices.values(), ranks, strict=True)]
        second, rights = self._buffer(like, shapes)
        own, own_rights = self._buffer(like, shapes)
        for (key, matrix), left, right, own_right in zip(
            matrices.items(), lefts, rights, own_rights, strict=True
        ):
            basis = torch.linalg.qr(left.nan_to_num(0, 0, 0)).Q
            torch.mm(basis.T, matrix.to(like.dtype), out=right)
            bucket.matrices.append(_Matrix(key, matrix, basis, right.T, own_right.T))
        own.copy_(second)
        error = yield from self._sum(second, transport)
        if error is not None:
            own.sub_(error)
        bucket.received.append(second)

    def finish(self, used: Set[str]) -> None:
        buckets, self._buckets = self._buckets, []
        if not all_finite([tensor for bucket in buckets for tensor in bucket.received]):
            for bucket in buckets:
                bucket.gradients.flat.fill_(math.nan)
            return
        self._step += 1
        for bucket in buckets:
            tensors = dict(zip(bucket.gradients.names, bucket.gradients.tensors, strict=True))
            for matrix in bucket.matrices:
                if self.batched:
                    self._finish_batched(matrix, bucket.gradients, used)
                elif matrix.key in used:
                    self._finish_layer(matrix, tensors[matrix.key])

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "residuals": dict(self._residuals), "factors": dict(self._factors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step: int = state["step"]
        self._residuals = Residuals({name: tensor.clone() for name, tensor in state["residuals"].items()})
        self._factors = {name: tensor.clone() for name, tensor in state["factors"].items()}
        self._randoms: dict[str, torch.Tensor] = {}
        self._buckets = []

    def _as_matrices(self, gradients: Gradients) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
        """What is compressed, by key, and what is sent whole."""
        if self.batched:
            side = math.isqrt(max(len(gradients.flat), 1) - 1) + 1
            if not self._shrinks(side, side):
                return {}, [gradients.flat]
            square = torch.nn.functional.pad(gradients.flat, (0, side * side - len(gradients.flat)))
            return {gradients.names[0]: square.view(side, side)}, []
        matrices, whole = {}, []
        for name, tensor in zip(gradients.names, gradients.tensors, strict=True):
            if tensor.ndim > 1 and tensor.numel() and self._shrinks(len(tensor), tensor[0].numel()):
                matrices[name] = tensor.flatten(1)
            else:
                whole.append(tensor)
        return matrices, whole

    def _shrinks(self, rows: int, columns: int) -> bool:
        sent = (rows + columns) * min(self.rank, rows, columns)
        return sent * self.min_compression_rate < rows * columns

    def _buffer(self, like: torch.Tensor, shapes: list[Any]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        numels = [math.prod(shape) for shape in shapes]
        *starts, end = offsets(numels, 1 if self.dtype is None else BLOCK)
        flat = like.new_zeros(end)
        return flat, [flat[s : s + n].view(shape) for s, n, shape in zip(starts, numels, shapes, strict=True)]

    def _sum(self, flat: torch.Tensor, transport: Transport) -> Generator[Handle, None, torch.Tensor | None]:
        """Sum in place. Returns what rounding to the wire's type lost on this worker."""
        if self.dtype is None:
            yield transport.all_reduce(flat)
            return None
        total = NarrowSum(flat, self.dtype, keep_error=True)
        yield from total.rounds(transport)
        error = flat.clone()
        total.write_result()
        return error

    def _start(self, key: str, columns: int, left: torch.Tensor) -> torch.Tensor:
        """The right factor from which this step's power iteration starts."""
        shape = (columns, left.shape[1])
        if key not in self._randoms or not self.warm_start:
            seed = rng.derive(self.seed, key, 0 if self.warm_start else self._step)
            random = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
            self._randoms[key] = (random / math.sqrt(columns)).to(left)
        last = self._factors.get(key)
        if last is None or last.shape != shape:
            return self._randoms[key]
        # A little of the random start brings back directions that the last gradient lacked.
        return torch.add(last.to(left), self._randoms[key], alpha=0.01)

    def _remember(self, matrix: _Matrix) -> None:
        if self.warm_start:
            # Scaled by the peak first, so that the squares of tiny or huge gradients stay in range.
            tiny = torch.finfo(matrix.right.dtype).tiny
            right = matrix.right / matrix.right.abs().amax().clamp(min=tiny)
            self._factors[matrix.key] = right / right.norm(dim=0).clamp(min=1e-3)

    def _finish_layer(self, matrix: _Matrix, gradient: torch.Tensor) -> None:
        self._remember(matrix)
        left, own_right, right = (t.to(gradient.dtype) for t in (matrix.left, matrix.own_right, matrix.right))
        if self.error_feedback:
            residual = self._residuals.like(matrix.key, gradient)
            if residual.is_contiguous():
                torch.addmm(matrix.values, left, own_right.T, alpha=-1, out=residual.flatten(1))
            else:
                residual.copy_(torch.addmm(matrix.values, left, own_right.T, alpha=-1).view(gradient.shape))
        if gradient.is_contiguous():
            torch.mm(left, right.T, out=gradient.flatten(1))
        else:
            gradient.copy_((left @ right.T).view(gradient.shape))

    def _finish_batched(self, matrix: _Matrix, gradients: Gradients, used: Set[str]) -> None:
        self._remember(matrix)
        flat, square = gradients.flat, matrix.values.to(matrix.left.dtype)
        if self.error_feedback:
            flat.copy_(square.addmm_(matrix.left, matrix.own_right.T, alpha=-1).view(-1)[: len(flat)])
            for name, error in zip(gradients.names, gradients.tensors, strict=True):
                if name in used:
                    self._residuals.like(name, error).copy_(error)
        flat.copy_(torch.mm(matrix.left, matrix.right.T, out=square).view(-1)[: len(flat)])
