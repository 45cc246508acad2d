"""A loss over the whole global batch, with the memory of one micro-batch.

A first pass encodes every micro-batch without a graph. The loss over all workers' outputs then gives the
gradient of each output. A second pass encodes again, with the same random numbers, and sends those gradients
back through the model. This is the gradient cache of Gao et al. (2021).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast._torch.graph import leaves_of
from abreast._util import rng, shards
from abreast._util.nested import copy_containers, map_tensors
from abreast._util.progress import Progress
from abreast.comm import Call, Op, WorkerGroup
from abreast.comm.device_gather import all_gather_values
from abreast.data.batch_info import BatchInfo
from abreast.data.loader import MicroBatches
from abreast.data.randomness import LoopGenerators
from abreast.data.seeds import Seeds
from abreast.errors import MismatchError
from abreast.layers.model_layers import ModelLayers
from abreast.loss import weights
from abreast.loss.running_loops import RunningLoops
from abreast.metrics import ordering
from abreast.parallel.strategy import Objection
from abreast.step.batch_tracker import BatchTracker
from abreast.step.controller import StepController
from abreast.step.loss_scale import LossScale

Encode = Callable[[Any], torch.Tensor | Sequence[torch.Tensor]]

_TOLERANCE = 0.01  # between the two passes' outputs, for which torch may choose different kernels
_HALF_TOLERANCE = 0.05
_DEVICE_PERIOD = 64  # calls from one comparison of them to the next, where that waits for a device
_NOT_REPEATABLE = Objection(
    "backward_coupled encoded a batch twice and got different results; encode must leave its batch and the "
    "model as they are, and draw only from the global generators of torch, NumPy and Python"
)


class _Encoded(NamedTuple):
    """What the first pass keeps of one micro-batch."""

    info: BatchInfo
    random_state: rng.State  # before it
    outputs: tuple[torch.Tensor, ...]

    def real_rows(self) -> tuple[torch.Tensor, ...]:
        return tuple(output[: self.info.num_real] for output in self.outputs)


class _WithGradient(torch.autograd.Function):
    """A term of value 0, whose gradient with respect to `tensor` is the given one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return torch.zeros((), dtype=gradient.dtype.to_real(), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, *factors: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient * factors[0], None


@dataclass
class CoupledBackward:
    """The implementation of `Run.backward_coupled`."""

    workers: WorkerGroup
    controller: StepController
    tracker: BatchTracker
    loops: RunningLoops
    layers: ModelLayers
    generators: LoopGenerators
    seeds: Seeds
    progress: Progress
    loss_scale: LossScale | None
    is_half: bool  # whether the run computes in 16 bits
    num_calls: int = 0

    def __call__(
        self, step: MicroBatches, encode: Encode, loss_fn: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        workers = self.workers
        if not isinstance(step, MicroBatches):
            raise TypeError(
                f"backward_coupled got a {type(step).__name__}; give it what `loader.steps(...)` yields"
            )
        encoded = self._encode_without_graph(step, encode)
        own = [(part.real_rows(), part.info.places) for part in encoded if part.info.num_real]
        everyone = all_gather_values(workers, Call(Op.COUPLED), own)
        joined = _join([rows for parts in everyone for rows, _ in parts])
        first_row = sum(len(rows[0]) for parts in everyone[: workers.rank] for rows, _ in parts)
        places = [np.array(places) for parts in everyone for _, places in parts if places is not None]
        order = ordering.order_of(places, list(map(len, places)), "backward_coupled") if places else None
        loss = self._compute_loss(loss_fn, joined if order is None else [column[order] for column in joined])
        # The loss may have parameters of its own, such as a temperature.
        parameters = [leaf for leaf in leaves_of(loss) if not any(leaf is tensor for tensor in joined)]
        # A sharded one is in the graph for show, beside the gathered one that gets its gradient.
        parameters = [leaf for leaf in parameters if not shards.is_sharded(leaf)]
        found = self._gradients_of(loss, [*joined, *parameters])
        gradients, of_parameters = found[: len(joined)], found[len(joined) :]

        compares = not workers.is_stream_ordered or self.num_calls % _DEVICE_PERIOD == 0
        self.num_calls += 1
        for batch, earlier in zip(step, encoded, strict=True):
            self.generators.rewind(earlier.random_state)
            outputs, num_real = _as_tuple(encode(copy_containers(batch))), earlier.info.num_real
            if compares and num_real and not all(map(self._are_close, outputs, earlier.outputs)):
                self.tracker.object_to_next_backward(_NOT_REPEATABLE)
            rows = slice(first_row, first_row + num_real)
            pairs = [
                (output[:num_real], gradient[rows])
                for output, gradient in zip(outputs, gradients, strict=True)
                if gradient is not None
            ]
            if num_real and first_row == 0:  # the loss's own parameters count once
                pairs += [(p, g) for p, g in zip(parameters, of_parameters, strict=True) if g is not None]
            terms = [_WithGradient.apply(*pair) for pair in pairs]
            # With a frozen encoder, this is all that a later micro-batch has of a graph.
            zero = torch.zeros((), device=loss.device, requires_grad=bool(parameters))
            # As a mean over its rows, it pools with the other micro-batches into the sum of all terms.
            part = sum(terms, zero) * (len(joined[0]) / max(num_real, 1))
            self.controller.backward(part, num_real, batch, summed=False, retain_graph=False)
            first_row += num_real
        return loss.detach()

    def _encode_without_graph(self, step: MicroBatches, encode: Encode) -> list[_Encoded]:
        """Encode every micro-batch, and leave the buffers as they were, for the second pass to update."""
        buffers, loops = self.layers.all_buffers, self.loops
        before = [buffer.clone() for buffer in buffers.state_dict()["buffers"]]
        encoded = []
        for batch in step:
            assert loops.current is not None and loops.current.info is not None
            info, random_state = loops.current.info, self.generators.current_state()
            with torch.no_grad():
                outputs = _as_tuple(encode(copy_containers(batch)))
                # A view, such as a first token's state, would keep all that it is a view of.
                encoded.append(_Encoded(info, random_state, map_tensors(torch.clone, outputs)))
        buffers.load_state_dict({"buffers": before})
        with self.workers.fail_together(Call(Op.COUPLED, "checking outputs")):
            for part in encoded:
                _check_outputs(part)
        return encoded

    def _compute_loss(self, loss_fn: Callable[..., torch.Tensor], joined: list[torch.Tensor]) -> torch.Tensor:
        """Compute the loss of the global batch, with the same random numbers on every worker."""
        draws = rng.Interlude(self.workers.device)
        place = (self.progress.steps, self.loops.turn)
        self.generators.stop_sharing()
        draws.begin(rng.derive("coupled", self.seeds.common, *place))
        try:
            with self.layers.on_the_global_batch():
                loss = loss_fn(*joined)
        finally:
            draws.end()
        weights.check_is_scalar(loss)
        weights.check_has_gradient(loss, 1.0)
        return loss

    def _gradients_of(self, loss: torch.Tensor, leaves: list[torch.Tensor]) -> list[torch.Tensor | None]:
        """Return the loss's unscaled gradients with respect to `leaves`, in at least float32."""
        inputs = [tensor for tensor in leaves if tensor.requires_grad]
        scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        found = iter(torch.autograd.grad(loss * scale, inputs, allow_unused=True))
        gradients = [next(found) if tensor.requires_grad else None for tensor in leaves]
        return [None if gradient is None else _widened(gradient) / scale for gradient in gradients]

    def _are_close(self, output: torch.Tensor, earlier: torch.Tensor) -> bool:
        if output.shape != earlier.shape or not _is_differentiable(output):
            return torch.equal(output, earlier)
        is_half = self.is_half or output.element_size() < 4
        gap, size = _widened(output.detach() - earlier).norm(), _widened(earlier).norm()
        return not gap > (_HALF_TOLERANCE if is_half else _TOLERANCE) * size  # NaN is the loss's business


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _check_outputs(part: _Encoded) -> None:
    for output in part.outputs:
        if not isinstance(output, torch.Tensor) or output.shape[:1] != (part.info.length,):
            found = (
                f"the shape {tuple(output.shape)}"
                if isinstance(output, torch.Tensor)
                else f"a {type(output).__name__}"
            )
            raise ValueError(
                f"encode gave {found} for {part.info.length} sample(s); return a tuple of "
                "tensors with one row for each sample, and use anything else, such as a temperature, in "
                "loss_fn"
            )
    if not any(map(_is_differentiable, part.outputs)):
        raise ValueError("encode gave no floating-point tensor; return the model's outputs for the samples")


def _join(parts: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
    shapes = {tuple(tuple(output.shape[1:]) for output in part) for part in parts}
    if len(shapes) != 1:
        raise MismatchError(
            f"encode gave tensors with the shapes {sorted(shapes)} beyond their first axis; make them the "
            "same for all micro-batches, as by padding them to a fixed width"
        )
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return [column.requires_grad_(_is_differentiable(column)) for column in columns]
