"""Each client keeps its optimiser and its schedule from round to round, in `local.store`."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import fedloom


def fit(model, data, local):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    if local.store:  # It is empty until one of this client's rounds has counted.
        optimizer.load_state_dict(local.store["optimizer"])
        scheduler.load_state_dict(local.store["scheduler"])

    for images, labels in DataLoader(data, batch_size=16, shuffle=True):
        optimizer.zero_grad()
        outputs = model(images.to(local.device))
        nn.functional.cross_entropy(outputs, labels.to(local.device)).backward()
        optimizer.step()
    scheduler.step()

    local.store.update(optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict())
    return {"rate": scheduler.get_last_lr()[0]}


torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 16
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

result = fedloom.simulate(model, train, test, fit=fit, clients=4, fraction=1, rounds=10)

last = result.history[-1]
print(f"Learning rate: {last['train_rate']:.6f}, which is 0.02 * 0.9^10")
print(f"Accuracy: {last['test_accuracy']:.3f}")
