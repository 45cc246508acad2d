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

    def patches_batch_norm(self, num_workers: int) -> bool:
        """For equal bits, one worker must have the patch too, since it cuts a compiled graph."""
        return self.sync_batch_norm and (num_workers > 1 or self.bitwise)

    def describe(self) -> dict[str, object]:
        """By the name of the argument, in a form that workers can compare."""
        values = dict(vars(self))
        values["compression"] = compression.describe(values.pop("compressor"))
        return values
