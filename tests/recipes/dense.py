"""Segmentation and detection, whose losses count pixels, anchors and boxes."""

import itertools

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
    normal,
    recipe,
    sgd,
    update,
)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 2, 3, padding=1)
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(2, 4, 3, padding=1), nn.ReLU())
        self.up, self.last = nn.ConvTranspose2d(4, 2, 2, stride=2), nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skip = self.first(x).relu()
        return self.last(torch.cat([skip, self.up(self.down(skip))], dim=1)).squeeze(1)


def dice(guess, truth, axes):
    overlap = 2 * (guess * truth).sum(axes)
    area = guess.sum(axes) + truth.sum(axes)
    area = torch.where(area == 0, overlap, area)
    return ((overlap + 1e-6) / (area + 1e-6)).mean()


@recipe
def unet_dice(run, count, batch_size):
    """One Dice over the whole batch is a ratio of sums."""
    model, masks = UNet(), (integers(3, count, 4, 4) == 0).double()
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, images(count), masks)
    )
    printed = []
    for image, mask in epochs(loader):
        logits = model(image)
        loss = F.binary_cross_entropy_with_logits(logits, mask)
        loss += 1 - dice(logits.sigmoid(), mask, (-1, -2, -3))
        printed += update(run, optimizer, loss)
    return [model], printed, metered(run, validation, lambda x, y: dice(model(x).sigmoid(), y, (-1, -2)))


@recipe
def deeplab(run, count, batch_size):
    """Two heads, class weights and void pixels, scored by a confusion matrix."""
    body = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU())
    model = nn.ModuleDict({"body": body, "out": nn.Conv2d(4, 3, 1), "aux": nn.Conv2d(4, 3, 1)})
    masks = integers(4, count, 4, 4)
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, images(count), masks.masked_fill(masks == 3, 255))
    )
    class_weights = torch.tensor([0.5, 1.0, 2.0], device=run.device)

    def segment(x):
        features = model["body"](x)
        return {k: F.interpolate(model[k](features), x.shape[-2:], mode="bilinear") for k in ("out", "aux")}

    printed = []
    for x, y in epochs(loader):
        losses = {k: F.cross_entropy(v, y, class_weights, ignore_index=255) for k, v in segment(x).items()}
        printed += update(run, optimizer, losses["out"] + 0.5 * losses["aux"], losses["out"])
    confusion = torch.zeros(3, 3, dtype=torch.int64, device=run.device)
    with torch.no_grad():
        for x, y in validation:
            truth, guess = y.flatten(), segment(x)["out"].argmax(1).flatten()
            known = truth < 3
            confusion += run.sum(torch.bincount(3 * truth[known] + guess[known], minlength=9).reshape(3, 3))
    return [model], printed, confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def scenes(count):
    """Images with up to two objects each: a class, a centre and a size."""
    boxes, labels = normal(count, 2, 4, seed=6).sigmoid(), integers(3, count, 2)
    sizes = integers(3, count, seed=7).tolist()
    return images(count), [{"boxes": boxes[i, :n], "labels": labels[i, :n]} for i, n in enumerate(sizes)]


def list_of_targets(samples):
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def table_of_targets(samples):
    """A row for each object, which starts with the index of its image."""
    rows = [
        F.pad(torch.cat([target["labels"][:, None], target["boxes"]], 1), (1, 0), value=index)
        for index, (_, target) in enumerate(samples)
    ]
    return torch.stack([image for image, _ in samples]), torch.cat(rows)


def iou(a, b):
    low = torch.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    high = torch.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    overlap = (high - low).clamp(min=0).prod(-1)
    return overlap / (a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - overlap + 1e-7)


@recipe
def yolo(run, count, batch_size):
    """Means over objects and over cells, and their total times the batch's size."""
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.SiLU(), nn.Conv2d(4, 8, 1))
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model, 0.01), *loaders(batch_size, *scenes(count), collate_fn=table_of_targets)
    )
    bce, printed = nn.BCEWithLogitsLoss(), []
    for x, targets in epochs(loader):
        grid = model(x).permute(0, 2, 3, 1)
        box_loss, object_loss, class_loss = (torch.zeros(1, device=x.device) for _ in range(3))
        present = torch.zeros(grid.shape[:3], device=x.device)
        if n := targets.shape[0]:
            image, label = targets[:, :2].long().T
            column, row = (2 * targets[:, 2:4]).long().T
            boxes, _, classes = grid[image, row, column].split((4, 1, 3), 1)
            box_loss += (1 - iou(boxes.sigmoid(), targets[:, 2:])).mean()
            present[image, row, column] = 1
            wanted = torch.full_like(classes, 0.05)
            wanted[range(n), label] = 0.95
            class_loss += bce(classes, wanted)
        object_loss += bce(grid[..., 4], present)
        box_loss *= 0.05
        class_loss *= 0.5
        loss = (box_loss + object_loss + class_loss) * present.shape[0]
        printed += update(run, optimizer, loss, object_loss)
    return [model], printed, gathered(run, validation, lambda x, _: model(x)[:, 4].flatten(1).amax(1))


@torch.no_grad()
def match(logits, boxes, targets):
    """Costs are computed for all pairs in the batch, but only those within an image are read."""
    labels, wanted = (torch.cat([target[key] for target in targets]) for key in ("labels", "boxes"))
    costs = torch.cdist(boxes.flatten(0, 1), wanted, p=1) - logits.flatten(0, 1).softmax(-1)[:, labels]
    costs = costs.view(*logits.shape[:2], len(labels)).cpu()
    matches = []
    for index, block in enumerate(costs.split([len(target["boxes"]) for target in targets], -1)):
        table = block[index].tolist()
        choices = itertools.permutations(range(len(table)), block.shape[-1])
        _, best = min((sum(table[q][k] for k, q in enumerate(choice)), choice) for choice in choices)
        matches.append(torch.tensor(best, dtype=torch.int64, device=logits.device))
    return matches


@recipe
def detr(run, count, batch_size):
    """The number of boxes is counted in Python."""
    model = nn.Sequential(convnet(5 * 8), nn.Unflatten(1, (5, 8)))
    model, optimizer, loader, validation = run.prepare(
        model, adam(model), *loaders(batch_size, *scenes(count), collate_fn=list_of_targets)
    )
    class_weights, printed = torch.tensor([1, 1, 1, 0.1], device=run.device), []
    for x, targets in epochs(loader):
        output = model(x)
        logits, boxes = output[..., :4], output[..., 4:].sigmoid()
        matches = match(logits, boxes, targets)
        chosen = torch.cat([torch.full_like(m, i) for i, m in enumerate(matches)]), torch.cat(matches)
        num_boxes = sum(len(target["labels"]) for target in targets)
        num_boxes = torch.as_tensor([num_boxes], dtype=x.dtype, device=x.device).clamp(min=1).item()
        classes = torch.full(logits.shape[:2], 3, device=x.device)
        classes[chosen] = torch.cat([target["labels"] for target in targets])
        wanted = torch.cat([target["boxes"] for target in targets])
        losses = {
            "class": F.cross_entropy(logits.transpose(1, 2), classes, class_weights),
            "box": F.l1_loss(boxes[chosen], wanted, reduction="none").sum() / num_boxes,
            "iou": (1 - iou(boxes[chosen], wanted)).sum() / num_boxes,
        }
        loss = sum(losses[key] * factor for key, factor in {"class": 1, "box": 5, "iou": 2}.items())
        printed += update(run, optimizer, loss, *losses.values())

    def miscounted(x, targets):
        found = (model(x)[..., :4].argmax(-1) != 3).sum(1)
        return F.l1_loss(found.double(), x.new_tensor([len(target["labels"]) for target in targets]))

    return [model], printed, metered(run, validation, miscounted)


def focal(logits, targets):
    chance = logits.sigmoid()
    missed = chance * (1 - targets) + (1 - chance) * targets
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((0.75 - 0.5 * targets) * missed**2 * entropy).sum()


@recipe
def retinanet(run, count, batch_size):
    """Each image is scored in a Python loop, over its own number of matched anchors."""
    model = nn.Sequential(convnet(5 * 7), nn.Unflatten(1, (5, 7)))
    model, optimizer, loader, validation = run.prepare(
        model, sgd(model), *loaders(batch_size, *scenes(count), collate_fn=list_of_targets)
    )
    anchors, printed = normal(5, 4, seed=8).sigmoid().to(run.device), []
    for x, targets in epochs(loader):
        class_losses, box_losses = [], []
        for output, target in zip(model(x), targets, strict=True):
            wanted = torch.zeros_like(output[:, :3])
            if target["boxes"].numel() == 0:
                class_losses.append(focal(output[:, :3], wanted))
                continue
            quality, nearest = iou(anchors[:, None], target["boxes"]).max(1)
            front = quality > 0.1
            wanted[front, target["labels"][nearest[front]]] = 1
            class_losses.append(focal(output[:, :3], wanted) / max(1, front.sum()))
            offsets = (target["boxes"][nearest] - anchors)[front]
            box_losses.append(F.l1_loss(output[front, 3:], offsets, reduction="sum") / max(1, len(offsets)))
        class_loss = sum(class_losses) / len(targets)
        printed += update(run, optimizer, class_loss + sum(box_losses) / max(1, len(targets)), class_loss)
    with torch.no_grad():
        best = [run.gather([image[:, :3].max().item() for image in model(x)]) for x, _ in validation]
    return [model], printed, best
