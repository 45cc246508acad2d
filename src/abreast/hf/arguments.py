"""The Trainer's arguments: connecting them to the workers, and refusing what cannot be honoured."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from abreast._util.overrides import environment
from abreast.checkpoint.storage import RemotePath, find_folder
from abreast.errors import check_count, warn
from abreast.launcher.slurm_mpi import scheduler_environment
from abreast.launcher.world import join_world

_AS_GIVEN = "_abreast_as_given"

_SHARD = 'leave it out, and pass run_options={"shard_parameters": True} or {"shard_optimizer": True}'
_REFUSED = {
    "deepspeed": _SHARD,
    "fsdp": _SHARD,
    "parallelism_config": "leave it out, and put tensor_parallel or sequence_parallel into run_options",
    "auto_find_batch_size": "set per_device_train_batch_size, which one worker cannot change alone",
    "save_on_each_node": "leave it out; the other machines need no copy of worker 0's output_dir",
    "enable_jit_checkpoint": "have a callback set control.should_save when trainer.run.should_stop is true",
}
_WITHOUT_EFFECT = ("ddp_bucket_cap_mb", "ddp_static_graph", "ddp_broadcast_buffers")
_REFUSED_RUN_OPTIONS = {
    "seed": "use TrainingArguments(seed=...)",
    "device": "use TrainingArguments(use_cpu=...)",
    "sync_batch_norm": "BatchNorm sees one micro-batch, as in one process; leave it out",
    "bitwise": "it needs a loop of your own, over loader.steps(chunk_size=...)",
    **dict.fromkeys(("log_dir", "trackers"), "use TrainingArguments(report_to=...)"),
}


def connect(args: TrainingArguments) -> None:
    """Join the workers, and have the arguments find their device and rank again if they were mistaken.

    Arguments are made before any Trainer. They take a CPU worker for a job of its own unless they have
    `use_cpu`, and know nothing of `srun`.
    """
    on_cpu = args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")
    wanted = "cpu" if on_cpu else os.environ.get("ABREAST_DEVICE")
    if not (wanted or "WORLD_SIZE" in os.environ or scheduler_environment(os.environ)):
        return
    world = join_world(wanted, args.ddp_timeout)
    if world.size > 1:
        os.environ.setdefault("LOCAL_RANK", str(world.local_rank))
    is_cpu = world.device.type == "cpu"
    if (args.world_size, args.device, args.use_cpu) == (world.size, world.device, is_cpu):
        return
    if is_cpu:
        args.use_cpu, args.dataloader_pin_memory = True, False
    del args._setup_devices  # a cached property
    # Accelerate would choose "cpu:0", onto which older Trainers fail to load an optimizer's state.
    with environment(ACCELERATE_TORCH_DEVICE=str(world.device)):
        args._setup_devices  # noqa: B018


def check_output_dir(args: TrainingArguments) -> None:
    if isinstance(find_folder(args.output_dir), RemotePath) and args.push_to_hub:
        raise ValueError(
            "push_to_hub does not go with a URL as output_dir; use a local folder, or push later"
        )


def check(args: TrainingArguments, run_options: Mapping[str, Any]) -> None:
    for name, cure in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"abreast.hf cannot honour {name}; {cure}")
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"):
        if parse_flag_from_env(name):
            raise ValueError(f"abreast.hf cannot honour the variable {name}; {_SHARD}")
    for name, cure in _REFUSED_RUN_OPTIONS.items():
        if name in run_options:
            raise ValueError(f"the Trainer's run_options cannot have {name}; {cure}")
    if "lomo" in args.optim.value or "layerwise" in args.optim.value:
        raise ValueError(
            f'abreast.hf cannot honour optim="{args.optim.value}", which steps during backward, before the '
            "workers' gradients are summed; choose another optimizer"
        )
    if args.fp16 and (run_options.get("shard_parameters") or run_options.get("tensor_parallel", 1) != 1):
        raise ValueError("fp16=True does not go with shard_parameters or tensor_parallel; use bf16=True")
    if args.neftune_noise_alpha and run_options.get("sequence_parallel", 1) != 1:
        raise ValueError(
            "neftune_noise_alpha does not go with sequence_parallel, since it scales its noise by the length "
            "that a worker sees; leave one of them out"
        )
    for name in _WITHOUT_EFFECT:
        if getattr(args, name, None) is not None:
            warn(f"{name} has no effect, since abreast.hf does not use DDP; leave it out")


def watch_drop_last(kind: type) -> None:
    """Have the arguments of a sentence-transformers trainer remember the `dataloader_drop_last` given.

    In a process group they turn it on.
    """
    if _is_of_sentence_transformers(kind):
        bases = sys.modules["sentence_transformers"].SentenceTransformerTrainingArguments.__mro__
        remember_given(
            next(own for own in bases if TrainingArguments in own.__bases__), ["dataloader_drop_last"]
        )


def remember_given(kind: Any, names: Iterable[str]) -> None:
    """Have a class of arguments keep the values that it is given for some fields, which it overwrites."""
    if _AS_GIVEN in vars(kind):
        return
    original = kind.__post_init__

    @functools.wraps(original)
    def post_init(args: TrainingArguments) -> None:
        setattr(args, _AS_GIVEN, {name: getattr(args, name) for name in names})
        original(args)

    kind.__post_init__ = post_init
    setattr(kind, _AS_GIVEN, None)


def given_values(args: TrainingArguments) -> dict[str, Any] | None:
    """Return what `remember_given` has kept, or None for arguments that were made before that."""
    return getattr(args, _AS_GIVEN, None)


def restore_drop_last(args: TrainingArguments) -> None:
    """Undo the `dataloader_drop_last` that sentence-transformers has set, and one process would not have."""
    is_distributed = args.parallel_mode is ParallelMode.DISTRIBUTED
    if not (_is_of_sentence_transformers(type(args)) and is_distributed and args.dataloader_drop_last):
        return
    given = given_values(args)
    args.dataloader_drop_last = given is not None and given["dataloader_drop_last"]
    if given is None:
        warn(
            "sentence-transformers sets dataloader_drop_last under a launcher, and it was turned off again; "
            "if your script has asked for it, define the trainer's class before making the arguments"
        )


def _is_of_sentence_transformers(kind: type) -> bool:
    return any(base.__module__.startswith("sentence_transformers.") for base in kind.__mro__)


def accumulation_for(global_batch_size: int, micro_batch_size: int) -> int:
    """Return the micro-batches in a global batch. The error's cure keeps that, since the run may resume."""
    check_count("global_batch_size", global_batch_size)
    count, rest = divmod(global_batch_size, micro_batch_size)
    if rest:
        raise ValueError(
            f"the global batch of {global_batch_size} is no multiple of per_device_train_batch_size="
            f"{micro_batch_size}; set {_fitting_micro_batch(global_batch_size, micro_batch_size)}"
        )
    return count


def check_resumed_batch(args: TrainingArguments, checkpoint: str, saved: int, given: int | None) -> None:
    """Raise one error for all that keeps a run from its checkpoint's global batch."""
    size = args.per_device_train_batch_size
    if (given is not None and args.ignore_data_skip) or (given in (None, saved) and saved % size == 0):
        return
    keep = [f"global_batch_size={saved}"] * (given not in (None, saved))
    keep += [_fitting_micro_batch(saved, size)] * bool(saved % size)
    other = -(-(given or saved) // size) * size
    raise ValueError(
        f"{checkpoint} was trained with global_batch_size={saved}, and cannot go on with "
        f"{'' if given is None else f'a global batch of {given} in '}micro-batches of {size}; set "
        f"{' and '.join(keep)}. Or, to give up its place in the data, set global_batch_size={other} and "
        "ignore_data_skip=True"
    )


def _fitting_micro_batch(global_batch_size: int, wanted: int) -> str:
    """Suggest the largest micro-batch that divides the global batch, and is no larger than `wanted`."""
    size = max(size for size in range(1, wanted + 1) if global_batch_size % size == 0)
    return f"per_device_train_batch_size={size}"
