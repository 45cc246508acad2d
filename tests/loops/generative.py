"""Idioms of GANs, autoencoders and diffusion. Where noise is part of the data, they can be exact."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.script import batches, loop, net, setup


def adversaries(run, *middle):
    generator, critic = net(5, 5, *middle), net(5, 1)
    optimizers = [
        torch.optim.Adam(model.parameters(), 0.01, (0.5, 0.9), 1e-4) for model in (critic, generator)
    ]
    return run.prepare(generator, critic, *optimizers, batches(18))


def verdict(logits, label):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def train_gan(run, script, noise_for):
    generator, critic, critic_optimizer, generator_optimizer, loader = adversaries(run, nn.BatchNorm1d(6))
    for _ in script.epochs(loader):
        for real, _ in loader:
            critic.zero_grad()
            verdict(critic(real), 1).backward()
            fake = generator(noise_for(real))
            verdict(critic(fake.detach()), 0).backward()
            critic_optimizer.step()
            generator.zero_grad()
            verdict(critic(fake), 1).backward()
            generator_optimizer.step()
            script.save()
    return generator, critic


@loop
def gan_with_noise_from_the_data(run, script):
    return train_gan(run, script, lambda real: (100 * real).sin())


@loop(draws=True)
def gan_with_fresh_noise(run, script):
    return train_gan(run, script, torch.randn_like)


@loop
def penalises_the_gradient_of_its_critic(run, script):
    generator, critic, critic_optimizer, generator_optimizer, loader = adversaries(run)
    for _ in script.epochs(loader):
        for real, _ in loader:
            for _ in range(2):
                fake = generator(real.cos()).detach()
                between = (0.3 * real + 0.7 * fake).requires_grad_()
                (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
                critic_optimizer.zero_grad()
                penalty = (slope.norm(dim=1) - 1).square().mean()
                run.backward(critic(fake).mean() - critic(real).mean() + 10 * penalty)
                critic_optimizer.step()
            generator_optimizer.zero_grad()
            run.backward(-critic(generator(real.cos())).mean())
            generator_optimizer.step()
            script.save()
    return generator, critic


@loop
def clamps_and_freezes_its_critic(run, script):
    generator, critic, critic_optimizer, generator_optimizer, loader = adversaries(run)
    for epoch in script.epochs(loader):
        for real, _ in loader:
            critic.requires_grad_(True)
            run.backward((critic(generator(real.cos()).detach()) - critic(real)).mean())
            critic_optimizer.step()
            critic_optimizer.zero_grad()
            for parameter in critic.parameters():
                parameter.data.clamp_(-0.3, 0.3)
            if epoch:
                critic.requires_grad_(False)
                run.backward(-critic(generator(real.cos())).mean())
                generator_optimizer.step()
                generator_optimizer.zero_grad()
            script.save()
    return generator, critic


@loop
def translates_between_two_unpaired_sets(run, script):
    there, back = net(5, 5), net(5, 5)
    optimizer = torch.optim.Adam([*there.parameters(), *back.parameters()], 0.01)
    *_, first, second = run.prepare(there, back, optimizer, batches(), batches(seed=2))
    for _ in script.epochs(first):
        for (a, _), (b, _) in zip(first, second, strict=True):
            run.backward(F.l1_loss(back(there(a)), a) + F.l1_loss(there(back(b)), b))
            script.update(optimizer)
    return there, back


def bound(model, x):
    mean, log_variance = model(x).chunk(2, 1)
    decoded = (mean + x.cos() * (0.5 * log_variance).exp()).sigmoid()
    divergence = -0.5 * torch.sum(1 + log_variance - mean.square() - log_variance.exp())
    return F.binary_cross_entropy(decoded, x.sigmoid(), reduction="sum") + divergence


@loop
def autoencoder_with_summed_terms(run, script):
    model = net(5, 10)
    model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01), batches())
    for _ in script.epochs(loader):
        for x, _ in loader:
            run.backward(bound(model, x))
            script.update(optimizer)
    return model


@loop
def autoencoder_that_divides_by_its_batch(run, script):
    model, optimizer, loader = setup(run, model=net(5, 10))
    for _ in script.epochs(loader):
        for x, _ in loader:
            run.backward(bound(model, x) / len(x))
            script.update(optimizer)
    return model


@loop(draws=True)
def denoises_and_draws_samples(run, script):
    model, optimizer, loader = setup(run, model=net(5, 5, nn.Dropout(0.2)))
    for _ in script.epochs(loader):
        for x, _ in loader:
            noise, level = torch.randn_like(x), torch.rand(len(x), 1)
            run.backward(F.mse_loss(model(x * (1 - level) + noise * level), noise))
            script.update(optimizer)
        with torch.no_grad():
            drawn = model(torch.randn(4, 5))
    return model, drawn
