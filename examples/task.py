"""A task for the commands: fedloom simulate --task examples/task.py --batch-size 16

For your own rows, add `--dataset FILE.csv`; on a client, `--local-data FILE.csv`. The file has no
header, and each line holds 64 pixels from 0 to 16, then the digit.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split


def model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def data(path):
    """`path` is None if the command names no data."""
    if path is None:
        pixels, labels = load_digits(return_X_y=True)
    else:
        rows = np.loadtxt(path, delimiter=",", ndmin=2)
        pixels, labels = rows[:, :-1], rows[:, -1]
    digits = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(labels).long())
    train, test = random_split(digits, [0.8, 0.2])  # fedloom seeds it alike in every process.
    return {"train": train, "test": test}


def training_step(model, batch):
    """Other numbers beside "loss" become columns of metrics.csv."""
    images, labels = batch
    scores = model(images)
    return {
        "loss": nn.functional.cross_entropy(scores, labels, label_smoothing=0.1),
        "confidence": scores.softmax(1).max(1).values.mean(),
    }
