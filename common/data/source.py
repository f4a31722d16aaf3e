"""`Source`, the interface to any data set, and functions that divide one among clients."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ..settings import CacheSettings, Experiment
from .catalog import ImageDatasetSpec, Labels, OnProgress
from .holdout import Keys, group_numbers, holdout_groups, samples_groups, split_rows
from .image_batches import ImageSource
from .image_cache import decode_images, sort_images
from .image_folders import whole_folder_files
from .item_stats import label_groups
from .listed_images import UnsortedImages, list_test_set, read_listing, shared_bit_depth
from .partition import Partition, given_partition, partition
from .shard import Shard
from .user_data import UserDataSource

NO_CLASSES = ["samples"]  # Data without classes is counted under this one name.


class Source(Protocol):
    """A data set with numbered rows: images, a table, or a user's PyTorch Dataset."""

    @property
    def classes(self) -> Sequence[str]:
        """Return the class names in the order of their labels, or nothing if there are none."""

    @property
    def fingerprint(self) -> str:
        """Return a hash that shows whether two machines hold the same data."""

    @property
    def record_keys(self) -> Keys | None:
        """Return a hash of each row, which decides whether it is used for training or held out."""

    @property
    def content_hashes(self) -> Keys:
        """Return a hash of each row's inputs and target, which shows if the row has changed."""

    def __len__(self) -> int: ...

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> Shard:
        """Return the given rows as a shard to train on, or with `to_score`, to score on."""


def read_image_folder(
    dataset: ImageDatasetSpec,
    folder: Path,
    on_progress: OnProgress,
    storage: CacheSettings | None = None,
) -> ImageSource:
    """Read all images in a folder, bypassing the cache so that private data is not copied."""
    spill = storage.cache_dir if storage and dataset.may_stay_on_disk else None
    files = whole_folder_files(dataset, folder, spill)
    return ImageSource(dataset, decode_images(dataset, files, on_progress, spill))


def read_test_images(
    dataset: ImageDatasetSpec, path: Path, on_progress: OnProgress, storage: CacheSettings
) -> ImageSource:
    """Read test images from Parquet files, or from a folder for each class or each person.

    Folders for persons are read only if the run partitions its images by who made them.
    """
    listing = list_test_set(dataset, path)
    if not listing:
        return read_image_folder(dataset, path, on_progress, storage)
    spill = storage.cache_dir if dataset.may_stay_on_disk else None
    converter = shared_bit_depth(listing.images, dataset)
    pixels, labels = read_listing(dataset, listing, converter, on_progress, spill)
    images = UnsortedImages(pixels, labels, np.arange(len(labels)), converter.notes)
    return ImageSource(dataset, sort_images(images, spill))


def as_test_shard(source: Source, experiment: Experiment) -> Shard:
    """Return all rows of a data set as one shard to score on."""
    return source.shard(np.arange(len(source)), experiment, to_score=True)


def make_client_shards(
    source: Source, rows: Labels, experiment: Experiment
) -> tuple[Shard, Shard | None, Shard | None]:
    """Split a client's rows into a shard to train on, a holdout and a validation set."""
    train_rows, validation_rows, holdout_rows = split_rows(source, rows, experiment)
    shard = source.shard(train_rows, experiment)
    if samples_groups(experiment):
        shard.groups = group_numbers(source, train_rows)

    def scored_shard(rows: Labels) -> Shard | None:
        if not len(rows):
            return None
        scored = source.shard(rows, experiment, to_score=True)
        scored.groups = holdout_groups(source, rows, experiment)
        return scored

    return shard, scored_shard(holdout_rows), scored_shard(validation_rows)


def content_key(shard: Shard) -> int:
    """Return a number that identifies a client's data by its size and its first few samples."""
    return int.from_bytes(hashlib.sha256(shard.identifying_bytes()).digest()[:8]) + len(shard)


def partition_user_data(
    source: UserDataSource, experiment: Experiment, known_hash: str
) -> tuple[Sequence[str], Partition]:
    """Divide a user's Dataset among the clients, and return the class names and the partition.

    When a run resumes, `known_hash` is the hash of the partition that it began with. If that
    partition ignored the labels, they are ignored again, so that every client keeps its samples.
    """
    settings = experiment.data

    def partition_by(names: Sequence[str], labels: Labels) -> tuple[Sequence[str], Partition]:
        if source.has_sites:  # The user has supplied one data set for each site.
            owner = np.repeat(np.arange(len(source.sites)), np.diff(source.site_starts))
            return names, given_partition(owner, labels, len(names), len(source.sites))
        iid = settings.model_copy(update={"partition": "iid", "min_classes": 1})
        method = iid if names == NO_CLASSES else settings
        return names, partition(labels, len(names), method, experiment.schedule.seed)

    one_class = NO_CLASSES, np.zeros(len(source), np.int64)
    if known_hash and not source.has_sites:
        names, without_classes = partition_by(*one_class)
        if without_classes.fingerprint(source.fingerprint) == known_hash:
            return names, without_classes
    sets_partition = {"alpha", "partition"} & settings.model_fields_set
    wants_classes = bool(known_hash or experiment.files.task or sets_partition)
    return partition_by(
        *(label_groups(source.stats.labels, of_any_kind=wants_classes) or one_class)
    )
