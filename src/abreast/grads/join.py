"""Training on uneven inputs: workers that run dry stand in until all have."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from abreast.comm.replicate import replicate
from abreast.comm.team import Replies, Team
from abreast.errors import AbreastError
from abreast.grads.reducer import Reducer

_CALL = "join (aligning)"


class Join:
    """`stateful` gives the objects, with a `state_dict`, that a dry worker falls behind on."""

    def __init__(self, team: Team, reducers: list[Reducer], stateful: Callable[[], Sequence[Any]]) -> None:
        self.servers: list[Callable[[str, Replies], None]] = []
        self._team = team
        self._reducers = reducers
        self._stateful = stateful

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        if self._team.joining:
            raise AbreastError("join() is already active; one around the whole loop is enough")
        self._team.joining = True
        try:
            yield
            self._team.rest(self._serve, self._align, leaving=True)
        finally:
            self._team.joining = False

    def rest(self) -> None:
        """A meeting point inside the context, such as the end of an epoch. Outside it, nothing."""
        if self._team.joining:
            self._team.rest(self._serve, self._align, leaving=False)

    def _serve(self, call: str, replies: Replies) -> None:
        for reducer in self._reducers:
            reducer.serve(call)
        for server in self.servers:
            server(call, replies)

    def _align(self, source: int) -> None:
        team, behind = self._team, self._team.rank != source
        objects = self._stateful()
        kinds = team.exchange(_CALL, [type(item).__name__ for item in objects])
        if any(names != kinds[0] for names in kinds.values()):
            raise AbreastError(
                f"the workers hold different objects, {kinds}; name them: join(optimizer, ...)"
            )
        for reducer in self._reducers:
            team.broadcast(reducer.parameters, source)
            gradients = replicate(team, _CALL, reducer.settled_gradients(), source)
            if behind:
                reducer.set_settled_gradients(gradients)
        for item in objects:
            state = replicate(team, _CALL, None if behind else item.state_dict(), source)
            if behind:
                item.load_state_dict(state)
