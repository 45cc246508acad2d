"""Fine-tune distilgpt2 on long windows of a text file, with each window shared among workers.

abreast launch -n 2 examples/finetune_long.py --sequence-parallel 2

Needs `pip install ".[transformers]"`, and downloads the model from huggingface.co.
"""

import argparse
import itertools
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import abreast

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
parser.add_argument("--encoding", default="utf-8-sig", help="of the text, such as utf-16; default: UTF-8")
parser.add_argument("--sequence-parallel", type=int, default=1, help="workers that share each window")
parser.add_argument("--length", type=int, default=1024, help="tokens in a window, 1024 at most")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--dropout", type=float, default=0, help="with dropout, results differ by worker count")
args = parser.parse_args()
if not 2 <= args.length <= 1024:
    parser.error("--length must be from 2 to 1024, the model's number of positions")

text = "\n".join(topics.values())
if args.text:
    try:
        text = args.text.read_text(encoding=args.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        parser.error(f"cannot read {args.text} as {args.encoding} ({error}); check the path and --encoding")

run = abreast.Run(sequence_parallel=args.sequence_parallel)
with run.main_first():  # one worker downloads, and the others find the files in the cache
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], args.dropout)
    model = AutoModelForCausalLM.from_pretrained(MODEL, **dropouts).train()

tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"the text has only {len(tokens)} tokens; give a longer one, or a smaller --length")
windows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
model, optimizer, loader = run.prepare(model, optimizer, DataLoader(windows, args.batch_size, shuffle=True))

while run.step < args.steps:
    for batch in itertools.islice(loader, args.steps - run.step):
        batch, num_targets = run.split_sequence(batch)
        loss = model(**batch).loss
        run.backward(loss, weight=num_targets)
        optimizer.step()
        optimizer.zero_grad()
        run.print(f"update {run.step}: loss {run.mean(loss, num_targets):.4f}")
run.close()
