"""What is known of a data set of images before any of it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "test"]
Pixels = NDArray[np.uint8]  # N x height x width x channels
Labels = NDArray[np.int64]
Indices = NDArray[np.int64]
OnProgress = Callable[[str, int, int], None]  # the step, how much of it is done, of how much


@dataclass(frozen=True)
class Remote:
    name: str
    algorithm: str
    digest: str


@dataclass(frozen=True)
class Dataset:
    name: str
    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    mean: tuple[float, ...]  # of the training pixels, per channel, on a scale of 0 to 1
    std: tuple[float, ...]
    folders: tuple[str, ...] = ()  # where other tools put it, below a data folder
    source: str = ""  # the URL of the folder that holds `files`; {hub} stands for the Hub's
    files: dict[Split, tuple[Remote, ...]] = field(default_factory=dict, compare=False)
    root: Path | None = None  # a user's folder of images by class, if that is what it is
    may_be_huge: bool = False  # whether its shards are read from the disk, a batch at a time


def _idx_files(*md5: str) -> dict[Split, tuple[Remote, ...]]:
    files = [
        Remote(f"{part}-{kind}-ubyte.gz", "md5", md5[2 * row + column])
        for row, part in enumerate(("train", "t10k"))
        for column, kind in enumerate(("images-idx3", "labels-idx1"))
    ]
    return {"train": tuple(files[:2]), "test": tuple(files[2:])}


def _parquet_file(split: Split, sha256: str) -> dict[Split, tuple[Remote, ...]]:
    return {split: (Remote(f"{split}-00000-of-00001.parquet", "sha256", sha256),)}


_DIGITS = tuple("0123456789")

_ALL = [
    Dataset(
        name="cifar10",
        shape=(32, 32, 3),
        classes=(
            *("airplane", "automobile", "bird", "cat", "deer"),
            *("dog", "frog", "horse", "ship", "truck"),
        ),
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2470, 0.2435, 0.2616),
        folders=("cifar10/plain_text", "plain_text", "cifar-10-batches-py"),
        source="{hub}/datasets/uoft-cs/cifar10/resolve/"
        "0b2714987fa478483af9968de7c934580d0bb9a2/plain_text",
        files=_parquet_file(
            "train", "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883"
        )
        | _parquet_file("test", "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de"),
    ),
    Dataset(
        name="mnist",
        shape=(28, 28, 1),
        classes=_DIGITS,
        mean=(0.1307,),
        std=(0.3081,),
        folders=("MNIST/raw", "MNIST", "raw"),
        source="https://ossci-datasets.s3.amazonaws.com/mnist",
        files=_idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    Dataset(
        name="fashion-mnist",
        shape=(28, 28, 1),
        classes=(
            *("t-shirt", "trouser", "pullover", "dress", "coat"),
            *("sandal", "shirt", "sneaker", "bag", "ankle-boot"),
        ),
        mean=(0.2860,),
        std=(0.3530,),
        folders=("FashionMNIST/raw", "FashionMNIST", "raw"),
        source="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        files=_idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    Dataset(
        name="digits",
        shape=(8, 8, 1),
        classes=_DIGITS,
        mean=(0.3050,),
        std=(0.3760,),
    ),
]
DATASETS = {dataset.name: dataset for dataset in _ALL}
