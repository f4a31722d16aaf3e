"""Where a task's training data comes from, and all that follows from that.

Either fedloom deals one data set into shards, and a shard's number says which data it is. Or each
client brings its own, and the number says only who joined first.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..data.catalog import DATASETS, Dataset, OnProgress, Split
from ..data.folders import classes_in, own_dataset
from ..data.images import ImageSource
from ..data.items import ItemShard
from ..data.shard import Shard
from ..data.source import Source
from ..data.store import load_images
from ..errors import InputError
from ..files import user_path
from ..settings import DATASET_NAMES, OWN, PRIVATE, Belongings, Experiment, Storage
from ..tables.reading import SUFFIXES, tables_in
from ..text import count, nearest, plain
from .own_code import OwnCode


def origin_of(experiment: Experiment) -> "Origin":
    return Brought(experiment) if experiment.data.dataset == PRIVATE else Origin(experiment)


@dataclass(frozen=True)
class Origin:
    """A built-in data set or a folder, which fedloom deals into shards."""

    experiment: Experiment

    def dataset(self, classes: Sequence[str] = ()) -> Dataset:
        """The run's images. Without `classes`, those are read from the server's files."""
        name, files = self.experiment.data.dataset, self.experiment.files
        if name in DATASETS:
            return DATASETS[name]
        root = self._root()
        for path in () if classes else filter(None, (root, files.test_data)):
            if _holds_tables(path):
                raise InputError(
                    f"For the table in {path}, name the column to predict with --target."
                )
        if root and not (classes or root.is_dir()):
            raise InputError(
                f"dataset is {name!r}, which is no folder and none of {', '.join(DATASET_NAMES)}."
                f"{nearest(name.lower(), DATASET_NAMES)}"
            )
        if not classes and files.classes:
            classes = files.classes.split(",")
        if not classes and (folder := root or files.test_data):
            classes = classes_in(folder)
        if not classes:
            raise InputError("With private data, the server needs --test-data FOLDER or --classes.")
        return self._of_folders(name, classes, root)

    def dataset_to_split(self) -> Dataset:
        """For a command that needs all the training images on this machine."""
        return self.dataset()

    def server_dataset(self, code: OwnCode) -> Dataset | None:
        """None if the data is not images that fedloom reads."""
        return None if code.data else self.dataset()

    def client_dataset(
        self, classes: Sequence[str], own: Belongings, code: OwnCode
    ) -> Dataset | None:
        """The same on a client, which knows of the server's files only the `classes`."""
        if own.local_data or (code.train and not code.data):
            raise InputError(
                "This client brings its own data, and the server splits a data set instead. Start "
                "the server with --test-data FOLDER or --classes, and no --dataset."
            )
        if code.data:
            return None
        if dataset := DATASETS.get(self.experiment.data.dataset):
            return dataset
        _need_classes(classes)
        if not own.dataset or own.dataset in DATASETS:
            raise InputError(
                "The server splits a folder. Name this machine's copy: --dataset FOLDER."
            )
        return self._of_folders(own.dataset, classes, user_path(own.dataset))

    def images(
        self, dataset: Dataset, split: Split, machine: Storage, on_progress: OnProgress
    ) -> Source | None:
        """Those that come with the data set."""
        return ImageSource(dataset, load_images(dataset, split, machine, on_progress))

    def key(self, index: int, shard: Shard) -> int:
        """What tells this client's data from the others'. Its randomness derives from it."""
        return (
            content_key(shard)
            if isinstance(shard, ItemShard) or self.experiment.is_table
            else index
        )

    def owner(self, index: int, key: int) -> int:
        """What its stored state is filed under."""
        return index

    def declared_size(self, size: int, weight: int) -> int:
        """What a client tells on joining. The server knows the size of a shard that it dealt."""
        return size

    def account(self, index: int) -> str:
        """The name under which a shard's uploads are counted against a privacy budget."""
        return str(index)

    def describe(self, samples: int, classes: int, by_site: bool) -> str:
        data = self.experiment.data
        split = "iid" if self.experiment.is_table and not classes else data.split_name
        shards = f"{count(data.clients, 'shard')} ({'as given' if by_site else split})"
        where = "one place" if self.experiment.mode.centralised else shards
        name = "The task's data" if data.dataset == OWN else data.dataset
        return f"{name}: {count(samples, 'sample')} in {where}"

    def _of_folders(self, name: str, classes: Sequence[str], root: Path | None) -> Dataset:
        dataset = own_dataset(name, classes, self.experiment.data, root)
        return replace(dataset, may_be_huge=bool(self.experiment.model.pretrained))

    def _root(self) -> Path | None:
        return user_path(self.experiment.data.dataset)


class Brought(Origin):
    """Each client brings its own data: a folder of images, or a Python program's data set."""

    def dataset_to_split(self) -> Dataset:
        raise InputError(
            "Private data is with its owners, so this command cannot read it. Use `fedloom "
            "server` and `fedloom client --local-data`, or split one --dataset FOLDER."
        )

    def server_dataset(self, code: OwnCode) -> Dataset | None:
        files = self.experiment.files
        no_images = code.build_model and not (files.test_data or files.classes)
        return None if code.train or code.data or no_images else self.dataset()

    def client_dataset(
        self, classes: Sequence[str], own: Belongings, code: OwnCode
    ) -> Dataset | None:
        if code.train:
            return None
        _need_classes(classes)
        if not own.local_data:
            raise InputError(
                "In this run each client brings its own images. Name them with --local-data "
                f"FOLDER, with a folder in it for any of: {plain(', '.join(classes))}."
            )
        return self.dataset(classes)

    def images(
        self, dataset: Dataset, split: Split, machine: Storage, on_progress: OnProgress
    ) -> Source | None:
        return None

    def key(self, index: int, shard: Shard) -> int:
        return content_key(shard)

    def owner(self, index: int, key: int) -> int:
        return key

    def declared_size(self, size: int, weight: int) -> int:
        return weight

    def account(self, index: int) -> str:
        return "any"  # A client may come back as another shard.

    def describe(self, samples: int, classes: int, by_site: bool) -> str:
        clients = count(self.experiment.data.clients, "client")
        return f"Own data on {clients}" + (f", {classes} classes" if classes else "")

    def _root(self) -> Path | None:
        return None


def content_key(shard: Shard) -> int:
    """A number that follows from the data's size and its first batch."""
    return int.from_bytes(hashlib.sha256(shard.content()).digest()[:8]) + len(shard)


def _holds_tables(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    return bool(tables_in(path)) and not any(each.is_dir() for each in path.iterdir())


def _need_classes(classes: Sequence[str]) -> None:
    if not classes:
        raise InputError(
            "This run's data is no folder of images. Join it with --task, or with fedloom.join."
        )
