"""The options and callbacks that `AbreastStrategy` cannot serve."""

import inspect
from typing import Any

from abreast.run.run import Run

_OPTIONS = {
    "device": "use Trainer(accelerator=...)",
    "bitwise": "it needs a loop of your own, over loader.steps(chunk_size=...)",
    "sequence_parallel": "it needs a loop of your own, with run.split_sequence",
    **dict.fromkeys(("log_dir", "trackers"), "use Trainer(logger=...)"),
}
_NEED_WHOLE_WEIGHTS = {"ModelPruning", "StochasticWeightAveraging", "WeightAveraging"}


def check_options(run_options: dict[str, Any]) -> None:
    inspect.signature(Run).bind(**run_options)
    for name in run_options.keys() & _OPTIONS.keys():
        raise ValueError(f"AbreastStrategy cannot take {name}; {_OPTIONS[name]}")
    if run_options.get("precision") == "fp16":
        raise ValueError('AbreastStrategy cannot take precision="fp16"; use Trainer(precision="16-mixed")')


def check_trainer(trainer: Any, is_sharded: bool, num_workers: int) -> None:
    callbacks = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    if "BatchSizeFinder" in callbacks and num_workers > 1:
        raise ValueError("the workers cannot search for a batch size together; find a share's in one process")
    if is_sharded and getattr(trainer.precision_plugin, "scaler", None):
        raise ValueError('precision="16-mixed" does not go with sharded parameters; use "bf16-mixed"')
    if is_sharded and (found := callbacks & _NEED_WHOLE_WEIGHTS):
        raise ValueError(f"{min(found)} does not go with sharded parameters; use shard_optimizer=True")
