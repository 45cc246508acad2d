"""The arguments of a `Run` that must be the same on all workers."""

from dataclasses import dataclass

from abreast import compression
from abreast.compression import Compressor
from abreast.errors import check_choice, check_count


@dataclass(frozen=True)
class Settings:
    seed: int | None
    precision: str | None
    compressor: Compressor | None
    shard_optimizer: bool
    sequence_parallel: int
    sync_batch_norm: bool
    bitwise: bool
    shard_parameters: bool | int
    tensor_parallel: int
    offload: bool = False

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_count("seed", self.seed, 0)
        check_choice("precision", self.precision, (None, "bf16", "fp16"))
        check_choice("shard_optimizer", self.shard_optimizer, (False, True))
        check_count("sequence_parallel", self.sequence_parallel)
        check_choice("sync_batch_norm", self.sync_batch_norm, (False, True))
        check_choice("bitwise", self.bitwise, (False, True))
        conflicts = {
            "compression": self.compressor is not None,
            "sequence_parallel": self.sequence_parallel > 1,
        }
        for name, is_given in conflicts.items():
            if self.bitwise and is_given:
                raise ValueError(
                    f"bitwise=True does not go with {name}, whose rounding depends on the workers; "
                    "leave one of them out"
                )
        if not isinstance(self.shard_parameters, bool):
            check_count("shard_parameters", self.shard_parameters)
        check_count("tensor_parallel", self.tensor_parallel)
        if self.tensor_parallel > 1 and self.sequence_parallel > 1:
            raise ValueError("tensor_parallel does not go with sequence_parallel; leave one of them out")
        check_choice("offload", self.offload, (False, True))
        if self.offload and not self.shard_parameters:
            raise ValueError(
                "offload=True keeps sharded parameters on the host; pass shard_parameters=True too"
            )
        if self.shard_parameters:
            self.check_goes_with("shard_parameters")
        if self.tensor_parallel > 1:
            self.check_goes_with("tensor_parallel")

    def check_goes_with(self, sharding: str) -> None:
        """Raise if an option conflicts with sharded models. `sharding` names what has asked for those."""
        conflicts = {
            "compression, which works on whole gradients": self.compressor is not None,
            "bitwise=True, since its sums depend on the workers": self.bitwise,
            "shard_optimizer=True, since the optimizer's state follows the parameters": self.shard_optimizer,
        }
        for conflict, is_given in conflicts.items():
            if is_given:
                raise ValueError(f"{sharding} does not go with {conflict}; leave one of them out")

    def patches_batch_norm(self, num_workers: int) -> bool:
        """For equal bits, one worker must have the patch too, since it cuts a compiled graph."""
        return self.sync_batch_norm and (num_workers > 1 or self.bitwise)

    def describe(self) -> dict[str, object]:
        """By the name of the argument, in a form that workers can compare."""
        values = dict(vars(self))
        values["compression"] = compression.describe(values.pop("compressor"))
        return values
