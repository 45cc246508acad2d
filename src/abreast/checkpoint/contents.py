"""What a checkpoint holds: collecting it from a run, checking it against one, and putting it back."""

from dataclasses import dataclass, field
from typing import Any

import torch

from abreast import _torch, rng
from abreast.checkpoint import compressors, optimizers, tree
from abreast.checkpoint.checks import check_equal, check_tensors, copied, explained, load_weights
from abreast.comm import Team
from abreast.data.cursor import Cursor
from abreast.data.loader import Loader
from abreast.errors import CheckpointError
from abreast.grads.precision import LossScale
from abreast.grads.reducer import Reducer
from abreast.nested import leaves
from abreast.optim.updates import Updates

_PER_WORKER_BYTES = 1 << 20  # a registered object with more than this is taken from worker 0 alone


@dataclass
class Contents:
    team: Team
    cursor: Cursor
    reducer: Reducer
    updates: Updates
    loss_scale: LossScale | None
    seed: int
    models: list[torch.nn.Module] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    registered: dict[str, Any] = field(default_factory=dict)
    bare: list[int] = field(default_factory=list)  # parameters that only an optimizer brought, by index
    unapplied: bool = False  # whether there has been a reduction since the last step

    def collect(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The models' state, and the rest. All workers get the same outline; worker 0's is written."""
        team, reducer = self.team, self.reducer
        shared, own = team.agree("save (collecting)", self._collect_local)
        workers = list(team.exchange("save (workers)", own).values())
        gradients = {name: p.grad for name, p in zip(reducer.names, reducer.parameters, strict=True)}
        state = {
            "step": self.updates.count,
            "seed": self.seed,
            "parameters": {reducer.names[index]: reducer.parameters[index] for index in self.bare},
            "optimizers": [optimizers.collect(entry, self._names(), team) for entry in self.updates.prepared],
            "schedulers": [{"class": type(s).__name__, "state": s.state_dict()} for s in self.schedulers],
            "registered": shared,
            "loss_scale": self.loss_scale and self.loss_scale.state_dict(),
            "gradients": {name: g for name, g in gradients.items() if g is not None and self.unapplied},
            "reducer": reducer.state_dict(),
            "compressor": compressors.collect(reducer.buckets.compressor, team),
            "data_workers": self.loaders[0]._source.plan.size if self.loaders else team.size,
            "workers": workers,
        }
        return [_torch.uncompiled(model).state_dict() for model in self.models], state

    def check(self, saved: dict[str, Any]) -> None:
        with explained():
            check_equal("the writer", "Run" if "workers" in saved else "Accelerator", "Run")
            for kind, own in self._by_position().items():
                if len(saved[kind]) != len(own):
                    raise CheckpointError(
                        f"it has {len(saved[kind])} {kind}, and this run has prepared {len(own)}"
                    )
            for model, old in zip(self.models, saved["models"], strict=True):
                check_tensors(_torch.uncompiled(model).state_dict(), old)
            check_tensors(
                {self.reducer.names[i]: self.reducer.parameters[i] for i in self.bare}, saved["parameters"]
            )
            for entry, old in zip(self.updates.prepared, saved["optimizers"], strict=True):
                optimizers.check(entry, self._names(), old)
            for scheduler, old in zip(self.schedulers, saved["schedulers"], strict=True):
                check_equal("the scheduler", old["class"], type(scheduler).__name__)
            registered = self._registered_state(saved)
            check_equal("the list of registered objects", sorted(registered), sorted(self.registered))
            for name, item in self.registered.items():
                if isinstance(item, torch.nn.Module):
                    check_tensors(item.state_dict(), registered[name])
            self._check_loaders(saved)

    def restore(self, saved: dict[str, Any]) -> None:
        reducer, own = self.reducer, self._own(saved)
        self.cursor.leave_all()
        reducer.abandon()
        # A user's own load_state_dict is the likeliest to raise, so those go first.
        for name, state in self._registered_state(saved).items():
            self.registered[name].load_state_dict(copied(state))
        for model, state in zip(self.models, saved["models"], strict=True):
            load_weights(_torch.uncompiled(model), state)
        for index in self.bare:
            reducer.parameters[index].data.copy_(saved["parameters"][reducer.names[index]])
        for name, parameter in zip(reducer.names, reducer.parameters, strict=True):
            gradient = saved["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
        self.unapplied = bool(saved["gradients"])
        for entry, state in zip(self.updates.prepared, saved["optimizers"], strict=True):
            optimizers.restore(entry, self._names(), state)
        for scheduler, state in zip(self.schedulers, saved["schedulers"], strict=True):
            scheduler.load_state_dict(copied(state["state"]))
        if self.loss_scale and saved["loss_scale"]:
            self.loss_scale.load_state_dict(saved["loss_scale"])
        reducer.load_state_dict(saved["reducer"])
        compressors.restore(reducer.buckets.compressor, saved["compressor"], self.team)
        self.updates.load_state_dict({"count": saved["step"]})
        self.seed = saved["seed"]  # the data order depends on it
        same_team = len(saved["workers"]) == self.team.size
        for loader, old in zip(self.loaders, copied(own["loaders"]), strict=False):
            # On another number of workers the loop's random streams start afresh, and stay distinct.
            loader._restore(old["state"] if same_team else old["state"] | {"stream": None}, self.seed)
        rng.set_state(copied(own["random"]), self.team.device)

    def _collect_local(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.reducer.window_open:
            raise CheckpointError(
                "cannot save between the micro-batches of an update; save after optimizer.step()"
            )
        states = {name: item.state_dict() for name, item in self.registered.items()}
        large = {name: s for name, s in states.items() if _nbytes(s) > _PER_WORKER_BYTES}
        loaders = [{"signature": loader._signature(), "state": loader._state()} for loader in self.loaders]
        own = {
            "random": self.cursor.outer_state(),
            "loaders": loaders,
            "registered": {name: state for name, state in states.items() if name not in large},
        }
        tree.encode(own, "workers", {})  # what cannot be saved is named here, before it has to travel
        return large, own

    def _by_position(self) -> dict[str, list[Any]]:
        return {"models": self.models, "optimizers": self.updates.prepared, "schedulers": self.schedulers}

    def _names(self) -> optimizers.Names:
        return {key: self.reducer.names[index] for key, index in self.reducer.index_of.items()}

    def _own(self, saved: dict[str, Any]) -> dict[str, Any]:
        workers: list[dict[str, Any]] = saved["workers"]
        return workers[self.team.rank if len(workers) == self.team.size else 0]

    def _registered_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        return {**saved["registered"], **saved["workers"][0]["registered"], **self._own(saved)["registered"]}

    def _check_loaders(self, saved: dict[str, Any]) -> None:
        olds = self._own(saved)["loaders"]
        if len(olds) < len(self.loaders):  # more is fine: some may be prepared only later
            raise CheckpointError(
                f"it has {len(olds)} loaders, and this run has prepared {len(self.loaders)}"
            )
        for number, (loader, old) in enumerate(zip(self.loaders, olds, strict=False)):
            plan = loader._source.plan
            if plan.split == "none" and (len(saved["workers"]), saved["data_workers"]) != (
                self.team.size,
                plan.size,
            ):
                if any(worker["loaders"][number]["state"]["position"] for worker in saved["workers"]):
                    raise CheckpointError(
                        f'loader {number} has split="none" and stood inside an epoch on '
                        f"{len(saved['workers'])} workers, which {self.team.size} cannot continue"
                    )
                continue
            for name, value in loader._signature().items():
                check_equal(f"{name} of loader {number}", old["signature"][name], value)


def _nbytes(state: Any) -> int:
    dense = (leaf for leaf in leaves(state) if not getattr(leaf, "is_sparse", False))
    return sum(getattr(leaf, "nbytes", 0) for leaf in dense)
