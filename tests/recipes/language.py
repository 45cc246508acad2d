"""Language and speech models, whose losses count tokens, and mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from tests.recipes.script import (
    adam,
    epochs,
    gathered,
    integers,
    loaders,
    metered,
    mlp,
    normal,
    recipe,
    sentences,
    sgd,
    unpadded,
    update,
)


class GPT(nn.Module):
    def __init__(self, feed_forward=None):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Embedding(8, 8)
        self.norm, self.attention = nn.LayerNorm(8), nn.Linear(8, 24)
        self.feed_forward, self.head = feed_forward or mlp(8, 8), nn.Linear(8, 11, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens):
        size, length = tokens.size()
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        parts = self.attention(self.norm(x)).split(8, dim=2)
        heads = (part.view(size, length, 2, 4).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mixed.transpose(1, 2).contiguous().view(size, length, 8)
        return self.head(x + self.feed_forward(x))


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.view(-1, logits.size(-1)), tokens[:, 1:].reshape(-1), ignore_index=0)


@torch.no_grad()
def perplexity(run, model, validation):
    model.eval()
    meter = run.meter()
    for (tokens,) in validation:
        meter.add(next_token_loss(model, tokens), (tokens[:, 1:] != 0).sum())
    return meter.compute().exp()


@recipe
def nanogpt(run, count, batch_size):
    """Two batches make an update, and each loss is halved for that."""
    model = GPT()
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, sentences(count))
    )
    printed = []
    for index, (tokens,) in enumerate(epochs(loader)):
        loss = next_token_loss(model, tokens) / 2
        run.backward(loss)
        printed.append(loss.item() * 2)
        if index % 2:
            optimizer.param_groups[0]["lr"] = 0.02 / index
            printed.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    return [model], printed, perplexity(run, model, validation)


def tagged(count):
    words = unpadded(sentences(count))
    return words, [tags[: len(row)] for tags, row in zip(integers(4, count, 8), words, strict=True)]


def pad_to_longest(samples):
    words, tags = zip(*samples, strict=True)
    return {"words": pad_sequence(words, True), "tags": pad_sequence(tags, True, -100)}


@recipe
def token_classification(run, count, batch_size):
    """Each batch is padded to its longest sentence, so shares differ in shape."""
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    model = nn.ModuleList([nn.Embedding(11, 8, padding_idx=0), layer, nn.Linear(8, 4)])
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, *tagged(count), collate_fn=pad_to_longest)
    )

    def tag(words):
        return model[2](model[1](model[0](words), src_key_padding_mask=words == 0))

    printed, total = [], 0
    for batch in epochs(loader):
        active = batch["words"].view(-1) != 0
        loss = F.cross_entropy(tag(batch["words"]).view(-1, 4)[active], batch["tags"].view(-1)[active])
        printed += update(run, optimizer, loss)
        total += loss.detach()
    hits = []
    with torch.no_grad():
        for batch in validation:
            guess, truth = run.gather((tag(batch["words"]).argmax(-1), batch["tags"]), pad_value=-100)
            hits.append((guess == truth)[truth != -100])
    return [model], [*printed, total.item() / len(loader)], torch.cat(hits).double().mean()


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(8, 11)
        self.encoder, self.decoder = nn.GRU(4, 4), nn.GRU(4, 4)

    def forward(self, source, target):
        lengths = (source != 0).sum(0).cpu()
        memory, state = self.encoder(pack_padded_sequence(self.embedding(source), lengths, False, False))
        memory, _ = pad_packed_sequence(memory)
        output, _ = self.decoder(self.embedding(target), state)
        scores = torch.einsum("tbh,sbh->tsb", output, memory).masked_fill(source == 0, -1e9)
        context = torch.einsum("tsb,sbh->tbh", scores.softmax(1), memory)
        return self.head(torch.cat([output, context], -1)).log_softmax(-1)


def time_major(samples):
    return tuple(pad_sequence(column) for column in zip(*samples, strict=True))


@recipe
def seq2seq_packed(run, count, batch_size):
    """Batches have time as their first axis."""
    model, pairs = Translator(), (unpadded(sentences(count, seed=seed)) for seed in (3, 4))
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, *pairs, collate_fn=time_major)
    )

    def token_losses(source, target):
        chances = model(source, target[:-1]).gather(2, target[1:, :, None]).squeeze(2)
        return -chances.masked_select(target[1:] != 0)

    printed = []
    for source, target in epochs(loader):
        num_tokens = (target[1:] != 0).sum().item()
        printed += update(run, optimizer, token_losses(source, target).sum() / num_tokens)
    total, num_tokens = 0, 0
    with torch.no_grad():
        for source, target in validation:
            losses = token_losses(source, target)
            total += run.sum(losses.sum())
            num_tokens += run.sum(losses.numel())
    return [model], printed, total / num_tokens


@recipe
def speech_ctc(run, count, batch_size):
    model = nn.Sequential(nn.Conv1d(3, 8, 3, padding=1), nn.GELU(), nn.Conv1d(8, 11, 1))
    data = normal(count, 3, 14), 10 + integers(5, count), sentences(count, 5)
    model, optimizer, loader, validation = run.prepare(model, adam(model), *loaders(batch_size, *data))
    criterion, printed = nn.CTCLoss(zero_infinity=True), []
    for audio, frames, text in epochs(loader):
        chances = model(audio).permute(2, 0, 1).log_softmax(2)
        printed += update(run, optimizer, criterion(chances, text, frames, (text != 0).sum(1)))
    transcripts = []
    with torch.no_grad():
        for audio, _, _ in validation:
            transcripts += run.gather([path.unique_consecutive().cpu() for path in model(audio).argmax(1)])
    return [model], printed, transcripts


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Sequential(nn.Embedding(11, 5), mlp(5, 4))
        self.start, self.moves = nn.Parameter(0.1 * normal(4)), nn.Parameter(0.1 * normal(4, 4))

    def forward(self, words, tags):
        """Each sentence's log-likelihood."""
        emissions, tags, mask = self.emit(words).transpose(0, 1), tags.clamp(min=0).T, words.T != 0
        rows = torch.arange(tags.size(1), device=tags.device)
        path, paths = self.start[tags[0]] + emissions[0, rows, tags[0]], self.start + emissions[0]
        for t in range(1, len(tags)):
            path += (self.moves[tags[t - 1], tags[t]] + emissions[t, rows, tags[t]]) * mask[t]
            longer = (paths[:, :, None] + self.moves + emissions[t][:, None]).logsumexp(1)
            paths = torch.where(mask[t][:, None], longer, paths)
        return path - paths.logsumexp(1)


@recipe
def crf_tagger(run, count, batch_size):
    model = CRF()
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, *tagged(count), collate_fn=pad_to_longest)
    )
    printed = []
    for batch in epochs(loader):
        printed += update(run, optimizer, -model(**batch).sum() / batch["words"].ne(0).float().sum())
    with torch.no_grad():
        likelihoods = torch.cat([model(**batch) for batch in validation])
    return [model], printed, run.gather(likelihoods)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.register_buffer("bias", torch.zeros(4))

    def forward(self, x):
        flat = x.view(-1, 8)
        self.logits = self.router(flat)
        chances = self.logits.softmax(-1)
        self.chosen = (chances + self.bias).topk(2).indices
        gates, output = chances.gather(1, self.chosen), torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(self.chosen == index)
            output[token] += expert(flat[token]) * gates[token, slot, None]
        return output.view_as(x)


@recipe
def experts_with_balancing_loss(run, count, batch_size):
    """The router's term is a product of two means over the tokens."""
    model = GPT(experts := Experts())
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, sentences(count))
    )
    printed = []
    for (tokens,) in epochs(loader):
        loss = next_token_loss(model, tokens)
        load = F.one_hot(experts.chosen, 4).sum(1).double().mean(0)
        balance = 4 * torch.dot(load, experts.logits.softmax(-1).mean(0))
        size = experts.logits.logsumexp(-1).square().mean()
        printed += update(run, optimizer, loss + 0.1 * balance + 0.01 * size, loss, balance)
    return [model], printed, metered(run, validation, lambda tokens: model(tokens).amax(-1).mean())


@recipe(refused=True)
def experts_with_balancing_bias(run, count, batch_size, cured=False):
    """Each expert's bias follows its load."""
    model = GPT(experts := Experts())
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, sentences(count))
    )
    printed = []
    for (tokens,) in epochs(loader):
        printed += update(run, optimizer, next_token_loss(model, tokens))
        load = torch.bincount(experts.chosen.flatten(), minlength=4).double()
        if cured:
            load = run.sum(load)
        experts.bias += 0.02 * torch.sign(load.mean() - load)
    return [model], printed, gathered(run, validation, lambda tokens: model(tokens).argmax(-1))
