"""The weights of a LoRA model with its adapters merged in, one layer at a time."""

import collections
import contextlib
from typing import Any

import torch

from abreast.comm import WorkerGroup
from abreast.comm.unshard import assemble
from abreast.errors import CheckpointError
from abreast.weights import peft_export, peft_load, transformers_files
from abreast.weights.transformers_files import Weights

_WHOLE_WAY = "inside run.gathered(model), save copy.deepcopy(model).merge_and_unload()"


class MergedModel:
    """Has the base of a PEFT model, and its weights under the names that they have with no adapters."""

    def __init__(self, workers: WorkerGroup, model: Any) -> None:
        if not hasattr(model, "get_base_model"):
            raise ValueError("merge=True needs a PeftModel; leave it out")
        if model.active_peft_config.peft_type != "LORA" or getattr(model.get_base_model(), "is_quantized", 0):
            raise CheckpointError(f"only LoRA on unquantized weights is merged by parts; {_WHOLE_WAY}")
        self.base: Any = transformers_files.plain_module(model.get_base_model())
        self._workers = workers
        self._layers: dict[torch.Tensor, list[Any]] = collections.defaultdict(list)  # by what they change
        layer: Any
        for layer in self.base.modules():
            if hasattr(layer, "lora_A"):
                for parameter in layer.get_base_layer().parameters():
                    self._layers[parameter].append(layer)
        self.weights = self._rename(self.base.state_dict(keep_vars=True), model.active_adapter)

    def assemble(self, tensor: torch.Tensor) -> torch.Tensor:
        """Put one of the `weights` together on worker 0, and have PEFT merge into it. All workers call it."""
        layers = self._layers.get(tensor, [])
        if not layers:
            return assemble(self._workers, tensor, 0)
        together = torch.nn.ModuleList(layers)
        wholes: peft_export.Replacements = {
            own: torch.nn.Parameter(assemble(self._workers, own, 0).detach().clone(), requires_grad=False)
            for own in together.parameters()
        }
        if self._workers.rank == 0:
            with peft_export.as_plain_model(together, wholes), contextlib.ExitStack() as undo:
                for layer in layers:
                    undo.callback(setattr, layer, "merged_adapters", list(layer.merged_adapters))
                    layer.merge()
        return wholes[tensor].detach()

    def _rename(self, state: Weights, adapter: str) -> Weights:
        weights, copies = {}, {}
        for key, tensor in state.items():
            name = peft_load.name_in_base(transformers_files.plain_name(key))
            if name is not None and f".modules_to_save.{adapter}." in name:
                copies[name.replace(f".modules_to_save.{adapter}.", ".")] = tensor
            elif name is not None and ".modules_to_save." not in name:
                weights[name.replace(".original_module.", ".")] = tensor
        num_names, num_copies = (collections.Counter(own.values()) for own in (weights, copies))
        for name in weights:
            is_untied = name in copies and num_names[weights[name]] > num_copies[copies[name]]
            if is_untied or ".token_adapter." in name:
                raise CheckpointError(
                    f"{name} is tied or trained by rows, and is not merged by parts; {_WHOLE_WAY}"
                )
        return weights | copies
