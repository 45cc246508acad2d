"""The models that a Trainer holds: building those with a name empty, and preparing each."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from abreast._torch.compiler import uncompiled
from abreast._util.empty_parameters import empty_parameters
from abreast._util.overrides import replaced
from abreast.errors import warn

_FOR_THE_HUB = ("revision", "trust_remote_code", "token", "cache_dir", "local_files_only")
_USE_THE_MODEL = ("precompute_ref_log_probs", "cast_lm_head_to_fp32")  # while the trainer is being made
_READ_THE_BASE = ("use_dora", "modules_to_save", "trainable_token_indices", "layer_replication")


class HeldModels:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # For each model that is still empty: its name and revision.
        self._sources: weakref.WeakKeyDictionary[Any, tuple[str, str | None]] = weakref.WeakKeyDictionary()

    def prepare(self, model: torch.nn.Module, is_trained: bool) -> None:
        """Shard or align a model as the run's options say, and fill it if it was built empty."""
        run, plain = self._trainer.run, uncompiled(model)
        is_policy = is_trained or plain is uncompiled(getattr(self._trainer, "model", model))
        if is_trained or (is_policy and run.integration.shards_models):
            run.prepare(model)
        else:
            run.integration.prepare_untrained(plain, is_frozen=not is_policy)
        run.integration.split_sequences_in(plain)
        for inner in plain.modules():
            if inner in self._sources:
                name, revision = self._sources.pop(inner)
                run.load_weights(plain, name, revision=revision)

    def build(self, name: str, **options: Any) -> Any:
        """Do as TRL does with a model's name, but leave the parameters empty until `prepare`."""
        hub = {key: options.pop(key) for key in _FOR_THE_HUB if key in options}
        dtype = options.pop("dtype", "float32")
        options.pop("device_map", None)
        config, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **hub, **options
        )
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        if obstacles := sorted(unused.keys() - {"name_or_path", "_from_auto", *_FOR_THE_HUB}):
            raise _NeedsWholeModel(obstacles[0])
        if architecture is None or getattr(config, "quantization_config", None):
            raise _NeedsWholeModel("its own code, or quantized weights")
        dtype = config.dtype if dtype in ("auto", None) else dtype
        with torch.random.fork_rng(devices=[]), empty_parameters():
            model = architecture._from_config(config, dtype=dtype).eval()
        with contextlib.suppress(OSError):  # it has no such file, and keeps what its configuration gives
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
        self._sources[model] = name, hub.get("revision")
        return model

    @contextlib.contextmanager
    def building_empty(self, args: Any, peft_config: Any) -> Iterator[None]:
        """Have the trainer's TRL classes `build` the models that they are given by name."""
        obstacle = next((name for name in _USE_THE_MODEL if getattr(args, name, None)), "")
        template = getattr(args, "chat_template_path", None)
        if template is not None and not os.path.isfile(template):  # its tokenizer may add tokens
            obstacle = "chat_template_path"
        if peft_config is not None and not _is_plain_lora(peft_config):
            obstacle = "adapters that are made from its weights"
        modules = {sys.modules[base.__module__] for base in type(self._trainer).__mro__}
        with contextlib.ExitStack() as stack:
            for module in (own for own in modules if own.__name__.startswith("trl.")):
                if stock := getattr(module, "create_model_from_path", None):
                    build = functools.partial(self._build_if_possible, stock, obstacle)
                    stack.enter_context(replaced(module, create_model_from_path=build))
                if stock := getattr(module, "get_peft_model", None):
                    stack.enter_context(
                        replaced(module, get_peft_model=functools.partial(_add_adapters, stock))
                    )
            yield

    def _build_if_possible(
        self, stock: Callable[..., Any], obstacle: str, name: str, architecture: Any = None, **options: Any
    ) -> Any:
        try:
            if obstacle or architecture is not None:
                raise _NeedsWholeModel(obstacle or "a new head")
            return self.build(name, **options)
        except _NeedsWholeModel as cause:
            warn(f"each worker loads {name} whole before it is sharded, because of {cause}")
            return stock(name, architecture, **options | {"device_map": None})


class _NeedsWholeModel(ValueError):
    """Its text names what only `from_pretrained` can do."""


def _is_plain_lora(config: Any) -> bool:
    is_random = getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
    return config.peft_type == "LORA" and is_random and not any(getattr(config, n, 0) for n in _READ_THE_BASE)


def _add_adapters(get_peft_model: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    """Add adapters to a model, and keep the values that they have drawn even if that is empty."""
    made = {}

    def note(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and not parameter.is_meta:
            made[module, name] = parameter

    with register_module_parameter_registration_hook(note):
        adapted = get_peft_model(model, *args, **options)
    for (module, name), parameter in made.items():
        if (moved := getattr(module, name)).is_meta:
            values = parameter.detach().to(model.dtype).to(moved.dtype)  # as PEFT rounds them
            setattr(module, name, torch.nn.Parameter(values, moved.requires_grad))
    return adapted
