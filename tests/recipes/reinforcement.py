"""Learning from preferences and rewards, in the manner of TRL and CleanRL. A loader gives the experience."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal

from tests.recipes.language import GPT
from tests.recipes.script import (
    adam,
    epochs,
    follow,
    gathered,
    integers,
    loaders,
    metered,
    mlp,
    noise_like,
    normal,
    recipe,
    sentences,
    sgd,
    update,
)


def log_chances(model, tokens):
    return model(tokens[:, :-1]).log_softmax(-1).gather(2, tokens[:, 1:, None]).squeeze(2)


@recipe
def dpo(run, count, batch_size):
    """Chosen and rejected answers go through the model together."""
    model, data = GPT(), loaders(batch_size, sentences(count), sentences(count, seed=4))
    reference = run.prepare(copy.deepcopy(model).requires_grad_(False))
    model, optimizer, loader, validation = run.prepare(model, sgd(model), *data)

    def score(chosen, rejected):
        tokens, size = torch.cat([chosen, rejected]), chosen.shape[0]
        mask, chances = tokens[:, 1:] != 0, log_chances(model, tokens)
        rewards = 0.1 * ((chances - log_chances(reference, tokens)) * mask).sum(-1)
        return rewards[:size] - rewards[size:], -chances[:size][mask[:size]].mean()

    printed = []
    for chosen, rejected in epochs(loader):
        margins, imitation = score(chosen, rejected)
        losses = -0.9 * F.logsigmoid(margins) - 0.1 * F.logsigmoid(-margins)
        printed += update(run, optimizer, (losses + 0.5 * imitation).mean(), imitation)
        printed.append(run.gather(margins).mean().item())
    return [model], printed, metered(run, validation, lambda *pair: (score(*pair)[0] > 0).double().mean())


@recipe
def reward_model(run, count, batch_size):
    model = nn.Sequential(GPT(), nn.Linear(11, 1))
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, sentences(count), sentences(count, seed=4))
    )

    def reward(tokens):
        return model(tokens)[torch.arange(len(tokens), device=tokens.device), tokens.ne(0).sum(1) - 1]

    printed = []
    for chosen, rejected in epochs(loader):
        better, worse = reward(chosen), reward(rejected)
        loss = -F.logsigmoid(better - worse).mean()
        loss += 0.01 * torch.mean((better + worse) ** 2)
        printed += update(run, optimizer, loss)
    right, seen = 0, 0
    with torch.no_grad():
        for chosen, rejected in validation:
            right += run.sum((reward(chosen) > reward(rejected)).sum()).item()
            seen += run.sum(len(chosen)).item()
    return [model], printed, right / seen


@recipe
def grpo(run, count, batch_size):
    """A sample is a prompt with its four answers, so advantages compare nothing across samples."""
    model, data = GPT(), loaders(batch_size, sentences(4 * count).view(count, 4, 8), normal(count, 4))
    reference = run.prepare(copy.deepcopy(model).requires_grad_(False))
    model, optimizer, loader, validation = run.prepare(model, sgd(model), *data)

    def terms(answers, rewards):
        tokens = answers.flatten(0, 1)
        centre, spread = (value.repeat_interleave(4) for value in (rewards.mean(1), rewards.std(1)))
        advantages = ((rewards.view(-1) - centre) / (spread + 1e-4))[:, None]
        chances = log_chances(model, tokens)
        gap, ratio = log_chances(reference, tokens) - chances, (chances - chances.detach()).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return gain, gap.exp() - gap - 1, tokens[:, 1:].ne(0).int()

    printed = []
    for batch in epochs(loader):
        gain, divergence, mask = terms(*batch)
        printed += update(run, optimizer, ((0.04 * divergence - gain) * mask).sum() / mask.sum().clamp(min=1))
    means = []
    with torch.no_grad():
        for batch in validation:
            _, divergence, mask = terms(*batch)
            means.append(run.mean((divergence * mask).sum() / mask.sum(), mask.sum()))
    return [model], printed, means


@recipe(refused=True)
def ppo(run, count, batch_size, cured=False):
    """Advantages are normalised over the batch."""
    agent = nn.ModuleDict({"actor": mlp(5, 3), "critic": mlp(5, 1)})
    data = normal(count, 5), integers(3, count), *normal(3, count, seed=5)
    agent, optimizer, loader, validation = run.prepare(agent, adam(agent), *loaders(batch_size, *data))
    printed = []
    for states, actions, old, advantages, returns in epochs(loader):
        policy = Categorical(logits=agent["actor"](states))
        ratio, entropy = (policy.log_prob(actions) + 1.1 - 0.1 * old).exp(), policy.entropy()
        errors = agent["critic"](states).view(-1) - returns
        if cured:
            ratio, entropy, errors, advantages = run.gather((ratio, entropy, errors, advantages), grad=True)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        value_loss = 0.5 * (errors**2).mean()
        loss = policy_loss - 0.01 * entropy.mean() + 0.5 * value_loss
        printed += update(run, optimizer, loss, policy_loss, value_loss)
    errors = gathered(run, validation, lambda states, *rest: agent["critic"](states).view(-1) - rest[-1])
    return [agent], printed, errors.var()


def transitions(batch_size, actions):
    count = len(actions)
    ended = (integers(4, count, seed=7) == 0).double()
    return loaders(
        batch_size, normal(count, 5), actions, normal(count, seed=5), normal(count, 5, seed=6), ended
    )


@recipe
def dqn(run, count, batch_size):
    model = mlp(5, 3)
    model, target, optimizer, loader, validation = run.prepare(
        model, copy.deepcopy(model), adam(model), *transitions(batch_size, integers(3, count, 1))
    )
    printed = []
    for states, actions, rewards, following, ended in epochs(loader):
        alive, future = ended == 0, torch.zeros(len(states), device=states.device)
        with torch.no_grad():
            future[alive] = target(following[alive]).max(1).values
        loss = F.smooth_l1_loss(model(states).gather(1, actions), (rewards + 0.99 * future).unsqueeze(1))
        printed += update(run, optimizer, loss)
        follow(target, model)
    return [model, target], printed, metered(run, validation, lambda x, *_: model(x).amax(1).mean().item())


@recipe
def sac(run, count, batch_size):
    actor, critics = mlp(5, 4), nn.ModuleList([mlp(7, 1), mlp(7, 1)])
    temperature = nn.ParameterList([torch.zeros(1)])
    models = run.prepare(actor, critics, temperature, copy.deepcopy(critics))
    actor, critics, temperature, targets = models
    actor_optimizer, critic_optimizer, temperature_optimizer = run.prepare(*map(adam, models[:3]))
    loader, validation = run.prepare(*transitions(batch_size, normal(count, 2, seed=8).tanh()))

    def act(states):
        mean, log_spread = actor(states).chunk(2, dim=1)
        drawn = mean + log_spread.exp() * noise_like(states[:, :2])
        chance = Normal(mean, log_spread.exp()).log_prob(drawn) - (1 - drawn.tanh().pow(2) + 1e-6).log()
        return drawn.tanh(), chance.sum(1)

    def values(networks, states, actions):
        return [network(torch.cat([states, actions], 1)).view(-1) for network in networks]

    printed, alpha = [], 1.0
    for states, actions, rewards, following, ended in epochs(loader):
        with torch.no_grad():
            planned, chance = act(following)
            future = torch.min(*values(targets, following, planned)) - alpha * chance
            wanted = rewards + 0.99 * (1 - ended) * future
        first, second = (F.mse_loss(value, wanted) for value in values(critics, states, actions))
        printed += update(run, critic_optimizer, first + second, first, second)
        planned, chance = act(states)
        loss = (alpha * chance - torch.min(*values(critics, states, planned))).mean()
        printed += update(run, actor_optimizer, loss)
        printed += update(run, temperature_optimizer, (-temperature[0].exp() * (chance.detach() - 2)).mean())
        alpha = temperature[0].exp().item()
        follow(targets, critics)
    return list(models), printed, metered(run, validation, lambda states, *_: -act(states)[1].mean())
