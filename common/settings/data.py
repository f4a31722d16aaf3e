"""Settings of the data: the data set, its shards, and the user's own files."""

import warnings
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from .group import Count, Group, UserPath

DATASET_NAMES = ("cifar10", "mnist", "fashion-mnist", "digits")
PRIVATE = "private"  # as a data set: each client brings its own

DatasetName = Annotated[
    str,
    BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name),
    Field(min_length=1),
]


def _python_file(path: Path) -> Path:
    if path.suffix != ".py":
        raise ValueError("should be a Python file, as in task.py")
    return path


TaskFile = Annotated[UserPath, AfterValidator(_python_file)]


def _classes(names: object) -> str:
    parts = names if isinstance(names, list | tuple) else str(names).split(",")
    cleaned = [name for part in parts if (name := str(part).strip())]
    if len({name.casefold() for name in cleaned}) < max(2, len(cleaned)) or "," in "".join(cleaned):
        raise ValueError("should be two or more different names, with commas between")
    return ",".join(cleaned)


class DataSettings(Group):
    """Data and shards"""

    dataset: DatasetName = "cifar10"
    """cifar10, mnist, fashion-mnist, digits, or a folder of images by class, to split. With
    `target`, a table or a folder with one for each site. With `task`, any path that its `data`
    reads."""
    clients: Annotated[int, Field(ge=1, le=100_000)] = 10
    """How many shards the training set is split into, one for each client."""
    partition: Literal["dirichlet", "balanced-dirichlet", "sorted", "iid"] = "dirichlet"
    """How samples are dealt to shards."""
    alpha: Annotated[float, Field(gt=0)] = 0.5
    """Dirichlet concentration: 0.1 is very skewed, 100 almost IID."""
    min_classes: Count = 2
    """The fewest classes in a shard."""
    min_samples: Count = 10
    """The fewest samples in a shard."""
    slices_per_client: Count = 2
    """With the sorted partition: how many slices of the label-sorted data a shard gets."""
    noniid_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the shards that follow `partition`. The others are IID."""
    recalibration_samples: Annotated[int, Field(ge=0, le=1_000_000_000)] = 0
    """Training images withheld from the clients, to recompute BatchNorm's statistics on."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of its data that a client only scores the model on. 0.2 if there is no test set."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 32
    """Your own images are cropped to a square and scaled to this many pixels a side."""
    grey: bool = False
    """Your own images get one channel instead of three."""

    @property
    def split_name(self) -> str:
        skewed = self.partition.endswith("dirichlet")
        return f"{self.partition}, alpha {self.alpha:g}" if skewed else self.partition


# pydantic's models have an outdated method of this name.
warnings.filterwarnings("ignore", 'Field name "schema" in "Files" shadows')


class Files(Group):
    """Your own files, on the server"""

    task: TaskFile | None = None
    """A Python file with your own model, data or training, as functions. Each machine names its
    own copy."""
    init: UserPath | None = None
    """Start from these weights: a state_dict saved by safetensors or torch.save."""
    test_data: UserPath | None = None
    """A folder of test images by class, a table, or a path for the task's `data`. Without
    `dataset`, each client brings its own data."""
    schema: UserPath | None = None  # type: ignore[assignment]
    """A table's columns, categories and scales, as in a run's schema.toml. The sites are then
    asked for none."""
    classes: Annotated[str, BeforeValidator(_classes)] | None = None
    """The classes, as in cat,dog. Without `dataset`, each client brings its own data."""
