"""Pre-train a GPT on windows at random offsets in files of tokens, with no DataLoader.

python examples/pretrain_gpt.py
abreast launch -n 2 examples/pretrain_gpt.py --data openwebtext --checkpoints checkpoints

The folder holds train.bin and val.bin, each one row of 16-bit tokens, as nanoGPT prepares them. Any number of
workers gives the same model, also after a kill.
"""

import argparse
import contextlib
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import abreast

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 3
BATCH_SIZE, ACCUMULATION, EVALUATION_BATCHES = 8, 2, 4  # a batch is that of all workers together
LEARNING_RATE, WARM_UP = 3e-3, 20


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def read_tokens(path):
    """Map a file, so that each worker reads only the windows that it trains on."""
    if not path.is_file() or path.stat().st_size % 2 or path.stat().st_size <= 2 * CONTEXT:
        raise SystemExit(f"{path} must be a file of more than {CONTEXT} tokens, with 16 bits for each")
    return np.memmap(path, np.uint16, "r")


def batch_loss(run, model, tokens, vocabulary):
    """Draw a global batch, and return the loss on this worker's share of it."""
    offsets = run.share(torch.randint(len(tokens) - CONTEXT, (BATCH_SIZE,)))
    windows = np.stack([tokens[offset : offset + CONTEXT + 1] for offset in offsets.tolist()])
    if windows.max() >= vocabulary:
        raise SystemExit(f"the data has the token {windows.max()}; give a larger --vocabulary")
    windows = torch.from_numpy(windows.astype(np.int64)).to(run.device)
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def estimate_loss(run, model, tokens, vocabulary):
    meter = run.meter()
    for _ in range(EVALUATION_BATCHES):
        meter.add(batch_loss(run, model, tokens, vocabulary))
    return meter.compute().item()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, help="default: the bytes of the reference that ships with Python"
    )
    parser.add_argument("--vocabulary", type=int, help="default: 50304 with --data, for GPT-2's tokens")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--interval", type=int, default=100, help="updates between evaluations and saves")
    parser.add_argument("--checkpoints", type=Path, help="save into this folder, and resume from it")
    args = parser.parse_args()
    if min(args.updates, args.interval) < 1:
        parser.error("--updates and --interval must be 1 or more")
    args.vocabulary = args.vocabulary or (50304 if args.data else 256)
    return args


def main():
    args = parse_arguments()
    if args.data:
        train, validation = read_tokens(args.data / "train.bin"), read_tokens(args.data / "val.bin")
    else:
        text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
        train, validation = np.split(text, [len(text) * 9 // 10])

    def factor(step):
        return min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / args.updates))

    run = abreast.Run()
    torch.manual_seed(0)  # with no rank in it, since all workers must draw the same offsets
    model = GPT(args.vocabulary)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    model, optimizer, scheduler = run.prepare(model, optimizer, scheduler)
    if args.checkpoints and run.load(args.checkpoints, missing_ok=True):
        run.print(f"Resumed at update {run.step}")

    while run.step < args.updates:
        for number in range(1, ACCUMULATION + 1):
            with run.no_sync() if number < ACCUMULATION else contextlib.nullcontext():
                run.backward(batch_loss(run, model, train, args.vocabulary))
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.step % args.interval == 0 or run.step == args.updates:
            losses = [estimate_loss(run, model, tokens, args.vocabulary) for tokens in (train, validation)]
            run.print(f"update {run.step}: training loss {losses[0]:.4f}, validation loss {losses[1]:.4f}")
            if args.checkpoints:
                run.save(args.checkpoints)
    run.close()


if __name__ == "__main__":
    main()
