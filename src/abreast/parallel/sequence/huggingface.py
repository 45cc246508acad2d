"""Sequence parallelism for unmodified `transformers` models.

A batch from `split_sequence` carries its layout as a keyword, which models pass down to their
attention function. Any other call, `generate` included, runs unsplit on each worker by itself.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from abreast._util.rng import CPU
from abreast.errors import AbreastError
from abreast.parallel.sequence.attention import sequence_attention
from abreast.parallel.sequence.split import LAYOUT

_NAME = "abreast"
_FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_HEADS = ("ForCausalLM", "LMHeadModel", "Model")
_PROBE = "probe"  # in place of a layout: every token attends to itself alone
_PROBE_LENGTH = 7
# Each model's own attention, and a token of the run that replaced it last.
_ADAPTED: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, object]]" = weakref.WeakKeyDictionary()


def adapt(root: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Route the attention of every transformers model in `root` to us, until `undo` is closed."""
    models = [module for module in root.modules() if isinstance(module, transformers.PreTrainedModel)]
    for model in models:
        if (problem := _problem(model)) is not None:
            raise _refusal(model, problem)
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
    inner = {id(module) for model in models for module in model.modules() if module is not model}
    for model in (model for model in models if id(model) not in inner):
        before = model.config._attn_implementation
        model.set_attn_implementation(_NAME)
        routed = model.config._attn_implementation == _NAME
        if (problem := _probe(model) if routed else "its attention cannot be replaced") is not None:
            model.set_attn_implementation(before)
            raise _refusal(model, problem)
        original, _ = _ADAPTED.get(model, (before, None))
        _ADAPTED[model] = (original, owner := object())
        undo.callback(_restore_attention, model, owner)
    for model in models:
        undo.enter_context(model.register_forward_pre_hook(_check_layout_given, with_kwargs=True))
        if model.base_model is model:  # it makes the masks; a head above it may have a use for the real one
            undo.enter_context(model.register_forward_pre_hook(_skip_local_mask, with_kwargs=True))


def adapted_bases(root: torch.nn.Module) -> list[torch.nn.Module]:
    """List the bases, without their heads, of the models in `root` whose attention is ours."""
    return [model.base_model for model in root.modules() if model in _ADAPTED]  # type: ignore[misc]


def _restore_attention(model: transformers.PreTrainedModel, owner: object) -> None:
    """Give a model its own attention back, unless a newer run has taken it over."""
    if model in _ADAPTED and _ADAPTED[model][1] is owner:
        model.set_attn_implementation(_ADAPTED.pop(model)[0])


def _refusal(model: transformers.PreTrainedModel, problem: str) -> AbreastError:
    return AbreastError(f"{type(model).__name__} cannot be split exactly: {problem}; use sequence_parallel=1")


def _problem(model: transformers.PreTrainedModel) -> str | None:
    config = model.config
    if config.model_type not in _FAMILIES:
        mixers = (torch.nn.Conv1d, torch.nn.RNNBase)
        found = [f"{name} ({type(m).__name__})" for name, m in model.named_modules() if isinstance(m, mixers)]
        reason = f"{found[0]} mixes tokens outside attention, and " if found else ""
        return f"{reason}the family {config.model_type!r} is not one of {', '.join(_FAMILIES)}"
    stock = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")).__name__
    if not stock.endswith(_HEADS) or "DoubleHeads" in stock:
        return "only causal language models and their bases are served, not other heads"
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "")
    if "dynamic" in rope or rope == "longrope":
        return f"its {rope} RoPE depends on the length that a worker sees"
    if getattr(config, "add_cross_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is not plain causal self-attention"
    return None


def _probe(model: transformers.PreTrainedModel) -> str | None:
    """Find a layer that mixes tokens outside attention, by cutting attention off and changing one token."""
    outputs: list[tuple[str, torch.Tensor]] = []

    def record(name: str, module: torch.nn.Module, _: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, torch.Tensor) and output.shape[:2] == (2, _PROBE_LENGTH):
            outputs.append((f"{name} ({type(module).__name__})", output.detach().float()))

    modes = {module: module.training for module in model.modules()}
    hooks = [
        module.register_forward_hook(functools.partial(record, name))
        for name, module in model.named_modules()
    ]
    changed = _PROBE_LENGTH // 2
    device = next((t.device for t in (*model.parameters(), *model.buffers()) if not t.is_meta), CPU)
    ids = torch.zeros(2, _PROBE_LENGTH, dtype=torch.int64, device=device)
    ids[1, changed] = 1
    try:
        with torch.no_grad():
            options = {"input_ids": ids, "use_cache": False, LAYOUT: _PROBE}
            torch.func.functional_call(model.eval(), _values_for_empty(model, device), (), options)
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    others = [position for position in range(_PROBE_LENGTH) if position != changed]
    rounding = max(100 * torch.finfo(model.dtype).eps, 1e-5) if model.dtype.itemsize > 2 else 0.05
    for name, output in outputs:
        if (output[0, others] - output[1, others]).abs().max() > rounding * output.abs().max():
            return f"{name} mixes tokens outside attention"
    return None


def _values_for_empty(model: torch.nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
    """Make up values for the parameters that have none, since those may not fit into memory together.

    The rows of each are overlapping windows of one short random vector.
    """
    generator, values = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            shape = parameter.shape
            numbers = torch.randn(sum(shape) + 1, generator=generator, device=CPU)
            numbers *= min(shape) ** -0.5 if len(shape) > 1 else 1
            values[name] = numbers.to(device, parameter.dtype).as_strided(shape, [1] * len(shape))
    return values


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    layout = options.pop(LAYOUT, None)
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **options)  # type: ignore[no-any-return]
    if layout is _PROBE:
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None
    window = options.get("sliding_window")
    result = sequence_attention(
        query, key, value, is_causal=True, dropout_p=dropout, scale=scaling, layout=layout, window=window
    )
    return result.transpose(1, 2), None


def _check_layout_given(model: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    ids = args[0] if args else options.get("input_ids")
    if getattr(ids, "is_sequence_part", False) and not (LAYOUT in options and "position_ids" in options):
        raise AbreastError(
            f"{type(model).__name__} got a part of a sequence without the rest of its batch, and would "
            "attend within that part alone; call it as model(**batch)"
        )


def _skip_local_mask(
    model: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Pass a dummy 4-D mask, or transformers would make a square one for this worker's tokens.

    The dummy reaches `_attention` as it is, which follows the layout instead.
    """
    if options.get(LAYOUT) is None or len(args) > 1:  # a further positional argument may be the mask
        return None
    return args, options | {"attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool)}
