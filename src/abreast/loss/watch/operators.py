"""Marking the results of torch's operators, below autograd, where few kinds of them are left."""

import functools
from typing import Any

import torch

from abreast._torch import modes
from abreast._util.nested import tensors_in
from abreast.loss.batches import Origin
from abreast.loss.watch import axes, factors, formulas, indexing, rules, sums
from abreast.loss.watch.facts import Facts, facts_of
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, fills_its_storage
from abreast.loss.watch.rules import Mixing, Operation, Pooling
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.terms import Kind, Term

_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "random"})  # of their first argument
_TAKING_INDICES = indexing.READING | indexing.WRITING


class Operators(modes.DispatchMode):
    """The dispatch mode that is on for one call of torch, of which some argument follows the share."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scene = scene

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts, scene = kwargs or {}, facts_of(operator), self._scene
        if facts.is_composite:
            with self:
                return modes.run_parts(operator, args, kwargs)
        if facts.name.startswith("_foreach_"):
            return self._for_each(facts, operator, args, kwargs)
        inputs = tensors_in((args, kwargs) if kwargs else args)
        marks = {id(tensor): scene.use(tensor) for tensor in inputs}
        if facts.is_in_place and facts.name in _OVERWRITING and inputs and fills_its_storage(inputs[0]):
            scene.marks.remove(inputs[0])
            marks[id(inputs[0])] = Common.FRESH
        if facts.name.startswith("new_") or not any(
            isinstance(m, (Rows, Term, Mixed)) for m in marks.values()
        ):
            return operator(*args, **kwargs)
        if facts.name.endswith("_like"):
            return self._like(operator(*args, **kwargs), marks[id(inputs[0])])

        sums.close_totals(scene, facts.name, args, inputs, marks)
        rows = [(tensor, mark) for tensor in inputs if isinstance(mark := marks[id(tensor)], Rows)]
        if not rows:
            return formulas.apply(scene, facts, operator, args, kwargs, marks)
        named = facts.defaults | dict(zip(facts.parameters, args, strict=False)) | kwargs
        if "size" in named:
            named["size"] = scene.sizes_as_given(named["size"])
        before = inputs[0]
        if facts.is_in_place and facts.name in indexing.WRITING and not isinstance(marks[id(before)], Rows):
            before = before.detach().clone().requires_grad_(before.requires_grad)
        result = operator(*args, **kwargs)
        if outputs := tensors_in(result):
            self._mark(facts, Operation(facts.name, named, rows, marks, outputs), inputs, before)
        return result

    def _like(self, result: torch.Tensor, mark: Mark | None) -> torch.Tensor:
        if isinstance(mark, Rows):
            self._scene.marks.set(result, mark._replace(is_learned=False, scale=(), is_total=False))
        else:
            self._scene.marks.set(result, Common.FRESH)
        return result

    def _for_each(self, facts: Facts, operator: Any, args: Any, kwargs: Any) -> Any:
        """Mark what an operator on lists of tensors gives. Each result is like its first list's tensor."""
        result, scene = operator(*args, **kwargs), self._scene
        for number, output in enumerate(result or args[0]):
            marks = [
                scene.use(own[number]) for own in args if isinstance(own, list) and torch.is_tensor(own[0])
            ]
            mark = next((mark for mark in marks if isinstance(mark, (Rows, Term, Mixed))), None)
            if isinstance(mark, Rows) and "norm" not in facts.name:
                scene.marks.set(output, mark)
            elif isinstance(mark, (Rows, Term, Mixed)) and not scene.may_mix(mark.origin):
                scene.marks.set(output, scene.mixed("computes with statistics of the batch", mark.origin))
        return result

    def _mark(
        self, facts: Facts, operation: Operation, inputs: list[torch.Tensor], before: torch.Tensor
    ) -> None:
        """Mark an operation's outputs. `before` is its first input, as that was before it ran."""
        scene, outputs = self._scene, operation.outputs
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        marks: list[Mark] = []
        try:
            for verdict, output in zip(self._judge(facts, operation, inputs), outputs, strict=False):
                if isinstance(verdict, Rows):
                    is_lost = verdict.axis is not None and verdict.axis >= output.ndim
                    marks.append(verdict._replace(axis=None) if is_lost else verdict)
                elif facts.name in indexing.WRITING:
                    marks.append(
                        sums.added_to(
                            scene, verdict, output, has_graph, before, operation.marks[id(inputs[0])]
                        )
                    )
                else:
                    marks.append(sums.term_for(scene, verdict, output, has_graph))
        except Mixing as mixing:
            marks = self._after_mixing(mixing, facts, operation, has_graph)
        written_at = scene.site if facts.is_in_place or "out" in operation.named else None
        for output, mark in zip(outputs, marks, strict=False):
            scene.marks.set(output, mark, written_at)

    def _after_mixing(
        self, mixing: Mixing, facts: Facts, operation: Operation, has_graph: bool
    ) -> list[Mark]:
        scene, what = self._scene, mixing.args[0]
        origin = functools.reduce(Origin.merged, (rows.origin for _, rows in operation.rows))
        is_norm = what == rules.UNSYNCED
        # With one sample, axes of size 1 look alike. Larger shares have shown what the script does.
        is_misread = origin.size == 1 and scene.has_trained_on_several and what in rules.BY_AXES
        if scene.may_mix(origin) or is_misread or (is_norm and scene.has_local_norms):
            return [self._accept(operation, output, has_graph) for output in operation.outputs]
        mixed = self._refuse(mixing, operation, origin, facts.is_pointwise)
        if is_norm and operation.named.get("running_mean") is not None:
            scene.complaint = mixed
        return [mixed] * len(operation.outputs)

    def _judge(self, facts: Facts, operation: Operation, inputs: list[torch.Tensor]) -> list[rules.Verdict]:
        scene, name = self._scene, facts.name
        scale = factors.after(
            scene, operation, inputs, facts.is_view, facts.is_pointwise or name in _TAKING_INDICES
        )
        verdicts: list[rules.Verdict]
        if total := sums.total_of_samples(operation):
            verdicts = [total]
        elif name in indexing.READING:
            verdicts = [indexing.read(operation)]
        elif name in indexing.WRITING:
            verdicts = [
                indexing.write(
                    operation, operation.marks[id(inputs[0])] is Common.FRESH or not facts.is_in_place
                )
            ]
        elif name in indexing.COUNTING:
            verdicts = [indexing.count(operation)]
        else:
            verdicts = rules.follow(operation, facts.is_view, facts.is_pointwise)
        has_parameters = any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in inputs)
        for number, verdict in enumerate(verdicts):
            rows = verdict.rows if isinstance(verdict, Pooling) else verdict
            if rows.scale != scale or has_parameters > rows.is_learned:
                rows = rows._replace(scale=scale, is_learned=rows.is_learned or has_parameters)
                verdicts[number] = verdict._replace(rows=rows) if isinstance(verdict, Pooling) else rows
            scene.counts.has_lists |= rows.samples is not None
        return verdicts

    def _accept(self, operation: Operation, output: torch.Tensor, has_graph: bool) -> Mark:
        """Mark a result in which samples may meet: as rows still, or as a statistic that stands for them."""
        source, lead = operation.lead
        rows = operation.merged(Rows(lead.origin, lead.axis, lead.inner, True, lead.is_selected))
        if output.ndim and operation.name not in rules.REDUCTIONS:
            return axes.by_size(rows, source.shape, output.shape)
        verdict = Pooling(Kind.MEAN, rows._replace(axis=None), source.shape, float(rows.origin.size or 1))
        return sums.term_for(self._scene, verdict, output, has_graph)

    def _refuse(self, mixing: Mixing, operation: Operation, origin: Origin, is_pointwise: bool) -> Mixed:
        what, *more = mixing.args
        if isinstance(what, Mixed):  # it has been mixed before
            diagonal = what.diagonal if is_pointwise else None
            return self._scene.born(
                Mixed(what.cause, origin.merged(what.origin), is_learned=True, diagonal=diagonal)
            )
        mixed = self._scene.mixed(what, origin, *more)
        mixed.is_learned = any(rows.is_learned for _, rows in operation.rows)
        if what == rules.PAIRS:
            mixed.diagonal = Rows(
                origin, 0, 1, mixed.is_learned, any(rows.is_selected for _, rows in operation.rows)
            )
        mixed.is_flag = operation.name in ("any", "all", "_is_all_true", "_is_any_true")
        return mixed
