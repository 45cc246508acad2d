"""Where data crosses between torch and Python: making tensors, and reading their sizes and values."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from abreast._util.nested import tensors_in
from abreast.loss.batches import Origin
from abreast.loss.watch import numbers, rules, sums
from abreast.loss.watch.facts import words
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, follows_share, is_plain
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.sites import Site, is_called_by_torch
from abreast.loss.watch.terms import Kind, Leaf, Term

SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__"})
READS = words("item __float__ __int__ __index__ __bool__ __format__ __repr__ tolist numpy __array__")
FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_RANDOM = frozenset({"rand", "randn", "randint", "normal"})
_FILLED = words("zeros ones empty full arange eye randperm new_zeros new_ones new_empty new_full")
_ELEMENT_BY_ELEMENT = words("sub __sub__ __rsub__ add __add__ mul __mul__ mse_loss l1_loss dist")
SPREADING = words("expand expand_as broadcast_to repeat tile")
DRAWS = _RANDOM | words(
    "randperm rand_like randn_like randint_like bernoulli multinomial poisson gumbel_softmax"
)
DRAWS |= words("normal_ uniform_ random_ bernoulli_ exponential_ dropout dropout1d dropout2d dropout3d rrelu")
DRAWS |= words("alpha_dropout feature_alpha_dropout _standard_gamma _sample_dirichlet binomial")
FACTORIES = FROM_PYTHON | _RANDOM | _FILLED


def mark_new(
    scene: Scene, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.Tensor
) -> torch.Tensor:
    """Mark a new tensor. It is rows if a length has sized it, or if it holds the batch's own objects."""
    current, sizes = scene.current, _sizes_in(args[name.startswith("new_") :], kwargs)
    is_sized = result.shape[:1] == (current.size,)
    mark: Mark = Common.FRESH
    if name == "randperm" or (
        name == "randint" and any(isinstance(n, int) and n == current.size > 1 for n in args)
    ):
        mark = Common.SHUFFLED
    elif name in FROM_PYTHON:
        if sizes and result.numel() == 1 and (count := as_count(scene, sizes[0], result)) is not None:
            return count.view(result.shape)
        if is_sized and scene.may_have_made_rows:
            mark = Rows(current, 0 if result.ndim > 1 else None)
        elif any(isinstance(size, numbers.Length) for size in sizes):
            mark = Common.SIZED
    elif (axis := axis_of_length(scene, sizes[: result.ndim])) is not None:
        mark = Rows(current, axis, holds_positions=name == "arange")
    elif name in _RANDOM and is_sized:
        mark = Rows(current, None)
    scene.counts.note_arguments(args)
    scene.marks.set(result, mark)
    return result


def with_rows_marked(scene: Scene, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Mark the arguments of a call that the script has made from the share unseen, by way of NumPy or lists.

    Those have the share's size, and are either indices, which become a tensor, or from `torch.from_numpy`.
    """
    batches = sorted(scene.current.batches, key=lambda batch: batch.number)
    newest = {batch.info.length: Origin.of(batch) for batch in batches}  # of each size
    for tensor in tensors_in(args):
        if _is_from_numpy(tensor) and len(tensor) in newest and scene.marks.get(tensor) is None:
            scene.marks.set(tensor, Rows(newest[len(tensor)], 0 if tensor.ndim > 1 else None))
    if name in _ELEMENT_BY_ELEMENT and len(pair := tensors_in(args)) == 2 and pair[0].shape == pair[1].shape:
        for weights, other in (pair, pair[::-1]):
            if _is_of_weights(scene, weights) and _is_from_numpy(other):  # as a file of earlier weights is
                scene.marks.remove(other)
    if name != "__getitem__" or not _are_indices(args[1]) or follows_share(scene.marks.get(args[0])):
        return args
    if (origin := newest.get(len(args[1]))) is None or (args[0].requires_grad and type(args[1]) is list):
        return args
    scene.marks.set(indices := torch.tensor(np.ascontiguousarray(args[1])), Rows(origin, 0))
    return args[0], indices


def _is_from_numpy(tensor: torch.Tensor) -> bool:
    is_data = tensor.ndim > 0 and is_plain(tensor) and not tensor.requires_grad
    return is_data and not tensor.untyped_storage().resizable()


def _is_of_weights(scene: Scene, tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and (tensor.is_leaf or scene.marks.get(tensor) is Common.SEEN)


def _are_indices(index: object) -> bool:
    if isinstance(index, np.ndarray):
        return index.ndim > 0 and index.dtype.kind == "i"
    return isinstance(index, (list, range)) and all(isinstance(n, (int, np.integer)) for n in index)


def around_draw(
    scene: Scene, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """Give a draw the numbers that it needs in a script with `run.share`. See Note [Draws around a share]."""
    sharer, current, tensors = scene.sharer, scene.current, tensors_in(args)
    if tensors:
        marks = (scene.marks.get(tensor) for tensor in tensors)
        is_for_share = any(isinstance(mark, (Rows, Term, Mixed)) and mark.origin.is_given for mark in marks)
        return sharer.around_draw(is_for_share, 0)
    sizes = _sizes_in(args, kwargs)
    first = sizes[0] if sizes and isinstance(sizes[0], int) else 0
    has_read_length = any(read.value == current.size for read in scene.counts.reads)
    is_multiple = has_read_length and not (first % (current.size or 1) or sharer.is_global_size(first))
    is_kept_length = first == current.size and not sharer.is_global_size(first)
    is_kept_length &= any(read.value == first and not read.is_tracked for read in scene.counts.reads)
    is_for_share = current.is_given and (is_kept_length or axis_of_length(scene, sizes) is not None)
    picks_a_batch = name == "randperm" or (
        name == "randint" and 1 < first != current.size and not is_multiple
    )
    return sharer.around_draw(is_for_share, None if picks_a_batch else first)


def _sizes_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    return next((arg for arg in (*args, kwargs.get("size")) if isinstance(arg, (tuple, list))), args)


def mark_of_common(
    scene: Scene,
    name: str,
    inputs: Sequence[torch.Tensor],
    marks: Sequence[Mark | None],
    output: torch.Tensor,
) -> Common | Rows | None:
    """Return the mark of what a call has made of tensors that are not known to come from a share."""
    is_by_sample = name == "stack" and output.shape[:1] == (len(inputs),) == (scene.current.size,)
    if is_by_sample and scene.may_have_made_rows and not (output.requires_grad or any(marks)):
        return Rows(scene.current, 0)  # the script has loaded them itself, as by the offsets in its batch
    if name in ("roll", "flip") and not output.is_floating_point():
        return Common.SHUFFLED
    for passed in (Common.GATHERED, Common.SHUFFLED, Common.SIZED):
        if passed in marks and not (passed is Common.SIZED and output.requires_grad):
            return passed
    is_sized = inputs[0].shape[:1] == (scene.current.size,) and not scene.may_mix(scene.current)
    if name in ("sum", "count_nonzero") and is_sized and not output.requires_grad:
        return Common.SIZED
    if all(mark is Common.FRESH for mark in marks):
        return Common.FRESH
    return None if output.grad_fn is None else Common.SEEN


def axis_of_length(scene: Scene, sizes: Sequence[Any]) -> int | None:
    """Find the one among a new tensor's sizes that is a length of the share."""
    lengths = [dim for dim, size in enumerate(sizes) if isinstance(size, numbers.Length)]
    if (
        not lengths
        and sizes
        and isinstance(sizes[0], int)
        and scene.counts.was_just_read(scene.site, sizes[0])
    ):
        lengths = [0]
    return lengths[0] if len(lengths) == 1 and scene.current.batches else None


def spread(scene: Scene, args: tuple[Any, ...]) -> Rows | None:
    """Return the mark of a shared tensor that is expanded or repeated, if that is for each sample."""
    if len(args) < 2:
        return None
    source, like = args[:2]
    if isinstance(like, torch.Tensor):
        rows = scene.marks.get(like)
        if not isinstance(rows, Rows) or rows.axis is None:
            return None
        rows = rows._replace(is_learned=False, holds_positions=False, is_total=False, scale=())
    else:
        sizes = like if isinstance(like, (tuple, list)) else args[1:]
        axis = axis_of_length(scene, sizes) if len(sizes) >= source.ndim else None
        if axis is None:
            return None
        like, rows = sizes, Rows(scene.current, axis)
    assert rows.axis is not None
    own_axis = rows.axis - (like.ndim if isinstance(like, torch.Tensor) else len(like)) + source.ndim
    is_new = own_axis < 0 or source.shape[own_axis] == 1
    return rows._replace(is_learned=source.requires_grad) if is_new else None


def as_count(scene: Scene, number: object, like: torch.Tensor) -> torch.Tensor | None:
    """Turn a number that is known to count the share's items into a tensor that is marked as a sum."""
    current = scene.current
    if not (current.batches and isinstance(number, (int, float))):
        return None
    if getattr(number, "power", 0) != 1 and not scene.counts.was_just_read(scene.site, number):
        return None
    count = like.new_full((), number)
    origin = current._replace(is_known=len(current.batches) == 1 and not current.is_joined)
    scene.marks.set(count, scene.born(Leaf(Kind.SUM, count.clone(), origin, scene.site, has_graph=False)))
    return count


def measured(
    scene: Scene, site: Site, name: str, tensor: torch.Tensor, rows: Rows, dim: int, size: Any
) -> Any:
    """Return the size of rows as a length that can be followed. See Note [Counts].

    `size` is what torch has answered, to the call of this `name` on the axis `dim`.
    """
    counts, is_shape, is_total = scene.counts, isinstance(size, torch.Size), name in ("numel", "nelement")
    if rows.is_selected:
        counts.note_choice(site)
    if rows.samples is not None or (rows.axis is None and not is_total):
        if tensor.ndim and not dim % tensor.ndim:
            counts.note_sample(site, size[0] if is_shape else size)
        return size
    axis = rows.axis or 0
    if not (is_shape or is_total or dim % tensor.ndim == axis):
        return size
    value = size[axis] if is_shape else size
    elements = size.numel() if is_shape else 0
    if name != "size" or not is_called_by_torch():  # as in `vmap`, which is no sign of a count in the loss
        counts.note(
            site, value, is_tracked=name != "__len__", is_rows=not rows.is_selected, elements=elements
        )
    length = numbers.tracked(value, 1, counts)
    return torch.Size((*size[:axis], length, *size[axis + 1 :])) if is_shape else length


def mark_of_read(scene: Scene, tensor: torch.Tensor) -> Rows | Term | Mixed | None:
    """Return the mark of a tensor whose value the script reads, if it comes from a share."""
    mark = scene.mark_of(tensor)
    if isinstance(mark, Rows) and mark.is_total:
        total = Rows(mark.origin, None, is_learned=mark.is_learned)
        return sums.term_for(scene, rules.Pooling(Kind.SUM, total, tensor.shape), tensor, has_graph=False)
    return None if isinstance(mark, Common) else mark
