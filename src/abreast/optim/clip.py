"""Clipping. Every worker holds whole, equal gradients, so this needs no communication."""

from collections.abc import Iterable

import torch


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float
) -> torch.Tensor:
    """As torch's function, which refuses sparse gradients."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm!r} is not valid; use 0 or more")
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not any(p.grad is not None and p.grad.is_sparse for p in parameters):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    gradients = [p.grad for p in parameters if p.grad is not None]
    values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norm = torch.nn.utils.get_total_norm(values, norm_type)
    for gradient in gradients:
        gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
