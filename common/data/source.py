"""From the settings to rows of data, and from rows to a client's shard and holdout."""

from pathlib import Path

import numpy as np

from .. import seeds
from ..errors import InputError
from ..settings import DATASET_NAMES, PRIVATE, Experiment
from ..tasks.task import Shard
from ..text import nearest
from .catalog import DATASETS, Dataset, Labels, OnProgress
from .folders import classes_in, own_dataset, whole_copy
from .images import ImageSource
from .pairs import PairSource
from .store import decode

Source = ImageSource | PairSource


def find_dataset(experiment: Experiment) -> Dataset:
    """The images that the experiment names, as the server sees them."""
    name, files = experiment.data.dataset, experiment.files
    if name in DATASETS:
        return DATASETS[name]
    root = None if name == PRIVATE else Path(name).expanduser()
    if root and not root.is_dir():
        raise InputError(
            f"dataset is {name!r}, which is no folder and none of {', '.join(DATASET_NAMES)}."
            f"{nearest(name.lower(), DATASET_NAMES)}"
        )
    if files.classes:
        classes = files.classes.split(",")
    elif folder := root or files.test_data:
        classes = classes_in(folder)
    else:
        raise InputError("With private data, the server needs --test-data FOLDER or --classes.")
    return own_dataset(name, classes, experiment.data, root)


def read_folder(dataset: Dataset, folder: Path, on_progress: OnProgress) -> ImageSource:
    """Into memory, and past the cache: private images leave no second copy on the disk."""
    return ImageSource(dataset, decode(dataset, "train", whole_copy(dataset, folder), on_progress))


def whole(source: Source, experiment: Experiment) -> Shard:
    return source.shard(np.arange(len(source)), experiment)


def held_out(samples: int, share: float) -> int:
    return min(round(samples * share), max(samples - 1, 0))


def cut(source: Source, rows: Labels, experiment: Experiment) -> tuple[Shard, Shard | None]:
    """A client's rows as the part that it trains on, and the part that it only scores on."""
    if not (held := held_out(len(rows), experiment.data.holdout)):
        return source.shard(rows, experiment), None
    rows = seeds.generator(experiment.schedule.seed, "holdout").permutation(rows)
    return source.shard(np.sort(rows[held:]), experiment), source.shard(rows[:held], experiment)
