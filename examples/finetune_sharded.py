"""Fine-tune all weights of a language model on a text file, with no worker holding the whole model.

abreast launch -n 2 examples/finetune_sharded.py --output tuned

Needs `pip install ".[transformers]"`, and downloads the model from huggingface.co.
"""

import argparse
import itertools
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
parser.add_argument("--encoding", default="utf-8-sig", help="of the text, such as utf-16; default: UTF-8")
parser.add_argument("--tensor-parallel", type=int, default=1, help="workers that split each layer")
parser.add_argument("--length", type=int, default=128, help="tokens in a window")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--checkpoints", type=Path, help="a folder to save to at the end, and to resume from")
parser.add_argument("--output", type=Path, help="a folder for the model and its tokenizer")
args = parser.parse_args()
if args.length < 2:
    parser.error("--length must be 2 or more")

text = "\n".join(topics.values())
if args.text:
    try:
        text = args.text.read_text(encoding=args.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        parser.error(f"cannot read {args.text} as {args.encoding} ({error}); check the path and --encoding")

run = abreast.Run(seed=0, shard_parameters=True, tensor_parallel=args.tensor_parallel)
with run.main_first():  # one worker downloads, and the others find the files in the cache
    tokenizer, config = AutoTokenizer.from_pretrained(args.model), AutoConfig.from_pretrained(args.model)
    generation_config = GenerationConfig.from_pretrained(args.model)
with abreast.empty_parameters():
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model.generation_config = generation_config

tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"the text has only {len(tokens)} tokens; give a longer one, or a smaller --length")
windows = tokens.unfold(0, args.length, args.length)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
model, optimizer, loader = run.prepare(model, optimizer, DataLoader(windows, args.batch_size, shuffle=True))
if not (args.checkpoints and run.load(args.checkpoints, missing_ok=True)):
    run.load_weights(model, args.model)

model.train()
while run.step < args.steps:
    for batch in itertools.islice(loader, args.steps - run.step):
        loss = model(batch, labels=batch, use_cache=False).loss
        run.backward(loss)
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.print(f"update {run.step}: loss {loss.item():.4f}")
if args.checkpoints:
    run.save(args.checkpoints)
if args.output:
    run.export(model, args.output)
    if run.is_main:
        tokenizer.save_pretrained(args.output)

if run.data_rank == 0:  # the other workers lend their parts while they wait in `close`
    prompt = tokens[None, :8].to(run.device)
    sample = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)
    run.print("\n" + tokenizer.decode(sample[0]) + "\n")
run.close()
