"""Working out the gradient that each of a worker's sums has in the global batch's loss.

A hook gives it to the sum in backward; see Note [Seeds] in watch/terms.py. The pass as a whole is weighted by
its number of rows, so that a gradient which bypasses the sums counts as that of a mean.
"""

import torch

from abreast._util.scalars import Scalar
from abreast.loss.exchange import Pooled
from abreast.loss.parts import Part, is_shared
from abreast.loss.weights import Weighing

_OUT_OF_PROPORTION = (
    "the loss is more than one sum over one divisor, and its counts are not in proportion in all "
    "micro-batches, whose later ones an earlier backward pass cannot know; call run.backward once for each "
    "term, leave micro_batch_size out, or train on loader.steps(chunk_size=...), where each chunk's loss is "
    "its own"
)


def ahead_of_the_end(part: Part) -> Weighing:
    """Weigh a micro-batch that is not its window's last, by what `Part.apply_early` has chosen."""
    factors = {key: factor / (part.rows or 1) for key, factor in (part.applied or {}).items()}
    return Weighing(part.rows, factor=part.rows, seeds=part.seeds(factors, {}))


def among_batches(pooled: Pooled, part: Part | None, alone: Weighing) -> Weighing:
    """Weigh a share of one of several batches, of which the window takes the mean or the sum."""
    weighing = Weighing(alone.weight, alone.own, alone.summed, alone.claims)
    return _seeded(weighing, pooled, part, 1.0 if alone.summed else pooled.weight)


def at_the_end(pooled: Pooled, part: Part | None, earlier: list[Part]) -> Weighing:
    """Weigh a whole share, or the last micro-batch, which sets the divisor for the `earlier` ones."""
    weighing = Weighing(0.0 if part is None else part.rows)
    if pooled.unit is None or pooled.first is None:
        return _seeded(weighing, pooled, part, pooled.rows)
    tensor = (pooled.unit / pooled.factors[pooled.first].flatten()[0]).nan_to_num(0, 0, 0)
    doubtful = [other for other in earlier if other.rows and not other.has_only(pooled.first)]
    conditions = [(_is_in_proportion(other, pooled, tensor), _OUT_OF_PROPORTION) for other in doubtful]
    divisor = tensor if pooled.is_on_device else tensor.item()
    return _seeded(weighing._replace(divisor=divisor, conditions=conditions), pooled, part, divisor)


def _seeded(weighing: Weighing, pooled: Pooled, part: Part | None, divisor: Scalar) -> Weighing:
    """Seed a part's sums so that they have their slopes once the window has been divided by `divisor`."""
    if part is None or not part.rows:
        return weighing._replace(factor=0.0)
    is_alike = part.checksum == pooled.outline  # or else its shared tensors may have other places
    factors = {
        key: pooled.factors[key] * (divisor / part.rows)
        for key, leaf in part.leaves.items()
        if key in pooled.factors and (is_alike or not is_shared(leaf))
    }
    return weighing._replace(factor=part.rows, seeds=part.seeds(factors, pooled.means))


def _is_in_proportion(part: Part, pooled: Pooled, divisor: torch.Tensor) -> torch.Tensor:
    """Say whether an earlier micro-batch has multiplied its sums as the global batch's slopes want."""
    agree = [torch.ones((), dtype=torch.bool, device=divisor.device)]
    for key, applied in (part.applied or {}).items():
        wanted, value = pooled.factors[key] * divisor, part.leaves[key].value.to(divisor.device)
        tolerance = 1e-7 if value.dtype == torch.float64 else 1e-4
        is_close = (wanted - applied).abs() <= tolerance * wanted.abs()
        agree.append((is_close | (value.nan_to_num() == 0)).all())  # a sum of nothing has no gradient
    return torch.stack(agree).all()
