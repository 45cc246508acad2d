"""Train a small byte-level GPT on a text file. Any number of workers gives the same model.

python examples/train_gpt.py
abreast launch -n 2 examples/train_gpt.py --text book.txt --checkpoints checkpoints
abreast launch -n 3 examples/train_gpt.py --dropout 0.1 --bitwise --updates 500
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 3
BATCH_SIZE, LEARNING_RATE = 16, 3e-3


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.drop(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.head(self.blocks(self.bytes(tokens) + self.positions[: tokens.shape[1]]))


def read_windows(path=None):
    """The text as rows of CONTEXT + 1 bytes: nine in ten for training, the rest for validation."""
    text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    if len(text) <= 10 * CONTEXT:
        raise SystemExit(f"{path} has only {len(text)} bytes; give a text of more than {10 * CONTEXT}")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    held_out = torch.arange(len(windows)) % 10 == 9
    return windows[~held_out], windows[held_out]


def make_optimizer(model, steps):
    """AdamW with a short warm-up, and then a linear decay to a tenth."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    factor = lambda step: min((step + 1) / 30, max(1 - step / steps, 0.1))  # noqa: E731
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def loss_of(model, windows):
    """One loss per window."""
    inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
    losses = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


@torch.no_grad()
def validate(run, model, loader):
    """Every window is scored once, however the last batch divides."""
    model.eval()
    losses = torch.cat([run.gather(loss_of(model, windows)) for windows in loader])
    model.train()
    return losses.mean().item()


def digest(model):
    """The SHA-256 of the weights."""
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


@torch.no_grad()
def generate(model, prompt, length, device):
    tokens = torch.tensor([list(prompt.encode())], device=device)
    for _ in range(length):
        logits = model(tokens[:, -CONTEXT:])[:, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.6).softmax(1), 1)], dim=1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=int, default=2)
    length.add_argument("--updates", type=int)
    parser.add_argument("--checkpoints", type=Path, help="save into this folder, and resume from it")
    parser.add_argument("--compression", choices=["fp16", "bf16", "int8", "powersgd"])
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--bitwise", action="store_true", help="the same bits on any number of workers")
    parser.add_argument("--chunk-size", type=int, help="default: 4 with --dropout or --bitwise, else none")
    parser.add_argument("--transport", choices=["auto", "torch"], default="auto")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.updates is not None and args.updates < 1:
        parser.error("--updates must be 1 or more")
    if args.chunk_size is None and (args.dropout or args.bitwise):
        args.chunk_size = 4
    return args


def main():
    args = parse_arguments()
    run = abreast.Run(seed=0, compression=args.compression, bitwise=args.bitwise, transport=args.transport)
    torch.manual_seed(0)
    train_windows, validation_windows = read_windows(args.text)
    loader = DataLoader(train_windows, BATCH_SIZE, shuffle=True)  # the global batch
    validation = DataLoader(validation_windows, 8 * BATCH_SIZE)
    model = GPT(args.dropout)
    updates = args.updates or args.epochs * len(loader)
    optimizer, scheduler = make_optimizer(model, updates)
    model, optimizer, scheduler, loader, validation = run.prepare(
        model, optimizer, scheduler, loader, validation
    )
    if args.checkpoints and run.load(args.checkpoints, missing_ok=True):
        run.print(f"Resumed at update {run.step}")
    run.print(f"{run.world_size} worker(s) on {run.device.type}, transport: {run.transport}")
    run.print(f"update {run.step}: validation loss {validate(run, model, validation):.4f}")

    while run.step < updates:
        steps = loader.steps(chunk_size=args.chunk_size)
        for step in run.progress(steps, desc=f"epoch {loader.epoch + 1}", initial=run.step % len(loader)):
            for windows in step:
                run.backward(loss_of(model, windows).mean())
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if run.step % 200 == 0:
                run.print(f"update {run.step}: validation loss {validate(run, model, validation):.4f}")
            if args.checkpoints and (run.should_stop or run.step % 100 == 0):
                run.save(args.checkpoints)
                if run.should_stop:
                    run.print(f"Asked to stop; saved update {run.step}")
                    return
            if run.step == updates:
                break
    if args.checkpoints:
        run.save(args.checkpoints)

    run.print(f"update {run.step}: final validation loss {validate(run, model, validation):.4f}")
    if args.bitwise:
        run.print(f"SHA-256 of the weights: {digest(model)}")
    if run.is_main:
        print("\n" + generate(model.eval(), "The ", 300, run.device) + "\n")
    run.close()


if __name__ == "__main__":
    main()
