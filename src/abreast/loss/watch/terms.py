"""Terms: sums over a share's rows, and the formulas that a script makes of them.

Note [Seeds]: a worker's formula is worked out on its own sums, so autograd would bring each sum a slope that
is not the global batch's. A hook on the sum therefore replaces that gradient by the leaf's `seed`, where one
is set. The graph owns the hook, and no term holds a node, so a term that is kept keeps no graph alive.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from abreast._util.scalars import Scalar
from abreast.loss.batches import NO_BATCH, Origin
from abreast.loss.watch.sites import Site

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # a tensor's offset, shape and strides

# The `items` of means whose counts the shapes alone decide.
REGULAR = "equally many for each sample"
IRREGULAR = "more for some samples than for others"
BY_NUMBER = "counted by the script"


class Kind(enum.Enum):
    SUM = enum.auto()  # the workers' values add up
    MEAN = enum.auto()  # they do once each is multiplied by its count
    SHARED = enum.auto()  # it comes from no samples, so all workers have it alike


class Evidence(enum.IntEnum):
    """What speaks for a Python number being a count of the share's items."""

    NONE = enum.auto()
    DOUBTFUL = enum.auto()  # it could be made from a length that the script has read
    LIKELY = enum.auto()  # it is such a length
    CERTAIN = enum.auto()  # it was followed from one


class Number(NamedTuple):
    """A Python number in a formula, which is a constant or else a count."""

    value: float
    site: Site
    origin: Origin
    evidence: Evidence = Evidence.NONE
    power: int = 0  # if it is a count: 1, or -1 for one over a count
    counts: Mapping[str, float] = {}  # those that the script had read by then, by where
    role: str = "mul"  # the operator that it goes into

    @property
    def degree(self) -> int:
        return self.power if self.evidence is Evidence.CERTAIN else 0


class Slot(NamedTuple):
    """Stands for one of a formula's inputs, among its operator's arguments."""

    number: int


@dataclass(frozen=True)
class Aten:
    """Names one of torch's operators, so that another worker can apply it too."""

    name: str
    overload: str

    def __call__(self, first: Any, *args: Any, **kwargs: Any) -> Any:
        if self.name == "_to_copy":  # a formula is worked out on one device, in one type of float
            dtype = kwargs.get("dtype") or first.dtype
            return first if dtype.is_floating_point and first.is_floating_point() else first.to(dtype)
        is_in_place = self.name.endswith("_")
        return _find_operator(self.name, self.overload)(
            first.clone() if is_in_place else first, *args, **kwargs
        )


@functools.cache
def _find_operator(name: str, overload: str) -> Callable[..., Any]:
    return getattr(getattr(torch.ops.aten, name), overload)  # type: ignore[no-any-return]


class Term:
    """A tensor that is pooled from the rows of a share."""

    size = 1  # the terms that it is made of, itself included
    degree = 0  # it grows with this power of the batch's size
    is_additive = False  # whether the workers' values add up to the global batch's
    is_learned = False  # whether parameters went into it
    is_own = False  # whether it was made inside `per_worker()`
    is_global = False  # whether a backward pass has given it the global batch's value
    is_retained = False  # whether that pass has kept its graph
    was_pooled = False  # whether the script has given it to a metric
    choices_before = 0  # that the function which made it had made by then, on values of the share
    born = (0, 0)  # the number of batches and of optimizer steps before it
    real: torch.Tensor | None = None  # its value without fillers, where only some of its batches are such
    unhooked: "Leaf | None" = None  # the leaf whose gradient its tensor gets, until that has its hook
    home: "tuple[weakref.ref[torch.UntypedStorage], Layout, torch.dtype] | None" = None

    def __init__(self, origin: Origin, site: Site, has_graph: bool) -> None:
        self.origin = origin
        self.site = site
        self.has_graph = has_graph

    @property
    def is_held(self) -> bool:
        """Whether the script still has this term's tensor, and so could read it."""
        return self.home is not None and self.home[0]() is not None

    def hook(self, tensor: torch.Tensor) -> None:
        """Hook the tensor that holds this term, before anything else is done with it. See Note [Seeds]."""
        if self.unhooked is not None and tensor.grad_fn is not None:
            tensor.register_hook(self.unhooked.replace_gradient)  # type: ignore[no-untyped-call]
            self.unhooked = None

    def overwrite(self, value: Scalar, tensor: torch.Tensor | None) -> None:
        """Put a value into this term's tensor, if that is still alive. `tensor` spares finding it."""
        if tensor is None:
            if self.home is None or (storage := self.home[0]()) is None:
                return
            _, (offset, shape, strides), dtype = self.home
            tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
        if not isinstance(value, torch.Tensor):
            tensor.data.fill_(value)
        elif value.numel() == tensor.numel():
            tensor.data.copy_(value.detach().reshape(tensor.shape))


class Leaf(Term):
    """A reduction over rows, or something that all workers share.

    Its `value` is what its tensor holds, times `multiplier` and to the `power`.
    """

    count: Scalar = 1.0  # of a mean
    items: Hashable = None  # names what a mean is over; means with equal names have counts in proportion
    other_axes: tuple[int, ...] | None = None  # the sizes of a mean's input beside its one row per sample
    multiplier: Scalar = 1.0  # undoes what the rows were multiplied by before they were summed
    divided_by: float | None = None  # a likely count, which would make a sum of rows that it divides a mean
    power = 1.0
    full_count: int | None = None  # of a cross-entropy, if it ignores no target
    is_flat_when_empty = False  # whether a count of 0 gives a gradient of 0, and not of NaN
    is_declared = False  # whether it is one of torch's losses with reduction="sum"
    zeroed: Term | None = None  # what was multiplied by 0 to give it, as to keep a graph alive
    is_blank = False  # of a shared one: whether it was made just now, for the script to fill or add to
    may_be_count = False  # of a shared one: whether it may have been made from the share's size, unseen
    is_hidden = False  # whether nobody has seen how it was computed
    conditions: Sequence[torch.Tensor] = ()  # without which the leaf is not what it is taken for
    seed: torch.Tensor | None = None

    def __init__(self, kind: Kind, value: torch.Tensor, origin: Origin, site: Site, has_graph: bool) -> None:
        super().__init__(origin, site, has_graph)
        self.kind = kind
        self.value = value
        self.degree = self.is_additive = kind is Kind.SUM
        self.unhooked = self if has_graph else None

    @classmethod
    def shared(cls, tensor: torch.Tensor, site: Site) -> "Leaf":
        has_graph = tensor.requires_grad and torch.is_grad_enabled()
        leaf = cls(Kind.SHARED, tensor.detach().clone(), NO_BATCH, site, has_graph)
        leaf.is_additive = True  # as what a total starts from
        leaf.hook(tensor)
        return leaf

    def replace_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else self.seed


class Formula(Term):
    """An operator that was applied to terms and numbers."""

    def __init__(
        self,
        name: str,
        operator: Callable[..., Any],
        args: Sequence[Any],
        inputs: Sequence[Term | Number],
        site: Site,
        kwargs: Mapping[str, Any] | None = None,
        output: int | None = None,
    ) -> None:
        """`args` has a `Slot` for each of the `inputs`. `output` chooses among several results."""
        terms = [term for term in inputs if isinstance(term, Term)]
        origin = NO_BATCH
        for term in terms:
            origin = origin.merged(term.origin, joins=True)
            self.size += term.size
            self.is_learned |= term.is_learned
        has_graph = name != "detach" and torch.is_grad_enabled() and any(term.has_graph for term in terms)
        super().__init__(origin, site, has_graph)
        self.name = name  # the operator's, the same whether or not it works in place
        self.operator = operator
        self.args = args
        self.kwargs = kwargs or {}
        self.inputs = inputs
        self.output = output
        self.degree = degree_of(name, [each.degree for each in inputs])
        self.is_additive = name in ADDING and all(term.is_additive for term in terms)


COPYING = frozenset({"clone", "_to_copy", "detach", "view"})
ADDING = COPYING | {"add", "sub", "rsub", "neg", "sum", "stack", "cat", "write", "copy"}


def degree_of(name: str, degrees: Sequence[int]) -> int:
    if name == "mul":
        return sum(degrees)
    if name == "div":
        return degrees[0] - sum(degrees[1:])
    return -degrees[0] if name == "reciprocal" else max(degrees)


def apply(name: str, site: Site, *inputs: Term | Number) -> Formula:
    """Make the formula for one of torch's functions of these inputs."""
    return Formula(name, getattr(torch, name), [Slot(n) for n in range(len(inputs))], inputs, site)


def beside(term: Term, others: Sequence[Term]) -> Formula:
    """Make a formula that equals `term`, and in which the others are worked out too."""
    return Formula("beside", _first, [Slot(n) for n in range(1 + len(others))], [term, *others], term.site)


def _first(value: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return value


def view(whole: torch.Tensor, layout: Layout, part: Layout) -> torch.Tensor:
    """Return what a view with the layout `part` shows of a tensor with this `layout`."""
    return _laid_out(whole, layout).as_strided(part[1], part[2], part[0])


def write(whole: torch.Tensor, value: torch.Tensor, layout: Layout, part: Layout) -> torch.Tensor:
    """Return a tensor with this `layout` as it is once `value` has been written into its view `part`."""
    memory = _laid_out(whole, layout).to(torch.result_type(whole, value))
    memory.as_strided(part[1], part[2], part[0]).copy_(value)
    return memory.as_strided(layout[1], layout[2], layout[0])


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    offset, shape, strides = layout
    memory = tensor.new_zeros(
        offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    )
    memory.as_strided(shape, strides, offset).copy_(tensor)
    return memory
