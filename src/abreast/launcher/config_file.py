"""Reading the YAML file of `accelerate config`, as defaults for the flags of `abreast launch`."""

from pathlib import Path
from typing import Any

import yaml

_MAX_BYTES = 1 << 16
_HOW_TO_SHARD = "pass shard_parameters=True or shard_optimizer=True to Run or to run_options"
_SHARD = f"take it out, and {_HOW_TO_SHARD}"
_FLAGS = {  # by key: the flag's name, and the type of its value
    "num_processes": ("num_processes", int),
    "num_machines": ("nnodes", int),
    "machine_rank": ("node_rank", int),
    "main_process_ip": ("master_addr", str),
    "main_process_port": ("master_port", int),
    "mixed_precision": ("mixed_precision", str),
    "rdzv_backend": ("rdzv_backend", str),
    "use_cpu": ("cpu", bool),
}
_ON_ACCELERATORS = (
    "MULTI_GPU",
    "MULTI_NPU",
    "MULTI_XPU",
    "MULTI_MLU",
    "MULTI_MUSA",
    "MULTI_SDAA",
    "MULTI_HPU",
)
# `accelerate config` writes these too. By key: the values that ask for nothing, and the cure for others.
_IDLE: dict[str, tuple[tuple[object, ...], str]] = {
    "compute_environment": (("LOCAL_MACHINE",), "start abreast launch on each machine yourself"),
    "distributed_type": (
        ("NO", False, "MULTI_CPU", *_ON_ACCELERATORS),
        f"use MULTI_GPU; for sharding, {_HOW_TO_SHARD}",
    ),
    "gpu_ids": (("all",), "take it out, and set CUDA_VISIBLE_DEVICES"),
    "same_network": ((True,), "take it out, and pass --rdzv-endpoint"),
    "main_training_function": (("main",), "take it out, and call that function in the script"),
    "downcast_bf16": (("no",), "take it out; it is for TPUs"),
    "debug": ((), "take it out; the workers' calls are always compared"),
    "enable_cpu_affinity": ((), "take it out, and pass --numa-binding"),
    "deepspeed_config": ((), _SHARD),
    "fsdp_config": ((), _SHARD),
    "dynamo_config": (({"dynamo_backend": "NO"},), "take it out, and call torch.compile in the script"),
    "parallelism_config": ((), "take it out, and pass tensor_parallel or sequence_parallel to Run"),
    "mpirun_config": ((), "take it out, and start the script with mpirun itself"),
    **dict.fromkeys(
        ("megatron_lm_config", "fp8_config", "ipex_config", "commands", "command_file"), ((), "take it out")
    ),
    **dict.fromkeys(
        ("tpu_env", "tpu_use_cluster", "tpu_use_sudo", "tpu_name", "tpu_zone"),
        ((), "take it out; TPUs are not supported"),
    ),
}


def read(path: str) -> dict[str, Any]:
    """Return a file's settings by the names of the flags. Raises `ValueError` for any that cannot work."""
    settings = _load(Path(path).expanduser())
    flags, problems = {}, []
    for key, value in settings.items():
        if key in _FLAGS and value is not None:
            try:
                flags[_FLAGS[key][0]] = _convert(key, value)
            except ValueError as error:
                problems.append(f"{key}: {error}")
        elif key not in _FLAGS and key not in _IDLE:
            problems.append(
                f"{key}: it is not known; take it out. The keys that count are {', '.join(_FLAGS)}"
            )
        elif key in _IDLE and not _is_off(value) and value not in _IDLE[key][0]:
            problems.append(f"{key}: {_IDLE[key][1]}")
    if problems:
        raise ValueError(f"it has settings that cannot be honoured. {'. '.join(problems)}")
    kind = settings.get("distributed_type")
    if kind == "MULTI_CPU":
        flags["cpu"] = True
    elif kind in ("NO", False):
        flags.setdefault("num_processes", 1)
    return flags | {"multi_gpu": kind in _ON_ACCELERATORS and not flags.get("cpu")}


def _load(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise ValueError(
                f"it has more than {_MAX_BYTES} bytes; give the file that accelerate config wrote"
            )
        settings = yaml.safe_load(text)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it cannot be read ({' '.join(str(error).split())})") from None
    if not isinstance(settings, dict):
        raise ValueError("it must have lines such as `num_processes: 8`")
    return settings


def _convert(key: str, value: object) -> object:
    kind = _FLAGS[key][1]
    if key == "mixed_precision":
        value = "no" if value is False else value  # YAML reads a bare no as false
        if value not in ("no", "bf16", "fp16"):
            raise ValueError("use no, bf16 or fp16")
    if kind is int and isinstance(value, str) and value.isdecimal():
        value = int(value)
    if type(value) is not kind:
        raise ValueError(f"give {({int: 'a whole number', bool: 'true or false', str: 'a text'})[kind]}")
    if key in ("num_processes", "num_machines") and value < 1:  # type: ignore[operator]
        raise ValueError("give 1 or more")
    return str(value) if key == "num_machines" else value


def _is_off(value: object) -> bool:
    return value is None or value is False or value in ("", [], {})
