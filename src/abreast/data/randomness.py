"""What the global random generators hold while the script is inside a loop over a prepared loader."""

from typing import NamedTuple

import torch

from abreast._util import rng


class _Displaced(NamedTuple):
    """What a pass found when it began, and puts back when it ends."""

    state: rng.State
    turn_seed: int | None


class LoopGenerators:
    """Seeds the global generators for each turn of a pass, and keeps their *outer* state meanwhile.

    The outer state is the one outside all passes. Only the loaders' orders draw from it during a pass, so it
    moves as in a plain loop that draws nothing else. Passes nest, and need not end in order.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._displaced: dict[object, _Displaced] = {}  # by pass, outermost first
        self._turn_seed: int | None = None  # this worker's own; None in a loop over chunks
        self._installed_seed = 0  # torch's, as we left it; another means that the script has reseeded
        self._shared = rng.Interlude(device, quiet=True)
        self.is_sharing = False
        # For a checkpoint, in place of the outer state, while a batch that was drawn from that is untrained.
        self.state_to_resume: rng.State | None = None
        self.state_to_catch_up: rng.State | None = None  # after a load of such a one: the true outer state

    @property
    def num_passes(self) -> int:
        return len(self._displaced)

    def enter(self, running: object) -> None:
        self._adopt_script_seed()
        self._displaced[running] = _Displaced(rng.get_state(self._device), self._turn_seed)
        self._installed_seed = torch.initial_seed()
        rng.restart_rnn_dropout(self._device)

    def leave(self, ended: object) -> None:
        if ended not in self._displaced:  # a pass of `run.share` enters and leaves in each turn
            return
        self._adopt_script_seed()
        passes = list(self._displaced)
        inner = passes[passes.index(ended) + 1 :]
        displaced = self._displaced.pop(ended)
        if inner:
            self._displaced[inner[0]] = displaced
        else:
            self._turn_seed = displaced.turn_seed
            self.rewind(displaced.state)

    # Inside a pass

    def begin_turn(self, seed: int, steps: int) -> None:
        """Draw from now on as a turn with this seed does after so many optimizer steps."""
        self._turn_seed = seed
        self.after_step(steps)

    def after_step(self, steps: int) -> None:
        """Seed anew after an optimizer step, so that a run that is resumed there draws the same."""
        self._adopt_script_seed()
        if self._turn_seed is not None:
            self._installed_seed = rng.mix(self._turn_seed, steps)
            rng.seed_quietly(self._installed_seed, self._device)

    def seed_for_chunks(self, seed: int) -> None:
        """Draw from this seed, whatever steps follow. A seed that the script has set ends here."""
        self.stop_sharing()
        self._turn_seed, self._installed_seed = None, seed
        rng.seed_all(seed, self._device)

    def start_sharing(self, seed: int) -> None:
        """Draw the same numbers as every worker that gives this seed, until `stop_sharing`."""
        self.stop_sharing()
        self._shared.begin(seed)
        self.is_sharing = True

    def stop_sharing(self) -> None:
        if self.is_sharing:
            self.is_sharing = False
            self._shared.end()

    def current_state(self) -> rng.State:
        self.stop_sharing()
        return rng.get_state(self._device)

    def rewind(self, state: rng.State) -> None:
        """Go back to an earlier `current_state`."""
        self.stop_sharing()
        rng.set_state(state, self._device)
        self._installed_seed = torch.initial_seed()

    # The outer state

    def outer_state(self) -> rng.State:
        self._adopt_script_seed()
        if not self._displaced:
            return rng.get_state(self._device)
        return dict(next(iter(self._displaced.values())).state)

    def update_outer(self, states: rng.State) -> None:
        """Replace the outer state of some of the generators."""
        if self._displaced:
            outermost, displaced = next(iter(self._displaced.items()))
            self._displaced[outermost] = displaced._replace(state=displaced.state | states)
        elif states:
            rng.set_state(rng.get_state(self._device) | states, self._device)

    def _adopt_script_seed(self) -> None:
        """Let a seed that the script has set inside a pass count outside too, as it does in plain PyTorch."""
        self.stop_sharing()
        if self._displaced and torch.initial_seed() != self._installed_seed:
            self._installed_seed = torch.initial_seed()
            self.update_outer({"torch": torch.get_rng_state()})
