"""One flat buffer that holds the gradients of several parameters."""

import functools

import torch

from abreast import _torch
from abreast._util import flat_buffers
from abreast._util.scalars import Scalar
from abreast.comm import Transport
from abreast.compression.protocol import Gradients, Residuals
from abreast.errors import AbreastError

TAIL = 16  # spare elements at the end, in which a reduction's header can travel
_FEW = 16  # up to this many gradients, a kernel for each costs less than a second pass over the bucket
_WORTH_A_CALL = 1 << 14  # elements: a pass over more than this costs a CPU more than a call does


class Bucket:
    """A flat buffer with a view for each of its parameters' gradients, and its state in the running pass."""

    def __init__(
        self,
        number: int,
        parameters: dict[int, torch.Tensor],
        names: list[str],
        transport: Transport,
        alignment: int,
    ) -> None:
        self.number = number
        self.parameters = parameters
        first = next(iter(parameters.values()))
        *starts, end = flat_buffers.offsets([p.numel() for p in parameters.values()], alignment)
        self.whole = transport.empty(end + TAIL, first.dtype, first.device).zero_()
        self.flat = self.whole[:end]
        self.views = {
            index: self.flat[start:].as_strided(parameter.shape, _torch.dense_strides(parameter))
            for (index, parameter), start in zip(parameters.items(), starts, strict=True)
        }
        self.gradients = Gradients(
            names=[names[index] for index in parameters],
            parameters=list(parameters.values()),
            tensors=list(self.views.values()),
            flat=self.flat,
        )
        self._places = [(t.shape, t.stride(), t.storage_offset()) for t in self.views.values()]
        self._addresses = [view.data_ptr() for view in self.views.values()]
        self._names = dict(zip(parameters, self.gradients.names, strict=True))
        ends = [start + p.numel() for start, p in zip(starts, parameters.values(), strict=True)]
        gaps = [i for stop, start in zip(ends, [*starts[1:], end], strict=True) for i in range(stop, start)]
        self._gaps = torch.tensor(gaps, dtype=torch.int64, device=first.device)
        self._one_by_one = first.is_cpu and end >= _WORTH_A_CALL * len(parameters)
        self.waits_for_end = False  # whether it leaves only after backward, since a gradient once came late
        self.uses_to_schedule = 1  # reductions in a row that must use it; see Note [The schedule]
        # The state of the current backward pass:
        self.unpacked: list[int] = []  # gradients that wait in `.grad` to be packed
        self.missing = 0  # gradients that are yet to come
        self.is_written = False  # whether this pass has written to it
        self.launched = False

    @functools.cached_property
    def tail(self) -> memoryview:
        """The spare elements at the end, for a header. The bucket must be float32 or float64, on the CPU."""
        return self.whole[len(self.flat) :].numpy().data

    def reset(self) -> None:
        """Get ready for a new backward pass."""
        self.unpacked = []
        self.gradients.corrected.clear()
        self.missing = len(self.views) + self.waits_for_end
        self.is_written = self.launched = False
        if list(map(torch.Tensor.data_ptr, self.gradients.tensors)) != self._addresses:
            # `p.grad.data = ...` has pointed a view elsewhere. Bring it back, values and all.
            for view, place in zip(self.gradients.tensors, self._places, strict=True):
                view.data = self.whole.as_strided(*place).copy_(view)

    def begin_writing(self, set_aside: dict[int, torch.Tensor]) -> None:
        """Before a pass first writes here, copy out the earlier gradients that live in this bucket."""
        if self.is_written:
            return
        self.is_written = True
        first = self.gradients.parameters[0]
        if first.dtype != self.flat.dtype or first.device != self.flat.device:
            raise AbreastError(
                f"{self.gradients.names[0]} became {first.dtype} on {first.device} after training began; "
                "cast and move the model before preparing it"
            )
        if not set_aside:
            return
        for index, view in self.views.items():
            earlier = set_aside.get(index)
            if earlier is not None and not earlier.is_sparse and earlier.data_ptr() == view.data_ptr():
                set_aside[index] = view.clone()

    def pack(
        self,
        gradients: dict[int, torch.Tensor],
        scale: Scalar,
        filled: set[int],
        residuals: Residuals | None = None,
    ) -> None:
        """Add scaled gradients to their views. Views that are not `filled` are overwritten."""
        if isinstance(scale, torch.Tensor):
            self._pack_scaled_on_device(gradients, scale, filled)
            return
        new = [index for index in gradients if index not in filled]
        if len(new) < len(gradients):
            again = [index for index in gradients if index in filled]
            _torch.foreach_add_([self.views[i] for i in again], [gradients[i] for i in again], alpha=scale)
        if len(new) == 1 and residuals and (name := self._names[new[0]]) in residuals:
            residuals.write_corrected(self.gradients, name, gradients[new[0]], scale, self.views[new[0]])
        elif len(new) == 1 or self._one_by_one:
            for index in new:
                torch.mul(gradients[index], scale, out=self.views[index])
        elif new:
            views = [self.views[index] for index in new]
            _torch.foreach_copy_(views, [gradients[index] for index in new])
            if scale != 1:
                _torch.foreach_mul_([self.flat] if len(new) == len(self.views) else views, scale)
        filled.update(new)

    def _pack_scaled_on_device(
        self, gradients: dict[int, torch.Tensor], scale: torch.Tensor, filled: set[int]
    ) -> None:
        if len(gradients) == len(self.views) > _FEW and filled.isdisjoint(gradients):
            _torch.foreach_copy_([self.views[index] for index in gradients], list(gradients.values()))
            self.flat.mul_(scale)
        else:
            for index, gradient in gradients.items():
                if index in filled:
                    self.views[index].addcmul_(gradient, scale)
                else:
                    torch.mul(gradient, scale, out=self.views[index])
        filled.update(gradients)

    def zero_unfilled(self, filled: set[int]) -> None:
        if not filled.issuperset(self.views):
            for index in self.views.keys() - filled:
                self.views[index].zero_()

    def zero_gaps(self) -> None:
        """Zero the padding between tensors, in which a compressor may have left anything."""
        self.flat.index_fill_(0, self._gaps, 0)
