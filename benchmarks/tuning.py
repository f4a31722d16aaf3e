"""Tuning pretrained models, with no flags but those that name the work.

python benchmarks/tuning.py texts FOLDER [FLAG ...]   Banking77's train.csv and test.csv
python benchmarks/tuning.py images                    2,000 of CIFAR-10's, in folders
python benchmarks/tuning.py frozen                    100 MB that the forward pass never reads
"""

import csv
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

import fedloom
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_cache import load_images
from fedloom.common.settings import MachineSettings, config

TEXTS = "sentence-transformers/all-MiniLM-L6-v2"
IMAGES = "timm/resnet18.a1_in1k"


def simulate(out, *flags):
    command = [sys.executable, "-m", "fedloom", "simulate", "--no-report", "--out", out, *flags]
    subprocess.run(list(map(str, command)), check=True)
    return list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))


def texts(scratch, folder, *flags):
    data = "--dataset", Path(folder, "train.csv"), "--test-data", Path(folder, "test.csv")
    work = "--text", "text", "--target", "category", "--pretrained", TEXTS, "--tune", "lora"
    last = simulate(scratch / "run", *data, *work, "--rounds", 5, *flags)[-1]
    print(f"An update has {int(last['bytes_up']) // int(last['participants']):,} bytes.")


def images(scratch):
    import timm

    dataset, machine = (
        DATASETS["cifar10"],
        MachineSettings.from_values(config.gather([MachineSettings], {}, None)),
    )
    model = timm.create_model(f"hf-hub:{IMAGES}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    pooled = []
    for split, number in ("train", 2000), ("test", 1000):
        found, features = load_images(dataset, split, machine), []
        for n, (pixels, label) in enumerate(zip(found.pixels[:number], found.labels, strict=False)):
            (folder := scratch / "images" / split / dataset.classes[label]).mkdir(0o700, True, True)
            (image := Image.fromarray(pixels)).save(folder / f"{n}.png")
            with torch.no_grad():
                features.append(model(transform(image)[None])[0].numpy())
        pooled.append((np.array(features), found.labels[:number]))
    flags = "--dataset", scratch / "images", "--clients", 3, "--pretrained", IMAGES
    seconds = [float(row["seconds"]) for row in simulate(scratch / "run", *flags)[1:]]
    print(f"Round 1 took {seconds[0]:.1f} s, and a later one at most {max(seconds[1:]):.1f} s.")
    regression = LogisticRegression(max_iter=2000).fit(*pooled[0])
    print(f"A logistic regression on the pooled features: {regression.score(*pooled[1]):.2%}")


class Laden(torch.nn.Linear):
    def __init__(self, ballast):
        super().__init__(64, 10)
        self.ballast = torch.nn.Parameter(torch.ones(ballast), requires_grad=False)


def frozen(scratch):
    data = torch.utils.data.TensorDataset(torch.randn(2000, 64), torch.arange(2000) % 10)
    quiet = {"workers": 1, "verbose": False, "report": False, "rounds": 40}
    seconds = {1: [], 25_000_000: []}
    for trial in range(3):
        for ballast, found in seconds.items():
            out = scratch / f"{ballast}-{trial}"
            marks = []  # A row's own seconds would leave out the writing.
            hear = partial(lambda marks, row: marks.append(time.perf_counter()), marks)
            fedloom.simulate(Laden(ballast), data, data, out=out, on_round=hear, **quiet)
            found += np.diff(marks[5:]).tolist()
    without, laden = map(statistics.median, seconds.values())
    print(f"A round: {1000 * without:.0f} ms without, and {1000 * laden:.0f} ms with them.")
    print({file.name: file.stat().st_size for file in out.glob("*.safetensors")})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"texts": texts, "images": images, "frozen": frozen}[sys.argv[1]](
            Path(folder), *sys.argv[2:]
        )
