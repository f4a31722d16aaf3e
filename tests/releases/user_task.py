"""A user's task file, which `cases.py` names as `task`."""

import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))


def data(path):
    inputs = torch.randn(200, 4)  # fedloom seeds this call alike in every process.
    train, test = random_split(TensorDataset(inputs, inputs[:, :3].argmax(1)), [0.8, 0.2])
    return {"train": train, "test": test}


def training_step(model, batch):
    inputs, labels = batch
    scores = model(inputs)
    return {
        "loss": nn.functional.cross_entropy(scores, labels, label_smoothing=0.1),
        "confidence": scores.softmax(1).max(1).values.mean(),
    }
