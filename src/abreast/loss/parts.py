"""One worker's, or one micro-batch's, part of a loss, and what it tells the other workers of it."""

import functools
import math
import zlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, cast

import torch

from abreast._util.scalars import Scalar
from abreast.loss import claims
from abreast.loss.batches import Origin
from abreast.loss.counts import Entry
from abreast.loss.watch import terms
from abreast.loss.watch.marks import Mixed
from abreast.loss.watch.numbers import Counts
from abreast.loss.watch.program import Key, Program, evaluate
from abreast.loss.watch.terms import COPYING, Evidence, Formula, Kind, Leaf, Number, Term

WEIGHT: Key = ("the weight", 0)
ON_DEVICE = -1.0  # in place of a count that only the device knows

_HIDDEN = (
    "{site} has a loss that was computed out of sight, in a custom function or in compiled code, and is "
    "not known to be one mean or one sum; pass weight= to run.backward, with the count of the items in its "
    "mean, or "
    'reduction="sum". If it has several terms, compute them outside'
)
_UNSEEN_COUNT = (
    "{site} divides a sum by a tensor that may count this worker's samples, but comes from outside torch, as "
    "from a NumPy mask; take its total with run.sum. If it is the same for any batch, give it as a Python "
    "number"
)


class Sum(NamedTuple):
    """What a part says of one of its leaves."""

    value: Any  # a number or a tensor; None where it stays on the device
    size: float | None  # the count of a mean; None for a sum
    shape: tuple[int, ...]
    is_float: bool
    is_shared: bool = False
    has_graph: bool = False
    is_real: bool = True  # and not a filler's
    may_lack: bool = False  # whether a worker that has none of its items may leave it out
    other_axes: tuple[int, ...] | None = None  # as in `Leaf`
    choices: tuple[int, int] = (0, 0)  # how many its function had made before it, and has made in all


class Report(NamedTuple):
    """What a part says of itself."""

    rows: float  # 0 for a filler
    problem: str | None = None
    constants: Hashable = None  # of a simple loss; None for any other
    outline: int = 0  # a checksum of its program's
    sums: Mapping[Key, Sum] = {}
    numbers: Mapping[Key, Entry] = {}
    has_read_a_result: bool = False
    has_found_none: bool = False  # whether the script has read a length or a count of 0
    unit: float | None = None  # if its backward pass is over: what that has multiplied its first sum by


def chain_of(root: Term) -> list[Term] | None:
    """List the terms from a loss down to its leaf, if it is one mean with only constants applied to it.

    Such a loss is *simple*: a weight is all that it needs.
    """
    chain = [root]
    while isinstance(term := chain[-1], Formula):
        first, *others = term.inputs
        is_arithmetic = term.name in ("mul", "div", "add", "sub") and not term.kwargs and len(term.args) == 2
        if not isinstance(first, Term) or not (is_arithmetic or term.name in COPYING or term.name == "neg"):
            return None
        if not all(isinstance(other, Number) and not _may_be_a_count(other, term) for other in others):
            return None
        chain.append(first)
    leaf = chain[-1]
    return chain if isinstance(leaf, Leaf) and leaf.kind is not Kind.SUM and leaf.value.numel() == 1 else None


def _may_be_a_count(number: Number, formula: Formula) -> bool:
    """Say whether a number needs the other workers. The answer must not depend on its value."""
    has_reads = len(number.counts) > 1
    return number.evidence is Evidence.CERTAIN or (
        has_reads and formula.name == "mul" and isinstance(number.value, int)
    )


def constants_of(chain: list[Term]) -> tuple[tuple[str, float], ...]:
    """List a simple loss's operators with their numbers. That of a change of sign is -1."""
    steps = (term for term in chain if isinstance(term, Formula) and term.name not in COPYING)
    return tuple(
        (term.name, last.value if isinstance(last := term.inputs[-1], Number) else -1) for term in steps
    )


class Part:
    """A loss of a share or a micro-batch, which is a piece of the global batch's."""

    def __init__(self, root: Term | Mixed, origin: Origin, counts: Counts) -> None:
        self.root = root
        self.rows = 0.0 if origin.is_filler else origin.rows
        self.chain = chain_of(root) if isinstance(root, Term) else None
        self.applied: dict[Key, Scalar] | None = None  # what its backward pass has multiplied each sum by
        self.weight: Scalar | None = None  # in a window of several batches
        self._choices, self._has_read_a_result = counts.choices, counts.has_read_a_result
        self._is_one_of_several = origin.is_one_of_several
        self._may_have_counted = counts.has_lists or bool(counts.reads)
        self._has_found_none = any(not read.value for read in counts.reads)

    @functools.cached_property
    def program(self) -> Program:
        """The loss's formula, with the terms that have a factor of 0 and that the script may yet print.

        Those are left out where they could differ by worker, or would take part in choosing a divisor.
        """
        assert isinstance(self.root, Term)
        program = Program(self.root)
        if self.chain is not None or self._is_one_of_several:
            return program
        zeroed = [leaf.zeroed for leaf in program.leaves.values() if leaf.zeroed is not None]
        zeroed = [term for term in zeroed if term.is_held and not term.choices_before]
        return Program(terms.beside(self.root, zeroed)) if zeroed else program

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(repr(self.program.outline).encode()) if isinstance(self.root, Term) else 0

    @property
    def leaves(self) -> Mapping[Key, Leaf]:
        return self.program.leaves if isinstance(self.root, Term) else {}

    @property
    def constants(self) -> Hashable:
        """The numbers applied to a single mean that all workers must agree on, or None for any other loss.

        They are those that could be counts. Any other number may be each worker's own random draw.
        """
        if self.chain is None:
            return None
        return tuple(
            own for own in constants_of(self.chain) if self._may_have_counted or isinstance(own[1], int)
        )

    @property
    def is_formula(self) -> bool:
        return self.chain is None

    @property
    def own_leaves(self) -> Collection[Leaf]:
        """The sums, means and shared tensors in the loss. For a single mean, no `Program` is built."""
        return self.leaves.values() if self.chain is None else [cast(Leaf, self.chain[-1])]

    def has_only(self, key: Key) -> bool:
        """Say whether all that its backward pass has multiplied is one number, the sum of this key."""
        return list(self.applied or {}) == [key] and self.leaves[key].value.numel() == 1

    def find_problem(self) -> str | None:
        """Say why this part cannot give the global batch's gradient, if this worker alone can tell."""
        if isinstance(self.root, Mixed):
            return claims.mixed(self.root) if self.rows else None
        for leaf in self.own_leaves:
            if leaf.origin.has_filler and leaf.origin.has_real:
                return claims.unknown_batch("backward")
            if self.rows and leaf.is_hidden:
                return _HIDDEN.format(site=leaf.site)
            if self.rows and leaf.may_be_count and self.program.powers.get(id(leaf)):
                return _UNSEEN_COUNT.format(site=leaf.site)
        return None

    def is_real(self, leaf: Leaf) -> bool:
        return leaf.origin.has_real if leaf.origin.batches else bool(self.rows)

    def count_of(self, leaf: Leaf) -> Scalar | None:
        """Return a leaf's count, or None for a sum. What workers share is a mean over their rows."""
        if is_shared(leaf):
            return self.rows
        if leaf.kind is Kind.MEAN:
            return leaf.count
        return leaf.divided_by if leaf.divided_by is not None and self.program.powers[id(leaf)] else None

    def report(self, has_values: bool) -> Report:
        """Describe the part. Only with `has_values` does it read any tensor."""
        if isinstance(self.root, Mixed):
            return Report(self.rows, self.find_problem())
        program = self.program
        sums = {key: self._describe(leaf, has_values) for key, leaf in program.leaves.items()}
        if self.weight is not None:
            sums[WEIGHT] = Sum(
                float(self.weight) if has_values else None, None, (), True, is_real=bool(self.rows)
            )
        numbers = {
            key: Entry(number.value, program.powers.get(id(number), 0), number.counts, self.rows)
            for key, number in program.numbers.items()
            if (number.origin.has_real if number.origin.batches else self.rows)
        }
        return Report(
            self.rows,
            self.find_problem(),
            self.constants,
            self.checksum,
            sums,
            numbers,
            self._has_read_a_result,
            self._has_found_none,
            self._unit(),
        )

    def _describe(self, leaf: Leaf, has_values: bool) -> Sum:
        count, value = self.count_of(leaf), leaf.value
        if isinstance(count, torch.Tensor):
            count = count.item() if has_values else ON_DEVICE
        is_sent = has_values and (value.numel() == 1 or not is_shared(leaf))
        return Sum(
            (value.item() if value.numel() == 1 else value.double()) if is_sent else None,
            count,
            tuple(value.shape),
            value.is_floating_point() or leaf.kind is Kind.MEAN,
            is_shared(leaf),
            leaf.has_graph and leaf.zeroed is None,
            self.is_real(leaf),
            leaf.kind is not Kind.MEAN or leaf.is_flat_when_empty or leaf.full_count is not None,
            leaf.other_axes,
            (leaf.choices_before, self._choices.get(leaf.site.function, 0)),
        )

    def _unit(self) -> float | None:
        if self.applied is None or not self.rows or not self.applied:
            return None
        first = next(iter(self.applied.values()))
        return first if self.chain is not None and isinstance(first, float) else 1.0

    def apply_early(self) -> dict[Key, Scalar]:
        """Choose what to multiply each sum by, in a micro-batch whose window's totals are still to come.

        One divisor can wait for them. So the first sum gets 1, and the others what this micro-batch's own
        counts give them beside it. What workers share waits for the last micro-batch.
        """
        learning = {key: leaf for key, leaf in self.leaves.items() if leaf.has_graph and not is_shared(leaf)}
        if self.chain is not None:
            factors = (
                {"mul": c, "div": 1 / c if c else 0, "neg": c}.get(name, 1)
                for name, c in constants_of(self.chain)
            )
            self.applied = dict.fromkeys(learning, float(math.prod(factors)))
        elif sum(leaf.value.numel() for leaf in learning.values()) <= 1:
            self.applied = dict.fromkeys(learning, 1.0)
        else:
            values = {key: node.value for key, node in (self.program.leaves | self.program.numbers).items()}
            values |= {key: _widened(leaf.value) for key, leaf in self.leaves.items()}
            _, slopes = differentiate(self.program.steps, values, list(learning))
            counts = {key: self.count_of(leaf) for key, leaf in learning.items()}
            per_sum = {
                key: slope if (n := counts[key]) is None else slope / n for key, slope in slopes.items()
            }
            pivot = next(iter(per_sum.values())).flatten()[0]
            self.applied = {key: (slope / pivot).nan_to_num(0, 0, 0) for key, slope in per_sum.items()}
        return self.applied

    def seeds(
        self, factors: Mapping[Key, Scalar], means: Mapping[Key, bool]
    ) -> list[tuple[Leaf, torch.Tensor]]:
        """Turn what each sum is to be multiplied by into the gradients of the leaves. See Note [Seeds]."""
        seeds = []
        for key, leaf in self.leaves.items():
            if not leaf.has_graph or leaf.zeroed is not None:
                continue
            value, count = leaf.value, self.count_of(leaf) if means.get(key, True) else None
            if key not in factors or not self.is_real(leaf):
                seeds.append((leaf, torch.zeros_like(value)))
                continue
            seed = factors[key] * (1.0 if count is None else count) * leaf.multiplier
            seed = seed.to(value.device) if isinstance(seed, torch.Tensor) else torch.full_like(value, seed)
            if leaf.power != 1:
                seed = seed * leaf.power * value ** (1 - 1 / leaf.power)
            seeds.append((leaf, seed))
        return seeds


def is_shared(leaf: Leaf) -> bool:
    """Say whether a leaf is averaged over workers, as a hand-made sum over data of no loader is too."""
    return leaf.kind is Kind.SHARED or (
        leaf.kind is Kind.SUM and not (leaf.origin.batches or leaf.is_declared)
    )


def differentiate(
    steps: Any, inputs: dict[Key, Any], keys: list[Key]
) -> tuple[list[Any], dict[Key, torch.Tensor]]:
    """Work a formula out, and return each step's result and the formula's slopes in some of its inputs."""
    with torch.enable_grad():
        wanted = {key: inputs[key].detach().requires_grad_() for key in keys}
        values = evaluate(steps, inputs | wanted)
        if not (wanted and values[-1].requires_grad):
            return values, {key: torch.zeros_like(value) for key, value in wanted.items()}
        slopes = torch.autograd.grad(values[-1].sum(), list(wanted.values()), materialize_grads=True)
    return values, dict(zip(keys, slopes, strict=True))


def _widened(value: torch.Tensor) -> torch.Tensor:
    if not value.is_floating_point():
        return value
    return value.to(torch.float64 if value.is_cpu else torch.promote_types(value.dtype, torch.float32))
