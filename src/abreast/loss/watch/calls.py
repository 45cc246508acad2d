"""The function mode that sees the script's calls of torch, and passes those on a share to `Operators`.

It stays on from a run's first batch or forward, except inside the run's own calls and in trusted modules.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from abreast._torch import modes
from abreast._util.nested import tensors_in
from abreast.loss.batches import NO_BATCH, Origin
from abreast.loss.watch import crossings, entropies, inner_gradients, rules, tags
from abreast.loss.watch.facts import words
from abreast.loss.watch.known_calls import KnownCalls
from abreast.loss.watch.lessons import Lessons
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, follows_share
from abreast.loss.watch.modules import Modules
from abreast.loss.watch.operators import Operators
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.sites import calling_site
from abreast.loss.watch.terms import Kind, Leaf, Term

T = TypeVar("T")
Function = Callable[..., Any]
Args = tuple[Any, ...]
Options = dict[str, Any]

_VIEWING_ATTRIBUTES = words("T mT H mH real imag")
_HARMLESS = words(
    "dim stride is_contiguous is_floating_point data_ptr untyped_storage storage_offset element_size"
)
_HARMLESS |= words(
    "register_hook retain_grad requires_grad_ _set_grad_enabled __hash__ __deepcopy__ __reduce_ex__"
)
_DIVIDING = words("div div_ __truediv__ __itruediv__ true_divide")
_SCALING = words("mul __mul__ __rmul__ div __truediv__ true_divide")
_ARITHMETIC = _DIVIDING | words(
    "mul mul_ __mul__ __rmul__ __imul__ __rdiv__ __rtruediv__ sub sub_ __sub__ __rsub__"
)
_ARITHMETIC |= words("add add_ __add__ __radd__ __iadd__ __isub__")


class Script(Protocol):
    """Hears of what the script does beyond computing."""

    def note_read(self, tensor: torch.Tensor, mark: Rows | Term | Mixed, result: object) -> None: ...

    def bare_backward(self, loss: torch.Tensor, retain_graph: bool) -> bool:
        """Carry out a `loss.backward()`, or return False if it is none of the run's business."""

    def collective(self, function: Function, args: Args, kwargs: Options) -> Any:
        """Carry out a call of `torch.distributed` that the script makes itself."""


class Mode(TorchFunctionMode):
    """What lies on torch's stack. It keeps no run alive, and is all that the compiler sees."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: Callable[[], Calls | None] = lambda: None
        self.stamp = tags.Stamp(NO_BATCH)  # for what compiled code returns

    @modes.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            result = func(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                tags.tag(func, args, kwargs, result, self.stamp)
            return result
        handler, calls = _handler_of(func), self.calls()
        if handler is None or calls is None or torch.jit.is_tracing():
            return func(*args, **kwargs)
        result = handler(calls, func, args, kwargs)
        if calls.lessons.is_studying:
            calls.lessons.learn(result, kwargs)
        return result


class Calls:
    """Handles each call of torch. The mode is off meanwhile."""

    def __init__(self, mode: Mode, scene: Scene, lessons: Lessons, modules: Modules, script: Script) -> None:
        mode.calls = weakref.ref(self)
        self._scene = scene
        self.lessons = lessons
        self._modules = modules
        self._script = script
        self._operators = Operators(scene)
        self._kinds = KnownCalls(scene)

    def compute(self, function: Function, args: Args, kwargs: Options) -> Any:
        scene, tensors = self._scene, tensors_in((args, kwargs) if kwargs else args)
        if not tensors or (site := calling_site()) is None:
            return function(*args, **kwargs)
        scene.site, name = site, _name_of(function)
        if scene.current.is_given and scene.may_have_made_rows and not scene.depth:
            args = crossings.with_rows_marked(scene, name, args)
            tensors = tensors_in((args, kwargs))
        marks = list(map(scene.mark_of, tensors))
        if (count := self._as_tally(name, args, marks[0])) is not None:
            return self.compute(function, (args[0], count), kwargs)
        if (
            name in crossings.SPREADING
            and not follows_share(marks[0])
            and (rows := crossings.spread(scene, args))
        ):
            scene.counts.note_arguments(args)
            # A view would share its storage, and so its mark, with what all workers have alike.
            scene.marks.set(result := function(args[0].clone(), *args[1:], **kwargs), rows)
            return result
        if self._scales_by_count(name, args, marks[0]):
            args = (shared := args[0].clone(), args[1])
            scene.marks.set(shared, term := scene.born(Leaf.shared(shared, site)))
            marks = [term]
        if self._is_common(name, tensors, marks):
            return self._mark_common(name, tensors, marks, function(*args, **kwargs))

        if name not in _ARITHMETIC:
            scene.counts.note_arguments((*args, *kwargs.values()))
        if name == "__setitem__":  # torch reads an index that is one number
            scene.has_left_torch |= any(not index.ndim for index in tensors_in(args[1]))
        self._modules.search()
        if (result := self._compute_whole(function, args, kwargs, marks)) is not NotImplemented:
            return result
        kind = self._kinds.of(function, name, args, kwargs, marks)
        if kind is not None and (known := self._kinds.recall(kind, marks)) is not None:
            scene.marks.set(result := function(*args, **kwargs), known)
            return result
        result = self._compute_by_operators(function, args, kwargs, marks)
        if kind is not None:
            self._kinds.learn(kind, result)
        return result

    def _as_tally(self, name: str, args: Args, first: Mark | None) -> torch.Tensor | None:
        """Return a count that is added to a running total as a tensor, so that fillers can be left out."""
        is_addition = name in ("add_", "__iadd__") or (
            name in ("add", "__add__", "__radd__") and not getattr(args[0], "ndim", 1)
        )
        return (
            crossings.as_count(self._scene, args[-1], args[0])
            if is_addition and not isinstance(first, Rows)
            else None
        )

    def _scales_by_count(self, name: str, args: Args, first: Mark | None) -> bool:
        """Say whether a call multiplies or divides a term of the weights by what may be a length."""
        scene = self._scene
        if name not in _SCALING or len(args) != 2 or first is not Common.SEEN or scene.may_mix(scene.current):
            return False
        return bool(args[0].requires_grad) and scene.counts.may_be_count(scene.site, args[1])

    def _is_common(self, name: str, tensors: list[torch.Tensor], marks: list[Mark | None]) -> bool:
        """Say whether all workers have a call's arguments alike."""
        if name in ("cat", "stack") and self._scene.has_gathered_by_hand and Common.GATHERED in marks:
            # A library that has gathered all workers' tensors may put its own back in its place.
            return not any(tensor.requires_grad for tensor in tensors) or not any(map(follows_share, marks))
        return not any(follows_share(mark) or (isinstance(mark, Term) and mark.is_retained) for mark in marks)

    def _compute_by_operators(
        self, function: Function, args: Args, kwargs: Options, marks: list[Mark | None]
    ) -> Any:
        scene, name = self._scene, _name_of(function)
        if any(isinstance(mark, Term) for mark in marks):
            args = self._isolated(name, args)
        try:
            with self._operators:
                if name in _DIVIDING and isinstance(marks[0], Rows) and len(marks) == len(args) == 2:
                    args = (args[0], self._never_zero(args[1], marks[1]))
                scene.arguments = (*args, *kwargs.values())
                return function(*args, **kwargs)
        finally:
            scene.arguments = ()

    def _never_zero(self, divisor: torch.Tensor, mark: Mark | None) -> torch.Tensor:
        """Keep rows finite that are divided by a count, on a worker that has none of its items."""
        is_count = isinstance(mark, Term) and divisor.numel() == 1 and not self._scene.may_mix(mark.origin)
        return divisor.masked_fill(divisor == 0, 1) if is_count else divisor

    def _mark_common(self, name: str, inputs: list[torch.Tensor], marks: list[Mark | None], result: T) -> T:
        """Mark the result of a call whose arguments all workers have alike."""
        scene = self._scene
        for output in tensors_in(result):
            if modes.base_of(output) is output and not isinstance(output, torch.nn.Parameter):
                mark = crossings.mark_of_common(scene, name, inputs, marks, output)
                if mark is not None and not isinstance(scene.marks.get(output), Term):
                    scene.marks.set(output, mark)
        return result

    def _compute_whole(
        self, function: Function, args: Args, kwargs: Options, marks: list[Mark | None]
    ) -> Any:
        """Run a function that has a rule of its own, or return `NotImplemented`."""
        scene, rows = self._scene, [mark for mark in marks if isinstance(mark, Rows)]
        # With one sample, the parts of instance norm look like BatchNorm's.
        is_norm = (
            function is torch.nn.functional.instance_norm
            and kwargs.get("running_mean") is None
            and bool(rows)
        )
        is_operator = is_norm or isinstance(function, modes.HigherOrderOperator)
        if not (is_operator or function in entropies.FUNCTIONS or function is torch.einsum):
            return NotImplemented
        is_plain = len(rows) == sum(map(follows_share, marks)) and len({own.order for own in rows}) == 1
        is_plain &= rules.are_dealt_alike(rows)
        if not is_operator and not (
            is_plain and all(own.is_plain and own.samples is None and not own.is_partial for own in rows)
        ):
            return NotImplemented
        origin = functools.reduce(Origin.merged, (own.origin for own in rows), NO_BATCH)
        lead = (rows or [Rows(origin, None)])[0]._replace(origin=origin, is_learned=True)
        if function in entropies.FUNCTIONS:
            labels = entropies.labels_of(function, args, kwargs)
            return (
                NotImplemented
                if labels is None
                else self._cross_entropy(function, args, kwargs, labels, lead)
            )
        mark: Mark = lead
        if not is_operator:
            try:
                if (axis := rules.einsum(args[0], marks) if isinstance(args[0], str) else None) is None:
                    return NotImplemented
                mark = lead._replace(axis=axis)
            except rules.Mixing as mixing:
                mark = lead._replace(axis=None) if scene.may_mix(origin) else scene.mixed(str(mixing), origin)
        result = function(*args, **kwargs)
        for output in tensors_in(result):
            scene.marks.set(output, mark)
        return result

    def _cross_entropy(
        self, function: Function, args: Args, kwargs: Options, labels: torch.Tensor, rows: Rows
    ) -> torch.Tensor:
        loss: torch.Tensor = function(*args, **kwargs)
        is_sum, weights = kwargs.get("reduction") == "sum", kwargs.get("weight")
        leaf = Leaf(
            Kind.SUM if is_sum else Kind.MEAN,
            loss.detach().clone(),
            rows.origin,
            self._scene.site,
            loss.requires_grad,
        )
        leaf.is_learned, leaf.is_declared = True, is_sum
        if not is_sum:
            leaf.count = entropies.count_targets(labels, kwargs)
            leaf.is_flat_when_empty = weights is None and function in entropies.FLAT_WHEN_EMPTY
            leaf.items = (labels.data_ptr(), labels.numel(), kwargs.get("ignore_index"), id(weights))
            leaf.full_count = None if rows.is_selected else labels.numel()
        self._scene.marks.set(loss, self._scene.born(leaf))
        return loss

    def _isolated(self, name: str, args: Args) -> Args:
        """Give each shared tensor in a formula a node of its own, for the hook of Note [Seeds]."""

        def isolate(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(map(isolate, arg))
            if (
                isinstance(arg, torch.Tensor)
                and arg.requires_grad
                and not isinstance(self._scene.marks.get(arg), (Rows, Term, Mixed))
            ):
                self._scene.marks.set(copy := arg.clone(), Common.SEEN)
                return copy
            return arg

        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__set"))
        return (*args[:is_in_place], *map(isolate, args[is_in_place:]))

    def make(self, function: Function, args: Args, kwargs: Options) -> Any:
        name = _name_of(function)
        if name in crossings.FROM_PYTHON and any(map(torch.is_tensor, args[name == "new_tensor" :])):
            return self.compute(function, args, kwargs)
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or (site := calling_site()) is None:
            return result
        self._scene.site = site
        return crossings.mark_new(self._scene, name, args, kwargs, result)

    def draw(self, function: Function, args: Args, kwargs: Options) -> Any:
        scene, name = self._scene, _name_of(function)
        handle = self.make if name in crossings.FACTORIES else self.compute
        if not scene.sharer.is_used or scene.depth or (site := calling_site()) is None:
            return handle(function, args, kwargs)
        scene.site = site
        with crossings.around_draw(scene, name, args, kwargs):
            return handle(function, args, kwargs)

    def measure(self, function: Function, args: Args, kwargs: Options) -> Any:
        size, tensor = function(*args, **kwargs), args[0]
        rows = self._scene.mark_of(tensor) if tensor.ndim else None
        if not isinstance(rows, Rows) or not rows.origin.batches or (site := calling_site()) is None:
            return size
        dim = (*args[1:], kwargs.get("dim"))[0] or 0
        return crossings.measured(self._scene, site, _name_of(function), tensor, rows, dim, size)

    def read(self, function: Function, args: Args, kwargs: Options) -> Any:
        result = function(*args, **kwargs)
        if (site := calling_site()) is not None:
            self._scene.site = site
            if (mark := crossings.mark_of_read(self._scene, args[0])) is not None:
                self._script.note_read(args[0], mark, result)
            elif self._scene.marks.get(args[0]) is Common.FRESH:  # as a draw, on which a branch may depend
                self._scene.keep_watching()
        return result

    def backward(self, function: Function, args: Args, kwargs: Options) -> Any:
        losses = tensors_in(args[0])
        is_usual = len(losses) == len(args) == losses[0].numel() == 1 and not kwargs.get("create_graph")
        is_usual &= not any(tensors_in(kwargs.get(name)) for name in ("gradient", "grad_tensors", "inputs"))
        if not (is_usual and self._script.bare_backward(losses[0], bool(kwargs.get("retain_graph")))):
            self._unwatched(function, args, kwargs)

    def _unwatched(self, function: Function, args: Args, kwargs: Options) -> Any:
        """Run a backward pass, in which a forward that is computed again must not switch the mode on."""
        self._scene.pauses += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._scene.pauses -= 1

    def differentiate(self, function: Function, args: Args, kwargs: Options) -> Any:
        """Mark the results of `autograd.grad`. That of rows is rows, as in a gradient penalty."""
        gradients, scene = self._unwatched(function, args, kwargs), self._scene
        scene.site = calling_site() or scene.site
        source = next(filter(follows_share, map(scene.mark_of, tensors_in(args[0]))), None)
        if not isinstance(source, (Rows, Term, Mixed)):
            return gradients
        return tuple(
            gradient
            if gradient is None
            else inner_gradients.marked(scene, source, scene.marks.get(tensor), gradient)
            for tensor, gradient in zip(tensors_in(args[1]), gradients, strict=True)
        )

    def communicate(self, function: Function, args: Args, kwargs: Options) -> Any:
        self._scene.site = calling_site() or self._scene.site
        return self._script.collective(function, args, kwargs)


@functools.lru_cache(maxsize=4096)
def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(getattr(function, "__self__", None), "__name__", name) if name == "__get__" else name


@functools.lru_cache(maxsize=4096)
def _handler_of(function: Any) -> Callable[[Calls, Function, Args, Options], Any] | None:
    name, is_attribute = (
        _name_of(function),
        getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__"),
    )
    if name in crossings.SIZES:
        return Calls.measure
    if name in _HARMLESS or (is_attribute and name not in _VIEWING_ATTRIBUTES):
        return None
    if (getattr(function, "__module__", None) or "").startswith("torch.distributed.distributed_c10d"):
        return Calls.communicate
    if function is torch.Tensor.backward or function is torch.autograd.backward:
        return Calls.backward
    if function is torch.autograd.grad:
        return Calls.differentiate
    if name in crossings.READS:
        return Calls.read
    if name in crossings.DRAWS:
        return Calls.draw
    return Calls.make if name in crossings.FACTORIES else Calls.compute
