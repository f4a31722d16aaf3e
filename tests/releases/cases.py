"""A user's program, written against the public names, that any release of fedloom can run.

python cases.py simulate FOLDER ROUNDS CASE ...
python cases.py serve    FOLDER PORT   CASE ...
python cases.py join     FOLDER PORT   CASE ...
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fedloom


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.out(self.second(self.first(x.flatten(1)).tanh()).tanh())


def frozen():
    base = nn.Linear(64, 300).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), base, nn.Dropout(0.1), nn.Linear(300, 10))


class WarmingUp(nn.Linear):
    """It counts its steps outside the state_dict."""

    def __init__(self):
        super().__init__(64, 10)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x.flatten(1)) * (self.steps / 20 if self.training else 1)


NOISE = {"dp_noise_multiplier": 0.01, "dp_seeded": True}
MASKS = {"secure_aggregation": True, "fraction": 1}
STRATEGIES = "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold"
CASES = {
    **{name: {"strategy": name} for name in STRATEGIES},
    **{name: {"compress": name} for name in ("fp16", "int8", "topk")},
    "central": {"dp": "central", **NOISE},
    "central-budget": {"dp": "central", "dp_epsilon": 200, "dp_seeded": True, "compress": "int8"},
    "local": {"dp": "local", **NOISE},
    "local-topk": {"dp": "local", "compress": "topk", **NOISE},
    "local-masks": {"dp": "local", **NOISE, **MASKS},
    "masks": MASKS,
    "masks-scaffold": {"strategy": "scaffold", **MASKS},
    "masks-fednova": {"strategy": "fednova", **MASKS},
    "batchnorm": {"model": "lenet", "norm_layer": "batch", "strategy": "fedadam"},
    "recalibration": {"model": "lenet", "norm_layer": "batch", "recalibration_samples": 50},
    "holdout": {"holdout": 0.2},
    "schedules": {"client_dropout": 0.3, "lr_decay": 0.5, "lr_decay_every": 1, "augment": True},
    "baseline": {"centralised": True},
    "tied": {"model": Tied},
    "tied-fednova": {"model": Tied, "strategy": "fednova"},
    "tied-topk": {"model": Tied, "compress": "topk"},
    "tied-central": {"model": Tied, "dp": "central", **NOISE},
    "tied-local": {"model": Tied, "dp": "local", **NOISE},
    "frozen": {"model": frozen, "holdout": 0.2},
    "frozen-masks": {"model": frozen, **MASKS},
    "attributes": {"model": WarmingUp},
}
MACHINE = {"device": "cpu", "verbose": False}
COMMON = {"dataset": "digits", "model": "mlp", "clients": 3, "fraction": 0.7, "report": False}


def main(role, folder, number, *names):
    torch.set_num_threads(1)
    print(Path(fedloom.__file__).parent)
    for place, name in enumerate(names):
        settings = COMMON | MACHINE | CASES[name] | {"out": Path(folder, name), "keep_every": 1}
        if role == "simulate":
            fedloom.simulate(**settings, rounds=int(number), workers=1)
        elif role == "serve":
            listen = {"port": int(number) + place, "linger": 0, "dashboard": False}
            fedloom.serve(**settings, **listen, rounds=3, wait_for_all=True)
        else:
            model = settings["model"] if callable(settings["model"]) else None
            fedloom.join(f"127.0.0.1:{int(number) + place}", model, **MACHINE)


if __name__ == "__main__":
    main(*sys.argv[1:])
