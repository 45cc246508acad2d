"""Asking the compiler, while it traces, where in the script it stands."""

import dis
import os
from types import CodeType
from typing import Any

import torch

from abreast import versions

PLUMBING = ("torch", "abreast", "contextlib")  # the packages whose lines are not the script's

_NAMES = (
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.side_effects:SideEffects._track_obj",
    "torch._dynamo.variables.base:AttributeMutationNew",
)


newly_traced: set[str] = set()  # the expressions traced with gradients on, until a reader clears it


def name_expression(code: CodeType, positions: dis.Positions | tuple[int | None, ...]) -> str:
    """Name an expression by its place in the source, alike on all machines."""
    first_line, last_line, start, end = positions
    return f"{os.path.basename(code.co_filename)}:{first_line}:{start}-{last_line}:{end}"


def expression_behind_output() -> tuple[str, int]:
    """Name the script's expression that is being traced, and give a number that is new for each call in it.

    The caller's variable `output` must be a tensor. The name is empty unless the caller may set an attribute
    on that. The compiler runs this function, and takes the result for a constant.
    """
    versions.require("torch", _NAMES)
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationNew

    graph: Any = InstructionTranslator.current_tx().output
    frame = graph.current_tx
    output = frame.symbolic_locals["output"].realize()
    if graph.export or not graph.is_root_tracer() or output.source is not None:
        return "", 0
    if output.mutation_type is None:  # as for the fields of `max`, in some releases
        graph.side_effects._track_obj(output, output, mutation_type_cls=AttributeMutationNew)
    if not (output.is_tensor() and isinstance(output.mutation_type, AttributeMutationNew)):
        return "", 0
    while frame is not None and (frame.f_globals.get("__name__") or "torch").partition(".")[0] in PLUMBING:
        frame = frame.parent
    positions = frame and frame.current_instruction.positions
    expression = name_expression(frame.f_code, positions) if positions else "torch"
    if torch.is_grad_enabled():
        newly_traced.add(expression)
    return expression, len(graph.graph.nodes)


# What `torch.compiler.assume_constant_result` does, which would import the compiler.
expression_behind_output._dynamo_marked_constant = True  # type: ignore[attr-defined]
