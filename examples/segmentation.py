"""Finding a disc in a noisy picture, pixel by pixel, with Dice as the loss and as the metric."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


def discs(count):
    """Pictures of 16 by 16 pixels, and their masks."""
    x, y = 16 * torch.rand(2, count, 1, 1, 1)
    radius, steps = 2 + 3 * torch.rand(count, 1, 1, 1), torch.arange(16)
    masks = ((steps - x) ** 2 + (steps[:, None] - y) ** 2 < radius**2).float()
    return TensorDataset(masks + 0.7 * torch.randn_like(masks), masks)


def overlap(found, masks):
    """Dice's coefficient, 2 |A and B| / (|A| + |B|). The 1 keeps two empty masks from 0 / 0."""
    return (2 * (found * masks).sum() + 1) / (found.sum() + masks.sum() + 1)


def dice_loss(logits, masks):
    return 1 - overlap(logits.sigmoid(), masks)


def dice(logits, masks):
    return overlap(logits > 0, masks)


torch.manual_seed(0)
train, test = discs(600), discs(100)
model = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

# Without fedloom:
#     optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
#     for _ in range(5):
#         for pictures, masks in torch.utils.data.DataLoader(train, batch_size=16, shuffle=True):
#             optimizer.zero_grad()
#             dice_loss(model(pictures), masks).backward()
#             optimizer.step()
# With fedloom:
model = fedloom.simulate(
    model, train, test, loss=dice_loss, metrics={"dice": dice}, clients=4, batch_size=16, lr=0.1
).model

pictures, masks = test.tensors
print(f"Dice: {dice(model(pictures), masks):.3f}")
