"""A formula as a list of steps, which can be worked out again on other sums, also by another worker."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from abreast.loss.watch.terms import Evidence, Formula, Kind, Leaf, Number, Slot, Term, degree_of

Key = tuple[str, int]
"""Names a leaf or a number alike on all workers: its line, and how many came from there before."""

Node = Term | Number

_TITLES: dict[Kind | str, str] = {Kind.SUM: "sum", Kind.MEAN: "mean", Kind.SHARED: "tensor"}
_TITLES |= {"mul": "factor", "div": "divisor", "add": "number", "sub": "number", "rsub": "number"}


class Step(NamedTuple):
    """Either one of a formula's inputs, which has a `key`, or an operator on the results of earlier steps."""

    key: Key | None = None
    operator: Callable[..., Any] | None = None
    inputs: tuple[int, ...] = ()
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    output: int | None = None


class Program:
    """The terms and numbers of a formula, each after those that it is made of."""

    def __init__(self, root: Term) -> None:
        self.root = root
        self.nodes: list[Node] = []
        self.steps: list[Step] = []
        self.leaves: dict[Key, Leaf] = {}
        self.numbers: dict[Key, Number] = {}
        self.places: dict[int, int] = {}  # of the nodes, by their ids
        seen, waiting = Counter[str](), list[Node]([root])
        while waiting:
            node = waiting[-1]
            inputs = node.inputs if isinstance(node, Formula) else ()
            if missing := [each for each in inputs if id(each) not in self.places]:
                waiting += reversed(missing)
            elif id(waiting.pop()) not in self.places:
                self.places[id(node)] = len(self.nodes)
                self.nodes.append(node)
                self.steps.append(self._step_for(node, seen))

    def _step_for(self, node: Node, seen: Counter[str]) -> Step:
        if isinstance(node, Formula):
            inputs = tuple(self.places[id(each)] for each in node.inputs)
            return Step(None, node.operator, inputs, node.args, node.kwargs, node.output)
        assert isinstance(node, (Leaf, Number))
        name = f"the {_TITLES[node.kind if isinstance(node, Leaf) else node.role]} at {node.site.name}"
        key, seen[name] = (name, seen[name]), seen[name] + 1
        if isinstance(node, Leaf):
            self.leaves[key] = node
        elif isinstance(node, Number):
            self.numbers[key] = node
        return Step(key)

    @property
    def outline(self) -> Hashable:
        """What is equal for two programs just if they compute the same from their inputs."""
        return tuple(
            (node.name, step.inputs, repr(step.args)) if isinstance(node, Formula) else step.key
            for node, step in zip(self.nodes, self.steps, strict=True)
        )

    @functools.cached_property
    def own_values(self) -> list[Any]:
        """Each node's value on this worker."""
        inputs = {key: node.value for key, node in (self.leaves | self.numbers).items()}
        return evaluate(self.steps, inputs)

    @functools.cached_property
    def powers(self) -> dict[int, int | None]:
        """Say of numbers, by their ids, with which power each is a count, or None if that is in doubt.

        A number that only looks like a count is one if the loss would otherwise grow with the batch. The same
        goes for a leaf's `divided_by`, and for a divisor made of a leaf that `may_be_count`.
        """
        powers: dict[int, int | None] = {}
        outside = {id(self.root): 0}  # the degree of all that a term is multiplied by; absent in a divisor
        for node in reversed(self.nodes):
            if isinstance(node, Leaf) and node.divided_by is not None:
                powers[id(node)] = int(outside.get(id(node), -1) >= 0)
            if not isinstance(node, Formula):
                continue
            is_product = node.name in ("mul", "div")
            grows = id(node) in outside and min(outside[id(node)], 0) + node.degree > 0
            for number in (each for each in node.inputs if isinstance(each, Number)):
                powers[id(number)] = _power_of(number, node, grows) if is_product else number.degree
            if node.name == "div" and grows:
                powers |= dict.fromkeys(map(id, _unseen_counts(node.inputs[-1])), 1)
            degrees = [
                powers.get(id(each)) or 0 if isinstance(each, Number) else each.degree for each in node.inputs
            ]
            for place, each in enumerate(node.inputs):
                if id(node) in outside and not (node.name == "div" and place):
                    others = degree_of(node.name, degrees) - degrees[place] if is_product else 0
                    outside.setdefault(id(each), outside[id(node)] + others)
        return powers

    def match(self, steps: Sequence[Step], values: Sequence[Any]) -> list[tuple[Node, Any]]:
        """Pair the nodes with the results of those of another worker's steps that compute the same."""
        if steps is self.steps:
            return list(zip(self.nodes, values, strict=True))
        known = dict(zip(_meanings(steps), values, strict=True))
        return [
            (node, known[own])
            for node, own in zip(self.nodes, _meanings(self.steps), strict=True)
            if own in known
        ]


def _meanings(steps: Sequence[Step]) -> list[int]:
    meanings: list[int] = []
    for step in steps:
        meanings.append(
            hash((step.key, step.operator, repr(step.args), *(meanings[place] for place in step.inputs)))
        )
    return meanings


def _unseen_counts(node: Node) -> list[Leaf]:
    if isinstance(node, Formula):
        return [leaf for each in node.inputs for leaf in _unseen_counts(each)]
    return [node] if isinstance(node, Leaf) and node.may_be_count else []


def _power_of(number: Number, product: Formula, grows: bool) -> int | None:
    if number.evidence is Evidence.LIKELY:
        return number.power if grows else 0
    if number.evidence is Evidence.DOUBTFUL:
        if not product.origin.batches:  # of what all workers share, so its growth tells nothing
            return None
        is_factor = product.name == "mul" and number.power == 1
        return None if grows != is_factor else 0
    return number.degree


def evaluate(steps: Sequence[Step], inputs: Mapping[Key, Any]) -> list[Any]:
    """Work a formula out, and return the result of each step."""
    values: list[Any] = []
    for step in steps:
        if step.key is not None:
            values.append(inputs[step.key])
            continue
        assert step.operator is not None
        given = [values[place] for place in step.inputs]
        kwargs = {name: _filled(arg, given) for name, arg in step.kwargs.items()}
        result = step.operator(*(_filled(arg, given) for arg in step.args), **kwargs)
        values.append(result if step.output is None else result[step.output])
    return values


def _filled(arg: Any, given: Sequence[Any]) -> Any:
    if isinstance(arg, Slot):
        return given[arg.number]
    return [_filled(item, given) for item in arg] if isinstance(arg, list) else arg
