"""A small Llama at length 8,192, whole on one worker and split over two.

abreast launch --cpu -n 2 benchmarks/sequence.py
"""

import contenders
import torch
from timing import report, take_turns
from transformers import LlamaConfig, LlamaForCausalLM

import abreast

run = abreast.Run(sequence_parallel=2)
torch.set_num_threads(1)
torch.manual_seed(0)
ids = torch.randint(1024, (1, 8192), device=run.device)
sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
whole, split = (
    LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)) for _ in range(2)
)
optimizers = [contenders.adamw(model.to(run.device)) for model in (whole, split)]
run.prepare(split, optimizers[1])
part, num_targets = run.split_sequence({"input_ids": ids, "labels": ids})
losses = {"P = 1": lambda: whole(ids, labels=ids, use_cache=False).loss, "P = 2": lambda: split(**part).loss}


def activations(name):
    """MB that autograd keeps for backward, each storage counted once and weights left out."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        losses[name]()
    weights = {p.untyped_storage().data_ptr() for model in (whole, split) for p in model.parameters()}
    return f"{sum(size for address, size in saved.items() if address not in weights) / 1e6:.0f}"


alone = contenders.loop(None, optimizers[0], torch.Tensor.backward, lambda _: losses["P = 1"]())
steps = {
    "P = 1": alone if run.is_main else lambda: None,  # the other worker sleeps
    "P = 2": contenders.loop(
        None, optimizers[1], lambda loss: run.backward(loss, num_targets), lambda _: losses["P = 2"]()
    ),
}
report(
    "Llama, length 8,192",
    take_turns(steps, 5, warm_up=1),
    "P = 1",
    activations_MB={n: activations(n) for n in losses}.get,
)
