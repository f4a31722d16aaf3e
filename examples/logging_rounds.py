"""`on_round` hears each row of metrics. This one logs it, and stops the run once it is good enough.

Watch it with `tensorboard --logdir runs/logged`. It needs the extra `tensorboard`.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torch.utils.tensorboard import SummaryWriter

import fedloom

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 16
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

with SummaryWriter("runs/logged") as writer:

    def log(row):
        for name in "train_loss", "test_loss", "test_accuracy":
            if row.get(name) is not None:  # Round 0 scores the first model, and has no training.
                writer.add_scalar(name, row[name], row["round"])
        return row["test_accuracy"] >= 0.9

    result = fedloom.simulate(model, train, test, on_round=log, batch_size=8, rounds=100)

last = result.history[-1]
print(f"Accuracy: {last['test_accuracy']:.3f} after {last['round']} of 100 rounds")
