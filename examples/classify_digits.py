"""A convolutional classifier with BatchNorm on scikit-learn's handwritten digits.

abreast launch -n 3 examples/classify_digits.py

Statistics are taken over the global batch and each test image is scored once, so the accuracy is
the same on any number of workers. Needs `pip install scikit-learn`.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import abreast

run = abreast.Run()
torch.manual_seed(0)

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train_set, test_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [1298, 499])


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
loaders = DataLoader(train_set, 64, shuffle=True), DataLoader(test_set, 83)
model, optimizer, train_loader, test_loader = run.prepare(model, optimizer, *loaders)

for epoch in range(5):
    model.train()
    for x, y in train_loader:
        run.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        correct = torch.cat([run.gather(model(x).argmax(1) == y) for x, y in test_loader])
    run.print(
        f"epoch {epoch + 1}: accuracy {correct.double().mean():.2%} ({correct.sum()} of {len(correct)})"
    )
run.close()
