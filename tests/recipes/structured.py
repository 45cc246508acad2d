"""Graphs, recommenders, time series and survival times."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.recipes.script import adam, epochs, gathered, integers, loaders, mlp, normal, recipe, sgd, update


def join_graphs(samples):
    """One graph, in which each node knows the sample that it came from."""
    nodes, labels = zip(*samples, strict=True)
    edges, owners, start = [], [], 0
    for index, features in enumerate(nodes):
        ring = start + torch.arange(len(features))
        edges.append(torch.stack([ring, ring.roll(1)]))
        owners.append(torch.full_like(ring, index))
        start += len(features)
    return torch.cat(nodes), torch.cat(edges, 1), torch.cat(owners), torch.stack(labels)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.own, self.head = nn.Linear(3, 8), nn.Linear(3, 8), nn.Linear(8, 5)

    def forward(self, x, edges, owners):
        source, target = edges
        x = self.own(x).index_add(0, target, self.message(x).index_select(0, source)).relu()
        size = int(owners.max()) + 1
        totals = x.new_zeros(size, 8).scatter_add_(0, owners[:, None].expand_as(x), x)
        sizes = x.new_zeros(size).scatter_add_(0, owners, x.new_ones(len(x)))
        return self.head(totals / sizes.clamp(min=1)[:, None])


@recipe
def graph_classification(run, count, batch_size):
    model = GraphNetwork()
    graphs = [nodes[: 2 + n] for nodes, n in zip(normal(count, 5, 3), integers(4, count), strict=True)]
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, graphs, integers(5, count, seed=5), collate_fn=join_graphs)
    )
    printed = []
    for *graph, labels in epochs(loader):
        printed += update(run, optimizer, F.cross_entropy(model(*graph), labels))
    correct = 0
    with torch.no_grad():
        for *graph, labels in validation:
            correct += int(run.sum((model(*graph).argmax(1) == labels).sum()))
    return [model], printed, correct / len(validation.dataset)


@recipe
def bpr_recommender(run, count, batch_size):
    """The regulariser is a squared norm of the batch's embeddings, over their number."""
    model = nn.ModuleDict({"users": nn.Embedding(6, 4), "products": nn.Embedding(9, 4)})
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, integers(6, count), *integers(9, 2, count, seed=5))
    )
    printed = []
    for users, liked, other in epochs(loader):
        user, good, bad = model["users"](users), model["products"](liked), model["products"](other)
        ranking = torch.mean(F.softplus((user * bad).sum(1) - (user * good).sum(1)))
        size = 0.5 * sum(rows.norm(2).pow(2) for rows in (user, good, bad)) / float(len(users))
        printed += update(run, optimizer, ranking + 0.1 * size, ranking, size)

    def hits(users, liked, _):
        best = (model["users"](users) @ model["products"].weight.T).topk(3).indices
        return (best == liked[:, None]).any(1)

    return [model], printed, gathered(run, validation, hits).double().mean()


@recipe
def traffic_forecast(run, count, batch_size):
    """The mask is divided by its own mean, which makes the loss a ratio of two sums."""
    model = nn.ModuleList([nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 5)])
    future = normal(count, 5, seed=5) * (integers(4, count, 5) > 0)
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, normal(count, 5, 2), future)
    )

    def forecast(past):
        return model[1](model[0](past)[0][:, -1])

    printed = []
    for past, future in epochs(loader):
        mask = (future != 0).to(future.dtype)
        mask /= mask.mean()
        errors = (forecast(past) - future).abs() * mask
        printed += update(run, optimizer, torch.where(errors.isnan(), 0, errors).mean())
    squares = run.meter()
    with torch.no_grad():
        for past, future in validation:
            known = future != 0
            squares.add(F.mse_loss(forecast(past)[known], future[known]), known.sum())
    return [model], printed, squares.compute().sqrt()


@recipe(refused=True)
def cox_survival(run, count, batch_size, cured=False):
    """Each death is compared with all who lived longer."""
    model = mlp(5, 1)
    data = normal(count, 5), normal(count, seed=5).exp(), (integers(4, count) > 0).double()
    model, optimizer, loader, validation = run.prepare(model, sgd(model), *loaders(batch_size, *data))
    printed = []
    for x, time, died in epochs(loader):
        risk = model(x).view(-1)
        if cured:
            risk, time, died = run.gather((risk, time, died), grad=True)
        order = time.argsort(descending=True)
        risk, died = risk[order], died[order]
        loss = -((risk - risk.exp().cumsum(0).log()) * died).sum() / died.sum().clamp(min=1)
        printed += update(run, optimizer, loss)
    risk, time = gathered(run, validation, lambda x, time, _: torch.cat([model(x), time[:, None]], 1)).T
    return [model], printed, (risk[:, None] > risk)[time[:, None] < time].double().mean()
