"""The results of `torch.autograd.grad`, as in a gradient penalty or an adversarial step."""

import torch

from abreast.loss.watch.marks import Mark, Mixed, Rows
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.terms import Term


def marked(
    scene: Scene, source: Rows | Term | Mixed, like: Mark | None, gradient: torch.Tensor
) -> torch.Tensor:
    """Return the gradient of `source` with respect to a tensor that has the mark `like`, and mark it.

    A mean over the share is steeper in each row than the mean over the global batch, so that is undone.
    """
    origin, mark = source.origin, like
    is_of_mean = isinstance(source, Term) and not source.degree and not scene.may_mix(origin)
    if isinstance(source, Mixed):
        mark = source
    elif isinstance(like, Rows) and is_of_mean and gradient.requires_grad:
        mark = scene.mixed("differentiates a mean over the batch, whose slope depends on the share", origin)
    elif isinstance(like, Rows):
        mark = like._replace(is_learned=True, scale=())
        gradient = gradient * origin.fraction if is_of_mean else gradient
    else:
        samples = source.samples if isinstance(source, Rows) else None
        if samples is not None or scene.may_mix(origin) or gradient.shape[:1] == (origin.size,) != (1,):
            mark = Rows(origin, None, is_learned=True, samples=samples)
            gradient = gradient * origin.fraction if is_of_mean else gradient
        else:
            mark = scene.mixed("takes a gradient of one worker's share with autograd.grad", origin)
    scene.marks.set(gradient, mark)
    return gradient
