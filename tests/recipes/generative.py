"""Autoencoders, GANs and diffusion. Their noise is a function of the sample, so that runs can be compared."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.recipes.script import (
    adam,
    convnet,
    epochs,
    gathered,
    images,
    integers,
    loaders,
    metered,
    mlp,
    noise_like,
    normal,
    recipe,
    update,
)


@recipe
def vae(run, count, batch_size):
    """Both terms are sums."""
    model = nn.ModuleDict({"encoder": mlp(16, 4), "decoder": mlp(2, 16)})
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, images(count).sigmoid())
    )

    def terms(x):
        x = x.view(-1, 16)
        mean, log_variance = model["encoder"](x).chunk(2, dim=1)
        rebuilt = model["decoder"](mean + noise_like(x[:, :2]) * (0.5 * log_variance).exp()).sigmoid()
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return F.binary_cross_entropy(rebuilt, x, reduction="sum"), divergence

    printed = []
    for (x,) in epochs(loader):
        error, divergence = terms(x)
        printed += update(run, optimizer, error + divergence, error, divergence)
    with torch.no_grad():
        total = sum(run.sum(sum(terms(x))).item() for (x,) in validation)
    return [model], printed, total / len(validation.dataset)


class Quantizer(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total = total
        self.register_buffer("codes", 0.3 * normal(5, 2))
        self.register_buffer("sums", self.codes.clone())
        self.register_buffer("uses", torch.ones(5))

    def forward(self, z):
        flat = z.detach().reshape(-1, 2)
        distances = flat.pow(2).sum(1, keepdim=True) - 2 * flat @ self.codes.T + self.codes.pow(2).sum(1)
        chosen = F.one_hot(distances.argmin(1), 5).to(z.dtype)
        quantized = (chosen @ self.codes).view_as(z)
        if self.training:
            self.uses.mul_(0.9).add_(self.total(chosen.sum(0)), alpha=0.1)
            self.sums.mul_(0.9).add_(self.total(chosen.T @ flat), alpha=0.1)
            self.codes.copy_(self.sums / (self.uses[:, None] + 1e-5))
        return z + (quantized - z).detach(), F.mse_loss(z, quantized), chosen


@recipe(refused=True)
def vq_vae(run, count, batch_size, cured=False):
    """The codebook is a moving average of the batches."""
    model = nn.ModuleList([mlp(4, 2), Quantizer(run.sum if cured else lambda x: x), mlp(2, 4)])
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, normal(count, 3, 4))
    )
    encoder, quantizer, decoder = model
    printed = []
    for (x,) in epochs(loader):
        quantized, commitment, _ = quantizer(encoder(x))
        error = F.mse_loss(decoder(quantized), x) / 0.8
        printed += update(run, optimizer, error + 0.25 * commitment, error)
    model.eval()
    with torch.no_grad():
        uses = sum(run.sum(quantizer(encoder(x))[2].sum(0)) for (x,) in validation)
    return [model], printed, torch.special.entr(uses / uses.sum()).sum().exp()


def adversaries(run, generator, critic, count, batch_size):
    data = loaders(batch_size, images(count).tanh(), normal(count, 3, seed=5))
    return run.prepare(generator, critic, adam(generator), adam(critic), *data)


def painter():
    return nn.Sequential(mlp(3, 16), nn.Unflatten(1, (1, 4, 4)))


@recipe
def dcgan(run, count, batch_size):
    generator = nn.Sequential(
        nn.Unflatten(1, (3, 1, 1)),
        *(nn.ConvTranspose2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.ConvTranspose2d(4, 1, 2, 2), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 4, 2, 2, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(4, 1, 2), nn.Sigmoid(), nn.Flatten(0)),
    )
    generator, critic, generator_optimizer, critic_optimizer, loader, validation = adversaries(
        run, generator, critic, count, batch_size
    )
    criterion, printed, progress = nn.BCELoss(), [], []
    for real, latent in epochs(loader):
        critic.zero_grad()
        label = torch.full((real.size(0),), 1.0, device=real.device)
        verdict = critic(real)
        on_real = criterion(verdict, label)
        run.backward(on_real)
        progress.append(verdict.mean().item())
        fake = generator(latent)
        on_fake = criterion(critic(fake.detach()), label.fill_(0))
        run.backward(on_fake)
        critic_optimizer.step()
        printed.append((on_real + on_fake).item())
        printed += update(run, generator_optimizer, criterion(critic(fake), label.fill_(1)))
    generator.eval()
    return [generator, critic], printed, gathered(run, validation, lambda _, latent: generator(latent))


@recipe
def wgan_gp(run, count, batch_size):
    generator, critic, generator_optimizer, critic_optimizer, loader, validation = adversaries(
        run, painter(), convnet(1), count, batch_size
    )
    printed = []
    for index, (real, latent) in enumerate(epochs(loader)):
        fake = generator(latent).detach()
        blend = noise_like(latent[:, 0]).abs().view(-1, 1, 1, 1)
        between = (blend * real + (1 - blend) * fake).requires_grad_(True)
        ones = torch.ones(real.shape[0], 1, device=real.device)
        (slope,) = torch.autograd.grad(critic(between), between, ones, create_graph=True)
        penalty = ((slope.view(slope.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()
        loss = -torch.mean(critic(real)) + torch.mean(critic(fake)) + 10 * penalty
        printed += update(run, critic_optimizer, loss, penalty)
        if index % 2 == 0:
            printed += update(run, generator_optimizer, -torch.mean(critic(generator(latent))))
    distance = metered(run, validation, lambda real, z: critic(real).mean() - critic(generator(z)).mean())
    return [generator, critic], printed, distance


@recipe
def stylegan_r1(run, count, batch_size):
    """The critic's penalty has an update of its own, in every other turn."""
    generator, critic, generator_optimizer, critic_optimizer, loader, validation = adversaries(
        run, painter(), convnet(1), count, batch_size
    )
    printed = []
    for index, (real, latent) in enumerate(epochs(loader)):
        generator.requires_grad_(False)
        critic.requires_grad_(True)
        loss = F.softplus(-critic(real)).mean() + F.softplus(critic(generator(latent))).mean()
        printed += update(run, critic_optimizer, loss)
        if index % 2 == 0:
            real.requires_grad = True
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            r1 = slope.pow(2).reshape(slope.shape[0], -1).sum(1).mean()
            printed += update(run, critic_optimizer, 10 / 2 * r1 * 2, r1)
        generator.requires_grad_(True)
        critic.requires_grad_(False)
        printed += update(run, generator_optimizer, F.softplus(-critic(generator(latent))).mean())
    return [generator, critic], printed, metered(run, validation, lambda real, _: critic(real).sign().mean())


@recipe
def diffusion_min_snr(run, count, batch_size):
    model = nn.ModuleList([nn.Conv2d(1, 4, 3, padding=1), nn.Embedding(10, 4)])
    model.append(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 1, 3, padding=1)))
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, images(count), integers(10, count))
    )
    signal = (1 - torch.linspace(0.02, 0.4, 10, device=run.device)).cumprod(0)

    def errors(clean, steps):
        noise, kept = noise_like(clean), signal[steps].view(-1, 1, 1, 1)
        noisy = kept.sqrt() * clean + (1 - kept).sqrt() * noise
        guess = model[2](model[0](noisy) + model[1](steps)[..., None, None])
        return F.mse_loss(guess, noise, reduction="none")

    printed = []
    for clean, steps in epochs(loader):
        ratio = (signal / (1 - signal))[steps]
        weights = torch.stack([ratio, 5 * torch.ones_like(ratio)], dim=1).min(dim=1)[0] / ratio
        loss = (errors(clean, steps).mean(dim=[1, 2, 3]) * weights).mean()
        printed.append(run.mean(loss).item())
        run.backward(loss)
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        printed.append(loss.detach().item())
    return [model], printed, metered(run, validation, lambda *batch: errors(*batch).mean())
