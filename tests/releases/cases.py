"""A user's program, written against the public names, that any release of fedloom can run.

python cases.py simulate FOLDER ROUNDS    CASE ...
python cases.py serve    FOLDER PORT      CASE ...
python cases.py join     FOLDER PORT SITE CASE ...

Each case writes the run folder FOLDER/CASE. The data files that the cases name are in the current
directory, where the tests write them.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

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
    """A model that counts its steps in an attribute, which is not in its state_dict."""

    def __init__(self):
        super().__init__(64, 10)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x.flatten(1)) * (self.steps / 20 if self.training else 1)


def points(samples, seed):
    inputs = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def fit(model, data, local):
    inputs, labels = map(torch.stack, zip(*(data[n] for n in range(len(data))), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


NOISE = {"dp_noise_multiplier": 0.01, "dp_seeded": True}
MASKS = {"secure_aggregation": True, "fraction": 1}
STRATEGIES = "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold"
FORMAT_1_CASES = {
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

# A value of None removes a setting of COMMON.
TABLE = {"dataset": "clinics", "target": "ill", "model": None, "clients": None, "fraction": 1}
OWN = {"dataset": None, "model": lambda: nn.Linear(4, 2), "batch_size": 8}
OWN_SITES = OWN | {"train": [points(30 + 10 * n, n) for n in range(3)], "clients": None}
HOSTILE = {"fraction": 1, "tolerate": 1}
FORMAT_2_CASES = {
    "image-folder": {"dataset": "pictures", "image_size": 8, "partition": "iid", "flip": True},
    "image-options": {"shift": 1, "even_batches": True, "adjust_logits": True, "grad_clip": 1},
    "cosine-adamw": {"lr_schedule": "cosine", "lr_horizon": 4, "optimizer": "adamw"},
    "two-workers": {"clients": 6, "strategy": "scaffold", "workers": 2},
    "table": TABLE,
    "table-split": TABLE | {"dataset": "clinics/a.csv", "clients": 3, "model": "mlp"},
    "table-regression": TABLE | {"target": "cost", "test_data": "public.csv"},
    "table-masks": TABLE | MASKS,
    "table-alone": TABLE | {"compare_alone": True},
    "table-baseline": TABLE | {"centralised": True},
    "table-record": TABLE | {"test_data": "public.csv", "dp": "record", **NOISE},
    "task-file": {"task": "task.py", "dataset": None, "model": None, "batch_size": 16},
    "own-data": OWN | {"train": points(120, 0), "test": points(40, 9)},
    "own-fit": OWN_SITES | {"fit": fit},
    "median": {"aggregator": "median", "attack": "sign-flip", **HOSTILE},
    "krum": {"aggregator": "krum", "attack": "alie", "mixing": True, "clients": 5, **HOSTILE},
    "personal": {"personal": "fc3"},
    **{name: {"strategy": name} for name in ("ditto", "feddyn", "moon")},
    "select-loss": {"clients": 6, "fraction": 0.4, "select": "loss"},
    "buffered": {"clients": 5, "fraction": 1, "buffer": 2, "speed_spread": 1},
    "central-adaptive": {"dp": "central", "dp_clip_quantile": 0.5, **NOISE},
    "record": {"dp": "record", **NOISE},
    "alone": {"compare_alone": True},
}
TEXTS = TABLE | {"dataset": "questions", "target": "topic", "text": "question"}
PICTURES = {"dataset": "pictures", "partition": "iid", "model": None}
PRETRAINED_CASES = {
    "pretrained-lora": TEXTS | {"pretrained": "bert", "tune": "lora"},
    "pretrained-head": PICTURES | {"pretrained": "resnet"},
}
# The server has no data, so the sites have to agree on the schema.
PRIVATE = TABLE | {"dataset": None, "clients": 3, "compare_alone": True}
PRIVATE_CASES = {"private-table": PRIVATE, "private-table-masks": PRIVATE | MASKS}

CASES = FORMAT_1_CASES | FORMAT_2_CASES | PRETRAINED_CASES | PRIVATE_CASES
MACHINE = {"device": "cpu", "verbose": False}
COMMON = {"dataset": "digits", "model": "mlp", "clients": 3, "fraction": 0.7, "report": False}
SITES = "abc"


# A new run of these cases has another holdout than a release gave it.
WITH_HOLDOUT = {
    *("holdout", "frozen", "table", "table-split", "table-alone", "own-fit", "personal", "ditto"),
    *("alone", "pretrained-lora", "task-file", *PRIVATE_CASES),
}
IS_TODAY = Path(fedloom.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]


def upgrade_step(name, settings):
    """Return the settings with which a new run of today's code repeats a release's results."""
    if name in WITH_HOLDOUT:
        return {"defaults_version": 1}
    if name in ("table-regression", "table-masks"):
        return {"solver": "sgd", "validation": 0}
    if name == "table-baseline":
        return {"validation": 0}
    has_images = settings["dataset"] in ("digits", "pictures")
    if has_images and not ("pretrained" in settings or settings.get("dp") == "record"):
        return {"batch_size": 64}
    return {}


def settings_of(name, folder):
    settings = COMMON | MACHINE | CASES[name] | {"out": Path(folder, name), "keep_every": 1}
    if IS_TODAY and not settings["out"].exists():  # A stored run must need no such step.
        settings |= upgrade_step(name, settings)
    return {key: value for key, value in settings.items() if value is not None}


def wait_for_joins(run_folder, number):
    """Wait until `number` clients have joined. Sites get their shards in the order of joining."""
    log = run_folder / "events.jsonl"
    while True:
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        if sum(json.loads(line)["event"] == "join" for line in lines) >= number:
            return
        time.sleep(0.05)


def simulate(folder, rounds, *names):
    for name in names:
        fedloom.simulate(**{"workers": 1} | settings_of(name, folder), rounds=int(rounds))


def serve(folder, first_port, *names):
    for port, name in enumerate(names, int(first_port)):
        listen = {"port": port, "linger": 0, "dashboard": False}
        fedloom.serve(**settings_of(name, folder), **listen, rounds=3, wait_for_all=True)


def join(folder, first_port, site, *names):
    for port, name in enumerate(names, int(first_port)):
        settings = settings_of(name, folder)
        own = {"model": settings["model"]} if callable(settings.get("model")) else {}
        if "task" in settings:
            own["task"] = settings["task"]
        if name in PRIVATE_CASES:
            wait_for_joins(settings["out"], SITES.index(site))
            results = Path(folder, f"{name}-{site}")
            own = {"local_data": f"clinics/{site}.csv", "name": site, "out": results}
        fedloom.join(f"127.0.0.1:{port}", **own, **MACHINE)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(Path(fedloom.__file__).parent)
    role, *arguments = sys.argv[1:]
    {"simulate": simulate, "serve": serve, "join": join}[role](*arguments)
