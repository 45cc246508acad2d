"""Giving each pass random generators of its own."""

import torch

from abreast import rng


class RandomScopes:
    """For the length of a pass, its own state stands in for that of the global generators.

    Passes nest, and need not end in order. The innermost one's state is in the generators themselves,
    and each pass keeps the state that it displaced.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._displaced: dict[object, rng.State] = {}  # by scope, outermost first

    def enter(self, scope: object, seed: int, resumed: rng.State | None) -> None:
        self._displaced[scope] = rng.get_state(self._device)
        rng.seed_all(seed, self._device)
        if resumed is not None:
            rng.set_state(resumed, self._device)

    def leave(self, scope: object) -> rng.State:
        """Returns the state at which the scope ended."""
        state, inner = self.state_of(scope), self._next_inner(scope)
        displaced = self._displaced.pop(scope)
        if inner is None:
            rng.set_state(displaced, self._device)
        else:
            self._displaced[inner] = displaced
        return state

    def state_of(self, scope: object) -> rng.State:
        inner = self._next_inner(scope)
        return rng.get_state(self._device) if inner is None else self._displaced[inner]

    def outer_state(self) -> rng.State:
        """The state of the global generators outside all passes."""
        return next(iter(self._displaced.values()), None) or rng.get_state(self._device)

    def _next_inner(self, scope: object) -> object | None:
        scopes = [*self._displaced, None]
        return scopes[scopes.index(scope) + 1]
