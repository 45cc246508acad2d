"""The arguments of TRL's trainers that generate: their batches as in one process, and what is refused."""

import sys
from collections.abc import Mapping
from typing import Any

from abreast.errors import warn
from abreast.hf import arguments

_SERVED = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
_GENERATE_IN_THEIR_STEP = ("GKDTrainer", "OnlineDPOTrainer")
_SIZES = ("generation_batch_size", "steps_per_generation")
_NO_SEEDS = "whose samples depend on who asks for them; leave it out, and the model's generate is used"
_REFUSED_SETTINGS = {
    "use_vllm": _NO_SEEDS,
    "use_transformers_continuous_batching": _NO_SEEDS,
    "use_adaptive_entropy": "whose state follows one worker's micro-batches; use a fixed entropy_coef",
}
_REFUSED_INPUTS = ("tools", "environment_factory", "rollout_func")
_OTHER_SEARCHES = ("num_beams", "num_return_sequences", "prompt_lookup_num_tokens", "assistant_early_exit")


def base_of(trainer: Any) -> Any:
    """Return `GRPOTrainer` or `RLOOTrainer`, if a trainer or its class derives from one, or else None."""
    kind = trainer if isinstance(trainer, type) else type(trainer)
    return next((base for base in kind.__mro__ if base.__module__ in _SERVED), None)


def watch_sizes(kind: type) -> None:
    """Have the configuration of a trainer class remember which size of a generation it was given."""
    if (base := base_of(kind)) is not None:
        name = base.__name__.replace("Trainer", "Config")
        arguments.remember_given(getattr(sys.modules[base.__module__], name), _SIZES)


def check_class(kind: type) -> None:
    """Refuse TRL's other trainers that generate. Most have a loader that repeats prompts across workers."""
    for base in kind.__mro__:
        if not base.__module__.startswith("trl.") or base.__module__ in _SERVED:
            continue
        if {"get_train_dataloader", "train"} & vars(base).keys() or base.__name__ in _GENERATE_IN_THEIR_STEP:
            raise TypeError(
                f"abreast.hf cannot run {base.__name__}, which generates while it trains; use GRPOTrainer or "
                "RLOOTrainer, or leave TrainerMixin out"
            )


def check(args: Any, inputs: Mapping[str, Any], max_tokens: int | None) -> None:
    """Refuse what cannot be shared out, before TRL starts any server or thread for it."""
    for name, reason in _REFUSED_SETTINGS.items():
        if getattr(args, name, False):
            raise ValueError(f"abreast.hf cannot honour {name}, {reason}")
    given = [name for name in _REFUSED_INPUTS if inputs.get(name)]
    given += [
        name for name in _OTHER_SEARCHES if (getattr(args, "generation_kwargs", None) or {}).get(name, 1) != 1
    ]
    if given := given + ["max_tokens"] * (max_tokens is not None):
        raise ValueError(f"abreast.hf cannot honour {given[0]} in a trainer that generates; leave it out")


def check_trainer(trainer: Any) -> None:
    if trainer._is_vlm:
        raise ValueError("abreast.hf cannot generate from images; give a tokenizer as processing_class")
    if trainer.args.eval_strategy != "no":
        check_evaluation(trainer)


def check_evaluation(trainer: Any) -> None:
    size, group = trainer.args.per_device_eval_batch_size, trainer.num_generations_eval
    if size % group:
        raise ValueError(
            f"one worker evaluates a whole batch, so per_device_eval_batch_size={size} must hold whole "
            f"groups; make it a multiple of {group}"
        )


def generation_batch_size(trainer: Any, saved: int | None) -> int:
    """Return the completions in one generation, as the arguments mean it with the trainer's global batch."""
    args, size = trainer.args, trainer.args.per_device_train_batch_size
    given = arguments.given_values(args)
    is_usual = args.steps_per_generation == args.gradient_accumulation_steps
    if given is None and trainer.global_batch_size * args.steps_per_generation == (
        args.generation_batch_size * args.gradient_accumulation_steps
    ):
        return int(args.generation_batch_size)  # the global batch is the stock one, so all readings agree
    if given is None:
        given = _guess_sizes(args, is_usual, trainer.run.world_size)
    if given["generation_batch_size"] is not None:
        result = given["generation_batch_size"]
    elif given["steps_per_generation"] is None:
        result = trainer.global_batch_size
    elif trainer._given_global_batch_size is None:
        result = saved or size * given["steps_per_generation"] * trainer._num_replicas
    else:
        result = size * given["steps_per_generation"]
    if result % trainer.num_generations:
        raise ValueError(
            f"a generation of {result} completions has no whole groups of num_generations="
            f"{trainer.num_generations}; make global_batch_size or generation_batch_size a multiple of that"
        )
    return int(result)


def _guess_sizes(args: Any, is_usual: bool, num_workers: int) -> dict[str, Any]:
    """Read a configuration that was made before the trainer's class, and so hides what it was given."""
    cure = "define the trainer's class before making its arguments"
    if is_usual:
        warn(f"each update gets a generation of its own; if the script has asked for another size, {cure}")
        return dict.fromkeys(_SIZES)
    if num_workers > 1:
        raise ValueError(f"abreast.hf cannot tell whether {' or '.join(_SIZES)} was given; {cure}")
    return {name: getattr(args, name) for name in _SIZES}


def check_resumed(trainer: Any, saved: Mapping[str, Any], batch_size: int) -> None:
    sizes = saved["batch_size"], saved["micro_batch_size"]
    if sizes != (batch_size, trainer.args.per_device_train_batch_size):
        raise ValueError(
            f"the checkpoint has generations of {sizes[0]} completions, in micro-batches of {sizes[1]}; keep "
            "those sizes or, to give up its place in the data, set ignore_data_skip=True"
        )
