"""Descriptions of the built-in image data sets, and the array types that this package shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "test"]
Pixels = NDArray[np.uint8]  # N x height x width x channels
Labels = NDArray[np.int64]
Indices = NDArray[np.int64]
Resize = Callable[[Any], Pixels]  # From one of Pillow's RGB images to its resized pixels.
OnProgress = Callable[[str, int, int], None]  # on_progress(description, done, total)


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, with the checksum that it must have."""

    name: str
    algorithm: str
    digest: str


@dataclass(frozen=True)
class ImageDatasetSpec:
    """What is known about an image data set before any image is read.

    Attributes:
        name: The value of the `dataset` setting.
        shape: The height, width and channels of each image.
        classes: The class names, in the order of their labels.
        mean: The mean of the training pixels in each channel, on a scale of 0 to 1.
        std: Their standard deviation, on the same scale.
        subfolders: Where other tools, such as torchvision, put the files below a data folder.
        url: The address of the folder that holds `files`. "{hub}" stands for the Hugging Face Hub.
        files: The files to download for each split.
        root: The user's folder with a subfolder for each class, if the data set is not built in.
        may_stay_on_disk: Whether the images may stay on the disk, and be read one batch at a time.
        bit_depth: How many bits the user's 16-bit images use, if the user has said so.
        isolates_records: Whether no image may affect how another is read, or which split it is in.
        resize: How each image file gets its `shape`, if not by taking the center square.
        has_writers: Whether the data says who each image came from, for a natural partition.
        site_column: The column of Parquet files that names each image's writer.
        label_column: The column of Parquet files that has the labels, if the user has named it.
    """

    name: str
    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    subfolders: tuple[str, ...] = ()
    url: str = ""
    files: dict[Split, tuple[RemoteFile, ...]] = field(default_factory=dict, compare=False)
    root: Path | None = None
    may_stay_on_disk: bool = False
    bit_depth: int | None = None
    isolates_records: bool = False
    resize: Resize | None = None
    has_writers: bool = False
    site_column: str | None = None
    label_column: str | None = None


def _parquet_file(split: Split, sha256: str) -> tuple[RemoteFile]:
    return (RemoteFile(f"{split}-00000-of-00001.parquet", "sha256", sha256),)


def _idx_files(prefix: str, images_md5: str, labels_md5: str) -> tuple[RemoteFile, RemoteFile]:
    images = RemoteFile(f"{prefix}-images-idx3-ubyte.gz", "md5", images_md5)
    labels = RemoteFile(f"{prefix}-labels-idx1-ubyte.gz", "md5", labels_md5)
    return images, labels


_DIGIT_CLASSES = tuple("0123456789")

_BUILT_IN = [
    ImageDatasetSpec(
        name="cifar10",
        shape=(32, 32, 3),
        classes=(
            *("airplane", "automobile", "bird", "cat", "deer"),
            *("dog", "frog", "horse", "ship", "truck"),
        ),
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2470, 0.2435, 0.2616),
        subfolders=("cifar10/plain_text", "plain_text", "cifar-10-batches-py"),
        url="{hub}/datasets/uoft-cs/cifar10/resolve/"
        "0b2714987fa478483af9968de7c934580d0bb9a2/plain_text",
        files={
            "train": _parquet_file(
                "train", "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883"
            ),
            "test": _parquet_file(
                "test", "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de"
            ),
        },
    ),
    ImageDatasetSpec(
        name="mnist",
        shape=(28, 28, 1),
        classes=_DIGIT_CLASSES,
        mean=(0.1307,),
        std=(0.3081,),
        subfolders=("MNIST/raw", "MNIST", "raw"),
        url="https://ossci-datasets.s3.amazonaws.com/mnist",
        files={
            "train": _idx_files(
                "train", "f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432"
            ),
            "test": _idx_files(
                "t10k", "9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"
            ),
        },
    ),
    ImageDatasetSpec(
        name="fashion-mnist",
        shape=(28, 28, 1),
        classes=(
            *("t-shirt", "trouser", "pullover", "dress", "coat"),
            *("sandal", "shirt", "sneaker", "bag", "ankle-boot"),
        ),
        mean=(0.2860,),
        std=(0.3530,),
        subfolders=("FashionMNIST/raw", "FashionMNIST", "raw"),
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        files={
            "train": _idx_files(
                "train", "8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe"
            ),
            "test": _idx_files(
                "t10k", "bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"
            ),
        },
    ),
    ImageDatasetSpec(
        name="digits",
        shape=(8, 8, 1),
        classes=_DIGIT_CLASSES,
        mean=(0.3050,),
        std=(0.3760,),
    ),
]
DATASETS = {dataset.name: dataset for dataset in _BUILT_IN}
