"""Sampling in `generate` with random numbers for each row, whatever else is in the batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from abreast._util.overrides import replaced


@contextlib.contextmanager
def by_row(model: Any, seeds: list[int]) -> Iterator[None]:
    """Have a model, or the base of a PEFT model, sample each row of a batch from its own seed."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    stock = base._get_logits_processor

    def with_ours_last(generation_config: Any, *args: Any, **options: Any) -> Any:
        processors = stock(generation_config, *args, **options)
        if generation_config.do_sample:
            processors.append(_Sampler(seeds))
            generation_config.do_sample = False  # on this call's copy; it only spares a second draw
        return processors

    with replaced(base, _get_logits_processor=with_ours_last):
        yield


@contextlib.contextmanager
def without_dropout(models: list[torch.nn.Module]) -> Iterator[None]:
    """Evaluate for a while, since a row's dropout mask would depend on which others a worker has."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Sampler:
    """A logits processor that leaves each row one token, drawn by the Gumbel-max trick.

    Rounding changes that draw only if its two best tokens nearly tie. With one uniform number and the running
    sum of the probabilities, any of the vocabulary's boundaries could move across it.
    """

    def __init__(self, seeds: list[int]) -> None:
        self._seeds = seeds
        self._generators: list[torch.Generator] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._generators:
            self._generators = [torch.Generator(scores.device).manual_seed(seed) for seed in self._seeds]
        uniform = torch.empty_like(scores)
        for row, generator in zip(uniform, self._generators, strict=True):
            row.uniform_(generator=generator)
        noise = uniform.clamp_(min=torch.finfo(scores.dtype).tiny).log_().neg_().log_()
        tokens = (scores - noise).argmax(1, keepdim=True)
        return noise.fill_(-torch.inf).scatter_(1, tokens, 0)
