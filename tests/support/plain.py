"""Textbook PyTorch, to compare fedloom with."""

import torch
from torch import nn

from fedloom.common import seeds
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_cache import load_images


class PlainCnn(nn.Module):
    """small-cnn as a textbook writes it: ReLU before pooling, and the default memory layout."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.fc1, self.fc2 = nn.Linear(256, 128), nn.Linear(128, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.conv1(x).relu(), 2)
        x = nn.functional.max_pool2d(self.conv2(x).relu(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu())


class SmoothMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(64, 200), nn.Linear(200, 200), nn.Linear(200, 10)

    def forward(self, x):
        gelu = nn.functional.gelu
        return self.fc3(gelu(self.fc2(gelu(self.fc1(x.flatten(1))))))


def digits(split, machine):
    images = load_images(DATASETS["digits"], split, machine)
    inputs = (torch.tensor(images.pixels).permute(0, 3, 1, 2) / 255 - 0.305) / 0.376
    return inputs.contiguous(), torch.tensor(images.labels)


def first_model(kind=PlainCnn):
    torch.manual_seed(seeds.derive(42, "initial model"))
    return kind()
